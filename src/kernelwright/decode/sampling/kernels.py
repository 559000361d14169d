"""Sampling in two kernels, with neither a sort nor an atomic.

A draw is a race: the token with the largest sum of tempered score and Gumbel noise wins. `survey`
runs it in each block of the vocabulary, at each temperature that may be chosen, and `finish`
between the blocks. Every filter keeps the scores above some bar, so a winner that is filtered out
is replaced by running the same race above a higher bar. That reads only the shortlist: the groups
of neighbouring tokens whose best score clears the bar.

``scales`` are inverse temperatures, where zero is greedy.
"""

import triton
import triton.language as tl

from kernelwright.decode import state
from kernelwright.decode.sampling import reset
from kernelwright.runtime.device_functions import await_previous_kernel, exp, log1p

TOKEN, POSITION, FAULT = (tl.constexpr(each) for each in (state.TOKEN, state.POSITION, state.FAULT))
NOT_FINITE = tl.constexpr(state.NOT_FINITE)
NEWLINE, BLANK_LINE = tl.constexpr(reset.NEWLINE), tl.constexpr(reset.BLANK_LINE)
TOTAL, COUNT, STEP_TOTAL, STEP_COUNT, LAST_KIND, RING = (
    tl.constexpr(getattr(reset, name))
    for name in ("TOTAL", "COUNT", "STEP_TOTAL", "STEP_COUNT", "LAST_KIND", "RING")
)

# Rows of the summary, which has a column for each block. The last three come once a temperature.
PEAK, IS_SPOILT, RAW_PEAK, RAW_MASS, RAW_MOMENT, LEAD, WINNER, MASS = map(tl.constexpr, range(8))
PER_TEMPERATURE = tl.constexpr(3)

BLOCK, GROUP = tl.constexpr(1024), tl.constexpr(64)  # tokens
INFINITY, LARGEST = tl.constexpr(float("inf")), tl.constexpr(3.4028234663852886e38)
HIDDEN = tl.constexpr(float("-inf"))


@triton.jit
def _gumbel_noise(seed, position, block):
    counters = block * (BLOCK // 4) + tl.arange(0, BLOCK // 4)
    zeros = tl.zeros_like(counters)
    a, b, c, d = tl.philox(seed, counters, zeros + position, zeros, zeros)
    bits = tl.interleave(tl.interleave(a, c), tl.interleave(b, d))
    # Strictly between 0 and 1. The large noise comes from near 0, where float32 is finest.
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1.0 - 2.0**-24)
    return -tl.log(-log1p(-uniform))


@triton.jit
def _gaps(scores, peak):
    return scores - tl.maximum(peak, -LARGEST)  # no NaN, even if all are -inf


@triton.jit
def _weights_and_logs(scores, peak):
    logs = tl.maximum(_gaps(scores, peak), -200.0)  # a weight of zero must not meet -inf
    return exp(logs), logs


@triton.jit
def _tempered(gaps, scale):
    return gaps * tl.where(scale > 0, scale, 1.0)


