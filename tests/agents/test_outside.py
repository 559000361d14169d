"""The steps as commands, with a scripted evaluator. Its times are made up."""

import json
import sys
from dataclasses import asdict

import pytest
from typer.testing import CliRunner

from kernelwright.agents import form, prompts
from kernelwright.agents.evaluator import Evaluator
from kernelwright.agents.ledger import OUTSIDE, Evaluation, Ledger
from kernelwright.agents.outside import problems
from kernelwright.agents.outside.records import Profiled, keep
from kernelwright.agents.skills.library import Library
from kernelwright.agents.skills.skill import Scope, Skill
from kernelwright.base.reading import checksum
from kernelwright.cli.main import app
from kernelwright.judge.workers import WorkerError
from kernelwright.measure.timer import Estimate
from kernelwright.optimizer.job import Options
from tests.agents.support import ScriptedEvaluator, kernel, small_task


def invoke(*arguments):
    result = CliRunner().invoke(app, ["agent", *map(str, arguments), "--json"])
    if result.exception and not isinstance(result.exception, SystemExit):
        raise result.exception
    return result.exit_code, json.loads(result.stdout)


def module(outcome, tag=0):
    return form.code_in(kernel(outcome, tag))


@pytest.fixture(autouse=True)
def scripted(monkeypatch):
    """Afresh, a kernel takes ``fresh_ms``, and its rival 1 ms."""
    script = ScriptedEvaluator()
    script.fresh_ms, script.rematched = 0.5, []

    def afresh(_, task, source):
        script.rematched.append(source)
        gain = 1 / script.fresh_ms
        return script.fresh_ms, Estimate(gain, gain - 0.05, gain + 0.05)

    monkeypatch.setattr(Evaluator, "evaluate", lambda _, *given: script.evaluate(*given))
    monkeypatch.setattr(Evaluator, "afresh", afresh)
    return script


@pytest.fixture
def submit(tmp_path):
    def submitted(task, *sources, flags=()):
        paths = [tmp_path / f"my kernel {at}.py" for at in range(len(sources))]
        for path, source in zip(paths, sources, strict=True):
            path.write_bytes(source if isinstance(source, bytes) else source.encode())
        status, result = invoke("submit", task.id, *paths, *flags)
        return status, result.get("kernels") or result["error"]

    return submitted


@pytest.fixture
def profiled(tmp_path):
    def recorded(name, *tasks, time=0.0):
        (path := tmp_path / f"{name}.py").write_text("# a model\n")
        files, options = {str(path): checksum(path)}, asdict(Options(7, frozen=True))
        ids = [task.id for task in tasks]
        keep(
            Ledger(), str(path), Profiled(name, str(path), files, "cpu", False, options, ids, time)
        )
        return path

    return recorded


def test_next_gives_the_writers_text_and_then_the_best_kernel(profiled, submit, tmp_path):
    profiled("model", task := small_task())
    status, first = invoke("next", "--out", out := tmp_path / "new folder" / "start.py")
    assert status == 0 and out.read_text() == task.start
    for part in (prompts.rules("cpp", 0), prompts.task_text(task), task.feedback["profile"]):
        assert part in first["prompt"]
    submit(task, module(0.8), module(0.5), module("mismatch"))
    _, second = invoke("next", "--out", out)
    assert out.read_text() == module(0.5) and "the profile report of 0.5" in second["prompt"]


def test_next_weighs_what_is_left_and_tires_of_misses(profiled, submit):
    small, large = small_task(), small_task(key="1" * 24, best_ms=0.7, uses=2)
    profiled("model", small, large)

    def chosen():
        return invoke("next")[1]["standing"]["task"]

    assert chosen() == large.id
    submit(large, module(0.699))
    assert chosen() == small.id and invoke("next", "--task", large.id)[1]["standing"]["misses"] == 1
    submit(large, module(0.6))
    assert chosen() == large.id
    submit(large, module(0.2))
    assert chosen() == small.id


