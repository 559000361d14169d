"""Counts the work of each operator in one step of the code as it is written."""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass

from kernelwright.base.settings import Settings
from kernelwright.base.tensors import is_strided
from kernelwright.measure.flops import Product, by_name, product_of
from kernelwright.optimizer.profiling.quantized import Origins
from kernelwright.optimizer.profiling.traffic import (
    GATHERS,
    Storage,
    Traffic,
    changes_layout,
    elements,
    storage_of,
    touched,
)
from kernelwright.runtime.tracing import tensors_in

Key = tuple[str, tuple[tuple[int, ...], ...]]
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_GROUPS = {
    "norm": re.compile("(batch|layer|group|rms|weight)_norm"),
    "softmax": re.compile("softmax"),
    "pooling": re.compile("pool"),
    "indexing": re.compile("embedding|index|scatter|gather"),
    "copy": re.compile("^(clone|copy_|_to_copy|cat|stack|repeat)$|_pad|(slice|select)_backward"),
}


@dataclass(frozen=True)
class Work:
    """Of one call of an operator."""

    group: str
    bytes: int
    flops: int | None = 0  # None for an extension's operator
    arithmetic: str | None = None
    handicap: str | None = None  # what in a product's shapes is unfit for tensor cores
    unpacks: bool = False  # it works on narrow weights alone
    widened: str | None = None  # the narrow type of a factor that this product takes as floats
    is_generated: bool = False  # a program of ours, whose operations are fused already


def key_of(operator: str, shapes: Sequence[Sequence[int]]) -> Key:
    """Finds a call again in the profiler's events. ``shapes`` has one for each argument.

    Under a dispatch mode PyTorch avoids some updates in place, and a compiler may pick another
    variant of a product. Neither changes the key.
    """
    if (product := product_of(operator)) and len(shapes) > product.factors[1]:
        kind = product.kind + " backward" * operator.endswith("backward")
        return kind, tuple(tuple(shapes[at]) for at in product.factors)
    return operator.rstrip("_"), tuple(tuple(shape) for shape in shapes if shape)


class Ledger(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, settings: Settings, inputs: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self.settings = settings
        self.calls: dict[Key, list[Work]] = defaultdict(list)  # each in the order of the step
        self.flops: Counter[str] = Counter()
        self._origins = Origins(filter(is_strided, inputs))
        self._written: set[Storage] = set()
        self._fetched = Traffic()  # of what was there before the step

    def least_bytes(self, results: Iterable[torch.Tensor]) -> int:
        """If no intermediate value ever went to memory."""
        stored = Traffic(t for t in results if is_strided(t) and storage_of(t) in self._written)
        return self._fetched.total + stored.total

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if isinstance(func, torch._ops.HigherOrderOperator):
            if "flex" not in func.name():  # whose functions are for single scores, not tensors
                args = [self._counted(each) if callable(each) else each for each in args]
            return func(*args, **kwargs)
        if any(map(is_traceable_wrapper_subclass, types)):
            return NotImplemented  # the subclass goes first, and comes back with plain tensors
        if _is_composite(func):
            with self:  # autograd's layer takes these apart, but inference mode skips that layer
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        result = func(*args, **kwargs)
        is_countable = all(map(is_strided, tensors_in([args, kwargs, result])))
        if is_countable and torch.Tag.inplace_view not in func.tags:
            self._note(func, args, kwargs, result)
        return result

    def _counted(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any) -> Any:
            with self:
                return function(*args)

        return run

    def _note(self, func: Any, args: Sequence[Any], kwargs: Any, result: Any) -> None:
        operator, parameters = func._schema.name, func._schema.arguments
        name = operator.partition("::")[2]
        named = by_name(func, args, kwargs)
        updated = [each.name for each in parameters if each.alias_info and each.alias_info.is_write]
        reads, writes = touched(name, named, updated, result)
        if not (reads or writes):
            return
        read, written = Traffic(), Traffic()
        for tensor, most in reads:
            read.add(tensor, most)
            if storage_of(tensor) not in self._written:
                self._fetched.add(tensor, most)
        for tensor, most in writes:
            written.add(tensor, most)
        self._written.update(written.by_storage)
        inputs, outputs = [tensor for tensor, _ in reads], [tensor for tensor, _ in writes]
        group = "layout" if changes_layout(name, named, result) else _group(func, inputs, outputs)
        work = Work(group, read.total + written.total, 0 if func.namespace == "aten" else None)
        if (product := product_of(operator)) and outputs:
            work = self._of_product(work, product, named, outputs[0])
        if self._origins.follow(name, named, inputs, outputs) and not product:
            work = replace(work, unpacks=True)
        shapes = [each.shape if torch.is_tensor(each) else () for each in named.values()]
        self.calls[key_of(operator, shapes)].append(work)

    def _of_product(
        self, work: Work, product: Product, named: dict[str, Any], result: torch.Tensor
    ) -> Work:
        factors, arithmetic = product.factors_in(named), product.arithmetic(named, self.settings)
        flops = product.flops(factors, named, result)
        self.flops[arithmetic] += flops
        widened = next(filter(None, map(self._origins.widened, tensors_in(factors))), None)
        group = "attention" if product.kind == "attention" else "product"
        handicap = _handicap(product.kind, factors, named)
        return Work(group, work.bytes, flops, arithmetic, handicap, widened=widened)


def _is_composite(func: Any) -> bool:
    if not torch._C._dispatch_has_kernel(func.name()):  # such as prim::device
        return False
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, func.name())
    own = any(map(has_kernel, ("CPU", "CUDA", "CompositeExplicitAutograd")))
    return has_kernel(_COMPOSITE.name) and not own


def _group(func: Any, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> str:
    name = func._schema.name.partition("::")[2]
    if func.namespace != "aten":
        return "other"
    for group, pattern in _GROUPS.items():
        if pattern.search(name):
            return group
    sizes = [max(map(elements, each), default=0) for each in (inputs, outputs)]
    return "reduction" if sizes[1] < sizes[0] and name not in GATHERS else "elementwise"


def _handicap(kind: str, factors: Sequence[Any], named: dict[str, Any]) -> str | None:
    left, right = factors
    if kind == "convolution" and named["groups"] > 1:
        return "grouped"
    if kind == "matrix" and 1 in (*left.shape[-2:], *right.shape[-2:], left.dim(), right.dim()):
        return "vector"
    if kind not in ("matrix", "convolution"):
        return None
    sizes = right.shape[:2] if kind == "convolution" else right.shape[-2:]
    return "misaligned" if any(size * left.element_size() % 16 for size in sizes) else None
