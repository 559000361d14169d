"""Sends each call to the planned kernels if its guards hold, and to the original code if not.

This file needs only torch and its neighbours: every export includes it.
"""

import collections
import contextlib
import contextvars
import itertools
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch._dynamo

from kernelwright.runtime.entrance import NOT_TRACED, Entrance, call_traced
from kernelwright.runtime.operators import Frozen
from kernelwright.runtime.sharing import overlap_test
from kernelwright.runtime.sizes import Sizes, pass_on_marks
from kernelwright.runtime.staged import Staged
from kernelwright.runtime.tracing import (
    autocast_dtype,
    configure_dynamo,
    describe_inputs,
    fingerprint,
    is_weight,
    main_device,
    needs_gradient,
    tensors_passed,
    tracing_settings,
)
from kernelwright.runtime.watch import WeightsConverted, guards_on, picker, watched

OTHER_INPUTS = "the inputs differ from the planned"
OTHER_PATH = (
    "the model took a path that was not planned "
    "(another mode, argument, attribute, branch or version of torch)"
)
SHARED_MEMORY = "the model updates a tensor in place that shares memory with another"
_UNLESS_CONVERTED = contextlib.suppress(WeightsConverted)  # made once, since every call enters it


def hook_counts(module: torch.nn.Module) -> list[int]:
    """Of each table of hooks that run within its ``forward``."""
    common = torch.nn.modules.module
    kinds = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
    tables = [getattr(common, f"_global_{kind}") for kind in kinds]
    for child in itertools.islice(module.modules(), 1, None):
        tables += [getattr(child, f"_{kind}") for kind in kinds]
    return [*map(len, tables)]


def is_transformed() -> bool:
    transformed = torch._C._are_functorch_transforms_active() or torch.jit.is_tracing()
    return transformed or torch.autograd.forward_ad._current_level >= 0


def _are_plain(tensors: Sequence[torch.Tensor]) -> bool:
    return all(type(t) is torch.Tensor and t.layout == torch.strided for t in tensors)


def _without_autocast(function: Callable[..., Any], device_type: str) -> Callable[..., Any]:
    """A rewritten graph spells its casts out."""

    def run(*inputs: Any) -> Any:
        with torch.autocast(device_type, enabled=False):
            return function(*inputs)

    return run


