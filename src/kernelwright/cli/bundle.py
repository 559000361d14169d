"""``kernelwright bundle-adjust``."""

import warnings
from pathlib import Path
from typing import Annotated, Literal

import typer

from kernelwright.base.errors import BadInput
from kernelwright.base.files import refuse_folders
from kernelwright.base.progress import progress
from kernelwright.cli.console import reporting
from kernelwright.cli.options import AsJson, Device

Loss = Literal["linear", "soft_l1", "huber", "cauchy", "arctan"]


def bundle_adjust(
    file: Annotated[Path, typer.Argument(help="A BAL problem, plain or .bz2.")],
    out: Annotated[
        Path | None, typer.Option(help="Write the adjusted problem here, plain or .bz2.")
    ] = None,
    loss: Annotated[Loss, typer.Option(help="Any but linear gives outliers less say.")] = "linear",
    f_scale: Annotated[float, typer.Option(help="Pixels, from which the loss softens.")] = 1.0,
    max_iterations: Annotated[int, typer.Option(min=0)] = 100,
    dtype: Annotated[Literal["float64", "float32"], typer.Option()] = "float64",
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Move cameras and points until they explain their observations best."""
    with reporting(as_json) as show:
        refuse_folders(*[out] if out else [])
        import torch

        from kernelwright.apps.least_squares.bal import Bundle
        from kernelwright.base.target import resolve_device

        chosen, bundle = resolve_device(device), Bundle.read(file)
        tables = {"cameras": bundle.cameras, "points": bundle.points, "observations": bundle.pixels}
        counts = {name: len(table) for name, table in tables.items()}
        progress(f"{', '.join(f'{count:,} {name}' for name, count in counts.items())}, on {chosen}")
        options = {"max_iterations": max_iterations, "dtype": getattr(torch, dtype)}
        try:
            with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # said below
                adjusted, solution = bundle.adjusted(loss, f_scale, **options, device=chosen)
        except BadInput as error:
            raise BadInput(f"cannot adjust {file}: {error}") from error
        if out:
            adjusted.write(out)

        names = "initial_cost", "final_cost", "converged", "message", "seconds"
        fields = {name: getattr(solution, name) for name in names} | counts
        fields |= {"iterations": len(solution.iterations), "device": str(chosen), "dtype": dtype}
        verdict = "Converged" if solution.converged else f"Not converged: {solution.message}"
        if not solution.converged:
            progress(verdict)
        lines = [f"{name}: {fields[name]:.8g}" for name in names[:2]]
        lines.append(f"{verdict} ({fields['iterations']} iterations, {solution.seconds:.2f} s)")
        show(fields | {"out": out and str(out)}, "\n".join(lines + [f"Wrote {out}"] * bool(out)))
