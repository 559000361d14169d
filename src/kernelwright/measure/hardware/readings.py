"""A reading is one finding about a device, or the reason why there is none."""

import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, replace

import torch

from kernelwright.base.errors import KernelwrightError, describe
from kernelwright.base.files import digest
from kernelwright.base.store import Store
from kernelwright.base.target import Target, software
from kernelwright.measure.hardware.provenance import clocks, provenance


@dataclass(frozen=True)
class Reading:
    quantity: str
    dtype: str = ""
    route: str = ""  # the way in which the hardware was reached
    value: float | str | None = None
    unit: str = ""
    note: str = ""  # the evidence, or why there is no value
    shape: str = ""
    compiler: str = ""
    clocks: str = ""
    samples_ms: tuple[float, ...] = ()

    @property
    def key(self) -> str:
        return f"{self.quantity}/{self.dtype}/{self.route}"


@dataclass(frozen=True)
class Timing:
    amount: int  # of bytes, operations or launches in one call
    samples_ms: Sequence[float]
    shape: str
    compiler: str = f"PyTorch {torch.__version__}"


def failed(subject: Reading, error: Exception) -> Reading:
    if isinstance(error, KernelwrightError):
        return replace(subject, note=str(error))
    # The text of Triton's errors begins with the kernel's source.
    return replace(subject, note=getattr(error, "error_message", None) or describe(error))


def rate(subject: Reading, measure: Callable[[], Timing], device: torch.device) -> Reading:
    """The amount per second."""
    try:
        timing = measure()
    except Exception as error:  # each library and compiler refuses a dtype in its own way
        return failed(subject, error)
    return replace(
        subject,
        value=1e3 * timing.amount / statistics.median(timing.samples_ms),
        shape=timing.shape,
        compiler=timing.compiler,
        clocks=clocks(device),
        samples_ms=tuple(timing.samples_ms),
    )


def store_of(device: torch.device) -> Store:
    return Store(digest(Target.of(device).name, software()))


def keep(readings: Iterable[Reading], device: torch.device) -> None:
    """Each replaces the last reading of its kind."""
    about = provenance(device)
    store_of(device).set_readings({each.key: asdict(each) | about for each in readings})
