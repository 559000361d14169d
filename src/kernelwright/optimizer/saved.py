"""Plans as a file, from which a drop-in is built again without a search."""

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from kernelwright.base.errors import BadInput, KernelwrightError, describe
from kernelwright.base.files import digest
from kernelwright.base.progress import progress
from kernelwright.base.reading import check_format, read_bytes
from kernelwright.base.target import Target, software
from kernelwright.base.tensors import TensorSpec
from kernelwright.judge.probes import private_rng
from kernelwright.judge.values import storage
from kernelwright.optimizer.cases import Case
from kernelwright.optimizer.criteria import Rejected
from kernelwright.optimizer.dropin import Built
from kernelwright.optimizer.job import Arguments, Job
from kernelwright.optimizer.plan import Plan
from kernelwright.optimizer.proof import Prover
from kernelwright.optimizer.report import Report
from kernelwright.runtime.build import compile_kernel
from kernelwright.runtime.hazards import hazard_in

FORMAT = 1
PLAN_FILE = "plan.json"
MOST_BYTES = 2**28
_UNTIMED_REGION: dict[str, Any] = {"floor": None, "chosen_ms": None, "library_ms": {}}


def environment(device: torch.device) -> dict[str, str]:
    """Where a verification holds."""
    return {"device": Target.of(device).name, **software()}


def weights_signature(model: torch.nn.Module) -> str:
    tensors = [*model.named_parameters(), *model.named_buffers()]
    return digest(sorted((name, str(TensorSpec.of(tensor))) for name, tensor in tensors))


def _checksum(fields: Mapping[str, Any]) -> str:
    """A plan holds code, which runs unchecked where its environment is the same."""
    return digest(json.loads(json.dumps({**fields, "environment": None})))


@dataclass(frozen=True)
class Saved:
    plans: list[Plan]
    report: Report
    environment: dict[str, str]
    weights: str  # their signature
    example: Any  # its outline, or None if it has none

    @classmethod
    def of(cls, job: Job, plans: list[Plan], report: Report) -> "Saved":
        try:
            example = _outline(job.example)
        except TypeError:
            example = None
        return cls(plans, report, environment(job.device), weights_signature(job.model), example)

    def text(self) -> str:
        fields = {"format": FORMAT, **vars(self), "plans": [*map(asdict, self.plans)]}
        return json.dumps(fields | {"checksum": _checksum(fields)}, indent=1) + "\n"

    @classmethod
    def parse(cls, text: str | bytes, source: object) -> "Saved":
        try:
            fields = json.loads(text)
            check_format(fields["format"], FORMAT)
            if "checksum" not in fields:
                fields["environment"] = {}  # so that it is verified again
            elif fields.pop("checksum") != _checksum(fields):
                advice = "if that was on purpose, delete its checksum, and it is verified again"
                raise BadInput(f"it has changed since it was verified; {advice}")
            del fields["format"]
            plans = [*map(Plan.from_json, fields.pop("plans"))]
            if not plans:
                raise BadInput("it holds no plan")
            return cls(plans, Report(fields.pop("report")), **fields)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            reason = error if isinstance(error, BadInput) else describe(error)
            raise BadInput(f"{source} cannot be used as a saved plan: {reason}") from error

    @classmethod
    def read(cls, path: Path) -> "Saved":
        path = path / PLAN_FILE if path.is_dir() else path
        return cls.parse(read_bytes(path, MOST_BYTES), path)

    def drawn_example(self, device: torch.device) -> Arguments:
        if self.example is None:
            raise BadInput(
                "the plan must be verified here, and its example holds objects that could not be "
                "saved; use kernelwright.load, and give it example_inputs"
            )
        with private_rng(device):
            example: Arguments = _drawn(self.example, device)
        return example

    def moved_to(self, job: Job) -> "Saved":
        """Its times were measured elsewhere, and say nothing of this card or software."""
        capability = Target.of(job.device).capability

        def moved(plan: Plan) -> Plan:
            if plan.guards.capability and plan.guards.device_type == job.device.type:
                return replace(plan, guards=replace(plan.guards, capability=capability))
            return plan

        def unmeasured(report: Mapping[str, Any]) -> Report:
            summary = f"{report['plan']}, planned on {report['device']} and not timed here"
            blank = dict.fromkeys(
                ("speedup", "speedup_interval", "speedup_parts", "gains", "best_peer", "floor")
            )
            evidence = "compiled" if report["evidence"] == "measured" else report["evidence"]
            here = {"device": Target.of(job.device).name, "software": software()}
            figures: dict[str, Any] = {
                "times_ms": {},
                "peak_bytes": {},
                "ceilings": {},
                "regions": [region | _UNTIMED_REGION for region in report["regions"]],
                "search": report["search"] | {"progress": []},
                "evidence": evidence,
                "summary": summary,
            }
            others = {"others": [*map(unmeasured, report.get("others", ()))]}
            return Report({**report, **blank, **here, **figures, **others})

        plans, report = [*map(moved, self.plans)], unmeasured(self.report)
        return replace(self, plans=plans, report=report, environment=environment(job.device))

    def verified(self, job: Job, build: Callable[[list[Plan]], Built]) -> "Saved":
        """Each plan for this kind of device, in the module that ``build`` makes of it alone."""
        own = [plan for plan in self.plans if plan.guards.device_type == job.device.type]
        if not own:
            kind = self.plans[0].guards.device_type
            raise BadInput(f"the plan is for {kind}, but the model is on {job.device.type}")
        errors = []
        for plan in own:
            case = Case(plan.guards.backward, plan.bucket)
            progress(f"checking {case.name}")
            with private_rng(job.device), torch.no_grad():
                sized = case.job(job, self.report["precision"])
                first = [plan, *(other for other in self.plans if other is not plan)]
                prover = Prover(sized, lambda _, first=first: build(first))  # type: ignore[misc]
                try:
                    built = prover.started(plan)
                    _refuse_hazards(plan)
                    errors.append(prover.verified(plan, built).errors)
                except Rejected as reason:
                    message = f"the plan failed its check here, so optimize again: {reason}"
                    raise KernelwrightError(message) from reason
        return replace(self, report=Report(self.report, errors=errors[0]))


