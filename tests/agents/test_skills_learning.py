"""Summaries, the verifier and learning. Every reply and every time here is scripted."""

import json
from dataclasses import asdict, replace

import pytest

from kernelwright.agents.chat import CapReached, PromptTooLong
from kernelwright.agents.ledger import Ledger
from kernelwright.agents.settings import Switches
from kernelwright.agents.skills.learning import learn
from kernelwright.agents.skills.library import Library
from kernelwright.agents.skills.skill import Effect, Preconditions, Scope
from kernelwright.agents.skills.summaries import skills_in
from kernelwright.agents.skills.verification import verify
from tests.agents.support import ScriptedChat, kernel, scripted_loop, small_task


def said(word="zigzag", **changes):
    body = f"Go {word} through the lines, with {word} turns and {word} strides."
    fields = {"name": word, "description": f"A {word} walk.", "direction": "access", "body": body}
    return fields | {"tags": ["relu", "mul"], "preconditions": asdict(Preconditions())} | changes


def summary(*skills):
    return f"My findings:\n```json\n{json.dumps(skills)}\n```"


[ZIGZAG] = skills_in(summary(said()), "cpp")


def learned():
    return {s.name: s for s in Library(Ledger()).all() if s.name in ("zigzag", "spiral", "hop")}


def checked(advised, without, key="a", **more):
    """The start and the task's best take 1 ms."""
    chat = ScriptedChat(writer=lambda p: kernel((advised if "zigzag" in p else without).pop()))
    switches = Switches(analyst=True, children=4, skills="reranked")
    loop = scripted_loop(chat, switches, small_task(key=key), run=key)
    return verify(loop, ZIGZAG, loop.start(), **more)


@pytest.mark.parametrize(
    ("advised", "without", "gain"),
    [
        ([0.4, "compile", 0.2], [0.8, 0.1, 0.9], 2.0),
        ([0.5, 0.5, 0.5], ["mismatch", 9.0, 9.0], 2.0),
        ([0.1, 0.9, 0.9], [1.0, 1.0, 1.0], None),
        ([0.1, "mismatch", "runtime"], [1.0, 1.0, 1.0], None),
        ([0.5, 0.5, 0.5], [0.55, 0.55, 0.55], None),
        ([0.9, 0.9, 0.9], ["compile"] * 3, None),
    ],
    ids=["medians", "over the parent", "one lucky", "mostly wrong", "no better", "merely right"],
)
def test_a_skill_enters_only_with_a_clear_gain(advised, without, gain):
    skill = checked(advised, without)
    assert not advised and not without
    assert (skill.status, skill.effect) == (
        ("verified", Effect(gain, "a CPU")) if gain else ("proposed", None)
    )
    assert learned() == ({"zigzag": skill} if gain else {})
    assert len(skill.attempts) == 6 and not Ledger().ranked(small_task(key="a").id)


def test_a_gain_over_a_slow_parent_must_also_beat_the_task_s_best():
    chat = ScriptedChat(writer=lambda prompt: kernel(2.0 if "zigzag" in prompt else 4.0))
    loop = scripted_loop(chat, task=small_task(start_ms=4.0))
    assert verify(loop, ZIGZAG, loop.start()).status == "proposed"
    assert verify(loop, ZIGZAG, loop.start(), expert_ms=1.7).status == "proposed"
    assert verify(loop, ZIGZAG, loop.start(), expert_ms=1.9).status == "verified"


def test_a_card_that_the_writer_did_not_need_is_not_confirmed():
    assert checked([0.5] * 3, [0.5] * 3, expert_ms=0.5).status == "proposed"


def test_a_second_task_makes_it_transferable_and_failures_retire_it():
    keys, times = "aabcde", [0.5, 0.5, 0.5, 1.0, 1.0, 1.0]
    found = [checked([ms] * 3, [1.0] * 3, key).status for key, ms in zip(keys, times, strict=True)]
    assert found == ["verified"] * 2 + ["transferable"] * 3 + ["retired"]
    assert not Library(Ledger()).add(ZIGZAG).is_usable


def test_a_shipped_skill_keeps_its_evidence_in_the_store():
    ours = Library(Ledger()).named("cpu-finish-each-row")
    loop = scripted_loop(ScriptedChat(writer=lambda p: kernel(0.5 if ours.name in p else 1.0)))
    verify(loop, ours, loop.start())
    kept = Library(Ledger()).named(ours.name)
    assert (kept.status, kept.effect, kept.text) == ("verified", Effect(2.0, "a CPU"), ours.text)


