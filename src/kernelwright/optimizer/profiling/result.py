"""A profile's fields, its short table and its files."""

import json
import re
from pathlib import Path
from typing import Any

from kernelwright.base.files import refuse_folders, write_atomically
from kernelwright.optimizer.export import check_destination
from kernelwright.optimizer.pages import PAGE_FILE, profile_page, write_page
from kernelwright.optimizer.report import table

FORMAT = 1
FILES = "profile.json", "trace.json"
MOST_ROWS_SHOWN, WIDEST_NAME = 8, 72


class Profile(dict[str, Any]):
    """The fields of ``profile.json``. Printing it gives a short table."""

    def __str__(self) -> str:
        split, coverage = self["split"], self["coverage"]
        lines = [f"{self['model']} on {self['device']}: {self['summary']}", ""]
        interval = split["launch_interval_ms"]
        spread = " (95% interval {:.3g} to {:.3g} ms)".format(*interval) if interval else ""
        lines += [
            f"Launch overhead{spread} is {split['launch_method']}.",
            f"Kernels add up to {coverage['kernels_ms']:.4g} ms, which is {coverage['ratio']:.1%} "
            f"of the {coverage['device_ms']:.4g} ms measured without the profiler.",
            "",
        ]
        parents = {row["name"].rpartition(".")[0] for row in self["modules"] if row["name"]}
        leaves = [row for row in self["modules"] if row["name"] not in parents and row["kernels"]]
        leaves.sort(key=lambda row: -row["ms"])
        lines += _table("module", [(f"{row['name']} ({row['type']})", row) for row in leaves])
        lines += _table("kernel", [(_label(row), row) for row in self["kernels"]])
        for finding in self["findings"]:
            lines.append(f"{finding['message']} ({_where(finding)})")
        for rank, each in enumerate(self["opportunities"], 1):
            lines.append(f"{rank}. {each['title']}: up to {each['ms']:.3g} ms. {each['advice']}")
        return "\n".join([*lines, *filter(None, [self["counters_note"]])])


def _label(row: dict[str, Any]) -> str:
    name = re.sub(r"^void |\w+::|\(anonymous namespace\)::", "", row["name"])
    place = [row["module"], "backward" * (row["phase"] == "backward")]
    return " ".join(filter(None, [_cut(name, WIDEST_NAME // 2), *place]))


def _cut(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - 3]}..."


def _where(finding: dict[str, Any]) -> str:
    first, *others = finding["modules"] or [""]
    more = f" and {len(others)} more" if others else ""
    return f"{finding['ms']:.3g} ms, " * bool(finding["ms"]) + f"in {first or 'the model'}{more}"


def _table(title: str, rows: list[tuple[str, dict[str, Any]]]) -> list[str]:
    def shown(amount: float | None, unit: float = 1) -> str:
        return "-" if amount is None else f"{amount / unit:.4g}"

    cells = [
        (
            _cut(name.strip(), WIDEST_NAME),
            *(shown(row["ms"]), shown(row["floor_ms"])),
            *(shown(row["bytes"], 1e6), shown(row["flops"], 1e9), row["bound"] or "-"),
        )
        for name, row in rows[:MOST_ROWS_SHOWN]
    ]
    return [*table([(title, "ms", "floor", "MB", "GFLOP", "bound"), *cells]), ""] if cells else []


def check_folder(folder: Path) -> None:
    check_destination(folder)
    refuse_folders(*(folder / name for name in FILES))


def write_profile(folder: Path, profile: Profile, trace: dict[str, Any]) -> None:
    texts = json.dumps(profile, indent=2) + "\n", json.dumps(trace)
    files = {folder / name: text for name, text in zip(FILES, texts, strict=True)}
    write_atomically({**files, folder / PAGE_FILE: None})
    write_page(folder, lambda: profile_page(profile))
