"""The control flow, with scripted replies and a scripted evaluator."""

import math
from dataclasses import replace

import pytest

from kernelwright.agents import directions, prompts
from kernelwright.agents.chat import EndpointError, PromptTooLong, Reply
from kernelwright.agents.ledger import Attempt, Ledger
from kernelwright.agents.parents import most_promising
from kernelwright.agents.settings import PRESETS, Switches
from tests.agents.support import ScriptedChat, kernel, scripted_loop, small_task


def parents_of(attempts):
    return [each.parent.removeprefix("run/") for each in attempts[1:]]


def test_repairs_come_first_and_then_the_analyst_leads():
    replies = [kernel("compile"), kernel("mismatch"), kernel(0.5), kernel(0.7), kernel(0.3)]
    chat = ScriptedChat(writer=replies, analyst=["<think>hm</think>Fuse.", "Tile.", "Unroll."])
    attempts = scripted_loop(chat, PRESETS["kforge"]).rounds(5)
    assert parents_of(attempts) == ["start", "1.0", "2.0", "3.0", "3.0"]
    first, repair, _, fourth, _ = chat.prompts("writer")
    assert "def run(x, weight)" in first and "Fuse." in first and "hm" not in first.split()
    assert "debug report of compile" in repair and repair.endswith(prompts.REPAIR)
    assert "profile report of 0.5" in chat.prompts("analyst")[1] and "Tile." in fourth
    assert [each.ms for each in Ledger().ranked(attempts[0].task)] == [0.3, 0.5, 0.7]


def test_the_writer_is_told_how_much_it_may_allocate():
    assert "may allocate 7,200 bytes" in prompts.task_text(small_task(most_bytes=7200))
    assert "may allocate" not in prompts.task_text(small_task())


def test_after_three_failed_repairs_it_returns_to_the_best():
    replies = [kernel(0.5), kernel("runtime", 1), kernel("runtime", 2), "", kernel("runtime", 3)]
    attempts = scripted_loop(ScriptedChat(writer=[*replies, kernel("compile"), ""])).rounds(7)
    assert parents_of(attempts) == ["start", "1.0", "2.0", "3.0", "3.0", "1.0", "6.0"]


def test_an_ancestors_repair_does_not_count_against_a_later_one():
    outcomes = "compile", 0.5, 0.9, 0.8, "runtime", "mismatch", 0.3
    attempts = scripted_loop(ScriptedChat(writer=[*map(kernel, outcomes)])).rounds(7)
    assert parents_of(attempts) == ["start", "1.0", "2.0", "2.0", "2.0", "5.0", "6.0"]


def test_replies_without_a_new_kernel_cost_no_evaluation():
    replies = ["", Reply(kernel(0.5)[:-9], is_cut_off=True), "No.", kernel(0.5), kernel(0.5)]
    loop = scripted_loop(ScriptedChat(writer=replies))
    details = [each.detail for each in loop.rounds(5)[1:]]
    assert all(
        word in said
        for word, said in zip(["empty", "cut off", "no block", "", "equal"], details, strict=True)
    )
    assert len(loop.evaluator.sources) == 1
    assert "Round 2: the reply was cut off" in loop.chat.prompts("writer")[2]


def test_best_of_n_always_starts_afresh_and_shows_nothing():
    chat = ScriptedChat(writer=[kernel("compile"), kernel(0.5), kernel(0.4)])
    assert parents_of(scripted_loop(chat, PRESETS["best-of-n"]).rounds(3)) == ["start"] * 3
    assert len(set(chat.prompts("writer"))) == 1 and "report" not in chat.prompts("writer")[0]


def test_a_run_goes_on_where_its_endpoint_failed():
    chat = ScriptedChat(writer=[kernel(0.5), kernel("compile"), EndpointError("gone")])
    with pytest.raises(EndpointError):
        scripted_loop(chat).rounds(4)
    again = scripted_loop(chat := ScriptedChat(writer=[kernel(0.4), kernel(0.2)]))
    assert parents_of(again.rounds(4)) == ["start", "1.0", "2.0", "3.0"]
    assert len(chat.calls) == len(again.evaluator.sources) == 2


