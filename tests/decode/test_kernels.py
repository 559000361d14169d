"""The kernel of both runtimes: on the CPU in an emulator, and on a card."""

import random
from dataclasses import replace

import pytest
import torch

from kernelwright.base.errors import KernelwrightError
from kernelwright.base.target import Target
from kernelwright.decode import plain
from kernelwright.decode.kernels import build
from kernelwright.decode.kernels.table import stages
from kernelwright.decode.model import random_model
from kernelwright.decode.proof import drawn_tokens, engine_failure
from kernelwright.decode.runtimes import Runtime
from kernelwright.decode.schedule.launch import GRAPH, PERSISTENT, RUNTIMES, Launch
from kernelwright.decode.schedule.lowering import Recipe, lower
from kernelwright.decode.schedule.recipes import default_recipe, neighbours
from kernelwright.decode.schedule.step import Shape
from kernelwright.decode.schedule.validator import flaws
from kernelwright.decode.state import POSITION, TOKEN
from kernelwright.measure.compare import compare
from kernelwright.runtime.build import disassembly
from kernelwright.runtime.cuda_kernel import CudaKernel
from tests.compiler.emulation import emulated_on

# Rows, columns and heads are off every boundary, and a row of the last product takes two pages.
ODD = Shape(2, 72, 584, 6, 2, 48, 83)
SMALL = Launch(PERSISTENT, warps=3, depth=2, loaders=2, flight=2, page_bytes=4096, page_rows=4)
QWEN = Shape(1, 3584, 18944, 28, 4, 128, 20011)


def model_of(shape, device, window=None):
    """The second layer has norms in its heads and no biases, and perhaps a window."""
    model = random_model(shape, device)
    *others, last = model.layers
    gains = (torch.rand(2, shape.head_dim, device=device) + 0.5).to(model.dtype)
    bare = {name: replace(each, bias=None) for name, each in last.linears.items()}
    last = replace(last, q_gain=gains[0], k_gain=gains[1], window=window, **bare)
    return replace(model, layers=(*others, last))


def runtime_of(model, recipe, context=90):
    target = Target.of(model.device) if model.device.type == "cuda" else Target.named("sm_90")
    engine = Runtime(model, context, lower(model.shape, recipe), target)
    if model.device.type == "cpu":
        engine.patience = 2**17  # an emulated poll is slow, and a block that faults never signals
    return engine


def running(engine):
    model = engine.model
    linears = [model.head, *(each for layer in model.layers for each in layer.linears.values())]
    held = [model.embedding, model.gain, engine._cache]
    held += [part for each in linears for part in (*each.stored, each.bias)]
    held += [part for layer in model.layers for part in vars(layer).values()]
    return emulated_on(model.device, held)


def failure(engine, length, steps):
    tokens = drawn_tokens(engine.model, length)
    given, dtype = torch.tensor(tokens, device=engine.model.device), engine.model.dtype
    references = [plain.logits_of(engine.model, given, t, steps) for t in (dtype, torch.float64)]
    with running(engine):
        return compare(engine.forced(tokens, steps).to(dtype), *references).failure


