"""The geometry of a convolution that reads all of its taps from one tile of the image.

A program holds a *box* of cells with its halo in shared memory, as planes of four channels. Tensor
cores read a *patch* of cells from any place in a plane, so a tap is no more than an offset.
Sizes and offsets in shared memory count *units* of 16 bytes.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kernelwright.base.errors import IllegalSchedule
from kernelwright.base.target import Target
from kernelwright.compiler.graph.ir import Anchor, Convolution, Reduce, Span
from kernelwright.compiler.schedule.cells import Cells, taps_of
from kernelwright.compiler.schedule.schedule import Schedule
from kernelwright.compiler.schedule.tile import Dim, Side, Tile, digits_of, power_of_two

UNIT_BYTES, UNIT_CHANNELS = 16, 4
SECTOR = 8  # elements; a store that fills only a part of one costs several times as much
SHARED_UNITS = Target.named("sm_90").shared_bytes // UNIT_BYTES
BARRIER_UNITS, SCRATCH_UNITS = 32, 256  # the scratch is per warp group, for its reductions
STAGING_UNITS = 2304  # of all warp groups; each has two buffers
SLICE_UNITS = 512  # of one tap's weights, which are cut along the input channels if they are more
PIECE_UNITS, MOST_PIECES = 1024, 12  # of the weights that stream through shared memory
MOST_LOADED_UNITS = 16  # that a thread has in flight
MOST_PRODUCTS = 512  # of taps and accumulators, each a line of the kernel
CHANNELS = 1  # the axis
LEFT_ROWS, MOST_RIGHT_ROWS = 64, 256  # of the two factors of one product


class Bit(NamedTuple):
    """One bit of an accumulator's place: of its thread's number in the warp group, or its own."""

    of_thread: bool
    weight: int


class Product(NamedTuple):
    slot: int  # the output within a cell
    tap: int  # counts slices
    pixel: int  # in a plane, from the cell's own corner


class Placement(NamedTuple):
    """Where tensor cores leave a warp group's results. Each list starts at the lowest bit."""

    axes: dict[int, list[Bit]]
    block: list[Bit]
    within: list[Bit]  # a block


def _bits(of_thread: bool, weight: int, count: int) -> list[Bit]:
    return [Bit(of_thread, weight << index) for index in range(count.bit_length() - 1)]


def _reaches(slide_cells: Cells, transposed: bool) -> list[list[tuple[int, int]]]:
    """For each output of a cell, its taps with their offsets in the image."""
    return [taps_of(slide_cells.slide, transposed, r) for r in range(slide_cells.size)]


