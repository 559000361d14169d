"""Runs in the judge's candidate process, and refuses a kernel that lets PyTorch do its work."""

from collections.abc import Callable
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

REFUSAL = "the kernels must do the work, but PyTorch was asked for"
# They allocate, clear or move. Triton's interpreter also copies its arguments.
_HARMLESS = {
    *("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "set_"),
    *("zeros", "zeros_like", "new_zeros", "zero_", "full", "full_like", "new_full", "fill_"),
    *("copy_", "clone", "_to_copy", "_unsafe_view"),
}


class _Watch(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.seen: list[str] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operation would import it, for every candidate

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (func.is_view or func.overloadpacket.__name__ in _HARMLESS):
            self.seen.append(str(func))
        return func(*args, **kwargs or {})


def watched(run: Callable[..., Any], is_timed: bool) -> Callable[..., Any]:
    """Where calls are timed, only the first is watched. The judge then finds the kernels' share."""
    calls = 0

    def call(*inputs: Any) -> Any:
        nonlocal calls
        calls += 1
        if is_timed and calls > 1:
            return run(*inputs)
        with _Watch() as watch:
            results = run(*inputs)
        if watch.seen:  # only now, where the kernel cannot catch it
            raise RuntimeError(f"{REFUSAL} {watch.seen[0]}")
        return results

    return call
