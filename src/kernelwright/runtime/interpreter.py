"""Runs Triton kernels on the CPU, with the interpreter's known faults mended.

This file needs only torch and Triton: exports of interpreted plans include it.
"""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

_INTERPRETER_LOCK = threading.RLock()


@contextlib.contextmanager
def interpreting() -> Iterator[None]:
    """Within this block kernels are interpreted, whatever TRITON_INTERPRET was at import."""
    import numpy as np
    import triton.language as tl
    from triton.runtime import JITFunction, interpreter

    builder, reduce_ops = interpreter.InterpreterBuilder, interpreter.ReduceOps
    cast, dot, reduce = builder.cast_impl, builder.create_dot, reduce_ops.apply_impl
    patch_tensor = interpreter._patch_lang_tensor

    def launch(kernel: Any, *args: Any, grid: Any, warmup: bool, **options: Any) -> None:
        # Triton's own library functions reach the language through `core`, not `tl`.
        scope = interpreter._patch_lang(tl.sum.fn)
        try:
            function = interpreter.InterpretedFunction(kernel.fn)
            function.run(*args, grid=grid, warmup=warmup, **options)
        finally:
            scope.restore()

    def call(function: Any, *args: Any, **keywords: Any) -> Any:
        if function.fn.__name__ in ("await_previous_kernel", "prefetch"):
            return None  # assembly, which only matters where kernels overlap
        if function.fn.__name__ == "awaited":
            return args[0]
        return interpreter.InterpretedFunction(function.fn).rewrite()(*args, **keywords)

    def cast_rounding(self: Any, source: Any, to: Any) -> Any:
        # The interpreter truncates to bfloat16, where a GPU rounds to nearest.
        if (source.dtype.scalar, to.scalar) != (tl.float32, tl.bfloat16):
            return cast(self, source, to)
        bits = torch.tensor(source.data).bfloat16().view(torch.int16).numpy().view(np.uint16)
        return interpreter.TensorHandle(bits, tl.bfloat16)

    def dot_widening(self: Any, a: Any, b: Any, *rest: Any) -> Any:
        # The interpreter would multiply bfloat16's bit patterns as integers.
        if a.dtype.scalar == tl.bfloat16:
            a, b = cast(self, a, tl.float32), cast(self, b, tl.float32)
        return dot(self, a, b, *rest)

    def reduce_vectorised(self: Any, operands: Any) -> Any:
        # Any other combining function is called once per element.
        known = {"max_nan": np.max, "min_nan": np.min}.get(self.combine_fn.fn.__name__)
        return self.min_max(operands[0], known) if known else reduce(self, operands)

    def patch_tensor_indexing(tensor: Any, scope: Any) -> None:
        # NumPy 2.4 refuses int() of a one-element array, which Triton 3.6 does to loop bounds.
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    # A third of its time would go into checks for overflow, whose results it then drops.
    unchecked = dataclasses.replace(
        interpreter.interpreter_builder.options, sanitize_overflow=False
    )
    patches = [
        (interpreter.interpreter_builder, "options", unchecked),
        (JITFunction, "run", launch),
        (JITFunction, "__call__", call),
        (builder, "cast_impl", cast_rounding),
        (builder, "create_dot", dot_widening),
        (reduce_ops, "apply_impl", reduce_vectorised),
        (interpreter, "_patch_lang_tensor", patch_tensor_indexing),
    ]
    # Masked lanes and NaN probes overflow by design.
    with _INTERPRETER_LOCK, np.errstate(all="ignore"), contextlib.ExitStack() as undo:
        for owner, name, replacement in patches:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, replacement)
        yield


def interpreted(launcher: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(launcher)
    def launch(*tensors: torch.Tensor, **keywords: Any) -> Any:
        with interpreting():
            return launcher(*tensors, **keywords)

    return launch
