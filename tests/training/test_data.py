import json
import os
import random
from collections import Counter
from dataclasses import asdict, replace

import pytest
import torch

from kernelwright.agents import form, prompts
from kernelwright.agents.ledger import Ledger
from kernelwright.agents.settings import Switches
from kernelwright.agents.skills import summaries
from kernelwright.agents.skills.library import Library
from kernelwright.agents.skills.skill import Skill
from kernelwright.agents.task import Task
from kernelwright.base.errors import BadInput
from kernelwright.base.target import Target
from kernelwright.compiler.graph.builder import operation
from kernelwright.compiler.graph.capture import to_aten
from kernelwright.training import records
from kernelwright.training.config import Data
from kernelwright.training.data import solving
from kernelwright.training.data.diversity import Diversity
from kernelwright.training.data.drawing import OPERATORS, Drawn
from kernelwright.training.data.exclusion import Exclusion, Trace
from kernelwright.training.data.programs import program_in, program_of
from kernelwright.training.recipes import run
from kernelwright.training.records import Chat
from tests.agents.support import ScriptedChat, kernel, scripted_loop, small_task

SEEDS = int(os.environ.get("KERNELWRIGHT_TEST_SEEDS", 1))
NOTHING_DRAWN = {"single": 0, "chains": 0, "graphs": 0, "device": "cpu"}
PROBLEM = """\
import torch

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear({0}, 100_000)
        {1}

    def forward(self, x):
        return self.layer(x).relu_().flatten()

def get_inputs():
    return [torch.randn(64, {0})]
"""


def solved(seed, family, level, device):
    card = Target.of(device) if device.type == "cuda" else Target.named("sm_90")
    with torch.enable_grad():  # which a worker turns off for good
        return solving.solved(str(seed), family, level, 600, asdict(card), str(device))


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("level", OPERATORS)
@pytest.mark.parametrize("family", ["pointwise", "rows", "products"])
def test_the_generator_solves_a_random_task(family, level, seed, device):
    draws = (solved(f"{family}{level}{seed}/{n}", family, level, device) for n in range(5))
    found = next(each for each in draws if each.get("dropped") != "unstable or constant")
    task, source = Task(**found["task"]), found["source"]
    assert form.language_of(source) == "triton" and task.key[:6] not in source
    assert OPERATORS[level][0] <= len(task.operations) or family == "products"
    assert "time to beat" not in prompts.task_text(task)


def test_a_wrong_solution_or_a_constant_task_is_dropped(monkeypatch):
    module, cpu = solving.Plain.module, torch.device("cpu")
    monkeypatch.setattr(
        solving.Plain, "module", lambda s: module(s).replace("at < c", "at + 1 < c")
    )
    assert solved(0, "pointwise", "single", cpu) == {"dropped": "not verified"}
    for useless in (
        lambda _, x, *others: (-x.abs()).relu(),
        lambda _, x, *others: (x * 1000).exp(),
        lambda _, x, *others: (x - x.mean(-1, keepdim=True)).sum(-1),  # rounding noise alone
    ):
        monkeypatch.setattr(Drawn, "forward", useless)
        assert solved(0, "rows", "single", cpu) == {"dropped": "unstable or constant"}


@pytest.mark.parametrize("family", ["pointwise", "rows", "products"])
def test_every_drawn_program_runs_and_repeats(family):
    for seed in range(60):
        level = [*OPERATORS][seed % 3]
        one, other = (Drawn(family, level, 300, random.Random(seed)) for _ in range(2))
        inputs = [torch.randn(shape) for shape in one.shapes]
        assert one(*inputs).equal(other(*inputs))


@pytest.mark.parametrize("family", ["pointwise", "rows", "products"])
def test_a_problem_has_the_program_of_its_task(family):
    for seed in range(4):
        drawn = Drawn(family, "graph", 300, random.Random(seed))
        inputs = [torch.randn(shape) for shape in drawn.shapes]
        with torch.inference_mode(), Trace() as trace:
            drawn(*inputs)
        nodes = to_aten(drawn, inputs).graph.nodes
        assert program_of(trace.operations) == program_of(filter(None, map(operation, nodes)))


def test_sizes_constants_and_order_make_no_new_program():
    one = "a = aten.mul.Tensor(x, 2)\nb = aten.view.default(a, [4])\nc = aten.relu_.default(b)"
    assert (
        program_in(one) == program_in("aten.relu.default(x)\naten.mul.Scalar(a, 3)") == "mul relu"
    )


def test_near_twins_and_surplus_chats_are_dropped():
    diversity = Diversity(Data(out=None, exclude=(), per_program=2, per_skill=1))
    words = [f"w{number}" for number in range(400)]

    def objection(start, program="a", **more):
        messages = [("system", "rules " * 999), ("assistant", " ".join(words[start : start + 104]))]
        return diversity.objection(Chat(program=program, messages=messages, **more))

    # 92 and 91 of their 100 runs of five words are shared: 0.852 and 0.835.
    assert [objection(0), objection(8), objection(9)] == [None, "too similar", None]
    assert objection(200) == "enough of its program"
    assert [objection(0, each, skills=["s"]) for each in "bc"] == [None, "enough of its skill"]


