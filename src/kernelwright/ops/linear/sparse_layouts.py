"""Records of sparse weights, as kernels/sparse.cuh reads them. Values are handled as their bits.

Each packer gives the records' bytes, and each record's size in units.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from kernelwright.ops.linear.bands import (
    UNIT,
    by_lanes,
    by_rows,
    joined_bits,
    reordered,
    split_bits,
)

COLUMNS = 64  # of a record
SLOTS, MOVES, FARTHEST = 512, 96, 31  # of a tile: its slots, its moves, and a move's reach
_MOVE_SHIFTS = [16 * side + 5 * move for move in range(3) for side in (0, 1)]
# From the lanes' order to that of the sparse instruction's registers, and of its positions.
_LOADED = "record tile half row pair product upper odd value"
_REGISTERS = "record tile product row odd pair upper half value"
_POSITIONS = "record tile row product upper half odd pair value"


def _compacted(fields: list[Tensor], kept: Tensor) -> list[Tensor]:
    """Each record's fields, without the elements of the last one that are not ``kept``."""
    per_unit = UNIT // fields[0].itemsize
    *fixed, varying = (field.flatten(1) for field in fields)
    head, counts = torch.cat(fixed, 1), kept.flatten(1).sum(1)
    padding = -(head.shape[1] + counts) % per_unit
    pads = torch.arange(per_unit, device=kept.device) < padding[:, None]
    whole = torch.cat([head, varying, torch.zeros_like(pads, dtype=head.dtype)], 1)
    present = torch.cat([torch.ones_like(head, dtype=torch.bool), kept.flatten(1), pads], 1)
    return [whole[present].view(torch.uint8), (head.shape[1] + counts + padding) // per_unit]


def _leading(records: Tensor, offsets: Tensor, dtype: torch.dtype, count: int) -> Tensor:
    """The first elements of each record. They may run on into the next."""
    elements = records.view(dtype)
    starts = offsets.flatten().long()[:, None] * (UNIT // dtype.itemsize)
    return elements[
        (starts + torch.arange(count, device=starts.device)).clamp(max=len(elements) - 1)
    ]


def bitmap_records(bits: Tensor) -> list[Tensor]:
    lanes = by_lanes(bits, COLUMNS)
    masks = joined_bits((lanes != 0).transpose(2, 3).flatten(-2), range(32), torch.int32)
    quartets = lanes.unflatten(-1, (4, 4)).transpose(3, 4)
    return _compacted([masks.view(torch.int16), quartets], quartets != 0)


def bitmap_from_records(records: Tensor, offsets: Tensor) -> list[Tensor]:
    """``offsets`` has a row for each band."""
    head = 128
    halves = _leading(records, offsets, torch.int16, head + 32 * COLUMNS)
    masks = halves[:, :head].contiguous().view(torch.int32)
    kept = (
        split_bits(masks, range(32), 1).bool().reshape(-1, 2, 32, 8, 4).transpose(2, 3).flatten(1)
    )
    values = halves[:, head:].gather(1, (kept.cumsum(1) - 1).clamp(min=0)) * kept
    lanes = values.reshape(-1, 2, 2, 4, 32, 4).transpose(3, 4).flatten(-2)
    return [by_rows(lanes, offsets.shape[1])]


def _in_order(pairs: Tensor, order: str) -> Tensor:
    """From two values for each quartet, in the lanes' order."""
    return reordered(pairs.reshape(-1, 2, 2, 8, 2, 2, 2, 2, 2), _LOADED, order).reshape(-1, SLOTS)


def _as_loaded(slots: Tensor, order: str) -> Tensor:
    sizes = [{"record": -1, "row": 8}.get(name, 2) for name in order.split()]
    return reordered(slots.reshape(sizes), order, _LOADED).reshape(-1, 2)


def _first_slots(chosen: Tensor) -> tuple[Tensor, Tensor]:
    """Counted from 1: each tile's first chosen slots, and their distances. 0 past the last one."""
    rank = chosen.cumsum(1)
    numbers = torch.arange(1, SLOTS + 1, device=chosen.device).expand_as(rank)
    slots = rank.new_zeros(len(rank), MOVES + 1)
    slots.scatter_(1, torch.where(chosen & (rank <= MOVES), rank, 0), numbers)[:, 0] = 0
    return slots[:, 1:], slots.diff(dim=1).clamp(min=0)


def _moves(is_idle: Tensor, is_surplus: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Slots that are moved from and to, counted from 1 or else 0, and the words that say so."""
    numbers = torch.arange(1, SLOTS + 1, device=is_idle.device)
    # A move of a zero bridges a gap that one distance cannot.
    since = numbers - (numbers * is_surplus).cummax(1).values
    has_more = numbers <= (numbers * is_surplus).amax(1, keepdim=True)
    sources, from_last = _first_slots(is_idle)
    targets, to_last = _first_slots((since % FARTHEST == 0) & has_more)
    is_made = ((from_last > 0) & (from_last <= FARTHEST) & (to_last > 0)).cumprod(1)
    distances = torch.stack([from_last, to_last], -1) * is_made[..., None]
    words = joined_bits(distances.reshape(-1, 32, 6), _MOVE_SHIFTS, torch.int32)
    return sources * is_made, targets * is_made, words


def three_layer_records(bits: Tensor) -> list[Tensor]:
    quartets = by_lanes(bits, COLUMNS).reshape(-1, 4)
    # The first two values, and as many of the first zeros as it takes to make two.
    columns = torch.arange(4, dtype=torch.uint8, device=bits.device)
    ranks = columns + 4 * (quartets == 0).to(torch.uint8)
    first = ranks.amin(1, keepdim=True)
    second = ranks.masked_fill(ranks == first, 8).amin(1, keepdim=True)
    positions = torch.cat(
        [(first % 4).minimum(second % 4), (first % 4).maximum(second % 4)], 1
    ).long()
    # Column 0 stands for no slot.
    values = F.pad(_in_order(quartets.gather(1, positions), _REGISTERS), (1, 0))
    surplus = F.pad(_in_order(quartets.scatter(1, positions, 0)[:, 2:], _REGISTERS), (1, 0))
    sources, targets, fillings = _moves(values[:, 1:] == 0, surplus[:, 1:] != 0)
    values.scatter_(1, sources, surplus.gather(1, targets))
    left = surplus.scatter(1, targets, 0)[:, 1:].reshape(-1, 2 * SLOTS).int()
    slots = torch.arange(2 * SLOTS, dtype=torch.int32, device=bits.device)
    nibbles = _in_order(positions, _POSITIONS).reshape(-1, 64, 16)
    fields = [
        values[:, 1:].reshape(-1, 2 * SLOTS).view(torch.int32),
        joined_bits(nibbles, range(0, 32, 2), torch.int32),
        fillings.reshape(-1, 64),
        (left != 0).sum(1, keepdim=True, dtype=torch.int32),
        slots << 16 | left & 0xFFFF,
    ]
    return _compacted(fields, left != 0)


def three_layers_from_records(records: Tensor, offsets: Tensor) -> list[Tensor]:
    sizes = [SLOTS, 64, 64, 1, 2 * SLOTS]
    fields = _leading(records, offsets, torch.int32, sum(sizes)).split(sizes, 1)
    words, nibbles, fillings, counts, entries = fields
    is_entry = torch.arange(2 * SLOTS, device=records.device) < counts
    listed = torch.zeros(len(words), 2 * SLOTS + 1, dtype=torch.int16, device=records.device)
    listed.scatter_(1, ((entries >> 16) + 1).long() * is_entry, entries.to(torch.int16))
    surplus = F.pad(listed[:, 1:].reshape(-1, SLOTS), (1, 0))
    values = F.pad(words.contiguous().view(torch.int16).reshape(-1, SLOTS), (1, 0))
    distances = split_bits(fillings, _MOVE_SHIFTS, 5).reshape(-1, MOVES, 2)
    sources, targets = (distances.cumsum(1) * (distances > 0)).unbind(-1)
    surplus.scatter_(1, targets, values.gather(1, sources))
    first = _as_loaded(values.scatter(1, sources, 0)[:, 1:], _REGISTERS)
    positions = _as_loaded(split_bits(nibbles, range(0, 32, 2), 2), _POSITIONS).long()
    quartets = F.pad(_as_loaded(surplus[:, 1:], _REGISTERS), (2, 0)).scatter(1, positions, first)
    return [by_rows(quartets.reshape(-1, COLUMNS // 4), offsets.shape[1])]
