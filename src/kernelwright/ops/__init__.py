"""The library: tuned kernels for language models, each beside its plain PyTorch reference."""

from kernelwright.ops.linear.functional import pack, packed_linear, quantize_input
from kernelwright.ops.linear.layer import PackedLinear

__all__ = ["PackedLinear", "pack", "packed_linear", "quantize_input"]