def _refuse_hazards(plan: Plan) -> None:
    """The search read other machine code, and a race shows in few runs."""
    programs = [each.program for each in plan.operators] if plan.guards.capability else []
    for kernel in {kernel for program in programs for kernel in program.kernels}:
        if hazard := hazard_in(compile_kernel(kernel, plan.guards.capability)):
            raise Rejected(f"{kernel.name} {hazard}")


def _outline(value: Any) -> Any:
    """Shapes and ranges, but none of the user's data. Raises TypeError for other objects."""
    if type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided:
        fields = asdict(TensorSpec.of(value)) | {"requires_grad": value.requires_grad}
        if not value.is_floating_point() and not value.is_complex() and value.numel():
            fields["range"] = [int(value.min()), int(value.max())]
        return {"tensor": fields | {"on_host": value.device.type == "cpu"}}
    if type(value) in (list, tuple):
        return {type(value).__name__: [*map(_outline, value)]}
    if type(value) is dict and all(isinstance(key, str) for key in value):
        return {"dict": {key: _outline(each) for key, each in value.items()}}
    if value is None or type(value) in (bool, int, float, str):
        return {"value": value}
    raise TypeError(type(value))


def _drawn(outline: Mapping[str, Any], device: torch.device) -> Any:
    [(kind, content)] = outline.items()
    if kind == "tensor":
        tensor = TensorSpec.from_json(content).empty(device)
        if "range" in content:
            storage(tensor).random_(content["range"][0], content["range"][1] + 1)
        elif tensor.numel():
            storage(tensor).normal_()
        stays = content["on_host"] and not tensor.dim()  # a number, wherever the model is
        return (tensor.cpu() if stays else tensor).requires_grad_(content["requires_grad"])
    if kind == "dict":
        return {key: _drawn(each, device) for key, each in content.items()}
    if kind == "value":
        return content
    return (list if kind == "list" else tuple)(_drawn(each, device) for each in content)
