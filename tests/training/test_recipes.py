"""What each reinforcement recipe makes of scripted replies."""

import json
import random
from dataclasses import replace

import pytest
from pytest import approx

from kernelwright.agents.ledger import Ledger
from kernelwright.agents.skills import summaries
from kernelwright.agents.skills.library import Library
from kernelwright.agents.skills.skill import Skill
from kernelwright.base.errors import BadInput
from kernelwright.training.config import DaVinci, MusaCoder
from kernelwright.training.grading import Grade
from kernelwright.training.records import Exercise
from kernelwright.training.reinforce import musacoder
from kernelwright.training.reinforce.davinci import ThreeRoles, is_clear_gain
from kernelwright.training.reinforce.library import Skills
from kernelwright.training.reinforce.loop import batch_at
from tests.training.support import ScriptedCourse, ScriptedPolicy, task_number

NOWHERE = {"out": None, "model": "", "data": None, "steps": 1}


def skill(name, body=None):
    return Skill(name=name, description=f"On {name}.", direction="access", body=body or name * 3)


def of_role(rows, role, key):
    return [getattr(row, key) for row in rows if row.role == role]


def three_roles(policy, skills=(), **settings):
    recipe = ThreeRoles(DaVinci(**NOWHERE, **settings), policy, ScriptedCourse(), Skills(skills))
    return recipe, recipe.rows([Exercise(program="a", task=task_number(0))], "0")


def test_each_role_has_its_own_reward_and_baseline(tmp_path):
    proposals = [skill("wide"), skill("wider"), skill("idle"), skill("lazy", "Call cuBLAS.")]
    policy = ScriptedPolicy(
        select=["tiles", "neither"],
        turn0=["1.0", "runtime", "no_code"],
        turn1=["2.0", "1.0", "compile"],
        summarize=[*map(summaries.answer_of, proposals), "prose"],
        verify=["1.5", "3.0", "1.1"],
    )
    settings = {"selections": 2, "rollouts": 1, "turns": 2, "summaries": 5}
    recipe, rows = three_roles(policy, [skill("tiles"), skill("stages")], **settings)
    assert ["## tiles" in each for each in policy.asked["turn0"]] == [True, False, False]
    improve, repair, again = policy.asked["turn1"]
    assert "# 1.0" in improve and "faster" in improve and "Repair" in repair
    assert again == policy.asked["turn0"][2]
    assert all("## tiles" in each and "# 2.0" not in each for each in policy.asked["verify"])

    assert of_role(rows, "writer", "reward") == [1.5, 2, 0, 1.5, 0, 0]
    unscaled, lengths = [2.75, 1.25, -0.25, 0.5, -2.5, -1.75], [3, 3, 7, 3, 7, 7]
    size = sum(abs(a) * n for a, n in zip(unscaled, lengths, strict=True)) / sum(lengths)
    assert of_role(rows, "writer", "advantage") == approx([each / size for each in unscaled])
    assert of_role(rows, "selector", "reward") == [2, 1.5]
    assert of_role(rows, "selector", "advantage") == approx([0.15, -0.15])
    assert of_role(rows, "summarizer", "reward") == [1.5, 3, 0, 0, 0]
    assert of_role(rows, "summarizer", "advantage")[:3] == approx([0.375, 1.3125, -0.5625])
    assert {row.notes["library"] for row in rows} == {2}

    [learned] = recipe.skills.all[2:]
    assert (learned.name, learned.status, learned.effect.speedup) == ("wider", "verified", 3)
    recipe.restore(json.loads(json.dumps(recipe.state())))
    recipe.save(tmp_path)
    assert Skills.starting(replace(recipe.config, model=str(tmp_path))).all[2:] == [learned]
    assert Library(Ledger()).named("wider").is_usable


def test_lost_rollouts_and_trivial_kernels_do_not_count():
    policy = ScriptedPolicy(turn0=["unjudged", "1.0 0.2", "mismatch"], turn1=["1.0 0.9", "runtime"])
    _, rows = three_roles(policy, rollouts=3, turns=2)
    assert of_role(rows, "writer", "reward") == approx([1.1, 1.45, 0, 0])
    assert [row.counts for row in rows] == [False, True, True, True]
    assert rows[0].advantage == approx(-rows[2].advantage)


