"""The cost model's numbers. docs/tuner.md says how they were fitted."""

from dataclasses import dataclass, replace

from kernelwright.base.target import Target

HOPPER_TF32_GAIN = 8.0  # cuBLAS on an H200: 409 TFLOP/s in TF32, and 51 in float32


@dataclass(frozen=True)
class Prices:
    """Picoseconds on a whole H100, unless a comment says otherwise."""

    # Kernels
    launch: float = 1.8e6  # of a pass
    pack: float = 1.3e6  # of a kernel that packs a factor
    combine: float = 1.6e6  # of one that merges partial results
    idle_launch: float = 5.7e5  # of one that returns at once
    partial: float = 5.4  # per partial result
    pack_weight: float = 0.19  # per byte that packing a weight moves
    # Memory, per byte
    cached: float = 0.23
    memory: float = 0.13  # more of the same, for those that miss the cache
    cache_bytes: float = 2.8e7  # at this many, half of them miss
    # Tails, per element and operation
    pointwise: float = 0.095
    window: float = 0.92  # per tap
    reduce: float = 1.0  # in a sweep
    reduce_in_thread: float = 0.13
    reduce_across: float = 0.41
    prologue: float = 0.16  # per map, each time that a pixel is loaded
    # Sweeps
    sweep: float = 0.12  # per byte that a multiprocessor moves
    program: float = 350.0
    sweep_wait: float = 8.0e4
    reduction_wait: float = 6.2e4
    # Direct convolutions
    cached_load: float = 2.9  # per line that a warp's load touches in L1
    weight_load: float = 3.2  # per tap and warp
    scattered_load: float = 0.28  # more of the same per channel, if the filter is not packed
    multiply_add: float = 0.021
    widen: float = 0.17  # per pixel that is loaded
    row_wait: float = 2.3e5  # per row of the filter that is not unrolled
    hiding: float = 0.47  # the power by which fewer warps are slower
    crowding: float = 0.043  # the share more for every 32 accumulators of a thread beyond the first
    # Products
    product: float = 4.9e-4  # per multiply-add and byte of the element type
    narrow_product: float = 7.0e-4  # more of the same, for each time that a warp's side fits in 64
    short_product: float = 1.4e-3  # and more, if the left factor is too short for a warp group
    without_tensor_cores: float = 7.0  # times as much; from the card's rates, and not fitted
    left_change: float = 0.26  # per element of a factor that goes through registers
    right_change: float = 0.36
    load: float = 0.051  # per byte from L2
    mask: float = 0.12  # the share more of a load, for each axis whose edge it checks
    mask_per_lane: float = 0.45  # and more, if a step of the depth spans several taps
    element: float = 0.33  # per element of the tile
    store: float = 0.16  # per byte that the tail moves
    strided_store: float = 0.069  # more of the same, if phases interleave
    wait: float = 2200.0  # per tile, shared among the programs on a multiprocessor
    step_wait: float = 200.0  # likewise, per step along the depth
    load_wait: float = 2300.0  # likewise, and shared among the pipeline's stages
    shallow_pipeline: float = 1.1  # the share more with one stage and one program
    few_warps: float = 0.34  # the share more with one warp on a multiprocessor
    overlap: float = 0.38  # the power by which more programs hide a tail


def prices_on(target: Target) -> Prices:
    """Doing without tensor cores costs less on a card where they were found to gain less."""
    prices, gain = Prices(), target.tf32_gain or HOPPER_TF32_GAIN
    ratio = prices.without_tensor_cores * gain / HOPPER_TF32_GAIN
    return replace(prices, without_tensor_cores=ratio)
