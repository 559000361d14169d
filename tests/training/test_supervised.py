import json
from dataclasses import replace

import pytest
import torch
import transformers
from pytest import approx

from kernelwright.base.errors import BadInput, KernelwrightError
from kernelwright.training import records
from kernelwright.training.config import Cuset, Rejection, Sft
from kernelwright.training.evaluation import Answer
from kernelwright.training.grading import Grade
from kernelwright.training.policy.model import tokens_of
from kernelwright.training.recipes import run
from kernelwright.training.runs import Run
from kernelwright.training.supervised.cuset import CODE, KEPT, PROSE, SENSITIVE, marks_of, shaping
from kernelwright.training.supervised.rejection import distinct
from kernelwright.training.team import Team
from tests.agents.support import TRITON_KERNEL
from tests.training.support import ByFirstLetter, Unjudged, weights_of

pytest.importorskip("trl")
from kernelwright.training.supervised import trainer


def test_tokens_are_marked_by_their_lines():
    parts = ["Use tl.load.", "\n```python\n", "y = 1", "\nx = ", "tl.load(p)\n", "```", "\nDone."]
    starts = [len("".join(parts[:n])) for n in range(len(parts) + 1)]
    spans = [*zip(starts, [*starts[1:], starts[-1]], strict=True)]
    marks = marks_of("".join(parts), spans, "triton")
    assert marks == [PROSE, KEPT, CODE, SENSITIVE, SENSITIVE, KEPT, KEPT, KEPT]
    assert marks_of("```\n__syncthreads();\n```", [(4, 8), (24, 24)], "cuda") == [SENSITIVE, KEPT]


def test_only_doubts_outside_sensitive_regions_are_masked():
    marks, probabilities = [CODE] * 100, torch.full((100,), 0.9)
    sensitive, harmless, far_apart, prose, fence = [1, 4, 5], [20, 21, 22], [40, 44, 45], 60, 99
    probabilities[[*sensitive, *harmless, *far_apart, prose, fence]] = 0.1
    marks[2] = marks[44] = SENSITIVE
    marks[prose], marks[fence] = PROSE, KEPT
    mask, share, regions = shaping(probabilities.log(), marks, 0.5)
    assert (~mask).nonzero()[:, 0].tolist() == [*harmless, *far_apart, prose]
    assert (share, regions) == (approx(3 / 11), 1)
    assert shaping(probabilities.log(), marks, 0.0).mask.all()
    # However unsure the model is, at most a fifth of the tokens are in doubt.
    assert shaping(torch.linspace(-9, -5, 100), [PROSE] * 100, 0.5).mask.sum() == 80


@pytest.fixture
def gradients(monkeypatch):
    """Those of each step, as the optimizer gets them before clipping."""
    found, finish = [], trainer._Trainer._finish_batch

    def noting(self, model):
        finish(self, model)
        found.append(torch.cat([each.grad.flatten() for each in model.parameters()]))

    monkeypatch.setattr(trainer._Trainer, "_finish_batch", noting)
    return found


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        (Sft, {"micro_batch": 8}),
        (Cuset, {"micro_batch": 2, "confidence": 0.0, "region_weight": 0.0}),
        (Cuset, {"micro_batch": 1, "region_weight": 5.0}),
        (Cuset, {"micro_batch": 4, "mask": False}),
    ],
)
def test_the_gradient_is_the_weighted_mean_over_the_whole_batch(recipe, settings, given, gradients):
    """Switched off, that is transformers' own loss, averaged per sample."""
    run(config := recipe(**given, batch=8, **settings))
    model = transformers.AutoModelForCausalLM.from_pretrained(config.model)
    chats = records.read_chats(config.data / records.CHATS)
    losses, weights, shares = [], [], []
    for prompt, reply, marks, weight in trainer.lessons_of(chats, tokens_of(config)):
        tokens, labels = torch.tensor([[prompt + reply], [[-100] * len(prompt) + reply]])
        if config.confidence:
            log_probs = model(tokens).logits[0, len(prompt) - 1 : -1].log_softmax(1)
            mask, share, _ = shaping(log_probs[range(len(reply)), reply], marks, config.confidence)
            labels[0, len(prompt) :][~mask & config.mask] = -100
            weight, shares = weight * (1 + config.region_weight * share), [*shares, share]
        losses.append(weight * model(tokens, labels=labels).loss)
        weights.append(weight)
    assert not config.confidence or len({*shares}) > 1
    (sum(losses) / sum(weights)).backward()
    expected = torch.cat([each.grad.flatten() for each in model.parameters()])
    torch.testing.assert_close(gradients[0], expected, atol=1e-5, rtol=1e-4)