def test_the_latest_problem_is_meant_unless_one_is_named(profiled, tmp_path, monkeypatch):
    assert invoke("next")[0] == invoke("export", "--out", tmp_path)[0] == 2
    first, second = small_task(), small_task(key="1" * 24)
    profiled("one", first, time=1)
    profiled("two", second, time=2)
    monkeypatch.chdir(tmp_path)
    assert invoke("next")[1]["standing"]["task"] == second.id
    for name in ("one", "one.py"):
        assert invoke("next", "--problem", name)[1]["standing"]["task"] == first.id
    profiled("one", first, time=3)
    assert invoke("next")[1]["standing"]["task"] == first.id
    assert "one, two" in invoke("next", "--problem", "three")[1]["error"]
    profiled("done", time=4)
    assert "no task" in invoke("next")[1]["error"]


def test_skills_by_words_by_task_and_by_name(profiled):
    library, task = Library(Ledger()), small_task()
    known = {"direction": "access", "status": "verified", "description": "Zigzag over a relu."}
    library.update(Skill(name="anywhere", body="Do it by rows.", **known))
    library.update(
        Skill(name="carded", body="By warps.", scope=Scope(least_capability=90), **known)
    )

    def names(*arguments):
        return {each["name"] for each in invoke("skills", *arguments)[1]["skills"]}

    assert names("zigzag", "quux") == {"anywhere", "carded"} and not names("quux")
    assert names("zigzag", "--task", task.id) == {"anywhere"}
    assert invoke("skills", "carded")[1]["skills"][0]["text"] == library.named("carded").text
    _, offer = invoke("next", "--task", task.id)
    assert 1 <= len(offer["skills"]) <= 3 and "carded" not in offer["skills"]
    assert all(library.named(name).text in offer["prompt"] for name in offer["skills"])


def test_a_parent_is_what_was_offered_or_what_is_repaired(submit):
    task, ledger = small_task(), Ledger()

    def attempt(outcome, tag=0, *flags):
        return ledger.attempt(submit(task, module(outcome, tag), flags=flags)[1][0]["attempt"])

    broken = attempt("compile", 0, "--direction", "reuse")
    repaired, sibling = attempt(0.5), attempt(0.6)
    assert ledger.attempt(broken.parent).source == task.start and broken.origin == OUTSIDE
    assert (repaired.parent, repaired.direction) == (broken.id, "reuse")
    attempt("runtime")
    invoke("next", "--task", task.id)
    later = attempt("mismatch", 1, "--direction", "fusion")
    assert sibling.parent == later.parent == repaired.id
    assert attempt(0.4, 0, "--direction", "access").parent == repaired.id
    assert attempt(0.45).parent == repaired.id


def test_only_a_new_best_is_measured_afresh(submit, scripted):
    task = small_task()
    assert submit(task, module(1.5))[1][0]["afresh"] is None
    status, (good, best, wrong) = submit(task, module(0.8), module(0.4), module("mismatch"))
    assert status == 1 and scripted.rematched == [module(0.4)]
    assert (good["speedup"], good["afresh"], good["is_best"]) == (1.25, None, False)
    assert (best["ms"], best["afresh"]["speedup"], best["afresh"]["is_gain"]) == (0.4, 2, True)
    assert (wrong["state"], wrong["reason"], wrong["ms"]) == ("mismatch", "a mismatch fault", None)
    scripted.fresh_ms = 0.97
    status, (lucky,) = submit(task, module(0.3))
    assert status == 0 and not lucky["afresh"]["is_gain"]


def test_a_failure_afresh_loses_no_result_and_claims_no_gain(submit, monkeypatch):
    def fail(*_):
        raise WorkerError("out of memory")

    monkeypatch.setattr(Evaluator, "afresh", fail)
    _, (found,) = submit(small_task(), module(0.5))
    assert (found["ms"], found["afresh"]) == (0.5, None) and "out of memory" in found["reason"]


def test_an_equal_kernel_is_answered_from_the_record(submit, scripted):
    task, source = small_task(), module(0.5)
    saved = f"# größer\n{source}".replace("\n", "\r\n")
    _, (first,) = submit(task, saved.encode("utf-8-sig"))
    status, again = submit(task, source, saved.encode(), f"```python\n{source}```")
    assert scripted.sources == scripted.rematched == [f"# größer\n{source}"]
    assert status == 0 and not first["is_from_record"]
    assert all(each["is_from_record"] and each["afresh"] == first["afresh"] for each in again)