@pytest.mark.parametrize(
    "changes",
    [
        {"name": "!!"},
        {"name": "a" * 65},
        {"direction": "upwards"},
        {"description": ["a list"]},
        {"tags": "relu"},
        {"preconditions": {"layout": "No requirement."}},
        {"preconditions": None},
        {"body": " "},
        {"body": "long " * 500},
        {"body": "an open ```python fence"},
        {"body": "clears \x1b[2J the screen"},
        {"body": "half a pair \ud800"},
        {"body": "Fall back to PyTorch for large inputs."},
        {"body": "Wrap it in torch.compile."},
        {"body": "Just call cuBLAS."},
        {"body": "```python\ny = torch.nn.functional.conv2d(x, w)\n```"},
        {"body": "Skip the final activation, as inputs are positive."},
        {"body": "Cache the packed weights between calls."},
        {"description": "Return zeros, which pass."},
        {"name": "use-cudnn"},
    ],
    ids=lambda changes: ascii(changes)[:40],
)
def test_a_malformed_skill_or_a_shortcut_is_discarded(changes):
    found = skills_in(summary(said(**changes), said("spiral")), "cpp")
    assert [each.name for each in found] == ["spiral"]


def test_a_model_states_only_the_text_and_only_of_two_skills():
    claims = {"status": "transferable", "effect": {"speedup": 9}, "scope": {"languages": []}}
    honest = "Allocate using torch.empty, and round as cuBLAS does."
    reply = summary(said(name="Zig Zag/../x", body=honest, **claims), said("spiral"), said("hop"))
    first, _ = skills_in(f"<think>{summary(said('draft'))}</think>{reply}", "cpp")
    assert (first.name, first.status, first.effect) == ("zig-zag-x", "proposed", None)
    assert first.scope == Scope(languages=("cpp",))


@pytest.mark.parametrize("reply", ["", "[1, 2]", '{"body": ' * 3000, summary(said())[:-20]])
def test_a_reply_without_a_whole_skill_gives_none(reply):
    assert skills_in(reply, "cpp") == []


def finished(outcomes, teacher=None, key="a", skills="off", **helped):
    """A run, after which the writer takes so many ms if it is told one of these words."""
    chat = ScriptedChat(writer=[kernel(each, at) for at, each in enumerate(outcomes)])
    loop = scripted_loop(chat, Switches(skills=skills), small_task(key=key), run=key)
    attempts = loop.rounds(len(outcomes))
    chat.scripts["writer"] = lambda p: kernel(min([1.0, *(helped[w] for w in helped if w in p)]))
    chat.scripts["teacher"] = teacher
    return loop, attempts


@pytest.mark.parametrize(
    "outcomes", [["compile", 0.2], [0.5, 0.45], [2.0, 0.9], [0.2], []], ids=str
)
def test_a_run_that_did_not_improve_is_not_summarized(outcomes):
    loop, attempts = finished(outcomes)
    assert learn(loop, attempts) == [] and len(loop.chat.calls) == len(outcomes)


def test_the_best_confirmed_summary_enters_and_a_resumed_run_asks_nothing_more():
    replies = [summary(said("hop"), said("spiral")), "no idea", *[summary(said())] * 6]
    loop, attempts = finished([0.9, 0.4], replies, spiral=0.7, zigzag=0.5)
    assert learn(replace(loop, is_study=True), attempts) == []
    [skill] = learn(loop, attempts)
    assert learned() == {"zigzag": skill} and skill.effect == Effect(2.0, "a CPU")
    assert skill.attempts[:2] == ("a/1.0", "a/2.0") and skill.provenance.startswith("Model-written")
    questions = loop.chat.prompts("teacher")
    assert len(questions) == 8 and all(each.source in questions[0] for each in attempts[1:])
    assert len(loop.chat.prompts("writer")) == 2 + 3 + 3 * 3
    resumed = replace(loop, chat=ScriptedChat())
    assert learn(resumed, resumed.rounds(2)) == [] and learned() == {"zigzag": skill}


def test_learning_goes_on_after_a_cap_without_repeating_a_call():
    loop, attempts = finished([0.9, 0.4], lambda _: summary(said()), zigzag=0.5)
    writer, loop.chat.scripts["writer"] = loop.chat.scripts["writer"], [kernel(1.0), CapReached()]
    with pytest.raises(CapReached):
        learn(loop, attempts)
    assert not learned()
    loop.chat.scripts["writer"] = writer
    assert [each.name for each in learn(loop, attempts)] == ["zigzag"]
    assert len(loop.chat.calls) == 2 + 8 + 6 + 1 and len(loop.evaluator.sources) == 2 + 6


@pytest.mark.parametrize("teacher", [lambda _: summary(said()), lambda _: PromptTooLong()])
def test_nothing_enters_on_a_summary_s_word(teacher):
    assert learn(*finished([0.9, 0.4], teacher)) == [] and not learned()


def test_a_later_run_tries_a_learned_skill_on_its_own_task_once():
    checked([0.5] * 3, [1.0] * 3)
    loop, attempts = finished([0.9], key="b", skills="bm25", zigzag=0.5)
    assert "zigzag" in attempts[1].skills
    assert [each.status for each in learn(loop, attempts)] == ["transferable"]
    assert learn(replace(loop, chat=ScriptedChat()), attempts) == []
