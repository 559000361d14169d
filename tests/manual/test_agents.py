"""The examples of language models as writers, and of training one."""

import json
import shlex
import tomllib
from pathlib import Path

import pytest

import kernelwright as kw
from kernelwright.agents.skills.shipped import starters_in
from kernelwright.base.files import home
from kernelwright.training.reading import read_config
from kernelwright.training.records import read_chats
from tests.manual import stand_ins
from tests.manual.blocks import ROOT
from tests.manual.reader import follows, kernelwright
from tests.manual.stand_ins import json_in


def next_task():
    return json.loads(kernelwright("agent next --json"))["standing"]["task"]


@pytest.mark.long
@follows("agents.md", "--llm MODEL", "kw.LLM(")
def test_agents(reader, endpoint):
    stand_ins.problem("model.py")
    reader.run()
    assert json_in("out/report.json")["agents"]["calls"]
    assert kw.report(reader.run(**stand_ins.model_and_inputs(reader.device)).fast)["agents"][
        "calls"
    ]


@pytest.mark.long
@follows("endpoints.md", "--llm-prices", "sqlite3")
def test_endpoints(reader, endpoint):
    reader.run({"=...": "=a-scripted-key"})
    assert endpoint.requests[0].headers["authorization"] == "Bearer a-scripted-key"
    [rows] = reader.run({"~/.cache/kernelwright": shlex.quote(str(home()))})
    assert "writer|" in rows


@pytest.mark.long
@follows("own-agent.md", "agent submit")
def test_your_own_agent(reader):
    pytest.importorskip("bm25s")
    stand_ins.problem("model.py")
    reader.budget = 30  # since a task needs a timed rival
    reader.run({"TASK": next_task})
    assert json_in("fast/report.json")["verified"]


@follows("own-agent.md", "mcpServers")
def test_the_clients_configuration(reader):
    server = json.loads(reader.text())["mcpServers"]["kernelwright"]
    assert Path(server["command"]).name == "kernelwright"
    assert "MCP client" in kernelwright(shlex.join([*server["args"], "--help"]))


@follows("skills.md", "Library(", "name-with-hyphens")
def test_skills(reader):
    pytest.importorskip("bm25s")
    assert "mask" in reader.run().skill.text
    Path("reuse.md").write_text(f"# Reuse\n\n{reader.text()}")
    assert [skill.name for skill in starters_in(Path("reuse.md"))] == ["name-with-hyphens"]


@pytest.mark.long
@follows("lineages.md", "--kernel expert.py")
def test_lineages(reader, endpoint):
    kernelwright("agent profile examples/conv_block.py")
    kernelwright("agent next --out expert.py")
    *_, listed, shown = reader.run({"ID": next_task})
    assert endpoint.requests and "stored" in listed and "triple" in shown


@pytest.mark.long
@follows("studies.md", "study greediness")
def test_studies(reader, endpoint):
    line = "optimize examples/conv_block.py --out out --llm MODEL --llm-rounds 1 --json"
    [region] = json.loads(kernelwright(line))["agents"]["regions"]
    greediness, attribution = reader.run({"TASK": region["task"]})
    assert "6 of 6 searches" in greediness and not json.loads(attribution)["partial"]


@pytest.mark.long
@follows("training.md", "accelerate launch")
def test_training(reader):
    stand_ins.writer()
    *_, evaluated, _ = reader.run()
    assert "pass_at" in evaluated and Path("out/training/musacoder/model/config.json").exists()


@pytest.mark.long
@follows("README.md", "kernelwright train")
def test_the_readmes_training(reader):
    stand_ins.writer()
    kernelwright("train examples/training/data.toml")
    reader.run()
    assert Path("out/training/sft/model/config.json").exists()


@follows("training.md", '"messages"', 'recipe = "davinci"')
def test_the_files_of_training(reader):
    """The config is for a model of 14B parameters, so it is only read."""
    Path("chats.jsonl").write_text(reader.text())
    assert [chat.program for chat in read_chats(Path("chats.jsonl"))] == ["mul relu"]
    path = Path("examples/training/14b/davinci.toml")
    assert tomllib.loads(reader.text()) == tomllib.loads((ROOT / path).read_text())
    Path("out/14b/rejection/model").mkdir(parents=True)
    Path("out/14b/rejection/model/config.json").touch()
    assert read_config(path).steps == 300
