"""What TF32 and channels-last do for a 3D diffusion U-Net, and what is left for Kernelwright.

From the repository's root: ``python -m examples.diffusion3d.study --out out/study``
"""

import copy
import json
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import typer
from torch import Tensor

import kernelwright as kw
from examples.diffusion3d import unet

LAYOUTS = {"channels first": torch.contiguous_format, "channels last": torch.channels_last_3d}
Row = dict[str, Any]


@contextmanager
def tf32(allowed: bool) -> Iterator[None]:
    """PyTorch's own default is TF32 in convolutions alone."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    before = matmul.allow_tf32, cudnn.allow_tf32
    matmul.allow_tf32 = cudnn.allow_tf32 = allowed
    try:
        yield
    finally:
        matmul.allow_tf32, cudnn.allow_tf32 = before


def profiled(name: str, model: torch.nn.Module, inputs: list[Tensor], out: Path) -> Row:
    profile = kw.profile(model, inputs, out=out / name.replace(", ", "-").replace(" ", "-"))
    return {
        "setting": name,
        "ms": profile["split"]["total_ms"],
        "tensor_core_share": profile["tensor_core_share"],
        "groups": profile["groups"],
        "coverage": profile["coverage"]["ratio"],
    }


def sampled(model: Callable[..., Tensor], masks: Tensor, steps: int) -> Iterator[Tensor]:
    """The volume after each step of ancestral sampling, on a cosine schedule. The seed is fixed."""
    random = torch.Generator().manual_seed(0)

    def noise() -> Tensor:
        return torch.randn(masks[:, :1].shape, generator=random).to(masks)

    def signal(step: int) -> float:
        """The share of the variance that is not noise yet."""
        angles = ((at / steps + 0.008) / 1.008 * math.pi / 2 for at in (step, 0))
        now, first = (math.cos(angle) ** 2 for angle in angles)
        return now / first

    volume = noise()
    for step in reversed(range(steps)):
        before = signal(step)
        now = max(signal(step + 1), 1e-3 * before)
        beta, time = 1 - now / before, torch.tensor([step], device=masks.device)
        predicted = model(torch.cat([volume, masks], dim=1), time)
        clean = ((volume - math.sqrt(1 - now) * predicted) / math.sqrt(now)).clamp(-1, 1)
        mean = beta * math.sqrt(before) * clean + (1 - before) * math.sqrt(1 - beta) * volume
        volume = mean / (1 - now) + math.sqrt(beta * (1 - before) / (1 - now)) * noise()
        yield volume


def errors(name: str, run: Iterator[Tensor], exact: list[Tensor]) -> Row:
    pairs = [(ours.double() - theirs, theirs) for ours, theirs in zip(run, exact, strict=True)]
    relative = [float(error.norm() / theirs.norm()) for error, theirs in pairs]
    return {
        "setting": name,
        "first_step": relative[0],
        "worst_step": max(relative),
        "last_step": relative[-1],
        "largest": float(pairs[-1][0].abs().max()),
    }


@torch.no_grad()
def study(out: Path, side: int, steps: int, budget: float, device: str) -> Row:
    torch.manual_seed(0)
    unet.SIZE["side"] = side
    model, inputs = unet.Model().to(device), [each.to(device) for each in unet.get_inputs()]

    profiles = []
    for allowed in (False, True):
        for label, layout in LAYOUTS.items():
            laid_out = copy.deepcopy(model).to(memory_format=layout)  # type: ignore[call-overload]
            given = [inputs[0].contiguous(memory_format=layout), inputs[1]]
            with tf32(allowed):
                name = f"{'TF32' if allowed else 'float32'}, {label}"
                profiles.append(profiled(name, laid_out, given, out))

    masks = inputs[0][:, 1:]
    exact = list(sampled(copy.deepcopy(model).double(), masks.double(), steps))
    with tf32(False):
        runs = [errors("eager in float32", sampled(model, masks, steps), exact)]
    with tf32(True):
        runs.append(errors("eager in TF32", sampled(model, masks, steps), exact))
        fast = kw.optimize(model, inputs, budget=budget)
        profiles.append(profiled("TF32, optimized", fast, inputs, out))
        runs.append(errors("optimized, in TF32", sampled(fast, masks, steps), exact))
        report = kw.report(fast)
        kw.export(fast, out / "export")
    return {"profiles": profiles, "sampling": runs, "plan": report["plan"], **report["calls"]}


def main(
    out: Path = Path("out/study"),
    side: int = 64,
    steps: int = 250,
    budget: float = 60.0,
    device: str = "cuda" if torch.cuda.is_available() else "cpu",
) -> None:
    torch.backends.cudnn.benchmark = True
    print(json.dumps(study(out, side, steps, budget, device), indent=2))


if __name__ == "__main__":
    typer.run(main)
