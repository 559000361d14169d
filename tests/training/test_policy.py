import random

import pytest
import torch
import transformers

from kernelwright.base.errors import BadInput
from kernelwright.training.config import Evaluate, Rejection
from kernelwright.training.policy.decoding import _chosen
from kernelwright.training.policy.model import tokens_of
from kernelwright.training.policy.sharing import ARCHITECTURES, Tree
from tests.training.support import policy_of, save_model

CHATS = [
    [("system", "Shared rules."), ("user", text)] for text in ("a", "a", "a longer one", "b" * 30)
]


def drawn_pairs(rng):
    """With common starts, twins, and sequences that end inside others."""
    sequences = [[rng.randrange(2) + 5 for _ in range(rng.randint(2, 9))] for _ in range(7)]
    cuts = [(each, rng.randrange(1, len(each))) for each in [*sequences, sequences[0]]]
    return [(each[:cut], each[cut:]) for each, cut in cuts]


def alone(model, prompt, reply, temperature=1):
    tokens = torch.tensor([prompt + reply], device=model.device)
    log_probs = (model(tokens).logits[0, len(prompt) - 1 : -1] / temperature).log_softmax(1)
    return log_probs[range(len(reply)), reply]


@pytest.mark.parametrize("seed", range(20))
def test_a_tree_holds_each_distinct_start_once(seed):
    sequences = [prompt + reply for prompt, reply in drawn_pairs(random.Random(seed))]
    tree = Tree(sequences, torch.device("cpu"))
    starts = {tuple(each[: n + 1]) for each in sequences for n in range(len(each))}
    assert tree._tokens.numel() == len(starts)
    for sequence, places in zip(sequences, tree.places, strict=True):
        assert tree._tokens[0, places].tolist() == sequence
        assert tree._positions[0, places].tolist() == [*range(len(sequence))]


@pytest.mark.parametrize(
    ("architecture", "window"), [*((each, None) for each in ARCHITECTURES), ("mistral", 3)]
)
def test_probabilities_gradients_and_samples_are_the_models_own(
    architecture, window, given, device
):
    folder = save_model(given["out"], architecture, sliding_window=window)
    given |= {"model": folder, "device": str(device), "bf16": False, "recompute": True}
    policy = policy_of(Rejection(**given, temperature=0.7, reply_tokens=12))
    assert policy.shares == (window is None)
    plain = transformers.AutoModelForCausalLM.from_pretrained(folder).to(device)
    pairs = drawn_pairs(random.Random(0))
    policy.model.train()
    ours, theirs = torch.cat(policy.log_probs(pairs)), torch.cat([alone(plain, *p) for p in pairs])
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    (ours.sum() + theirs.sum()).backward()
    for one, other in zip(policy.model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(one.grad, other.grad, atol=1e-3, rtol=1e-3)
    policy.ends = [*range(0, 400, 6)]  # so that rows end at different times
    samples = policy.sample(CHATS * 2, "0")
    assert len({len(each.reply) for each in samples}) > 2
    for each in samples:
        assert each.is_cut_off == (each.reply[-1] not in policy.ends)
        assert {*each.reply[:-1]}.isdisjoint(policy.ends)
        expected = alone(plain, each.prompt, each.reply, 0.7).tolist()
        assert each.log_probs == pytest.approx(expected, abs=1e-4)


def test_a_reply_depends_on_its_seed_and_not_on_its_batch(given):
    def replies(seed, **more):
        samples = policy_of(Evaluate(**given, reply_tokens=6, **more)).sample(CHATS, seed)
        return [each.reply for each in samples]

    together = replies("0")
    assert together == replies("0", sample_batch=1) != replies("1")
    assert together[0] != together[1]
    assert replies("0", temperature=0) == replies("1", temperature=0)


def test_tokens_are_drawn_by_their_probabilities():
    logits = torch.tensor([[0.0, 0.2, 0.0, 0.5, 0.3, 0.0]]).log().expand(1000, -1)
    tokens, log_probs = _chosen(logits, [(n + 0.5) / 1000 for n in range(1000)], 1.0)
    assert tokens.bincount(minlength=6).tolist() == [0, 200, 0, 500, 300, 0]
    torch.testing.assert_close(log_probs, logits[0, tokens])
    assert _chosen(logits[:2], [0.0, 1 - 2**-53], 1.0)[0].tolist() == [1, 4]


def test_a_special_token_in_a_text_stays_text(given):
    tokens = tokens_of(Evaluate(**given))
    assert tokens.tokenizer.decode([tokens.end]) == "<|end|>" != tokens.tokenizer.eos_token
    assert tokens.prompt([("user", "a <|end|> b")]).count(tokens.end) == 1
    assert tokens.reply("a <|end|> b")[0].count(tokens.end) == 1


def test_a_model_that_cannot_be_used_is_named(given, tmp_path):
    folder = save_model(tmp_path / "other")
    (tmp_path / "other" / "model.safetensors").write_bytes(b"cut")
    with pytest.raises(BadInput, match=r"cannot load the model .*other"):
        policy_of(Evaluate(**given | {"model": folder}))
    (tmp_path / "other" / "chat_template.jinja").unlink()
    with pytest.raises(BadInput, match="has no chat template"):
        policy_of(Evaluate(**given | {"model": folder}))
