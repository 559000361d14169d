"""``kernelwright probe``."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from kernelwright.base.errors import BadInput
from kernelwright.base.files import home, write_atomically
from kernelwright.cli.console import reporting
from kernelwright.cli.options import AsJson, Device


def probe(
    out: Annotated[
        Path | None, typer.Option(help="The folder for the CSV files. Default: beside the store.")
    ] = None,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Measure what this device can really do. Floors and dispatch then use the figures."""
    with reporting(as_json) as show:
        from kernelwright.base.target import resolve_device
        from kernelwright.measure.hardware import tables
        from kernelwright.measure.hardware.probe import Probe
        from kernelwright.measure.hardware.provenance import provenance
        from kernelwright.measure.hardware.readings import store_of

        chosen = resolve_device(device)
        store = store_of(chosen)  # a damaged one is refused before the work
        out = out or home() / "probe" / store.machine
        readings_path, layouts_path = out / tables.READINGS_FILE, out / tables.LAYOUTS_FILE
        _check_destination(out, readings_path, layouts_path)
        (probed := Probe(chosen)).run()
        readings, about = [*probed.readings.values()], provenance(chosen)
        files = {
            readings_path: tables.readings_csv(readings, about),
            layouts_path: tables.layouts_csv(probed.fragments),
        }
        with _writing_to(out):
            write_atomically(files)
        rows = [asdict(each) for each in readings]
        wrote = f"Wrote {readings_path.name} and {layouts_path.name} to {out}"
        show(
            {"format": tables.FORMAT, **about, "readings": rows, "out": str(out)},
            f"{about['device']}\n\n{tables.summary(readings)}\n\n{wrote}",
        )


@contextmanager
def _writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BadInput(f"cannot write to {folder}: {error.strerror}") from error


def _check_destination(folder: Path, *files: Path) -> None:
    with _writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    for path in files:
        if path.is_dir():
            raise BadInput(f"cannot write {path}: it is a folder")
