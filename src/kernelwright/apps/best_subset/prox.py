"""The proximal step of a node's penalty, for a batch of nodes, in PyTorch and as one kernel.

The penalty is ``ridge Σ c²/z`` with ``|c| ≤ box z``. A feature that is IN has z = 1, one that is
OUT has z = 0, and the FREE ones share what is left of k. Their z fall as one level rises, which
is found by bisecting its bits, so that no scale is too large or small for it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelwright.base.rounding import padded
from kernelwright.ops import settings

OUT, FREE, IN = -1, 0, 1
LEVEL_BITS, BISECTIONS = (0x0D000000, 0x72000000), 22  # about 1e-30 to 1e30, to five digits
LARGEST_BOX, MOST_KERNEL_COLUMNS = 1e30, 2**14
RELAXATION = 1.6


def plain_step(
    points: Tensor,
    sparse: Tensor,
    smooth: Tensor,
    states: Tensor,
    room: Tensor,
    shrinks: Tensor,
    box: float,
) -> Tensor:
    """Moves ``points`` by the gap from ``sparse`` to ``smooth``, and makes ``sparse`` their prox.

    Returns the points' reflection in it. A column whose shrink is zero has no penalty and no box.
    """
    sizes = points.add_(smooth - sparse, alpha=RELAXATION).abs()
    free_sizes = sizes.where(states == FREE, 0)

    def shares(bits: Tensor) -> Tensor:
        level = bits.view(torch.float32)
        above = torch.addcmul(free_sizes, shrinks, level, value=-1)
        return above.div_(level.clamp(max=box)).clamp_(0, 1)

    low, high = (room.new_full((len(room), 1), bits, dtype=torch.int32) for bits in LEVEL_BITS)
    for _ in range(BISECTIONS):
        middle = low + (high - low) // 2
        is_over = shares(middle).sum(1, keepdim=True) > room[:, None]
        low, high = middle.where(is_over, low), high.where(is_over, middle)
    z = shares(high).masked_fill_(states == IN, 1)
    kept = torch.minimum(sizes * z / (z + shrinks), box * z).where(shrinks > 0, sizes)
    torch.copysign(kept, points, out=sparse)
    return 2 * sparse - points


@triton.jit
def _shares(free_sizes, shrinks, bits, box):
    level = bits.to(tl.float32, bitcast=True)
    above = (free_sizes - shrinks * level) * (1 / tl.minimum(level, box))
    return tl.minimum(tl.maximum(above, 0.0), 1.0)


@triton.jit
def step_nodes(
    points,
    sparse,
    smooth,
    reflected,
    states,
    room,
    shrinks,
    box,
    columns,
    relaxation,
    low,
    high,
    BISECTIONS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """A program keeps one node's row in registers."""
    column = tl.arange(0, WIDTH)
    exists, at = column < columns, tl.program_id(0).to(tl.int64) * columns + column
    gap = tl.load(smooth + at, exists, 0.0) - tl.load(sparse + at, exists, 0.0)
    point = tl.load(points + at, exists, 0.0) + relaxation * gap
    state, shrink = tl.load(states + at, exists, -1), tl.load(shrinks + column, exists, 1.0)
    size, left = tl.abs(point), tl.load(room + tl.program_id(0)).to(tl.float32)
    free_size = tl.where(state == 0, size, 0.0)
    for _ in range(BISECTIONS):
        middle = low + (high - low) // 2
        is_over = tl.sum(_shares(free_size, shrink, middle, box)) > left
        low, high = tl.where(is_over, middle, low), tl.where(is_over, high, middle)
    z = tl.where(state == 1, 1.0, _shares(free_size, shrink, high, box))
    kept = tl.where(shrink > 0, tl.minimum(size * z / (z + shrink), box * z), size)
    kept = tl.where(point < 0, -kept, kept)
    tl.store(points + at, point, exists)
    tl.store(sparse + at, kept, exists)
    tl.store(reflected + at, 2 * kept - point, exists)


def kernel_step(
    points: Tensor,
    sparse: Tensor,
    smooth: Tensor,
    states: Tensor,
    room: Tensor,
    shrinks: Tensor,
    box: float,
) -> Tensor:
    (nodes, columns), reflected = points.shape, torch.empty_like(points)
    width = padded(columns)
    with settings.launched_on(points):
        step_nodes[(nodes,)](
            *(points, sparse, smooth, reflected, states, room, shrinks, box, columns),
            *(RELAXATION, *LEVEL_BITS, BISECTIONS, width),
            num_warps=max(width // 512, 1),
        )
    return reflected


def has_kernel(x: Tensor) -> bool:
    return settings.has_kernels(x.device) and x.shape[1] <= MOST_KERNEL_COLUMNS