CASES = {
    "persistent": (ODD, Recipe(SMALL, queues=3, splits=2)),
    "graph": (
        replace(ODD, dtype="float16", heads=10, key_heads=1, head_dim=16),
        Recipe(Launch(GRAPH, 2, 1, 1, 0, 2048, 2), queues=4, splits=3, counters=2),
    ),
    "int8": (
        replace(ODD, intermediate=1096, weights="int8", heads=2, head_dim=128),
        Recipe(replace(SMALL, page_bytes=8192, page_rows=2, warps=2, flight=0), 2, 1),
    ),
    "nvfp4": (
        replace(ODD, weights="nvfp4", head_weights="int8"),
        Recipe(replace(SMALL, runtime=GRAPH), queues=2, splits=2),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_logits_across_the_end_of_a_tile(device, case):
    shape, recipe = CASES[case]
    engine = runtime_of(model_of(shape, device, window=37), recipe)
    assert failure(engine, length=82, steps=3) is None


def test_the_first_and_the_last_position(device):
    shape, recipe = CASES["persistent"]
    engine = runtime_of(model_of(shape, device), recipe, context=33)
    assert failure(engine, length=33, steps=1) is None
    assert failure(engine, length=2, steps=2) is None


@pytest.mark.parametrize("case", ["persistent", "int8"])
def test_a_nan_reaches_the_logits_and_leaves_with_the_next_prefill(device, case):
    shape, recipe = CASES[case]
    engine = runtime_of(model := model_of(shape, device), recipe)
    model.embedding[5, 3] = torch.nan
    with running(engine):
        assert engine.forced([1, 2, 3, 5], steps=1).isnan().all()
        assert engine.forced([1, 2], steps=1).isfinite().all()


def test_a_wait_that_is_never_met_ends_with_an_error(device):
    shape, recipe = CASES["persistent"]
    engine = runtime_of(model_of(shape, device), recipe)
    engine.patience = 256
    engine._table.words[4, 0] += 1
    with running(engine), pytest.raises(KernelwrightError, match="gave up waiting"):
        engine.forced([1, 2], steps=1)


def test_a_graph_has_six_kernels_for_each_layer():
    schedule = lower(ODD, default_recipe(ODD, Target.named("sm_90"), GRAPH))
    assert 1 + max(stages(schedule)) == 2 + 6 * ODD.layers


@pytest.mark.parametrize("card", ["sm_80", "sm_90", "sm_120"])
@pytest.mark.parametrize(("runtime", "weights"), [(PERSISTENT, "int8"), (GRAPH, "nvfp4")])
def test_one_source_compiles_for_each_card(card, runtime, weights):
    shape, target = replace(QWEN, weights=weights), Target.named(card)
    recipe = default_recipe(shape, target, runtime)
    kernel = build.kernel_for(shape, recipe.launch, recipe.splits, 1e-6, 0.1, target.capability)
    code = disassembly(kernel.binary())
    assert ("LDGSTS" if card == "sm_80" else "UBLKCP") in code and "HMMA" in code


@pytest.mark.gpu
@pytest.mark.parametrize("weights", ["dense", "int8", "nvfp4"])
@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_real_layer_at_a_long_context_is_right_and_repeats(runtime, weights):
    device, shape = torch.device("cuda"), replace(QWEN, layers=2, weights=weights)
    recipe = default_recipe(shape, Target.of(device), runtime)
    engine = runtime_of(model_of(shape, device), recipe, context=3000)
    assert engine_failure(engine, length=3000) is None
    first = engine.logits.clone()
    for _ in range(200):
        engine.forward()
        assert torch.equal(engine.logits, first)


@pytest.mark.gpu
@pytest.mark.parametrize("runtime", RUNTIMES)
def test_the_neighbours_of_the_default(runtime):
    device, shape = torch.device("cuda"), Shape(2, 576, 1536, 9, 3, 64, 4099)
    model, target = model_of(shape, device, window=300), Target.of(device)
    recipes = [*dict.fromkeys(neighbours(default_recipe(shape, target, runtime), shape, target))]
    legal = [r for r in recipes if not r.launch.flaws(shape) and not flaws(lower(shape, r), target)]
    for recipe in random.Random(0).sample(legal, 10):
        assert engine_failure(runtime_of(model, recipe, context=700), length=700) is None, recipe


@pytest.mark.gpu
def test_the_loader_of_sm_80(monkeypatch):
    device, shape = torch.device("cuda"), replace(QWEN, vocabulary=1001)
    recipe = default_recipe(shape, Target.of(device), PERSISTENT)
    engine = runtime_of(model_of(shape, device), recipe)
    own = engine.kernel
    source = "#define SMALL_COPIES\n" + own.source
    engine.kernel = CudaKernel(own.name, own.shared_bytes, source, own.capability)
    assert engine_failure(engine) is None


@pytest.mark.gpu
@pytest.mark.parametrize("runtime", RUNTIMES)
def test_replays_follow_their_own_tokens(runtime):
    device, shape = torch.device("cuda"), Shape(3, 576, 1536, 9, 3, 64, 4099)
    recipe = default_recipe(shape, Target.of(device), runtime)
    engine, found = runtime_of(model_of(shape, device), recipe), []

    def choose(logits, state):
        state[TOKEN] = logits.argmax()
        state[POSITION] += 1

    step = engine.stepper(choose)
    engine.prefill([7])
    for _ in range(60):
        step()
        found.append(engine.logits.clone())
    tokens = [7, *torch.stack(found).argmax(1).tolist()[:-1]]
    assert torch.equal(torch.stack(found), engine.forced(tokens, steps=60))
