"""What a card says of each schedule step. The texts are model-written.

The preconditions restate the rules of ``schedule.validate`` and of the generator.
"""

from typing import NamedTuple

from kernelwright.agents.skills.skill import NO_REQUIREMENT
from kernelwright.compiler.schedule.schedule import Schedule

_HALO_TYPES = "float32 with TF32 allowed, since the products round their factors to TF32."
_HALO_CARD = "sm_90 only: wgmma, mbarrier and bulk copies do not assemble for other cards."
_FRESH_COPY = "The copy is made on every call, before the product, or the weights are stale."


class Mechanism(NamedTuple):
    intent: str
    direction: str
    steps: str  # where the change goes, what it is, how launches change, and what to check
    mark: str  # matches the changed line that shows it best
    needs: tuple[str, ...] = ()  # mechanisms without which it is illegal, or means another thing
    data_types: str = NO_REQUIREMENT
    layout: str = NO_REQUIREMENT
    storage: str = NO_REQUIREMENT
    pipeline: str = NO_REQUIREMENT
    hardware: str = NO_REQUIREMENT


_PRODUCT = {
    "overlap": Mechanism(
        "Let each kernel start, and fetch its weights, while the one before it ends.",
        "pipelining",
        "Launch every Triton kernel with `launch_pdl=True`. At its top, ask the L2 cache for "
        "weights of up to 8 MiB, a share for each program, and then call "
        "`tl.extra.cuda.gdc_wait()`. Do not release the next kernel early. Check that no load or "
        "store comes before the wait.",
        r"gdc_wait",
        pipeline="Only a prefetch may precede the wait; a load could see unfinished results.",
        hardware="sm_90 or later: earlier cards have no programmatic dependent launch.",
    ),
    "persistent": Mechanism(
        "Keep a fixed set of programs that take all tiles in turn.",
        "pipelining",
        "Launch one or two programs for each multiprocessor. Wrap the kernel's body in `for "
        "program in tl.range(tl.program_id(0), TILES, PROGRAMS, flatten=True)`, so that the next "
        "tile's loads are issued during this one's tail. Check that the accumulator is zeroed "
        "inside the loop.",
        r"flatten=True",
        layout="Fixed sizes, and more tiles than programs, or the loop has nothing to overlap.",
        pipeline="A program takes a tile's whole depth, and keeps no weights between tiles.",
    ),
    "recompute": Mechanism(
        "Compute a cheap product twice, and never store its large result.",
        "fusion",
        "Remove the store of the unnormalised result from the first kernel, which then writes "
        "only partial statistics. After the kernel that merges them, replace the sweep by a second "
        "copy of the product, whose tail applies the statistics and stores the output. Check that "
        "both copies compute the same values.",
        r"def region_(product|halo|direct)_|region_halo_\w+ =",
        storage="The factors stay unchanged until the second product has read them.",
        pipeline="A reduction spans tiles, and is merged before the second product starts. "
        "Without one there is no later pass to feed.",
    ),
    "split": Mechanism(
        "Reduce a long axis through partial results, so that more programs share it.",
        "parallelism",
        "Give each program a slice of the reduced axis, and store its partial result. Add a small "
        "kernel that merges them, and a pass that applies the result. Rescale partial sums of "
        "exponentials to the common maximum, and merge variances with their means. Use no "
        "atomics, and check a last slice that is not full.",
        r"tl\.store\(partial",
        data_types="Partial results are float32, or merging them loses accuracy.",
        storage="A scratch buffer holds one partial result for each slice.",
        pipeline="The merge is a launch of its own, since programs cannot wait for each other.",
    ),
    "resident": Mechanism(
        "Load shallow weights once, and use them for several tiles.",
        "reuse",
        "Move the loads of the weights out of the depth loop, into one variable for each step, and "
        "unroll that loop. Put a loop over several tiles of positions around the product and its "
        "tail, and divide the grid by their number. Check the mask of the last program's tiles.",
        r"stay on chip",
        layout="Every phase of a transposed convolution has the same depth, or they cannot share "
        "the unrolled steps.",
        storage="The whole depth of a tile's weights fits on chip, or the kernel cannot launch.",
        pipeline="A program takes a tile's whole depth, and is not persistent.",
    ),
    "parts": Mechanism(
        "Cut a tile's depth among several programs when there are too few tiles to fill the card.",
        "parallelism",
        "Multiply the grid by the number of parts. Each program sums its own range of the depth, "
        "and stores the raw accumulator in its slice of a scratch buffer. Move the whole tail, "
        "with the bias, to a second kernel that first adds the slices. Check that none is empty.",
        r"part = ",
        data_types="The parts are stored as float32, or their sum loses accuracy.",
        layout="The depth is equal in all phases, and has a step for each part. "
        "Outputs are not merged.",
        storage="Scratch for one copy of the result for each part.",
        pipeline="The tail runs after all parts, in a later launch, since it needs the whole sum. "
        "Programs are not persistent, and keep no weights.",
    ),
    "tma": Mechanism(
        "Have the tensor memory accelerator load whole tiles, without pointers or masks.",
        "access",
        "In the launcher, pass `TensorDescriptor(tensor, shape, strides, block)` from "
        "`triton.tools.tensor_descriptor` in place of a factor. In the depth loop, replace its "
        "pointers and masks by `boxes.load([first_row, k0])`, with `.T` for the right factor. What "
        "lies outside the tensor reads as zero. Check sizes off the tile's boundary.",
        r"_boxes\.load",
        layout="Fixed sizes. A factor's depth is contiguous, and its start and other strides are "
        "multiples of 16 bytes, or no descriptor can be made.",
        hardware="sm_90 or later: earlier cards have no such unit.",
    ),
    "pack_input": Mechanism(
        "Copy the activations once into the form that the product reads.",
        "access",
        "Add a kernel that copies the input to a zero-padded buffer with a contiguous depth, and "
        "does there any rounding to TF32, or splitting into a high and a low part. The depth loop "
        "then loads from that buffer and converts nothing. Check that the padding is zero.",
        r"def region_pack_input",
        layout="A matrix product. A convolution's image is packed by other rules.",
        storage="Scratch of the input's size, or of twice that for two parts.",
        pipeline="The copy is launched before the product, which would otherwise read no data.",
    ),
    "pack_weight": Mechanism(
        "Copy the weights into the form that the product reads.",
        "access",
        "Add a kernel that copies the weights to a zero-padded buffer with a contiguous depth, and "
        "does there any rounding to TF32, or splitting into a high and a low part. Tensor cores "
        "can then read them from shared memory, with no pass through registers. Check that the "
        "padding is zero.",
        r"def region_pack_(weight|filter)",
        storage="Scratch of the weights' size, or of twice that for two parts.",
        pipeline=_FRESH_COPY,
    ),
    "swap": Mechanism(
        "Make the weights the left factor, so that positions lie along a thread.",
        "access",
        "In the depth loop, load the weights as [channels, depth] and the input as [depth, "
        "positions], and multiply them in that order into an accumulator of [channels, positions]. "
        "Permute it once before the tail. The launch stays. Check a tile that is not square.",
        r"acc \+?= .*dot\(",
        layout="The kernel is a product of tiles; one that goes tap by tap has no factors to swap.",
    ),
    "merge": Mechanism(
        "Compute neighbouring outputs as more channels of one product.",
        "reuse",
        "Let a row of the tile be a cell of neighbouring outputs, and a column be (place in the "
        "cell, channel). Pack the filter over all the taps that a cell touches, with zeros where a "
        "place does not use one. Reshape the accumulator in the tail, where a pool over the cell "
        "is then a reduction in registers. The grid counts cells. Zero times NaN would spread, so "
        "note while packing whether the image is finite, and if not, redo the product without "
        "those terms.",
        r"tl\.reshape\(acc|real = ",
        layout="A convolution. A cell is no larger than its axis, and in a transposed one is a "
        "multiple of the stride, or its places would not repeat.",
        storage="The filter is packed, and with zero taps the image too, to check it.",
        pipeline="A program takes a tile's whole depth.",
    ),
    "unpacked": Mechanism(
        "Read a convolution's image where it lies, with masks for the padding.",
        "fusion",
        "Delete the kernel that packs the image, and its buffer. Point each row at the corner of "
        "its window in the image itself. In the depth loop, find the tap's coordinates, and mask "
        "those outside the image to zero. Any rounding or prologue moves behind that load. Check "
        "all borders.",
        r"_corner = |row_ptrs = x",
        layout="A convolution whose merged outputs have no zero taps, since nothing then checks "
        "the image for NaN. Unless it is channels-last, each channel takes a load of its own.",
    ),
    "pipeline": Mechanism(
        "Keep several steps' loads in flight while one step is multiplied.",
        "pipelining",
        "Launch the product with `num_stages` above one, and give the tuner a range. Triton then "
        "turns the loads of the depth loop into asynchronous copies. Check the shared memory.",
        r"num_stages",
        storage="Shared memory holds both factors' tiles for each stage, or the launch fails.",
        pipeline="The depth loop has several steps, and no address depends on the step before.",
        hardware="sm_80 or later, for asynchronous copies.",
    ),
    "triple": Mechanism(
        "Multiply strict float32 on tensor cores, as three TF32 products.",
        "instructions",
        "Split each loaded factor into `high`, its nearest TF32 value, and `low = x - high`. "
        'Replace the IEEE dot by three with `input_precision="tf32"`: low by high, high by low, '
        "then high by high. Start them from zero at each step, and add their sum to the "
        "accumulator with `+=`, since tensor cores truncate as they add. Keep infinity out of the "
        "high part, and check the error against float64.",
        r"def triple_dot",
        data_types="float32 with TF32 not allowed; otherwise one product does. A term is off by "
        "about 2**-21, which a sum of fewer than some 512 terms would show.",
        storage="Registers for a second accumulator, or the kernel spills.",
        hardware="sm_80 or later, with TF32 over three times as fast as float32, or it loses.",
    ),
}
_DIRECT = {
    "direct": Mechanism(
        "Compute a depthwise convolution tap by tap, without tensor cores.",
        "algorithm",
        "Delete the packing kernels and `tl.dot`. Let a tile be positions by channels. For each "
        "tap, load that tile of the image with a mask for the padding, and one weight for each "
        "channel, and add their product to the accumulator. The grid no longer counts groups. "
        "Check the borders.",
        r"for filter_row",
        data_types="Factors are widened to float32, or the sum loses accuracy.",
        layout="Each output channel reads one input channel. A transposed one must merge the "
        "phases of its last axis.",
    ),
    "pipeline": Mechanism(
        "Unroll the filter's rows, so that all their loads are in flight together.",
        "instructions",
        "Write the loop over the filter's rows with `tl.static_range`. The launch stays. Check "
        "that registers do not spill.",
        r"static_range",
        ("direct",),
        layout="The filter's size is a constant, or there is nothing to unroll.",
        storage="Registers for several rows of pixels, or the kernel spills.",
    ),
    "merge": Mechanism(
        "Let neighbouring outputs of a depthwise convolution share their loads.",
        "reuse",
        "Give each row of the tile a run of outputs along one axis, with an accumulator for each. "
        "Load every pixel of the run's window once, and add it to each accumulator whose tap it "
        "is. Run the tail for each, and let the grid count runs. Check a short last run.",
        r"acc_1 \+= ",
        ("direct",),
        layout="Outputs are merged along one axis, in a power of two that is no larger than it.",
        storage="Registers for all the accumulators, or the kernel spills.",
    ),
    "pack_weight": Mechanism(
        "Lay a depthwise filter out by tap, so that a tile's weights are one contiguous load.",
        "access",
        "Add a kernel that copies the filter to [tap, channel]. In the tap loop, step through "
        "channels by one and through taps by the number of channels. Check a count of channels "
        "off the tile's boundary.",
        r"def region_pack_filter",
        ("direct",),
        storage="Scratch of the filter's size.",
        pipeline=_FRESH_COPY,
    ),
}


