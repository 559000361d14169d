"""The line scan and its gradients, as shares of the bandwidth of a copy."""

import statistics
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.markdown import provenance, table
from benchmarks.request import Request, Result
from benchmarks.rows import require_agreement
from kernelwright.apps.propagation import line_scan
from kernelwright.measure.lock import DeviceLock
from kernelwright.measure.timer import Call, speedup, time_calls
from kernelwright.ops.propagation import reference
from kernelwright.ops.propagation.layouts import laid_out

TARGET, ROUNDS, COPIED_BYTES = 0.8, 11, 2**29
COPY, FORWARD, BACKWARD = "copy", "forward", "backward"


class Case(NamedTuple):
    shape: tuple[int, int, int, int]
    shares_gates: bool = False
    dtype: torch.dtype = torch.bfloat16
    chunk: int | None = None
    shares_x: bool = False
    channels_last: bool = True

    def __str__(self) -> str:
        words = {
            " x ".join(map(str, self.shape)): True,
            str(self.dtype).removeprefix("torch."): True,
            "NCHW": not self.channels_last,
            "shared gates": self.shares_gates,
            "shared x": self.shares_x,
            f"chunks of {self.chunk}": self.chunk,
        }
        return ", ".join(word for word, applies in words.items() if applies)


COUNTED = [
    Case((32, 64, 128, 128)),
    Case((32, 64, 128, 128), shares_gates=True),
    Case((32, 256, 64, 64), shares_gates=True),
    Case((128, 256, 32, 32)),
    Case((16, 128, 48, 80), dtype=torch.float32),
    Case((16, 128, 100, 100), dtype=torch.float16, chunk=8),
    Case((32, 64, 128, 128), shares_x=True),
    Case((32, 64, 128, 128), shares_gates=True, shares_x=True),
    Case((32, 64, 128, 128), channels_last=False),
    Case((32, 128, 64, 64), dtype=torch.float32, channels_last=False),
    Case((8, 64, 256, 256), shares_gates=True),
]
# Its few blocks cannot load the memory, so its time is the latency of its steps.
OTHERS = [Case((1, 64, 128, 128), shares_gates=True)]


def tensors_of(case: Case, device: torch.device) -> list[Tensor]:
    """x, gates, scale and a gradient."""
    batch, channels, *sides = case.shape
    maps = batch, reference.DIRECTIONS, channels, *sides
    gates = *maps[:2], reference.NEIGHBOURS, 1 if case.shares_gates else channels, *sides
    shapes = case.shape if case.shares_x else maps, gates, maps, maps
    values = (torch.randn(shape, dtype=case.dtype, device=device) for shape in shapes)
    return [laid_out(each, case.channels_last, case.dtype) for each in values]


def passes(case: Case, tensors: Sequence[Tensor]) -> tuple[dict[str, Call], list[Tensor]]:
    """Both as a user calls them, and their results: h and the gradients."""
    inputs = [each.detach().requires_grad_() for each in tensors[:3]]
    x, gates, scale = inputs
    forward = partial(line_scan, x, gates, scale, chunk=case.chunk)
    h = forward()
    backward = partial(torch.autograd.grad, h, inputs, tensors[3], retain_graph=True)
    return {FORWARD: forward, BACKWARD: backward}, [h.detach(), *backward()]


def check(case: Case, tensors: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    """The first and last samples, against autograd in float64."""
    chunk, ends = case.chunk or max(case.shape[2:]), sorted({0, case.shape[0] - 1})
    x, gates, scale, gradient = (each[ends].float() for each in tensors)
    x = x.unsqueeze(1) if case.shares_x else x
    inputs = [each.double().requires_grad_() for each in (x, gates, scale)]
    exact_h = reference.line_scan(inputs[0], inputs[1], inputs[2], chunk)
    exact = exact_h.detach(), *torch.autograd.grad(exact_h, inputs, gradient.double())
    h = reference.line_scan(x, gates, scale, chunk).to(case.dtype)
    theirs = h, *reference.gradients(x, gates, scale, h.float(), gradient, chunk)
    for ours, plain, truth in zip(results, theirs, exact, strict=True):
        got, plain = ours[ends].reshape(truth.shape), plain.to(case.dtype).sum_to_size(truth.shape)
        require_agreement(case, got, plain, truth)


def least_bytes(tensors: Sequence[Tensor]) -> dict[str, int]:
    """Each input once and each output once. h is as large as its gradient."""
    forward = sum(each.nbytes for each in tensors)
    return {FORWARD: forward, BACKWARD: 2 * forward}


def _rows(case: Case, is_counted: bool, copied: Tensor) -> list[Result]:
    tensors = tensors_of(case, copied.device)
    calls, results = passes(case, tensors)
    check(case, tensors, results)
    calls[COPY] = partial(torch.empty_like(copied).copy_, copied)
    samples = time_calls(calls, copied.device, ROUNDS)
    moved = least_bytes(tensors) | {COPY: 2 * copied.nbytes}
    paces = {name: [ms / moved[name] for ms in each] for name, each in samples.items()}
    shares = {name: speedup(paces[COPY], paces[name]) for name in (FORWARD, BACKWARD)}
    return [
        {
            "case": str(case),
            "pass": name,
            "counted": is_counted,
            "bytes": moved[name],
            "ms": statistics.median(samples[name]),
            "copy_gb_per_second": 1e-6 / statistics.median(paces[COPY]),
            "share": share.median,
            "share_interval": [share.low, share.high],
        }
        for name, share in shares.items()
    ]


def measured(counted: Sequence[Case], others: Sequence[Case], copied: Tensor) -> Result:
    torch.manual_seed(0)
    with DeviceLock(copied.device).held():
        rows = [row for case in (*counted, *others) for row in _rows(case, case in counted, copied)]
    value = statistics.geometric_mean(row["share"] for row in rows if row["counted"])
    return {"value": value, "target": TARGET, "rows": rows}


def measure(request: Request) -> Result:
    device = request.card("gspn-scan")
    return measured(COUNTED, OTHERS, torch.randn(COPIED_BYTES // 4, device=device))


def headline(result: Result) -> str:
    others = statistics.geometric_mean(row["share"] for row in result["rows"] if not row["counted"])
    slowest = min(row["share"] for row in result["rows"] if row["counted"])
    return (
        f"{result['value']:.2f} of the copy bandwidth on batches (target {result['target']}), "
        f"{slowest:.2f} in the slowest row, and {others:.2f} on a single sample, which is left out"
    )


def section(results: list[Result]) -> list[str]:
    [result] = results
    rows = [
        {
            "Maps": row["case"],
            "Pass": row["pass"],
            "In the figure": "yes" if row["counted"] else "no",
            "MB": f"{row['bytes'] / 1e6:.0f}",
            "ms": f"{row['ms']:.3f}",
            "Copy, GB/s": f"{row['copy_gb_per_second']:.0f}",
            "Share": f"{row['share']:.2f}",
        }
        for row in result["rows"]
    ]
    summary = f"`gspn-scan`: {headline(result)}. {provenance(result)}."
    return ["## The line scan", "", summary, "", *table(rows)]
