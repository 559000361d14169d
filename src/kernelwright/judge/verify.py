"""Verification: nothing counts as a winner until it has passed these probes."""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from kernelwright.base.errors import describe, is_out_of_memory
from kernelwright.base.settings import Settings, cudnn_autotuning_off
from kernelwright.base.tensors import TensorSpec
from kernelwright.judge.reference import InFloat64, WithAllowedError, widened
from kernelwright.measure.compare import Comparison, compare

# If the allowed error reaches this share of the output on every probe, zeros would nearly pass.
BLIND_SHARE = 0.5


@dataclass(frozen=True)
class Probe:
    name: str
    scale: float | None  # of signed random inputs; None keeps the example's values
    perturbs_weights: bool
    plants_nan: bool = False


SIGNED = Probe("signed inputs, perturbed weights", 1.0, True)
RESCALED = Probe("inputs 8 times larger with one NaN, perturbed weights", 8.0, True, True)
AS_GIVEN = Probe("inputs and weights as given", None, False)
PROBES = (SIGNED, RESCALED, AS_GIVEN)

Weights = dict[str, torch.Tensor]
# Runs on these weights and inputs. It may update both, and the updates are compared too.
Subject = Callable[[Weights, tuple[Any, ...]], Any]


@dataclass(frozen=True)
class Verdict:
    failure: str | None
    errors: dict[str, dict[str, float]]  # per probe, for the output nearest to its limit


@contextmanager
def private_rng(device: torch.device, seed: int = 0) -> Iterator[None]:
    """Seeds the global generators, and leaves them as they were."""
    cards = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(cards):
        torch.default_generator.manual_seed(seed)
        for card in cards:
            torch.cuda.default_generators[card.index or 0].manual_seed(seed)
        yield


