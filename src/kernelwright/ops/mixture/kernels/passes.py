"""The two passes of an E-step, on float16 tensor cores at float32's accuracy.

Rows are centred and scaled to fill float16's range. Their features form one or two *panels* of
WIDTH columns: the second holds a diagonal mixture's squares, or the rest of a wide spherical one.
With two PARTS, a value is the sum of a high and a low one, which hold 22 bits between them.
Rows and components share one layout, [PARTS, PANELS * WIDTH] each, and are padded to whole tiles.
In a kernel they are a tuple of parts, each a tuple of panels.

A logit, in bits, is ``scale * (features @ coefficients - norm) + bias``. Only spherical mixtures
have the norm, which is half the row's square.
"""

# Tuples grow here, since Triton has no lists.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from kernelwright.runtime.hazards import refused_if_miscompiled

FEATURE_RANGE = tl.constexpr(2.0**14)
WEIGHT_RANGE = tl.constexpr(2.0**15)
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _split(panels, PARTS: tl.constexpr):
    highs, lows = (), ()
    for panel in tl.static_range(len(panels)):
        values = panels[panel]
        high = values.to(tl.float32).to(tl.float16)
        highs += (high,)
        lows += ((values - high.to(values.dtype)).to(tl.float32).to(tl.float16),)
    return (highs, lows) if PARTS == 2 else (highs,)


@triton.jit
def _store(pointer, rows, parts):
    PANELS: tl.constexpr = len(parts[0])
    WIDTH: tl.constexpr = parts[0][0].shape[1]
    places = pointer + rows[:, None] * (len(parts) * PANELS * WIDTH) + tl.arange(0, WIDTH)[None, :]
    for part in tl.static_range(len(parts)):
        for panel in tl.static_range(PANELS):
            tl.store(places + (part * PANELS + panel) * WIDTH, parts[part][panel])


@triton.jit
def _loaded(pointer, rows, PANELS: tl.constexpr, PARTS: tl.constexpr, WIDTH: tl.constexpr):
    places = pointer + rows[:, None] * (PARTS * PANELS * WIDTH) + tl.arange(0, WIDTH)[None, :]
    parts = ()
    for part in tl.static_range(PARTS):
        panels = ()
        for panel in tl.static_range(PANELS):
            panels += (tl.load(places + (part * PANELS + panel) * WIDTH),)
        parts += (panels,)
    return parts


@triton.jit
def _in_registers(parts):
    # Triton reads a left factor anew from shared memory at each use, unless it has the layout of
    # a product's result. Subtracting an empty product gives it that layout.
    # Its rows must differ: ptxas merges two equal products, and leaves the second's result unset.
    rows = tl.arange(0, parts[0][0].shape[0]).to(tl.float16)
    left = tl.broadcast_to(rows[:, None], [parts[0][0].shape[0], 16])
    nothing = tl.dot(left, tl.zeros([16, parts[0][0].shape[1]], tl.float16), out_dtype=tl.float16)
    kept = ()
    for part in tl.static_range(len(parts)):
        panels = ()
        for panel in tl.static_range(len(parts[0])):
            panels += (parts[part][panel] - nothing,)
        kept += (panels,)
    return kept


@triton.jit
def _with_products(sums, left, right):
    for panel in tl.static_range(len(left)):
        sums = tl.dot(left[panel], right[panel].T, sums)
    return sums


@triton.jit
def _products(left, right, SWAPS: tl.constexpr):
    # Tensor cores truncate as they add, so the small terms go first. The second pass has its
    # factors the other way round, and SWAPS these terms so that its logits have the same bits.
    sums = tl.zeros([left[0][0].shape[0], right[0][0].shape[0]], tl.float32)
    if len(left) == 2:
        sums = _with_products(sums, left[SWAPS], right[1 - SWAPS])
        sums = _with_products(sums, left[1 - SWAPS], right[SWAPS])
    return _with_products(sums, left[0], right[0])


@triton.jit
def _standardized(x, starts, is_row, centre, units, columns, DEPTH: tl.constexpr):
    """In the type of ``x``."""
    is_column = columns < DEPTH
    values = tl.load(x + starts[:, None] + columns[None, :], is_row[:, None] & is_column, 0.0)
    origin = tl.load(centre + columns, is_column, 0.0).to(values.dtype)
    stretch = FEATURE_RANGE / tl.load(units + columns, is_column, 1.0).to(values.dtype)
    return tl.where(is_row[:, None], (values - origin[None, :]) * stretch[None, :], 0.0)


