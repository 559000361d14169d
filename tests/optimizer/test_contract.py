"""The drop-in contract: an optimized module behaves like the eager one that it replaces.

Falling back passes here. test_dropin.py checks which calls take the plan.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, is_dataclass
from functools import partial
from typing import Any

import pytest
import torch
from torch import Tensor, nn

import kernelwright as kw

BATCH, WIDTH, HIDDEN, VOCAB = 16, 48, 72, 50
FP32_TOL, BF16_TOL = 1e-4, 5e-2
WARMUP_CALLS = 3  # lazy compilers and CUDA graphs reach their steady state only after a few calls


# ---- models


class Mlp(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.linear, self.norm = nn.Linear(WIDTH, HIDDEN), nn.LayerNorm(HIDDEN)
        self.gain = 1.5

    def features(self, x: Tensor) -> Tensor:
        return self.norm(torch.relu(self.linear(x))) * self.gain

    def forward(self, x: Tensor) -> Any:
        return self.features(x)


class Residual(Mlp):
    """Starts with pointwise work on the input itself, inviting a kernel to reuse its memory."""

    def forward(self, x: Tensor) -> Tensor:
        return self.features(torch.tanh(x * 2))[:, :WIDTH] + x


class Reducing(Mlp):
    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        h = self.linear(x)
        return h.relu().amax(-1), h.clamp(-1, 1).sum(-1), h.softmax(-1)


@dataclass
class Stats:
    peak: Tensor
    missing: None = None


class Structured(Mlp):
    def forward(self, x: Tensor) -> dict[str, Any]:
        h = self.features(x)
        return {"hidden": h, "extra": [h.mean(-1), "tag"], "stats": Stats(h.amax(-1))}


class Options(Mlp):
    def forward(self, x: Tensor, shift: Tensor | None = None, limit: float = 1.0) -> Tensor:
        h = self.features(x if shift is None else x - shift)
        return h.clamp(min=-limit, max=limit)


class Branching(Mlp):
    def forward(self, x: Tensor) -> Tensor:
        h = self.features(x)
        return h.sigmoid() if x.mean() > 0 else -h.tanh()


class Tied(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.norm = nn.Embedding(VOCAB, WIDTH), nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, VOCAB, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.norm(torch.tanh(self.embed(ids)))).log_softmax(-1)


class ConvBn(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv, self.bn = nn.Conv2d(4, 8, 3, padding=1), nn.BatchNorm2d(8)

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.silu(self.bn(self.conv(x)))


# ---- harness


def require(condition: bool, message: str) -> None:
    if not condition:
        raise AssertionError(message)


def same(got: Any, want: Any, what: str, tol: float = FP32_TOL) -> None:
    """Equal structure, shape, dtype, device and NaN positions; values within ``tol``."""
    if isinstance(want, Tensor):
        require(isinstance(got, Tensor), f"{what}: got {type(got).__name__}, not a tensor")
        torch.testing.assert_close(
            got, want, rtol=tol, atol=tol, equal_nan=True, msg=lambda text: f"{what}: {text}"
        )
        return
    require(type(got) is type(want), f"{what}: {type(got).__name__}, not {type(want).__name__}")
    if is_dataclass(want):
        same(vars(got), vars(want), what, tol)
    elif isinstance(want, dict):
        require(list(got) == list(want), f"{what}: keys {list(got)}, not {list(want)}")
        for key in want:
            same(got[key], want[key], f"{what}[{key}]", tol)
    elif isinstance(want, (list, tuple)):
        same(dict(enumerate(got)), dict(enumerate(want)), what, tol)
    else:
        require(got == want, f"{what}: {got!r}, not {want!r}")


@dataclass
class Pair:
    fast: Any
    eager: Any

    def check(self, what: str, *args: Any, **kwargs: Any) -> None:
        want = self.eager(*args, **kwargs)
        same(self.fast(*args, **kwargs), want, what)

    def both(self, action: Callable[[Any], object]) -> None:
        action(self.fast)
        action(self.eager)


@dataclass
class Env:
    optimize: Callable[[nn.Module, tuple[Any, ...]], Any]
    device: torch.device
    flags_before: dict[str, object]

    def rows(self, batch: int = BATCH, width: int = WIDTH) -> Tensor:
        return torch.randn(batch, width, device=self.device)

    def images(self) -> Tensor:
        return torch.randn(4, 4, 12, 12, device=self.device)

    def build(self, kind: type[nn.Module]) -> nn.Module:
        """An eval-mode model whose norm scales and running statistics are not 0 or 1."""
        model = kind().to(self.device).eval()
        for tensor in model.state_dict().values():
            if tensor.dim() == 1:
                tensor.add_(torch.rand_like(tensor) * 0.5)
        return model

    def pair(self, model: nn.Module | type[nn.Module], *inputs: Any) -> Pair:
        model = self.build(model) if isinstance(model, type) else model
        eager = copy.deepcopy(model)
        with torch.enable_grad():  # as in an ordinary script
            pair = Pair(self.optimize(model, inputs), eager)
        for _ in range(WARMUP_CALLS):
            pair.check("example inputs", *inputs)
        return pair


def flags() -> dict[str, object]:
    return {
        "matmul TF32": torch.backends.cuda.matmul.fp32_precision,
        "cuDNN TF32": torch.backends.cudnn.conv.fp32_precision,  # type: ignore[attr-defined]
        "cuDNN benchmark": torch.backends.cudnn.benchmark,
        "default dtype": torch.get_default_dtype(),
        "default device": torch.get_default_device(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "threads": torch.get_num_threads(),
    }


@pytest.fixture(params=[True, False], ids=["forced", "unforced"])
def env(request, device):
    optimize = partial(kw.optimize, force=request.param, budget=0)
    return Env(optimize, device, flags())


# ---- scenarios: no side effects


def test_global_flags(env):
    env.pair(Mlp, env.rows())
    same(flags(), env.flags_before, "flags")


def test_rng_state(env):
    def draw() -> list[Tensor]:
        return [torch.rand(4), torch.rand(4, device=env.device)]

    model, x = env.build(Mlp), env.rows()
    torch.manual_seed(1)
    want = draw()
    torch.manual_seed(1)
    env.pair(model, x)
    same(draw(), want, "next random numbers", tol=0)


def test_original_unchanged(env):
    model = env.build(ConvBn).train()  # any trial run in train mode moves the running statistics
    before = copy.deepcopy(model.state_dict())
    with torch.enable_grad():
        env.optimize(model, (env.images(),))
    same(model.state_dict(), before, "original state", tol=0)
    require(all(m.training for m in model.modules()), "original was switched to eval")
    require(all(p.requires_grad for p in model.parameters()), "original was frozen")
    require(all(p.grad is None for p in model.parameters()), "original was left with gradients")


def test_inputs_not_mutated(env):
    inputs = [env.rows(), env.rows()]
    before = copy.deepcopy(inputs)
    env.pair(Residual, inputs[0]).check("second input", inputs[1])
    same(inputs, before, "inputs", tol=0)


def test_output_not_overwritten(env):
    pair, inputs = env.pair(Mlp, env.rows()), [env.rows() for _ in range(3)]
    same([pair.fast(x) for x in inputs], [pair.eager(x) for x in inputs], "kept outputs")


# ---- scenarios: inputs other than the example


def test_refilled_input(env):
    x = env.rows()
    pair = env.pair(Mlp, x)
    pair.check("same tensor, new values", x.copy_(env.rows()))


def test_other_batch_size(env):
    pair = env.pair(Mlp, env.rows())
    for batch in (7, 1, 131, BATCH):
        pair.check(f"batch {batch}", env.rows(batch))


def test_empty_batch(env):
    env.pair(Mlp, env.rows()).check("batch 0", env.rows(0))


def test_non_contiguous(env):
    pair = env.pair(Residual, env.rows())
    pair.check("transposed", env.rows(WIDTH, BATCH).t())
    pair.check("chunked", env.rows(width=2 * WIDTH).chunk(2, -1)[1])
    pair.check("expanded", env.rows(1).expand(BATCH, WIDTH))
    pair.check("unaligned", env.rows(1, BATCH * WIDTH + 1)[0, 1:].view(BATCH, WIDTH))


def test_nan_and_inf(env):
    pair, x = env.pair(Reducing, env.rows()), env.rows()
    x[0, 3], x[1, 5], x[2, 7] = torch.nan, torch.inf, -torch.inf
    x[3, 9] = 1e4  # finite, but overflows a softmax that does not subtract the maximum
    pair.check("non-finite rows", x)


def test_wrong_shape_raises(env):
    pair = env.pair(Mlp, env.rows())
    try:
        pair.fast(env.rows(width=WIDTH + 8))
    except (RuntimeError, ValueError, TypeError):
        pair.check("after the error", env.rows())
    else:
        raise AssertionError("answered an input that eager rejects")


def test_data_dependent_branch(env):
    pair = env.pair(Branching, env.rows() + 1)
    pair.check("other branch", env.rows() - 1)
    pair.check("first branch again", env.rows() + 1)


def test_autocast(env):
    pair, x = env.pair(Reducing, env.rows()), env.rows()  # amax stays bf16, unlike CUDA norms
    with torch.autocast(env.device.type, torch.bfloat16):
        same(pair.fast(x), pair.eager(x), "under autocast", BF16_TOL)
    pair.check("after autocast", x)


# ---- scenarios: calling convention


def test_structured_output(env):
    env.pair(Structured, env.rows()).check("dict, list and dataclass", env.rows())


def test_kwargs_call(env):
    pair = env.pair(Options, env.rows(), env.rows())
    pair.check("keywords, reordered", shift=env.rows(), x=env.rows())
    pair.check("keyword not in the example", env.rows(), env.rows(), limit=0.25)


def test_none_and_scalar_args(env):
    pair = env.pair(Options, env.rows(), None, 0.25)
    for limit in (0.5, 1.0, 2.0, 3):
        pair.check(f"limit={limit}", env.rows(), None, limit)
    pair.check("tensor in place of None", env.rows(), env.rows(), 0.25)


def test_attributes_and_methods(env):
    pair, x = env.pair(Mlp, env.rows()), env.rows()
    require(isinstance(pair.fast, nn.Module), "not an nn.Module")
    same(pair.fast.gain, pair.eager.gain, "attribute")
    same(pair.fast.linear.weight, pair.eager.linear.weight, "submodule weight")
    same(pair.fast.features(x), pair.eager.features(x), "method")
    pair.both(lambda m: setattr(m, "gain", 3.0))
    pair.check("after setting an attribute", x)


def test_hook_added_later(env):
    pair = env.pair(Mlp, env.rows())
    pair.both(lambda m: m.linear.register_forward_hook(lambda _module, _args, out: -out))
    pair.check("hook on a submodule", env.rows())


# ---- scenarios: weights and training


def test_state_dict_keys(env):
    pair = env.pair(ConvBn, env.images())
    same(dict(pair.fast.state_dict()), dict(pair.eager.state_dict()), "state_dict", tol=0)


def test_load_state_dict(env):
    pair = env.pair(ConvBn, env.images())
    for assign in (False, True):
        state = env.build(ConvBn).state_dict()
        for module in (pair.fast, pair.eager):
            module.load_state_dict(copy.deepcopy(state), assign=assign)
        pair.check(f"after loading, assign={assign}", env.images())


def test_weight_update(env):
    pair = env.pair(ConvBn, env.images())
    pair.both(lambda m: [p.mul_(1.5) for p in m.parameters()])
    pair.check("after p.mul_", env.images())
    pair.both(lambda m: [p.data.add_(0.1) for p in m.parameters()])  # leaves p._version as it is
    pair.check("after p.data.add_", env.images())


def test_train_eval_switch(env):
    pair = env.pair(ConvBn, env.images())
    pair.both(lambda m: m.train())
    pair.check("train mode", env.images() + 2)
    same(list(pair.fast.buffers()), list(pair.eager.buffers()), "running statistics")
    pair.both(lambda m: m.eval())
    pair.check("eval mode again", env.images())


def test_gradients(env):
    pair, x, upstream = env.pair(Mlp, env.rows()), env.rows(), env.rows(width=HIDDEN)

    @torch.enable_grad()
    def grads(module: nn.Module) -> list[Tensor | None]:
        leaf = x.clone().requires_grad_()
        for _ in range(2):  # the second pass accumulates
            module(leaf).backward(upstream.clone())
        return [leaf.grad, *(p.grad for p in module.parameters())]

    same(grads(pair.fast), grads(pair.eager), "gradients")


def test_tied_weights(env):
    ids = torch.randint(VOCAB, (BATCH,), device=env.device)
    pair = env.pair(Tied, ids)
    require(pair.fast.head.weight is pair.fast.embed.weight, "weights are no longer tied")
    pair.both(lambda m: m.embed.weight.mul_(0.5))
    pair.check("after updating the shared weight", ids)


def test_deepcopy(env):
    pair = env.pair(Mlp, env.rows())
    clone = copy.deepcopy(pair)
    clone.both(lambda m: [p.mul_(1.5) for p in m.parameters()])
    clone.check("the copy, with new weights", env.rows())
    pair.check("the source, with its old weights", env.rows())
