"""Plans for calls that need gradients."""

import copy
import dataclasses

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import kernelwright as kw
from kernelwright.optimizer import peers, pipeline
from kernelwright.optimizer.job import Job
from kernelwright.search import candidates
from tests.optimizer.models import (
    ConvBn,
    Encoder,
    Mlp,
    Pair,
    Residual,
    generated,
    images,
    rows,
    tokens,
)


@pytest.fixture(autouse=True)
def gradients(inference):
    with torch.enable_grad():
        yield


def loss_of(result):
    outputs = result if isinstance(result, tuple) else (result,)
    return sum(output.float().square().mean() for output in outputs)


def train(module, batches, wrap=lambda module: module):
    optimizer, wrapped = torch.optim.SGD(module.parameters(), 0.05), wrap(module)
    for batch in batches:
        optimizer.zero_grad()
        loss_of(wrapped(*batch)).backward()
        optimizer.step()
    return module.state_dict()


def test_a_network_trains_as_eager_does_with_kernels_in_both_passes(device):
    pair = Pair.of(Residual().to(device), images().to(device), backward=True, budget=0)
    report = kw.report(pair.fast)
    assert (report["case"], report["channels_last"]) == ("forward and backward", True)
    assert any("where" in operations for operations in generated(pair.fast))  # a ReLU's backward
    batches = [(images().to(device),) for _ in range(3)]
    torch.testing.assert_close(
        train(pair.fast, batches), train(pair.eager, batches), rtol=1e-4, atol=1e-4
    )
    assert kw.report(pair.fast)["calls"] == {"planned": 3, "fallbacks": {}}
    with torch.no_grad():
        pair.falls_back("only calls that need gradients", *batches[0])


def test_a_model_in_training_mode_gets_both_plans():
    x = rows().requires_grad_()
    pair = Pair.of(Mlp(), x, backward=None)
    with torch.no_grad():
        pair.planned(rows())
    pair.planned(x)
    found = []
    for module in (pair.fast, pair.eager):
        loss = loss_of(module(x))
        torch.autograd.grad(loss, x, retain_graph=True)
        found.append(torch.autograd.grad(loss, [x, *module.parameters()]))
    torch.testing.assert_close(*found)
    pair.both(lambda module: module.norm.requires_grad_(False))
    pair.falls_back("not planned", x)


def test_under_autocast_and_with_sizes_that_vary(device):
    model, shapes = Encoder().to(device), {"sequence": range(4, 9)}
    example, *batches = ([each.to(device) for each in tokens(3, n)] for n in (5, 4, 7))
    with torch.autocast(device.type, torch.bfloat16):
        pair = Pair.of(model, *example, backward=True, shapes=shapes, budget=0)
    assert len(generated(pair.fast)) > 4
    for batch in batches:
        for module in (pair.fast, pair.eager):
            with torch.autocast(device.type, torch.bfloat16):
                result = module(*batch)
            loss_of(result).backward()
    found = [[p.grad for p in module.parameters()] for module in (pair.fast, pair.eager)]
    torch.testing.assert_close(*found, rtol=0.05, atol=0.01)
    assert kw.report(pair.fast)["calls"] == {"planned": 2, "fallbacks": {}}


def test_a_backward_pass_that_computes_a_value_again_finds_its_extreme():
    class Peak(nn.Linear):
        def forward(self, x):
            h = super().forward(x) * self.bias
            return h - h.amax(0)

    x = rows().half()
    pair = Pair.of(Peak(48, 8).half(), x, backward=True)
    assert ["addmm"] in generated(pair.fast)
    found = [torch.autograd.grad(loss_of(m(x)), m.weight) for m in (pair.fast, pair.eager)]
    torch.testing.assert_close(*found, rtol=0.01, atol=0.01)


def test_a_backward_hook_that_is_added_later_fires():
    pair = Pair.of(Mlp(), rows(), backward=True)
    pair.both(lambda m: m.norm.register_full_backward_hook(lambda _, given, __: (-given[0],)))
    pair.falls_back("hooks", rows())


def test_checkpoints_attention_dropout_and_an_input_that_is_updated():
    class Tangled(Mlp):
        def forward(self, x):
            h = checkpoint(self.features, x.relu_(), use_reentrant=False)[None, None]
            return nn.functional.scaled_dot_product_attention(h, h, h, dropout_p=0.25)

    def computed():
        return torch.linspace(-1, 1, 16 * 48).view(16, 48).requires_grad_() * 2

    pair = Pair.of(Tangled(), computed(), backward=True)
    pair.planned(computed())


def test_outputs_beside_a_loss_have_their_gradients_verified():
    class Auxiliary(Mlp):
        scale = 1.0

        def forward(self, x):
            h = self.linear(x)
            out = self.norm(h)
            return out * self.scale + out.detach() * (1 - self.scale), h.square().mean()

    job, wrong = Job(Auxiliary(), ((rows(),), {}), backward=True), Auxiliary()
    assert job.verify(wrong).failure is None
    wrong.scale = 0.5
    assert "apart from the loss" in job.verify(wrong).failure


def _train_on_one_rank(rank, ranks, folder, device):
    torch.distributed.init_process_group(
        "gloo", f"file://{folder}/meeting", rank=rank, world_size=ranks
    )
    torch.manual_seed(0)
    eager = Mlp().to(device)
    fast = kw.load(folder, copy.deepcopy(eager))
    torch.manual_seed(rank)
    batches = [(rows().to(device),) for _ in range(5)]  # a card replays from the third on

    def parallel(module):  # with buckets so small that Dynamo would cut the graph
        return nn.parallel.DistributedDataParallel(module, bucket_cap_mb=1e-4)

    try:
        torch.testing.assert_close(train(fast, batches, parallel), train(eager, batches, parallel))
    finally:
        torch.distributed.destroy_process_group()
    assert kw.report(fast)["calls"] == {"planned": 5, "fallbacks": {}}


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.long)])
def test_distributed_data_parallel(ranks, device, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    pair = Pair.of(Mlp().to(device), rows().to(device), backward=True, budget=0)
    kw.export(pair.fast, tmp_path)
    if ranks == 1:
        _train_on_one_rank(0, ranks, tmp_path, device)
    else:
        torch.multiprocessing.spawn(_train_on_one_rank, (ranks, tmp_path, device), nprocs=ranks)


def test_a_wrong_backward_kernel_is_never_returned(monkeypatch):
    generate = candidates.generate

    def halved_in_backward(region, schedule):
        program = generate(region, schedule)
        if "addmm" in region.operations:
            return program
        launcher = program.launcher.replace("return (out,", "return (out * 0.5,")
        return dataclasses.replace(program, launcher=launcher)

    monkeypatch.setattr(candidates, "generate", halved_in_backward)
    monkeypatch.setattr(peers, "compile_apart", lambda f, **_: lambda *_: 1 / 0)
    report = kw.report(kw.optimize(Mlp(), rows(), force=True, backward=True, budget=0))
    assert "['gradients']['linear']" in report["rejected"][pipeline.GENERATED]
    assert report["plan"] == "eager"


def test_a_model_without_gradients():
    model = ConvBn().requires_grad_(False)
    with pytest.raises(kw.BadInput, match="nothing that forward returns has a gradient"):
        kw.optimize(model, images(), backward=True)
    with pytest.raises(kw.BadInput, match="frozen weights cannot be trained"):
        kw.optimize(model, images(), backward=True, frozen=True)
    Pair.of(model, images(), backward=None).planned(images())