@dataclass(frozen=True)
class Halo:
    anchor: Convolution
    cells: dict[int, Cells]
    schedule: Schedule

    @property
    def groups(self) -> int:
        """Of four warps each, which multiply. One more loads."""
        return self.schedule.warps // 4

    @functools.cached_property
    def box(self) -> dict[int, int]:
        """Cells per axis."""
        *slower, last = self.cells
        rest = self.schedule.tile[0] // self.schedule.halo
        if not slower and rest > 1:
            raise IllegalSchedule("with one axis, the halo is as wide as the tile")
        height = min(rest, 8) if len(slower) > 1 else rest
        sizes = (self.schedule.halo, height, rest // height)
        return dict(zip([last, *reversed(slower)], sizes, strict=False))

    @functools.cached_property
    def _least_patch(self) -> dict[int, int]:
        """64 cells: a square, or a row if the box is low."""
        last, *slower = self.box
        sizes = (8, 8, 1) if slower and self.box[slower[0]] >= 8 else (64, 1, 1)
        if self.box[last] < sizes[0]:
            raise IllegalSchedule("a box is at least 8 cells high and wide, or 64 wide")
        return dict(zip(self.box, sizes, strict=False))

    @functools.cached_property
    def share(self) -> dict[int, int]:
        """One warp group's part of the box. The slowest axes are cut first."""
        share, groups = dict(self.box), self.groups
        for axis in reversed(share):
            cuts = min(share[axis] // self._least_patch[axis], groups)
            share[axis], groups = share[axis] // cuts, groups // cuts
        if groups > 1:
            raise IllegalSchedule("each four warps need 64 positions")
        return share

    @functools.cached_property
    def patch(self) -> dict[int, int]:
        """The cells of one product. As its right factor they may be a row or a column of eights."""
        if not self.schedule.swap:
            return self._least_patch
        across, down, *_ = *self.share.values(), 1
        sizes = (across, 1, 1) if across >= 8 * down else (8, down, 1)
        if not LEFT_ROWS <= math.prod(sizes) <= MOST_RIGHT_ROWS:
            sizes = (min(across, MOST_RIGHT_ROWS), 1, 1) if across >= 64 else (8, 8, 1)
        return dict(zip(self.box, sizes, strict=False))

    @functools.cached_property
    def used(self) -> dict[int, int]:
        """The box, less what lies past the end of a row that one product takes whole."""
        last = max(self.cells)
        if not (self.schedule.swap and self.patch[last] == self.box[last] > 8):
            return self.box
        return self.box | {last: min(-(-self.cells[last].count // 8) * 8, self.box[last])}

    @functools.cached_property
    def right_rows(self) -> int:
        """Of the right factor. A thread gets half as many results."""
        if not self.schedule.swap:
            return self.width
        return math.prod(min(size, self.used[axis]) for axis, size in self.patch.items())

    @property
    def bands(self) -> int:
        """The products that a tile's channels take."""
        return self.width // LEFT_ROWS if self.schedule.swap else 1

    @property
    def blocks(self) -> int:
        """Of a warp group's accumulators. One product adds to one of them."""
        return self.bands * self.patches * self.slots

    @functools.cached_property
    def held(self) -> dict[int, int]:
        """Per axis, the outputs of a cell that a thread holds. Other phases take turns."""
        return {a: self.cells[a].size if self.cells[a].merged else 1 for a in self.box}

    @functools.cached_property
    def phases(self) -> dict[int, int]:
        return {axis: self.cells[axis].size // held for axis, held in self.held.items()}

    @property
    def slots(self) -> int:
        return math.prod(self.held.values())

    @functools.cached_property
    def patches(self) -> int:
        """Of a warp group."""
        return math.prod(self.share.values()) // math.prod(self.patch.values())

    @functools.cached_property
    def width(self) -> int:
        """The output channels of a tile."""
        least = LEFT_ROWS if self.schedule.swap else 8
        return max(min(self.schedule.tile[1], power_of_two(self.anchor.output.shape[1])), least)

    @property
    def columns(self) -> int:
        return -(-self.anchor.output.shape[1] // self.width)

    @property
    def accumulators(self) -> int:
        return self.blocks * self.right_rows // 2

    @property
    def most_accumulators(self) -> int:
        return 72 if self.groups > 2 else 144

    @functools.cached_property
    def planes(self) -> int:
        """Of one chunk of the input channels. A product takes two."""
        needed = -(-self.anchor.image.shape[1] // UNIT_CHANNELS)
        return min(
            max(self.schedule.tile[2] // UNIT_CHANNELS, 2), needed + needed % 2 * (needed > 1)
        )

    @functools.cached_property
    def chunks(self) -> int:
        return -(-self.anchor.image.shape[1] // (self.planes * UNIT_CHANNELS))

    @functools.cached_property
    def placement(self) -> Placement:
        """A thread numbers its accumulators by cell, slot, patch and channel, the first fastest."""
        unused = (Bit(False, 1 << place) for place in itertools.count())

        def registers(count: int) -> list[Bit]:
            return [*itertools.islice(unused, count.bit_length() - 1)]

        def side(is_left: bool, rows: int) -> list[Bit]:
            if is_left:
                return [*_bits(True, 4, 8), *registers(2), *_bits(True, 32, 4)]
            return [*registers(2), *_bits(True, 1, 4), *registers(rows // 8)]

        swap = self.schedule.swap
        cells = side(not swap, math.prod(self.patch.values()))
        slots = {axis: registers(held) for axis, held in self.held.items()}
        patches = {axis: registers(self.share[axis] // size) for axis, size in self.patch.items()}
        channels, bands = side(swap, self.width), registers(self.bands)
        in_patch, axes = iter(cells), {CHANNELS: channels + bands}
        for axis, size in self.patch.items():
            own = itertools.islice(in_patch, size.bit_length() - 1)
            axes[axis] = [*slots[axis], *own, *patches[axis]]
        (_, _, _, lower, *_), (odd, _, _, *eights) = (cells, channels)[:: -1 if swap else 1]
        block = [*itertools.chain(*slots.values(), *patches.values(), bands)]
        return Placement(axes, block, [odd, lower, *eights])

    @functools.cached_property
    def extents(self) -> dict[int, int]:
        """Of the box's pixels. Along the last axis, those of each remainder lie together."""
        extents: dict[int, int] = {}
        for axis, size in self.used.items():
            cell = self.cells[axis]
            reach = cell.reach + (size - cell.count) * cell.advance
            extents[axis] = reach if extents else -(-reach // cell.advance) * cell.advance
        return extents

    @functools.cached_property
    def plane(self) -> int:
        return math.prod(self.extents.values())

    @functools.cached_property
    def padded(self) -> dict[int, int]:
        """The extents of a packed image, within which every box lies."""
        before_last = {a: (self.cells[a].count - 1) // size * size for a, size in self.box.items()}
        return {a: n * self.cells[a].advance + self.extents[a] for a, n in before_last.items()}

    @property
    def packed_shape(self) -> tuple[int, ...]:
        planes, space = self.chunks * self.planes, reversed(self.padded.values())
        return self.anchor.image.shape[0], planes, *space, UNIT_CHANNELS

    def pixel(self, offsets: dict[int, int]) -> int:
        """Where in a plane a pixel lies, given its distance from the box's first."""
        place, pitch = 0, 1
        for axis, extent in self.extents.items():
            offset, advance = offsets.get(axis, 0), self.cells[axis].advance
            if axis == max(self.cells):
                offset = offset % advance * (extent // advance) + offset // advance
            place, pitch = place + offset * pitch, pitch * extent
        return place

    def cell_pitch(self, axis: int) -> int:
        return self.pixel({axis: self.cells[axis].advance})

    @property
    def taps(self) -> int:
        """With a single plane, one more of zeros partners a tap that is left over."""
        return math.prod(self.anchor.weight.shape[2:]) + (self.planes == 1)

    @functools.cached_property
    def slice_planes(self) -> int:
        sizes = range(2, min(self.planes, SLICE_UNITS // self.width) + 1, 2)
        return max((size for size in sizes if self.planes % size == 0), default=1)

    @functools.cached_property
    def slices(self) -> int:
        return self.planes // self.slice_planes

    def _products(self, phase: dict[int, int]) -> Iterator[Product]:
        axes, sizes = [*self.cells], self.anchor.weight.shape[2:]
        reaches = {axis: _reaches(self.cells[axis], self.anchor.transposed) for axis in axes}
        places = itertools.product(*(range(self.held[axis]) for axis in axes))
        for slot, place in enumerate(places):
            each = (reaches[axis][phase[axis] + r] for axis, r in zip(axes, place, strict=True))
            for choice in itertools.product(*each):
                tap, offsets = 0, {}
                for axis, size, (own, offset) in zip(axes, sizes, choice, strict=True):
                    tap, offsets[axis] = tap * size + own, offset - self.cells[axis].lowest
                for part in range(self.slices):
                    first_plane = part * self.slice_planes * self.plane
                    yield Product(slot, tap * self.slices + part, first_plane + self.pixel(offsets))

    @functools.cached_property
    def products(self) -> list[list[Product]]:
        """By phase, the last axis fastest, and in the order of the taps."""
        choices = itertools.product(*(range(self.phases[axis]) for axis in self.cells))
        phases = (dict(zip(self.cells, choice, strict=True)) for choice in choices)
        return [sorted(self._products(phase), key=lambda each: each.tap) for phase in phases]

    @property
    def turns(self) -> int:
        """That a program takes with each box."""
        return self.columns * math.prod(self.phases.values())

    @property
    def keeps_image(self) -> bool:
        """Whether one stage holds all channels, and so serves every turn."""
        return self.chunks == 1

    @property
    def fills(self) -> int:
        """Of a stage of the image, for each box."""
        return 1 if self.keeps_image else self.turns * self.chunks

    @functools.cached_property
    def image_units(self) -> int:
        """Of one stage. A single plane is followed by one of zeros."""
        return self.plane * max(self.planes, 2)

    @property
    def tap_units(self) -> int:
        return self.slice_planes * self.width

    @functools.cached_property
    def filter_units(self) -> int:
        return self.columns * self.chunks * self.taps * self.slices * self.tap_units

    @property
    def buffer_units(self) -> int:
        """Of each of the buffers through which results leave."""
        return STAGING_UNITS // (2 * self.groups) * self.schedule.staged

    @property
    def group_units(self) -> int:
        return SCRATCH_UNITS + 2 * self.buffer_units

    @property
    def images_start(self) -> int:
        return BARRIER_UNITS + self.groups * self.group_units

    @functools.cached_property
    def filters_start(self) -> int:
        return -(-(self.images_start + self.schedule.pipeline * self.image_units) // 8) * 8

    @property
    def streams(self) -> bool:
        """Whether the weights are too many to stay in shared memory."""
        return self.filters_start + self.filter_units > SHARED_UNITS

    @property
    def piece_taps(self) -> int:
        most = max(len({each.tap for each in phase}) for phase in self.products)
        pieces = -(-most // max(PIECE_UNITS // self.tap_units, 1))
        return -(-most // pieces)

    @property
    def piece_units(self) -> int:
        return self.piece_taps * self.tap_units if self.streams else self.filter_units

    @property
    def filter_stages(self) -> int:
        fitting = (SHARED_UNITS - self.filters_start) // self.piece_units
        return min(fitting, MOST_PIECES if self.streams else 1)

    @property
    def loaders(self) -> int:
        """Threads that load the image. If the weights stream, they take a warp."""
        return 96 if self.streams else 128

    @property
    def rounds(self) -> int:
        """In which the loaders fill a stage."""
        return -(-self.plane // (self.loaders * (MOST_LOADED_UNITS // self.planes)))

    def boxes(self, tile: Tile) -> dict[int, int]:
        """How many a pass needs, along each axis and then the batch."""
        sizes = {axis: size * self.cells[axis].size for axis, size in self.box.items()} | {0: 1}
        return {axis: -(-tile.covered(axis) // size) for axis, size in sizes.items()}

    def __post_init__(self) -> None:
        if any(held & (held - 1) for held in self.held.values()):
            raise IllegalSchedule("halo merges powers of two")
        if self.accumulators > self.most_accumulators:
            raise IllegalSchedule("the tile does not fit in registers")

    def check_loads(self) -> None:
        """What depends on the depth and the pipeline, which passes are planned without."""
        if self.planes > MOST_LOADED_UNITS:
            raise IllegalSchedule("halo takes at most 64 input channels at a time")
        repeats = 1 if self.anchor.transposed else self.slots
        if (
            self.taps * self.slices * repeats > MOST_PRODUCTS
            or self.turns > MOST_PRODUCTS * self.columns
        ):
            raise IllegalSchedule("the filter has too many taps for halo")
        if self.schedule.pack_input and self.cells[max(self.cells)].advance > 1:
            raise IllegalSchedule("a packed halo needs a row's cells to be one pixel apart")
        if not all(self.products):
            raise IllegalSchedule("a phase without taps must be merged with the others")
        if self.streams and (self.filter_stages < 2 or self.planes == 1):
            raise IllegalSchedule("the box and the weights do not fit in shared memory")

    def tile(
        self, domain: Sequence[Span], local: Sequence[Reduce], partial: Sequence[Reduce]
    ) -> Tile:
        """That of one warp group, with a dimension for each digit."""
        order = self.anchor.memory_order
        digits = digits_of(domain, order, [*local, *partial], self.cells)
        left, dims = {axis: 1 << len(bits) for axis, bits in self.placement.axes.items()}, {}
        for digit in reversed(digits):
            axis, block = digit.axis, left.get(digit.axis, 1)
            side = Side.COLUMN if axis == CHANNELS else Side.ROW
            if digit.grain < self.phases.get(axis, 1):
                block, side = 1, Side.BOTH
            elif any(other.axis == axis and other.grain > digit.grain for other in digits):
                block = min(block, digit.count)
                if digit.count % block or block & (block - 1):
                    raise IllegalSchedule("windows and groups must nest in the tile")
            left[axis] = left.get(axis, 1) // block
            whole = any(reduction.covers(axis, digit.grain) for reduction in local)
            if whole and block < digit.count:
                raise IllegalSchedule("the tile is too small for what it must hold whole")
            dims[digit] = Dim((digit,), block, side, whole)
        if any(lanes > 1 for lanes in left.values()):
            raise IllegalSchedule("halo needs several channels, and several cells along its box")
        return Tile(tuple(dims[digit] for digit in digits), {})


def halo_of(anchor: Anchor, cells: dict[int, Cells], schedule: Schedule) -> Halo:
    assert isinstance(anchor, Convolution)
    return Halo(anchor, cells, schedule)
