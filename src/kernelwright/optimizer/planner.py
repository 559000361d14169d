"""Assembles plans from a capture and a choice of candidates."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from kernelwright.base.errors import Unsupported
from kernelwright.base.settings import Settings
from kernelwright.compiler.algebra import LEAST_SHARE, simplified
from kernelwright.compiler.codegen.generate import generate
from kernelwright.compiler.graph.builder import arguments, operation
from kernelwright.compiler.graph.capture import AtenGraph
from kernelwright.compiler.graph.folding import freeze
from kernelwright.compiler.graph.growth import admit_all
from kernelwright.compiler.graph.regions import Region, Site, find_regions
from kernelwright.compiler.graph.stages import anchors_alone, counts_ties
from kernelwright.compiler.graph.symbolic import find_varying_sites, symbols_of
from kernelwright.compiler.patterns import find_patterns, find_streams
from kernelwright.compiler.patterns.packed import PackedLayer, find_packed_layers
from kernelwright.compiler.patterns.recurrent import Recurrence
from kernelwright.compiler.schedule.schedule import Schedule
from kernelwright.optimizer.graphs import WHOLE, Capture, CapturedGraph, Form
from kernelwright.optimizer.job import Job
from kernelwright.optimizer.plan import (
    ALGEBRA,
    AS_WRITTEN,
    AUTOTUNED,
    COMPILE,
    EAGER,
    UNTEMPLATED,
    Evidence,
    Guards,
    Operator,
    Plan,
)
from kernelwright.optimizer.rewrite import leftovers, needs_inductor, rewritten
from kernelwright.optimizer.updates import joint_updates
from kernelwright.runtime.dispatch import hook_counts
from kernelwright.runtime.edits import ATTENTION, CHANNELS_LAST
from kernelwright.runtime.program import Program
from kernelwright.runtime.tracing import autocast_dtype, is_weight
from kernelwright.search.candidates import Candidate

WAITING = frozenset({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape})


def mode_options(mode: str) -> dict[str, Any]:
    if mode == UNTEMPLATED:
        backends = ("max_autotune_gemm_backends", "max_autotune_conv_backends")
        return mode_options(AUTOTUNED) | dict.fromkeys(backends, "ATEN")
    return dict(torch._inductor.list_mode_options("default" if mode == COMPILE else mode))


def mode_suffix(mode: str) -> str:
    """For the name of a plan."""
    return ", without templates" * (mode == UNTEMPLATED)


def _inductor_options(mode: str, form: Form) -> dict[str, Any]:
    """Inductor draws other random numbers than eager does, unless it is told not to."""
    graphs = [aten.graph for aten in form.stages.values() if aten]
    tags = (getattr(node.target, "tags", ()) for graph in graphs for node in graph.nodes)
    is_random = any(torch.Tag.nondeterministic_seeded in each for each in tags)
    is_known = graphs and len(graphs) == len(form.stages)
    return mode_options(mode) | ({} if is_known and not is_random else {"fallback_random": True})


def _attention(form: Form) -> tuple[str, ...]:
    return tuple(edit for edit in form.edits if edit.startswith(ATTENTION))


def _tf32_flag(region: Region) -> str:
    if isinstance(region, Recurrence):
        return "rnn"
    return "conv" if region.convolves else "matmul"


def _waits(node: Node) -> bool:
    """For the card: to count a mask, to read a value, or to hear how a solver fared."""
    name = operation(node).strip("_")
    if name in ("index", "index_put"):
        indices = (index.meta["val"] for index in arguments(node).indices if index is not None)
        return any(index.dtype in (torch.bool, torch.uint8) for index in indices)
    is_solver = name.startswith("linalg_") and not name.endswith("norm")
    return is_solver or not WAITING.isdisjoint(getattr(node.target, "tags", ()))


def _can_replay(form: Form, backward: bool = False) -> bool:
    """A replay repeats the card's work alone, on copies of every input that is no weight."""
    atens = [aten for aten in form.stages.values() if aten and _is_work_of_the_card(aten)]
    if not len(atens) == len(form.stages) == 1 + backward:
        return False
    return not backward or all(map(_passes_only_tensors, atens))


