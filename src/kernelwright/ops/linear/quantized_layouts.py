"""Records of 4-bit weights, as kernels/quantized.cuh reads them."""

import torch
from torch import Tensor

from kernelwright.ops.linear.bands import by_lanes, by_rows, joined_bits, split_bits
from kernelwright.ops.linear.codes import one_to_a_byte, two_to_a_byte
from kernelwright.ops.linear.formats import BLOCK, GROUP

NVFP4_COLUMNS, NVFP4_CODE_BYTES, NVFP4_BYTES = 64, 1024, 1152  # of a record
# For each of a word's four pairs, where a code's bits go in its half: from the lowest to the sign.
_PLACES = ((6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 9), (13, 10, 11, 14))
_SHIFTS = [16 * half + place for places in _PLACES for half in (0, 1) for place in places]
# A scale needs no sign, so its byte has a fifth bit of exponent, and no subnormals. It is the top
# of a float16 that is this many times as large.
_SCALE_FACTOR, _DROPPED_BITS = 128, 7


def nvfp4_records(codes: Tensor, scales: Tensor) -> list[Tensor]:
    # The kernel reads a scale of zero as a tiny one, so such a block's codes must be zero.
    sizes = scales.half()
    nibbles = one_to_a_byte(codes) * (sizes != 0).repeat_interleave(BLOCK, 1)
    eights = by_lanes(nibbles, NVFP4_COLUMNS).transpose(2, 3).reshape(-1, NVFP4_CODE_BYTES // 4, 8)
    words = joined_bits(split_bits(eights, range(4), 1).flatten(-2), _SHIFTS, torch.int32)
    tops = ((sizes * _SCALE_FACTOR).view(torch.int16) >> _DROPPED_BITS).to(torch.uint8)
    by_lane = by_lanes(tops, NVFP4_COLUMNS // BLOCK).permute(0, 3, 1, 2, 4).flatten(1)
    return [torch.cat([words.view(torch.uint8), by_lane], 1).flatten()]


def nvfp4_from_records(bands: Tensor) -> list[Tensor]:
    """The padded codes and scales, from a row of bytes for each band."""
    steps, records = bands.shape[1] // NVFP4_BYTES, bands.reshape(-1, NVFP4_BYTES)
    words = records[:, :NVFP4_CODE_BYTES].contiguous().view(torch.int32)
    eights = joined_bits(split_bits(words, _SHIFTS, 1).unflatten(-1, (8, 4)), range(4), torch.uint8)
    nibbles = by_rows(eights.reshape(-1, 2, 32, 2, BLOCK).transpose(2, 3), steps)
    tops = records[:, NVFP4_CODE_BYTES:].reshape(-1, 32, 2, 2, 1).permute(0, 2, 3, 1, 4)
    sizes = (by_rows(tops, steps).to(torch.int16) << _DROPPED_BITS).view(torch.float16)
    return [two_to_a_byte(nibbles), (sizes / _SCALE_FACTOR).to(torch.float8_e4m3fn)]


def int4_records(codes: Tensor) -> list[Tensor]:
    high, low = by_lanes(one_to_a_byte(codes), GROUP).reshape(-1, 2, 4).unbind(1)
    return [(high << 4 | low).flatten()]


def int4_from_records(bands: Tensor) -> list[Tensor]:
    words = bands.reshape(-1, 4)
    lanes = torch.cat([words >> 4, words & 15], 1).reshape(-1, GROUP // 4)
    return [two_to_a_byte(by_rows(lanes, bands.shape[1] // (16 * GROUP)))]
