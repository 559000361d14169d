"""Whether each reinforcement recipe raises the held-out reward, with real weights."""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.markdown import provenance, table
from benchmarks.request import Request, Result
from benchmarks.training import toys
from benchmarks.training.runs import MODEL, Runner, Settings, side_by_side, work_folder
from kernelwright.agents.chat import Reply
from kernelwright.agents.forecasts import BINS, bin_of
from kernelwright.base.files import write_atomically
from kernelwright.base.memory import keep_freed_memory
from kernelwright.optimizer.dataset import TEST, TRAIN
from kernelwright.training import records
from kernelwright.training.config import RECIPES, DaVinci, Judging, Surrogate
from kernelwright.training.folder import FORMAT, write_json
from kernelwright.training.grading import Grader
from kernelwright.training.reinforce.rewards import forecast_reward
from kernelwright.training.runs import Run
from kernelwright.training.team import Team

SETTINGS: Settings = {
    "sizes": {"seeds": 3, "lines": 210, "lines_to_train_on": 16},
    "all": {
        **{"steps": 8, "batch": 4, "lora_rank": 16, "learning_rate": 5e-4, "reply_tokens": 28},
        **{"micro_batch": 64, "sample_batch": 128, "held_out_samples": 2},
    },
    "davinci": {"selections": 2, "rollouts": 2, "turns": 2, "summaries": 0},
    "musacoder": {"turns": 2},
    "surrogate": {"held_out": 48, "steps": 20},
}
SKILLS = "skills.json"


def _write_data(folder: Path, sizes: dict[str, int]) -> None:
    exercises = toys.line_exercises(sizes["lines"])
    train = [each for each in exercises if each.split == TRAIN][: sizes["lines_to_train_on"]]
    kept = [*train, *(each for each in exercises if each.split == TEST)]
    files = {records.TASKS: kept, records.FORECASTS: toys.forecast_questions()}
    write_atomically({folder / name: records.lines_of(each) for name, each in files.items()})  # type: ignore[arg-type]
    write_json(folder / SKILLS, {"format": FORMAT, "skills": [*map(asdict, toys.SKILLS)]})


def _base_rate_reward(config: Surrogate) -> float:
    """Of always answering with the shares of the bins in the training data."""
    questions = records.read_questions(path := config.data / records.FORECASTS)
    bins = [bin_of(each.speedup) for each in records.on_side(questions, TRAIN, path)]
    reply = Reply(str(np.bincount(bins, minlength=BINS).tolist()))
    held_out = records.on_side(questions, TEST, path, config.held_out)
    return float(np.mean([forecast_reward(reply, q.speedup, config.reward) for q in held_out]))


def _rows(recipe: str, model: str, data: Path, device: str, settings: Settings) -> list[Result]:
    """Its seeds share a grader, and so the verdicts on kernels that several of them write."""
    keep_freed_memory()
    given: dict[str, Any] = {"model": model, "data": data, "device": device}
    given |= settings["all"] | settings[recipe]
    given |= {"skills": data / SKILLS} if recipe == DaVinci.recipe else {}
    seeds, team = range(settings["sizes"]["seeds"]), Team(device)
    configs: list[Any] = [
        RECIPES[recipe](out=data.with_name(f"{recipe}-{seed}"), seed=seed, **given)
        for seed in seeds
    ]
    if isinstance(configs[0], Judging):
        with Grader(configs[0], team) as grader:
            course = toys.OneLine(grader, records.read_exercises(data / records.TASKS))
            results, more = [Run(each, team, course).finished() for each in configs], {}
    else:
        results = [Run(each, team).finished() for each in configs]
        more = {"base_rate": _base_rate_reward(configs[0])}
    rewards = [[*each["held_out"].values()] for each in results]
    return [
        {"problem": recipe, "seed": seed, "before": found[0], "after": found[-1], **more}
        for seed, found in zip(seeds, rewards, strict=True)
    ]


def measured(model: str, device: str, settings: Settings, each_of: Runner = side_by_side) -> Result:
    data = work_folder("reinforcement", model, device, settings) / "data"
    _write_data(data, settings["sizes"])
    recipes = [name for name in settings if name in RECIPES]
    found = each_of([partial(_rows, name, model, data, device, settings) for name in recipes])
    rows = [row for each in found for row in each]
    value = sum(row["after"] > row["before"] for row in rows)
    return {"value": value, "target": len(rows), "model": model, "settings": settings, "rows": rows}


def measure(request: Request) -> Result:
    return measured(MODEL, request.device, SETTINGS)


def headline(result: Result) -> str:
    return f"the held-out reward rises in {result['value']} of {len(result['rows'])} runs"


def section(results: list[Result]) -> list[str]:
    [result] = results
    cells: dict[str, dict[str, str]] = {}
    for row in result["rows"]:
        own = cells.setdefault(row["problem"], {"Recipe": f"`{row['problem']}`"})
        own[f"Seed {row['seed']}"] = f"{row['before']:.2f} to {row['after']:.2f}"
    constant = [
        f"A forecaster that always answers with the training data's base rates earns {reward:.2f}."
        for reward in {row["base_rate"] for row in result["rows"] if "base_rate" in row}
    ]
    method = f"[The method](training.md#evidence). {provenance(result)}."
    summary = " ".join([f"`reinforcement`: {headline(result)}.", *constant, method])
    return ["## Reinforcement learning", "", summary, "", *table([*cells.values()])]
