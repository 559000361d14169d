"""The commands that write, validate and tune the schedule of a decode step."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from kernelwright.base.errors import KernelwrightError
from kernelwright.base.files import refuse_folders, write_atomically
from kernelwright.cli.console import reporting
from kernelwright.cli.options import AsJson, Device, LanguageModel, Weights

if TYPE_CHECKING:
    from kernelwright.base.target import Target

Card = Annotated[str | None, typer.Option(help="Such as sm_90. Default: this machine's device.")]


def _target(name: str | None, device: str | None) -> "Target":
    from kernelwright.base.target import Target, resolve_device

    return Target.named(name) if name else Target.of(resolve_device(device))


def decode_schedule(
    model: LanguageModel,
    out: Annotated[Path, typer.Option(help="The file to write.")],
    runtime: Annotated[
        Literal["persistent", "graph"] | None, typer.Option(help="Default: the faster, if known.")
    ] = None,
    weights: Weights = None,
    target: Card = None,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Write the schedule of a model's decode step, to read it or to propose a better one."""
    with reporting(as_json) as show:
        from kernelwright.decode.loading import load_config, shape_for
        from kernelwright.decode.schedule.validator import certify
        from kernelwright.decode.tuning import records

        refuse_folders(out)
        card = _target(target, device)
        shape = shape_for(load_config(model), bool(card.capability), weights)
        known = [trial.candidate for trial in records.ranked(shape, card, runtime)]
        name = known[0] if known else records.default_name(shape, card, runtime or "persistent")
        certify(schedule := records.schedule_named(name, shape), card)
        write_atomically({out: schedule.text()})
        fields = {"name": name, "tasks": len(schedule.tasks), "out": str(out)}
        show(fields, f"Wrote the {len(schedule.tasks):,} tasks of {name} to {out}")


def decode_validate(
    schedule: Annotated[Path, typer.Argument(help="A schedule's file.")],
    target: Card = None,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Certify that a schedule is free of deadlock and races, and that it fits the card."""
    with reporting(as_json) as show:
        from kernelwright.decode.schedule.tasks import read_schedule
        from kernelwright.decode.schedule.validator import flaws

        found = flaws(read_schedule(schedule), _target(target, device))
        verdict = "rejected" if found else "accepted"
        show({"verdict": verdict, "flaws": found}, "\n".join([verdict, *found]))
    raise typer.Exit(1 if found else 0)


def _outcome(trial: dict[str, Any]) -> str:
    time = f", {trial['ms']:.3f} ms" if trial["ms"] else ""
    return f"{trial['outcome']}{time}" + f" ({trial['detail']})" * bool(trial["detail"])


def decode_tune(
    model: LanguageModel,
    budget: Annotated[float, typer.Option(help="Seconds of search, with earlier runs'.")] = 120.0,
    propose: Annotated[
        list[Path] | None, typer.Option(help="A schedule's file to try too. May be repeated.")
    ] = None,
    weights: Weights = None,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Search for a faster schedule, which generate then uses. Only the configuration is read."""
    with reporting(as_json) as show:
        from kernelwright.base.target import resolve_device
        from kernelwright.decode.loading import load_config, shape_for
        from kernelwright.decode.schedule.tasks import read_schedule
        from kernelwright.decode.tuning.search import tune

        proposals = [read_schedule(path) for path in propose or ()]
        shape = shape_for(load_config(model), True, weights)
        result = tune(shape, resolve_device(device), budget, proposals)
        if not (winner := result["winner"]):
            causes = {_outcome(trial) for trial in result["trials"]} or {"none was timed"}
            raise KernelwrightError(f"no schedule could be verified: {min(causes)}")
        heard = zip(propose or (), result["proposals"], strict=True)
        lines = [f"{path}: {_outcome(trial)}" for path, trial in heard]
        lines += [f"The default {k}: {ms:.3f} ms" for k, ms in result["defaults"].items() if ms]
        lines += [f"Best of {len(result['trials'])}: {winner['candidate']}: {_outcome(winner)}"]
        show(result, "\n".join(lines))