def test_a_short_context_gets_the_task_alone():
    def writer(prompt):
        return PromptTooLong("long") if "generator's best" in prompt else kernel(0.5)

    chat = ScriptedChat(writer=writer, analyst=[PromptTooLong("long")])
    child = scripted_loop(chat, PRESETS["guided"]).rounds(1)[1]
    assert (child.ms, child.direction, child.skills) == (0.5, None, [])
    chat = ScriptedChat(writer=lambda _: PromptTooLong("long"))
    assert "too long" in scripted_loop(chat, run="other").rounds(1)[1].detail


def test_channels_are_masked_and_summarized_once():
    chat = ScriptedChat(writer=["", ""], summarizer=["Briefly."])
    scripted_loop(chat, Switches(channels=("profile",), summarized=("profile",))).rounds(2)
    assert all("Briefly." in each and "start's" not in each for each in chat.prompts("writer"))


def test_a_study_cannot_win():
    loop = scripted_loop(ScriptedChat(writer=[kernel(0.1)]), is_study=True)
    assert loop.rounds(1)[1].ms == 0.1 and not Ledger().ranked(loop.task.id)


def test_tasks_and_sources_come_back_whole():
    task, text = small_task(), "'; DROP TABLE attempts; -- \ud800 µ\r\n"
    Ledger().add(
        attempt := Attempt("compile", source=text, id="a", task=task.id, run="r", language="cpp")
    )
    assert Ledger().attempt("a") == attempt and Ledger().task(task.id).inputs == task.inputs


def tree(*rows):
    """Each row is a name, its parent, its direction, and its time or state."""
    found = {}
    for number, (name, parent, direction, outcome) in enumerate(rows):
        state, ms = (outcome, None) if isinstance(outcome, str) else ("correct", outcome)
        place = {"id": name, "parent": parent, "round": number, "direction": direction}
        found[name] = Attempt(state, ms=ms, task="t", run="r", language="cpp", **place)
    return found


def test_scores_follow_the_formula():
    known = tree(
        ("s", None, None, 1.0),
        ("a", "s", "fusion", "compile"),
        ("b", "a", "fusion", 0.5),
        ("c", "b", "access", 0.1),
        ("d", "b", "reuse", "mismatch"),
    )
    found = directions.scores(known, replace(known["b"], bottleneck="launches"))
    novelty = 0.2 * math.sqrt(math.log(4) / 2)
    assert found["fusion"] == pytest.approx(2 * math.log(2) / 2 + 0.3 + novelty)
    assert found["access"] == pytest.approx(0.5 + (1 + 2 * 0.5) / 3 + novelty)
    assert found["reuse"] == pytest.approx(-0.1 + (-0.2 - 2 * 0.1) / 3 + novelty)
    assert found["boundaries"] == pytest.approx(0.2 * math.sqrt(math.log(4)))


def test_memory_carries_a_direction_to_another_run_but_not_from_a_study():
    def writer(prompt):
        return kernel(
            0.3 if directions.DIRECTIONS["access"].meaning in prompt else "mismatch",
            len(chat.calls),
        )

    chat, switches = ScriptedChat(writer=writer), Switches(directions=True, repairs=0)
    studied = scripted_loop(chat, switches, run="study", is_study=True).rounds(3)
    assert {each.direction for each in studied[1:]} == {"algorithm"}
    first = scripted_loop(chat, switches).rounds(3)
    assert [each.direction for each in first[1:]] == ["algorithm", "fusion", "access"]
    assert scripted_loop(chat, switches, run="later").rounds(1)[1].direction == "access"


def test_a_parent_that_has_been_expanded_often_gives_way():
    rows = [("s", None, None, 4.0), ("a", "s", None, 1.0), ("b", "s", None, 1.1)]
    assert most_promising([*tree(*rows).values()]).id in ("s", "a")
    rows += [(f"c{n}", "a", None, 3.0) for n in range(4)]
    assert most_promising([*tree(*rows).values()]).id == "b"
