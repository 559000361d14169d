from dataclasses import asdict

import pytest

from benchmarks import agent
from benchmarks.request import Request
from kernelwright.agents.outside.results import Judgement, Rematch, Standing
from kernelwright.base.errors import KernelwrightError


def answering(monkeypatch, state):
    """Made-up answers, in which only one kernel leads, and by less when it is timed again."""

    def answer(step, first, file, *_):
        if step == "profile":
            return {
                "tasks": [asdict(Standing("id", "conv", [], 1, "library", 1.0, 1.0, 0.1, 0.9, 0))]
            }
        leads = file.stem == "sliding_norm"
        fresh = Rematch(1 / 32, 32.0, [31.0, 33.0], True) if leads else None
        found = Judgement(
            "", "", state, "off", {}, {}, 1.0, 99.0 if leads else 1.0, fresh, True, False
        )
        return {"kernels": [asdict(found)]}

    monkeypatch.setattr(agent, "_agent", answer)
    monkeypatch.setattr(agent, "_problem", lambda *_: agent.EXAMPLES)


def test_every_example_counts_with_its_fresh_time(monkeypatch):
    answering(monkeypatch, "correct")
    result = agent.measure(Request())
    assert result["value"] == pytest.approx(2.0) and "1.00x in the slowest" in agent.headline(
        result
    )
    assert {row["kernel"] for row in result["rows"]} == {
        p.stem for p in agent.EXAMPLES.glob("*.py")
    }


def test_a_wrong_kernel_ends_the_figure(monkeypatch):
    answering(monkeypatch, "mismatch")
    with pytest.raises(KernelwrightError, match="every row"):
        agent.measure(Request())
