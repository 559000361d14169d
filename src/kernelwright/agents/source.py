"""The agents as a source of candidates for the optimizer."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from kernelwright.agents import form
from kernelwright.agents.chat import CapReached
from kernelwright.agents.evaluator import Evaluator, leads
from kernelwright.agents.handover import blank_task, furthest_first, task_of
from kernelwright.agents.ledger import Attempt, Ledger
from kernelwright.agents.loop import Loop
from kernelwright.agents.settings import LLM
from kernelwright.agents.task import Task
from kernelwright.base.errors import BadInput
from kernelwright.base.files import digest
from kernelwright.base.progress import progress
from kernelwright.compiler.graph.regions import Region
from kernelwright.judge.client import JudgeFailure
from kernelwright.judge.workers import WorkerError
from kernelwright.optimizer.offers import MODEL_WRITTEN, Offers
from kernelwright.search.candidates import Candidate
from kernelwright.search.tuner import Tuner


def offer(
    task: Task, evaluator: Evaluator, tried: Sequence[Attempt]
) -> tuple[Candidate | None, dict[str, Any]]:
    """The fastest kernel that any run has left for this task, if it still leads. Then its row."""
    states = Counter(attempt.state for attempt in tried if attempt.parent)
    counts = ", ".join(f"{count} {state.replace('_', ' ')}" for state, count in states.items())
    row: dict[str, Any] = {"region": task.name, "task": task.id, "floor_ms": task.floor_ms}
    row |= {"rival": task.best_name, "rival_ms": task.best_ms, "attempts": dict(states)}
    row |= {"ms": None, "speedup": None, "speedup_interval": None}
    candidate, outcome = None, "no written kernel was right"
    for best in Ledger().ranked(task.id)[:1]:
        try:
            ms, gain = evaluator.afresh(task, best.source)
        except WorkerError as error:
            outcome = f"the best written kernel no longer runs ({error})"
            break
        row |= {"ms": ms, "speedup": gain.median, "speedup_interval": [gain.low, gain.high]}
        outcome = f"the best written kernel has {gain.median:.2f}x the speed of {task.best_name}"
        if leads(gain):
            program = form.as_program(task.name, best.source)
            candidate = Candidate(f"{MODEL_WRITTEN}({digest(best.source)[:6]})", program)
    verdict = "it is offered to the plan" if candidate else "the generator's result is kept"
    row["summary"] = f"{outcome}, so {verdict}" + f" (attempts: {counts})" * bool(counts)
    return candidate, row | {"offered": candidate is not None}


def _offers(found: Mapping[Region, tuple[Candidate | None, dict[str, Any]]], **more: Any) -> Offers:
    rows = [row for _, row in found.values()]
    lines = [f"Agents on {row['region']}: {row['summary']}" for row in rows]
    lines = lines or ["Agents: no region that they can take is far from its floor"]
    lines += [f"Agents stopped early: {more['stopped']}"] if more.get("stopped") else []
    candidates = {region: candidate for region, (candidate, _) in found.items() if candidate}
    return Offers(candidates, {"regions": rows, "lines": lines, **more})


def stored_offers(tuner: Tuner, uses: Mapping[Region, int]) -> Offers:
    """What earlier runs and outside agents have written. No model is asked."""
    found, ledger = {}, Ledger()
    with Evaluator() as evaluator:
        for region in (each for each in uses if not each.varies):
            if ledger.ranked(blank_task(tuner, region, uses[region]).id) and (
                task := task_of(tuner, region, uses[region], evaluator)
            ):
                found[region] = offer(task, evaluator, ledger.attempts(task.id))
    return _offers(found)


class Agents:
    """The endpoint is tried at once, so that a wrong one costs no search."""

    def __init__(self, llm: LLM) -> None:
        from kernelwright.agents.endpoint import Endpoint

        self.llm, self.endpoint, self.ledger = llm, Endpoint(llm), Ledger()
        self.endpoint.check()

    def _work_on(self, task: Task, evaluator: Evaluator, run: str) -> None:
        self.endpoint.resume(run)
        llm, language = self.llm, task.language(self.llm.language)
        given = self.endpoint, evaluator, self.ledger, llm.switches, language, run
        loop = Loop(task, *given, model=llm.model)
        attempts = loop.rounds(llm.rounds)
        if llm.switches.learns:
            from kernelwright.agents.skills.learning import learn

            learn(loop, attempts)

    def __call__(self, tuner: Tuner, uses: Mapping[Region, int]) -> Offers:
        llm, found, unjudged = self.llm, {}, []
        stopped = "the search was interrupted" if tuner.interrupted else None
        with Evaluator() as evaluator:
            for region in furthest_first(tuner, uses)[: llm.regions]:
                if not (task := task_of(tuner, region, uses[region], evaluator)):
                    continue
                run = digest(task.id, llm.model, llm.url, llm.preset, task.language(llm.language))
                try:
                    if not stopped:
                        progress(f"asking {llm.model} for {task.name}")
                        self._work_on(task, evaluator, run)
                except CapReached as cap:
                    stopped = str(cap)
                except (BadInput, JudgeFailure) as error:  # of this task, and not of a kernel
                    unjudged.append(f"Agents left {task.name}, which cannot be judged: {error}")
                except KeyboardInterrupt:
                    stopped, tuner.interrupted = "interrupted", True
                    progress("interrupted: going on with the best so far (Ctrl-C again to quit)")
                found[region] = offer(task, evaluator, self.ledger.attempts(task.id, run))
        spent = self.endpoint.spent._asdict()
        offers = _offers(found, model=llm.model, preset=llm.preset, stopped=stopped, **spent)
        offers.report["lines"] += unjudged
        return offers