@triton.jit
def survey(
    logits_ptr,
    state_ptr,
    seed_ptr,
    seen_ptr,
    summary_ptr,
    scores_ptr,
    noise_ptr,
    tops_ptr,
    scales,
    penalty,
    VOCABULARY: tl.constexpr,
    PADDED_BLOCKS: tl.constexpr,
    RESET: tl.constexpr,
    NEEDS_MASS: tl.constexpr,
    OVERLAPS: tl.constexpr,
):
    """Sums up one block. For filters it also leaves scores, noise and each group's best score."""
    if OVERLAPS:
        await_previous_kernel()
    block = tl.program_id(0)
    tokens = block * BLOCK + tl.arange(0, BLOCK)
    is_token = tokens < VOCABULARY
    scores = tl.load(logits_ptr + tokens, is_token, HIDDEN)
    if seen_ptr is not None:
        is_seen = tl.load(seen_ptr + tokens, is_token, 0) != 0
    noise = 0.0
    if seed_ptr is not None:
        noise = _gumbel_noise(tl.load(seed_ptr), tl.load(state_ptr + POSITION), block)

    summary_ptr += block
    is_sound = scores < INFINITY  # false for NaN, which tl.max would pass over
    tl.store(summary_ptr + IS_SPOILT * PADDED_BLOCKS, tl.max(tl.where(is_sound, 0.0, 1.0)))
    scores = tl.where(is_sound, scores, HIDDEN)
    peak = tl.max(scores)
    if RESET:
        weights, logs = _weights_and_logs(scores, peak)
        tl.store(summary_ptr + RAW_PEAK * PADDED_BLOCKS, peak)
        tl.store(summary_ptr + RAW_MASS * PADDED_BLOCKS, tl.sum(weights))
        tl.store(summary_ptr + RAW_MOMENT * PADDED_BLOCKS, tl.sum(weights * logs))
    if seen_ptr is not None:
        # The plain quotient is approximate, and could make or break a tie.
        changed = tl.where(scores < 0, scores * penalty, tl.div_rn(scores, penalty))
        changed = tl.minimum(tl.maximum(changed, -LARGEST), LARGEST)
        scores = tl.where(is_seen & (scores > HIDDEN), changed, scores)
        peak = tl.max(scores)
    tl.store(summary_ptr + PEAK * PADDED_BLOCKS, peak)

    for choice in tl.static_range(2 if RESET else 1):
        rows_ptr = summary_ptr + choice * PER_TEMPERATURE * PADDED_BLOCKS
        tempered = _tempered(_gaps(scores, peak), scales[choice])
        race = tempered + tl.where(scales[choice] > 0, noise, 0.0)
        lead, winner = tl.max(race, 0, return_indices=True)
        tl.store(rows_ptr + LEAD * PADDED_BLOCKS, lead)
        tl.store(rows_ptr + WINNER * PADDED_BLOCKS, (block * BLOCK + winner).to(tl.float32))
        if NEEDS_MASS:
            tl.store(rows_ptr + MASS * PADDED_BLOCKS, tl.sum(exp(tempered)))

    if scores_ptr is not None:
        GROUPS: tl.constexpr = BLOCK // GROUP
        tl.store(scores_ptr + tokens, scores)
        tl.store(noise_ptr + tokens, noise)
        tops = tl.max(tl.reshape(scores, [GROUPS, GROUP]), 1)
        tl.store(tops_ptr + block * GROUPS + tl.arange(0, GROUPS), tops)


@triton.jit
def _entropy(column_ptrs, is_block, PADDED_BLOCKS: tl.constexpr):
    peaks = tl.load(column_ptrs + RAW_PEAK * PADDED_BLOCKS, is_block, HIDDEN)
    masses = tl.load(column_ptrs + RAW_MASS * PADDED_BLOCKS, is_block, 0.0)
    moments = tl.load(column_ptrs + RAW_MOMENT * PADDED_BLOCKS, is_block, 0.0)
    weights, logs = _weights_and_logs(peaks, tl.max(peaks))
    mass = tl.sum(weights * masses)
    return tl.log(mass) - tl.sum(weights * (moments + logs * masses)) / mass


@triton.jit
def _judge_and_note(history_ptr, entropy, threshold, WINDOW: tl.constexpr, SLOTS: tl.constexpr):
    """`reset.is_uncertain`, and then `reset.note_entropy`."""
    entropy = entropy.to(tl.float64)
    total, count = tl.load(history_ptr + TOTAL), tl.load(history_ptr + COUNT)
    step_total, step_count = tl.load(history_ptr + STEP_TOTAL), tl.load(history_ptr + STEP_COUNT)
    slots = tl.arange(0, SLOTS)
    ring_total = tl.sum(tl.load(history_ptr + RING + slots, slots < WINDOW, 0.0))
    is_young = step_count < WINDOW
    recent_count = tl.where(is_young & (count > WINDOW), WINDOW, count)
    recent_count = tl.where(is_young, recent_count, step_count)
    recent = tl.where(is_young, ring_total, step_total) / recent_count
    is_hard_step = (recent_count < count) & (recent > total / count)

    tl.debug_barrier()  # every warp reads what one of them now overwrites
    tl.store(history_ptr + RING + count.to(tl.int32) % WINDOW, entropy)
    tl.store(history_ptr + TOTAL, total + entropy)
    tl.store(history_ptr + COUNT, count + 1)
    tl.store(history_ptr + STEP_TOTAL, step_total + entropy)
    tl.store(history_ptr + STEP_COUNT, step_count + 1)
    return tl.where(is_hard_step, entropy >= recent, entropy >= threshold)


@triton.jit
def _note_token(history_ptr, kind):
    is_second_newline = (kind == NEWLINE) & (tl.load(history_ptr + LAST_KIND) == NEWLINE)
    ends_step = (kind == BLANK_LINE) | is_second_newline
    tl.debug_barrier()
    tl.store(history_ptr + STEP_TOTAL, 0.0, ends_step)
    tl.store(history_ptr + STEP_COUNT, 0.0, ends_step)
    tl.store(history_ptr + LAST_KIND, kind.to(tl.float64))


