"""Whether a mutant changes the result, decided without the judge's probes or its comparison.

The mutant and the unmutated kernels run on the same signed inputs and weights. Every buffer lies
between margins of NaN, and fresh ones are full of it. These functions run in a throwaway process.
"""

import contextlib
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from triton.compiler.errors import CompilationError
from triton.runtime.errors import InterpreterError

from kernelwright.base.files import import_file
from kernelwright.runtime.build import hash_triton_ahead
from kernelwright.runtime.interpreter import interpreting

DRAWS = 4
MARGIN = 2**14  # elements
# The largest difference that counts as none, over the largest output. That is about 800 units in
# the last place for float32 and 10 for float16, well above what another order of sums would do.
THRESHOLDS = {torch.float32: 1e-4, torch.float16: 1e-2}

hash_triton_ahead()


def _poisoned(sizes: Sequence[int], strides: Sequence[int], **options: Any) -> torch.Tensor:
    reach = 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    memory = torch.full((reach + 2 * MARGIN,), math.nan, **options)
    return memory.as_strided(sizes, strides, MARGIN)


def _outputs(path: str, device: str) -> list[torch.Tensor]:
    module, outputs = import_file(Path(path), Path(path).stem), []
    examples = [*module.get_inputs(), *module.ModelNew().parameters()]
    random = torch.Generator().manual_seed(0)
    for _ in range(DRAWS):
        tensors = []
        for position, like in enumerate(examples):
            scale = like[0].numel() ** -0.5 if position else 1.0  # sums stay near 1
            tensor = _poisoned(like.shape, like.stride(), dtype=like.dtype, device=device)
            tensors.append(tensor.copy_(torch.randn(like.shape, generator=random) * scale))
        running = interpreting() if device == "cpu" else contextlib.nullcontext()
        with mock.patch("torch.empty_strided", _poisoned), running:
            outputs.append(module.function(*tensors).cpu().clone())
    return outputs


def load_original(path: str, device: str, environment: dict[str, str]) -> None:
    global _expected
    os.environ.update(environment)
    torch.set_num_threads(1)
    _expected = _outputs(path, device)
    assert all(output.isfinite().all() for output in _expected)


def effect_of(path: str, device: str) -> dict[str, Any]:
    """A fault of the device is raised, since it spoils the process."""
    try:
        outputs = _outputs(path, device)
    except (CompilationError, InterpreterError):
        return {"effect": "invalid"}
    except RuntimeError as error:
        if "CUDA" in str(error):
            raise
        return {"effect": "invalid"}  # a later pass of the compiler refuses it
    got, expected = torch.stack(outputs).double(), torch.stack(_expected).double()
    if not got.isfinite().all():
        return {"effect": "non-finite"}
    difference = float((got - expected).abs().max() / expected.abs().max())
    effect = "values" if difference > THRESHOLDS[outputs[0].dtype] else "none"
    return {"effect": effect, "difference": difference}


_expected: list[torch.Tensor] = []
