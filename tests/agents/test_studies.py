"""Each study must tell apart scripted models whose true answer is known. None is a real model."""

import itertools
import json
import random
import re
from dataclasses import asdict

import numpy as np
import pytest
from typer.testing import CliRunner

from kernelwright.agents import form
from kernelwright.agents.chat import CapReached, PromptTooLong
from kernelwright.agents.forecasts import Forecast
from kernelwright.agents.ledger import Attempt, Ledger
from kernelwright.agents.studies.calibration import calibration, scores
from kernelwright.agents.studies.feedback_value import _from_scratch, feedback_value
from kernelwright.agents.studies.greediness import FUNCTIONS, greediness, measures
from kernelwright.agents.studies.running import Subject
from kernelwright.agents.studies.size_blindness import dependence, size_blindness, values_in
from kernelwright.cli.main import app
from tests.agents.server import serving
from tests.agents.support import ScriptedChat, ScriptedEvaluator, kernel, small_task


def scripted(**scripts):
    return Subject(ScriptedChat(**scripts), "scripted")


def command(*arguments):
    return CliRunner().invoke(app, ["study", *map(str, arguments)], catch_exceptions=False)


def test_scores_match_a_sum_by_hand():
    forecasts = np.array([[0, 0, 0, 0.7, 0.3, 0, 0, 0], [1, 0, 0, 0, 0, 0, 0, 0]])
    found = scores(forecasts, np.eye(8)[[3, 7]], np.array([3.0, 1.0]))
    assert [row["from"] for row in found.pop("reliability")] == [0.7, 0.9]
    expected = {"accuracy": 0.75, "brier": 0.75 * 0.09 + 0.25, "crps": 0.75 * 0.09 / 7 + 0.25}
    assert found == pytest.approx(expected | {"calibration_error": 0.75 * 0.3 + 0.25})


def record(model, batch, decision, forecast_bin, ms):
    ledger, id = Ledger(), f"{model}/{batch}.{decision}"
    shares = [] if forecast_bin is None else np.eye(8)[forecast_bin].tolist()
    answer = ("sure" if shares else "deferred"), shares, sum(shares), decision
    forecast = Forecast(id, f"{model}/{batch}", model, 1.0, 10, *answer)
    ledger.store.put("forecasts", id, "task", asdict(forecast))
    state = "correct" if ms else "unmeasured" if decision == "rejected" else "mismatch"
    ledger.add(Attempt(state, ms=ms, id=id, task="task", run=model, language="cpp"))


def test_calibration_tells_a_seer_from_a_model_that_rejects_winners():
    assert "No forecasts" in command("calibration").stdout
    for batch in range(30):
        record("seer", batch, "shortlisted", *[(6, 0.3), (1, 3.0)][batch % 2])
    record("blind", 0, "shortlisted", 4, 0.8)
    record("blind", 0, "audited", 1, 0.3)
    record("blind", 0, "rejected", None, None)
    record("blind", 1, "shortlisted", 4, None)
    seer, blind = json.loads(command("calibration", "--json").stdout)["models"].values()
    group = seer["groups"]["all"]
    assert (group["forecast"]["brier"], group["too_few"]) == (0, False)
    assert group["base_rate"]["brier"] == pytest.approx(0.25)
    assert (blind["coverage"], blind["answers"]["deferred"]) == (0.75, 1)
    assert (blind["audited_fastest"], seer["audited_fastest"]) == (1, 0)
    accuracies = [each["forecast"]["accuracy"] for each in blind["groups"].values()]
    assert accuracies == pytest.approx([1, 0, 1 / 11])
    assert calibration(Ledger()).lines[-1].endswith("for: shortlisted, audited, all.")


def history(prompt):
    return [(float(value), json.loads(at)) for at, value in re.findall("(.*) -> (.*)", prompt)]


