"""References judged against themselves. Any speedup but 1 is the judge's own error."""

import statistics
from dataclasses import replace

from benchmarks.cases import Case
from benchmarks.markdown import provenance, table
from benchmarks.request import FailedRow, Request, Result
from kernelwright.base.files import home, write_atomically
from kernelwright.base.progress import progress
from kernelwright.judge.client import Judge
from kernelwright.judge.job import THOROUGH_TIMING_SECONDS, Job
from kernelwright.judge.verdict import REFERENCE, Verdict

LOWEST, HIGHEST = 0.97, 1.03


def cases(batch: int) -> list[Case]:
    """From one launch to milliseconds, where ``batch`` is 64 on a GPU and 1 on the CPU."""
    return [
        Case("one launch", "x.relu()", (64, 64)),
        Case("six launches", "(x * gain + shift).tanh().square().softmax(1).sum(0)", (32, 256),
             {"gain": (256,), "shift": (256,)}),
        Case("small linear", "F.gelu(F.linear(x, w, b))", (128, 512),
             {"w": (512, 512), "b": (512,)}),
        Case("layer norm", "F.layer_norm(x, (1024,), gain, shift)", (128 * batch, 1024),
             {"gain": (1024,), "shift": (1024,)}),
        Case("softmax", "x.softmax(1)", (128 * batch, 4096)),
        Case("attention", "F.scaled_dot_product_attention(x, x, x)", (batch, 4, 256, 64)),
        Case("convolution", "F.max_pool2d(F.conv2d(x, w, b).relu(), 2)", (batch, 32, 96, 96),
             {"w": (64, 32, 3, 3), "b": (64,)}),
        Case("large product", "F.linear(x, w)", (128 * batch, 2048), {"w": (2048, 2048)}),
        Case("crowded card", "x * x.sigmoid()", (64 * batch, 6144 * batch)),
    ]  # fmt: skip


def _timed(judge: Judge, job: Job, name: str) -> Verdict:
    verdict = judge.check(job)
    if verdict.speedup is None:
        raise FailedRow(f"{name}: {verdict.reason}")
    return verdict


def judged_against_itself(judge: Judge, case: Case) -> Result:
    """As ``kernelwright check`` times it, and as a pool does."""
    folder = home() / "bench" / "judge-self" / case.name
    job = Job(folder / "problem.py", folder / "candidate.py")
    write_atomically({job.problem: case.problem(), job.candidate: case.twin()})
    verdict = _timed(judge, replace(job, timing_seconds=THOROUGH_TIMING_SECONDS), case.name)
    quick = _timed(judge, job, case.name)
    progress(f"{case.name}: {verdict.speedup:.3f}x, and {quick.speedup:.3f}x in a pool's time")
    [shape] = verdict.shapes
    return {
        "problem": case.name,
        "inputs": shape.inputs,
        "ms": statistics.median(shape.samples_ms[REFERENCE]),
        "speedup": verdict.speedup,
        "speedup_interval": verdict.speedup_interval,
        "rounds": len(shape.samples_ms[REFERENCE]),
        "quick_speedup": quick.speedup,
    }


def summary(rows: list[Result]) -> Result:
    speedups = [row["speedup"] for row in rows]
    return {
        "value": statistics.geometric_mean(speedups),
        "lowest": min(speedups),
        "highest": max(speedups),
        "target": [LOWEST, HIGHEST],
        "rows": rows,
    }


def measure(request: Request) -> Result:
    with Judge(request.device) as judge:
        chosen = cases(1 if request.device == "cpu" else 64)
        return summary([judged_against_itself(judge, case) for case in chosen])


def headline(result: Result) -> str:
    low, high = result["target"]
    quick = [row["quick_speedup"] for row in result["rows"]]
    return (
        f"{result['lowest']:.3f}x to {result['highest']:.3f}x over {len(result['rows'])} problems "
        f"(target on a GPU: {low}x to {high}x); with a pool's shorter timing, "
        f"{min(quick):.3f}x to {max(quick):.3f}x"
    )


def section(results: list[Result]) -> list[str]:
    [result] = results
    rows = [
        {
            "Problem": row["problem"],
            "Inputs": row["inputs"],
            "Reference, ms": f"{row['ms']:.3f}",
            "Speedup": f"{row['speedup']:.3f}x",
            "95% interval": "{:.3f} to {:.3f}".format(*row["speedup_interval"]),
            "Rounds": row["rounds"],
            "With a pool's timing": f"{row['quick_speedup']:.3f}x",
        }
        for row in result["rows"]
    ]
    text = f"`judge-self`: {headline(result)}. {provenance(result)}."
    return ["## The reference against itself", "", text, "", *table(rows)]
