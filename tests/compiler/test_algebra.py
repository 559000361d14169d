"""Each rule keeps a graph's values, layout and NaN, on random graphs; and where it must not act."""

import itertools
import math
import os
import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import fx

from kernelwright.base.settings import Settings
from kernelwright.compiler.algebra import LEAST_SHARE, simplified
from kernelwright.compiler.algebra.cost import Costs
from kernelwright.compiler.graph.anchors import is_anchor
from kernelwright.compiler.graph.builder import operation
from kernelwright.compiler.graph.capture import to_aten
from kernelwright.compiler.graph.regions import find_regions
from tests.support import Function, check_graph

PER_GRAPH = 24
SEEDS = int(os.environ.get("KERNELWRIGHT_TEST_SEEDS", PER_GRAPH))


def aten_of(function, inputs, weights_from=1):
    aten = to_aten(Function(function), inputs)
    for at, node in enumerate(aten.graph.find_nodes(op="placeholder")):
        node.meta["is_weight"] = at >= weights_from
    return aten


def any_edit_pays():
    """So that a rule is also checked where it is right, but too dear at these sizes."""
    return mock.patch.multiple(
        Costs,
        of_graph=lambda *_: 1.0,
        of_nodes=mock.Mock(side_effect=itertools.cycle((2.0, 1.0))),
    )


