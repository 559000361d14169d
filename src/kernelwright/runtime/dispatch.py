"""Sends each call to the planned kernels if its guards hold, and to the original code if not.

This file needs only torch: every export includes it.
"""

import collections
import contextlib
import contextvars
import hashlib
import inspect
import itertools
import types
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch._dynamo
import torch.utils._pytree


def generous_recompile_limit() -> Any:
    """Dynamo's default of 8 entries per function is shared by all who compile that function."""
    return torch._dynamo.config.patch(recompile_limit=256)


def tensors_in(*values: Any) -> list[torch.Tensor]:
    leaves = torch.utils._pytree.tree_leaves(values)
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def main_device(tensors: Sequence[torch.Tensor]) -> torch.device | None:
    return max((t.device for t in tensors), key=lambda d: d.type != "cpu", default=None)


def describe_tensor(tensor: torch.Tensor) -> str:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
        return f"{type(tensor).__name__} {tensor.layout}"
    shape = list(tensor.shape)
    strides = [step if size > 1 else 0 for size, step in zip(shape, tensor.stride(), strict=True)]
    return f"{str(tensor.dtype).removeprefix('torch.')}{shape} with strides {strides}"


def describe_inputs(tensors: Sequence[torch.Tensor]) -> str:
    """In no particular order, since Dynamo tells one argument from another."""
    return "; ".join(sorted(map(describe_tensor, tensors)))


def count_hooks(module: torch.nn.Module) -> int:
    """Those that run within its ``forward``."""
    common = torch.nn.modules.module
    tables = [common._global_forward_hooks, common._global_forward_pre_hooks]
    for child in itertools.islice(module.modules(), 1, None):
        tables += [child._forward_hooks, child._forward_pre_hooks]
    return sum(map(len, tables))


def autocast_dtype(device_type: str) -> str | None:
    enabled = torch.is_autocast_enabled(device_type)
    return str(torch.get_autocast_dtype(device_type)) if enabled else None


def is_transformed() -> bool:
    transformed = torch._C._are_functorch_transforms_active() or torch.jit.is_tracing()
    return transformed or torch.autograd.forward_ad._current_level >= 0


def fingerprint(graph: torch.fx.Graph, inputs: Sequence[Any]) -> tuple[str, list[int]]:
    """A key for what a graph computes, whatever its names and its device, and the positions of
    its inputs in the order of their first use."""
    position = {node: index for index, node in enumerate(graph.find_nodes(op="placeholder"))}
    tensors = tensors_in(inputs)
    main = main_device(tensors)
    numbers: dict[torch.fx.Node, int] = {}

    def canonical(value: Any) -> Any:
        if isinstance(value, torch.fx.Node):
            return f"%{numbers.setdefault(value, len(numbers))}"
        return "device" if isinstance(value, torch.device) and value == main else value

    needs_gradient = torch.is_grad_enabled() and any(t.requires_grad for t in tensors)
    lines = [repr((needs_gradient, main and autocast_dtype(main.type), torch.get_default_dtype()))]
    for node in graph.nodes:
        if node.op != "placeholder":
            target = node.target
            if isinstance(target, (types.FunctionType, types.BuiltinFunctionType)):
                target = f"{target.__module__}.{target.__name__}"
            given = torch.fx.node.map_aggregate((node.args, node.kwargs), canonical)
            lines.append(f"{canonical(node)} = {node.op} {target} {given!r}")
    order = [position[node] for node in numbers if node in position]
    for given in (inputs[index] for index in order):
        is_tensor = isinstance(given, torch.Tensor)
        lines.append(f"{describe_tensor(given)} {given.device == main}" if is_tensor else "other")
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:16], order


def compile_apart(forward: Any, **options: Any) -> Callable[..., Any]:
    """``torch.compile`` of a function that calls its first argument, with a cache of its own.

    It borrows the globals of ``forward``, since Dynamo can reach others only by importing them.
    """

    def call(function: Any, args: Any, kwargs: Any) -> Any:
        return function(*args, **kwargs)

    namespace = getattr(inspect.unwrap(forward), "__globals__", globals())
    fresh = types.FunctionType(call.__code__.replace(), namespace)
    return torch.compile(fresh, dynamic=False, **options)


