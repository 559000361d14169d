"""What is to be optimized, and how."""

import copy
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from kernelwright.base.errors import BadInput, describe
from kernelwright.base.settings import Settings
from kernelwright.base.target import Target, resolve_device
from kernelwright.judge.values import Weights, copied, tensors_within, with_tensors
from kernelwright.judge.verify import Subject, Verdict, verify
from kernelwright.judge.workers import report_wait
from kernelwright.measure.lock import DeviceLock
from kernelwright.runtime.dispatch import main_device

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class Options:
    budget: float = 60.0
    force: bool = False
    target: str | None = None
    precision: str | None = None
    frozen: bool = False
    shapes: str | None = None  # as the flag spells them
    backward: bool = False
    every_peer: bool = False  # also those with CUDA graphs, where launches cannot matter

    def __post_init__(self) -> None:
        if not (isinstance(self.budget, (int, float)) and 0 <= self.budget < math.inf):
            raise BadInput(f"budget must be a number of seconds from 0 up, not {self.budget!r}")
        if self.target is not None:
            Target.named(self.target)


def as_arguments(example_inputs: Any) -> Arguments:
    if isinstance(example_inputs, torch.Tensor):
        return (example_inputs,), {}
    if isinstance(example_inputs, Mapping):
        return (), dict(example_inputs)
    if isinstance(example_inputs, (tuple, list)):
        return tuple(example_inputs), {}
    kinds = "a tensor, a tuple or list of arguments, or a dict of keyword arguments"
    raise BadInput(f"the example inputs must be {kinds}, not {type(example_inputs).__name__}")


def duplicate(model: torch.nn.Module, share_tensors: bool = False) -> torch.nn.Module:
    # deepcopy refuses tensors that autograd computed, such as the weight under weight_norm.
    attributes = (value for module in model.modules() for value in vars(module).values())
    memo = {id(t): t.detach() for t in attributes if isinstance(t, torch.Tensor) and not t.is_leaf}
    if share_tensors:
        memo |= {id(t): t for t in itertools.chain(model.parameters(), model.buffers())}
    try:
        return copy.deepcopy(model, memo)
    except (TypeError, RuntimeError, copy.Error) as error:
        raise BadInput(f"the model cannot be copied for trial runs: {describe(error)}") from error


def check_model(model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise BadInput(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    compiled = (torch.jit.ScriptModule, torch._dynamo.OptimizedModule)
    if isinstance(model, compiled) or model._compiled_call_impl is not None:
        raise BadInput("the model is already compiled or scripted; pass the original module")
    if "forward" in vars(model):
        raise BadInput("forward was replaced on this instance; define it on the model's class")


class Job:
    """``model`` is ours to run, which may update it. ``example`` is never run, only copied."""

    def __init__(self, model: torch.nn.Module, example: Arguments) -> None:
        self.model, self.example = model, example
        tensors = [*tensors_within(example), *model.parameters(), *model.buffers()]
        self.device = resolve_device(str(main_device(tensors) or "cpu"))
        # The TF32 flags say nothing of the CPU.
        self.settings = Settings.current() if self.device.type == "cuda" else Settings()
        self.lock = DeviceLock(self.device, report_wait)

    def arguments(self) -> Arguments:
        arguments: Arguments = copied(self.example)
        return arguments

    def verify(self, module: torch.nn.Module) -> Verdict:
        """``module`` against the model. Both run on the same copies of the model's weights."""
        weights = dict(self.model.named_parameters()) | dict(self.model.named_buffers())
        subjects = _subject(module), _subject(self.model)
        with self.lock.held():
            return verify(
                *subjects, dict(weights), self.example, self.device, self.settings, model=self.model
            )


def _subject(module: torch.nn.Module) -> Subject:
    parameters = dict(module.named_parameters())

    def run(weights: Weights, example: tuple[Any, ...]) -> Any:
        given: Weights = {
            name: torch.nn.Parameter(weight, parameters[name].requires_grad)  # as Dynamo saw it
            if name in parameters
            else weight
            for name, weight in weights.items()
        }
        result = torch.func.functional_call(module, given, *example)
        weights.update(given)  # a buffer may have been replaced rather than updated
        return result

    return run


class Parked:
    """Arguments that wait in host memory, so that keeping them costs the card nothing."""

    def __init__(self, example: Arguments) -> None:
        self.example = copied(example, torch.device("cpu"))
        pairs = zip(tensors_within(self.example), tensors_within(example), strict=True)
        self.devices = {id(parked): original.device for parked, original in pairs}

    def restored(self) -> Arguments:
        example: Arguments = with_tensors(self.example, lambda t: copied(t, self.devices[id(t)]))
        return example
