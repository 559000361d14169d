"""``kernelwright probe``."""

import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from kernelwright.base.files import home, refuse_folders, write_atomically, writing_to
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
        with writing_to(out):
            out.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=out).close()
        refuse_folders(readings_path, layouts_path)
        (probed := Probe(chosen)).run()
        readings, about = [*probed.readings.values()], provenance(chosen)
        files = {
            readings_path: tables.readings_csv(readings, about),
            layouts_path: tables.layouts_csv(probed.fragments),
        }
        write_atomically(files)
        rows = [asdict(each) for each in readings]
        wrote = f"Wrote {readings_path.name} and {layouts_path.name} to {out}"
        show(
            {"format": tables.FORMAT, **about, "readings": rows, "out": str(out)},
            f"{about['device']}\n\n{tables.summary(readings)}\n\n{wrote}",
        )