@triton.jit
def _half_square(values, PARTS: tl.constexpr):
    # Of the very values that are multiplied, so that rounding only moves a point a little,
    # and leaves no large terms that fail to cancel.
    if PARTS == 1:
        values = values.to(tl.float32).to(tl.float16).to(values.dtype)
    return 0.5 * tl.sum(values * values, 1)


@triton.jit(do_not_specialize=["count"])
def pack_components(
    means,
    factors,
    offsets,
    centre,
    units,
    coefficients,
    scales,
    biases,
    count,
    DEPTH: tl.constexpr,
    SPHERICAL: tl.constexpr,
    PANELS: tl.constexpr,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    COMPONENTS: tl.constexpr,
):
    """From float64. Padding gets a bias of minus infinity."""
    own = tl.program_id(0).to(tl.int64) * COMPONENTS + tl.arange(0, COMPONENTS)
    is_own, columns = own < count, tl.arange(0, WIDTH)
    first = _standardized(means, own * DEPTH, is_own, centre, units, columns, DEPTH)
    second = first
    if SPHERICAL:
        factor = tl.load(factors + own, is_own, 0.0) * tl.load(units) / FEATURE_RANGE
        scale = (factor * factor * LOG2_E).to(tl.float32)
        height = _half_square(first, PARTS)
        if PANELS == 2:
            columns += WIDTH
            second = _standardized(means, own * DEPTH, is_own, centre, units, columns, DEPTH)
            height += _half_square(second, PARTS)
        height *= scale.to(tl.float64)
    else:
        is_factor = is_own[:, None] & (columns < DEPTH)
        factor = tl.load(factors + own[:, None] * DEPTH + columns[None, :], is_factor, 0.0)
        factor *= tl.load(units + columns, columns < DEPTH, 0.0)[None, :] / FEATURE_RANGE
        precision = factor * factor * LOG2_E
        height = 0.5 * tl.sum(first * first * precision, 1)
        first, second = first * precision, precision * (-0.5 * FEATURE_RANGE)
        largest = tl.max(tl.maximum(tl.abs(first), -second), 1)
        scale = tl.maximum((largest / FEATURE_RANGE).to(tl.float32), 2.0**-120)
        first, second = (
            first / scale.to(tl.float64)[:, None],
            second / scale.to(tl.float64)[:, None],
        )
    _store(coefficients, own, _split((first, second) if PANELS == 2 else (first,), PARTS))
    tl.store(scales + own, scale)
    bias = tl.load(offsets + own, is_own, float("-inf")) * LOG2_E - height
    tl.store(biases + own, bias.to(tl.float32))


@refused_if_miscompiled
@triton.jit(do_not_specialize=["first_row", "rows", "components"])
def score_rows(
    x,
    centre,
    units,
    coefficients,
    scales,
    biases,
    outside,
    densities,
    peaks,
    labels,
    features,
    notes,
    first_row,
    rows,
    components,
    DEPTH: tl.constexpr,
    SPHERICAL: tl.constexpr,
    PANELS: tl.constexpr,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COMPONENTS: tl.constexpr,
):
    """A program keeps a tile of rows in registers while all components pass by.

    For the second pass it may leave their ``features``, and in ``notes`` their norms and
    their whole densities, to which other components add ``outside``.
    """
    within = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    own = first_row.to(tl.int64) + within
    is_own, columns = own < rows, tl.arange(0, WIDTH)
    first = _standardized(x, own * DEPTH, is_own, centre, units, columns, DEPTH)
    second, norm = first, tl.zeros([ROWS], tl.float32)
    if SPHERICAL:
        norm = _half_square(first, PARTS)
        if PANELS == 2:
            second = _standardized(x, own * DEPTH, is_own, centre, units, columns + WIDTH, DEPTH)
            norm += _half_square(second, PARTS)
    else:
        second = first * first * (1 / FEATURE_RANGE)
    parts = _split((first, second) if PANELS == 2 else (first,), PARTS)
    if features is not None:
        _store(features, within, parts)
        if SPHERICAL:
            tl.store(notes[1] + within, norm)
    kept = _in_registers(parts)

    peak, total = tl.full([ROWS], float("-inf"), tl.float32), tl.zeros([ROWS], tl.float32)
    label = tl.zeros([ROWS], tl.int32)
    passing = tl.arange(0, COMPONENTS)
    for tile in range(tl.cdiv(components, COMPONENTS)):
        start = tile * COMPONENTS
        sums = _products(kept, _loaded(coefficients, start + passing, PANELS, PARTS, WIDTH), 0)
        if SPHERICAL:
            sums -= norm[:, None]
        scale, bias = tl.load(scales + start + passing), tl.load(biases + start + passing)
        logits = tl.fma(sums, scale[None, :], bias[None, :])
        best = tl.max(logits, 1)
        if labels is not None:
            place = tl.min(tl.where(logits == best[:, None], passing[None, :], COMPONENTS), 1)
            label = tl.where(best > peak, start + place, label)
        best = tl.maximum(best, peak)
        total = total * tl.exp2(peak - best) + tl.sum(tl.exp2(logits - best[:, None]), 1)
        peak = best

    density = peak + tl.log2(total)
    tl.store(densities + own, density, is_own)
    if labels is not None:
        tl.store(peaks + own, peak, is_own)
        tl.store(labels + own, label, is_own)
    if outside is not None:
        beyond = tl.load(outside + own, is_own, 0.0)
        density = tl.maximum(density, beyond) + tl.log2(1 + tl.exp2(-tl.abs(density - beyond)))
    if features is not None:
        tl.store(notes[0] + within, tl.where(is_own, density, float("inf")))


