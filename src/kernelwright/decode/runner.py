"""Keeps an engine and its recorded step from call to call, and lends them to one at a time."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from kernelwright.base.errors import BadInput, describe, is_out_of_memory
from kernelwright.base.rounding import padded, rounded_up
from kernelwright.decode.checkpoint import Checkpoint
from kernelwright.decode.choosing import engine_for
from kernelwright.decode.engine import Chooser, Engine
from kernelwright.decode.request import Request
from kernelwright.decode.sampling.reset import boundaries
from kernelwright.decode.sampling.sampler import Sampler
from kernelwright.decode.sampling.settings import Sampling, check_integer
from kernelwright.decode.schedule.launch import check_runtime
from kernelwright.decode.stepping import Steps

# A new engine costs seconds, so a cache doubles, until that would waste too much memory.
LEAST_CONTEXT, LARGEST_GROWTH = 1024, 8192


@dataclass(frozen=True)
class Started:
    steps: Steps
    prefill_seconds: float
    runtime: str


class Runner:
    def __init__(
        self, checkpoint: Checkpoint, context: int | None = None, runtime: str | None = None
    ) -> None:
        check_runtime(runtime)
        self._most_positions = checkpoint.config.max_position_embeddings
        if context is not None:
            name = "context, which the model's max_position_embeddings bounds,"
            check_integer(name, context, 2, self._most_positions)
        self.checkpoint, self.context, self._runtime = checkpoint, context, runtime
        self.lock = threading.RLock()  # held by whoever starts or takes a step
        self._engine: Engine | None = None
        self._recorded: tuple[Sampler, Callable[[], None]] | None = None
        self._steps: Steps | None = None

    def start(self, request: Request) -> Started:
        """Prefills. The steps of an earlier call end here."""
        device = self.checkpoint.device
        backend = torch.get_device_module(device)
        on_device = backend.stream(backend.current_stream(device))
        # What is made in inference mode could not be updated by a later call outside it.
        with self.lock, on_device, torch.inference_mode(False), torch.no_grad():
            if self._steps:
                self._steps.close()
            try:
                return self._start(request)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                what = f"the model with a context of {self._context_for(request.length)}"
                raise BadInput(f"{what} ran out of memory: {describe(error)}") from error

    def _start(self, request: Request) -> Started:
        engine = self._engine_for(request.length)
        sampler, step = self._step_for(engine, request.sampling)
        began = time.perf_counter()
        engine.prefill(request.prompt)
        sampler.start(request.prompt, request.seed)
        self._steps = steps = Steps(step, engine.state, request.new_tokens)
        runtime = engine.schedule.launch.runtime if engine.state.is_cuda else "cpu"
        return Started(steps, steps.began - began, runtime)

    def _context_for(self, length: int) -> int:
        stepped = rounded_up(length, LARGEST_GROWTH)
        return self.context or min(padded(length, LEAST_CONTEXT), stepped, self._most_positions)

    def _engine_for(self, length: int) -> Engine:
        if self._engine is None or self._engine.context < length:
            self._engine = self._recorded = None  # two caches may not fit
            context = self._context_for(length)
            self._engine = engine_for(self.checkpoint.model, context, self._runtime)
        return self._engine

    def _step_for(self, engine: Engine, sampling: Sampling) -> tuple[Sampler, Callable[[], None]]:
        if self._recorded is None or self._recorded[0].sampling != sampling:
            kinds = self._boundaries if sampling.reset else None
            sampler = Sampler(sampling, engine.model.shape.vocabulary, engine.model.device, kinds)
            self._recorded = sampler, engine.stepper(self._chooser(sampler))
        return self._recorded

    def _chooser(self, sampler: Sampler) -> Chooser:
        return sampler

    @cached_property
    def _boundaries(self) -> Tensor:
        return boundaries(self.checkpoint.tokenizer, self.checkpoint.config.vocab_size)
