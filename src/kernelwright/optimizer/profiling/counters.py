"""Hardware counters, from Nsight Compute around a process that runs one step of a problem."""

import contextlib
import csv
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import torch

from kernelwright.base.files import toolkit_program
from kernelwright.base.lifeline import TiedProcess
from kernelwright.optimizer.profiling.attribution import Launch
from kernelwright.optimizer.profiling.rows import Counters

TENSOR_ACTIVITY = "tensor_active_percent"
METRICS = {  # few, because each kernel is replayed until all have been read
    "gpu__time_duration.sum": "duration_ns",
    "dram__bytes_read.sum": "dram_read_bytes",
    "dram__bytes_write.sum": "dram_write_bytes",
    "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed": TENSOR_ACTIVITY,
    "sm__warps_active.avg.pct_of_peak_sustained_active": "occupancy_percent",
    "smsp__inst_executed.sum": "instructions",
}
CLEAR_PERCENT = 5
MOST_LAUNCHES, MOST_SECONDS = 400, 180
Reading = tuple[str, Counters]  # of one launch, with its kernel's name


class NoCounters(Exception):
    """The message says why."""


def read_counters(arguments: Sequence[str]) -> list[Reading]:
    """``arguments`` are those of ``one_step``. That takes the device's lock, so do not hold it."""
    if not (ncu := toolkit_program("ncu")):
        raise NoCounters("Nsight Compute (ncu) is not installed")
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "counters.csv"
        log.touch()
        command = [
            *(ncu, "--csv", "--log-file", str(log), "--metrics", ",".join(METRICS)),
            *("--print-units", "base", "--print-kernel-base", "mangled"),
            *("--clock-control", "none", "--profile-from-start", "off"),
            *("--target-processes", "all", "--launch-count", str(MOST_LAUNCHES)),
            *(sys.executable, "-m", f"{__package__}.one_step", *arguments),
        ]
        output = _run(command)
        lines = log.read_text(encoding="utf-8", errors="replace").splitlines()
    if readings := _parsed(lines):
        return readings
    errors = [line for line in (*lines, *output) if line.startswith("==ERROR==")]
    causes = [line for line in errors if "returned an error code" not in line]
    cause = next(iter(causes or output[-1:] or errors or lines[-1:]), "it reported no kernel")
    raise NoCounters(f"ncu failed: {cause.removeprefix('==ERROR==').strip()[:400]}")


def _run(command: Sequence[str]) -> list[str]:
    """The lines that it printed."""
    search_path = os.pathsep.join(filter(None, sys.path))
    environment = os.environ | {"LC_ALL": "C.UTF-8", "PYTHONPATH": search_path}
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        try:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            process = TiedProcess(command, env=environment, **streams)
        except OSError as error:
            raise NoCounters(f"ncu cannot be started: {error.strerror}") from error
        try:
            process.wait(MOST_SECONDS)
        except subprocess.TimeoutExpired:
            raise NoCounters(f"ncu did not finish within {MOST_SECONDS} s") from None
        finally:
            process.kill_group()  # with the process that it profiles
        output.seek(0)
        return output.read().splitlines()


def _parsed(lines: Sequence[str]) -> list[Reading]:
    """The table has a row for each metric of each launch, and lies among other messages."""
    launches: dict[str, tuple[str, dict[str, float]]] = {}
    for row in csv.DictReader(line for line in lines if line.startswith('"')):
        with contextlib.suppress(KeyError, ValueError, AttributeError):  # a metric may be n/a
            _, counters = launches.setdefault(row["ID"], (row["Kernel Name"], {}))
            counters[METRICS[row["Metric Name"]]] = float(row["Metric Value"].replace(",", ""))
    return list(launches.values())


def matched(
    launches: Sequence[Launch], readings: Sequence[Reading]
) -> list[tuple[Launch, Counters]]:
    """By name and order. In another process cuDNN may choose other kernels, which stay without."""
    kernels = [each for each in launches if not each.event.name.startswith(("Memcpy", "Memset"))]
    ours: dict[str, list[Launch]] = defaultdict(list)
    theirs: dict[str, list[Counters]] = defaultdict(list)
    for launch in kernels[:MOST_LAUNCHES]:
        ours[torch._C._demangle(launch.event.name)].append(launch)
    for name, counters in readings:
        theirs[torch._C._demangle(name)].append(counters)
    return [
        pair
        for name, found in ours.items()
        if len(found) == len(theirs[name])
        for pair in zip(found, theirs[name], strict=True)
    ]


def tensor_core_use(counted: Sequence[tuple[Launch, Counters]]) -> dict[str, bool]:
    """By kernel. A little activity proves nothing, since some plain instructions use that pipe."""
    activity = ((launch.event.name, each.get(TENSOR_ACTIVITY)) for launch, each in counted)
    return {
        name: percent > 0
        for name, percent in activity
        if percent is not None and not 0 < percent < CLEAR_PERCENT
    }
