"""Distils a ViT's attention into mixers: first layer by layer, then end to end."""

import copy
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from kernelwright.apps.arrays import check_count
from kernelwright.apps.propagation.students import (
    StandIn,
    features,
    layers_and_features,
    new_student,
)
from kernelwright.base.errors import BadInput, KernelwrightError
from kernelwright.base.progress import progress

Batches = Iterable[Tensor | Sequence[Any]]  # of images, or of images and their labels
WARM_UP_SHARE, REPORTS = 0.05, 10
SECOND_STAGE_SHARE = 0.3  # of the mixers' learning rate
FIRST_SHARE = 0.1  # of the teacher's spread, in an untrained mixer's results
LEAST_VARIANCE = 1e-12


@dataclass(frozen=True)
class Distillation:
    """``errors`` has the held-out error ``before``, after the ``layers``, and of the ``model``."""

    student: nn.Module
    errors: dict[str, float]


def _images(batch: Any, like: Tensor) -> Tensor:
    images = batch[0] if isinstance(batch, tuple | list) else batch
    if not isinstance(images, Tensor) or images.dim() != 4 or not images.is_floating_point():
        is_tensor = isinstance(images, Tensor)
        found = f"{images.dtype} {list(images.shape)}" if is_tensor else type(images).__name__
        raise BadInput(f"a batch must be normalised images, [B, C, H, W] of floats, not {found}")
    if not len(images) or not images.isfinite().all():
        raise BadInput("a batch of images is empty, or holds NaN or infinity")
    return images.detach().to(like)


def _endless(batches: Batches, like: Tensor) -> Iterator[Tensor]:
    while True:
        count = 0
        for batch in batches:
            count += 1
            yield _images(batch, like)
        if not count:
            raise BadInput("the images ran out; give a list, a DataLoader or an endless generator")


def feature_error(
    predict: Callable[[Tensor], Tensor], teacher: nn.Module, batches: Iterable[Tensor]
) -> float:
    """The squared error of the final tokens, over the teacher's squared tokens."""
    error = size = 0.0
    for images in batches:
        with torch.no_grad(), torch.autocast(images.device.type, enabled=False):
            wanted = features(teacher, images).double()
            error += float((predict(images) - wanted).square().sum())
            size += float(wanted.square().sum())
    return error / size


def _unexplained(got: Tensor, wanted: Tensor) -> Tensor:
    """The mean squared error over the variance among tokens, so that all layers count alike."""
    wanted = wanted.float().flatten(0, -2)
    variance = (wanted - wanted.mean(0)).square().mean().clamp(min=LEAST_VARIANCE)
    return nn.functional.mse_loss(got.float().flatten(0, -2), wanted) / variance


@torch.no_grad()
def _aim(up: nn.Linear, attended: Tensor) -> float:
    """Starts at the teacher's mean and along its principal axes. Returns the teacher's spread."""
    rows = attended.flatten(0, -2).double().cpu()
    up.bias.copy_(mean := rows.mean(0))
    variances, axes = torch.linalg.eigh((rows - mean).T @ (rows - mean) / len(rows))
    spreads = (axes * variances.clamp(min=0).sqrt()).flip(1)[:, : up.in_features]
    up.weight.zero_()[:, : spreads.shape[1]] = FIRST_SHARE * spreads
    return math.sqrt(max(float(variances.mean()), LEAST_VARIANCE))


def _groups(stand_ins: list[StandIn], spreads: list[float], rate: float) -> list[dict[str, Any]]:
    """Adam's steps ignore the size of what is fitted, and layers differ in that many times over."""
    groups = []
    for stand_in, spread in zip(stand_ins, spreads, strict=True):
        up = stand_in.mixer.up
        inner = [each for each in stand_in.mixer.children() if each is not up]
        groups.append({"params": [p for each in inner for p in each.parameters()], "lr": rate})
        groups.append({"params": [*up.parameters()], "lr": rate * spread})
    return groups


