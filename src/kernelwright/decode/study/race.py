"""One process's measurement at one context: all are checked, and then take turns."""

import gc
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch
from torch import nn
from torch.autograd import DeviceType, profiler

from kernelwright.base.errors import KernelwrightError
from kernelwright.base.progress import progress
from kernelwright.base.tensors import dtype_name
from kernelwright.decode.model import Model
from kernelwright.decode.proof import drawn_tokens
from kernelwright.decode.reading import read_model
from kernelwright.decode.study.checking import checked, exact_dtype, references
from kernelwright.decode.study.contenders import Contender, runtimes_of
from kernelwright.decode.study.peers import Peer
from kernelwright.measure.lock import DeviceLock
from kernelwright.measure.timer import await_full_bandwidth, in_turns, time_span

OURS = "ours"
STEPS, ROUNDS = 16, 11  # in a sample; samples of each contender


@dataclass(frozen=True)
class Race:
    """Only what JSON can hold. The last four are by contender."""

    context: int
    exact: str  # the type that logits were compared with
    defaults: dict[str, str]  # for each of our models, the contender that a user gets
    samples: dict[str, list[float]]  # milliseconds per token
    step_bytes: dict[str, int]
    logits: dict[str, dict[str, float]]
    kernels: dict[str, int]  # in a step, where they were counted


def sample_ms(contender: Contender, tokens: Sequence[int], device: torch.device) -> float:
    """Per token, after all of ``tokens``. The last of them keeps the card busy as timing begins."""

    def lead_in() -> None:
        contender.seek(tokens[-1], len(tokens) - 1)
        contender.step()

    def run() -> None:
        for _ in range(STEPS):
            contender.step()

    ms = time_span(lead_in, run, device)
    if (reached := contender.place()[1]) != len(tokens) + STEPS:
        raise KernelwrightError(f"it reached position {reached}, not {len(tokens) + STEPS}")
    return ms / STEPS


def _kernels_in_step(contender: Contender, tokens: Sequence[int], device: torch.device) -> int:
    """With copies and fills, which the card starts as it does kernels."""
    contender.seek(tokens[-1], len(tokens) - 1)
    torch.cuda.synchronize(device)
    recording = profiler.profile(use_kineto=True, use_device="cuda")
    with recording:
        contender.step()
    events = recording.kineto_results.events()  # type: ignore[union-attr]
    return sum(e.device_type() == DeviceType.CUDA and not e.is_user_annotation() for e in events)


@contextmanager
def _named(name: str, context: int) -> Iterator[None]:
    try:
        yield
    except KernelwrightError as error:
        raise type(error)(f"{name}, at a context of {context}: {error}") from error


def _timed(
    contenders: Mapping[str, Contender], tokens: Sequence[int], device: torch.device
) -> dict[str, list[float]]:
    def sample(name: str) -> float:
        with _named(name, len(tokens)):
            return sample_ms(contenders[name], tokens, device)

    if device.type == "cuda":
        await_full_bandwidth(device)
    return in_turns(contenders, sample, ROUNDS)


def race(
    source: nn.Module,
    models: Mapping[str, Model],
    peers: Sequence[str],
    context: int,
    lock: DeviceLock,
    count_kernels: bool = False,
) -> Race:
    """Our runtimes for each of ``models``, beside ``peers`` that run ``source``.

    Call it outside any ``DeviceLock``, which choosing an engine by measurement would wait for.
    Counting kernels leaves the profiler attached, which slows this process's later launches.
    """
    device, length, theirs = lock.device, context + STEPS, read_model(source)
    tokens = drawn_tokens(theirs, context)
    contenders: dict[str, Contender] = {}
    model_of: dict[str, Model] = {}
    defaults: dict[str, str] = {}
    gc.collect()  # an earlier race's caches
    for label, model in models.items():
        progress(f"context {context}: building {label}")
        for runtime, ours in runtimes_of(model, length).items():
            name = f"{label} {runtime}"
            contenders[name], model_of[name] = ours, model
            defaults.setdefault(label, name)
    gc.collect()  # a graph's end may free its stream's cuBLAS workspace, which the peers will use
    with lock.held(), torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        for name in peers:
            progress(f"context {context}: building {name}")
            with _named(name, context):
                contenders[name], model_of[name] = Peer(name, source, length, lock), theirs
        progress(f"context {context}: checking and timing")
        by_format = {model.shape.weights: model for model in model_of.values()}
        expected = {format: references(source, each, tokens) for format, each in by_format.items()}
        logits = {}
        for name, contender in contenders.items():
            with _named(name, context):
                logits[name] = checked(contender, tokens, *expected[model_of[name].shape.weights])
        samples = _timed(contenders, tokens, device)
        counted = contenders if count_kernels and device.type == "cuda" else {}
        kernels = {name: _kernels_in_step(each, tokens, device) for name, each in counted.items()}
    return Race(
        context,
        dtype_name(exact_dtype(theirs.shape.heads, context, device)),
        defaults,
        samples,
        {name: model.step_bytes(context + STEPS // 2) for name, model in model_of.items()},
        {name: comparison.errors for name, comparison in logits.items()},
        kernels,
    )
