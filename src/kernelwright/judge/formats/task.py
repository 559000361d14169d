"""One workload of a definition, as a problem file for the judge."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from types import ModuleType
from typing import Any

import torch

from kernelwright.base.files import import_source
from kernelwright.base.tensors import dtype_name
from kernelwright.judge.formats import stored
from kernelwright.judge.formats.definition import Definition, Dialect, Workload
from kernelwright.judge.formats.draws import UNRESTRICTED, distribution, draw

FORMAT = 1
Outputs = Mapping[str, tuple[list[int] | None, str]]  # by name, the shape and the dtype

# The reference has a module of its own: it often defines a get_inputs with another meaning.
_PROBLEM = """\
# Written by Kernelwright (task format {format}).
import torch

from kernelwright.judge.formats.task import Task, named_outputs

task = Task.from_text({task!r})
reference = task.import_reference()


class Model(torch.nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.outputs = outputs

    def forward(self, *inputs):
        return named_outputs(reference.run(*inputs), self.outputs, inputs)


def get_init_inputs():
    return [task.outputs]


def get_inputs():
    return task.draw_inputs(reference)
"""


@dataclass(frozen=True)
class Task:
    reference: str
    custom_inputs: str
    sizes: dict[str, int]
    inputs: dict[str, dict[str, Any]]  # each with its type, shape and dtype, and its source
    outputs: Outputs

    @classmethod
    def of(cls, definition: Definition, workload: Workload) -> "Task":
        sizes = workload.sizes
        inputs = {name: _source(name, definition, workload) for name in definition.inputs}
        outputs = {name: (o.shape(sizes), o.dtype) for name, o in definition.outputs.items()}
        return cls(definition.reference, definition.custom_inputs, sizes, inputs, outputs)

    @classmethod
    def from_text(cls, text: str) -> "Task":
        return cls(**json.loads(text))

    def problem_text(self) -> str:
        return _PROBLEM.format(format=FORMAT, task=json.dumps(asdict(self)))

    @property
    def takes_any_values(self) -> bool:
        """A solution may rely on a variance being positive, or on what a custom input holds."""
        return all(
            source["type"] == "scalar"
            or source.get("distribution") in UNRESTRICTED
            or (source["type"] == "safetensors" and "float" not in source["dtype"])
            for source in self.inputs.values()
        )

    def import_reference(self) -> ModuleType:
        return import_source(self.reference)

    def draw_inputs(self, reference: ModuleType) -> list[Any]:
        """On the default device."""
        device, sources = torch.get_default_device(), self.inputs
        values = {name: each["value"] for name, each in sources.items() if each["type"] == "scalar"}
        made = {}
        if any(source["type"] == "custom" for source in sources.values()):
            made = getattr(reference, self.custom_inputs)(self.sizes | values, device)
        for name, source in sources.items():
            if source["type"] == "custom":
                if name not in made:
                    raise ValueError(f"{self.custom_inputs} returned no {name}")
                is_tensor = isinstance(made[name], torch.Tensor)
                values[name] = made[name].to(device) if is_tensor else made[name]
            elif source["type"] == "safetensors":
                values[name] = stored.load(source["path"], source["key"]).to(device, copy=True)
            elif source["type"] == "random":
                dtype = getattr(torch, source["dtype"])
                tensor = draw(source["distribution"], source["shape"] or (), dtype)
                values[name] = tensor.item() if source["shape"] is None else tensor
        return [values[name] for name in sources]


def _source(name: str, definition: Definition, workload: Workload) -> dict[str, Any]:
    operand, given = definition.inputs[name], workload.inputs.get(name)
    shape, kind = operand.shape(workload.sizes), given.fields["type"] if given else "random"
    source: dict[str, Any] = {"type": kind, "shape": shape, "dtype": operand.dtype}
    if kind == "random":
        reads_names = workload.dialect is Dialect.SOL
        source["distribution"] = distribution(name, operand, shape or (), reads_names)
    elif given and kind == "scalar":
        source["value"] = given.fields["value"]
    elif given and kind == "safetensors":
        source["path"] = str(stored.locate(given.get("path", str), workload.path))
        source["key"] = given.get("tensor_key", str)
        tensor = stored.load(source["path"], source["key"])
        found = f"{dtype_name(tensor.dtype)}{list(tensor.shape)}"
        if found != (expected := f"{operand.dtype}{shape or []}"):
            raise given.refuse("tensor_key", f"names a tensor of {found}, not {expected}")
    return source


def device_of(inputs: Sequence[Any]) -> torch.device:
    devices = (value.device for value in inputs if isinstance(value, torch.Tensor))
    return next(devices, None) or torch.get_default_device()


def named_outputs(result: Any, outputs: Outputs, inputs: Sequence[Any]) -> Any:
    """A function may return its outputs alone, in order or by name, and a scalar as a number."""
    if isinstance(result, dict):
        named = {name: result[name] for name in outputs if name in result}
    else:
        values = result if isinstance(result, (tuple, list)) else [result]
        if len(values) != len(outputs):
            return result  # the judge says how the structure differs
        named = dict(zip(outputs, values, strict=True))
    for name, value in named.items():
        if isinstance(value, (int, float)):
            dtype = getattr(torch, outputs[name][1])
            named[name] = torch.tensor(value, dtype=dtype, device=device_of(inputs))
    return named
