"""Lets an export run its plan for callers that leave autograd on and never use it.

KernelBench times its candidates that way. This file needs only torch and ``dispatch.py``: every
export includes it.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.utils.stateless

from kernelwright.runtime.dispatch import Dispatcher, dispatch, hook_counts, is_transformed

# By model: the circumstances of a call that could be replayed, and of one that could not.
_replayable: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
_not_replayable: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
_differentiated: weakref.WeakSet[Any] = weakref.WeakSet()


def dispatch_under_autograd(
    dispatchers: Sequence[Dispatcher], forward: Any, module: torch.nn.Module, args: Any, kwargs: Any
) -> Any:
    """The first call runs the original code. Later ones take the plan, until a gradient is asked
    for: that one comes from a replay of the original code, which then runs every such call."""

    def call() -> Any:
        return dispatch(dispatchers, forward, module, args, kwargs)

    if torch.compiler.is_compiling() or module in _differentiated or is_transformed():
        return call()
    if any(dispatcher.backward for dispatcher in dispatchers):
        return call()
    if kwargs or any(type(arg) is not torch.Tensor for arg in args) or any(hook_counts(module)):
        return call()
    weights = dict(module.named_parameters())
    tensors = (*args, *weights.values())
    autocasts = torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu")
    has_plan = not all(dispatcher.is_original for dispatcher in dispatchers)
    if autocasts or not has_plan or not any(tensor.requires_grad for tensor in tensors):
        return call()
    modes = [child.training for child in module.modules()]
    circumstances = modes, [(arg.shape, arg.dtype, arg.device) for arg in args]
    if _replayable.get(module) == circumstances:
        return _Replayed.apply(call, forward, module, modes, list(weights), *tensors)
    if _not_replayable.get(module) == circumstances:
        return call()
    before = _traces_left(module, args)
    result = call()
    is_pure = _traces_left(module, args) == before and _depends_only_on(tensors, result)
    (_replayable if is_pure else _not_replayable)[module] = circumstances
    if is_pure:
        result.grad_fn.register_prehook(lambda _: _differentiated.add(module))
    return result


def _random_states(tensors: Sequence[torch.Tensor]) -> list[Any]:
    cards = {tensor.device for tensor in tensors if tensor.is_cuda}
    states = [torch.get_rng_state(), *map(torch.cuda.get_rng_state, cards)]
    return [state.tolist() for state in states]


def _traces_left(module: torch.nn.Module, args: Sequence[torch.Tensor]) -> list[Any]:
    """Changes if a call does anything that a replay would do twice, or differently."""
    tensors = [*args, *module.parameters()]
    attributes: list[Any] = []
    for child in module.modules():
        # Running statistics are written, and never read, in the mode that updates them.
        if not isinstance(child, torch.nn.modules.batchnorm._NormBase):
            tensors += child.buffers(recurse=False)
        attributes += vars(child).values()
    tensors += [value for value in attributes if isinstance(value, torch.Tensor)]
    return [
        _random_states(tensors),
        [(id(tensor), tensor.is_inference() or tensor._version) for tensor in tensors],
        [(id(value), isinstance(value, (list, dict)) and len(value)) for value in attributes],
    ]


def _depends_only_on(tensors: Sequence[torch.Tensor], result: Any) -> bool:
    if type(result) is not torch.Tensor or result.grad_fn is None:
        return False
    edges = [torch.autograd.graph.get_gradient_edge(t) for t in tensors if t.requires_grad]
    seen: set[Any] = {None, *(edge.node for edge in edges)}
    waiting: list[Any] = [result.grad_fn]
    while waiting:
        if (node := waiting.pop()) not in seen:
            if hasattr(node, "variable"):  # a leaf that is neither an input nor a parameter
                return False
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return True


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: Any, forward: Any, module: Any, modes: Any, names: Any, *tensors: Any
    ) -> Any:
        ctx.original = forward, module, modes, names
        ctx.save_for_backward(*tensors)
        return call().detach()  # autograd is off in here, so the plan takes the call

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        forward, module, modes, names = ctx.original
        _differentiated.add(module)
        children = list(module.modules())
        present_modes = [child.training for child in children]
        tensors = ctx.saved_tensors
        before = _random_states(tensors)
        with torch.enable_grad():
            # Aliases keep apart an input that is given twice, or that derives from another.
            aliases = [tensor.view_as(tensor) for tensor in tensors]
            count = len(aliases) - len(names)
            state = dict(zip(names, aliases[count:], strict=True))
            state |= {name: buffer.clone() for name, buffer in module.named_buffers()}
            with torch.nn.utils.stateless._reparametrize_module(module, state, tie_weights=True):
                _set_modes(children, modes)
                result = forward(module, *aliases[:count])
                _set_modes(children, present_modes)
        if _random_states(tensors) != before:
            raise RuntimeError(
                "the model has begun to draw random numbers, so the gradient of this call is lost; "
                "call it again, and its original code will run"
            )
        wanted = [alias for alias in aliases if alias.requires_grad]
        found = iter(
            torch.autograd.grad(
                result, wanted, gradients, create_graph=torch.is_grad_enabled(), allow_unused=True
            )
        )
        return *[None] * 5, *(next(found) if alias.requires_grad else None for alias in aliases)


def _set_modes(modules: Sequence[torch.nn.Module], modes: Sequence[bool]) -> None:
    for module, training in zip(modules, modes, strict=True):
        module.training = training
