"""Runs one model, a candidate or a baseline, in a throwaway process. It decides nothing.

Probes, warm-up and timing all use ``stage`` and ``run``, so they look alike from inside.
"""

import base64
import contextlib
import gc
import importlib
import io
import os
import pickle
import sysconfig
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_map_only
from triton.runtime import Autotuner, interpreter

from kernelwright.base.memory import keep_freed_memory, poison_new_memory
from kernelwright.base.settings import Settings, allow_tf32_in_templates
from kernelwright.base.tensors import TensorSpec
from kernelwright.judge.calls import (
    Call,
    Seen,
    input_tensors,
    perform,
    plain,
    views_of_inputs,
    weight_path,
)
from kernelwright.judge.probes import private_rng
from kernelwright.judge.problem import Problem
from kernelwright.judge.values import Weights, storage
from kernelwright.judge.weights import match_names, state_of
from kernelwright.judge.window import Place, Window, spec_at, tensor_at
from kernelwright.measure.kernels import busy_ms
from kernelwright.measure.lock import load_libraries
from kernelwright.measure.timer import await_full_bandwidth, evict_cache, time_span
from kernelwright.runtime.build import hash_triton_ahead
from kernelwright.runtime.driver import poison_free_blocks, release_persisting_cache_lines
from kernelwright.runtime.interpreter import interpreting

FENCE_BYTES = 2**16