def test_a_problem_is_kept_out_whole_and_in_pieces(tmp_path):
    (level := tmp_path / "a set" / "level 1").mkdir(parents=True)
    (level / "huge.py").write_text(PROBLEM.format(10**6, ""))
    (level / "eager.py").write_text(PROBLEM.format(3, "self.n = torch.ones(()).item()"))
    exclusion = Exclusion([level.parent])
    assert exclusion.holds("linear relu", [(2, 3), (5, 3)])
    assert exclusion.holds("linear", [(64, 10**6), (100_000, 10**6)])
    assert exclusion.holds("tanh", [], "huge")
    assert not exclusion.holds("linear", [(2, 3), (5, 3)])
    assert not exclusion.holds("tanh", [(64, 3)])
    with pytest.raises(BadInput, match="is no problem file"):
        Exclusion([tmp_path / "missing"])


def test_a_problem_with_a_lone_input_can_be_excluded(tmp_path):
    text = PROBLEM.format(3, "").replace("[torch.randn(64, 3)]", "torch.randn(64, 3)")
    (tmp_path / "lone.py").write_text(text)
    assert Exclusion([tmp_path]).holds("linear", [(64, 3)])


def in_triton(outcome):
    return kernel(outcome).replace("OUTCOME", "MARK = 'triton.jit'\nOUTCOME")


def test_the_store_gives_turns_selections_summaries_and_forecasts(tmp_path):
    chat = ScriptedChat(writer=[*map(in_triton, ("mismatch", 0.9, 0.5, 0.7)), kernel(0.1)])
    loop = scripted_loop(chat, Switches(skills="bm25"), small_task(capability=90))
    start, _, repaired, faster, *_ = replace(loop, language="triton").rounds(5)
    evidence = {"attempts": (start.id, faster.id), "confirmed_on": (loop.task.id,)}
    said = {"name": "learnt", "description": "It helps.", "direction": "reuse", "body": "Do so."}
    Library(Ledger()).add(Skill(**said, status="verified", **evidence))
    summary = run(Data(out=tmp_path, exclude=(), **NOTHING_DRAWN))
    assert summary["tasks"]["kinds"] == {"store": 1}
    chats = {each.kind: each.messages for each in records.read_chats(tmp_path / records.CHATS)}
    assert summary["chats"]["kinds"] == dict.fromkeys(
        ("summarize", "repair", "optimize", "select"), 1
    )
    assert form.code_in(chats["repair"][2][1]) == repaired.source
    assert "a mismatch fault" not in chats["optimize"][1][1]
    assert chats["repair"][1][1].endswith(prompts.REPAIR) and "of mismatch" in chats["repair"][1][1]
    assert all(f"## {name}" in chats["optimize"][1][1] for name in faster.skills)
    assert chats["select"][2][1].split() == faster.skills
    assert all(f"- {name}:" in chats["select"][1][1] for name in faster.skills)
    assert [each.name for each in summaries.skills_in(chats["summarize"][2][1], "triton")] == [
        "learnt"
    ]
    questions = records.read_questions(tmp_path / records.FORECASTS)
    assert [each.speedup for each in questions] == pytest.approx([1.8, 5 / 7, 5])


def test_steps_become_chats_unless_their_problem_is_excluded(tmp_path):
    step = {"format": 1, "device": "H100", "state": "warps(4)", "next_state": "warps(8)"}
    step |= {"action": "warps(8)", "reasoning": "More warps.", "program": "mine", "speedup": None}
    step |= {"region": "# x: float32[7, 9], strides (9, 1)\ny = aten.linear.default(x, x)"}
    piece = step["region"].replace("7, 9", "64, 3")
    lines = [step, step | {"speedup": 1.5}, step | {"program": "theirs"}, step | {"region": piece}]
    (tmp_path / "train.jsonl").write_text("\n".join(map(json.dumps, lines)))
    (problem := tmp_path / "theirs.py").write_text(PROBLEM.format(3, ""))
    config = Data(out=tmp_path / "out", exclude=(problem,), steps=tmp_path, **NOTHING_DRAWN)
    assert run(config)["dropped"] == {"excluded": 2}
    explained, recommended = records.read_chats(config.out / records.CHATS)
    assert explained.messages[2][1].endswith("The schedule becomes: warps(8)")
    assert recommended.messages[2][1] == "More warps.\nThe step: warps(8)"


def test_workers_write_pairs_that_the_judge_accepts(tmp_path, device, graders):
    counts = {"single": 1, "chains": 2, "graphs": 3}
    config = Data(out=tmp_path / "out", exclude=(), device=str(device), **counts)
    assert run(config)["dropped"] == {}
    exercises = records.read_exercises(config.out / records.TASKS)
    chats = records.read_chats(config.out / records.CHATS)
    assert [each.kind for each in chats] == ["single", *["chain"] * 2, *["graph"] * 3]
    assert [each.program for each in chats] == [each.program for each in exercises]
    pairs = [
        (e.task, form.code_in(c.messages[2][1])) for e, c in zip(exercises, chats, strict=True)
    ]
    grades = graders(device).grades(pairs[3:])  # one of each family
    assert Counter(each.state for each in grades) == {"correct": 3}, grades


def test_a_users_own_records_are_not_replaced(data):
    with pytest.raises(BadInput, match="holds records that were not written here"):
        run(Data(out=data, exclude=(), **NOTHING_DRAWN))
