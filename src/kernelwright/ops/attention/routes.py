"""Which code a call runs, and why."""

from typing import Literal, NamedTuple

import torch

from kernelwright.base.errors import BadInput
from kernelwright.base.target import Target
from kernelwright.ops import settings
from kernelwright.ops.attention.problems import Dense, Selection, Sparse
from kernelwright.ops.settings import LEAST_CAPABILITY

LARGEST_HEAD = 256
MOST_VECTORS = 2**30  # of queries in all, or of one head's keys: their numbers have 32 bits


class Route(NamedTuple):
    name: Literal["kernel", "library", "reference", "dense"]
    reason: str


def target_of(device: torch.device) -> Target:
    """Without a card, the kernels are interpreted with Hopper's settings."""
    return settings.target_of(device) if device.type == "cuda" else Target.named("sm_90")


def dense_route(problem: Dense, device: torch.device, force: bool) -> Route:
    need = _beyond_the_library(problem)
    if device.type == "cuda" and not (need or force or problem.is_empty):
        return Route("library", "PyTorch has a fused kernel for this call, expected to be faster")
    route = kernel_route(problem, device, force)
    return Route("kernel", need) if need and route.name == "kernel" and not force else route


def kernel_route(problem: Dense | Sparse | Selection, device: torch.device, force: bool) -> Route:
    if problem.is_empty:
        return Route("reference", "there are no queries or no keys")
    if obstacle := _obstacle(problem, target_of(device)):
        if force:
            raise BadInput(f"the kernels cannot be forced: {obstacle}")
        return Route("reference", obstacle)
    if device.type == "cuda":
        return Route("kernel", "forced" if force else "PyTorch has no block-sparse kernel")
    if force:
        return Route("kernel", "forced, and interpreted on the CPU")
    return Route("reference", "the tensors are on the CPU")


def sparse_route(
    problem: Sparse, selection: Selection, is_plain: bool, device: torch.device, force: bool
) -> Route:
    """``is_plain`` says that there is neither a key mask nor a query start."""
    if is_plain and not force and selection.blocks <= selection.top_k:
        return Route("dense", "every block would be chosen, so causal attention gives the same")
    scoring = kernel_route(selection, device, force)
    return kernel_route(problem, device, force) if scoring.name == "kernel" else scoring


def _beyond_the_library(problem: Dense) -> str | None:
    if problem.dtype == torch.float64:
        return "in float64 PyTorch stores all the scores"
    if problem.mask_bytes:
        return "PyTorch's backends differ on rows that a mask hides entirely"
    if problem.diagonal:
        return "PyTorch's fastest backend aligns a causal mask only at the top left"
    # PyTorch's flash backend also takes grouped heads, and pads odd sizes.
    suits_flash = problem.dtype.itemsize == 2 and problem.depth == problem.width <= LARGEST_HEAD
    if problem.group > 1 and not suits_flash:
        return "for these grouped heads PyTorch may store all the scores"
    if not (problem.is_ordinary and (problem.is_aligned or (suits_flash and problem.depth % 8))):
        return "PyTorch's fused kernels are not made for these strides, head sizes or scale"
    return None


def _obstacle(problem: Dense | Sparse | Selection, target: Target) -> str | None:
    width = problem.depth if isinstance(problem, Selection) else problem.width
    if target.capability < LEAST_CAPABILITY:
        return f"the kernels need sm_{LEAST_CAPABILITY} or later"
    if max(problem.depth, width) > LARGEST_HEAD:
        return f"the kernels take heads of up to {LARGEST_HEAD} channels"
    if problem.dtype == torch.float64 and not isinstance(problem, Dense):
        return "the block-sparse kernels do not take float64"
    if max(problem.batch * problem.heads * problem.queries, problem.keys) >= MOST_VECTORS:
        return f"the kernels take fewer than {MOST_VECTORS} queries or keys"
    return None
