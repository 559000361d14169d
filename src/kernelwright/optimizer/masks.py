"""Finds the attention masks that a model builds only because it is traced.

Eager code can look at a mask, and pass ``is_causal`` or nothing in its place. A trace cannot, so
it builds the mask, repeats shared keys to suit it, and gets a kernel that skips no tile.
"""

import contextlib
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Graph, Node
from torch.overrides import TorchFunctionMode

from kernelwright.optimizer.aliases import updated_by
from kernelwright.optimizer.job import Job
from kernelwright.runtime.edits import (
    ATTENTION,
    CAUSAL,
    GROUPED,
    UNMASKED,
    attention_arguments,
    attentions,
)
from kernelwright.runtime.sharing import memories_of
from kernelwright.runtime.tracing import name_of, traced_value

MASKED = "masked"
# Each gives the same result on every call and on every device.
_REPEATABLE = {
    *("arange", "ones", "zeros", "full", "new_ones", "new_zeros", "new_full", "tril", "triu"),
    *("getitem", "expand", "unsqueeze", "view", "reshape", "contiguous", "to", "bool", "cat"),
    *("add", "sub", "mul", "floordiv", "abs", "cumsum", "diff", "where"),
    *("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "invert"),
}


def _form_of(mask: torch.Tensor) -> str:
    if mask.dtype != torch.bool or not mask.numel():
        return MASKED
    once = mask[tuple(slice(None if step else 1) for step in mask.stride()[:-2])]
    if once.all():
        return UNMASKED
    is_square = mask.dim() > 1 and mask.shape[-1] == mask.shape[-2]
    return CAUSAL if is_square and torch.equal(once, torch.ones_like(once).tril_()) else MASKED


class _Masks(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.forms: set[str | None] = set()

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch._C._nn.scaled_dot_product_attention:
            mask = attention_arguments(args, kwargs or {}).get("attn_mask")
            self.forms.add(None if mask is None else _form_of(mask))
        return function(*args, **kwargs or {})


def needs_no_masks(job: Job) -> bool:
    """Whether eager goes without every mask that could be dropped.

    A mask lets a hidden NaN spread, and ``is_causal`` may not. So eager's choice must stand.
    """
    # Higher-order operators may refuse the mode. Any other error has shown in the first run.
    with job.lock.held(brief=True), contextlib.suppress(Exception), _Masks() as seen:
        args, kwargs = job.arguments()
        job.model(*args, **kwargs)
        return None in seen.forms and seen.forms.isdisjoint({CAUSAL, UNMASKED})
    return False


def _is_repeatable(node: Node) -> bool:
    name = name_of(node)
    functions = getattr(torch, name, None), getattr(operator, name, None)
    is_torchs = node.op == "call_method" or (
        node.op == "call_function" and node.target in functions
    )
    return is_torchs and name.strip("_") in _REPEATABLE


def _constant_form(mask: Node, updated: set[int]) -> str:
    nodes, waiting = set(), [mask]
    while waiting:
        if (node := waiting.pop()) not in nodes:
            nodes.add(node)
            waiting += node.all_input_nodes
    if not all(map(_is_repeatable, nodes)) or not updated.isdisjoint(memories_of([*nodes])):
        return MASKED
    values: dict[Node, Any] = {}

    def on_host(given: Any) -> Any:
        if isinstance(given, torch.device) or str(given).startswith("cuda"):
            return torch.device("cpu")
        return given

    # A card that is given by its number stays one, and does not mix with the host.
    with unset_fake_temporarily(), torch.device("cpu"), contextlib.suppress(RuntimeError):
        for node in sorted(nodes):
            given = torch.fx.node.map_aggregate((node.args, node.kwargs), on_host)
            args, kwargs = torch.fx.node.map_arg(given, values.__getitem__)
            function = node.target if callable(node.target) else getattr(torch.Tensor, node.target)
            values[node] = function(*args, **kwargs)
        return _form_of(values[mask])
    return MASKED


def _repeats(heads: Node, last_updates: dict[int, Node]) -> int:
    """How often ``x[:, :, None].expand(...).reshape(...)`` repeats each head, or else 1."""
    if (heads.op, heads.target) != ("call_method", "reshape"):
        return 1
    expanded: Any = heads.args[0]
    if (expanded.op, expanded.target) != ("call_method", "expand"):
        return 1
    source, wide, flat = (traced_value(each) for each in (expanded.args[0], expanded, heads))
    updates = (last_updates.get(memory) for memory in memories_of([expanded, heads]))
    if wide.dim() != 5 or any(update and update > heads for update in updates):
        return 1
    batch, groups, repeats, *rest = wide.shape
    shapes = (batch, groups, 1, *rest), (batch, groups * repeats, *rest)
    # In float32, shared keys would leave PyTorch only its unfused attention.
    return int(repeats) if (source.shape, flat.shape) == shapes and flat.itemsize == 2 else 1


def attention_edits(graph: Graph) -> tuple[str, ...]:
    """One edit, or none. It is for a model whose eager form needs no such masks."""
    if not (nodes := attentions(graph)):
        return ()
    calls = (node for node in graph.nodes if node.op in ("call_function", "call_method"))
    last_updates = {memory: node for node in calls for memory in memories_of(updated_by(node))}
    known: dict[Any, str] = {None: MASKED}  # which leaves a call as it is
    forms = []
    for node in nodes:
        given = attention_arguments(node.args, node.kwargs)
        mask: Any = given.get("attn_mask")
        if mask not in known:
            known[mask] = _constant_form(mask, set(last_updates))
        query, key, value = (traced_value(given[name]) for name in ("query", "key", "value"))
        is_static = all(isinstance(n, int) for t in (query, key, value) for n in t.shape)
        if known[mask] == MASKED or not is_static or given.get("is_causal"):
            forms.append(MASKED)
            continue
        repeats = {_repeats(given[name], last_updates) for name in ("key", "value")}
        is_grouped = repeats != {1} and len(repeats) == 1 and query.shape[:2] == key.shape[:2]
        forms.append(f"{known[mask]} {GROUPED}" if is_grouped else known[mask])
    return () if set(forms) == {MASKED} else (f"{ATTENTION} {', '.join(forms)}",)