@triton.jit
def _rank(score):
    """Numbers the floats in their order."""
    bits = score.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _score_of(rank):
    return (tl.abs(rank) | (rank >> 31 << 31)).to(tl.float32, bitcast=True)


@triton.jit
def _shortlist(shortlist_ptr, tops, bar):
    """Lists the groups that clear the bar, and returns their number."""
    clears = (tops > bar).to(tl.int32)
    slots = tl.cumsum(clears, 0) - 1
    tl.debug_barrier()  # other threads may still be reading the last list
    tl.store(shortlist_ptr + slots, tl.arange(0, tops.numel), clears != 0)
    tl.debug_barrier()
    return tl.sum(clears)


@triton.jit
def _listed_tokens(shortlist_ptr, first, listed, ROWS: tl.constexpr):
    slots = first + tl.arange(0, ROWS)[:, None]
    is_listed = slots < listed
    groups = tl.load(shortlist_ptr + slots, is_listed, 0)
    return groups * GROUP + tl.arange(0, GROUP)[None, :], is_listed


@triton.jit
def _count_above(bar, tops, scores_ptr, shortlist_ptr, listed, ROWS: tl.constexpr):
    """Of groups if ``tops`` are given, and otherwise of tokens."""
    if tops is not None:
        counts = (tops > bar).to(tl.int32)
    else:
        counts = tl.zeros([ROWS, GROUP], tl.int32)
        for first in range(0, listed, ROWS):
            tokens, is_listed = _listed_tokens(shortlist_ptr, first, listed, ROWS)
            counts += (tl.load(scores_ptr + tokens, is_listed, HIDDEN) > bar).to(tl.int32)
    return tl.sum(counts)


@triton.jit
def _raised_bar(bar, peak, top_k, tops, scores_ptr, shortlist_ptr, listed, ROWS: tl.constexpr):
    """Bisects the floats until only the best ``top_k`` and their equals clear the bar."""
    low, high = _rank(bar), _rank(peak)
    count = _count_above(bar, tops, scores_ptr, shortlist_ptr, listed, ROWS)
    while (count > top_k) & (low + 1 < high):
        middle = (low & high) + ((low ^ high) >> 1)  # their sum may overflow
        found = _count_above(_score_of(middle), tops, scores_ptr, shortlist_ptr, listed, ROWS)
        is_enough = found >= top_k
        low, high = tl.where(is_enough, middle, low), tl.where(is_enough, high, middle)
        count = tl.where(is_enough, found, count)
    return _score_of(low)


@triton.jit
def _mass_above(bar, peak, scale, scores_ptr, shortlist_ptr, listed, ROWS: tl.constexpr):
    masses = tl.zeros([ROWS, GROUP], tl.float32)
    for first in range(0, listed, ROWS):
        tokens, is_listed = _listed_tokens(shortlist_ptr, first, listed, ROWS)
        scores = tl.load(scores_ptr + tokens, is_listed, HIDDEN)
        masses += tl.where(scores > bar, exp((scores - peak) * scale), 0.0)
    return tl.sum(masses)


@triton.jit
def _winner_above(
    bar, peak, scale, scores_ptr, noise_ptr, shortlist_ptr, listed, ROWS: tl.constexpr
):
    best, winner = tl.full([], HIDDEN, tl.float32), tl.full([], 0, tl.int32)
    for first in range(0, listed, ROWS):
        tokens, is_listed = _listed_tokens(shortlist_ptr, first, listed, ROWS)
        scores = tl.load(scores_ptr + tokens, is_listed, HIDDEN)
        noise = tl.load(noise_ptr + tokens, is_listed, 0.0)
        race = tl.where(scores > bar, (scores - peak) * scale + noise, HIDDEN)
        lead = tl.max(race)
        winner = tl.where(lead > best, tl.min(tl.where(race == lead, tokens, 2**30)), winner)
        best = tl.maximum(best, lead)
    return winner, tl.load(scores_ptr + winner)


