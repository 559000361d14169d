"""How many simple kernels a small model gets right, before and after supervised training."""

from functools import partial
from pathlib import Path
from typing import Any

from scipy.stats import binomtest

from benchmarks.markdown import provenance, table
from benchmarks.request import Request, Result
from benchmarks.training.runs import MODEL, Runner, Settings, side_by_side, work_folder
from kernelwright.base.records import read_record
from kernelwright.training.config import Cuset, Data, Evaluate, Sft
from kernelwright.training.evaluation import SAMPLES
from kernelwright.training.recipes import run

TARGET = 0.3
RECIPES = {"Plain SFT": Sft, "CuSeT-style": Cuset, "Untrained": None}
SETTINGS: Settings = {
    "data": {"single": 60, "chains": 600, "graphs": 0, "families": ("pointwise",), "store": False},
    "training": {"steps": 80, "batch": 4, "lora_rank": 16, "learning_rate": 2e-3, "warmup": 0.05},
    "evaluation": {"tasks": 64, "samples": 1, "temperature": 0.0, "reply_tokens": 768},
}


def _row(name: str, model: str, data: Path, device: str, settings: Settings) -> Result:
    common: dict[str, Any] = {"data": data, "device": device}
    out = data.with_name(name)
    if recipe := RECIPES[name]:
        training = recipe(out=out, model=model, save_every=10, **common, **settings["training"])
        model = run(training)["model"]
    out = data.with_name(f"{name}, scored")
    found = run(Evaluate(out=out, model=model, sample_batch=64, **common, **settings["evaluation"]))
    files = sorted((out / SAMPLES).glob("*.json"))
    samples = [each for path in files for each in read_record(path).get(SAMPLES, list)]
    return {
        "problem": name,
        "tasks": found["tasks"],
        "share": found["pass_at"]["1"],
        "states": found["states"],
        "evidence": found["evidence"],
        "is_right": "".join(str(int(each["grade"]["state"] == "correct")) for each in samples),
    }


def measured(model: str, device: str, settings: Settings, each_of: Runner = side_by_side) -> Result:
    folder = work_folder("writer", model, device, settings) / "data"
    data = run(Data(out=folder, exclude=(), device=device, **settings["data"]))
    *rows, base = each_of(
        [partial(_row, name, model, folder, device, settings) for name in RECIPES]
    )
    pairs = [*zip(*(row["is_right"] for row in rows), strict=True)]
    only_plain, only_cuset = pairs.count(("1", "0")), pairs.count(("0", "1"))
    differing = only_plain + only_cuset
    return {
        "value": rows[0]["share"],
        "target": TARGET,
        "model": model,
        "settings": settings,
        "chats": data["chats"]["splits"],
        "only_plain": only_plain,
        "only_cuset": only_cuset,
        "p_value": float(binomtest(only_plain, differing).pvalue) if differing else 1.0,
        "rows": [base, *rows],
    }


def measure(request: Request) -> Result:
    return measured(MODEL, request.device, SETTINGS)


def headline(result: Result) -> str:
    base, plain, cuset = (row["share"] for row in result["rows"])
    return (
        f"{plain:.0%} of {result['rows'][0]['tasks']} held-out kernels are right after plain SFT "
        f"(target {result['target']:.0%}), {cuset:.0%} after CuSeT-style, and {base:.0%} before"
    )


def section(results: list[Result]) -> list[str]:
    [result] = results
    cells = [
        {
            "Model": row["problem"],
            "Right": f"{row['share']:.1%}",
            "Verdicts": ", ".join(f"{n} {s.replace('_', ' ')}" for s, n in row["states"].items()),
        }
        for row in result["rows"]
    ]
    return [
        "## A trained writer",
        "",
        f"`writer`: {headline(result)}. {result['only_plain']} are right only after plain SFT, and "
        f"{result['only_cuset']} only after CuSeT-style (p = {result['p_value']:.2g} by a sign "
        f"test, one seed). [The method](training.md#evidence). {provenance(result)}.",
        "",
        *table(cells),
    ]
