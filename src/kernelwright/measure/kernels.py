"""Where the device's time goes: PyTorch's and the vendor's kernels, or the caller's own."""

import re
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.autograd import DeviceType, profiler

# For kernels that no ATen operator launched: CUDA graphs replay them, and extensions call them.
_LIBRARY_KERNELS = re.compile(
    r"\bat::|^Mem(cpy|set)|cudnn|cublas|nvjet|xmma|pytorch_flash|^fmha_|^void cutlass::Kernel"
    r"|^(volta|turing|ampere)_"
)
_WHOLE = "kernelwright"


def busy_ms(run: Callable[[], object], device: torch.device) -> tuple[float, float]:
    """The time in all kernels, and in those that are not a library's.

    A CPU has no kernels to list: there it is the whole time, and that outside ATen's operators.
    """
    on_card = device.type == "cuda"
    recording = profiler.profile(use_kineto=True, use_device="cuda" if on_card else None)
    with recording:
        with profiler.record_function("start"):  # the first events are slow to record
            torch.ones(1).neg()
        with profiler.record_function(_WHOLE):
            run()
    # The raw events, because building the profiler's own tables imports half of torch.
    events: list[Any] = recording.kineto_results.events()  # type: ignore[union-attr]
    on_host = [event for event in events if event.device_type() == DeviceType.CPU]
    operators = [event for event in on_host if event.name().startswith("aten::")]
    if not on_card:
        whole = next(event for event in on_host if event.name() == _WHOLE)
        within = _covered_ns([e for e in operators if e.start_ns() >= whole.start_ns()])
        return whole.duration_ns() / 1e6, max(whole.duration_ns() - within, 0) / 1e6
    launchers = {event.correlation_id() for event in operators}
    kernels = [
        event
        for event in events
        if event.device_type() == DeviceType.CUDA and not event.is_user_annotation()
    ]
    own = [
        kernel
        for kernel in kernels
        if kernel.linked_correlation_id() not in launchers
        and not _LIBRARY_KERNELS.search(kernel.name())
    ]
    return _covered_ns(kernels) / 1e6, _covered_ns(own) / 1e6


def _covered_ns(events: list[Any]) -> int:
    return covered_ns((event.start_ns(), event.duration_ns()) for event in events)


def covered_ns(starts_and_lengths: Iterable[tuple[int, int]]) -> int:
    """Operators nest and streams overlap, so time that is covered twice counts once."""
    total = reached = 0
    for start, length in sorted(starts_and_lengths):
        total += max(start + length - max(start, reached), 0)
        reached = max(reached, start + length)
    return total
