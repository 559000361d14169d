"""The walk over schedules. Times come from a made-up card, except in the test on a GPU."""

import json
import math
import re
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from typer.testing import CliRunner

from benchmarks import lineages as benchmark
from benchmarks.request import Request
from kernelwright.agents import form
from kernelwright.agents.ledger import Ledger
from kernelwright.agents.lineages import regions
from kernelwright.agents.lineages.fragments import GAP, MOST_LINES, code_of, fragment
from kernelwright.agents.lineages.mechanisms import mechanism_in
from kernelwright.agents.lineages.record import SHIPPED, lineages_in, stored_folder
from kernelwright.agents.lineages.removals import MECHANISMS, Removals, mechanisms_of, without
from kernelwright.agents.lineages.rungs import Compiling, Measuring
from kernelwright.agents.lineages.schedules import walk
from kernelwright.agents.skills import library
from kernelwright.agents.skills.library import Library
from kernelwright.base.errors import BadInput, IllegalSchedule, KernelwrightError
from kernelwright.base.target import Target
from kernelwright.cli.main import app
from kernelwright.compiler.schedule.schedule import STEP_NAMES, Schedule, validate
from kernelwright.judge.workers import Worker
from kernelwright.search import lab
from kernelwright.search.candidates import candidate_named
from kernelwright.search.workshop import Workshop

CPU, CARD = torch.device("cpu"), Target.named("sm_90")
LINEAR = "tile(128,128,64) warps(8) pipeline(3) swap tma"
PROBLEM = """\
import torch

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.small, self.large = torch.nn.Linear(64, 32), torch.nn.Linear(64, 256)

    def forward(self, x):
        return self.small(x).tanh(), self.large(x + 1).relu()

def get_inputs():
    return [torch.randn(64, 64)]

def get_init_inputs():
    return []
"""


@pytest.fixture(scope="module")
def linear():
    return benchmark.region_of(benchmark.PROBLEMS["linear-gelu"], CPU)


@pytest.fixture
def card(monkeypatch):
    """The real lab around a made-up card, on which each mechanism halves the time."""
    card = SimpleNamespace(timed=[], verified=[], is_wrong=lambda schedule: False)
    card.ms = lambda schedule: 0.5 ** len(mechanisms_of(schedule))

    def call(_, step, timeout, program, **given):
        schedule = Schedule.parse(re.search(r"Schedule: (.*)", program["launcher"])[1])
        if step == "time_program":
            card.timed.append(schedule)
            return card.ms(schedule), 0
        if step == "verify_program":
            card.verified.append(schedule)
            return "a made-up mismatch" if card.is_wrong(schedule) else None
        return None

    monkeypatch.setattr(Worker, "start", lambda _: None)
    monkeypatch.setattr(Worker, "call", call)
    monkeypatch.setattr(lab, "measured_target", lambda _: CARD)
    with Workshop(3) as workshop:
        settler = Measuring(lab.Lab(CPU, benchmark.SETTINGS, workshop))
        card.walked = lambda region, start=LINEAR: walked(region, start, settler, workshop)
        yield card


def walked(region, start, settler, workshop):
    starts = iter([candidate_named(region, start)])
    return workshop.interleaved([walk("test", Removals(region, settler.target), settler, starts)])[
        0
    ]


def steps_of(lineage):
    return [mechanisms_of(Schedule.parse(rung.kernel)) for rung in lineage.chain]


def invoke(*arguments):
    return CliRunner().invoke(app, ["lineage", *map(str, arguments)])


def test_every_step_is_a_number_or_a_mechanism_with_a_text():
    assert {*STEP_NAMES} - {*MECHANISMS} == {"tile", "warps", "sweep"}
    for step in MECHANISMS:
        schedule = Schedule(halo=64 * (step in ("halo", "staged")), direct=step == "direct")
        assert mechanism_in(schedule, step)[1].steps