def _passes_only_tensors(aten: AtenGraph) -> bool:
    passed = [*aten.graph.find_nodes(op="placeholder"), *aten.graph.output_node().all_input_nodes]
    values = [node.meta.get("val") for node in passed]
    return all(type(value) is FakeTensor and value.numel() for value in values)


def _is_work_of_the_card(aten: AtenGraph) -> bool:
    for node in aten.graph.nodes:
        tensors = [v for v in tree_leaves(node.meta.get("val")) if isinstance(v, torch.Tensor)]
        if any(t.device != aten.device for t in tensors) and "scalar" not in node.meta:
            return False
        if getattr(node.target, "namespace", "aten") not in ("aten", "prims", "kernelwright"):
            return False
        if _waits(node) or torch.Tag.cudagraph_unsafe in getattr(node.target, "tags", ()):
            return False
        if operation(node) == "copy_" and not is_weight(node.all_input_nodes[0]):
            return False
    return True


def _with_algebra(form: Form, frozen: bool) -> Form:
    """The form itself, if there is too little to gain."""
    simpler = simplified(aten, frozen) if (aten := form.stages.get(WHOLE)) else None
    if simpler is None or simpler.saved_share < LEAST_SHARE:
        return form
    return Form(form.edits, {WHOLE: simpler.aten}, simpler.rewrites)


@dataclass
class _Draft:
    """A plan in the making."""

    mode: str  # of Inductor, for what is left to it
    choices: Mapping[str, Candidate]  # by region key
    evidence: Evidence
    unmasks: bool = True  # also in the graphs that are left whole to Inductor
    algebra: bool = False
    rewrites: list[str] = field(default_factory=list)
    functions: list[str] = field(default_factory=list)
    operators: dict[Operator, Region] = field(default_factory=dict)


