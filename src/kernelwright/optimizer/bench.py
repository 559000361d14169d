"""Optimizes a folder of problems in worker processes. A run can be cut short and resumed."""

import os
import queue
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import wait
from dataclasses import asdict, dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from kernelwright.base.errors import BadInput, NoRoom, tells_of_no_memory
from kernelwright.base.files import digest, package_digest
from kernelwright.base.finished import finished, keep_finished
from kernelwright.base.memory import release_unused_memory
from kernelwright.base.progress import progress, progress_shown
from kernelwright.base.room import require_room
from kernelwright.base.target import Target, software
from kernelwright.judge.formats.scores import fast_p, geometric_mean
from kernelwright.judge.source import read_source
from kernelwright.judge.workers import Worker, WorkerError, WorkerStopped
from kernelwright.measure.lock import RESERVED_CORE, leave_reserved_core
from kernelwright.optimizer.criteria import OURS
from kernelwright.optimizer.export import check_destination, export_digest
from kernelwright.optimizer.job import Options
from kernelwright.optimizer.problems import optimize_problem
from kernelwright.optimizer.report import table
from kernelwright.search.workshop import Lane, Workshop, usable_cores

FORMAT = 1
ROW_FILE, LOG_FILE = "row.json", "progress.log"
HUNG_AFTER = 900.0  # seconds for one problem beyond its budget, without its waits for the device
PEERS_LONGER = 3  # every_peer compiles twice as many modes, and autotunes in two of them
CORES_PER_JOB, BYTES_PER_JOB = 4, 7 * 2**30  # the bytes are for three contexts and the tensors
CORES_TO_SPARE_ONE = 4
LEAST_CORES = 3  # that a job may use; it needs them only at times, while others trace on one
Row = dict[str, Any]