class Case:
    """A function of its first tensor, which is built step by step. The others are weights."""

    def __init__(self, seed, *shape):
        self.rng, self.steps = random.Random(seed), []
        self.value = torch.randn(shape)
        self.inputs = [self.value]

    def then(self, step, *weights):
        self.value = step(self.value, *(weight.clone() for weight in weights))
        self.steps.append((step, len(weights)))
        self.inputs += weights

    def __call__(self, x, *weights):
        left = iter(weights)
        for step, count in self.steps:
            x = step(x, *(next(left) for _ in range(count)))
        return x

    def operand(self, share=0.4):
        return torch.randn([n if self.rng.random() < share else 1 for n in self.value.shape])

    def convolve(self):
        rng, (_, channels, *space) = self.rng, self.value.shape
        rank, groups = len(space), rng.choice([1, 1, 2])
        transposed, plain = rng.random() < 0.5, rng.random() < 0.6

        def draw(low, high):
            return [rng.randint(low, high) for _ in space]

        sizes, stride = draw(1, 4), [2] * rank if plain and transposed else draw(1, 3 - 2 * plain)
        dilation, padding = draw(1, 2 - plain), draw(0, 2 - plain)
        extra = [rng.randrange(step) * transposed for step in stride]
        shape = (channels, 4 // groups) if transposed else (4, channels // groups)
        settings = stride, padding, dilation, transposed, extra, groups
        weights = [torch.randn(*shape, *sizes) / 3, torch.randn(4)][: rng.randint(1, 2)]
        self.then(lambda x, w, b=None: torch.convolution(x, w, b, *settings), *weights)

    def multiply(self):
        *batch, depth = self.value.shape
        form = self.rng.choice(["linear", "matmul", "batched"])
        if form == "linear":
            self.then(F.linear, torch.randn(12, depth) / 3, torch.randn(12))
        else:
            own = [self.rng.choice([1, n]) for n in batch[:-1]] * (form == "batched")
            self.then(torch.matmul, torch.randn(*own, depth, 12) / 3)

    def affine(self):
        number, operand = self.rng.choice([-1.5, 0.5, 2]), self.operand()
        self.rng.choice(
            [
                lambda: self.then(lambda x: x * number),
                lambda: self.then(lambda x: number - x / number),
                lambda: self.then(lambda x: -x),
                lambda: self.then(lambda x, a: a * x, operand),
                lambda: self.then(lambda x, a: x / a, operand.abs() + 0.5),
                lambda: self.then(lambda x, a: torch.sub(a, x, alpha=number), operand),
                lambda: self.then(torch.add, operand),
            ]
        )()

    def view(self):
        order = self.rng.sample(range(self.value.dim()), self.value.dim())
        views = [lambda x: x.permute(order), lambda x: x.unsqueeze(1), lambda x: x.flatten(-2)]
        views += [lambda x: x.unflatten(-1, (-1, 2))] * (self.value.shape[-1] % 2 == 0)
        self.then(self.rng.choice(views[: 1 + 3 * (2 < self.value.dim() < 5)]))

    def norm(self):
        channels, training = self.value.shape[1], self.rng.random() < 0.7
        affine = [torch.randn(channels), torch.randn(channels)][: self.rng.choice([0, 2, 2])]
        kind = self.rng.choice(["group", "instance", "batch", "batch"])
        if kind == "group":
            self.then(lambda x, *w: F.group_norm(x, 2, *w), *affine)
        elif kind == "instance":
            self.then(lambda x, *w: F.instance_norm(x, None, None, *w), *affine)
        else:
            running = torch.randn(channels), torch.rand(channels) + 0.5
            self.then(lambda x, *w: F.batch_norm(x, *w, training=training), *running, *affine)

    def some_dims(self, first=0):
        dims = range(first, self.value.dim())
        return self.rng.sample(dims, self.rng.randint(1, len(dims)))

    def average(self):
        rng, rank, keep = self.rng, self.value.dim() - 2, self.rng.random() < 0.5
        if 1 <= rank <= 3 and rng.random() < 0.5:
            sizes = [min(rng.choice([1, 2, 2, 3, 4]), n) for n in self.value.shape[2:]]
            ceil = rank < 3 and rng.random() < 0.15
            self.then(lambda x: getattr(F, f"avg_pool{rank}d")(x, sizes, ceil_mode=ceil))
        elif self.value.dim():
            dims, reduce = self.some_dims(), rng.choice([torch.sum, torch.mean])
            self.then(lambda x: reduce(x, dims, keep))

    def activate(self):
        rising = [torch.relu, torch.tanh, torch.sigmoid, F.elu, F.softplus, F.hardtanh]
        others = [F.gelu, torch.abs, lambda x: F.leaky_relu(x, -0.5), lambda x: x * x]
        self.then(self.rng.choice([*rising, *rising, *others, lambda x: x.clamp(-0.5, 2)]))

    def extreme(self):
        rank, dims, keep = self.value.dim() - 2, self.some_dims(2), self.rng.random() < 0.5
        size, stride, padding = self.rng.choice([(2, 2, 0), (3, 2, 1)])
        choices = [
            lambda x: getattr(F, f"max_pool{rank}d")(x, size, stride, padding),
            lambda x: getattr(F, f"adaptive_max_pool{rank}d")(x, 2),
            lambda x: x.amax(dims, keep),
            lambda x: x.amin(dims, keep),
            lambda x: x.min(dims[0] - 1, keep).values,
        ]
        self.then(self.rng.choice(choices))

    def some(self, *steps, most=3):
        for _ in range(self.rng.randint(0, most)):
            self.rng.choice(steps)()


def image(seed):
    rng = random.Random(-seed)
    return Case(seed, 2, 4, *(rng.randint(8, 13) for _ in range(rng.randint(1, 3))))


def mean_of_a_convolution(seed):
    case = image(seed)
    case.convolve()
    case.some(case.affine, most=1)
    case.average()
    case.some(case.average, most=1)
    return case


def mean_of_a_product(seed):
    case = Case(seed, *[3, 4, 6, 5][seed % 3 :])
    case.multiply()
    case.some(case.affine, case.view, case.multiply)
    case.average()
    return case


def mean_of_a_norm(seed):
    case = image(seed)
    case.some(case.affine, most=1)
    case.norm()
    case.some(case.affine, most=1)
    case.average()
    return case


def extreme_of_a_chain(seed):
    case = image(seed)
    case.some(case.norm, most=1)
    case.activate()
    case.some(case.affine, case.activate)
    case.extreme()
    return case


def scaled_layer(seed):
    case = image(seed) if seed % 3 else Case(seed, 3, 4, 6)
    (case.convolve if seed % 3 else lambda: case.then(F.linear, torch.randn(4, 6)))()
    for _ in range(case.rng.randint(1, 4)):
        function = case.rng.choice([torch.add, torch.sub, torch.mul, torch.div])
        shape = [4, *[1] * (case.value.dim() - 2) * bool(seed % 3)]
        operand = case.rng.choice([torch.randn(shape), torch.randn(shape), torch.randn(())])
        case.then(function, operand + operand.sign())
    return case


def shifted_norm(seed):
    case = image(seed)
    case.convolve()
    case.then(case.rng.choice([torch.add, torch.sub]), case.operand(0.15))
    case.some(lambda: case.then(lambda x: x - 2), most=1)
    dim = case.rng.randrange(case.value.dim())
    ending = [lambda x: x.softmax(dim), lambda x: x.log_softmax(dim)]
    ending += [lambda x: F.layer_norm(x, x.shape[1 + dim // 2 :])]
    case.norm() if seed % 2 and case.value[0, 0].numel() > 3 else case.then(case.rng.choice(ending))
    return case


def written_out_softmax(seed):
    case = image(seed)
    dim, other = (case.rng.randrange(case.value.dim()) for _ in range(2))
    other, form = other if seed % 4 == 3 else dim, case.rng.randrange(3)

    def softmax(x):
        peak = x.amax(dim, True) if seed % 2 else x.max(dim, True).values.detach()
        shifted = x - peak
        total = (powers := shifted.exp()).sum(other, True)
        return (powers / total, shifted - total.log(), total.log() + peak)[form]

    case.then(softmax)
    return case


def upsampled_convolution(seed):
    case = image(seed)
    rng, space = case.rng, case.value.shape[2:]
    scales = [rng.choice([1, 2, 2, 2, 2, 3, 1.5, 2.05]) for _ in space]
    sizes = [int(n * scale) for n, scale in zip(space, scales, strict=True)]
    amount = {"scale_factor": scales} if seed % 3 else {"size": sizes}
    mode = rng.choice(["nearest", "nearest-exact"])
    case.then(lambda x: F.interpolate(x, mode=mode, **amount))
    groups, taps = rng.choice([1, 1, 2, 4]), [rng.choice([1, 2, 3, 3, 3, 4, 5]) for _ in space]
    padding = rng.choice(["same", "valid", 1, [rng.randrange(size) for size in taps]])
    options = {"padding": padding, "groups": groups, "dilation": 1 + (seed % 12 == 0)}
    weights = [torch.randn(8, 4 // groups, *taps) / 3, torch.randn(8)][: rng.randint(1, 2)]
    case.then(lambda x, *w: getattr(F, f"conv{len(space)}d")(x, *w, **options), *weights)
    return case


def compare(cases):
    """Cases share one graph, since tracing takes longer than all else. Returns the rewrites."""
    firsts = [case.inputs[0] for case in cases]
    inputs = [*firsts, *(weight for case in cases for weight in case.inputs[1:])]

    def together(*given):
        left = iter(given[len(cases) :])
        return [
            c(x, *(next(left) for _ in c.inputs[1:])) for c, x in zip(cases, given, strict=False)
        ]

    with any_edit_pays():
        simpler = simplified(aten_of(together, inputs, len(cases)))
    simpler.aten.graph.lint()
    module = fx.GraphModule({}, simpler.aten.graph)
    for has_nan in (False, True):
        for case in cases[: len(cases) * has_nan]:
            case.inputs[0].view(-1)[case.rng.randrange(case.inputs[0].numel())] = torch.nan
        ours, exact = [x.clone() for x in inputs], [x.double() for x in inputs]
        results = [*module(*ours), *ours], [*together(*exact), *exact]
        for at, (got, wanted) in enumerate(zip(*results, strict=True)):
            scale = float(wanted.nan_to_num().abs().max()) + 1
            limits = {"rtol": 0, "atol": 2e-4 * scale, "equal_nan": True}
            torch.testing.assert_close(
                got.double(), wanted, **limits, msg=f"result {at}: {{}}".format
            )
    traced = aten_of(together, inputs).graph.output_node().args[0]
    for new, old in zip(simpler.aten.graph.output_node().args[0], traced, strict=True):
        assert new.meta["val"].squeeze().stride() == old.meta["val"].squeeze().stride()
    return simpler.rewrites


@pytest.mark.parametrize("first", range(0, SEEDS, PER_GRAPH))
@pytest.mark.parametrize(
    ("draw", "words"),
    [
        (mean_of_a_convolution, "convolution"),
        (mean_of_a_product, "linear|matmul"),
        (mean_of_a_norm, "_norm"),
        (extreme_of_a_chain, "is taken before"),
        (scaled_layer, "takes into its weights"),
        (shifted_norm, "cancels"),
        (written_out_softmax, "online"),
        (upsampled_convolution, "upsample_nearest"),
    ],
)
def test_random_graphs_keep_their_values_layout_and_nan(draw, words, first):
    torch.manual_seed(first)
    rewrites = compare([draw(seed) for seed in range(first, first + PER_GRAPH)])
    assert (
        sum(any(word in each for word in words.split("|")) for each in rewrites) >= PER_GRAPH // 4
    )


def anchors_of(function, *shapes, frozen=False):
    """The shapes of the rewritten graph's products."""
    simpler = simplified(aten_of(function, [torch.randn(shape) for shape in shapes]), frozen)
    assert simpler.saved_share > LEAST_SHARE
    return [tuple(n.meta["val"].shape) for n in simpler.aten.graph.nodes if is_anchor(n)]


IMAGE = 2, 32, 64, 64


@pytest.mark.parametrize(
    ("function", "shapes", "product"),
    [
        (lambda x, w: (x @ w.T / 2).sum(1), [(512, 512), (512, 512)], (512, 1)),
        (lambda x, w: F.linear(x, w).mean(1), [(4, 256, 512), (512, 512)], (4, 1, 512)),
        (lambda x, w: F.avg_pool2d(F.conv2d(x, w), 2), [IMAGE, (256, 32, 1, 1)], (2, 256, 32, 32)),
        (lambda x, w: F.avg_pool2d(F.conv2d(x, w), 4), [IMAGE, (32, 32, 3, 3)], (2, 32, 15, 15)),
        (
            lambda x, w: F.conv2d(x, w, padding=1).mean((2, 3)),
            [IMAGE, (32, 32, 3, 3)],
            (2, 32, 3, 3),
        ),
        (lambda x, w: F.conv2d(x, w).sum(1), [IMAGE, (32, 32, 3, 3)], (2, 1, 62, 62)),
        (
            lambda x, w: F.avg_pool2d(F.conv_transpose2d(x, w, stride=2, padding=1), 2),
            [IMAGE, (32, 32, 4, 4)],
            (2, 32, 64, 64),
        ),
    ],
)
def test_a_mean_makes_the_product_before_it_smaller(function, shapes, product):
    assert anchors_of(function, *shapes) == [product]


@pytest.mark.parametrize(
    ("function", "is_dear"),
    [
        *((dear, True) for dear in (torch.tanh, torch.expm1, torch.log1p, torch.erfc, F.celu)),
        *((cheap, False) for cheap in (F.hardtanh, F.hardsigmoid, torch.logical_not)),
        (lambda x: x.expand(1, 64), False),
    ],
)
def test_only_transcendental_functions_cost_more_than_a_negation(function, is_dear):
    own, negation = (
        Costs(False).of_nodes(aten_of(each, [torch.rand(64)]).graph.nodes)
        for each in (function, torch.neg)
    )
    assert (own > negation) == is_dear


def test_work_on_frozen_weights_is_free():
    def layer(x, weight):
        return F.linear(x, weight).unflatten(1, (-1, 2)).mean(2)

    shapes = (1, 512), (512, 512)
    assert anchors_of(layer, *shapes, frozen=True) == [(1, 256)]
    assert simplified(aten_of(layer, [torch.randn(shape) for shape in shapes])) is None


@pytest.mark.parametrize("reduce", [lambda y: y.mean((2, 3)), lambda y: F.max_pool2d(y, 4)])
@pytest.mark.parametrize("kind", ["group", "batch"])
def test_a_reduced_norm_is_one_region_that_never_stores_its_input(kind, reduce, device):
    def block(x, weight, scale, mean, variance):
        y = F.conv2d(x, weight)
        if kind == "group":
            return reduce(F.group_norm(y, 2, scale))
        return reduce(F.batch_norm(y, mean, variance, scale, training=True))

    shapes = (2, 4, 18, 18), (32, 4, 3, 3), (32,), (32,), (32,)
    inputs = [torch.randn(shape, device=device) for shape in shapes]
    aten = simplified(aten_of(block, inputs)).aten
    [site], skipped = find_regions(aten, Settings())
    assert (skipped, site.stopped_by) == ([], None)
    with mock.patch("torch.empty_strided", side_effect=torch.empty_strided) as allocate:
        check_graph(aten.graph, inputs, [site])
    buffers = [math.prod(call.args[0]) for call in allocate.call_args_list]
    assert max(buffers) < site.region.computation.anchor.numel / 2


pool_gradient = torch.ops.aten.avg_pool2d_backward


def dilated_past_its_input(x):
    return F.max_pool1d(x[None, :, :2].tanh(), 2, 1, 1, 3)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, mask: (x + mask[:, :1]).softmax(1),  # a huge mask absorbs x
        lambda x, _: x.exp() / x.exp().sum(1, True),  # it overflows where a softmax does not
        lambda x, _: x.log().amax(1),  # a negative value that is not the largest gives NaN
        lambda x, _: x.tanh().max(1),  # ties move the index
        lambda x, _: x.reciprocal().amax(1),
        lambda x, y: (x / y[:, :1]).amax(1),
        lambda x, _: F.softplus(x, threshold=0.5).amax(1),
        lambda x, _: dilated_past_its_input(x),
        lambda x, y: (x * y).sum(1),
        lambda x, y: (x > y).mul(2).sum(1),
        lambda x, _: torch.div(x, 3, rounding_mode="floor").sum(1),
        lambda x, y: ((z := x @ y).sum(1), z),
        lambda x, y: x[(kept := x[:, 0] > 0)].T @ y[kept],  # a size that depends on the data
        lambda x, y: pool_gradient(x[None, None], y[None, None], 1, 1, 0, False, True, None),
    ],
)
def test_no_rule_acts_where_its_conditions_fail(function):
    aten = aten_of(function, [torch.randn(16, 16), torch.randn(16, 16)], weights_from=2)
    with any_edit_pays():
        assert simplified(aten) is None


def test_a_long_chain_is_followed_only_so_far():
    def chain(x):
        for _ in range(400):
            x = x * 1.001
        return x.sum(1)

    graph = simplified(aten_of(chain, [torch.randn(64, 64)])).aten.graph
    order = list(map(operation, graph.nodes))
    assert 360 < order.index("mean") < 400