def with_strides(tensor: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    actual = tensor.stride()
    if actual == strides or all(
        a == b or size == 1 for size, a, b in zip(tensor.shape, actual, strides, strict=True)
    ):
        return tensor
    copy = tensor.new_empty_strided(tensor.shape, strides)
    once = tuple(slice(None if step else 1) for step in strides)  # a broadcast cannot be written
    copy[once] = tensor[once]
    return copy


class FusedOperator:
    """A launcher, with the (shape, strides, dtype) of what it takes and returns.

    Kernels have all three built in, so they are checked here rather than trusted.
    """

    def __init__(
        self, launcher: Callable[..., Any], inputs: Sequence[Any], outputs: Sequence[Any]
    ) -> None:
        self.launcher, self.inputs, self.outputs = launcher, inputs, outputs

    def __call__(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        given, device = [], tensors[0].device
        for tensor, (shape, strides, dtype) in zip(tensors, self.inputs, strict=True):
            if tensor.shape != shape or tensor.dtype != dtype or tensor.device != device:
                wrong = f"{describe_tensor(tensor)} on {tensor.device}"
                raise RuntimeError(f"a kernel for {dtype}{list(shape)} on {device} got {wrong}")
            given.append(with_strides(tensor, strides))
        if device.type == "cuda" and device.index != torch.cuda.current_device():
            with torch.cuda.device(device):
                return self(*given)
        results = zip(self.launcher(*given), self.outputs, strict=True)
        return [with_strides(result, strides) for result, (_, strides, _) in results]

    def registered(self) -> Any:
        """As a custom operator, so that Inductor can compile the code around it."""
        names = (f"{self.launcher.__name__}_{number}" for number in itertools.count())
        name = next(name for name in names if not hasattr(torch.ops.kernelwright, name))
        parameters = ", ".join(f"Tensor input{index}" for index in range(len(self.inputs)))
        schema = f"({parameters}) -> Tensor[]"
        torch.library.define(f"kernelwright::{name}", schema, tags=[torch.Tag.needs_exact_strides])
        torch.library.impl(f"kernelwright::{name}", "default", lambda *tensors: self(*tensors))

        def shapes_only(first: torch.Tensor, *_: torch.Tensor) -> list[torch.Tensor]:
            return [first.new_empty_strided(s, step, dtype=d) for s, step, d in self.outputs]

        torch.library.register_fake(f"kernelwright::{name}", shapes_only)
        return getattr(torch.ops.kernelwright, name).default


class Dispatcher:
    """Runs a plan for one kind of device, and counts the calls that it could not take.

    ``graphs`` maps a fingerprint to the function that replaces that graph, or to the options
    with which Inductor compiles it. With no graphs, the plan is to run the original code.
    """

    def __init__(
        self,
        graphs: Mapping[str, Callable[..., Any] | dict[str, Any]],
        *,
        device_type: str,
        inputs: str,
        capability: int = 0,  # of the card that the kernels were built for
        tf32: Sequence[str] = (),  # "conv" and "matmul", where the kernels use it
        autocast: str | None = None,
        hooks: int = 0,
        updates_inputs: bool = False,
    ) -> None:
        self.graphs, self.device_type, self.inputs = graphs, device_type, inputs
        self.capability, self.tf32, self.autocast = capability, tf32, autocast
        self.hooks, self.updates_inputs = hooks, updates_inputs
        self.planned_calls = 0
        self.fallbacks: collections.Counter[str] = collections.Counter()
        self._hooks_checked: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._cards: dict[torch.device, int] = {}
        self._last_match: list[Any] | None = None
        # Whether each graph of the call was planned, and the settings to undo after it.
        self._this_call: contextvars.ContextVar[tuple[list[bool], contextlib.ExitStack]]
        self._this_call = contextvars.ContextVar("this_call")
        self._traced: Callable[..., Any] | None = None

    def __call__(self, forward: Any, module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
        if not self.graphs:
            self.planned_calls += 1
            return forward(module, *args, **kwargs)
        is_flat = not kwargs and all(type(arg) is torch.Tensor for arg in args)
        if reason := self._refusal(module, args if is_flat else tensors_in(args, kwargs)):
            self._count_fallback(reason)
            return forward(module, *args, **kwargs)
        if self._traced is None:
            self._traced = compile_apart(forward, backend=self._backend)
        ran: list[bool] = []
        with contextlib.ExitStack() as settings:
            self._this_call.set((ran, settings))
            if not self.planned_calls:
                settings.enter_context(generous_recompile_limit())
            result = self._traced(forward, (module, *args), kwargs)
        if ran and all(ran):
            self.planned_calls += 1
        else:
            causes = "another mode, argument, attribute, branch or version of torch"
            self._count_fallback(f"the model took a path that was not planned ({causes})")
        return result

    def _count_fallback(self, reason: str) -> None:
        if not self.fallbacks[reason]:
            warnings.warn(f"Kernelwright runs the original code: {reason}", stacklevel=3)
        self.fallbacks[reason] += 1

    def _refusal(self, module: torch.nn.Module, tensors: Sequence[torch.Tensor]) -> str | None:
        """What Dynamo would miss, and what it would stall the call to trace again."""
        if is_transformed():
            return "the call is being traced or transformed"
        if torch.is_grad_enabled() and any(
            tensor.requires_grad for tensor in itertools.chain(tensors, module.parameters())
        ):
            return "gradients are needed (call it under torch.no_grad())"
        if not self._are_planned(tensors):
            return f"the inputs differ from the planned {self.inputs}"
        device = main_device(tensors)
        if device is None or device.type != self.device_type:
            device = main_device([*tensors, *itertools.islice(module.parameters(), 1)])
        if device is None or device.type != self.device_type:
            return f"the inputs are not on {self.device_type}"
        if self.capability:
            if device not in self._cards:
                major, minor = torch.cuda.get_device_capability(device)
                self._cards[device] = 10 * major + minor
            if self._cards[device] != self.capability:
                return f"the kernels were built for sm_{self.capability}"
        if autocast_dtype(device.type) != self.autocast:
            return "autocast differs from the plan's"
        for kind in self.tf32:
            flags = getattr(torch.backends.cudnn if kind == "conv" else torch.backends.cuda, kind)
            if flags.fp32_precision != "tf32":
                return f"the plan uses TF32 for {kind}, which is now off"
        if self.updates_inputs and len(tensors) > 1:
            storages = {tensor.untyped_storage().data_ptr() for tensor in tensors}
            if len(storages) < len(tensors):
                return "the model updates tensors in place, and its inputs share memory"
        newest_hook = torch.utils.hooks.RemovableHandle.next_id
        if self._hooks_checked.get(module) != newest_hook:
            if count_hooks(module) != self.hooks:
                return "hooks were added or removed"
            self._hooks_checked[module] = newest_hook
        return None

    def _are_planned(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Describing them takes as long as a launch, so the last match is remembered."""
        is_plain = all(type(t) is torch.Tensor and t.layout == torch.strided for t in tensors)
        layouts = [(t.dtype, t.shape, t.stride()) for t in tensors] if is_plain else None
        if layouts is None or layouts != self._last_match:
            if describe_inputs(tensors) != self.inputs:
                return False
            self._last_match = layouts
        return True

    def _backend(self, module: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        # By default the guards that Dynamo builds next would trust a weight that is still the same
        # object, although model.half() and model.to() change it in place.
        distrust = torch._dynamo.config.patch(skip_tensor_guards_with_matching_dict_tags=False)
        self._this_call.get()[1].enter_context(distrust)
        key, order = fingerprint(module.graph, inputs)
        plan, whole = self.graphs.get(key), module.forward
        if isinstance(plan, dict):
            whole = torch._inductor.compile(module, inputs, options=plan)

        def run(*given: Any) -> Any:
            self._this_call.get()[0].append(plan is not None)
            return plan(*[given[index] for index in order]) if callable(plan) else whole(*given)

        return run


def dispatch(
    dispatchers: Sequence[Dispatcher], forward: Any, module: torch.nn.Module, args: Any, kwargs: Any
) -> Any:
    """The first dispatcher takes every call that is not on another's kind of device."""
    if torch.compiler.is_compiling():  # someone else is tracing, and wants the original
        return forward(module, *args, **kwargs)
    for other in dispatchers[1:]:
        if any(tensor.device.type == other.device_type for tensor in tensors_in(args, kwargs)):
            return other(forward, module, args, kwargs)
    return dispatchers[0](forward, module, args, kwargs)
