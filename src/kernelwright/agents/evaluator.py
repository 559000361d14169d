"""The one evaluator: the judge says whether a kernel is right, and the tuner picks its numbers."""

import random
import statistics
from dataclasses import asdict, replace
from typing import Any, Protocol, Self

from kernelwright.agents import feedback, form, judged, trials
from kernelwright.agents.ledger import Evaluation
from kernelwright.agents.settings import CUDA, DEBUG, PROFILE, STATIC, TRITON
from kernelwright.agents.task import Task
from kernelwright.base.errors import tells_of_no_memory
from kernelwright.judge.client import Judge, retried
from kernelwright.judge.workers import Worker, WorkerError
from kernelwright.measure.timer import NOT_CAPTURED, Estimate, speedup
from kernelwright.ops.settings import Choice
from kernelwright.optimizer.criteria import LEAST_GAIN
from kernelwright.runtime.program import Program
from kernelwright.search.choices import ChoiceOrder
from kernelwright.search.lab import COMPILE_TIMEOUT, LIBRARY_TIMEOUT, VERIFY_TIMEOUT

JUDGE_SECONDS = 120.0
JUDGED_CHOICES = 2  # that were faster than the writer's own, before that one is kept
FRESH_ROUNDS = 7


def leads(gain: Estimate) -> bool:
    """Of a speedup from ``Evaluator.afresh``."""
    return gain.median > LEAST_GAIN and gain.low > 1


class Evaluates(Protocol):
    def evaluate(self, task: Task, source: str, trials: int = 1) -> Evaluation: ...


class Evaluator:
    """Written code runs only in its processes, which start when they are first needed."""

    def __init__(self) -> None:
        self._judges: dict[str, Judge] = {}
        self._worker, self._profiler = Worker(trials.__name__), Worker(trials.__name__)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Any thread may call this. The next kernel starts new processes."""
        self._worker.stop()
        self._profiler.stop()
        for judge in [*self._judges.values()]:
            judge.close()

    def evaluate(self, task: Task, source: str, trials: int = 1) -> Evaluation:
        """``trials`` of its parameters are timed. A fault that is not the kernel's raises."""
        try:
            own, ranges = form.declared(source)
            if form.language_of(source) == CUDA and not task.capability:
                raise form.BadForm("CUDA needs a GPU, and this task is for the CPU")
            static = {STATIC: feedback.static_text(source)}
        except (form.BadForm, RecursionError) as error:
            return Evaluation("compile", str(error), source, feedback={DEBUG: str(error)})
        found = self._rejection(task, source)
        if found is None and form.language_of(source) == TRITON and not task.capability:
            found = Evaluation("correct", "right in Triton's interpreter, and not timed", source)
        found = found or self._tuned(task, source, form.choices_of(ranges), trials)
        said = {DEBUG: found.detail or "The judge accepts it."} | static | found.feedback
        return replace(found, parameters=found.parameters or own, feedback=said)

    def _call(self, step: str, timeout: float, task: Task, program: Program, **more: Any) -> Any:
        # Once profiled, a process launches kernels more slowly. A CUDA graph hides that.
        is_apart = step == "profile_program" and task.capability and not task.device_time
        worker = self._profiler if is_apart else self._worker
        try:
            given = {"program": asdict(program), "region": task.region}
            return worker.call(step, timeout, **given, **more)
        except WorkerError as error:
            if NOT_CAPTURED in str(error) or tells_of_no_memory(str(error)):
                worker.stop()
            raise

    def _rejection(self, task: Task, source: str) -> Evaluation | None:
        device, program = task.region["device"], form.as_program(task.name, source)
        job = judged.job_for(task, judged.candidate_file(task, program), JUDGE_SECONDS)
        judge = self._judges.setdefault(device, Judge(device))
        verdict = retried(lambda: judge.check(job))
        return None if verdict.accepted else Evaluation(*judged.fault_in(verdict), source)

    def time(self, task: Task, program: Program) -> float:
        """Milliseconds, as the tuner's trials measure them."""
        timeout = COMPILE_TIMEOUT if program.is_ours else LIBRARY_TIMEOUT
        step = "time_written" if program.is_written else "time_program"
        ms, peak = self._call(step, timeout, task, program, device_time=task.device_time)
        if program.is_written and task.most_bytes and (peak or 0) > task.most_bytes:
            raise WorkerError(f"it allocates {peak:,} bytes, and may have {task.most_bytes:,.0f}")
        return float(ms)

    def _tuned(self, task: Task, source: str, choices: list[Choice], trials: int) -> Evaluation:
        own, *others = choices
        random.Random(0).shuffle(others)
        order, times, failure = ChoiceOrder([own, *others]), list[tuple[float, Choice]](), ""
        for _ in range(min(trials, len(choices))):
            choice = order.next(min(times, key=lambda pair: pair[0])[1] if times else None)
            try:
                program = form.as_program(task.name, form.with_values(source, choice))
                times.append((self.time(task, program), choice))
            except WorkerError as error:
                failure = failure or str(error)
        times.sort(key=lambda pair: pair[0])
        found = Evaluation("runtime", failure, source)
        for rank, (ms, choice) in enumerate(times):
            if rank >= JUDGED_CHOICES and choice is not own:
                continue
            tuned = form.with_values(source, choice)
            # Other numbers make another kernel, which the judge has not seen.
            rejection = None if choice is own else self._rejection(task, tuned)
            found = rejection or self._finished(task, tuned, ms, choice)
            if found.state == "correct":
                break
        return found

    def _finished(self, task: Task, source: str, ms: float, choice: Choice) -> Evaluation:
        """A plan's tolerance is tighter than the judge's, and a NaN must spread as in PyTorch."""
        program = form.as_program(task.name, source)
        try:
            if failure := self._call(
                "verify_program", VERIFY_TIMEOUT, task, program, with_nan=True
            ):
                return Evaluation("mismatch", failure, source)
            return replace(self.profiled(task, program, ms), source=source, parameters=choice)
        except WorkerError as error:
            return Evaluation("runtime", str(error), source)

    def profiled(self, task: Task, program: Program, ms: float) -> Evaluation:
        """Of a program that is known to be right."""
        kernels = self._call("profile_program", LIBRARY_TIMEOUT, task, program)
        said = {PROFILE: feedback.profile_text(task, ms, kernels)}
        return Evaluation(
            "correct", ms=ms, feedback=said, bottleneck=feedback.bottleneck_of(task, kernels)
        )

    def afresh(self, task: Task, source: str) -> tuple[float, Estimate]:
        """Its time, and its speedup over the task's best, in turns and in a new process.

        The fastest of many trials owes something to luck, and a kernel may have spoilt its process.
        """
        self._worker.stop()
        programs = Program.from_json(task.best), form.as_program(task.name, source)
        rounds = [[self.time(task, each) for each in programs] for _ in range(FRESH_ROUNDS)]
        theirs, ours = zip(*rounds, strict=True)
        return statistics.median(ours), speedup(theirs, ours)