def default_jobs(device: torch.device, cores_per_job: float = CORES_PER_JOB) -> int:
    if device.type != "cuda":
        return 1  # one job's compiler would disturb another's timings
    memory = torch.cuda.get_device_properties(device).total_memory
    return max(min(int(usable_cores() / cores_per_job), memory // BYTES_PER_JOB), 1)


@dataclass(frozen=True)
class Bench:
    out: Path
    device: torch.device
    options: Options
    tf32: bool | None = None
    jobs: int | None = None

    def run(self, paths: Sequence[Path], timeout: float | None = None) -> list[Row]:
        """A row for each problem. Those that were done alike before are only read back.

        After ``timeout`` seconds, or Ctrl-C, the rest stay pending.
        """
        check_destination(self.out)
        rows = {path: self._earlier_row(path) for path in paths}
        deadline = None if timeout is None else time.monotonic() + timeout
        try:
            # The second round is for those that the first put off.
            for jobs in (self.jobs or default_jobs(self.device), 1):
                if deadline is None or time.monotonic() < deadline:
                    self._work_off(rows, jobs, deadline)
        except KeyboardInterrupt:
            progress("interrupted: the same command goes on from here")
        return list(rows.values())

    def _work_off(self, rows: dict[Path, Row], most_jobs: int, deadline: float | None) -> None:
        waiting: queue.SimpleQueue[Path] = queue.SimpleQueue()
        for path in (path for path, row in rows.items() if row["status"] == "pending"):
            waiting.put(path)
        jobs = min(most_jobs, waiting.qsize())
        cores = max(usable_cores() // max(jobs, 1), min(usable_cores(), LEAST_CORES))
        # Inductor's workers are cheap while idle, and the last rows can use the others' cores.
        environment = {"TORCHINDUCTOR_COMPILE_THREADS": str(max(cores, usable_cores() // 2))}
        if self.device.type == "cuda" and jobs > 1 and usable_cores() >= CORES_TO_SPARE_ONE:
            environment[RESERVED_CORE] = str(max(os.sched_getaffinity(0)))
        lanes = [Lane(environment, __name__) for _ in range(jobs)]

        def work(worker: Worker) -> None:
            while True:
                try:
                    path = waiting.get_nowait()
                    row = self._new_row(path, worker, cores)
                except (queue.Empty, WorkerStopped):
                    break
                reasons = [row["summary"], *row.get("rejected", {}).values()]
                if jobs > 1 and any(map(tells_of_no_memory, reasons)):
                    progress(f"{path.stem}: short of memory beside other jobs, so it waits")
                    worker.stop()  # whatever its processes hold goes back to the others
                    continue
                if row["status"] == "done":
                    keep_finished(self.out / path.stem / ROW_FILE, row)
                rows[path] = row
                done = sum(row["status"] != "pending" for row in rows.values())
                progress(f"[{done}/{len(rows)}] {path.stem}: {row['summary']}")
            worker.stop()

        try:
            left = None if deadline is None else deadline - time.monotonic()
            for task in wait([lane.submit(work) for lane in lanes], left).done:
                task.result()
        finally:
            for lane in lanes:
                lane.abandon()

    def _inputs(self, path: Path) -> str:
        settings = FORMAT, asdict(self.options), self.tf32, Target.of(self.device).name
        return digest(read_source(path), settings, software(), package_digest("**/*.py"))

    def _key(self, path: Path) -> str:
        """A row speaks of one export, which a run with other settings may have replaced."""
        return digest(self._inputs(path), export_digest(self.out / path.stem))

    def _earlier_row(self, path: Path) -> Row:
        try:
            row = finished(self.out / path.stem / ROW_FILE, self._key(path))
        except BadInput as error:
            return {"problem": path.stem, "status": "failed", "summary": str(error)}
        return row or {"problem": path.stem, "status": "pending", "summary": "not reached"}

    def _new_row(self, path: Path, worker: Worker, cores: int) -> Row:
        folder, began = self.out / path.stem, time.monotonic()
        try:
            inputs = self._inputs(path)
            report = worker.call(
                "optimize_in_worker",
                self.options.budget + HUNG_AFTER * (PEERS_LONGER if self.options.every_peer else 1),
                path=str(path.absolute()),
                folder=str(folder.absolute()),
                device=str(self.device),
                options=asdict(self.options),
                tf32=self.tf32,
                cores=cores,
            )
        except NoRoom:
            raise
        except (WorkerError, BadInput) as error:
            require_room(str(error), self.out)
            reason = str(error).removeprefix("BadInput: ")
            return {"problem": path.stem, "status": "failed", "summary": reason}
        kept = ("summary", "plan", "evidence", "verified", "speedup", "speedup_interval")
        return {
            "format": FORMAT,
            "key": digest(inputs, export_digest(folder, report)),
            "problem": path.stem,
            "status": "done",
            **{name: report[name] for name in (*kept, "best_peer", "peak_bytes", "rejected")},
            **{name: report[name] for name in ("rewrites", "speedup_parts")},
            "error_over_eager": _error_over_eager(report["errors"].values()),
            "ms": {name: estimate["median"] for name, estimate in report["times_ms"].items()},
            "floor_ms": report["floor"] and report["floor"]["ms"],
            "seconds": time.monotonic() - began,
        }


def _error_over_eager(probes: Iterable[Row]) -> float | None:
    """The largest ratio of the RMS errors."""
    pairs = ((probe["rms_error"], probe["reference_rms_error"]) for probe in probes)
    return max((ours / eager for ours, eager in pairs if eager), default=None)


@cache
def _workshop(cores: int) -> Workshop:
    return Workshop(cores)  # its processes end with this one


def optimize_in_worker(
    path: str, folder: str, device: str, options: Row, tf32: bool | None, cores: int
) -> Row:
    leave_reserved_core()
    given = torch.device(device), Options(**options), tf32, _workshop(cores)
    Path(folder).mkdir(parents=True, exist_ok=True)
    try:
        with Path(folder, LOG_FILE).open("w", encoding="utf-8") as log, progress_shown(log):
            return optimize_problem(Path(path), Path(folder), *given)
    finally:
        torch.compiler.reset()
        release_unused_memory()


def problems_in(folder: Path) -> list[Path]:
    """Its Python files, with numbers in their natural order."""
    if not folder.is_dir():
        raise BadInput(f"{folder} is not a folder")
    paths = [path for path in folder.glob("*.py") if not path.name.startswith(("_", "."))]
    if not paths:
        raise BadInput(f"{folder} holds no .py files")
    padded = partial(re.sub, r"\d+", lambda number: number[0].zfill(12))
    return sorted(paths, key=lambda path: padded(path.name))


def summarize(rows: Sequence[Row]) -> Row:
    """fast_p is the share of the attempted problems that are right and over p times as fast."""
    attempted = [row for row in rows if row["status"] != "pending"]
    correct = [row for row in attempted if row.get("verified")]
    timed = [row for row in attempted if row.get("speedup")]
    peers = dict.fromkeys(peer for row in timed for peer in row["ms"] if peer != OURS)
    means = {"best_peer": geometric_mean([row["speedup"] for row in timed])}
    for peer in peers:
        ratios = [row["ms"][peer] / row["ms"][OURS] for row in timed if peer in row["ms"]]
        means[peer] = geometric_mean(ratios)
    return {
        "format": FORMAT,
        "problems": len(rows),
        "correct": len(correct),
        "failed": sum(row["status"] == "failed" for row in rows),
        "pending": len(rows) - len(attempted),
        "geomean_speedup": means,
        "fast_p": fast_p([row["speedup"] for row in correct], len(attempted)),
        "rows": list(rows),
    }


def summary_text(summary: Mapping[str, Any]) -> str:
    cells = [
        (
            row["problem"],
            f"{row['speedup']:.2f}x" if row.get("speedup") else "-",
            row.get("plan") or row["status"],
        )
        for row in summary["rows"]
    ]
    lines = table([("problem", "speedup", "runs"), *cells])
    lines += [f"{r['problem']}: {r['summary']}" for r in summary["rows"] if r["status"] == "failed"]
    counts = ", ".join(f"{summary[name]} {name}" for name in ("correct", "failed", "pending"))
    lines += ["", f"{summary['problems']} problem(s): {counts}"]
    for peer, mean in summary["geomean_speedup"].items():
        lines += [f"geometric mean over {peer.replace('_', ' ')}: {mean:.2f}x"] if mean else []
    lines.append("  ".join(f"fast_{p} {share:.2f}" for p, share in summary["fast_p"].items()))
    return "\n".join(lines)