@triton.jit
def _added(sums, weights, rows):
    added = ()
    for panel in tl.static_range(len(sums)):
        # From zero, since a long sum on tensor cores would shrink by their truncation.
        fresh = tl.zeros(sums[panel].shape, tl.float32)
        if len(rows) == 2:
            fresh = tl.dot(weights[0][0], rows[1][panel], fresh)
            fresh = tl.dot(weights[1][0], rows[0][panel], fresh)
        fresh = tl.dot(weights[0][0], rows[0][panel], fresh)
        added += (sums[panel] + fresh * (1 / WEIGHT_RANGE),)
    return added


@refused_if_miscompiled
@triton.jit(do_not_specialize=["tiles"])
def sum_moments(
    features,
    notes,
    coefficients,
    scales,
    biases,
    partial_sums,
    partial_totals,
    tiles,
    SPHERICAL: tl.constexpr,
    PANELS: tl.constexpr,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COMPONENTS: tl.constexpr,
):
    """A program keeps a tile of components while a slab of rows passes by.

    It adds to partial sums that are its alone, so there are no atomics and the order is fixed.
    Those are [slabs, K, PANELS * WIDTH]. The totals, [slabs, K, 2], are of weights and of norms.
    """
    own = tl.program_id(0).to(tl.int64) * COMPONENTS + tl.arange(0, COMPONENTS)
    kept = _loaded(coefficients, own, PANELS, PARTS, WIDTH)
    scale, bias = tl.load(scales + own), tl.load(biases + own)
    sums = ()
    for _ in tl.static_range(PANELS):
        sums += (tl.zeros([COMPONENTS, WIDTH], tl.float32),)
    counts, norms = tl.zeros([COMPONENTS], tl.float32), tl.zeros([COMPONENTS], tl.float32)
    for tile in range(tl.program_id(1), tiles, tl.num_programs(1)):
        passing = tile * ROWS + tl.arange(0, ROWS)
        rows = _loaded(features, passing, PANELS, PARTS, WIDTH)
        products = _products(kept, rows, 1)
        if SPHERICAL:
            norm = tl.load(notes[1] + passing)
            products -= norm[None, :]
        logits = tl.fma(products, scale[:, None], bias[:, None])
        weights = tl.exp2(logits - tl.load(notes[0] + passing)[None, :]) * WEIGHT_RANGE
        split = _split((weights,), PARTS)
        if PARTS == 1:  # every sum must have the same weights, or a variance would not cancel
            weights = split[0][0].to(tl.float32)
        counts += tl.sum(weights, 1)
        if SPHERICAL:
            norms += tl.sum(weights * norm[None, :], 1)
        sums = _added(sums, split, rows)

    own += tl.program_id(1) * tl.num_programs(0) * COMPONENTS
    places = partial_sums + own[:, None] * (PANELS * WIDTH) + tl.arange(0, WIDTH)[None, :]
    for panel in tl.static_range(PANELS):
        tl.store(places + panel * WIDTH, tl.load(places + panel * WIDTH) + sums[panel])
    totals = partial_totals + 2 * own
    tl.store(totals, tl.load(totals) + counts / WEIGHT_RANGE)
    tl.store(totals + 1, tl.load(totals + 1) + norms / WEIGHT_RANGE)
