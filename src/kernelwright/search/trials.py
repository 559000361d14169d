"""What workers do with a candidate: compile it, time it and verify it. Arguments are JSON."""

import functools
import importlib
import statistics
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch

from kernelwright.base.settings import Settings, cudnn_autotuning_off
from kernelwright.base.tensors import Draw, TensorSpec
from kernelwright.compiler.graph.regions import Region
from kernelwright.compiler.patterns.pattern import IMPORT_PLANNED, Pattern
from kernelwright.judge.verify import AS_GIVEN, RESCALED, verify
from kernelwright.judge.workers import report_wait
from kernelwright.measure.hardware import ceilings
from kernelwright.measure.lock import DeviceLock, load_libraries
from kernelwright.measure.timer import Call, peak_memory, time_calls, time_replays
from kernelwright.runtime.build import compile_kernel, preload, resources
from kernelwright.runtime.hazards import hazard_in
from kernelwright.runtime.interpreter import interpreted
from kernelwright.runtime.operators import Frozen, FusedOperator
from kernelwright.runtime.program import Program
from kernelwright.search.samples import random_inputs

MOST_SPILLED_BYTES = 400  # per thread; a few spills in a long tail cost little
TENSOR_MEMORY_COLUMNS = 512  # on sm_100, where it holds the accumulators
MOST_REPLAYED_CALLS, MOST_REPLAYED_BYTES = 10, 2**28  # of one graph, and of its calls' inputs
Json = dict[str, Any]


def _sampling(region: Region) -> dict[str, Any]:
    """How a worker draws fitting values, for the inputs that are not just standard normal.

    Weights are scaled so that products have a variance near one.
    """
    if isinstance(region, Pattern):
        return region.draws()
    return {"weight": Draw("normal", region.computation.anchor.depth**-0.5)}


def describe_region(region: Region, device: torch.device, settings: Settings) -> Json:
    """All that a worker needs to run candidates for the region."""
    return {
        "reference": region.specification("reference"),
        "inputs": {name: asdict(spec) for name, spec in region.inputs.items()},
        "outputs": [asdict(spec) for spec in region.outputs],
        "sampling": _sampling(region),
        "device": str(device),
        "settings": asdict(settings),
        "threads": torch.get_num_threads(),
    }


def compile_program(program: Json, capability: int, shared_bytes: int) -> str | None:
    """Why the program is not worth running on such a card, if it is not."""
    kernels = Program.from_json(program).kernels
    # The deepest pipeline is the likeliest to be too large, which spares compiling the rest.
    for kernel in sorted(kernels, key=lambda kernel: -kernel.stages):
        used = resources(compiled := compile_kernel(kernel, capability))
        if used.shared_bytes > shared_bytes:
            return f"{kernel.name} needs {used.shared_bytes} bytes of shared memory"
        if (columns := getattr(compiled.metadata, "tmem_size", 0) or 0) > TENSOR_MEMORY_COLUMNS:
            return f"{kernel.name} needs {columns} columns of tensor memory"
        if used.spilled_bytes > MOST_SPILLED_BYTES and not kernel.seldom_runs:
            return f"{kernel.name} spills {used.spilled_bytes} bytes"
        if hazard := hazard_in(compiled):
            return f"{kernel.name} {hazard}"
    return None


def enter(device_name: str, threads: int) -> torch.device:
    device = torch.device(device_name)
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def warm_up(device: str, imported: str) -> None:
    """Pays for what a first trial would, before a search's clock runs."""
    importlib.import_module(imported)
    load_libraries(enter(device, torch.get_num_threads()))


