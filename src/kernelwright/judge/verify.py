"""Verification: nothing counts as a winner until it has passed these probes."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kernelwright.base.errors import describe, is_out_of_memory
from kernelwright.base.settings import Settings, cudnn_autotuning_off
from kernelwright.judge.calls import Seen
from kernelwright.judge.outcomes import BLIND_SHARE, compare_all
from kernelwright.judge.probes import Probe, private_rng, varied_input, varied_weight
from kernelwright.judge.recurrences import WithRoundedRecurrences
from kernelwright.judge.reference import InFloat64, WithAllowedError, attributes_widened, widened
from kernelwright.judge.type_limits import TypeLimits
from kernelwright.judge.values import (
    Weights,
    copied_tensor,
    is_float,
    leaves,
    unchanged,
    with_tensors,
)
from kernelwright.measure.compare import FLOOR_ULPS, Comparison, compare, tightest

SIGNED = Probe("signed inputs, perturbed weights", 1.0, True)
RESCALED = Probe("inputs 8 times larger with one NaN, perturbed weights", 8.0, True, True)
AS_GIVEN = Probe("inputs and weights as given", None, False)
PROBES = (SIGNED, RESCALED, AS_GIVEN)
MOST_LENT_ERROR = 0.02  # as a share of an output's own scale
UNJUDGED = "cannot be judged"  # begins a failure that the model causes, whatever the candidate
GRADIENTS = "gradients"  # the key under which a subject with a backward pass returns them

# Runs on these weights and inputs. It may update both, and the updates are compared too.
Subject = Callable[[Weights, tuple[Any, ...]], Any]


@dataclass(frozen=True)
class Verdict:
    failure: str | None
    errors: dict[str, dict[str, float]]  # per probe, for the output nearest to its limit
    equals_eager: bool = False  # in every value, which stands in for a tolerance


def _drawn(probe: Probe, weights: Weights, inputs: tuple[Any, ...]) -> tuple[Weights, Any]:
    varied = {name: varied_weight(name, w, probe) for name, w in weights.items()}
    drawn = with_tensors(inputs, functools.partial(varied_input, probe))
    floats = [leaf for _, leaf in leaves(drawn, "") if is_float(leaf)]
    if probe.plants_nan and floats:
        floats[0][tuple(size // 2 for size in floats[0].shape)] = math.nan
    return varied, drawn


def _observe(
    subject: Subject, weights: Weights, inputs: tuple[Any, ...], widens: bool = False
) -> Seen:
    """The outputs of a run on private copies, and whatever it changed in those copies."""
    given = {"weights": weights, "inputs": inputs}
    private = with_tensors(
        given, lambda t: copied_tensor(t, None, widened(t.dtype) if widens else None)
    )
    seen = dict(leaves(subject(private["weights"], private["inputs"]), "output"))
    for kind in given:
        pairs = zip(leaves(given[kind], kind), leaves(private[kind], kind), strict=False)
        for (path, before), (_, after) in pairs:
            if isinstance(before, torch.Tensor) and not unchanged(before, after):
                seen[path] = after
    return seen


def _lent_scales(
    earlier: dict[str, float], comparisons: dict[str, Comparison], allowed: Seen
) -> dict[str, float]:
    """An output that cancels is judged at an earlier probe's scale. But perturbed weights can make
    a deep network's output a billion times larger, so one that is more than noise sets a limit."""
    scales = {}
    for path in earlier.keys() & comparisons.keys():
        own, scales[path] = comparisons[path], earlier[path]
        if is_float(allowed.get(path)) and own.rms_allowed < BLIND_SHARE * own.scale:
            dtype = allowed[path].dtype
            ulps = FLOOR_ULPS.get(dtype, 1) * torch.finfo(dtype).eps
            scales[path] = min(earlier[path], MOST_LENT_ERROR * own.scale / ulps)
    return scales


def _lone_values(
    got: Seen, allowed: Seen, exact: Seen, narrow: torch.dtype
) -> dict[str, Comparison]:
    """A float32 loss of a 16-bit model. PyTorch's error in one value is a single draw, which one
    time in six is under a quarter of another. So it is judged as a 16-bit result would be."""
    ulps = {torch.float32: round(torch.finfo(narrow).eps / torch.finfo(torch.float32).eps)}
    return {
        path: compare(got[path], theirs, exact.get(path, theirs), floor_ulps=ulps)
        for path, theirs in allowed.items()
        if isinstance(theirs, torch.Tensor) and isinstance(got.get(path), torch.Tensor)
        if theirs.dtype == torch.float32 and theirs.dim() == 0
    }


def _is_blind(comparisons: dict[str, Comparison]) -> bool:
    """Some gradients and running means are zero but for rounding, so it takes most of those."""
    noisy = {path: c.rms_allowed > BLIND_SHARE * c.scale > 0 for path, c in comparisons.items()}
    for kind in (f"output[{GRADIENTS!r}]", "weights"):
        each = [noisy.pop(path) for path in comparisons if path.startswith(kind)]
        noisy[kind] = 2 * sum(each) > len(each)
    return any(noisy.values())