def _train(
    stage: str,
    groups: list[dict[str, Any]],
    loss_of: Callable[[Tensor], Tensor],
    stream: Iterator[Tensor],
    steps: int,
) -> None:
    def share(step: int) -> float:
        return min((step + 1) / (WARM_UP_SHARE * steps), 1 - step / steps)

    if not steps:
        return
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, share)
    for step, images in enumerate(itertools.islice(stream, steps), 1):
        with torch.enable_grad():
            loss = loss_of(images)
        if not loss.isfinite():
            raise KernelwrightError(
                f"{stage}: the loss is {loss.item()} at step {step}; lower the rates"
            )
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        torch.clear_autocast_cache()  # a caller's autocast would keep the old weights
        if step % math.ceil(steps / REPORTS) == 0:
            progress(f"{stage}: step {step} of {steps}, loss {loss.item():.4f}")


def distill(
    teacher: nn.Module,
    images: Batches,
    *,
    held_out: Batches = (),
    layer_steps: int = 1000,
    model_steps: int = 1000,
    latent: int | None = None,
    chunk: int | None = None,
    learning_rate: float = 3e-3,
    backbone_learning_rate: float = 1e-4,
    seed: int = 0,
) -> Distillation:
    """A copy of a timm or transformers ViT with a ``PropagationMixer`` for each attention sublayer.

    For ``layer_steps`` batches, each mixer learns its sublayer's output from the teacher's input.
    For ``model_steps`` more, the whole student learns the teacher's hidden and final tokens.
    """
    if not isinstance(teacher, nn.Module) or not [*teacher.parameters()]:
        raise BadInput(f"the teacher must be a model with weights, not {type(teacher).__name__}")
    check_count("layer_steps", layer_steps, 0)
    check_count("model_steps", model_steps, 0)
    if not (0 < learning_rate < math.inf and 0 <= backbone_learning_rate < math.inf):
        raise BadInput("learning_rate must be positive, and backbone_learning_rate not negative")
    dtype = next(teacher.parameters()).dtype
    # Steps this small would vanish in half precision.
    frozen = copy.deepcopy(teacher).to(torch.promote_types(dtype, torch.float32))
    like = next(frozen.eval().requires_grad_(False).parameters())
    tests = [_images(batch, like) for batch in held_out]
    stream = _endless(images, like)
    first = next(stream)
    stream = itertools.chain([first], stream)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        student, stand_ins = new_student(frozen, first, latent, chunk)
    inherited = [each for each in student.parameters() if not each.requires_grad]
    layers = layers_and_features(frozen, first)[0]
    spreads = [_aim(s.mixer.up, t.attended) for s, t in zip(stand_ins, layers, strict=True)]
    errors = {}

    def note_error(stage: str) -> None:
        if tests:
            errors[stage] = feature_error(lambda batch: features(student, batch), frozen, tests)

    def layer_loss(batch: Tensor) -> Tensor:
        layers = layers_and_features(frozen, batch)[0]
        pairs = zip(stand_ins, layers, strict=True)
        losses = [_unexplained(s.mixer(t.tokens, s.grid.sides), t.attended) for s, t in pairs]
        return torch.stack(losses).mean()

    def model_loss(batch: Tensor) -> Tensor:
        (ours, got), (theirs, wanted) = (layers_and_features(m, batch) for m in (student, frozen))
        losses = [_unexplained(s.hidden, t.hidden) for s, t in zip(ours, theirs, strict=True)]
        return torch.stack(losses).mean() + _unexplained(got, wanted)

    note_error("before")
    _train("layers", _groups(stand_ins, spreads, learning_rate), layer_loss, stream, layer_steps)
    note_error("layers")
    groups = _groups(stand_ins, spreads, SECOND_STAGE_SHARE * learning_rate)
    if backbone_learning_rate:
        student.requires_grad_()
        groups.append({"params": inherited, "lr": backbone_learning_rate})
    _train("model", groups, model_loss, stream, model_steps)
    note_error("model")
    return Distillation(student.requires_grad_().to(dtype), errors)
