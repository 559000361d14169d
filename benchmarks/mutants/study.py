"""Draws mutants until enough of them change the result, and has those judged. It can resume."""

import collections
import contextlib
import itertools
import json
import os
import queue
import random
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from benchmarks.cases import Case
from benchmarks.mutants.faults import KINDS, Fault, faults_in
from benchmarks.mutants.subjects import candidate_source
from benchmarks.request import FailedRow, Result
from kernelwright.base.errors import KernelwrightError
from kernelwright.base.files import digest, home, package_digest, write_atomically
from kernelwright.base.progress import progress
from kernelwright.judge.client import build_environment, build_folder
from kernelwright.judge.job import Job, Limits
from kernelwright.judge.nursery import Child, ChildFailed, Nursery
from kernelwright.judge.pool import Pool, builds
from kernelwright.judge.workers import child_environment

CHANGES = ("values", "non-finite", "crash")  # the other effects are "none" and "invalid"


@dataclass(frozen=True)
class Specimen:
    case: Case
    original: str
    fault: Fault | None = None

    @property
    def source(self) -> str:
        return self.fault.planted_in(self.original) if self.fault else self.original

    @property
    def key(self) -> str:
        return digest(self.source)

    def written(self) -> Job:
        folder = home() / "bench" / "mutants" / self.case.name
        problem, candidate = folder / "problem.py", folder / f"candidate_{self.key}.py"
        write_atomically({problem: self.case.problem(), candidate: self.source})
        return Job(problem, candidate, timed=False, tf32=False)


def drawn(originals: Sequence[Specimen]) -> Iterator[Specimen]:
    """All mutants in a fixed random order, in which kinds and problems take turns."""
    chance, piles = random.Random(0), {}
    for original in originals:
        mutants = [
            Specimen(original.case, original.original, f) for f in faults_in(original.source)
        ]
        chance.shuffle(mutants)
        for kind in KINDS:
            piles[original.case.name, kind] = [
                m for m in mutants if m.fault and m.fault.kind == kind
            ]
    seen = set()
    for mutant in itertools.chain.from_iterable(itertools.zip_longest(*piles.values())):
        if mutant and mutant.key not in seen:
            seen.add(mutant.key)
            yield mutant


class _Notes(collections.UserDict[str, Result]):
    """Findings that outlast the run, for as long as the code that made them is the same."""

    def __init__(self, *conditions: str) -> None:
        self.path = home() / "bench" / "mutants" / f"notes-{digest(conditions)}.json"
        self.data = json.loads(self.path.read_bytes()) if self.path.exists() else {}

    def __setitem__(self, key: str, finding: Result) -> None:
        self.data[key] = finding
        write_atomically({self.path: json.dumps(self.data)})


class Oracle:
    """Runs mutants/effects.py. Any thread may ask."""

    def __init__(self, device: str) -> None:
        self.device = device
        paths = [str(Path(__file__).parents[2]), child_environment({})["PYTHONPATH"]]
        self._nursery = Nursery(
            "benchmarks.mutants.effects", {"PYTHONPATH": os.pathsep.join(paths)}
        )
        self._idle: queue.SimpleQueue[Child] = queue.SimpleQueue()

    def effect_of(self, mutant: Specimen) -> Result:
        original, folder = (
            Specimen(mutant.case, mutant.original),
            build_folder(mutant.source.encode()),
        )
        # Only the kernel at fault is then compiled, and the judge finds that one compiled too.
        builds.unpack(builds.pack(build_folder(original.source.encode())), folder)
        try:
            child = self._idle.get_nowait()
        except queue.Empty:
            child = self._nursery.spawn(Limits())
        with contextlib.ExitStack() as spent:
            spent.callback(child.close)
            child.restrict(Limits())
            path, environment = str(original.written().candidate), build_environment(folder)
            child.call("load_original", path=path, device=self.device, environment=environment)
            try:
                path = str(mutant.written().candidate)
                finding = child.call("effect_of", path=path, device=self.device)
            except ChildFailed as failure:
                return {"effect": "crash", "crash": str(failure)[:200]}
            if self.device != "cpu":  # a context is dear, and stray writes cannot reach the host
                spent.pop_all()
                self._idle.put(child)
        return finding

    def close(self) -> None:
        while not self._idle.empty():
            self._idle.get().close()
        self._nursery.close()