def verify(
    candidate: Subject,
    reference: Subject,
    weights: Weights,
    inputs: tuple[Any, ...],
    device: torch.device,
    settings: Settings,
    probes: Sequence[Probe] = PROBES,
    model: torch.nn.Module | None = None,
    narrow: torch.dtype | None = None,
) -> Verdict:
    """Nothing that is passed in changes. ``settings`` says where TF32's error is allowed.

    ``model`` is the one that ``reference`` runs, if any. ``narrow`` is the 16-bit type that it
    computes in, if any.
    """
    floats = [leaf for _, leaf in leaves((weights, inputs), "") if is_float(leaf)]
    dtype = max(floats, key=torch.numel).dtype if floats else torch.get_default_dtype()
    limits, owner = TypeLimits(), torch.nn.Module() if model is None else model

    def in_float64(weights: Weights, inputs: tuple[Any, ...]) -> Any:
        with attributes_widened(owner), InFloat64(dtype), limits.watching(in_float64=True):
            return reference(weights, inputs)

    def with_allowed_error(weights: Weights, inputs: tuple[Any, ...]) -> Any:
        rounding = WithRoundedRecurrences(settings)
        with WithAllowedError(settings), rounding, limits.watching(in_float64=False):
            return reference(weights, inputs)

    def references(weights: Weights, inputs: tuple[Any, ...], seed: int) -> tuple[Seen, Seen]:
        """Float64 needs the most memory, so it runs first, and again if it had the wrong limits."""

        def exact() -> Seen:
            with cudnn_autotuning_off(), private_rng(device, seed):
                return _observe(in_float64, weights, inputs, widens=True)

        known, first = dict(limits.asked_for), exact()
        with private_rng(device, seed):
            allowed = _observe(with_allowed_error, weights, inputs)
        if limits.asked_for == known:
            return first, allowed
        del first
        return exact(), allowed

    errors: dict[str, dict[str, float]] = {}
    scales: dict[str, float] = {}
    blind, skipped = True, "no probe was given"
    for seed, probe in enumerate(probes):
        with private_rng(device, seed), torch.no_grad():
            varied, drawn = _drawn(probe, weights, inputs)
            try:
                exact, allowed = references(varied, drawn, seed)
            except Exception as error:  # the probe lies outside the model's domain
                if is_out_of_memory(error):
                    raise
                skipped = describe(error)
                continue
            try:
                with private_rng(device, seed):
                    got = _observe(candidate, varied, drawn)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                return Verdict(f"{probe.name}: raised {describe(error)}", errors)
            # Calls on one input bring a running mean to rest, where a right update may change no
            # bit. So once a probe has shown that update, only the value counts.
            shown = scales.keys() & allowed.keys()
            got = {path: each for path, each in leaves(varied, "weights") if path in shown} | got
            comparisons = compare_all(got, allowed, exact, {})
            if scales and any(each.failure for each in comparisons.values()):
                lent = _lent_scales(scales, comparisons, allowed)
                comparisons = compare_all(got, allowed, exact, lent)
            if narrow:
                comparisons |= _lone_values(got, allowed, exact, narrow)
            del got, allowed, exact, varied, drawn
        for path, comparison in comparisons.items():
            if comparison.failure:
                return Verdict(f"{probe.name}: {path}: {comparison.failure}", errors)
            scales.setdefault(path, comparison.scale)
        blind &= probe.plants_nan or _is_blind(comparisons)
        errors[probe.name] = tightest(comparisons.values()).errors
    if not errors:
        return Verdict(f"{UNJUDGED}: the float64 reference raised {skipped}", errors)
    if blind:
        return Verdict(f"{UNJUDGED}: PyTorch's own error is as large as the output", errors)
    return Verdict(None, errors)


def _is_same(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, torch.Tensor) and isinstance(theirs, torch.Tensor):
        return ours.dtype == theirs.dtype and unchanged(theirs, ours)
    return type(ours) is type(theirs) and ours == theirs


def repeats_exactly(
    candidate: Subject,
    reference: Subject,
    weights: Weights,
    inputs: tuple[Any, ...],
    device: torch.device,
) -> bool:
    """Whether both return and change the very same values on every probe."""
    for seed, probe in enumerate(PROBES):
        with private_rng(device, seed), torch.no_grad():
            given, seen = _drawn(probe, weights, inputs), []
            for subject in (candidate, reference):
                try:
                    with private_rng(device, seed):
                        seen.append(_observe(subject, *given))
                except Exception as error:
                    if is_out_of_memory(error):
                        raise
                    return False
        ours, theirs = seen
        if ours.keys() != theirs.keys() or not all(_is_same(ours[p], theirs[p]) for p in ours):
            return False
    return True