def _in_a_halo(intent: str, direction: str, steps: str, mark: str, **more: str) -> Mechanism:
    return Mechanism(
        intent, direction, steps, mark, ("halo",), _HALO_TYPES, hardware=_HALO_CARD, **more
    )


_HALO = {
    "halo": Mechanism(
        "Keep a box of the image in shared memory for all taps, in CUDA C++.",
        "reuse",
        "Replace the image's packing and the product by one `CudaKernel`, made without a "
        "capability so that it gets `Ring`, `matrix`, `add_product` and `bulk_copy`. Loader warps "
        "copy a box with its border into a ring of stages, rounded, zero-padded and as planes of "
        "four channels. The other warp groups multiply 64 positions at a time straight from "
        "shared memory, where a tap is only an offset, and then run the tail on the accumulators. "
        "Launch a program for each box. Check boxes at all edges.",
        r"auto multiply",
        ("pipeline",),
        _HALO_TYPES,
        "A convolution without groups, at fixed sizes. It pays if the image's rows are contiguous.",
        "Two stages of the box, and the weights or two stages of them, fit in shared memory.",
        "A stage is released only after the products that read it have ended, or loaders "
        "overwrite it. At least two warp groups multiply.",
        _HALO_CARD,
    ),
    "staged": _in_a_halo(
        "Gather results in shared memory, and store them as whole rows.",
        "access",
        "Give each warp group a `Staging` buffer, and raise the kernel's shared bytes or drop a "
        "stage of weights. In the tail, write a batch of channels there in place of global memory, "
        "synchronise the group, and send each row with `store_run`. Check rows that do not start "
        "on 16 bytes.",
        r"Stores out, as runs",
        layout="Positions are the left factor; otherwise a warp already holds whole rows.",
        storage="Shared memory for a batch of rows for each warp group.",
        pipeline="A bulk store has read its buffer before that is filled again, or rows mix.",
    ),
    "persistent": _in_a_halo(
        "Launch one program for each multiprocessor, and let it take boxes in turn.",
        "pipelining",
        "Every role already loops over boxes by `gridDim.x`, so only the grid changes. Loaders "
        "then fetch the next box during this one's tail, and weights that stay in shared memory "
        "are loaded once. Check that every role visits the same boxes.",
        r"region_halo\w*\[",
        pipeline="The rings keep their phases from one box to the next, or the kernel hangs.",
    ),
    "swap": _in_a_halo(
        "Make the weights the left factor, so that one product takes a whole row of the box.",
        "instructions",
        "Exchange the operands of `add_product`: 64 channels on the left, and a row of cells on "
        "the right. A thread then holds neighbouring positions of a channel, so index the tail "
        "anew, and store through `store_sectors`. Check a row that ends inside the box.",
        r"add_product<",
        layout="Channels go in bands of 64, so fewer waste products. Results are not staged.",
    ),
    "merge": _in_a_halo(
        "Hold neighbouring outputs, or all phases of a transposed convolution, in one thread.",
        "reuse",
        "Give each place of a cell accumulators of its own. For each chunk of the box, multiply "
        "every place's own taps into them, in place of one turn through the chunks for each phase. "
        "The tail then stores neighbours together, or pools them in registers. Check an odd width.",
        r"multiply\(1,",
        layout="A cell is a power of two along each axis, and a multiple of a transposed stride.",
        storage="Registers for the accumulators of all places, or the kernel spills.",
    ),
    "pack_input": _in_a_halo(
        "Pack the image in a pass of its own, so that loaders only start bulk copies.",
        "access",
        "Add a kernel that applies the prologue, rounds, pads with zeros and writes planes of four "
        "channels. Loaders then call `barrier_expect` and one `bulk_copy` for each row of a box. "
        "Check that the last box stays inside the packed image.",
        r"bulk_copy\(images",
        layout="A row's cells are one pixel apart, or a row is not one copy.",
        storage="Scratch of the padded image's size.",
        pipeline="The expected bytes equal those copied, or the barrier never opens.",
    ),
}


def mechanism_in(schedule: Schedule, step: str) -> tuple[str, Mechanism]:
    """With its name. One step means different code in a product, a direct kernel and a halo."""
    if schedule.halo and step != "overlap":  # which only concerns the Triton kernels around it
        family, found = "halo", _HALO.get(step) or _PRODUCT[step]._replace(needs=("halo",))
    elif schedule.direct and step in _DIRECT:
        family, found = "direct", _DIRECT[step]
    else:
        family, found = step, _PRODUCT[step]
    return "-".join(dict.fromkeys([family, step])).replace("_", "-"), found