def test_the_result_is_an_ordinary_model_that_has_learnt(given, device, monkeypatch):
    monkeypatch.setattr("trl.trainer.base_trainer.send_telemetry", pytest.fail)
    monkeypatch.delenv("CI", raising=False)
    asked = [{"role": "user", "content": "Task"}]
    chat = {"messages": [*asked, {"role": "assistant", "content": "It works."}]}
    (given["data"] / records.CHATS).write_text(json.dumps(chat))
    settings = {"batch": 1, "steps": 30, "lora_rank": 8, "learning_rate": 0.02, "recompute": True}
    folder = run(Sft(**given | {"device": str(device)}, **settings))["model"]
    assert not [*given["out"].rglob("adapter*")]
    answer = transformers.pipeline("text-generation", folder)(asked, do_sample=False)
    assert answer[0]["generated_text"][-1]["content"] == "It works."


def test_each_turn_is_a_lesson_and_none_is_cut(given):
    turns = [("user", "a"), ("assistant", "b"), ("user", "c"), ("assistant", "d " * 99)]
    chats = [records.Chat(program="", messages=turns)]
    first, second = trainer.lessons_of(chats, tokens_of(Sft(**given)))
    assert second.prompt[: len(first.prompt + first.reply)] == first.prompt + first.reply
    assert trainer.lessons_of(chats, tokens_of(Sft(**given, tokens=60))) == [first]
    with pytest.raises(BadInput, match="every chat has more than 5 tokens"):
        run(Sft(**given, tokens=5))
    with pytest.raises(BadInput, match="batch must be a multiple of micro_batch"):
        run(Sft(**given, batch=6))


def test_the_fastest_of_each_structure_is_kept():
    def answer(source, speedup):
        return Answer(source, Grade("correct", source=source, speedup=speedup))

    looping = TRITON_KERNEL.replace("    tl.store", "    for _ in range(1):\n        tl.store")
    atomic = TRITON_KERNEL.replace("tl.store", "tl.atomic_xchg")
    renamed = answer(TRITON_KERNEL.replace("value", "v").replace("512", "64"), 3.0)
    answers = [answer(TRITON_KERNEL, 2.0), renamed, answer(looping, 1.0), answer(atomic, 1.5)]
    answers.append(Answer("", Grade("mismatch", source="tl.dot()")))
    assert distinct(answers, 4) == [renamed, answers[3], answers[2]]
    assert distinct(answers, 1) == [renamed]


def test_rejection_trains_on_its_own_right_samples(given):
    config = Rejection(**given, reply_tokens=3, batch=2, samples=12)
    result = Run(config, Team("cpu"), ByFirstLetter(Unjudged())).finished()
    chats = records.read_chats(config.out / records.CHATS)
    assert {each.program for each in chats} == {"a", "b", "c"} and result["turns"] == 3
    assert all(each.messages[-1][1][0].islower() for each in chats)
    assert 0 < result["samples"]["pass_at"]["1"] < 1
    assert not weights_of(result)["lm_head.weight"].equal(weights_of(given)["lm_head.weight"])
    with pytest.raises(KernelwrightError, match="no sample was right"):
        run(replace(config, out=config.out.with_name("really judged"), samples=1))
