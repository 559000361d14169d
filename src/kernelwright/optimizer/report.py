"""The report: what runs where, what was checked, and what it gained."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from kernelwright.base.target import Target, software
from kernelwright.compiler.codegen.generate import program_name
from kernelwright.compiler.graph.anchors import CONVOLUTIONS, PRODUCTS
from kernelwright.compiler.graph.inlining import MOVES
from kernelwright.compiler.graph.regions import Region
from kernelwright.compiler.patterns.pattern import LibraryCall
from kernelwright.measure.floor import Floor
from kernelwright.measure.timer import Estimate, speedup
from kernelwright.optimizer.criteria import LEAST_GAIN, OURS, best_peer
from kernelwright.optimizer.job import Job
from kernelwright.optimizer.offers import MODEL_WRITTEN
from kernelwright.optimizer.plan import EAGER
from kernelwright.optimizer.planner import Planner
from kernelwright.optimizer.proof import Accepted
from kernelwright.optimizer.searched import describe_trials, regions_in
from kernelwright.runtime.edits import CHANNELS_LAST
from kernelwright.runtime.program import Program
from kernelwright.search.candidates import is_library
from kernelwright.search.tuner import Tuner

FORMAT = 1
MOST_REGIONS_SHOWN = 8


class Report(dict[str, Any]):
    """The fields of ``report.json``. Printing it gives a short table."""

    def __str__(self) -> str:
        lines = [f"{self['model']} on {self['device']}: {self['summary']}", ""]
        rows = [
            (
                name,
                f"{ms['median']:.4g}",
                f"{ms['low']:.4g} to {ms['high']:.4g}",
                "-" if (peak := self["peak_bytes"][name]) is None else f"{peak / 2**20:.1f}",
            )
            for name, ms in self["times_ms"].items()
        ]
        if floor := self["floor"]:
            rows.append((f"floor ({floor['bound']})", f"{floor['ms']:.4g}", "", ""))
        if rows:
            lines += [*table([("", "ms", "95% interval", "peak MiB"), *rows]), ""]
        lines += _algebra_lines(self) + _layer_lines(self) + _region_lines(self["regions"])
        lines += (self.get("agents") or {}).get("lines", [])
        if target := self["target"]:
            lines.append(f"For {target['name']}, compiled and interpreted but never run on a card:")
            lines += _region_lines(target["regions"]) or ["nothing"]
            lines += [f"Left to PyTorch there: {reason}" for reason in target["left_to_pytorch"]]
        lines += [f"Left to PyTorch: {reason}" for reason in self["left_to_pytorch"]]
        if self["equals_eager"]:
            lines.append("No tolerance can judge this model, but every probe gave eager's values")
        elif self["verified"]:
            worst = max(errors["rms_error"] for errors in self["errors"].values())
            lines.append(
                f"Verified against float64 on {len(self['errors'])} probes: RMS error {worst:.2g}"
            )
        if others := self.get("others"):
            lines += [f"Planned above: {self['case']}"]
            lines += [f"For {other['case']}: {other['summary']}" for other in others]
        fallbacks = self.get("calls", {}).get("fallbacks", {})
        lines += [
            f"{count} call(s) ran the original code: {why}" for why, count in fallbacks.items()
        ]
        return "\n".join(lines)


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """The first column is flush left, and the others flush right."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return [
        "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]).rstrip()
        for name, *cells in rows
    ]


def _algebra_lines(report: Report) -> list[str]:
    lines = [f"Algebra: {rewrite}" for rewrite in report["rewrites"]]
    if lines:
        lines.append("Where a value is infinite or overflows, the result may differ from eager's.")
    parts = (report["speedup_parts"] or {}).items()
    gains = [f"{name.replace('_', ' ')} {gain:.2f}x" for name, gain in parts if gain]
    return lines + [f"Over the best peer: {', '.join(gains)}"] * bool(gains)


def _layer_lines(report: Report) -> list[str]:
    layers = report.get("graph_layers", {}).items()
    names = ", ".join(f"{path or 'the model'} ({kind})" for path, kind in layers)
    return [f"On Kernelwright's graph kernels: {names}"] * bool(layers)


def outline(operations: Sequence[str]) -> list[str]:
    """Those that compute, without the start of a long prologue."""
    kept = [name for name in operations if name not in (*MOVES, "to_copy")] or [*operations]
    anchor = next((at for at, name in enumerate(kept) if name in (*CONVOLUTIONS, *PRODUCTS)), 0)
    return ["...", *kept[anchor - 1 :]] if anchor > 2 else kept


