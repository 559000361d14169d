"""Matrix units whose arithmetic and layout are known, for the probe to find them out."""

import torch

from kernelwright.measure.hardware import loops, mma
from kernelwright.measure.hardware.formats import FORMATS

ROUNDINGS = {
    "to nearest": torch.round,
    "toward zero": torch.trunc,
    "up": torch.ceil,
    "down": torch.floor,
}


def cut(values, bits, rounding, beside=None):
    """To so many fraction bits of their own, or of the magnitudes ``beside`` them."""
    unit = 2.0 ** ((values if beside is None else beside).frexp().exponent.double() - 1 - bits)
    return ROUNDINGS[rounding](values / unit) * unit


def adder(bits, rounding, block=1, extra=0, promotes=None):
    """Aligns a block of terms to the largest, with ``extra`` bits, and then cuts their sum.

    After every ``promotes`` terms the sum moves to float32. Only the diagonal is computed.
    """

    def product(left, right):
        terms = left * right
        total, inner = torch.zeros(2, len(terms), 1, dtype=torch.float64)
        for start in range(0, terms.shape[1], block):
            if (step := terms[:, start : start + block]).any():
                addends = torch.cat([inner, step], 1)
                if block > 1:
                    largest = addends.abs().amax(1, keepdim=True)
                    addends = cut(addends, bits + extra, "toward zero", largest)
                inner = cut(addends.sum(1, keepdim=True), bits, rounding)
            if promotes and (start + block) % promotes == 0:
                total, inner = (total + inner).float().double(), torch.zeros_like(inner)
        return (total + inner).flatten().diag()

    return product


def unit_with(shape, a, b, c):
    """``a``, ``b`` and ``c`` give each slot's place in its flattened matrix."""
    m, n, k = shape

    def unit(left, right):
        left = left.double()[..., a.argsort()].unflatten(-1, (m, k))
        right = right.double()[..., b.argsort()].unflatten(-1, (n, k))
        return (left @ right.mT).sum(1).flatten(1)[:, c]

    return unit


def documented_place(operand, lane, element, bits):
    """Row and column in the m16n8 shapes, by PTX's manual."""
    packed, (group, thread) = max(32 // bits, 1), divmod(lane, 4)
    if operand == "C":
        return group + 8 * (element // 2), 2 * thread + element % 2
    register, within = divmod(element, packed)
    if operand == "A":
        return group + 8 * (register % 2), packed * (thread + 4 * (register // 2)) + within
    return packed * (thread + 4 * register) + within, group


def documented_unit(format):
    _, n, k = shape = mma.shape_of(format, 90)
    packed = max(32 // format.bits, 1)

    def places(operand, registers, together, strides):
        found = [
            documented_place(operand, lane, register * together + within, format.bits)
            for register in range(registers)
            for lane in range(32)
            for within in range(together)
        ]
        return torch.tensor(found) @ torch.tensor(strides)

    a, b = places("A", 4, packed, (k, 1)), places("B", 2, packed, (1, k))
    return unit_with(shape, a, b, places("C", 2, 2, (n, 1)))


def launch(kernel, programs, *tensors, num_warps):
    """In place of ``CudaKernel._launch``: what the probe's kernels do to their buffers."""
    given, *others, out = tensors
    if kernel.name == "multiply_adds":
        out[:] = loops.STEPS * given[:-1] * given[-1]
    elif kernel.name == "cached_reads":
        out[:] = given.sum((0, 2))
    else:
        [format] = (f for f in FORMATS.values() if f".{f.ptx}.{f.ptx}." in kernel.source)
        a, b = (_unpacked(each, format) for each in (given, others[0]))
        if kernel.name == "multiply":
            assert (programs, others[1].item(), num_warps) == (*a.shape[:2], 1)
            out[:] = documented_unit(format)(a, b)
        else:
            assert programs * num_warps == len(out)
            out[:] = mma.STEPS * documented_unit(format)(a[None, None], b[:, None])


def _unpacked(values, format):
    assert values.is_contiguous() and values.dtype == format.storage
    return (
        torch.stack([values << 4 >> 4, values >> 4], -1).flatten(-2) if format.bits == 4 else values
    )