def test_a_prompt_that_is_too_long_becomes_the_task_alone():
    policy = ScriptedPolicy(select=["tiles"], turn0=["compile"] * 2)
    three_roles(policy, [skill("tiles", "too long")], selections=1, rollouts=1, turns=1)
    assert len({*policy.asked["turn0"]}) == 1


@pytest.mark.parametrize(
    ("first", "later", "is_gain"),
    [
        *[("1.0", "1.2", True), ("1.0", "1.19", False), ("0.5", "1.1", False)],
        *[("2.0", "2.3", False), ("mismatch", "9.0", False), ("1.0", "compile", False)],
        *[("mismatch", "correct", True), ("correct", "correct", False)],
    ],
)
def test_what_is_worth_a_summary(first, later, is_gain):
    assert is_clear_gain(*ScriptedCourse().grades([(None, first), (None, later)])) == is_gain


@pytest.mark.parametrize(
    ("skills", "message"),
    [
        ([{"name": "a"}], "skills.0.description is missing"),
        (
            [{"name": "a", "description": "b", "body": "c", "direction": "up"}],
            "the direction of .a.",
        ),
        ([{"name": "a", "description": "b", "body": "c", "direction": "reuse"}] * 2, "1.name is"),
    ],
)
def test_a_bad_library_is_refused_by_name(skills, message, tmp_path):
    (path := tmp_path / "skills.json").write_text(json.dumps({"format": 1, "skills": skills}))
    with pytest.raises(BadInput, match=message):
        Skills.starting(DaVinci(**NOWHERE, skills=path))


def test_only_first_turns_are_trained_and_later_ones_shape_their_reward():
    policy = ScriptedPolicy(
        turn0=["1.4", "compile", "runtime", "unjudged"], turn1=["1.4", "no_code"], turn2=["compile"]
    )
    recipe = musacoder.Verified(MusaCoder(**NOWHERE, group=4), policy, ScriptedCourse())
    rows = recipe.rows([Exercise(program="a", task=task_number(0))], "0")
    assert [row.sample.text for row in rows] == ["1.4", "compile", "runtime"]
    assert [row.reward for row in rows] == approx([1.35, -0.37, -1])
    assert rows[0].advantage > 0 > rows[1].advantage > rows[2].advantage
    assert "# runtime" in policy.asked["turn2"][0] and not recipe.buffer.waiting


def test_a_group_that_all_fails_returns_twice_as_a_repair():
    policy = ScriptedPolicy(turn0=["compile", "mismatch", "no_code"])
    config = MusaCoder(**NOWHERE, group=3, turns=1, retry=1.0)
    recipe, replays = musacoder.Verified(config, policy, ScriptedCourse()), []
    for number in range(4):
        rows = recipe.rows([Exercise(program="a", task=task_number(number))], "0")
        assert [row.advantage for row in rows] == [0, 0, 0]
        replays.append(rows[0].notes["replays"])
        assert ("# mismatch" in policy.asked["turn0"][0]) == bool(replays[-1])
        state = json.loads(json.dumps(recipe.state()))
        (recipe := musacoder.Verified(config, policy, ScriptedCourse())).restore(state)
    assert replays == [0, 1, 2, 0]


def test_the_buffer_is_bounded_and_keeps_the_nearest_miss():
    buffer, near = musacoder.RetryBuffer(), Grade("mismatch", passed=0.5)
    for number in range(musacoder.CAPACITY + 3):
        buffer.note(
            musacoder.Start(number), [Grade("mismatch", passed=0.2), near, Grade("runtime")]
        )
    assert len(buffer.waiting) == musacoder.CAPACITY
    assert buffer.instead_of("fresh", 0.0, random.Random(0)).task == "fresh"
    assert buffer.instead_of("fresh", 1.0, random.Random(0)) == musacoder.Start(3, near, 1)


@pytest.mark.parametrize("size", [1, 3, 7, 16])
def test_every_pass_takes_each_item_once(size):
    taken = [item for step in range(1, 15) for item in batch_at([*range(7)], step, size, 0)]
    assert sorted(taken[:7]) == sorted(taken[7:14]) == [*range(7)] and taken[:7] != taken[7:14]