def test_a_kernel_is_known_before_and_after_its_tuning(submit, monkeypatch):
    asked = []

    def tune(_, task, source, trials):
        asked.append(trials)
        return Evaluation("correct", "", module(2, "tuned"), 2.0, {"BLOCK": 8})

    monkeypatch.setattr(Evaluator, "evaluate", tune)
    sources = module(2), module(2), module(2, "tuned")
    _, kernels = submit(small_task(), *sources, flags=("--trials", 3))
    assert asked == [3] and [each["parameters"] for each in kernels] == [{"BLOCK": 8}] * 3


def test_bad_input_costs_no_evaluation(submit, scripted, tmp_path):
    task, good = small_task(), tmp_path / "good.py"
    good.write_text(module(0.5))
    refusals = {
        "no task 'nothing'": invoke("submit", "nothing", good),
        "cannot read": invoke("submit", task.id, good, tmp_path / "absent.py"),
        "UTF-8": submit(task, b"\xe9"),
        "must be one of": submit(task, module(0.5), flags=("--direction", "up")),
        "not in this machine": submit(small_task("cuda:63"), module(0.5)),
        "must be cpp": invoke("next", "--task", task.id, "--language", "triton"),
        "is a folder": invoke("next", "--task", task.id, "--out", tmp_path),
        "No such file": invoke("profile", tmp_path / "absent.py"),
        "budget must": invoke("profile", good, "--budget", "-1"),
    }
    for words, (status, said) in refusals.items():
        assert status == 2 and words in str(said)
    assert not scripted.sources


def test_export_repeats_the_options_and_tells_each_kernels_fate(profiled, submit, monkeypatch):
    tasks = [small_task(key=str(at) * 24, name=f"relu_{at}") for at in range(3)]
    path, calls = profiled("model", *tasks), []
    best = [submit(task, module(0.9), module(0.5))[1][1]["attempt"] for task in tasks]
    rows = [
        {"task": task.id, "region": task.name, "rival": "library", "offered": task != tasks[2]}
        for task in tasks
    ]
    schedules = {"relu_0": "model-written(abcdef)", "relu_1": "tile(64)", "relu_2": None}
    report = dict.fromkeys(("summary", "verified", "speedup", "plan"))
    report["regions"] = [{"name": name, "schedule": each} for name, each in schedules.items()]
    report |= {"agents": {"regions": rows}, "rejected": {"model-written kernels": "no gain"}}
    monkeypatch.setattr(problems, "optimize_problem", lambda *a, **_: calls.append(a) or report)
    _, result = invoke("export", "--out", path.with_name("out"))
    assert calls[0][3:5] == (Options(7, frozen=True), False)
    used, rejected, slow = result["written"]
    assert [each["attempt"] for each in result["written"]] == best
    assert (used["is_used"], rejected["is_used"], slow["is_used"]) == (True, False, False)
    assert "no gain" in rejected["reason"] and "lead over library" in slow["reason"]

    path.write_text("# another model\n")
    status, result = invoke("export", "--out", path.with_name("out"))
    assert (status, len(calls)) == (2, 1) and "has changed since" in result["error"]


def test_the_text_has_the_reason_and_the_gain(tmp_path):
    (right := tmp_path / "right.py").write_text(module(0.4))
    (wrong := tmp_path / "wrong.py").write_text(module("runtime"))
    said = CliRunner().invoke(app, ["agent", "submit", small_task().id, str(right), str(wrong)])
    assert "0.5 ms, 2.00x (1.95 to 2.05), which is a gain" in said.stdout
    assert "wrong.py: runtime\na runtime fault" in said.stdout


def test_the_server_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", None)
    result = CliRunner().invoke(app, ["mcp"])
    assert (result.exit_code, result.stdout) == (2, "") and "kernelwright[agents]" in result.stderr
