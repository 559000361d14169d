"""A run's folder: what it was started with, its checkpoints, and its results."""

import fcntl
import json
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from kernelwright.base.errors import BadInput
from kernelwright.base.files import flush, replacing, writing_to
from kernelwright.base.reading import checksum
from kernelwright.base.records import Record, read_record
from kernelwright.training.config import Config
from kernelwright.training.records import LARGEST
from kernelwright.training.team import Team

FORMAT = 1
RUN, RESULT, MODEL = "run.json", "result.json", "model"
LOGS, CHECKPOINTS, ROWS = "logs", "checkpoints", "rows"
# A run may go on with other values of these, since they decide only where and how it works.
_FREE = {"out", "data", "device", "judge", "ray", "save_every"}
_FREE |= {"sample_batch", "micro_batch", "recompute"}
_WHOLE = "whole"


def write_json(path: Path, value: object) -> None:
    with replacing(path) as file:
        file.write(json.dumps(value, indent=1).encode() + b"\n")


def read_json(path: Path) -> Record:
    """One that ``write_json`` wrote with its format."""
    (record := read_record(path, LARGEST)).check_format(FORMAT)
    return record


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.partition("-")[2])


def _flushed(folder: Path) -> None:
    for path in (each for each in folder.rglob("*") if each.is_file()):
        flush(path)


class RunFolder:
    def __init__(self, config: Config, team: Team) -> None:
        self.config, self.team, self.path = config, team, config.out

    @contextmanager
    def claimed(self, inputs: Sequence[Path]) -> Iterator[None]:
        """For this run alone. ``inputs`` are the files that it may not go on without."""
        held: list[int] = []

        def claim() -> None:
            with writing_to(self.path):
                self.path.mkdir(parents=True, exist_ok=True)
                held.append(os.open(self.path, os.O_RDONLY))
            try:
                fcntl.flock(held[0], fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise BadInput(f"another run is using {self.path}") from None
            self._match({path.name: checksum(path) for path in inputs})

        try:
            self.team.first(claim)
            yield
        finally:
            for descriptor in held:
                os.close(descriptor)

    def _match(self, digests: dict[str, str]) -> None:
        kept = {key: value for key, value in asdict(self.config).items() if key not in _FREE}
        now = {"format": FORMAT, "recipe": self.config.recipe, **kept, **digests}
        now = json.loads(json.dumps(now, default=str))
        before = read_record(self.path / RUN).fields if (self.path / RUN).exists() else {}
        if not before.keys() >= {"format", "recipe"}:
            if any(self.path.glob("[!.]*")):
                raise BadInput(f"{self.path} holds other files; choose another out")
            return write_json(self.path / RUN, now)
        Record(before, str(self.path / RUN)).check_format(FORMAT)
        # A key that a later release has added is not held against an earlier run.
        if changed := [key for key in before if before[key] != now.get(key)]:
            if before.get("format") == FORMAT and self._has_only_begun():
                for name in (LOGS, ROWS):
                    shutil.rmtree(self.path / name, ignore_errors=True)
                return write_json(self.path / RUN, now)
            changed = ["recipe"] if "recipe" in changed else changed
            advice = "change that back to go on, or choose another out"
            raise BadInput(f"{self.path} holds a run with another {', '.join(changed)}; {advice}")

    def _has_only_begun(self) -> bool:
        """It would start afresh anyway, so a mistake in its config can be mended."""
        names = {each.name for each in self.path.glob("[!.]*")}
        return names <= {RUN, LOGS, CHECKPOINTS, ROWS} and not any(self._whole_checkpoints())

    def _whole_checkpoints(self) -> Iterator[Path]:
        """One that was being written when its run was killed does not count."""
        return (each.parent for each in self.path.glob(f"{CHECKPOINTS}/*/{_WHOLE}"))

    def result(self) -> dict[str, Any] | None:
        path = self.path / RESULT
        return self.team.first(lambda: read_json(path).fields if path.exists() else None)

    def finish(self, result: dict[str, Any]) -> dict[str, Any]:
        result = {"format": FORMAT, "recipe": self.config.recipe, **result}

        def write() -> None:
            write_json(self.path / RESULT, result)
            shutil.rmtree(self.path / CHECKPOINTS, ignore_errors=True)

        self.team.first(write)
        return result

    def checkpoint(self, step: int) -> Path:
        return self.path / CHECKPOINTS / f"checkpoint-{step}"  # as transformers names it

    def latest(self) -> Path | None:
        return self.team.first(lambda: max(self._whole_checkpoints(), key=step_of, default=None))

    def seal(self, step: int) -> None:
        """Called by the first process once the checkpoint is written. It replaces all others."""
        with writing_to(folder := self.checkpoint(step)):
            _flushed(folder)
            write_json(folder / _WHOLE, {"format": FORMAT})
            for other in (each for each in folder.parent.glob("checkpoint-*") if each != folder):
                (other / _WHOLE).unlink(missing_ok=True)
                shutil.rmtree(other)

    def publish(self, save: Callable[[Path], None]) -> str:
        """The model's folder appears whole."""
        draft, folder = self.path / f".{MODEL}", self.path / MODEL

        def write() -> None:
            with writing_to(self.path):
                for each in (draft, folder):
                    shutil.rmtree(each, ignore_errors=True)
                save(draft)
                _flushed(draft)
                draft.rename(folder)

        self.team.first(write)
        return str(folder)