@triton.jit
def _filtered_winner(
    token,
    peak,
    scale,
    mass,
    scores_ptr,
    noise_ptr,
    tops_ptr,
    shortlist_ptr,
    top_k,
    top_p,
    log_min_p,
    PADDED_GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
):
    """The winner among what the filters keep, given the winner and the mass of all tokens."""
    tops = tl.load(tops_ptr + tl.arange(0, PADDED_GROUPS))
    score = tl.load(scores_ptr + token)
    bar, listed = tl.full([], HIDDEN, tl.float32), tl.full([], 0, tl.int32)
    if top_k is not None:
        # The best k tokens lie in the best k groups. That list serves every later bar too.
        bar = _raised_bar(bar, peak, top_k, tops, scores_ptr, shortlist_ptr, listed, ROWS)
        listed = _shortlist(shortlist_ptr, tops, bar)
        bar = _raised_bar(bar, peak, top_k, None, scores_ptr, shortlist_ptr, listed, ROWS)
        if top_p is not None:
            mass = _mass_above(bar, peak, scale, scores_ptr, shortlist_ptr, listed, ROWS)
    if log_min_p is not None:
        bar = tl.maximum(bar, _score_of(_rank(peak + log_min_p / scale) - 1))
    if score <= bar:
        if top_k is None:
            listed = _shortlist(shortlist_ptr, tops, bar)
        token, score = _winner_above(
            bar, peak, scale, scores_ptr, noise_ptr, shortlist_ptr, listed, ROWS
        )
    if top_p is not None:
        # A winner stands unless better tokens fill the nucleus, which has a chance under 1 - p.
        is_in_doubt = score < peak
        while is_in_doubt:
            if top_k is None:
                listed = _shortlist(shortlist_ptr, tops, score)
            better = _mass_above(score, peak, scale, scores_ptr, shortlist_ptr, listed, ROWS)
            is_dropped = better >= top_p * mass
            if is_dropped:
                token, score = _winner_above(
                    score, peak, scale, scores_ptr, noise_ptr, shortlist_ptr, listed, ROWS
                )
            is_in_doubt = is_dropped & (score < peak)
    return token


@triton.jit(do_not_specialize=["top_k"])
def finish(
    state_ptr,
    seen_ptr,
    kinds_ptr,
    history_ptr,
    summary_ptr,
    scores_ptr,
    noise_ptr,
    tops_ptr,
    shortlist_ptr,
    scales,
    threshold,
    top_k,
    top_p,
    log_min_p,
    BLOCKS: tl.constexpr,
    PADDED_BLOCKS: tl.constexpr,
    ROWS: tl.constexpr,
    WINDOW: tl.constexpr,
    SLOTS: tl.constexpr,
    OVERLAPS: tl.constexpr,
):
    """One program, which chooses the token and records it. A filter that is off is None."""
    if OVERLAPS:
        await_previous_kernel()
    position, fault = tl.load(state_ptr + POSITION), tl.load(state_ptr + FAULT)
    blocks = tl.arange(0, PADDED_BLOCKS)
    column_ptrs, is_block = summary_ptr + blocks, blocks < BLOCKS
    peaks = tl.load(column_ptrs + PEAK * PADDED_BLOCKS, is_block, HIDDEN)
    spoilt = tl.load(column_ptrs + IS_SPOILT * PADDED_BLOCKS, is_block, 0.0)
    scale = scales[0]
    if history_ptr is not None:
        entropy = _entropy(column_ptrs, is_block, PADDED_BLOCKS)
        is_uncertain = _judge_and_note(history_ptr, entropy, threshold, WINDOW, SLOTS)
        scale = tl.where(is_uncertain, scales[1], scales[0])
        column_ptrs += is_uncertain.to(tl.int32) * (PER_TEMPERATURE * PADDED_BLOCKS)
    leads = tl.load(column_ptrs + LEAD * PADDED_BLOCKS, is_block, HIDDEN)
    winners = tl.load(column_ptrs + WINNER * PADDED_BLOCKS, is_block, 0.0).to(tl.int32)

    peak = tl.max(peaks)
    handicaps = _tempered(_gaps(peaks, peak), scale)
    leads += handicaps
    token = tl.min(tl.where(leads == tl.max(leads), winners, 2**30))
    mass = 0.0
    if top_p is not None and top_k is None:
        masses = tl.load(column_ptrs + MASS * PADDED_BLOCKS, is_block, 0.0)
        mass = tl.sum(masses * exp(handicaps))
    if scores_ptr is not None:  # noqa: SIM102 (this one is decided by the compiler)
        if (peak > HIDDEN) & (scale > 0):
            token = _filtered_winner(
                *(token, peak, scale, mass, scores_ptr, noise_ptr, tops_ptr, shortlist_ptr),
                *(top_k, top_p, log_min_p, PADDED_BLOCKS * BLOCK // GROUP, ROWS),
            )

    is_bad = (tl.max(spoilt) > 0) | (peak == HIDDEN)
    tl.store(state_ptr + TOKEN, token)
    tl.store(state_ptr + POSITION, position + 1)
    tl.store(state_ptr + FAULT, fault | NOT_FINITE, is_bad)
    if seen_ptr is not None:
        tl.store(seen_ptr + token, 1)
    if history_ptr is not None:
        _note_token(history_ptr, tl.load(kinds_ptr + token))
