"""Writes the Python function that allocates a program's buffers and launches its kernels."""

from collections.abc import Mapping, Sequence

from kernelwright.compiler.codegen.lengths import LENGTH, Lengths
from kernelwright.compiler.codegen.writer import Buffer, Launch
from kernelwright.runtime.program import INTEGER


def read_length(rows: str, lengths: Lengths) -> list[str]:
    wrong = f"not 0 < {LENGTH} <= {lengths.longest}"
    wrong += f" or {LENGTH} % {lengths.unit}" * (lengths.unit > 1)
    message = f"{{{LENGTH}}} is not a multiple of {lengths.unit} up to {lengths.longest}"
    return [f"{LENGTH} = {rows}.shape[0]", f"if {wrong}:", f'    raise ValueError(f"{message}")']


def allocation(buffer: Buffer, device_of: str, first_size: str | None = None) -> str:
    spec = buffer.spec
    options = f"dtype=torch.{spec.dtype}, device={device_of}.device"
    if buffer.zeroed:
        return f"torch.zeros({spec.shape}, {options})"
    shape = str(spec.shape)
    if first_size:
        shape = shape.replace(str(spec.shape[0]), first_size, 1)
    return f"torch.empty_strided({shape}, {spec.strides}, {options})"


def launch_lines(
    launches: Sequence[Launch],
    inputs: Sequence[Buffer],
    outputs: Sequence[Buffer],
    allocations: Mapping[Buffer, str],
) -> list[str]:
    """Each buffer lives from its first launch to its last, which keeps the peak low."""
    lines, existing = [], set(inputs)
    for index, launch in enumerate(launches):
        for buffer in (buffer for buffer in launch.buffers if buffer not in existing):
            made = allocations.get(buffer) or allocation(buffer, inputs[0].name)
            lines.append(f"{buffer.name} = {made}")
            existing.add(buffer)
        kernel = launch.kernel
        given = [
            *(buffer.name for buffer in launch.buffers),
            *[LENGTH] * (INTEGER in kernel.dtypes),
        ]
        options = f"num_warps={kernel.warps}, num_stages={kernel.stages}"
        lines.append(f"{kernel.name}[({launch.programs},)]({', '.join(given)}, {options})")
        later = {*inputs, *outputs, *(b for after in launches[index + 1 :] for b in after.buffers)}
        spent = [buffer.name for buffer in launch.buffers if buffer not in later]
        if spent and launch is not launches[-1]:
            lines.append(f"del {', '.join(spent)}")
    return lines


def function(name: str, parameters: Sequence[str], body: Sequence[str]) -> str:
    return "\n    ".join([f"def {name}({', '.join(parameters)}):", *body]) + "\n"