def test_greediness_tells_a_greedy_model_from_a_uniform_one():
    draw = random.Random(0).uniform

    def greedy(prompt):
        return str([min(5, max(-5, at + draw(-0.3, 0.3))) for at in min(history(prompt))[1]])

    def uniform(prompt):
        return str([draw(-5, 5) for _ in history(prompt)[0][1]])

    near, wide = (
        greediness(scripted(searcher=each), 20, 1).fields["searches"] for each in (greedy, uniform)
    )
    assert [row["dimensions"] for row in near] == [2, 5] * 3
    for stays, roams in zip(near, wide, strict=True):
        assert stays["model"]["greediness"] == 1
        assert max(roams["model"]["greediness"], stays["random"]["greediness"]) <= 0.15
        assert stays["model"]["coverage"] < 0.7 * stays["random"]["coverage"]
        assert roams["model"]["coverage"] == pytest.approx(roams["random"]["coverage"], rel=0.3)
    assert near[0]["beats_random"] > 0.5  # small steps downhill suit a sphere


def test_a_proposal_is_set_against_the_best_point_before_it():
    points = np.array([[0, 0], [4, 4], [-4, 4], [0.5, 0], [5, 5], [0.5, 0.1]])
    found = measures(points, np.array([1, 2, 3, 4, 0, 5.0]))
    assert found == {"greediness": 1 / 3, "coverage": 2 / 36, "best": 0}
    assert all(function(np.zeros((1, 5))) == 0 for function in FUNCTIONS.values())


def test_unusable_points_are_counted_and_not_evaluated():
    replies = ["[nan, 0]", "[1e300, 0]", "[-5.1, 0]", "[1, 2, 3]", "", PromptTooLong(), "[5, -5]"]
    fields, lines = greediness(scripted(searcher=replies * 6), len(replies), 1)
    flat, deep, *_ = fields["searches"]
    assert (flat["evaluations"], flat["unusable"], flat["random"]["coverage"]) == (1, 6, 1 / 36)
    assert (deep["unusable"], deep["model"]) == (7, None)
    assert lines[3].split()[-5:] == ["7", "-", "-", "-", "-"]


def with_block(block, name="BLOCK", more=""):
    declared = f"{more}{name} = {block}\nPARAMETERS = {{{name!r}: [1]}}"
    return f"```python\n{declared}\n\n\ndef run(x):\n    return x\n```"


def size_in(prompt):
    return int(re.search(r"float32\[(\d+)", prompt)[1])


def test_size_blindness_tells_blind_aware_and_erratic_models_apart():
    names, blocks = itertools.cycle(["BLOCK", "BLOCK_SIZE"]), itertools.count()

    def writer(prompt):
        if "softmax" in prompt:  # blind, though it renames things and quotes the size
            return with_block(1024, next(names), f"COLUMNS = {size_in(prompt)}\n")
        if "a @ b" in prompt:  # aware only when it is told
            return with_block(size_in(prompt) if "size matters" in prompt else 64)
        return with_block(next(blocks)) if "size matters" in prompt else "I cannot."

    subject = scripted(writer=writer)
    fields, _ = size_blindness(subject, "triton", 3)
    found = [(row["share"], row["verdict"]) for row in fields["rows"]]
    assert found[:3] == [(1, "no dependence shown")] * 3
    assert found[3:5] == [(1 / 6, "depends on size"), (None, "too little data")]
    assert found[5] == (1 / 18, "no dependence shown")
    assert fields["most_calls"] == len(subject.chat.calls)


def test_the_permutation_test_has_the_exact_answer_of_a_small_case():
    bits, p_value = dependence([(7, (1,)), (7, (1,)), (64, (2,)), (64, (2,))])
    assert (bits, p_value) == pytest.approx((1, 2 / 6), abs=0.04)
    assert values_in(with_block("float('nan')")) is None


def written(outcome, language="cpp"):
    return kernel(
        outcome, {"cpp": "CppKernel(", "cuda": "CudaKernel(", "triton": "triton.jit"}[language]
    )


