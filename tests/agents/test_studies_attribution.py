"""All models here are scripted, so the true share of each channel is known."""

import itertools
import json
import re
from dataclasses import replace

import pytest

from kernelwright.agents.chat import CapReached, PromptTooLong
from kernelwright.agents.ledger import Ledger
from kernelwright.agents.settings import CHANNELS
from kernelwright.agents.studies.attribution import Design, attribution, frozen_kernels
from kernelwright.agents.studies.running import Subject
from kernelwright.agents.studies.shapley import SUBSETS, effects
from kernelwright.base.errors import BadInput
from tests.agents.support import ScriptedChat, ScriptedEvaluator, kernel, scripted_loop

UNPLANNED = Design(planning=False, samples=1)


def recorded_run(*outcomes):
    loop = scripted_loop(ScriptedChat(writer=[kernel(each) for each in outcomes]))
    loop.rounds(len(outcomes))
    return loop.task, frozen_kernels(loop.task, None, 2)


def studied(chat, task, kernels, design=UNPLANNED, model="scripted"):
    return attribution(Subject(chat, model), ScriptedEvaluator(), task, kernels, design)


def values(summary, label):
    found = summary["effects"][label]
    return {name: each and round(each["value"], 9) for name, each in found.items()}


def needs_debug_and_profile(prompt):
    return kernel(0.01 if "Its debug" in prompt and "Its profile" in prompt else "mismatch")


def test_the_published_case():
    rates = dict(zip(SUBSETS, [0.1, 0.3, 0.1, 0.2, 0.3, 0.5, 0.2, 0.5], strict=True))
    assert [*effects(rates).values()] == pytest.approx([0.25, 0, 0.15, 0, 0.1, 0, 0])


def test_a_pair_gives_up_a_third_of_the_triple():
    found = effects({each: float(each == CHANNELS) for each in SUBSETS})
    assert [*found.values()] == pytest.approx([1 / 3] * 3 + [-1 / 3] * 3 + [1])


def test_two_channels_that_only_help_together_share_the_credit():
    task, (_, *kernels) = recorded_run(0.9, 0.8, 0.7)
    before = Ledger().ranked(task.id)
    chat = ScriptedChat(writer=needs_debug_and_profile)
    fields, _ = studied(chat, task, kernels)
    expected = dict.fromkeys(values(fields["overall"], "fast"), 0)
    assert values(fields["overall"], "compiled") == expected
    expected |= {"debug": 0.5, "profile": 0.5, "debug+profile": 1}
    assert values(fields["overall"], "correct") == values(fields["overall"], "fast") == expected
    assert fields["overall"]["effects"]["fast"]["debug"]["interval"] == [0.5, 0.5]
    assert fields["most_calls"] == len(chat.calls) == 24
    assert before == Ledger().ranked(task.id)


def test_generations_differ_and_fast_is_against_the_nearest_timed_ancestor():
    task, kernels = recorded_run(0.5, "mismatch")
    assert [each.ms for each in kernels] == [1.0, 0.5, 0.5]
    chat = ScriptedChat(writer=lambda prompt: kernel(0.46 if "Its " in prompt else "compile"))
    fields, lines = studied(chat, task, kernels)
    start, _, broken = fields["generations"].values()
    assert [values(start, "fast")[name] for name in CHANNELS] == [None, 0.5, 0.5]
    assert [values(broken, "correct")[name] for name in CHANNELS] == [1, None, None]
    assert values(broken, "fast")["debug"] == 0  # 1.09x
    low, high = fields["overall"]["effects"]["correct"]["debug"]["interval"]
    assert low < values(fields["overall"], "correct")["debug"] < high
    assert "unavailable" in "".join(lines)
    assert fields["most_calls"] == len(chat.calls) == 4 + 8 + 2


def test_every_subset_sees_one_summary():
    task, (_, frozen) = recorded_run(0.9)
    counter = itertools.count()
    scripts = {"summarizer": lambda _: f"summary {next(counter)}", "analyst": lambda _: "Tile it."}
    chat = ScriptedChat(writer=needs_debug_and_profile, **scripts)
    fields, _ = studied(chat, task, [frozen], Design(("profile",), samples=2, repeats=2))
    seen = re.findall(r"summary \d+|the profile report", "".join(chat.prompts("writer")))
    assert seen == ["summary 0"] * 16
    assert fields["most_calls"] == len(chat.calls)


def test_a_strong_models_plans_are_replayed_through_a_weak_writer():
    task, (_, frozen) = recorded_run(0.9)
    planned = Design(samples=1)

    def obedient(prompt):
        return kernel(0.1 if "Tile it." in prompt else "runtime")

    strong = ScriptedChat(writer=obedient, analyst=lambda p: "Tile it." * ("Its static" in p))
    name = studied(strong, task, [frozen], planned, "strong").fields["study"]
    weak = ScriptedChat(writer=obedient, analyst=lambda _: "Try harder.")
    alone = studied(weak, task, [frozen], planned, "weak").fields
    helped = studied(weak, task, [frozen], replace(planned, plans_from=name), "weak").fields
    assert [values(each["overall"], "fast")["static"] for each in (alone, helped)] == [0, 1]
    assert len(weak.prompts("analyst")) == 8
    with pytest.raises(BadInput, match="lacks some of these plans"):
        studied(weak, task, [frozen], replace(planned, plans_from=name, repeats=2), "weak")


def test_a_cap_leaves_only_whole_sweeps_and_the_study_resumes():
    task, (_, *kernels) = recorded_run(0.9, 0.8)
    replies = [CapReached("a cap"), *[kernel(0.1)] * 11, CapReached("a cap"), *[kernel(0.1)] * 5]
    chat = ScriptedChat(writer=replies)
    nothing, half, whole = (studied(chat, task, kernels) for _ in range(3))
    assert (nothing.fields["partial"], nothing.fields["overall"]) == (True, None)
    assert half.lines[0].startswith("PARTIAL. scripted: 1 of 2")
    assert [*half.fields["generations"]] == ["1"]
    assert json.loads(json.dumps(whole.fields))["overall"]["kernels"] == 2
    assert not whole.fields["partial"]
    assert frozen_kernels(task, None, 2)[1:] == kernels  # its children are no run to freeze


def test_prompts_that_do_not_fit_are_reported_and_not_shortened():
    task, (_, frozen) = recorded_run(0.9)
    chat = ScriptedChat(writer=lambda p: PromptTooLong() if "Its static" in p else kernel(0.1))
    fields, lines = studied(chat, task, [frozen])
    assert fields["too_long"] == 4
    assert lines[-1].startswith("4 prompts were too long")
