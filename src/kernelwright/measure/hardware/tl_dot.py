"""Products by Triton's ``tl.dot``, which reaches ``wgmma`` on Hopper and ``tcgen05`` after it."""

import functools

import torch

from kernelwright.base.errors import Unsupported
from kernelwright.base.target import Target, software
from kernelwright.base.tensors import dtype_name
from kernelwright.measure.hardware.formats import Format
from kernelwright.measure.hardware.products import SquareProduct
from kernelwright.runtime.build import compile_kernel, machine_code, preload
from kernelwright.runtime.program import Kernel

TL_DOT = "tl.dot"
STAGES, STEP_BYTES = 3, 128

_SOURCE = """\
@triton.jit
def probe_dot(left, right, out):
    rows = tl.program_id(0) * {rows} + tl.arange(0, {rows})
    columns = tl.program_id(1) * {columns} + tl.arange(0, {columns})
    depths = tl.arange(0, {step})
    left += rows[:, None] * {side} + depths[None, :]
    right += columns[None, :] * {side} + depths[:, None]
    sums = tl.zeros(({rows}, {columns}), tl.{accumulator})
    for _ in range({side} // {step}):
        a, b = tl.load(left), tl.load(right)
        sums = tl.dot(a, b, sums, input_precision="{precision}", out_dtype=tl.{accumulator})
        left += {step}
        right += {step}
    tl.store(out + rows[:, None] * {side} + columns[None, :], sums)
"""


class TritonProduct(SquareProduct):
    def __init__(self, format: Format, device: torch.device, target: Target) -> None:
        if format.bits < 8:
            raise Unsupported(f"Triton has no type {format.name}")
        super().__init__(format, device)
        self.target, self.compiler = target, f"Triton {software()['triton']}"
        is_roomy = target.shared_bytes >= STAGES * (128 + 256) * STEP_BYTES
        self.tile, warps = (128, 256 if is_roomy else 128), 8
        if format.name in ("float32", "float64"):  # their factors take registers too
            self.tile, warps = (64, 64), 4
        source = _SOURCE.format(
            rows=self.tile[0],
            columns=self.tile[1],
            step=16 if format.name == "float32" else STEP_BYTES * 8 // format.bits,
            side=self.side,
            accumulator=dtype_name(format.accumulator),
            precision="tf32" if format.name == "tf32" else "ieee",
        )
        self.kernel = Kernel(
            "probe_dot", source, tuple(map(dtype_name, self.dtypes)), warps, STAGES
        )

    def machine_code(self) -> str:
        return machine_code(compile_kernel(self.kernel, self.target.capability))

    @functools.cached_property
    def _launch(self) -> functools.partial[object]:
        function = self.kernel.load()
        if self.device.type == "cuda":
            preload(function, self.kernel)
        grid = tuple(self.side // size for size in self.tile)
        return functools.partial(function[grid], **self.kernel.options)

    def multiply(self, left: torch.Tensor, right: torch.Tensor, out: torch.Tensor) -> None:
        self._launch(left, right, out)
