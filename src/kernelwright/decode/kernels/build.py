"""The one source of both runtimes, with a model's and a schedule's constants."""

import functools

from kernelwright.decode import state
from kernelwright.decode.kernels.table import Field, Kind
from kernelwright.decode.schedule.launch import BARRIER_BYTES, MOST_SUMS, PERSISTENT, Launch
from kernelwright.decode.schedule.step import Shape
from kernelwright.decode.schedule.tasks import MOST_WAITS
from kernelwright.ops import templates
from kernelwright.ops.linear.kernels import cuda as library
from kernelwright.runtime.cuda_kernel import CudaKernel

NAME = "kernelwright_decode"
HEADERS = "block.cuh", "formats.cuh", "product.cuh", "attention.cuh", "step.cuh"
COUNTER_WORDS = 32  # a line of the cache for each, so that polls do not delay other signals
MOST_PAIRED_BYTES = 113 * 1024  # of shared memory; no card holds two larger blocks

_ENTRY = """
extern "C" __global__ void __launch_bounds__({threads}, {blocks}) {name}(
    const unsigned* tasks, const int* begins, const int* ends, float* arena, unsigned* counters,
    unsigned* state, const float* turns, long long context, long long patience) {{
    decode::Step step = {{arena, counters, state, turns, 0, (int)patience}};
    decode::run_queue(tasks, begins, ends, step, context);
}}
"""


def instructions() -> str:
    """All that an emulator has to stand in for."""
    return templates.instructions() + templates.headers_beside(__file__, "signals.cuh")


def _constants(shape: Shape, launch: Launch, splits: int) -> dict[str, int]:
    return {
        "HIDDEN": shape.hidden,
        "HEAD_DIM": shape.head_dim,
        "GROUP": shape.group,
        "BUNDLE": shape.bundle,
        "VOCABULARY": shape.vocabulary,
        "HEAD_DIFFERS": shape.head_weights != shape.weights,
        "SPLITS": splits,
        "PERSISTENT": launch.runtime == PERSISTENT,
        "WARPS": launch.warps,
        "PAGES": launch.pages,
        "LOADERS": launch.loaders,
        "FLIGHT": launch.flight,
        "PAGE_BYTES": launch.page_bytes,
        "PAGE_ROWS": launch.page_rows,
        "SCRATCH_BYTES": launch.scratch_bytes(shape),
        "BARRIER_BYTES": BARRIER_BYTES,
        "MOST_SUMS": MOST_SUMS,
        "MOST_WAITS": MOST_WAITS,
        "COUNTER_WORDS": COUNTER_WORDS,
        **{name: getattr(state, name) for name in ("TOKEN", "POSITION", "FAULT", "STALLED")},
        **Kind.__members__,
        **Field.__members__,
    }


@functools.lru_cache(maxsize=64)
def kernel_for(
    shape: Shape, launch: Launch, splits: int, epsilon: float, score_scale: float, capability: int
) -> CudaKernel:
    numbers = _constants(shape, launch, splits)
    lines = [
        "namespace decode {",
        *(f"constexpr int {name} = {int(number)};" for name, number in numbers.items()),
        f"constexpr float EPSILON = {float(epsilon)!r}, SCORE_SCALE = {float(score_scale)!r};",
        f"constexpr Type TYPE = {shape.dtype.upper()};",
        f"using LayerWeights = struct {shape.weights.title()}Weights;",
        f"using HeadWeights = struct {shape.head_weights.title()}Weights;",
    ]
    # A graph's next kernel needs registers beside this one's.
    blocks = 1 + (launch.runtime != PERSISTENT and launch.shared_bytes(shape) <= MOST_PAIRED_BYTES)
    entry = _ENTRY.format(threads=32 * (launch.warps + launch.loaders), blocks=blocks, name=NAME)
    shared = instructions() + library.headers("stream.cuh", "quantized.cuh")
    source = shared + "\n".join([*lines, templates.headers_beside(__file__, *HEADERS), "}"]) + entry
    return CudaKernel(NAME, launch.shared_bytes(shape), source, capability)
