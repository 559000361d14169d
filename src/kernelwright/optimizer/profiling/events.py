"""Runs steps under PyTorch's profiler, and turns what it saw into plain records."""

import contextlib
import functools
import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch._dynamo.eval_frame import skip_code
from torch.autograd import DeviceType, profiler

from kernelwright.measure.timer import Call
from kernelwright.optimizer.profiling.traffic import ALLOCATIONS

Kind = Literal[
    "step",
    "module",
    "node",  # of autograd's graph, at work in the backward pass
    "compiled",  # a frame that Dynamo compiled, or within it the code that Inductor made
    "operator",
    "wrapper",  # an operator that does no work itself: a view, an allocation or a composite
    "subclass",  # a tensor subclass at work on the operator around it
    "launch",  # a call of CUDA's runtime or driver
    "kernel",  # or a copy or fill on the card
    "other",
]
_PREFIXES: dict[str, Kind] = {
    "kernelwright step": "step",
    "kernelwright module ": "module",
    "autograd::engine::evaluate_function: ": "node",
    "## Call CompiledFxGraph ": "compiled",
    "Torch-Compiled Region": "compiled",
    "PythonSubclass": "subclass",
}
_UNDECLARED_VIEWS = (  # their schemas do not say so
    *("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "as_strided_", "set_"),
    *("detach_", "resize_", "squeeze_", "unsqueeze_", "t_", "transpose_"),
)
_MEMORY, RELEASE, LEAST_RELEASED_BYTES = "[memory]", "freeing memory", 2**20
_STEP, _MODULE, *_ = _PREFIXES
# Unlike with record_function, a kernel that is launched right within such a span is linked to it.
_Span = torch._C._profiler._RecordFunctionFast


@dataclass(frozen=True)
class Event:
    kind: Kind
    name: str
    start: int  # nanoseconds
    end: int
    lane: int = 0  # a thread, or for a kernel its stream
    id: int = 0  # a kernel shares it with its launch. The other kinds are numbered apart.
    link: int = 0  # of a kernel: the id of the innermost span around its launch, or 0
    sequence: int = -1  # a node has that of the operator which made it
    shapes: Sequence[Sequence[int]] = ()


def recorded(step: Call, steps: int, model: torch.nn.Module, device: torch.device) -> list[Event]:
    on_card = device.type == "cuda"
    recording = profiler.profile(
        use_kineto=True,
        use_device="cuda" if on_card else None,
        record_shapes=True,
        profile_memory=not on_card,
    )
    with _modules_marked(model), recording:
        for _ in range(steps):
            with _Span(_STEP):
                step()
    # The raw events, because building the profiler's own tables takes far longer than the steps.
    events: list[Any] = recording.kineto_results.events()  # type: ignore[union-attr]
    spans = [_plain(e) for e in events if not (_is_echo(e) or e.name() == _MEMORY)]
    return spans + _releases([event for event in events if event.name() == _MEMORY], spans)


def _releases(changes: Sequence[Any], spans: Sequence[Event]) -> list[Event]:
    """Giving a large tensor back to the system takes a CPU milliseconds, between two operators.

    The profiler only notes when that begins, so it counts until whatever happens next.
    """
    edges = [time for span in spans for time in (span.start, span.end)]
    times = sorted([*edges, *(change.start_ns() for change in changes)])
    large = (change for change in changes if -change.nbytes() >= LEAST_RELEASED_BYTES)
    return [
        Event("operator", RELEASE, change.start_ns(), times[after], change.start_thread_id())
        for change in large
        if (after := bisect_right(times, change.start_ns())) < len(times)
    ]


def _marked(label: str, call: Any, /, *args: Any, **kwargs: Any) -> Any:
    with _Span(label):
        return call(*args, **kwargs)


@contextlib.contextmanager
def _modules_marked(model: torch.nn.Module) -> Iterator[None]:
    """Through the slot that ``Module.compile`` fills, which Dynamo does not look at.

    Hooks would change what runs: they end PyTorch's fast paths, and a plan refuses new ones.
    """
    skip_code(_marked.__code__)
    slot = "_compiled_call_impl"
    with contextlib.ExitStack() as undo:
        for name, module in model.named_modules():
            state = vars(module)
            if slot in state:
                undo.callback(state.__setitem__, slot, state[slot])
            else:
                undo.callback(state.pop, slot)
            call = state.get(slot) or module._call_impl
            state[slot] = functools.partial(_marked, _MODULE + name, call)
        yield


def _is_echo(event: Any) -> bool:
    """The profiler repeats the user's annotations on the card's timeline."""
    return event.device_type() != DeviceType.CPU and event.is_user_annotation()


def _plain(event: Any) -> Event:
    kind, name = _kind_of(event.name())
    start, link = event.start_ns(), event.linked_correlation_id()
    end, id = start + event.duration_ns(), event.correlation_id()
    if event.device_type() != DeviceType.CPU:
        return Event("kernel", event.name(), start, end, event.device_resource_id(), id, link)
    thread, sequence = event.start_thread_id(), event.sequence_nr()
    return Event(
        "launch" if link else kind, name, start, end, thread, id, 0, sequence, event.shapes()
    )


@functools.cache
def _kind_of(name: str) -> tuple[Kind, str]:
    for prefix, kind in _PREFIXES.items():
        if name.startswith(prefix):
            return kind, name.removeprefix(prefix) if kind in ("module", "node") else kind
    if re.match("cu(da)?[A-Z]", name):
        return "launch", name
    if re.fullmatch(r"\w+::\w+", name) and (forms := torch._C._jit_get_schemas_for_operator(name)):
        return "wrapper" if any(map(_is_wrapper, forms)) else "operator", name
    return "other", name


def _is_wrapper(schema: Any) -> bool:
    if schema.name.partition("::")[2] in {*ALLOCATIONS, *_UNDECLARED_VIEWS}:
        return True
    if "name" in schema.overload_name.lower():  # the forms for named tensors are all composites
        return False
    full_name = f"{schema.name}.{schema.overload_name}".rstrip(".")
    if not torch._C._dispatch_has_kernel(full_name):  # only TorchScript knows it
        return False
    is_view = any(each.alias_info and not each.alias_info.is_write for each in schema.returns)
    return is_view or torch._C._dispatch_has_kernel_for_dispatch_key(
        full_name, "CompositeImplicitAutograd"
    )