class Planner:
    """``taken`` holds the programs of plans that will share a file with these."""

    def __init__(
        self,
        job: Job,
        capture: Capture,
        settings: Settings,
        frozen: bool = False,
        taken: Mapping[str, Program] = {},
        algebra: bool = False,
        packs_from: float = math.inf,  # weights in a layer that is offered to the library
    ) -> None:
        self._packs_from = packs_from
        self.job, self.capture, self.frozen, self.taken = job, capture, frozen, taken
        self.guards = Guards(
            job.device.type,
            capture.inputs,
            job.sizes,
            job.backward,
            autocast=autocast_dtype(job.device.type),
            hooks=sum(hook_counts(job.model)),
        )
        self.sites: dict[AtenGraph, list[Site]] = {}
        self.constant: dict[AtenGraph, set[Node]] = {}
        self.omissions = list(capture.omissions)
        if job.format and not frozen:
            self.omissions.append(
                f"{job.format} needs frozen=True, or each call would quantize again"
            )
        self._first: dict[str, Region] = {}  # equal regions count as the first of them
        self._written = {key: graph.forms for key, graph in capture.graphs.items()}
        self._simplified = {
            key: [_with_algebra(form, frozen) if algebra else form for form in forms]
            for key, forms in self._written.items()
        }
        self.has_algebra = any(f.rewrites for forms in self._simplified.values() for f in forms)
        self.written_uses = self._uses(self._written, settings)
        self._simplified_uses = self._uses(self._simplified, settings)
        self.uses = self.written_uses | self._simplified_uses
        self.layouts = max((len(graph.forms) for graph in capture.graphs.values()), default=1)

    def uses_in(self, plan: Plan) -> Counter[Region]:
        return self._simplified_uses if plan.rewrites else self.written_uses

    def _uses(self, forms: Mapping[str, Sequence[Form]], settings: Settings) -> Counter[Region]:
        uses: Counter[Region] = Counter()
        for name, graph in self.capture.graphs.items():
            most: Counter[Region] = Counter()  # forms are alternatives
            for form in forms[name]:
                sites = [s for key in form.stages for s in self._find_sites(form, key, settings)]
                most |= Counter(self._first.setdefault(s.region.key, s.region) for s in sites)
            uses.update({region: count * graph.calls for region, count in most.items()})
        return uses

    def _find_sites(self, form: Form, key: str, settings: Settings) -> list[Site]:
        if not (aten := form.stages[key]):
            return []
        if aten in self.sites:
            return self.sites[aten]
        constant = self.constant[aten] = freeze(aten) if self.frozen and key == WHOLE else set()
        compares = key != WHOLE and any(counts_ties(each) for each in form.stages.values() if each)
        admit = anchors_alone if compares else admit_all
        if any(map(symbols_of, aten.graph.nodes)):
            sites, skipped = find_varying_sites(aten, settings, admit)
        else:
            sites, reasons = find_packed_layers(aten, constant, self.job.format, self._packs_from)
            self.omissions += reasons
            patterns = find_patterns(aten, settings, sites) if key == WHOLE else []
            sites += [site for site in patterns if constant.isdisjoint(site.outputs)]
            claimed = [*constant, *(node for site in sites for node in site.nodes)]
            # A stage's nodes are in autograd's order, which says little of what belongs together.
            whole = key == WHOLE
            ordinary, skipped = find_regions(
                aten,
                settings,
                claimed,
                admit,
                reorder=not whole,
                concatenate=whole,
                split_norms=whole,
            )
            sites += ordinary
            sites += find_streams(aten, sites, constant) if whole else []
        self.sites[aten] = sites
        self.omissions += [*skipped, *filter(None, (site.stopped_by for site in sites))]
        return self.sites[aten]

    def pytorch_plan(self, mode: str) -> Plan:
        if mode == EAGER:
            return Plan(mode, self.guards)
        if mode == AS_WRITTEN:
            guards = self.pytorch_plan(COMPILE).guards
            graphs = dict.fromkeys(self.capture.graphs, "Staged({}, {}, compiles=False)")
            return Plan(mode, guards, graphs=graphs)
        return self._assembled(mode, _Draft(mode, {}, "measured", unmasks=False), self.layouts - 1)

    def pytorch_variants(self, mode: str) -> list[Plan]:
        """Plans without our kernels that may still beat PyTorch's own in this mode."""
        graphs, modes = self.capture.graphs.values(), {}
        if any(_attention(graph.forms[-1]) for graph in graphs):
            modes[f"{mode} without needless masks"] = mode
        # The tuned mode was chosen over a default mode that lacked cuBLASLt's epilogue.
        if mode == AUTOTUNED and any(graph.fuses_relus for graph in graphs):
            modes[f"{COMPILE} with fused ReLUs"] = COMPILE
        return [
            self._assembled(name, _Draft(its_mode, {}, "measured"), self.layouts - 1)
            for name, its_mode in modes.items()
        ]

    def algebra_plans(self, mode: str) -> list[Plan]:
        """The rewritten graphs without our kernels, if there are any."""
        if not self.has_algebra:
            return []
        name, draft = ALGEBRA + mode_suffix(mode), _Draft(mode, {}, "measured", algebra=True)
        plan = self._assembled(name, draft, self.layouts - 1)
        return [plan] if plan.rewrites else []

    def plan(
        self,
        name: str,
        choices: Mapping[Region, Candidate],
        evidence: Evidence = "measured",
        capability: int = 0,
        layout: int = -1,
        mode: str = COMPILE,
        algebra: bool = False,
    ) -> Plan | None:
        """None if no choice could be applied. Inductor takes whatever is left."""
        by_key = {region.key: each for region, each in choices.items()}
        draft = _Draft(mode, by_key, evidence, algebra=algebra)
        plan = self._assembled(name, draft, layout % self.layouts)
        if not plan.operators or (algebra and not plan.rewrites):
            return None
        generated = [region for each, region in draft.operators.items() if each.program.is_ours]
        if generated and capability:
            tf32 = {_tf32_flag(region) for region in generated if region.tf32}
            flags = () if self.job.precision == "tf32" else tuple(sorted(tf32))
            guards = replace(plan.guards, device_type="cuda", capability=capability, tf32=flags)
            return replace(plan, guards=guards)
        return plan

    def _assembled(self, name: str, draft: _Draft, layout: int) -> Plan:
        offered = self._simplified if draft.algebra else self._written
        forms = {key: each[min(layout, len(each) - 1)] for key, each in offered.items()}
        graphs = {key: self._entry(self.capture.graphs[key], forms[key], draft) for key in forms}
        job = self.job
        on_card = job.on_card and not (job.backward and job.sizes)
        guards = replace(
            self.guards,
            replayed=tuple(
                k for k, form in forms.items() if on_card and _can_replay(form, job.backward)
            ),
        )
        used = {edit for form in forms.values() for edit in form.edits if draft.functions}
        quantized = {
            region.signature
            for operator, region in draft.operators.items()
            if job.format and isinstance(region, PackedLayer) and operator.program.packed
        }
        return Plan(
            name,
            guards,
            draft.evidence,
            tuple(draft.operators),
            graphs,
            tuple(draft.functions),
            {region.key: draft.choices[region.key].name for region in draft.operators.values()},
            (*used & {CHANNELS_LAST}, *self.job.narrowing),
            rewrites=tuple(dict.fromkeys(draft.rewrites)),
            quantized=tuple(sorted(quantized)),
        )

    def _entry(self, graph: CapturedGraph, form: Form, draft: _Draft) -> str:
        """The code for what replaces a graph. Its functions and operators go into the draft."""
        options = _inductor_options(draft.mode, form)
        is_interpreted = draft.evidence == "interpreted"
        stages: dict[str, str | None] = dict.fromkeys(form.stages)
        for key, aten in form.stages.items():
            if not aten:
                continue
            sites = [site for site in self.sites[aten] if site.region.key in draft.choices]
            constant = self.constant[aten]
            # Beside the interpreter speed means nothing, so the rest need not be compiled.
            if not (sites or form.rewrites or (key == WHOLE and (is_interpreted or constant))):
                continue
            apart = constant | joint_updates(aten, sites).nodes
            rest = [node for node in leftovers(aten, sites) if node not in apart]
            compiled = not is_interpreted and (key != WHOLE or needs_inductor(rest))
            operators = {site: self._operator(site, draft, compiled, constant) for site in sites}
            try:
                if key == WHOLE:
                    own = options if compiled else None
                    function = rewritten(aten, graph.order, operators, own, constant)
                else:
                    function = rewritten(aten, None, operators)
            except Unsupported as reason:
                self.omissions.append(f"a graph cannot be written down: {reason}")
                continue
            draft.functions.append(function.source)
            draft.rewrites += form.rewrites
            draft.operators |= {each: site.region for site, each in operators.items()}
            if function.folded:
                return f"Frozen({function.name}_fold, {function.name}, {function.folded})"
            if key == WHOLE:
                return function.name
            stages[key] = function.name
        if not any(stages.values()):
            edits = self.job.narrowing + _attention(form) * draft.unmasks
            return f"Staged({{}}, {options}, {edits})"
        table = ", ".join(f"{key!r}: {function}" for key, function in stages.items())
        return f"Staged({{{table}}}, {options}, {form.edits}, compiles={not is_interpreted})"

    def _operator(self, site: Site, draft: _Draft, compiled: bool, constant: set[Node]) -> Operator:
        region, candidate = site.region, draft.choices[site.region.key]
        program, inputs = candidate.program, list(region.inputs.values())
        if constant and program.kernels and type(region) is Region:
            packing = generate(region, Schedule.parse(candidate.name), packed_once=True)
            at = packing.packed_input
            if packing.packed and at is not None and site.inputs[at] in constant:
                program, inputs[at] = packing.renamed(f"{program.name}_frozen"), packing.packed
        elif program.packed and program.packed_input is not None:
            inputs[program.packed_input] = program.packed
        name = program.name
        while self.taken.get(name, program.renamed(name)) != program.renamed(name):
            name += "x"
        varying = tuple(index for index, node in enumerate(site.inputs) if symbols_of(node))
        is_interpreted = draft.evidence == "interpreted"
        specs = tuple(inputs), tuple(region.outputs)
        into = site.destination if program.kernels else None  # the library makes its own results
        place = (into.output, into.dim, into.start) if into else None
        return Operator(program.renamed(name), *specs, compiled, is_interpreted, varying, place)