def test_each_step_is_undone_whole_and_measured_once(card, linear):
    gains = {"tma": 1.0, "swap": 1.5, "pipeline": 2.0, "recompute": 1.0}
    card.ms = lambda schedule: 6 / math.prod(gains[step] for step in mechanisms_of(schedule))
    found = card.walked(linear, f"{LINEAR} recompute")  # which changes nothing without a reduction
    assert steps_of(found)[1:] == [["swap", "pipeline"], ["pipeline"], []]
    assert [(s.name, s.effect.speedup, s.is_usable) for s in found.skills] == [
        ("step-pipeline", 2.0, True),
        ("step-swap", 1.5, True),
        ("step-tma-in-test", 1.0, False),
    ]
    assert (found.evidence, found.speedup, found.skills[0].effect.card) == ("measured", 3, "sm_90")
    assert card.verified == [Schedule.parse(rung.kernel) for rung in found.chain]
    assert re.search(r"^\+.*_boxes\.load", found.skills[2].body, re.M)
    assert re.search(r"^-.*tl\.load", found.skills[2].body, re.M)
    timed = len(card.timed)
    assert card.walked(linear, f"{LINEAR} recompute") == found
    assert len(card.timed) == timed


def test_a_tile_that_no_longer_fits_does_not_count_as_an_effect(card, linear):
    own = Schedule.parse(LINEAR)
    card.ms = lambda s: 9.0 if not s.tma and (s.tile, s.warps) == (own.tile, own.warps) else 1.0
    found = card.walked(linear)
    assert without(own, "tma") in card.timed
    assert found.skills[-1].effect.speedup == 1.0
    assert not re.search(r"^[+-].*tl\.zeros", found.skills[-1].body, re.M)  # no change of tile


def test_a_wrong_kernel_never_joins_the_chain(card, linear):
    card.is_wrong = lambda schedule: not schedule.swap
    found = card.walked(linear)
    assert steps_of(found) == [["tma", "swap", "pipeline"], ["swap", "pipeline"], ["swap"]]
    assert found.ended == "no kernel without swap is legal and right"
    assert card.walked(linear, "tile(64,64,64)") is None


def test_only_gains_reach_writers_even_past_a_shipped_twin_without_one(card, linear, monkeypatch):
    card.ms = lambda schedule: 0.5 ** (schedule.swap + schedule.tma)
    found = card.walked(linear)
    twin = replace(found.skills[1], name="shipped-swap", status="proposed", effect=None)
    monkeypatch.setattr(library, "shipped", lambda: {twin.name: twin})
    regions.keep(found)
    assert {s.name: s.effect.speedup for s in Library(Ledger()).all() if s.is_usable} == {
        "shipped-swap": 2.0,
        "step-tma": 2.0,
    }
    assert lineages_in(stored_folder()) == [found]


def test_the_benchmark_writes_measured_lineages_and_its_page(card, monkeypatch, tmp_path):
    with pytest.raises(BadInput, match="on a GPU"):
        benchmark.measure(Request("cpu"))
    monkeypatch.setattr(Target, "of", lambda _: CARD)
    monkeypatch.setattr(benchmark, "SHIPPED", tmp_path)
    problems = {name: benchmark.PROBLEMS[name] for name in ("conv-relu", "depthwise")}
    monkeypatch.setattr(benchmark, "PROBLEMS", problems)
    with pytest.raises(KernelwrightError, match="depthwise: it has no measured lineage"):
        benchmark.measure(Request("cpu", only=("conv*",)))
    result = benchmark.measure(Request("cpu", only=("depthwise",)))
    assert benchmark.headline(result) == "8 of 8 steps gain, in 2 of 2 kernels"
    page = benchmark.section([result | {"device": "", "software": {}, "commit": ""}])
    assert "| conv-relu | 0.0625 | 16.00x | pipeline 2.00x, halo 2.00x, halo-persistent" in "".join(
        page
    )
    halo, direct = (
        {s.name: s.prerequisites for s in each.skills} for each in lineages_in(tmp_path)
    )
    assert (halo["step-halo"], halo["step-halo-staged"]) == (("step-pipeline",), ("step-halo",))
    assert direct["step-direct-merge"] == ("step-direct",)


