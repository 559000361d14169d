"""Runs what a config says. Only the recipes that need them import the large libraries."""

from typing import Any

from kernelwright.base.extras import require
from kernelwright.base.memory import keep_freed_memory
from kernelwright.training import config as configs
from kernelwright.training.course import Course
from kernelwright.training.grading import Grader
from kernelwright.training.team import Team

Result = dict[str, Any]


def _require(config: configs.Config) -> None:
    needed = ["bm25s"] if isinstance(config, configs.Data | configs.DaVinci) else []
    needed += ["transformers", "accelerate"] * isinstance(config, configs.WithModel)
    needed += ["peft", "tensorboard"] * isinstance(config, configs.Training)
    needed += ["datasets", "trl"] * isinstance(config, configs.Sft)
    require("this recipe", "train", *needed)


def run(config: configs.Config) -> Result:
    """A killed run goes on from its checkpoint, and one that has ended gives its result."""
    _require(config)
    team = Team(config.device)
    if isinstance(config, configs.Data):
        from kernelwright.training.data.building import build

        return team.first(lambda: build(config))
    assert isinstance(config, configs.WithModel)
    from kernelwright.training.runs import Run

    if team.device.type == "cpu":
        keep_freed_memory()
    if not isinstance(config, configs.Judging):
        return Run(config, team).finished()
    with Grader(config, team, allows_pytorch=isinstance(config, configs.DaVinci)) as grader:
        return Run(config, team, Course(grader)).finished()