class _Runner:
    device: torch.device
    window: Window | None = None
    model_class: Any = None  # None for a baseline
    model: torch.nn.Module
    forward: Callable[..., Any]
    built_from: str | None = None
    names: dict[str, str] | None = None  # of its weights, by the reference's
    given_dtypes: dict[str, torch.dtype]
    calls: list[Call]
    buffers: list[torch.Tensor]
    seed: int
    interpreted_launches = 0
    peak_bytes = 0
    lasting = contextlib.ExitStack()

    def prepare(self, device: str) -> None:
        self.device, self.buffers = torch.device(device), []
        os.environ["PATH"] += os.pathsep + sysconfig.get_path("scripts")  # for ninja
        keep_freed_memory()  # or page faults would skew the race
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
            load_libraries(self.device)
        else:
            self._interpret_triton()

    def _interpret_triton(self) -> None:
        launch = interpreter.InterpretedFunction.run

        def counted(*args: Any, **keywords: Any) -> Any:
            self.interpreted_launches += 1
            return launch(*args, **keywords)

        interpreter.InterpretedFunction.run = counted
        Autotuner._bench = lambda *args, **keywords: [0.0] * 3  # the first configuration wins
        self.lasting.enter_context(interpreting())

    def load(
        self,
        problem: str,
        source: str,
        shape: str,
        settings: dict[str, bool],
        candidate: str | None = None,
        environment: dict[str, str] | None = None,
        inherits_globals: bool = False,
    ) -> bool:
        """Says whether there is a model to build."""
        self.problem = Problem.load(Path(problem), shape, source)
        if self.built_from is None:
            Settings(**settings).apply()
        if candidate is None or self.model_class:
            return True
        os.environ.update(environment or {})
        module = self.problem.import_candidate(Path(candidate), inherits_globals)
        self.model_class = getattr(module, "ModelNew", None)
        return isinstance(self.model_class, type) and issubclass(self.model_class, torch.nn.Module)

    def build(self, training: bool, mode: str | None) -> None:
        """A model that an earlier shape has built alike is kept, with whatever it has cached."""
        with private_rng(self.device):
            given = self.problem.init_inputs()
            if self.model_class and repr(given) == self.built_from:
                return
            model = (self.model_class or self.problem.module.Model)(*given)
        self.built_from, self.names = repr(given), None
        if self.model_class:
            model._apply(self._moved_between_fences)
        self.forward = self.model = model.to(self.device)
        if not training:
            model.eval()
        if mode:
            self.forward = _compiled(model, mode)
        elif accelerate := getattr(self.problem.module, "accelerate", None):
            self.forward = accelerate(model)

    def _moved_between_fences(self, tensor: torch.Tensor) -> torch.Tensor:
        """Only a weight that must move anyway: nothing can be holding on to its address."""
        if tensor.device == self.device or tensor.layout != torch.strided or not tensor.numel():
            return tensor
        moved = _fenced(TensorSpec.of(tensor), self.device)
        storage(moved).copy_(storage(tensor))
        return moved

    def open_window(self, size: int, on_card: bool, address: str) -> None:
        if self.window:
            self.window.close()
        self.window = Window(size, on_card, address)

    def load_weights(self, places: dict[str, Place]) -> dict[str, str]:
        """Returns the model's own name for each weight that it has."""
        assert self.window
        given = {name: tensor_at(self.window.bytes, place) for name, place in places.items()}
        own, self.given_dtypes = state_of(self.model), {n: w.dtype for n, w in given.items()}
        if self.names is None:
            self.names = match_names(given, own)
        state = {ours: given[name].reshape(own[ours].shape) for name, ours in self.names.items()}
        self.model.load_state_dict(state, strict=False)
        self._settle()
        return self.names

    def _weights(self) -> Weights:
        own = state_of(self.model)
        return {name: own[ours] for name, ours in (self.names or {}).items()}

    def stage(
        self, structure: str, places: list[Place], refill: bool, seed: int, poison: bool
    ) -> None:
        """``refill`` writes into the tensors of the last calls, where they fit."""
        assert self.window
        specs, old = [spec_at(place) for place in places], self.buffers[-len(places) :]
        if not (refill and specs == [TensorSpec.of(buffer) for buffer in old]):
            old = [(_fenced if poison else TensorSpec.empty)(spec, self.device) for spec in specs]
        self.buffers, self.seed = old, seed
        for buffer, place in zip(self.buffers, places, strict=True):
            storage(buffer.detach()).copy_(storage(tensor_at(self.window.bytes, place)))
        unpickler = pickle.Unpickler(io.BytesIO(base64.b64decode(structure)))
        unpickler.persistent_load = self.buffers.__getitem__  # type: ignore[assignment]
        self.calls = unpickler.load()
        if self.device.type != "cuda":
            poison_new_memory(poison)
            return
        with contextlib.suppress(torch.OutOfMemoryError):  # see `release`
            torch.empty(self.peak_bytes, dtype=torch.uint8, device=self.device)
        if self.peak_bytes and not poison:  # or whoever follows the larger release would lose
            await_full_bandwidth(self.device)
        release_persisting_cache_lines()
        evict_cache(self.device)
        if poison:  # last, because the eviction leaves its own temporaries in free blocks
            poison_free_blocks()
        torch.cuda.reset_peak_memory_stats()

    def run(self, how: str) -> dict[str, Any]:
        """``how`` is probe, time or profile. All outputs are delivered before it returns."""
        assert self.window
        self.window.used, results = 0, []
        backward = self.calls[0].output_gradients is not None
        trainable = {n: w for n, w in self._weights().items() if backward and w.requires_grad}

        def make(calls: list[Call]) -> None:
            results.extend([perform(self.forward, call, trainable) for call in calls])

        def timed() -> float:
            # A process that has slept makes its first call 0.3 ms late, so that one leads in.
            lead_in, rest = self.calls[:-1][:1], self.calls[len(self.calls) > 1 :]
            ms = time_span(partial(make, lead_in), partial(make, rest), self.device, True)
            return ms * len(self.calls) / len(rest)

        reply: dict[str, Any] = {}
        with (
            private_rng(self.device, self.seed),
            torch.set_grad_enabled(backward),
            _no_collection(),
        ):
            if how == "time":
                reply["ms"] = timed()
            elif how == "profile":
                reply["busy_ms"] = busy_ms(timed, self.device)
            else:  # no wait for the device, so that work left on another stream is missed
                make(self.calls)
        reply["outputs"] = [self._deliver(seen) for seen in reversed(results)][::-1]
        if how == "probe":
            reply["views"] = views_of_inputs(results[-1], self.calls[-1])
        self._settle()
        return reply | {"used": self.window.used, "interpreted": self.interpreted_launches > 0}

    def leftovers(self, indices: list[int], with_weights: bool) -> dict[str, Any]:
        """What has become of the inputs of these calls, and of the weights."""
        assert self.window
        if self.window.on_card:  # the supervisor has copied the outputs
            self.window.used = 0
        weights = {}
        for name, weight in self._weights().items() if with_weights else ():
            given = self.given_dtypes[name]  # the window has no room for a wider one
            wider = weight.itemsize > given.itemsize
            weights[weight_path(name)] = weight.detach().to(given) if wider else weight
        reply = {
            "inputs": [self._deliver(input_tensors(self.calls[index])) for index in indices],
            "weights": self._deliver(weights),
            "settings": vars(Settings.current()),
        }
        self._settle()
        return reply

    def release(self) -> None:
        """Gives a crowded card's memory back. ``stage`` reserves it again, off the clock."""
        self.peak_bytes = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        self.calls, self.buffers = [], []
        torch.cuda.empty_cache()

    def _deliver(self, seen: Seen) -> dict[str, Any]:
        assert self.window
        described: dict[str, Any] = {}
        for path, value in seen.items():
            if not isinstance(value, torch.Tensor):
                described[path] = {"value": plain(value)}
            elif type(value) not in (torch.Tensor, torch.nn.Parameter):
                described[path] = {"refused": f"a {type(value).__name__}"}
            elif value.layout != torch.strided or value.is_meta or value.is_nested:
                described[path] = {"refused": "a tensor without dense storage"}
            else:
                gaps = TensorSpec.of(value).reach > value.numel()
                place = self.window.put(value.contiguous() if gaps else value)
                described[path] = {"place": place, "device": str(value.device)}
        return described

    def _settle(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()


def _fenced(spec: TensorSpec, device: torch.device) -> torch.Tensor:
    """An empty tensor between stretches of NaN, so that a read past its ends shows."""
    size = spec.reach * spec.torch_dtype.itemsize
    whole = torch.full((size + 2 * FENCE_BYTES,), 0xFF, dtype=torch.uint8, device=device)
    inner = whole.untyped_storage()[FENCE_BYTES : FENCE_BYTES + size]
    return whole.new_empty(0, dtype=spec.torch_dtype).set_(inner, 0, spec.shape, spec.strides)


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """A full collection over torch's objects takes longer than a batch."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _compiled(model: torch.nn.Module, mode: str) -> Callable[..., Any]:
    allow_tf32_in_templates()  # for good, since a baseline has this process to itself
    compiled = torch.compile(model, mode=mode, dynamic=False)
    if mode != "reduce-overhead":
        return compiled

    def replay(*args: Any, **keywords: Any) -> Any:
        # The next replay overwrites its outputs, and a candidate may not do that either.
        torch.compiler.cudagraph_mark_step_begin()
        return tree_map_only(torch.Tensor, torch.clone, compiled(*args, **keywords))

    return replay


# Once, before any fork. torch's extension builder itself would start CUDA, which no fork survives.
importlib.import_module("setuptools.command.build_ext")
hash_triton_ahead()
_runner = _Runner()


def __getattr__(name: str) -> Any:
    return getattr(_runner, name)
