"""``kernelwright check``."""

import math
import statistics
from pathlib import Path
from typing import Annotated

import typer

from kernelwright.base.errors import BadInput
from kernelwright.cli.console import reporting
from kernelwright.cli.options import AsJson, CandidateTimeout, Device, RayAddress, Tf32
from kernelwright.judge.client import Judge, JudgeFailure
from kernelwright.judge.job import THOROUGH_TIMING_SECONDS, Job, Limits
from kernelwright.judge.verdict import Verdict


def check(
    problem: Annotated[Path, typer.Argument(help="A file with Model and get_inputs.")],
    candidate: Annotated[Path, typer.Argument(help="A file with ModelNew.")],
    shape: Annotated[
        list[str] | None,
        typer.Option(help="Other sizes: batch_size=4,dim=100 or 4x100. May be repeated."),
    ] = None,
    backward: Annotated[bool, typer.Option("--backward", help="Gradients too.")] = False,
    best: Annotated[bool, typer.Option("--best", help="Also time torch.compile's modes.")] = False,
    timeout: CandidateTimeout = Limits.seconds,
    memory: Annotated[
        float | None, typer.Option(help="GiB of host memory that the candidate may use.")
    ] = None,
    device: Device = None,
    tf32: Tf32 = None,
    ray: RayAddress = None,
    as_json: AsJson = False,
) -> None:
    """Judge a kernel: is it right, and how much faster is it?"""
    with reporting(as_json) as show:
        if memory is not None and not 0 < memory < 1e6:
            raise BadInput(f"memory must be a number of GiB above 0, not {memory}")
        limits = Limits(timeout, None if memory is None else math.ceil(memory * 2**30))
        job = Job(
            problem,
            candidate,
            tuple(shape or ()),
            backward,
            best,
            timing_seconds=THOROUGH_TIMING_SECONDS,
            tf32=tf32,
            limits=limits,
        )
        try:
            verdict = _judged(job, device, ray)
        except JudgeFailure as error:  # exit status 1 would blame the candidate
            raise BadInput(str(error)) from error
        show(verdict.to_json(), verdict_text(verdict))
    if not verdict.accepted:
        raise typer.Exit(1)


def _judged(job: Job, device: str | None, ray: str | None) -> Verdict:
    from kernelwright.judge.pool import Pool

    if ray is None:
        with Judge(device) as judge:
            return judge.check(job)
    with Pool(device, ray) as pool:
        ((_, outcome),) = pool.run([job])
    if isinstance(outcome, Verdict):
        return outcome
    raise outcome


def verdict_text(verdict: Verdict) -> str:
    lines = [f"{verdict.verdict}: {verdict.reason}"]
    if verdict.accepted and verdict.evidence == "interpreted":
        lines.append("Its Triton kernels ran in the interpreter, so it was not timed.")
    for shape in verdict.shapes if verdict.accepted else ():
        if shape.speedup is None or shape.speedup_interval is None:
            continue
        low, high = shape.speedup_interval
        lines += ["", shape.inputs]
        lines.append(f"  {shape.speedup:.2f}x the reference's speed ({low:.2f} to {high:.2f})")
        if shape.speedup_over_best:
            lines.append(f"  {shape.speedup_over_best:.2f}x the best, {shape.best_baseline}")
        times = (f"{n} {statistics.median(ms):.4g} ms" for n, ms in shape.samples_ms.items())
        lines.append(f"  {', '.join(times)}")
        if shape.own_kernel_share is not None:
            lines.append(
                f"  {shape.own_kernel_share:.0%} of the device's time is in its own kernels"
            )
    if verdict.speedup is not None:
        lines += ["", f"{verdict.environment['device']}; {verdict.environment['cache']}"]
    lines += [f"warning: {warning}" for warning in verdict.warnings]
    if verdict.fault in ("compile", "runtime") and verdict.log:
        lines += ["", "The end of its log:", *verdict.log.splitlines()[-25:]]
    # What a candidate printed must not drive the terminal.
    return "\n".join("".join(c if c.isprintable() else " " for c in line) for line in lines)
