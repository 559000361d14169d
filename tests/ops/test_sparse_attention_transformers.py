"""A tiny random MiniMax model gives the same logits with our attention as with its own."""

import copy

import pytest
import torch

from kernelwright.base.errors import BadInput
from kernelwright.measure.compare import compare
from kernelwright.ops import use_sparse_attention

transformers = pytest.importorskip("transformers", minversion="5.27")
minimax = pytest.importorskip("transformers.models.minimax_m3_vl")

PROMPT, STEPS = 14, (1, 2)


def tiny_model(device, top_k=2):
    config = minimax.MiniMaxM3VLTextConfig(
        vocab_size=50,
        hidden_size=32,
        dense_intermediate_size=32,
        num_hidden_layers=2,
        layer_types=["full_attention", "indexed_attention"],
        mlp_layer_types=["dense", "dense"],
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=16,
        rotary_dim=8,
        index_n_heads=2,
        index_head_dim=16,
        index_block_size=4,
        index_topk_blocks=top_k,
        initializer_range=0.2,
        bos_token_id=None,
        eos_token_id=None,
    )
    torch.manual_seed(0)
    return minimax.MiniMaxM3VLForCausalLM(config).to(device).eval()


@torch.no_grad()
def logits(model, is_padded=False, is_static=False):
    """Of the real tokens of a prompt, and of the cached steps that follow it."""
    draw, length = torch.Generator().manual_seed(0), PROMPT + sum(STEPS)
    tokens = torch.randint(50, (1 + is_padded, length), generator=draw).to(model.device)
    is_real = torch.ones_like(tokens)
    is_real[1:, :5] = 0
    if is_static:
        cache = transformers.StaticCache(config=model.config, max_cache_len=length + 6)
    else:
        cache = transformers.DynamicCache(config=model.config)
    found, seen = [], 0
    for step in tokens.split((PROMPT, *STEPS), dim=1):
        seen += step.shape[1]
        mask = is_real[:, :seen] if is_padded else None
        found.append(model(step, attention_mask=mask, cache=cache, use_cache=True).logits)
    return torch.cat(found, 1)[is_real.bool()]


def failure(model, **options):
    own = tiny_model(model.device)
    expected, exact = logits(own, **options), logits(own.double(), **options)
    return compare(logits(model, **options), expected, exact).failure


@pytest.mark.parametrize("is_static", [False, True], ids=["dynamic", "static"])
@pytest.mark.parametrize("is_padded", [False, True], ids=["whole", "padded"])
@pytest.mark.parametrize("indexer", [False, True], ids=["its indexer", "ours"])
def test_prefill_and_cached_decode(device, indexer, is_padded, is_static):
    model = tiny_model(device)
    use_sparse_attention(model, indexer=indexer)
    assert failure(model, is_padded=is_padded, is_static=is_static) is None


def test_the_kernels_in_the_model(device):
    model = tiny_model(device)
    use_sparse_attention(model, force=True)
    assert failure(model, is_padded=True, is_static=True) is None


def test_this_model_tells_sparse_attention_from_dense():
    assert failure(tiny_model("cpu", top_k=8)) is not None


def test_it_generates_the_same_and_can_be_copied_and_switched_back():
    model = tiny_model("cpu")
    names, prompt = list(model.state_dict()), torch.randint(50, (2, PROMPT))
    expected = model.generate(prompt, max_new_tokens=4, do_sample=False)
    use_sparse_attention(model)
    copied = copy.deepcopy(model)
    assert torch.equal(copied.generate(prompt, max_new_tokens=4, do_sample=False), expected)
    model.set_attn_implementation("sdpa")
    assert list(model.state_dict()) == names and failure(model, is_padded=True) is None


def test_a_model_that_was_not_prepared_is_refused():
    use_sparse_attention(tiny_model("cpu"))
    model = tiny_model("cpu")
    model.set_attn_implementation("kernelwright")
    with pytest.raises(BadInput, match="use_sparse_attention"):
        logits(model)
    with pytest.raises(BadInput, match="not a minimax_m3_vl model"):
        use_sparse_attention(torch.nn.Linear(2, 2))
