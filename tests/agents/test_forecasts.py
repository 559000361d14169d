"""All replies here are scripted."""

import re
from dataclasses import replace

import pytest

from kernelwright.agents.chat import CapReached, PromptTooLong, Reply
from kernelwright.agents.forecasts import bin_of, is_audited
from kernelwright.agents.settings import Switches
from tests.agents.support import ScriptedChat, kernel, scripted_loop


def certain(speedup):
    return str([int(at == bin_of(speedup)) for at in range(8)])


def oracle(prompt):
    return certain(1 / float(re.findall(r"OUTCOME = ([\d.]+)", prompt)[-1]))


def forecasting(times, forecaster, keep, run="plain"):
    """No reject of this run's first four drafts is drawn for the audit."""
    chat = ScriptedChat(writer=[kernel(ms) for ms in times], forecaster=forecaster)
    return scripted_loop(chat, Switches(children=len(times), measured=keep), run=run)


def recorded(loop, field):
    records = sorted(loop.ledger.store.records("forecasts"), key=lambda each: each["attempt"])
    return [each[field] for each in records]


def shortlisted(loop):
    loop.rounds(1)
    return [at for at, each in enumerate(recorded(loop, "decision")) if each == "shortlisted"]


def test_a_bin_includes_its_upper_edge():
    speedups = 0.1, 0.25, 0.26, 0.71, 1.0, 1.01, 1.2, 1.41, 2.0, 4.0, 4.01
    assert [bin_of(each) for each in speedups] == [0, 0, 1, 2, 3, 4, 4, 4, 5, 6, 7]


def test_the_best_are_measured_and_a_forecast_is_no_result():
    loop = forecasting([3.0, 0.6, 1.2, 0.3], oracle, keep=2)
    _, *children = loop.rounds(1)
    assert [each.ms for each in children] == [None, 0.6, None, 0.3]
    assert [each.state for each in children[::2]] == ["unmeasured"] * 2
    assert [each.ms for each in loop.ledger.ranked(loop.task.id)] == [0.3, 0.6]
    assert len(loop.evaluator.sources) == 2


@pytest.mark.parametrize(
    ("speedups", "keep", "expected"),
    [((3, 1.2), 1, [2]), ((3, 1.2), 2, [1, 2]), ((3, 1.2), 3, [0, 1, 2]), ((0.9, 0.3), 1, [1])],
)
def test_doubts_are_measured_within_the_budget_after_the_best_gain(speedups, keep, expected):
    replies = ["[0, 0.4, 0.3, 0.3, 0, 0, 0, 0]", "**Defer.**", *map(certain, speedups)]
    assert shortlisted(forecasting([1.1, 1.2, 1.3, 1.4], replies, keep)) == expected


def test_replies_are_not_trusted():
    bad = ["nan", "inf", "-1", "9" * 400, "true", "1, 1"]
    replies = [f"[{each}, 2, 0, 0, 0, 0, 0, 0]" for each in bad]
    replies += [str([0] * 8), str([1e308] * 8), Reply(certain(3), is_cut_off=True), PromptTooLong()]
    loop = forecasting([1 + at / 10 for at in range(len(replies))], list(replies), keep=1)
    assert shortlisted(loop) == [0]
    assert recorded(loop, "answer") == ["unparsable"] * len(replies)


def test_the_last_answer_counts_and_is_renormalized():
    replies = [f"I could defer, or say {certain(9)}.\n[0, 0, 0, 25, 75, 0, 0, 0]"]
    replies += [f"{certain(9)}\nDEFER", f"<think>{certain(9)}</think>"]
    shortlisted(loop := forecasting([1.1, 1.2, 1.3], replies, keep=1))
    assert recorded(loop, "answer") == ["sure", "deferred", "unparsable"]
    assert recorded(loop, "probabilities")[0][3:5] == [0.25, 0.75]
    assert recorded(loop, "raw_sum")[0] == 100


def test_a_tenth_of_the_rejects_is_measured_too():
    assert 160 < sum(is_audited(f"run/{at}.0") for at in range(2000)) < 240
    run = next(name for name in map(str, range(999)) if is_audited(f"{name}/1.1"))
    loop = forecasting([0.3, 3.0], oracle, keep=1, run=run)
    assert [each.ms for each in loop.rounds(1)[1:]] == [0.3, 3.0]
    assert recorded(loop, "decision") == ["shortlisted", "audited"]


def test_a_broken_parent_has_no_time_to_forecast_against():
    loop = forecasting([3.0, 0.3], oracle, keep=1)
    children = loop.step(replace(loop.start(), state="mismatch", ms=None), "1")
    assert [each.ms for each in children] == [3.0, None]
    assert not loop.chat.prompts("forecaster")


def test_a_resumed_round_keeps_the_forecasts_that_it_has():
    loop = forecasting([3.0, 0.3], [certain(9), CapReached(), certain(0.1)], keep=1)
    with pytest.raises(CapReached):
        loop.rounds(1)
    assert shortlisted(loop) == [0]
    assert loop.rounds(1) == loop.ledger.attempts()
    assert len(loop.evaluator.sources) == 1