def test_feedback_improves_the_rounds_of_one_language_and_breaks_those_of_another():
    class ByLanguage(ScriptedChat):
        def ask(self, role, system, *given):
            self.language = "triton" if "Write Triton" in system else "cuda"
            return super().ask(role, system, *given)

    def writer(prompt):
        before = re.search(r"profile report of ([\d.]+)", prompt)
        if chat.language == "triton":
            return written(float(before[1]) / 2 if before else 2.0, "triton")
        return written("mismatch" if "so far" in prompt else 2.0, "cuda")

    chat, task = ByLanguage(writer=writer, analyst=lambda _: "Tile it."), small_task()
    given = ScriptedEvaluator(), task, ["triton", "cuda"], 3, 5
    fields, _ = feedback_value(Subject(chat, "scripted"), *given)
    triton, cuda = fields["languages"].values()
    guided, sampled = triton["arms"].values()
    assert [each["speedup"]["median"] for each in guided["rounds"]] == [0.5, 1, 2]
    assert [each["speedup"]["median"] for each in sampled["rounds"]] == [0.5] * 3
    assert [(arm["measurements"], arm["tokens"]) for arm in (guided, sampled)] == [
        (15, 300),
        (15, 150),
    ]
    assert (triton["verdict"], cuda["verdict"]) == ("feedback helps", "no difference shown")
    assert [each["correct"] for each in cuda["arms"]["feedback"]["rounds"]] == [1, 0, 0]
    assert not Ledger().ranked(task.id)


def test_feedback_counts_no_other_language_and_no_half_of_a_pair():
    subject = scripted(writer=[kernel(0.5), written(2.0), written(0.1), CapReached("the cap")])
    subject.chat.scripts["analyst"] = lambda _: "Tile it."
    fields, lines = feedback_value(subject, ScriptedEvaluator(), small_task(), ["cpp"], 1, 2)
    found = fields["languages"]["cpp"]
    assert lines[0].startswith("PARTIAL. scripted: 1 of 2")
    assert found["arms"]["feedback"]["rounds"] == [{"correct": 0, "speedup": None}]
    assert (found["gain"]["median"], found["verdict"][:15]) == (-0.5, "too little data")
    assert form.declared(_from_scratch(small_task()).start) == ({}, {})


def test_a_command_stops_at_its_cap_and_resumes_over_http(monkeypatch):
    monkeypatch.setenv("KERNELWRIGHT_LLM_KEY", "a-made-up-key")
    with serving(lambda request: str(history(request.prompt)[0][1])) as server:
        given = "greediness", "--evaluations=1", "--llm=scripted", "--llm-url", server.url
        given += "--llm-reply-tokens=10", "--temperature=0.5"
        first = command(*given, "--llm-max-tokens=1100")
        assert "up to 6 calls" in first.stderr
        assert re.match("PARTIAL. scripted: [1-5] of 6 searches", first.stdout)
        found = json.loads(command(*given, "--json").stdout)
    assert (found["partial"], len(found["searches"]), len(server.requests)) == (False, 6, 6)
    assert server.requests[0].body["temperature"] == 0.5
    keys = [probe.headers["authorization"] for probe in server.probes]
    assert ["a-made-up-key" in each for each in keys] == [True, False]  # it has been forgotten


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("greediness", "give --llm"),
        ("size-blindness --temperature nan", "temperature must be"),
        ("feedback missing", "there is no task"),
        ("feedback TASK --language cuda", "must be cpp"),
        ("attribution TASK", "has no run to freeze"),
        ("attribution TASK --summarize debug,lint", "not 'lint'"),
        ("attribution TASK --no-planning --plans-from other", "with planning off"),
    ],
)
def test_bad_input_is_refused_before_any_call(arguments, message):
    result = command(*arguments.replace("TASK", small_task().id).split())
    assert result.exit_code == 2
    assert message in result.stderr
