"""From samples to times, ratios and shares of the floor."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from kernelwright.decode.study.peers import EAGER, GRAPHED, PEERS
from kernelwright.decode.study.race import OURS, Race
from kernelwright.measure.floor import BANDWIDTH
from kernelwright.measure.hardware.ceilings import ceiling
from kernelwright.measure.timer import Estimate, speedup
from kernelwright.optimizer.criteria import fastest_of
from kernelwright.optimizer.report import table

Row = dict[str, Any]
GIGA = 1e9


@dataclass(frozen=True)
class Bandwidth:
    """In GB/s."""

    measured: float
    nominal: float | None = None

    @classmethod
    def of(cls, device: torch.device, nominal: float | None = None) -> "Bandwidth":
        """Call it outside any ``DeviceLock``."""
        if nominal is None and device.type == "cuda":
            card = torch.cuda.get_device_properties(device)
            transfers = 2e3 * card.memory_clock_rate  # it is in kHz, and both edges carry data
            nominal = transfers * card.memory_bus_width / 8 / GIGA or None
        return cls(ceiling(BANDWIDTH, device) / GIGA, nominal)


def pooled(races: Sequence[Race]) -> Race:
    """Each process's median becomes one sample, and the worst logits stand for all."""
    first = races[0]
    return replace(
        first,
        defaults={
            label: statistics.mode(each.defaults[label] for each in races)
            for label in first.defaults
        },
        samples={
            name: [statistics.median(each.samples[name]) for each in races]
            for name in first.samples
        },
        logits={
            name: max((each.logits[name] for each in races), key=lambda found: found["rms_error"])
            for name in first.logits
        },
    )


def with_interval(name: str, estimate: Estimate) -> Row:
    return {name: estimate.median, f"{name}_interval": [estimate.low, estimate.high]}


def _entry(race: Race, name: str, ours: str, bandwidth: Bandwidth) -> Row:
    time, megabytes = Estimate.of(race.samples[name]), race.step_bytes[name] / 1e6
    floor_ms = megabytes / bandwidth.measured
    return {
        **with_interval("ms", time),
        "step_bytes": race.step_bytes[name],
        "floor_ms": floor_ms,
        "share": floor_ms / time.median,
        "nominal_share": bandwidth.nominal and megabytes / bandwidth.nominal / time.median,
        "kernels": race.kernels.get(name),
        **with_interval("over_ours", speedup(race.samples[name], race.samples[ours])),
        "logits": race.logits[name],
    }


def _eager_split(race: Race, entries: Mapping[str, Row]) -> Row | None:
    if GRAPHED not in entries:
        return None
    eager, graphed = entries[EAGER], entries[GRAPHED]
    return {
        "floor_ms": eager["floor_ms"],
        "launch_overhead_ms": eager["ms"] - graphed["ms"],
        "kernel_inefficiency_ms": graphed["ms"] - eager["floor_ms"],
        **with_interval("graph_speedup", speedup(race.samples[EAGER], race.samples[GRAPHED])),
    }


def row_of(race: Race, bandwidth: Bandwidth, label: str = OURS, rival: str | None = None) -> Row:
    """The speedup is of ``label``'s default runtime over ``rival``, or over the fastest peer."""
    ours = race.defaults[label]
    rival = rival or fastest_of([name for name in race.samples if name in PEERS], race.samples)
    names = [name for name in PEERS if name in race.samples]
    names += [name for name in race.samples if name not in PEERS]
    entries = {name: _entry(race, name, ours, bandwidth) for name in names}
    return {
        "context": race.context,
        "ours": ours,
        "rival": rival,
        **with_interval("speedup", speedup(race.samples[rival], race.samples[ours])),
        "contenders": entries,
        "eager_split": _eager_split(race, entries),
        "exact": race.exact,
    }


def _ranged(fields: Row, name: str, digits: int, unit: str = "") -> str:
    low, high = fields[f"{name}_interval"]
    return f"{fields[name]:.{digits}f}{unit} ({low:.{digits}f}-{high:.{digits}f})"


def _relative_error(errors: Mapping[str, float]) -> float:
    return errors["rms_error"] / (errors["scale"] or 1)


def cells_of(row: Row) -> list[dict[str, str]]:
    """A line for each contender, by the columns' heads. Empty columns are left out."""
    lines = [
        {
            "Decoder": name,
            "ms per token": _ranged(entry, "ms", 3),
            "Floor, ms": f"{entry['floor_ms']:.3f}",
            "Share": f"{entry['share']:.0%}",
            "Of nominal": f"{entry['nominal_share']:.0%}" if entry["nominal_share"] else "",
            "Kernels": str(entry["kernels"] or ""),
            f"Over {row['ours']}": _ranged(entry, "over_ours", 2, "x"),
            "Logits' error": f"{_relative_error(entry['logits']):.1e}",
        }
        for name, entry in row["contenders"].items()
    ]
    heads = [head for head in lines[0] if any(line[head] for line in lines)]
    return [{head: line[head] for head in heads} for line in lines]


def _row_lines(row: Row) -> list[str]:
    cells, gain = cells_of(row), _ranged(row, "speedup", 2, "x")
    lines = [
        f"Context {row['context']:,}: {row['ours']} has {gain} the speed of {row['rival']}",
        *table([[*cells[0]], *([*line.values()] for line in cells)]),
    ]
    if split := row["eager_split"]:
        lines.append(
            f"Eager is {split['floor_ms']:.3f} ms of floor, {split['launch_overhead_ms']:.3f} of "
            f"launch overhead and {split['kernel_inefficiency_ms']:.3f} of kernel inefficiency. "
            f"A CUDA graph gives {_ranged(split, 'graph_speedup', 2, 'x')}."
        )
    return lines


def bandwidth_text(bandwidth: Mapping[str, float | None]) -> str:
    rates = (f"{rate:,.0f} GB/s {kind}" for kind, rate in bandwidth.items() if rate)
    return ", ".join(rates)


def study_text(study: Mapping[str, Any]) -> str:
    head = f"{study['model']} on {study['device']}: {bandwidth_text(study['bandwidth'])}"
    spread = f"Fresh processes behind each interval: {study['processes']}"
    parts = [[head, spread], *map(_row_lines, study["rows"])]
    return "\n\n".join(map("\n".join, parts))
