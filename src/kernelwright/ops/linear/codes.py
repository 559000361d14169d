"""The number formats in plain PyTorch. All arithmetic is in float32, and kernels repeat it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kernelwright.ops.linear.formats import BLOCK, GROUP

# By its lower three bits, an E2M1 code is 0, 0.5, 1, 1.5, 2, 3, 4 or 6.
LARGEST_E2M1, LARGEST_E4M3 = 6.0, 448.0
LEAST_SCALE = 2.0**-100  # that of a row of zeros; its reciprocal is finite


def padded(values: Tensor, multiple: int) -> Tensor:
    """With zeros after the last column."""
    missing = -values.shape[-1] % multiple
    return F.pad(values, (0, missing)) if missing else values


def two_to_a_byte(codes: Tensor) -> Tensor:
    """The even column is the low nibble."""
    nibbles = (codes & 15).to(torch.uint8)
    return nibbles[..., 0::2] | nibbles[..., 1::2] << 4


def one_to_a_byte(packed: Tensor) -> Tensor:
    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2)


def signed_nibbles(nibbles: Tensor) -> Tensor:
    return (nibbles ^ 8).to(torch.int8) - 8


def largest_integer(bits: int) -> int:
    return (1 << bits - 1) - 1


def scale_for(peak: Tensor, largest: float) -> Tensor:
    """A product, since PyTorch divides by a number differently on a card and on the CPU."""
    return (peak.float() * (1 / largest)).clamp(min=LEAST_SCALE)


def to_integers(values: Tensor, bits: int, groups: int) -> tuple[Tensor, Tensor]:
    """Symmetric codes, and a scale for each of a row's groups. A NaN goes into its scale."""
    grouped, largest = values.float().unflatten(-1, (groups, -1)), largest_integer(bits)
    scales = scale_for(grouped.abs().amax(-1, keepdim=True), largest)
    codes = (grouped * scales.reciprocal()).nan_to_num(0.0).clamp(-largest, largest).round()
    return codes.to(torch.int8).flatten(-2), scales.squeeze(-1)


def nearest_e2m1(values: Tensor) -> Tensor:
    """Ties go to the even code, and whatever is over 6 to that."""
    size = values.abs().clamp(max=LARGEST_E2M1)
    step = torch.where(size < 2, 0.5, torch.where(size < 4, 1.0, 2.0))
    return ((size / step).round() * step).copysign(values)


def e2m1_codes(values: Tensor) -> Tensor:
    """Of values that the format holds."""
    size = values.abs()
    index = torch.where(size < 2, 2 * size, torch.where(size < 4, size + 2, size / 2 + 4))
    return index.to(torch.uint8) | (values < 0).to(torch.uint8) << 3


def e2m1_values(codes: Tensor) -> Tensor:
    index = (codes & 7).float()
    size = torch.where(index < 4, index / 2, torch.where(index < 6, index - 2, 2 * index - 8))
    return torch.where(codes > 7, -size, size)


def to_nvfp4(values: Tensor, outer_scales: Tensor) -> tuple[Tensor, Tensor]:
    """E2M1 values in blocks, and each block's E4M3 scale. ``outer_scales`` has one for each row."""
    blocks = (values.float() * outer_scales.reciprocal()[..., None]).unflatten(-1, (-1, BLOCK))
    wanted = blocks.abs().amax(-1) * (1 / LARGEST_E2M1)
    scales = wanted.clamp(max=LARGEST_E4M3).to(torch.float8_e4m3fn)
    divisors = scales.float()[..., None]
    return nearest_e2m1(torch.where(divisors == 0, 0.0, blocks / divisors)), scales


def rotated(values: Tensor) -> Tensor:
    """Each group of columns times Hadamard's matrix, scaled so that it is its own inverse.

    These are sums and differences, where a product would be at the mercy of the TF32 flag.
    """
    groups = padded(values.float(), GROUP).unflatten(-1, (-1, GROUP))
    for _ in range(GROUP.bit_length() - 1):
        even, odd = groups[..., 0::2], groups[..., 1::2]
        groups = torch.cat([even + odd, even - odd], -1)
    return (groups * GROUP**-0.5).flatten(-2)