class Study:
    def __init__(self, device: str, conditions: str, judges: int, timeout: float | None) -> None:
        """``conditions`` name the hardware and the software."""
        self.device, self.judges = device, judges
        self.deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        oracle = Path(__file__).with_name("effects.py").read_text(encoding="utf-8")
        self.effects = _Notes(conditions, oracle)
        self.verdicts = _Notes(conditions, package_digest("judge/**/*.py", "measure/*.py"))

    def rows(self, subjects: Sequence[tuple[Case, str]], count: int) -> list[Result]:
        with (
            Pool(self.device, judges_per_device=self.judges) as pool,
            contextlib.closing(Oracle(self.device)) as oracle,
        ):
            pool.start(self.judges)
            originals = [Specimen(case, candidate_source(case, how)) for case, how in subjects]
            self._judge(pool, originals)  # first, since that compiles what the mutants share
            mutants = self._sift(oracle, drawn(originals), count)
            oracle.close()
            self._judge(pool, self._changed(mutants))
        return [_row(each, self.effects, self.verdicts) for each in (*originals, *mutants)]

    def _changed(self, mutants: Sequence[Specimen]) -> list[Specimen]:
        return [mutant for mutant in mutants if self.effects[mutant.key]["effect"] in CHANGES]

    def _sift(self, oracle: Oracle, supply: Iterator[Specimen], count: int) -> list[Specimen]:
        """Enough of the supply to hold ``count`` changes or more. A third or so are harmless."""
        mutants: list[Specimen] = []
        lacking = count
        threads = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
        try:
            while wave := list(itertools.islice(supply, lacking * 3 // 2)):
                progress(f"trying {len(wave)} mutants, after {len(mutants)}")
                fresh = [mutant for mutant in wave if mutant.key not in self.effects]
                for mutant, finding in zip(
                    fresh, threads.map(oracle.effect_of, fresh), strict=True
                ):
                    self.effects[mutant.key] = finding
                    self._mind_the_time()
                mutants += wave
                lacking = max(count - len(self._changed(mutants)), 0)
        finally:
            threads.shutdown(cancel_futures=True)
        return mutants

    def _judge(self, pool: Pool, specimens: Sequence[Specimen]) -> None:
        fresh = [specimen for specimen in specimens if specimen.key not in self.verdicts]
        progress(f"judging {len(fresh)} candidates")
        errors = []
        for position, outcome in pool.run([specimen.written() for specimen in fresh]):
            if isinstance(outcome, KernelwrightError):
                errors.append(str(outcome))
                continue
            self.verdicts[fresh[position].key] = {
                "verdict": outcome.verdict,
                "fault": outcome.fault,
                "probe": outcome.probe,
            } | ({} if fresh[position].fault else {"reason": outcome.reason})
            self._mind_the_time()
        if errors:
            raise FailedRow("".join(f"\n{error}" for error in errors))

    def _mind_the_time(self) -> None:
        if time.monotonic() > self.deadline:
            known = f"{len(self.effects)} mutants tried and {len(self.verdicts)} verdicts"
            raise KernelwrightError(f"out of time, with {known}; run it again to go on")


def _row(
    specimen: Specimen, effects: Mapping[str, Result], verdicts: Mapping[str, Result]
) -> Result:
    row: Result = {"problem": specimen.case.name, "kind": "unmutated"}
    if fault := specimen.fault:
        row |= {
            "kind": fault.kind,
            "line": fault.line,
            "before": fault.before,
            "after": fault.after,
        }
        row |= effects[specimen.key]
    return row | verdicts.get(specimen.key, {})