@pytest.mark.parametrize("name", benchmark.PROBLEMS)
def test_a_shipped_lineage_is_one_that_the_generator_can_still_walk(name):
    [lineage] = (each for each in lineages_in(SHIPPED) if each.name == name)
    region, cards = benchmark.region_of(benchmark.PROBLEMS[name], CPU), lineage.skills[::-1]
    schedules = [Schedule.parse(rung.kernel) for rung in lineage.chain]
    assert len({code_of(region, each) for each in schedules}) == len(cards) + 1 > 3
    assert steps_of(lineage)[-1] == []
    form.declared(code_of(region, schedules[0]))  # so a writer may start from it
    removals = Removals(region, CARD)
    for at, skill in enumerate(cards):
        own = mechanisms_of(removals.in_effect(schedules[at]))
        [step] = (each for each in own if each not in steps_of(lineage)[at + 1])
        said = mechanism_in(schedules[at], step)[1]
        assert skill.body.startswith(said.steps)
        assert re.search(rf"^[+-].*({said.mark})", skill.body, re.M)
        assert (skill.effect is None) == (lineage.evidence != "measured")
        assert skill.is_usable == bool(skill.effect and skill.effect.speedup > 1.02)


@pytest.mark.parametrize("step", ["halo", "staged", "pack_input"])
def test_the_validator_refuses_a_step_without_its_prerequisite(step):
    computation = benchmark.region_of(benchmark.PROBLEMS["conv-relu"], CPU).computation
    schedule = Schedule.parse(f"tile(256,128,16) warps(8) halo(128) {step * (step != 'halo')}")
    validate(schedule, computation)
    [needed] = mechanism_in(schedule, step)[1].needs
    assert MECHANISMS.index(step) < MECHANISMS.index(needed)
    with pytest.raises(IllegalSchedule):
        validate(without(schedule, needed), computation)


def test_a_long_fragment_is_cut_around_its_mark():
    assert fragment("a\nb\nc\nd", "a\nloop:\n  b\n  c\n  d") == " a\n+loop:\n   b"
    lines = fragment("", "\n".join(f"line {n}" for n in range(200)), "line 150").splitlines()
    assert "+line 150" in lines and lines[0] == lines[-1] == GAP and len(lines) == MOST_LINES + 2


def test_without_a_card_a_flawed_kernel_is_dropped_and_none_gets_a_time(card, linear):
    card.is_wrong = lambda schedule: not schedule.tma
    with Workshop(2) as shop:
        found = walked(linear, LINEAR, Compiling(CARD, benchmark.SETTINGS, shop), shop)
    assert steps_of(found)[-1] == ["tma"] and not card.timed
    assert {(rung.evidence, rung.ms) for rung in found.chain} == {("interpreted", None)}
    assert {(skill.effect, skill.is_usable) for skill in found.skills} == {(None, False)}


def test_the_command_walks_the_heaviest_region_and_lists_it(card, tmp_path):
    (problem := tmp_path / "two.py").write_text(PROBLEM)
    result = invoke(problem, "--device", "cpu", "--regions", 1, "--json")
    [found] = json.loads(result.stdout)["lineages"]
    assert found["evidence"] == "compiled" and "[256, 64]" in found["region"]
    listed = json.loads(invoke("--list", "--json").stdout)
    assert listed["stored"] == [found] and len(listed["shipped"]) >= 5
    assert "not measured, not offered" in invoke("--show", found["name"]).stdout
    (stored_folder() / "broken.json").write_text("[]")
    assert "broken.json must hold a JSON object" in invoke("--list").stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give one of"),
        (["a.py", "--list"], "give one of"),
        (["--kernel", "a.py"], "go together"),
        (["a.py", "--llm", "m"], "go together"),
        (["a.py", "--budget", "-1"], "budget"),
        (["--show", "nothing"], "no lineage 'nothing'"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    result = invoke(*arguments)
    assert result.exit_code == 2 and message in result.stderr


@pytest.mark.gpu
def test_on_a_card_every_kernel_is_verified_and_timed(tmp_path):
    (problem := tmp_path / "two.py").write_text(PROBLEM)
    [found] = regions.lineages_of(problem, torch.device("cuda:0"), None, 1, budget=5)
    assert found.evidence == "measured" and steps_of(found)[-1] == [] and found.skills
    assert all(skill.effect.card == torch.cuda.get_device_name(0) for skill in found.skills)
