"""The walk with a model. Every reply here is scripted, and every time is made up."""

import itertools
import json

import pytest
from typer.testing import CliRunner

from kernelwright.agents import form
from kernelwright.agents.chat import CapReached
from kernelwright.agents.evaluator import Evaluator
from kernelwright.agents.ledger import Ledger
from kernelwright.agents.lineages.expert import MOST_STEPS, REMOVE, ExpertWalk
from kernelwright.agents.lineages.record import lineages_in, stored_folder
from kernelwright.agents.skills.library import Library
from kernelwright.base.errors import BadInput
from kernelwright.cli.main import app
from tests.agents.server import serving
from tests.agents.support import ScriptedChat, ScriptedEvaluator, kernel, small_task

EXPERT = form.code_in(kernel(1.0, "expert"))
CATEGORIES = "data_types", "layout", "storage", "pipeline", "hardware"


def card(name):
    said = {"name": name, "description": f"Apply {name}.", "direction": "reuse", "tags": []}
    needs = dict.fromkeys(CATEGORIES, "No requirement.")
    return json.dumps([said | {"preconditions": needs, "body": f"The {name} way, {name} only."}])


def writer(removals, recovered=None):
    """With a card named in ``recovered``, it writes a kernel of that time. Otherwise a slow one."""
    removals = iter(removals)

    def reply(prompt):
        if REMOVE in prompt:
            if isinstance(scripted := next(removals), Exception):
                raise scripted
            return scripted
        return kernel(next((ms for n, ms in (recovered or {}).items() if f"## {n}" in prompt), 50))

    return reply


def walked(chat, source=EXPERT):
    return ExpertWalk(small_task(), source, "expert.py", chat, ScriptedEvaluator(), "m").lineage()


def offered():
    return {each.name for each in Library(Ledger()).usable() if "expert.py" in each.provenance}


def test_a_card_is_offered_only_if_a_fresh_writer_recovers_the_speed():
    removals = [kernel(2.0), kernel(4.0), kernel(8.0), kernel(7.0), kernel(7.0)]
    recovered = {"wide": 1.11, "vague": 2.23, "tiled": 4.0, "useless": 0.1}
    cards = [*map(card, recovered)]
    chat = ScriptedChat(writer=writer(removals, recovered), teacher=["no card", *cards])
    found = walked(chat)
    assert [rung.ms for rung in found.chain] == [1.0, 2.0, 4.0, 8.0, 7.0]
    assert [(s.name, s.status, s.effect.speedup) for s in found.skills] == [
        ("useless", "proposed", 7 / 8),
        ("tiled", "verified", 2.0),
        ("vague", "proposed", 2.0),
        ("wide", "verified", 2.0),
    ]
    assert offered() == {"wide", "tiled"} and found.skills[-1].prerequisites == ("tiled",)
    assert found.ended == "the model found nothing more to remove"
    assert "-OUTCOME = 2.0\n+OUTCOME = 1.0" in found.skills[-1].body
    replays = [prompt for prompt in chat.prompts("writer") if "## wide" in prompt]
    assert replays and not any(EXPERT.strip() in prompt for prompt in replays)
    assert Ledger().ranked(small_task().id) == []  # a study's kernels never win
    calls = len(chat.calls)
    assert walked(chat).chain == found.chain and len(chat.calls) == calls


def test_a_step_has_two_retries_which_hear_of_the_failure():
    removals = [kernel("mismatch"), "", kernel(2.0), *[kernel("compile")] * 3]
    chat = ScriptedChat(writer=writer(removals), teacher=lambda _: "")
    found = walked(chat)
    assert [rung.ms for rung in found.chain] == [1.0, 2.0] and found.skills == ()
    assert found.ended == "3 tries gave no simpler kernel that is right"
    assert "a mismatch fault" in chat.prompts("writer")[1] and EXPERT in chat.prompts("writer")[1]


def test_other_numbers_are_no_step():
    tuned = "BLOCK = {0}\nPARAMETERS = {{'BLOCK': [{0}]}}\n" + EXPERT
    chat = ScriptedChat(writer=[f"```python\n# smaller\n{tuned.format(64)}```"])
    found = walked(chat, tuned.format(128))
    assert len(found.chain) == 1 and "nothing more" in found.ended


def test_a_walk_has_an_end_and_its_cards_have_names_of_their_own():
    endless = (kernel(1.0, tag) for tag in itertools.count())
    found = walked(ScriptedChat(writer=writer(endless), teacher=lambda _: card("same")))
    assert len({skill.name for skill in found.skills}) == MOST_STEPS == len(found.chain) - 1


def test_a_cap_keeps_the_steps_so_far_and_offers_none():
    removals = [kernel(2.0), CapReached("no tokens are left")]
    found = walked(ScriptedChat(writer=writer(removals), teacher=[card("wide")]))
    assert [skill.status for skill in found.skills] == ["proposed"] and not offered()
    assert "no tokens are left" in found.ended


def test_a_wrong_expert_is_refused_before_any_call():
    with pytest.raises(BadInput, match="a mismatch fault"):
        walked(ScriptedChat(), form.code_in(kernel("mismatch")))


def test_the_command_walks_through_an_endpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(
        Evaluator, "evaluate", lambda _, *given: ScriptedEvaluator().evaluate(*given)
    )
    (path := tmp_path / "expert.py").write_text(EXPERT)
    write = writer([kernel(3.0), kernel(3.0)], {"wide": 1.0})
    with serving(lambda r: card("wide") if "JSON list" in r.system else write(r.prompt)) as server:
        given = ["lineage", "--task", small_task().id, "--llm", "scripted", "--llm-url", server.url]
        result = CliRunner().invoke(app, [*given, "--kernel", str(path)])
        missing = CliRunner().invoke(app, [*given, "--kernel", str(tmp_path / "missing.py")])
    assert "+ wide: 3.00x\n" in result.stdout
    assert [each.speedup for each in lineages_in(stored_folder())] == [3.0]
    assert missing.exit_code == 2 and "cannot read" in missing.stderr
