"""The commands that read and write other projects' files."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from kernelwright.base.errors import BadInput
from kernelwright.base.progress import progress
from kernelwright.cli.console import reporting
from kernelwright.cli.options import AsJson, CandidateTimeout, Device, RayAddress, Tf32
from kernelwright.judge.formats.definition import Definition, Dialect, read_workloads
from kernelwright.judge.formats.scores import geometric_mean, outcome_fields
from kernelwright.judge.formats.solution import Solution
from kernelwright.judge.job import Limits
from kernelwright.judge.verdict import Verdict

FORMAT = 1
DefinitionFile = Annotated[Path, typer.Argument(help="The definition's JSON file.")]
WorkloadsFile = Annotated[Path, typer.Argument(help="A file with one workload a line.")]


def check_run(
    run: Annotated[Path, typer.Argument(help="A folder of level_L_problem_P_sample_S_kernel.py.")],
    problems: Annotated[Path, typer.Option(help="A checkout of KernelBench, or a level's folder.")],
    out: Annotated[
        Path | None, typer.Option(help="The folder for eval_results.json. Default: the run's.")
    ] = None,
    timeout: CandidateTimeout = Limits.seconds,
    device: Device = None,
    ray: RayAddress = None,
    tf32: Tf32 = None,
    as_json: AsJson = False,
) -> None:
    """Judge a KernelBench run, and write its eval_results.json. Run again to go on."""
    with reporting(as_json) as show:
        from kernelwright.judge.formats.runs import Run
        from kernelwright.judge.pool import Pool

        limits, judged = Limits(timeout), Run(run, problems, out or run)
        hardware = f"{ray} {device}" if ray else _local_hardware(device)
        with Pool(device, ray) as pool:
            judged.judge(pool, limits, tf32, hardware)
        summary = judged.summary()
        show(summary, _run_text(summary))
    raise typer.Exit(1 if summary["not_judged"] else 0)


def _local_hardware(device: str | None) -> str:
    import torch

    from kernelwright.base.target import Target, resolve_device

    return f"{Target.of(resolve_device(device)).name}, torch {torch.__version__}"


def _verdict_lines(names: Sequence[str], rows: Sequence[Mapping[str, Any]]) -> list[str]:
    lines = []
    for name, row in zip(names, rows, strict=True):
        if row["verdict"] == "accepted":
            detail = f"{row['speedup']:.2f}x" if row["speedup"] else "not timed"
            detail += ", but its output is too constant to tell" * row["too_constant"]
        else:
            detail = " ".join(row["reason"].split())[:200]
        lines.append(f"{name:{max(map(len, names))}}  {row['verdict'] or 'not judged'}: {detail}")
    return lines


def _run_text(summary: Mapping[str, Any]) -> str:
    names = ["level {level} problem {problem} sample {sample}".format(**r) for r in summary["rows"]]
    lines = [*_verdict_lines(names, summary["rows"]), ""]
    lines.append(f"sample 0 is right for {summary['correct']} of {summary['problems']} problem(s)")
    if mean := summary["geomean_speedup"]:
        lines.append(f"geometric mean: {mean:.2f}x, without {summary['too_constant']} too constant")
    lines.append("  ".join(f"fast_{p} {share:.2f}" for p, share in summary["fast_p"].items()))
    if summary["not_judged"]:
        lines.append(f"{summary['not_judged']} sample(s) not judged, and not scored: run again")
    return "\n".join([*lines, f"The results are in {summary['out']}"])


def check_solution(
    definition: DefinitionFile,
    workloads: WorkloadsFile,
    solution: Annotated[Path, typer.Argument(help="The solution's JSON file.")],
    out: Annotated[Path | None, typer.Option(help="A file to add the traces to.")] = None,
    timeout: CandidateTimeout = Limits.seconds,
    device: Device = None,
    ray: RayAddress = None,
    tf32: Tf32 = None,
    as_json: AsJson = False,
) -> None:
    """Judge a SOL-ExecBench or flashinfer-bench solution on each workload."""
    with reporting(as_json) as show:
        limits, defined = Limits(timeout), Definition.read(definition)
        given = defined, read_workloads(workloads, defined), Solution.read(solution)

        from kernelwright.base.target import resolve_device
        from kernelwright.judge.formats.traces import TraceFile, Trial
        from kernelwright.judge.pool import Pool

        trial = Trial(*given)
        if not ray:
            trial.solution.check_runs_here(on_gpu=resolve_device(device).type == "cuda")
        traces, rows, errors = TraceFile(out) if out else None, {}, []
        with Pool(device, ray) as pool:
            for workload, outcome in trial.run(pool, limits, tf32):
                row = rows[workload.uuid] = {"uuid": workload.uuid} | outcome_fields(outcome)
                progress(f"[{len(rows)}/{len(trial.workloads)}] {workload.uuid}: {row['reason']}")
                if not isinstance(outcome, Verdict):
                    errors.append(outcome)
                elif traces:
                    traces.add(trial.trace(workload, outcome))
        summary = _solution_summary([rows[workload.uuid] for workload in trial.workloads])
        show(summary, _solution_text(summary))
    if any(isinstance(error, BadInput) for error in errors):
        raise typer.Exit(2)
    raise typer.Exit(0 if summary["verdict"] == "accepted" else 1)


def _solution_summary(rows: list[dict[str, Any]]) -> dict[str, Any]:
    verdicts = {row["verdict"] for row in rows}
    verdict = "rejected" if "rejected" in verdicts else None if None in verdicts else "accepted"
    telling = [row["speedup"] for row in rows if row["speedup"] and not row["too_constant"]]
    speedup = geometric_mean(telling) if verdict == "accepted" else None
    return {"format": FORMAT, "verdict": verdict, "speedup": speedup, "rows": rows}


def _solution_text(summary: Mapping[str, Any]) -> str:
    lines = _verdict_lines([row["uuid"] for row in summary["rows"]], summary["rows"])
    mean = f": {summary['speedup']:.2f}x, as a geometric mean" if summary["speedup"] else ""
    return "\n".join([*lines, "", f"{summary['verdict'] or 'not judged'}{mean}"])


def solve(
    definition: DefinitionFile,
    workloads: WorkloadsFile,
    out: Annotated[Path, typer.Option(help="The solution's JSON file.")],
    dialect: Annotated[Dialect | None, typer.Option(help="Default: the workloads'.")] = None,
    budget: Annotated[float, typer.Option(help="Seconds of search per workload.")] = 60.0,
    device: Device = None,
    force: Annotated[
        bool, typer.Option("--force", help="Use generated kernels even where they lose.")
    ] = False,
    tf32: Tf32 = None,
    as_json: AsJson = False,
) -> None:
    """Optimize a SOL-ExecBench or flashinfer-bench definition, and write a solution."""
    with reporting(as_json) as show:
        defined = Definition.read(definition)
        given = read_workloads(workloads, defined)

        from kernelwright.base.target import resolve_device
        from kernelwright.optimizer.job import Options
        from kernelwright.optimizer.solutions import Solver
        from kernelwright.search.workshop import Workshop

        options, chosen = Options(budget, force), resolve_device(device)
        with Workshop() as workshop:
            solver = Solver(defined, chosen, options, tf32, workshop)
            summary = solver.solve(given, dialect or given[0].dialect, out)
        lines = [f"{row['uuid']}: {row['summary']}" for row in summary["rows"]]
        show(summary, "\n".join([*lines, f"Wrote {summary['solution']} to {out}"]))
