"""Writes the Python function that allocates a program's buffers and launches its kernels."""

from collections.abc import Mapping, Sequence

from kernelwright.compiler.codegen.lengths import LENGTH, Lengths
from kernelwright.compiler.codegen.writer import Buffer, Descriptor, Launch
from kernelwright.compiler.graph.printer import as_tuple
from kernelwright.runtime.program import INTEGER


def read_length(rows: str, lengths: Lengths) -> list[str]:
    wrong = f"not 0 < {LENGTH} <= {lengths.longest}"
    wrong += f" or {LENGTH} % {lengths.unit}" * (lengths.unit > 1)
    message = f"{{{LENGTH}}} is not a multiple of {lengths.unit} up to {lengths.longest}"
    return [f"{LENGTH} = {rows}.shape[0]", f"if {wrong}:", f'    raise ValueError(f"{message}")']


def _shape(buffer: Buffer, first_size: str | None) -> str:
    shape = buffer.spec.shape
    return as_tuple([first_size, *shape[1:]] if first_size else shape)


def _allocation(buffer: Buffer, device_of: str, first_size: str | None) -> str:
    shape, spec = _shape(buffer, first_size), buffer.spec
    options = f"dtype=torch.{spec.dtype}, device={device_of}.device"
    if buffer.zeroed:
        return f"{buffer.name} = torch.zeros({shape}, {options})"
    return f"{buffer.name} = torch.empty_strided({shape}, {spec.strides}, {options})"


def accept_output(buffer: Buffer, device_of: str, first_size: str | None) -> list[str]:
    """Allocates an output, unless the caller gave one that the kernels can write."""
    name, spec = buffer.name, buffer.spec
    wanted = f"({_shape(buffer, first_size)}, {spec.strides}, torch.{spec.dtype})"
    return [
        f"if {name} is None:",
        f"    {_allocation(buffer, device_of, first_size)}",
        f"elif ({name}.shape, {name}.stride(), {name}.dtype) != {wanted}:",
        f'    raise ValueError("{name} is not the slice that these kernels were written for")',
    ]


def _descriptor(given: Descriptor) -> str:
    lists = (str(list(numbers)) for numbers in (given.shape, given.strides, given.block))
    plain = f"TensorDescriptor({given.buffer.name}, {', '.join(lists)})"
    return f"rounding_to_tf32({plain})" if given.rounds else plain


def _aligned(buffer: Buffer) -> list[str]:
    """A view may start anywhere, and a descriptor may not."""
    name, spec = buffer.name, buffer.spec
    copy = f"{name}.new_empty_strided({spec.shape}, {spec.strides}).copy_({name})"
    return [f"if {name}.data_ptr() % 16:", f"    {name} = {copy}"]


def launch_lines(
    launches: Sequence[Launch],
    inputs: Sequence[Buffer],
    outputs: Sequence[Buffer],
    first_sizes: Mapping[Buffer, str],
) -> list[str]:
    """Each buffer lives from its first launch to its last, which keeps the peak low.

    ``first_sizes`` has the first dimension of those whose size is known only at run time.
    """
    lines, existing = [], set(inputs)
    if boxed := dict.fromkeys(each.buffer for launch in launches for each in launch.descriptors):
        lines.append("from triton.tools.tensor_descriptor import TensorDescriptor")
        lines += [line for buffer in boxed if buffer in existing for line in _aligned(buffer)]
    for index, launch in enumerate(launches):
        for buffer in (buffer for buffer in launch.buffers if buffer not in existing):
            lines.append(_allocation(buffer, inputs[0].name, first_sizes.get(buffer)))
            existing.add(buffer)
        kernel = launch.kernel
        given = [
            *(buffer.name for buffer in launch.pointers),
            *map(_descriptor, launch.descriptors),
            *[LENGTH] * (INTEGER in kernel.dtypes),
        ]
        lines.append(
            f"{kernel.name}[({launch.programs},)]({', '.join(given)}, {kernel.options_text})"
        )
        later = {*inputs, *outputs, *(b for after in launches[index + 1 :] for b in after.buffers)}
        spent = [buffer.name for buffer in launch.buffers if buffer not in later]
        if spent and launch is not launches[-1]:
            lines.append(f"del {', '.join(spent)}")
    return lines


def function(name: str, parameters: Sequence[str], body: Sequence[str]) -> str:
    return "\n    ".join([f"def {name}({', '.join(parameters)}):", *body]) + "\n"
