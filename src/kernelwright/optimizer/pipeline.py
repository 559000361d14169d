"""The whole path: capture, regions, search, plans and acceptance."""

import collections
import contextlib
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from kernelwright.base.errors import BadInput, NoRoom, Unsupported, describe, is_out_of_memory
from kernelwright.base.progress import progress
from kernelwright.base.settings import Settings
from kernelwright.base.target import Target
from kernelwright.base.tensors import TensorSpec
from kernelwright.compiler.graph.regions import Region
from kernelwright.compiler.patterns.packed import LEAST_WEIGHTS
from kernelwright.judge.probes import private_rng
from kernelwright.judge.problem import blamed_on_user
from kernelwright.measure.floor import FlopCount, work
from kernelwright.measure.timer import peak_memory
from kernelwright.optimizer import report
from kernelwright.optimizer.accept import Acceptance
from kernelwright.optimizer.cases import cases_of
from kernelwright.optimizer.criteria import allowed_bytes
from kernelwright.optimizer.dropin import Built
from kernelwright.optimizer.field import ModelSize
from kernelwright.optimizer.graph_layers import WITHOUT_PROOF, GraphLayers, pyg_layers
from kernelwright.optimizer.graphs import capture
from kernelwright.optimizer.job import Job, Options
from kernelwright.optimizer.offers import MODEL_WRITTEN, Source
from kernelwright.optimizer.peers import peer
from kernelwright.optimizer.plan import ALGEBRA, EAGER, UNTEMPLATED, Plan
from kernelwright.optimizer.planner import Planner, mode_suffix
from kernelwright.optimizer.proof import Accepted
from kernelwright.optimizer.searched import ceilings_of, regions_in, search_progress
from kernelwright.optimizer.steps import NoGradient
from kernelwright.runtime.program import Program
from kernelwright.runtime.tracing import tensors_in
from kernelwright.search.candidates import LIBRARY, Candidate, is_library
from kernelwright.search.tuner import Tuner
from kernelwright.search.unmeasured import checked_kernels, excess, quick_to_interpret
from kernelwright.search.workshop import Workshop

GENERATED, PER_REGION, CLEAR = "generated kernels", "the best per region", "the clear winners"
FEW_REGIONS = 3  # with more, compiling the library's winners one by one takes too long
CLEAR_LEAD = 0.15  # of the library's time; Inductor may win less back by fusing across regions


@dataclass(frozen=True)
class Outcome:
    plans: list[Plan]  # for each case: for this device, then for the target if there is one
    built: Built
    report: report.Report


def run_pipeline(
    job: Job,
    options: Options,
    build: Callable[[list[Plan]], Built],
    workshop: Workshop,
    path: Path | None = None,  # of the model's file, for messages
    source: Source | None = None,
) -> Outcome:
    if source and options.force and not job.on_card:
        raise BadInput("on the CPU, force interprets the generator's kernels and times no others")
    if options.target and job.device.type != "cpu":
        raise BadInput("target writes kernels for an absent card, so the model must be on the CPU")
    if job.on_card and options.budget:
        workshop.start(str(job.device))  # its imports then run beside the capture
    cases, done = cases_of(job.example, options), list[Outcome]()
    share = replace(options, budget=options.budget / len(cases))
    skipped = {}
    waiting = collections.deque(cases)
    while waiting:
        case = waiting.popleft()
        if len(cases) > 1 or case.is_part:
            progress(f"planning {case.name}")
        taken = _programs([plan for outcome in done for plan in outcome.plans])
        is_optional = case.backward and options.also_backward
        try:
            with private_rng(job.device), torch.no_grad():
                run = _Run(case.job(job, options.precision), share, workshop, taken, source)
                outcome = run.outcome(build, path)
            if run.misses_sizes and (parts := case.parts()):
                waiting.extendleft(reversed(parts))
                continue
            done.append(outcome)
            done[-1].report["case"] = case.name
            done[-1].plans[:] = [replace(plan, bucket=case.bucket) for plan in done[-1].plans]
        except NoRoom:
            raise
        except Exception as error:
            reason = describe(error)
            if is_out_of_memory(error) and pyg_layers(job.model):
                reason += f". {WITHOUT_PROOF}"
            if is_optional and (isinstance(error, BadInput) or is_out_of_memory(error)):
                skipped[case.name] = reason
            elif isinstance(error, BadInput) or not is_out_of_memory(error):
                raise
            else:
                raise BadInput(f"ran out of memory while optimizing: {reason}") from error
    first, *others = done
    first.built.dispatchers.extend(each for other in others for each in other.built.dispatchers)
    first.report["others"] = [other.report for other in others]
    first.report["rejected"] |= skipped
    return replace(first, plans=[plan for outcome in done for plan in outcome.plans])


