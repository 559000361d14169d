"""What each format computes, in plain PyTorch: the specification, and what the CPU runs."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kernelwright.ops.linear import codes as numbers
from kernelwright.ops.linear.formats import BLOCK, FORMATS, GROUP, INT4, NVFP4
from kernelwright.ops.linear.weights import Weight


def integer_activations(
    x: Tensor, bits: int, groups: int, smoothing: Tensor | None, rotate: bool
) -> tuple[Tensor, Tensor]:
    """Codes that are padded to whole groups of 128, and their scales."""
    if smoothing is not None:
        x = x.float() * smoothing
    return numbers.to_integers(
        numbers.rotated(x) if rotate else numbers.padded(x, GROUP), bits, groups
    )


def nvfp4_activations(x: Tensor, input_scale: Tensor | None) -> tuple[Tensor, Tensor]:
    """Codes times their block's scale, which any float type holds exactly, and a token's scale."""
    values = numbers.padded(x.float(), BLOCK)
    peaks = values.abs().amax(-1)
    if input_scale is None:
        outer = numbers.scale_for(peaks, numbers.LARGEST_E2M1 * numbers.LARGEST_E4M3)
    else:
        outer = input_scale + (peaks - peaks)  # saturating must not hide a value that is not finite
    blocks, scales = numbers.to_nvfp4(values, outer)
    codes = (blocks * scales.float()[..., None]).flatten(-2).nan_to_num(0.0)
    return codes.to(x.dtype), outer[..., None]


def activations(x: Tensor, weight: Weight) -> tuple[Tensor, Tensor | None]:
    bits = FORMATS[weight.format].activation_bits
    if bits is None:
        return x, None
    if weight.storage == NVFP4:
        return nvfp4_activations(x, weight.input_scale)
    groups = weight.groups if weight.storage == INT4 else 1
    return integer_activations(x, bits, groups, weight.smoothing, weight.rotated)


def product(
    codes: Tensor, scales: Tensor | None, weight: Weight, bias: Tensor | None, within: torch.dtype
) -> Tensor:
    """Of what ``activations`` returns, computed ``within`` a float type."""
    x, dense = codes.to(within), weight.dequantized().to(within)
    if scales is not None:
        x = (x.unflatten(-1, (scales.shape[-1], -1)) * scales.to(within)[..., None]).flatten(-2)
    shared = min(x.shape[-1], dense.shape[1])  # the rest is padding
    return F.linear(x[..., :shared], dense[:, :shared], None if bias is None else bias.to(within))


def linear(
    x: Tensor, weight: Weight, bias: Tensor | None = None, within: torch.dtype = torch.float32
) -> Tensor:
    """The result has the type that it was computed in."""
    return product(*activations(x, weight), weight, bias, within)