def _is_float(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.numel() > 0


def _storage(tensor: torch.Tensor) -> torch.Tensor:
    """All that a tensor spans, as one vector. Unlike an expanded tensor, it can be written."""
    return tensor.as_strided((TensorSpec.of(tensor).reach,), (1,))


def _copied_tensor(tensor: torch.Tensor, device: torch.device | None = None) -> torch.Tensor:
    tensor, device = tensor.detach(), device or tensor.device
    if tensor.layout != torch.strided:
        return tensor.to(device, copy=True)
    return _storage(tensor).to(device, copy=True).as_strided(tensor.shape, tensor.stride())


def tensors_within(value: Any) -> list[torch.Tensor]:
    return [leaf for _, leaf in leaves(value, "") if isinstance(leaf, torch.Tensor)]


def with_tensors(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """A deep copy in which ``change`` replaces each tensor, once however often it occurs."""
    tensors = {id(tensor): tensor for tensor in tensors_within(value)}
    return copy.deepcopy(value, {key: change(tensor) for key, tensor in tensors.items()})


def copied(value: Any, device: torch.device | None = None) -> Any:
    """A deep copy. Its tensors have the same strides, gaps and overlaps included."""
    return with_tensors(value, lambda tensor: _copied_tensor(tensor, device))


def _rms(tensor: torch.Tensor) -> float:
    finite = tensor.nan_to_num(0.0, 0.0, 0.0)
    norm = float(
        torch.linalg.vector_norm(finite, dtype=torch.promote_types(tensor.dtype, torch.float32))
    )
    return norm / math.sqrt(tensor.numel())


def _varied_input(probe: Probe, value: torch.Tensor) -> torch.Tensor:
    value = _copied_tensor(value)
    if probe.scale is not None and _is_float(value):
        size = _rms(value)
        # An additive mask holds huge or infinite values, and says nothing of the data's scale.
        _storage(value).normal_(0.0, probe.scale * (size if 0 < size < 1e3 else 1.0))
    return value


def _varied_weight(name: str, weight: torch.Tensor, probe: Probe) -> torch.Tensor:
    weight = _copied_tensor(weight)
    if probe.perturbs_weights and _is_float(weight):
        values = _storage(weight)
        noise = torch.randn_like(values)
        if "var" in name.rsplit(".", 1)[-1]:
            values.mul_(noise.mul_(0.25).exp_())  # variances stay positive
        else:  # additive, so that a scale of one and a bias of zero both move
            size = _rms(weight)
            values.add_(noise, alpha=0.25 * (size if 0 < size < 1e3 else 1.0))
    return weight


def _plant_nan(inputs: tuple[Any, ...]) -> None:
    for _, leaf in leaves(inputs, ""):
        if _is_float(leaf):
            leaf[tuple(size // 2 for size in leaf.shape)] = math.nan
            return


def leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Everything within tuples, lists, mappings, dataclasses and plain objects, by path."""
    if isinstance(value, Mapping):
        children = [(f"[{key!r}]", child) for key, child in value.items()]
    elif isinstance(value, (tuple, list)):
        children = [(f"[{index}]", child) for index, child in enumerate(value)]
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        children = [(f".{f.name}", getattr(value, f.name)) for f in dataclasses.fields(value)]
    elif not isinstance(value, torch.Tensor) and hasattr(value, "__dict__") and path.count(".") < 4:
        children = [(f".{name}", child) for name, child in vars(value).items()]
    else:
        yield path, value
        return
    for step, child in children:
        yield from leaves(child, path + step)


def _observe(
    subject: Subject, weights: Weights, inputs: tuple[Any, ...], convert: Callable[[Any], Any]
) -> dict[str, Any]:
    """The outputs of a run on private copies, and whatever it changed in those copies."""
    given = {"weights": weights, "inputs": inputs}
    private = with_tensors(given, lambda tensor: convert(_copied_tensor(tensor)))
    seen = dict(leaves(subject(private["weights"], private["inputs"]), "output"))
    for kind in given:
        pairs = zip(leaves(given[kind], kind), leaves(private[kind], kind), strict=False)
        for (path, before), (_, after) in pairs:
            if isinstance(before, torch.Tensor) and not _unchanged(convert(before), after):
                seen[path] = after
    return seen


def _unchanged(before: torch.Tensor, after: torch.Tensor) -> bool:
    return torch.equal(before, after) or bool(((before == after) | (before != before)).all())


def _compare_all(
    got: dict[str, Any], allowed: dict[str, Any], exact: dict[str, Any], scales: dict[str, float]
) -> dict[str, Comparison]:
    if unexpected := [path for path in got if path not in allowed and path not in exact]:
        return {unexpected[0]: Comparison("PyTorch neither returns nor changes it")}
    comparisons = {}
    for path, theirs in allowed.items():
        ours = got.get(path)
        if path not in got:
            comparisons[path] = Comparison("it is missing, or was not updated")
        elif isinstance(theirs, torch.Tensor) and isinstance(ours, torch.Tensor):
            comparisons[path] = compare(
                ours, theirs, exact.get(path, theirs), scales.get(path, 0.0)
            )
        elif isinstance(theirs, float) and isinstance(ours, float):
            numbers = (torch.tensor(ours), torch.tensor(theirs))
            comparisons[path] = compare(*numbers, torch.tensor(exact[path], dtype=torch.float64))
        elif type(ours) is not type(theirs) or (isinstance(ours, (int, str)) and ours != theirs):
            comparisons[path] = Comparison(f"it is {ours!r:.60}, not {theirs!r:.60}")
    return comparisons


def verify(
    candidate: Subject,
    reference: Subject,
    weights: Weights,
    inputs: tuple[Any, ...],
    device: torch.device,
    settings: Settings,
    probes: Sequence[Probe] = PROBES,
) -> Verdict:
    """Nothing that is passed in changes. ``settings`` says where TF32's error is allowed."""
    floats = [leaf for _, leaf in leaves((weights, inputs), "") if _is_float(leaf)]
    dtype = max(floats, key=torch.numel).dtype if floats else torch.get_default_dtype()

    def in_float64(weights: Weights, inputs: tuple[Any, ...]) -> Any:
        with InFloat64(dtype):
            return reference(weights, inputs)

    def with_allowed_error(weights: Weights, inputs: tuple[Any, ...]) -> Any:
        with WithAllowedError(settings):
            return reference(weights, inputs)

    errors: dict[str, dict[str, float]] = {}
    scales: dict[str, float] = {}
    blind, skipped = True, "no probe was given"
    for seed, probe in enumerate(probes):
        with private_rng(device, seed), torch.no_grad():
            varied = {name: _varied_weight(name, w, probe) for name, w in weights.items()}
            drawn = with_tensors(inputs, functools.partial(_varied_input, probe))
            if probe.plants_nan:
                _plant_nan(drawn)
            try:
                with cudnn_autotuning_off(), private_rng(device, seed):
                    exact = _observe(in_float64, varied, drawn, widened)
                with private_rng(device, seed):
                    allowed = _observe(with_allowed_error, varied, drawn, lambda value: value)
            except Exception as error:  # the probe lies outside the model's domain
                if is_out_of_memory(error):
                    raise
                skipped = describe(error)
                continue
            try:
                with private_rng(device, seed):
                    got = _observe(candidate, varied, drawn, lambda value: value)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                return Verdict(f"{probe.name}: raised {describe(error)}", errors)
            comparisons = _compare_all(got, allowed, exact, scales)
            del got, allowed, exact, varied, drawn
        for path, comparison in comparisons.items():
            if comparison.failure:
                return Verdict(f"{probe.name}: {path}: {comparison.failure}", errors)
            scales.setdefault(path, comparison.scale)
        blind &= probe.plants_nan or any(
            c.rms_allowed > BLIND_SHARE * c.scale > 0 for c in comparisons.values()
        )
        tightest = max(
            comparisons.values(),
            key=lambda c: c.rms_error / (c.rms_allowed or 1),
            default=Comparison(),
        )
        errors[probe.name] = {
            k: v for k, v in dataclasses.asdict(tightest).items() if k != "failure"
        }
    if not errors:
        return Verdict(f"cannot be judged: the float64 reference raised {skipped}", errors)
    if blind:
        return Verdict("cannot be judged: PyTorch's own error is as large as the output", errors)
    return Verdict(None, errors)