def load(program: Program, region: Json, device: torch.device) -> Callable[..., Any]:
    Settings(**region["settings"]).apply()
    launcher = program.load()
    is_in_triton = any(mark in program.launcher for mark in (IMPORT_PLANNED, "triton.jit"))
    if (program.kernels or is_in_triton) and device.type != "cuda":
        launcher = interpreted(launcher)
    else:
        for kernel in program.kernels:
            preload(kernel.load(), kernel)
    inputs, outputs = (
        [(spec.shape, spec.strides, spec.torch_dtype) for spec in map(TensorSpec.from_json, specs)]
        for specs in (region["inputs"].values(), region["outputs"])
    )
    if program.packed is None or (at := program.packed_input) is None:
        return FusedOperator(launcher, inputs, outputs)
    inputs[at] = program.packed.shape, program.packed.strides, program.packed.torch_dtype
    pack, operator = program.load("_pack"), FusedOperator(launcher, inputs, outputs)
    frozen = Frozen(lambda *given: [pack(given[at])], operator, [at])
    return lambda *given: operator(*given[:at], *frozen.constants(given), *given[at + 1 :])


def calls_as_in_a_model(
    function: Callable[..., Any], region: Json, inputs: tuple[torch.Tensor, ...]
) -> list[Call]:
    """They share their activations, and each has weights of its own.

    Within a model the layer before has just left the activations in the cache, while the weights
    were last read a whole pass ago.
    """
    size = sum(TensorSpec.from_json(spec).nbytes for spec in region["inputs"].values())
    calls: list[Call] = [functools.partial(function, *inputs)]
    for _ in range(min(MOST_REPLAYED_BYTES // max(size, 1), MOST_REPLAYED_CALLS) - 1):
        choices = zip(
            region["inputs"], inputs, random_inputs(region, inputs[0].device), strict=True
        )
        given = [own if "weight" in name else shared for name, shared, own in choices]
        calls.append(functools.partial(function, *given))
    return calls


def time_program(
    program: Json, region: Json, device_time: bool = False
) -> tuple[float, int | None]:
    """Milliseconds per call, and peak bytes. ``device_time`` leaves the host's share out."""
    device, loaded = enter(region["device"], region["threads"]), Program.from_json(program)
    if not loaded.is_ours:
        torch.compiler.reset()  # or a long-lived worker would reach Dynamo's limits
    function = load(loaded, region, device)

    def measure() -> tuple[float, int | None]:
        inputs = random_inputs(region, device)
        if not loaded.kernels:
            with lock.held_except_while_compiling():
                function(*inputs)
        calls = {"trial": lambda: function(*inputs)}
        if device_time:
            in_a_model = calls_as_in_a_model(function, region, inputs)
            for call in in_a_model if loaded.packed else ():
                call()  # which packs its weight
            samples = time_replays(in_a_model, device, rounds=5)
        else:
            samples = time_calls(calls, device, rounds=3)["trial"]
        return statistics.median(samples), peak_memory(calls["trial"], device)

    lock = DeviceLock(device, report_wait)
    with lock.held(brief=True):
        return measure()  # in a function, so that its tensors are gone before the lock is


def verify_program(program: Json, region: Json, with_nan: bool = False) -> str | None:
    """The failure, if there is one. Without a card the kernels run in the interpreter."""
    device = enter(region["device"], region["threads"])
    function = load(Program.from_json(program), region, device)
    reference = Program("reference", region["reference"]).load()
    # A card's kernels meet NaN later, within the whole model. Interpreted ones may never.
    probes = [AS_GIVEN] if device.type == "cuda" and not with_nan else [AS_GIVEN, RESCALED]

    def weights_and_input() -> tuple[dict[str, torch.Tensor], tuple[torch.Tensor]]:
        first, *others = random_inputs(region, device)
        return dict(zip(list(region["inputs"])[1:], others, strict=True)), (first,)

    with DeviceLock(device, report_wait).held(), cudnn_autotuning_off():
        return verify(
            lambda weights, inputs: function(*inputs, *weights.values()),
            lambda weights, inputs: reference(*inputs, *weights.values()),
            *weights_and_input(),
            device,
            Settings(**region["settings"]),
            probes,
        ).failure


def ceiling(name: str, device: str, threads: int) -> float:
    return ceilings.ceiling(name, enter(device, threads), report_wait)
