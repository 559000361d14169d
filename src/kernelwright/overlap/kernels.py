# Triton reads a parameter's annotation as its device type.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""A 16-bit product that sums in float32, for a grid of any size."""

import triton
import triton.language as tl

from kernelwright.runtime.hazards import refused_if_miscompiled


@triton.jit
def _store(out, sums, part, row, column, bias, outputs):
    if bias is not None:
        columns = column + tl.arange(0, sums.shape[1])
        sums += tl.load(bias + columns, columns < outputs, 0.0).to(tl.float32)[None, :]
    out.store([part, row, column], sums.to(out.dtype).reshape(1, sums.shape[0], sums.shape[1]))


@refused_if_miscompiled
@triton.jit(do_not_specialize=["parts", "rows", "outputs", "steps"])
def kernelwright_shaped_product(
    out,
    x,
    weight,
    bias,
    parts,
    rows,
    outputs,
    steps,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    BAND: tl.constexpr,
):
    per_part, across = tl.cdiv(rows, ROWS), tl.cdiv(outputs, COLUMNS)
    down = parts * per_part
    for tile in range(tl.program_id(0), down * across, tl.num_programs(0)):
        band, place = tile // (BAND * across), tile % (BAND * across)
        height = tl.minimum(down - band * BAND, BAND)
        level, column = band * BAND + place % height, place // height * COLUMNS
        part, row = level // per_part, level % per_part * ROWS
        sums = tl.zeros((ROWS, COLUMNS), tl.float32)
        for step in range(steps):
            left = x.load([part, row, step * DEPTH]).reshape(ROWS, DEPTH)
            sums = tl.dot(left, weight.load([column, step * DEPTH]).T, sums)
        # By halves, which leaves shared memory for another stage.
        near, far = tl.split(sums.reshape(ROWS, 2, COLUMNS // 2).permute(0, 2, 1))
        _store(out, near, part, row, column, bias, outputs)
        _store(out, far, part, row, column + COLUMNS // 2, bias, outputs)