@contextlib.contextmanager
def search_alone(
    job: Job, options: Options, workshop: Workshop, path: Path | None = None
) -> Iterator[tuple[Tuner, Mapping[Region, int]]]:
    """What a source is given for the example's own case. No plan is built or accepted."""
    if job.on_card and options.budget:
        workshop.start(str(job.device))
    case = cases_of(job.example, options)[0]
    try:
        with private_rng(job.device), torch.no_grad():
            run = _Run(case.job(job, options.precision), options, workshop, {})
            planner, tuner, _ = run.prepared(path)
            _search(planner, tuner, options.budget)
            run.choices(planner, tuner)  # which verifies the winners
            yield tuner, planner.uses
    except Exception as error:
        if isinstance(error, BadInput) or not is_out_of_memory(error):
            raise
        raise BadInput(f"ran out of memory while searching: {describe(error)}") from error


def _programs(plans: Sequence[Plan]) -> dict[str, Program]:
    return {each.program.name: each.program for plan in plans for each in plan.operators}


@dataclass
class _Run:
    """For one case."""

    job: Job
    options: Options
    workshop: Workshop
    taken: dict[str, Program]
    source: Source | None = None
    misses_sizes: bool = False  # of its bucket

    def prepared(self, path: Path | None) -> tuple[Planner, Tuner, dict[str, int]]:
        """Ready to search. Last comes the model's work, by ceiling."""
        job, options = self.job, self.options
        amounts, eager_bytes = self._first_runs(path)
        found = capture(job, options.frozen)
        offered = options.algebra, 0 if options.force else LEAST_WEIGHTS
        planner = Planner(job, found, job.settings, options.frozen, self.taken, *offered)
        regions = len(planner.written_uses)
        progress(f"captured {len(found.graphs)} graph(s) with {regions} distinct region(s)")
        # The libraries follow the user's flags, so only our kernels can use a TF32 that is off.
        force = options.force or job.settings.matmul_tf32 > Settings.current().matmul_tf32
        most_bytes = allowed_bytes(eager_bytes) if eager_bytes and not options.force else math.inf
        tuner = Tuner(job.device, job.settings, self.workshop, force, most_bytes)
        tuner.device_time = planner.written_uses.total() > FEW_REGIONS
        return planner, tuner, amounts

    def outcome(self, build: Callable[[list[Plan]], Built], path: Path | None) -> Outcome:
        job, options = self.job, self.options
        planner, tuner, amounts = self.prepared(path)
        found, regions = planner.capture, len(planner.written_uses)
        force, is_large = tuner.force, tuner.device_time
        extra: list[Plan] = []
        target_report = None
        if options.target:
            settings = job.with_precision(Settings.current())
            for_card = Planner(job, found, settings, options.frozen, self.taken)
            extra, target_report = self._for_target(
                for_card, Target.named(options.target), settings
            )
        acceptance = Acceptance(job, lambda plan: build([plan, *extra]))

        accepted: Accepted | None = None
        offers, layers = None, GraphLayers(job, planner, options.force)
        if options.force and job.device.type == "cpu":
            interpreted = layers.interpreted() + self._interpreted(planner)
            accepted = next(filter(None, map(acceptance.unmeasured, interpreted)), None)
        began, seconds = time.monotonic(), 0.0
        if accepted is None:
            _search(planner, tuner, options.budget)
            seconds = time.monotonic() - began
            choices = self.choices(planner, tuner)
            offers = self.source(tuner, planner.uses) if self.source else None
            if offers and offers.candidates:
                others = choices.get(PER_REGION, choices[GENERATED])
                choices[f"{MODEL_WRITTEN} kernels"] = others | offers.candidates
            reserves = {CLEAR: choices.pop(CLEAR)} if CLEAR in choices else {}
            plans = partial(_measured_plans, planner, tuner.target.capability)

            swaps = layers.measured()

            def alone(mode: str, is_due: bool) -> list[Plan]:
                return planner.algebra_plans(mode) if is_due and not force else []

            def first(mode: str) -> list[Plan]:
                once = swaps if mode != UNTEMPLATED else []  # which is a second try
                return once + plans(choices, mode) + alone(mode, not is_large)

            # A large model takes long to compile, so there algebra alone is a reserve.
            accepted = acceptance.fastest(
                first,
                lambda mode: (
                    plans(reserves, mode) + alone(mode, is_large) + planner.pytorch_variants(mode)
                ),
                planner.pytorch_plan,
                ModelSize(sum(g.operations * g.calls for g in found.graphs.values()), regions),
                options,
            )

        self.misses_sizes = acceptance.misses_sizes
        gains = acceptance.gains(accepted) if accepted.samples else None
        for dispatcher in accepted.built.dispatchers:
            dispatcher.start_afresh()
        # A packed weight is fewer bytes than the model's floor counts.
        is_bound = amounts and not accepted.plan.packs
        least = tuner.floor(amounts) if is_bound and accepted.samples else None
        rejections = tuner.out_of_memory | acceptance.rejections
        ceilings = ceilings_of(amounts, planner.uses_in(accepted.plan), tuner) if least else {}
        written = report.describe_outcome(
            job, accepted, planner, tuner, rejections, least, ceilings
        )
        written["gains"] = gains
        written["search"] = {
            "budget_seconds": options.budget,
            "seconds": seconds,
            "interrupted": tuner.interrupted,
            **search_progress(regions_in(accepted.plan, planner), tuner),
        }
        written["agents"] = offers.report if offers else None
        written["target"] = target_report
        return Outcome([accepted.plan, *extra], accepted.built, written)

    def _first_runs(self, path: Path | None) -> tuple[dict[str, int], int | None]:
        """The model's work, by ceiling, and eager's peak memory."""
        job = self.job

        def measure() -> tuple[dict[str, int], int | None]:
            args, kwargs = job.arguments()
            call = peer(job, EAGER, (args, kwargs))
            try:
                with blamed_on_user("forward", path):
                    for smaller in job.smaller:
                        peer(job, EAGER, job.arguments(smaller))()
                    moved = tensors_in(args, kwargs, call(), [*job.model.parameters()])
                    specs = [TensorSpec.of(t) for t in moved if t.layout == torch.strided]
                    del moved
                    peak = peak_memory(call, job.device)
            except BadInput as error:
                raise (
                    error.__cause__ if isinstance(error.__cause__, NoGradient) else error
                ) from None
            # Higher-order operators refuse to run under a dispatch mode. They leave it no floor.
            with contextlib.suppress(NotImplementedError), FlopCount(job.settings) as count:
                call()
                return work(count.flops, specs), peak
            return {}, peak

        with job.lock.held():
            return measure()

    def choices(self, planner: Planner, tuner: Tuner) -> dict[str, dict[Region, Candidate]]:
        """By the name of a plan."""
        guess = tuner.force or len(planner.written_uses) == 1
        winners = {
            region: winner
            for region, winner in tuner.winners(planner.uses, lambda _: guess).items()
            if winner.name != LIBRARY  # Inductor does the same with a product that is left to it
        }

        def lead(region: Region) -> float:
            library = tuner.ranked(region, library=True)
            return (tuner.gain_ms(region) or 0) / (library[0].ms or 1) if library else math.inf

        if tuner.force and not self.options.force:  # wherever the library has the precision too
            allowed = Settings.current().conv_tf32
            winners = {
                region: winner
                for region, winner in winners.items()
                if lead(region) > 0 or (region.tf32 and not (region.convolves and allowed))
            }
        # Between library regions, Inductor's own choice of layouts may beat converting at each.
        choices = {GENERATED: {r: each for r, each in winners.items() if not is_library(each.name)}}
        if tuner.device_time or self.job.sizes or self.job.backward:
            if not tuner.force:
                clear = {r: each for r, each in choices[GENERATED].items() if lead(r) > CLEAR_LEAD}
                choices[CLEAR] = clear
        else:
            choices[PER_REGION] = winners
        return {n: c for n, c in choices.items() if n == GENERATED or c != choices[GENERATED]}

    def _interpreted(self, planner: Planner) -> list[Plan]:
        target, choices = Target.named(self.options.target or "sm_90"), {}
        for region in planner.uses:
            if excess(region) > 1:
                planner.omissions.append(f"{region.operations[0]}: too large for the interpreter")
            elif candidate := quick_to_interpret(region, target):
                choices[region] = candidate
        plans = (
            planner.plan(GENERATED + suffix, choices, "interpreted", algebra=algebra)
            for algebra, suffix in _with_and_without_algebra(planner)
        )
        return [plan for plan in plans if plan]

    def _for_target(
        self, planner: Planner, target: Target, settings: Settings
    ) -> tuple[list[Plan], dict[str, Any]]:
        choices: dict[Region, Candidate] = {}
        rows = []
        for region in planner.uses:
            progress(f"writing {' -> '.join(report.outline(region.operations))} for {target.name}")
            try:
                checked = checked_kernels(region, target, settings, self.workshop)
            except Unsupported as reason:
                planner.omissions.append(f"{region.operations[0]}: {reason}")
                continue
            # The CPU's plan shares the file, and may have another program for the same region.
            program = checked.candidate.program
            choices[region] = Candidate(
                checked.candidate.name, program.renamed(f"{program.name}_{target.name}")
            )
            sizes = {name: str(spec) for name, spec in checked.inputs.items()}
            row = report.describe_region(region, planner.uses[region], checked.candidate.name)
            rows.append(row | {"interpreted_at": sizes})
        name = f"{GENERATED} for {target.name}"
        plan = planner.plan(name, choices, "compiled", target.capability)
        described = {
            "name": target.name,
            "evidence": "compiled" if plan else None,
            "regions": rows if plan else [],
            "left_to_pytorch": list(dict.fromkeys(planner.omissions)),
        }
        return [plan] if plan else [], described


def _search(planner: Planner, tuner: Tuner, budget: float) -> None:
    """Regions that algebra has made are small, so beside the others they would get no turn."""
    made = {r: uses for r, uses in planner.uses.items() if r not in planner.written_uses}
    share = min(max(len(made) / len(planner.uses), 1 / 4), 1 / 2) if made else 0
    tuner.search(planner.written_uses, budget * (1 - share))
    if made and not tuner.interrupted:
        tuner.search(made, budget * share)


def _with_and_without_algebra(planner: Planner) -> list[tuple[bool, str]]:
    """With what each adds to a plan's name."""
    return [(True, f" and {ALGEBRA}")] * planner.has_algebra + [(False, "")]


def _measured_plans(
    planner: Planner, capability: int, choices: dict[str, dict[Region, Candidate]], mode: str
) -> list[Plan]:
    plans = (
        planner.plan(
            name + suffix + ", channels last" * layout + mode_suffix(mode),
            *(chosen, "measured", capability, layout, mode, algebra),
        )
        for name, chosen in choices.items()
        for layout in range(planner.layouts)
        for algebra, suffix in _with_and_without_algebra(planner)
    )
    return [plan for plan in plans if plan]
