"""A call of each kernel that is not generated, with the settings that a card would get."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple
from unittest import mock

import torch

from kernelwright.apps.best_subset import prox
from kernelwright.apps.least_squares.evaluation import evaluate
from kernelwright.apps.least_squares.kernels.launching import CudaRunner
from kernelwright.apps.least_squares.layout import Layout
from kernelwright.apps.least_squares.stages import Structure, stages_of
from kernelwright.decode.kernels.build import kernel_for
from kernelwright.decode.model import random_model
from kernelwright.decode.runtimes import Runtime
from kernelwright.decode.sampling.launching import Launcher
from kernelwright.decode.sampling.memory import Memory
from kernelwright.decode.sampling.settings import Sampling
from kernelwright.decode.schedule.launch import GRAPH, PERSISTENT
from kernelwright.decode.schedule.lowering import lower
from kernelwright.decode.schedule.recipes import default_recipe
from kernelwright.decode.schedule.step import Shape
from kernelwright.decode.state import new_state
from kernelwright.measure.hardware import loops
from kernelwright.measure.hardware.formats import FORMATS
from kernelwright.measure.hardware.mma import WARPS, WarpProduct
from kernelwright.measure.hardware.tl_dot import TritonProduct
from kernelwright.ops.attention import dense, selection, sparse
from kernelwright.ops.attention.problems import Dense, Selection, Sparse
from kernelwright.ops.linear.functional import PackedWeight, pack, packed_linear
from kernelwright.ops.linear.packed import BITMAP, THREE_LAYERS, packed
from kernelwright.ops.linear.weights import quantize
from kernelwright.ops.mixture import launching as mixture
from kernelwright.ops.propagation import launching as scans
from kernelwright.ops.propagation.layouts import laid_out
from kernelwright.ops.table.table import PackedTable
from kernelwright.overlap import Setting, gemm
from tests.apps.test_least_squares import bundle_factor
from tests.cards.support import AMD
from tests.decode.test_sampling_builds import EVERYTHING, VOCABULARY
from tests.ops import test_gnn_builds as graphs
from tests.ops.linear_support import drawn
from tests.ops.splatting_support import drawn_scene, rendered
from tests.ops.table_support import patterned
from tests.ops.test_mixture_kernels import frame_of, problem

BF16, F16, F32, F64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
CPU, META = torch.device("cpu"), torch.device("meta")
TOKENS = 2**14


class Row(NamedTuple):
    call: Callable  # of a target
    kernels: str  # that it reaches on sm_90, each after the name of its file
    capabilities: range = range(80, 200)  # other cards are declined
    is_portable: bool = True  # it compiles for AMD's cards too
    emulates: bool = False  # later launches depend on what earlier ones wrote

    def suits(self, target):
        return self.is_portable if target is AMD else target.capability in self.capabilities


def empty(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device=META)


def exact_attention(queries, depth, dtype, mask, target):
    q, k = empty(2, 32, queries, depth, dtype=dtype), empty(2, 8, TOKENS, depth, dtype=dtype)
    mask = mask and empty(2, 1, queries, TOKENS, dtype=mask)
    sizes = Dense.of(q, k, k, mask, is_causal=True, bottom_right=True)
    dense.launch(sizes, dense.choices(sizes, target)[0], q, k, k, mask, 0.1)


def sparse_attention(queries, depth, dtype, target):
    new = partial(empty, dtype=dtype)
    index = new(2, 4, queries, depth), new(2, TOKENS, depth), None, None
    scoring = Selection.of(*index, 128, 16, 1)
    picks = selection.launch(scoring, selection.choice_for(scoring, target), *index)
    k = new(2, 4, TOKENS, depth)
    given = new(2, 64, queries, depth), k, k, picks, None, None
    sizes = Sparse.of(*given, 128)
    sparse.launch(sizes, sparse.choice_for(sizes, target), *given, 0.1)


def linear(format, tokens, target, dtype=BF16):
    weight = pack(drawn(256, 1024, CPU, dtype), format)
    for count in tokens:
        packed_linear(torch.zeros(count, 1024, dtype=dtype), weight)


def sparse_linear(layout, target):
    weight = PackedWeight(*packed(quantize(drawn(256, 1024, CPU, zeros=0.6), "sparse"), layout))
    for count in (16, 4096):
        packed_linear(torch.zeros(count, 1024, dtype=BF16), weight)


def mixtures(depth, is_spherical, tf32, target):
    x, fitted = problem(256, 2, depth, is_spherical, META)
    with mock.patch.object(mixture, "target_for", lambda _: target):
        mixture.sums(x, frame_of(x, fitted), fitted.components(), None, tf32)


def distances(target):
    vectors = empty(1000, 128, dtype=F32)
    mixture.candidate_distances(vectors, vectors, empty(1000, 64, dtype=torch.int64))


def line_scan(dtype, channels_last, target):
    maps = partial(laid_out, channels_last=channels_last, dtype=dtype)
    x, gates = maps(empty(32, 4, 64, 128, 128)), maps(empty(32, 4, 3, 1, 128, 128))
    shared = maps(empty(32, 1, 64, 128, 128))
    h = scans.scan(scans.plan_for(shared, gates, 128, False), shared, gates, x)
    scans.gradients(scans.plan_for(shared, gates, 128, True), shared, gates, x, h, h)


def tables(target):
    for compress in (False, True):
        PackedTable(patterned((260, 2**14)), device=CPU, compress=compress)[torch.arange(3)]


def splatting(target):
    rendered(drawn_scene(9, CPU, color=(16, 3)), sh_degree=3)


def least_squares(dtype, target):
    layout = Layout([bundle_factor()], dtype, CPU, sorts=True)
    layout.counts = dict.fromkeys(layout.counts, 2**17)  # which fills the largest blocks
    CudaRunner(layout, stages_of(Structure.of(layout), CudaRunner.STORES_ABOVE)).step(1, 1, 1)
    evaluate(lambda x: x * x, [3.0], device=CPU)


def best_subset(target):
    rows = empty(2, prox.MOST_KERNEL_COLUMNS, dtype=F32)
    prox.kernel_step(rows, rows, rows, rows.char(), rows[:, 0].long(), rows[0], 2.0)


def decoding(runtime, weights, target):
    """The recipe is that of a 7B model, whose widths decide what fits."""
    large = Shape(1, 3584, 18944, 28, 4, 128, 20011, weights=weights)
    recipe = default_recipe(large, target, runtime)
    small = replace(large, hidden=256, intermediate=256, vocabulary=256)
    engine = Runtime(random_model(small, CPU), 64, lower(small, recipe), target)
    constants = recipe.launch, recipe.splits, 1e-6, 0.1, target.capability
    engine.kernel = kernel_for(large, *constants)
    engine.forward()


def sampler(sampling, target):
    logits = empty(VOCABULARY, dtype=F32)
    Launcher(sampling, Memory(sampling, VOCABULARY, META, logits), target)(logits, new_state(META))


def shaped_product(target):
    x = empty(2, 512, 512)
    with mock.patch.object(gemm, "target_of", lambda _: target):
        gemm.product_with(x[0], x[0, 0], Setting(gemm="128x256"))(x, x)


def probed_loops(target):
    kernels = [loops.multiply_add_kernel(dtype, target.capability) for dtype in (F32, F64)]
    for kernel in [*kernels, loops.cached_read_kernel(64, target.capability)]:
        kernel[1,](num_warps=loops.THREADS // 32)


def probed_warps(formats, target):
    for name in formats.split():
        route = WarpProduct(FORMATS[name], CPU, target)
        route._multiply[1,](num_warps=1)
        route._repeat[1,](num_warps=WARPS)


def probed_dots(formats, target):
    for name in formats.split():
        route = TritonProduct(FORMATS[name], META, target)
        route.multiply(*route._zeros())


# In CUDA C++, with products in tf32x3, or with 32 warps, which would be 2,048 threads on AMD's.
nvidia = partial(Row, is_portable=False)
ANY, FLOAT8 = range(75, 200), range(89, 200)


def gradients_of(file):
    return f"{file}.attend {file}.targets_gradient {file}.sources_gradient"


_ATTEND, _MERGE = "general.attend", "general.merge"
_SELECT = "index.score_blocks index.pick_blocks"
_BY_BLOCK = "key_outer.count_picks key_outer.fill_lists key_outer.attend_by_block"
_BY_QUERY = "query_outer.attend_by_query"
_PASSES = "passes.pack_components passes.score_rows passes.sum_moments"
_STREAM, _TILED = "stream.multiply activations.quantize", "tiled.kernelwright_int8_product"
_SAMPLE = "kernels.survey kernels.finish"
_STEP = "step.prepare step.iterate step.finish"

ROWS = {
    "prefill": Row(partial(exact_attention, TOKENS, 128, BF16, None), "hopper.attend_with_tma"),
    "widest prefill": Row(partial(exact_attention, TOKENS, 256, F16, F32), _ATTEND),
    "masked prefill": Row(partial(exact_attention, TOKENS, 128, F16, torch.bool), _ATTEND),
    "one query": Row(partial(exact_attention, 1, 256, BF16, None), f"{_ATTEND} {_MERGE}"),
    "float32 attention": nvidia(partial(exact_attention, TOKENS, 256, F32, F32), _ATTEND),
    "float64 attention": Row(partial(exact_attention, TOKENS, 256, F64, torch.bool), _ATTEND),
    "sparse prefill": Row(partial(sparse_attention, TOKENS, 128, BF16), f"{_SELECT} {_BY_BLOCK}"),
    "widest sparse prefill": Row(partial(sparse_attention, TOKENS, 256, BF16), _SELECT),
    "sparse decode": Row(partial(sparse_attention, 1, 128, BF16), _BY_QUERY),
    "float32 sparse decode": nvidia(partial(sparse_attention, 1, 256, F32), _BY_QUERY),
    "int8": nvidia(
        partial(linear, "int8", (1, 32, 4096, 2**15)), f"{_STREAM} hopper.multiply_tiles"
    ),
    "int8 in float32": nvidia(partial(linear, "int8", (2**15,), dtype=F32), _TILED),
    "w4a8": nvidia(partial(linear, "w4a8", (16, 4096), dtype=F16), f"{_TILED} stream.expand"),
    "w4a4": nvidia(partial(linear, "w4a4", (8,)), _STREAM),
    "nvfp4": nvidia(partial(linear, "nvfp4-a4", (8, 4096)), _STREAM),
    "bitmap": nvidia(partial(sparse_linear, BITMAP), "stream.multiply"),
    "three layers": nvidia(partial(sparse_linear, THREE_LAYERS), "stream.multiply"),
    "graph reductions": Row(
        lambda _: graphs.reduce(F32),
        "reductions.weighted_sums reductions.extremes reductions.extremes_gradient pieces.merge",
    ),
    "gatv2": Row(lambda _: graphs.attend("gatv2", F32), gradients_of("attention")),
    "graph blocks": nvidia(lambda _: graphs.attend("blocks", BF16, 2, 128), gradients_of("blocks")),
    "float32 graph blocks": nvidia(lambda _: graphs.attend("blocks", F32, 2, 128), "blocks.attend"),
    "mixture": Row(partial(mixtures, 128, False, False), _PASSES),
    "spherical mixture": Row(partial(mixtures, 256, True, True), _PASSES),
    "distances": Row(distances, "distances.measure_candidates"),
    "scan of pixels": nvidia(partial(line_scan, BF16, True), "scan.scan scan.sum_directions"),
    "scan of planes": nvidia(partial(line_scan, F32, False), "scan.scan"),
    "tables": nvidia(tables, "gather.gather_plain gather.gather_packed"),
    "splatting": nvidia(
        splatting,
        "projection.project projection_gradient.project_gradient binning.count_tiles "
        "binning.list_tiles blend.blend blend_gradient.blend_gradient",
        emulates=True,
    ),
    "least squares": nvidia(partial(least_squares, F32), _STEP),
    "float64 least squares": nvidia(partial(least_squares, F64), _STEP),
    "best subset": nvidia(best_subset, "prox.step_nodes"),
    "persistent decoding": nvidia(partial(decoding, PERSISTENT, "dense"), "step.run_queue"),
    "decoding in int8": nvidia(partial(decoding, PERSISTENT, "int8"), "step.run_queue"),
    "decoding as a graph": nvidia(partial(decoding, GRAPH, "nvfp4"), "step.run_queue"),
    "greedy sampler": Row(partial(sampler, Sampling()), _SAMPLE, ANY),
    "filtering sampler": Row(partial(sampler, EVERYTHING), _SAMPLE, ANY),
    "shaped product": nvidia(shaped_product, "kernels.kernelwright_shaped_product", range(90, 91)),
    "probed loops": nvidia(probed_loops, "loops.multiply_adds loops.cached_reads", ANY),
    "probed warps": nvidia(
        partial(probed_warps, "float64 tf32 bfloat16 int8 int4"), "mma.multiply mma.repeat"
    ),
    "probed float8 warps": nvidia(partial(probed_warps, "float8_e4m3fn"), "mma.repeat", FLOAT8),
    "probed dots": Row(
        partial(probed_dots, "float64 float32 tf32 bfloat16 int8"), "tl_dot.probe_dot"
    ),
    "probed float8 dots": Row(partial(probed_dots, "float8_e4m3fn"), "tl_dot.probe_dot", FLOAT8),
}