def _region_lines(regions: Sequence[Mapping[str, Any]]) -> list[str]:
    lines = [
        f"{' -> '.join(outline(region['operations']))}: {region['schedule'] or region['runs_on']}"
        for region in regions[:MOST_REGIONS_SHOWN]
    ]
    hidden = len(regions) - len(lines)
    return [*lines, f"and {hidden} more regions"] if hidden else lines


def describe_region(region: Region, uses: int, choice: str | None) -> dict[str, Any]:
    generated = choice is not None and not is_library(choice)
    ours = "Kernelwright's library" if isinstance(region, LibraryCall) else "generated kernels"
    if choice and choice.startswith(MODEL_WRITTEN):
        ours = f"a {MODEL_WRITTEN} kernel"
    return {
        "name": program_name(region),
        "operations": region.operations,
        "inputs": {name: str(spec) for name, spec in region.inputs.items()},
        "uses": uses,
        "tf32": region.tf32,
        "runs_on": ours if generated else choice or "PyTorch",
        "schedule": choice if generated else None,
    }


def region_of(program: Program, regions: Iterable[Mapping[str, Any]]) -> Mapping[str, Any] | None:
    """Among a report's. A program's name begins with its region's."""
    return next((region for region in regions if program.name.startswith(region["name"])), None)


def _why_no_gain(job: Job, planner: Planner, tuner: Tuner, rejections: Mapping[str, str]) -> str:
    if rejections:
        return "; ".join(f"{name}: {reason}" for name, reason in rejections.items())
    if not planner.uses:
        return next(iter(planner.omissions), "the model has no convolution or matrix product")
    if job.device.type != "cuda":
        return "generated kernels need a GPU, and no other layout was found for the CPU"
    if any(map(tuner.is_kept_from_winning, planner.uses)):
        return "the faster kernels need more memory than eager; force would use them"
    if any(tuner.ranked(region) for region in planner.uses):
        return "no generated kernel beat the vendor's library"
    return "no candidate was timed within the budget"


def describe_outcome(
    job: Job,
    accepted: Accepted,
    planner: Planner,
    tuner: Tuner,
    rejections: Mapping[str, str],
    least: Floor | None,
    ceilings: Mapping[str, float],
) -> Report:
    plan, samples = accepted.plan, accepted.samples
    peer = best_peer(samples) if samples else None
    gain = speedup(samples[peer], samples[OURS]) if peer else None
    if gain is None:
        kernels = plan.name if plan.layers else "generated kernels"
        summary = f"{kernels} in Triton's interpreter, with no claim on speed"
    elif plan.is_ours or (plan.graphs and gain.low > LEAST_GAIN):
        summary = f"{gain.median:.2f}x the speed of {peer}, with {plan.name}"
    else:
        runs = "the original code" if plan.name == EAGER else plan.name
        summary = f"no gain, so it runs {runs} ({_why_no_gain(job, planner, tuner, rejections)})"
    quantized = None
    if plan.quantized:
        change = job.change_by(plan.quantized)
        quantized = {"layers": list(plan.quantized), "output_change": change}
        summary += f"; {job.format} weights change the output by {change:.2%}"
    in_plan = regions_in(plan, planner)
    regions = [
        describe_region(region, uses, plan.choices.get(region.key))
        | describe_trials(region, plan.choices.get(region.key), tuner, ceilings)
        | {"in_other_layout": region not in in_plan}
        for region, uses in planner.uses_in(plan).items()
    ]
    return Report(
        format=FORMAT,
        model=type(job.model).__name__,
        training=job.model.training,
        device=Target.of(job.device).name,
        software=software(),
        settings=asdict(job.settings),
        precision=job.precision or job.format,
        quantized=quantized,
        frozen=planner.frozen,
        plan=plan.name,
        channels_last=CHANNELS_LAST in plan.edits,
        cuda_graphs=bool(plan.guards.replayed),
        evidence=plan.evidence,
        summary=summary,
        speedup=gain and gain.median,
        speedup_interval=gain and [gain.low, gain.high],
        best_peer=peer,
        times_ms={name: asdict(Estimate.of(each)) for name, each in samples.items()},
        peak_bytes=accepted.peak_bytes,
        floor=least and asdict(least),
        ceilings=dict(ceilings),
        verified=accepted.verdict.failure is None,
        verification_failure=accepted.verdict.failure,
        equals_eager=accepted.verdict.equals_eager,
        errors=accepted.verdict.errors,
        graph_layers=dict(plan.layers),
        rewrites=list(plan.rewrites),
        may_differ_at_infinity=bool(plan.rewrites),
        speedup_parts=accepted.parts,
        regions=regions,
        left_to_pytorch=list(dict.fromkeys(planner.omissions)),
        rejected=dict(rejections),
    )
