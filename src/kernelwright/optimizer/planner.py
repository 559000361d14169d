"""Assembles plans from a capture and a choice of candidates."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from kernelwright.base.errors import Unsupported
from kernelwright.base.settings import Settings
from kernelwright.compiler.graph.builder import operation
from kernelwright.compiler.graph.regions import Region, Site
from kernelwright.compiler.patterns import find_sites
from kernelwright.optimizer.graphs import Capture
from kernelwright.optimizer.job import Job
from kernelwright.optimizer.plan import (
    EAGER,
    MAX_AUTOTUNE,
    Evidence,
    Guards,
    Operator,
    Plan,
    graph_function,
)
from kernelwright.optimizer.rewrite import inductor_options, leftovers, needs_inductor, rewritten
from kernelwright.runtime.dispatch import autocast_dtype, count_hooks
from kernelwright.search.candidates import Candidate


def mode_options(mode: str) -> dict[str, Any]:
    # CUDA graphs would overwrite the outputs of earlier calls, which a drop-in must not do.
    name = "max-autotune-no-cudagraphs" if mode == MAX_AUTOTUNE else "default"
    return dict(torch._inductor.list_mode_options(name))


class Planner:
    def __init__(self, job: Job, capture: Capture, settings: Settings) -> None:
        self.capture = capture
        self.guards = Guards(
            job.device.type,
            capture.inputs,
            autocast=autocast_dtype(job.device.type),
            hooks=count_hooks(job.model),
        )
        self.sites: dict[str, list[Site]] = {}  # by graph
        self.omissions = list(capture.omissions)
        self.uses: Counter[Region] = Counter()  # equal regions count as the first of them
        first: dict[str, Region] = {}
        for key, graph in capture.graphs.items():
            self.sites[key], skipped = find_sites(graph.aten, settings) if graph.aten else ([], [])
            self.omissions += skipped
            for site in self.sites[key]:
                self.uses[first.setdefault(site.region.key, site.region)] += graph.calls
                if site.stopped_by:
                    self.omissions.append(site.stopped_by)

    def pytorch_plan(self, mode: str) -> Plan:
        graphs: dict[str, str | dict[str, Any]] = {
            key: mode_options(mode) | inductor_options(graph.aten)
            for key, graph in self.capture.graphs.items()
        }
        return Plan(mode, self.guards, graphs={} if mode == EAGER else graphs)

    def plan(
        self,
        name: str,
        choices: Mapping[Region, Candidate],
        evidence: Evidence = "measured",
        capability: int = 0,
    ) -> Plan | None:
        """None if no choice could be applied. Inductor takes whatever is left."""
        by_key = {region.key: candidate for region, candidate in choices.items()}
        graphs: dict[str, str | dict[str, Any]] = {}
        operators: dict[Operator, Region] = {}
        updates_inputs = False
        for key, graph in self.capture.graphs.items():
            graphs[key] = inductor_options(graph.aten)
            chosen = [site for site in self.sites[key] if site.region.key in by_key]
            programs = {site: by_key[site.region.key].program for site in chosen}
            # Beside the interpreter speed means nothing, so the rest need not be compiled.
            if not graph.aten or not (programs or evidence == "interpreted"):
                continue
            rest = leftovers(graph.aten, chosen)
            compiled = evidence != "interpreted" and needs_inductor(rest)
            try:
                function = graph_function(key, evidence)
                graphs[key] = rewritten(function, graph.aten, graph.order, programs, compiled)
            except Unsupported as reason:
                self.omissions.append(f"a graph cannot be written down: {reason}")
                continue
            updates_inputs |= any(operation(node) == "copy_" for node in rest)
            for site, program in programs.items():
                specs = tuple(site.region.inputs.values()), tuple(site.region.outputs)
                operators[Operator(program, *specs, compiled)] = site.region
        if not operators:
            return None
        generated = [region for operator, region in operators.items() if operator.program.kernels]
        guards = replace(self.guards, updates_inputs=updates_inputs)
        if generated and capability:
            tf32 = tuple(sorted({_kind(region) for region in generated if region.tf32}))
            guards = replace(guards, device_type="cuda", capability=capability, tf32=tf32)
        names = {region.key: by_key[region.key].name for region in operators.values()}
        return Plan(name, guards, evidence, tuple(operators), graphs, names)


def _kind(region: Region) -> str:
    return "conv" if region.convolves else "matmul"