class Dispatcher:
    """Runs one plan, and counts the calls that it could not take.

    ``graphs`` maps a fingerprint to what replaces that graph. With no graphs, the plan is to run
    the original code. The graphs in ``replayed`` run through ``replayer``, from CUDA graphs.
    """

    def __init__(
        self,
        graphs: Mapping[str, Callable[..., Any] | Frozen | Staged],
        *,
        device_type: str,
        inputs: str,
        sizes: Sizes | None = None,  # in place of exactly those inputs
        backward: bool = False,
        capability: int = 0,  # of the card that the kernels were built for
        tf32: Sequence[str] = (),  # "conv", "rnn" and "matmul", where the kernels use it
        autocast: str | None = None,
        hooks: int = 0,
        replayed: Sequence[str] = (),
        replayer: Any = None,
    ) -> None:
        self.graphs, self.device_type, self.inputs = graphs, device_type, inputs
        self.is_original = not graphs
        self.sizes, self.backward = sizes, backward
        self.capability, self.tf32, self.autocast = capability, tf32, autocast
        self.hooks, self.replayed, self.replayer = hooks, replayed, replayer
        self.planned_calls = 0
        self.fallbacks: collections.Counter[str] = collections.Counter()
        self._hooks_checked: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._hooked: list[int] | None = None  # which tables had any when the model was traced
        self._cards: dict[torch.device, int] = {}
        self._recurs = False  # without our settings, tracing it again would give other graphs
        self._unmet = set(graphs)  # any of them may yet turn out to recur
        self._breaks = False  # Dynamo's inner frames outlive ``trace_afresh``
        self._modes: set[bool] = set()
        self.replays: list[Any] = []
        self._matches: dict[Any, bool] = {}
        self._last_fit: tuple[int, Any] = (-1, None)  # how many inputs, and guards on them
        # For each graph of the call, why it was not planned. Then the settings to undo after it.
        self._this_call: contextvars.ContextVar[tuple[list[str | None], Any]]
        self._this_call = contextvars.ContextVar("this_call")
        self._traced: Any = None
        self._watches = True  # the weights, in place of Dynamo's slower guards on them

    def __call__(self, forward: Any, module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
        """For a call that it does not refuse."""
        if self.is_original:
            self.planned_calls += 1
            return forward(module, *args, **kwargs)
        if self.sizes:
            args, kwargs = self.sizes.marked(args, kwargs)
        with _UNLESS_CONVERTED:
            return self._through_dynamo(forward, (module, *args), kwargs)
        self._watches = False
        self.trace_afresh()
        return self._through_dynamo(forward, (module, *args), kwargs)

    def _through_dynamo(self, forward: Any, args: Any, kwargs: Any) -> Any:
        if (entrance := self._traced) is None:
            entrance = self._traced = Entrance(forward, self._backend)
        ran: list[str | None] = []
        self._this_call.set((ran, None))
        if (result := entrance.if_traced(forward, args, kwargs)) is NOT_TRACED:
            result = self._tracing_if_needed(entrance, ran, forward, args, kwargs)
        if ran and not any(ran):
            self.planned_calls += 1
        else:
            self.count_fallback(next(filter(None, ran), OTHER_PATH))
        return result

    def _tracing_if_needed(self, entrance: Entrance, ran: list[str | None], *call: Any) -> Any:
        with contextlib.ExitStack() as settings:
            self._this_call.set((ran, settings))
            # They cost too much for every call, so only for those that Dynamo is likely to trace.
            mode = torch.is_inference_mode_enabled()
            if mode not in self._modes or self._recurs or self._unmet:
                settings.enter_context(tracing_settings())
            elif self._breaks:  # others may have filled the inner frames' caches
                settings.callback(configure_dynamo())
            if torch.nn.parallel.DistributedDataParallel._get_active_ddp_module():
                # Dynamo would cut the graph at each bucket of gradients, past recognition.
                settings.enter_context(torch._dynamo.config.patch(optimize_ddp=False))
            settings.callback(lambda: entrance.were_whole.add(len(ran) == 1 and not self._breaks))
            result = entrance.tracing(*call)
        if ran and not any(ran):
            self._modes.add(mode)
        return result

    def trace_afresh(self) -> None:
        """Dynamo's guards lose their shortcut for good if a module swaps weights or dies."""
        self._traced = None
        self._modes.clear()
        while self.replays:
            self.replays.pop().forget()

    def start_afresh(self) -> None:
        """Forgets the calls so far, and the memory that their CUDA graphs hold."""
        self.planned_calls = 0
        self.fallbacks.clear()
        self._modes.clear()
        if self.replayed:
            self.trace_afresh()
        for replay in self.replays:
            replay.forget()

    def count_fallback(self, reason: str) -> None:
        if not self.fallbacks[reason]:
            warnings.warn(f"Kernelwright runs the original code: {reason}", stacklevel=3)
        self.fallbacks[reason] += 1

    def refusal(self, module: torch.nn.Module, tensors: Sequence[torch.Tensor]) -> str | None:
        """What Dynamo would miss, and what it would stall the call to trace again."""
        if is_transformed():
            return "the call is being traced or transformed"
        count, last_fit = self._last_fit
        is_as_before = len(tensors) == count and last_fit.check(*tensors)
        if not is_as_before and (reason := self._misfit(module, tensors)):
            return reason
        if autocast_dtype(self.device_type) != self.autocast:
            return "autocast differs from the plan's"
        if self.tf32 and (reason := self.tf32_refusal()):
            return reason
        newest_hook = torch.utils.hooks.RemovableHandle.next_id
        if self._hooks_checked.get(module) != newest_hook:
            counts = hook_counts(module)
            hooked = [at for at, count in enumerate(counts) if count]
            if sum(counts) != self.hooks or self._hooked not in (None, hooked):
                return "hooks were added or removed"
            self._hooked, self._hooks_checked[module] = hooked, newest_hook
        return None

    def tf32_refusal(self) -> str | None:
        for kind in self.tf32:
            if torch._C._get_fp32_precision_getter("cuda", kind) != "tf32":
                return f"the plan uses TF32 for {kind}, which is now off"
        return None

    def _misfit(self, module: torch.nn.Module, tensors: Sequence[torch.Tensor]) -> str | None:
        if not self._are_planned(tensors):
            return f"{OTHER_INPUTS} {self.sizes or self.inputs}"
        device = of_inputs = main_device(tensors)
        if device is None or device.type != self.device_type:
            device = main_device([*tensors, *itertools.islice(module.parameters(), 1)])
        if device is None or device.type != self.device_type:
            return f"the inputs are not on {self.device_type}"
        if self.capability:
            if device not in self._cards:
                major, minor = torch.cuda.get_device_capability(device)
                # ROCm numbers AMD's cards alike.
                self._cards[device] = 0 if torch.version.hip else 10 * major + minor
            if self._cards[device] != self.capability:
                return f"the kernels were built for sm_{self.capability}"
        if device == of_inputs and _are_plain(tensors):
            self._last_fit = len(tensors), guards_on(tensors)
        return None

    def _are_planned(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Describing them takes as long as a launch, so the answers are remembered."""
        if not _are_plain(tensors):
            return not self.sizes and describe_inputs(tensors) == self.inputs
        layouts = tuple((t.dtype, t.shape, t.stride()) for t in tensors)
        if (fits := self._matches.get(layouts)) is None:
            if len(self._matches) > 4096:
                self._matches.clear()
            fits = self._matches[layouts] = bool(
                self.sizes.dims(tensors) if self.sizes else describe_inputs(tensors) == self.inputs
            )
        return fits

    def _backend(self, module: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        overlaps = overlap_test(module.graph, inputs)
        function, is_planned = self.compiled(module, inputs)
        reason = None if is_planned else OTHER_PATH

        def run(*given: Any) -> Any:
            if overlaps and overlaps(given):
                self._this_call.get()[0].append(SHARED_MEMORY)
                return call_traced(module.forward, given)
            self._this_call.get()[0].append(reason)
            return call_traced(function, given)

        is_whole = self._traced.is_tracing_all()
        self._breaks |= not is_whole
        # Only a call that is one graph has done nothing yet when its weights turn out to be stale.
        guarded: Callable[..., Any] = run
        if self._watches and is_whole:
            guarded = watched(run, module.graph)
        else:
            distrust = torch._dynamo.config.patch(skip_tensor_guards_with_matching_dict_tags=False)
            self._this_call.get()[1].enter_context(distrust)
        return pass_on_marks(guarded, module.graph) if self.sizes else guarded

    def compiled(self, module: torch.fx.GraphModule, inputs: list[Any]) -> tuple[Any, bool]:
        """What runs one of Dynamo's graphs, and whether that is the plan."""
        key, order = fingerprint(module.graph, inputs)
        if (planned := self.graphs.get(key)) is None:
            return module.forward, False
        self._unmet.discard(key)
        self._recurs |= any("kernelwright.recurrent" in str(n.target) for n in module.graph.nodes)
        if isinstance(planned, Staged) and self.backward and key in self.replayed:
            self.replays.append(self.replayer(lambda: key in self.replayed))
            return planned.compiled(module, inputs, self.replays[-1])
        frozen, is_planned = None, True
        if isinstance(planned, Staged):
            order = list(range(len(inputs)))
            function, is_planned = planned.compiled(module, inputs)
            # Dynamo turns itself off around what a backend returns, and once is enough.
            function = torch._dynamo.eval_frame.innermost_fn(function)
            if key not in self.replayed:
                return function, is_planned
        else:
            frozen = planned if isinstance(planned, Frozen) else None
            function = planned.function if isinstance(planned, Frozen) else planned
            if autocast_dtype(self.device_type):
                function = _without_autocast(function, self.device_type)
        placeholders = module.graph.find_nodes(op="placeholder")
        moving = [at for at, index in enumerate(order) if not is_weight(placeholders[index])]
        replay = key in self.replayed and self.replayer(function, moving)
        self.replays += [replay] if replay else []
        in_order = picker(order)

        def run(*given: Any) -> Any:
            ordered = list(in_order(given))
            if frozen:
                ordered += frozen.constants(ordered)
            return replay(ordered) if replay and key in self.replayed else function(*ordered)

        return run, is_planned


def dispatch(
    dispatchers: Sequence[Dispatcher], forward: Any, module: torch.nn.Module, args: Any, kwargs: Any
) -> Any:
    """The call goes to the first dispatcher that takes it. The very first counts the others."""
    if torch.compiler.is_compiling():  # someone else is tracing, and wants the original
        return forward(module, *args, **kwargs)
    if len(dispatchers) == 1 and dispatchers[0].is_original:
        return dispatchers[0](forward, module, args, kwargs)
    is_flat = not kwargs and {*map(type, args)} <= {torch.Tensor}
    tensors = args if is_flat else tensors_passed(args, kwargs)
    backward = torch.is_grad_enabled() and needs_gradient(
        itertools.chain(tensors, module.parameters())
    )
    reasons = []
    for dispatcher in dispatchers:
        if dispatcher.backward == backward:
            if not (reason := dispatcher.refusal(module, tensors)):
                return dispatcher(forward, module, args, kwargs)
            reasons.append(reason)
    dispatchers[0].count_fallback(_nearest(reasons, backward))
    return forward(module, *args, **kwargs)


def _nearest(reasons: Sequence[str], backward: bool) -> str:
    if not reasons and backward:
        return "gradients are needed (call it under torch.no_grad(), or optimize with backward)"
    if not reasons:
        return "only calls that need gradients were planned"
    others = (reason for reason in reasons if not reason.startswith(OTHER_INPUTS))
    return next(others, reasons[0] if len(set(reasons)) == 1 else f"{OTHER_INPUTS} shapes")
