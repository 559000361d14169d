"""Hardware as a value. Heuristics and generators take one and never query a device."""

import functools
import platform
from dataclasses import dataclass
from importlib import metadata

import torch

from kernelwright.base.errors import BadInput
from kernelwright.base.version import VERSION

OVERLAPS_FROM = 90  # the capability that brought programmatic dependent launch, and tma
RESERVED_BYTES = 1024  # of shared memory, that the driver adds to each block's
TF32_PASSES = 3  # that make a product as accurate as one in float32
# Compute capability -> (shared bytes that one block may use, multiprocessors of a typical card).
_ARCHITECTURES = {
    80: (166_912, 108),
    86: (101_376, 82),
    89: (101_376, 128),
    90: (232_448, 132),
    100: (232_448, 148),
    120: (101_376, 170),
}


@dataclass(frozen=True)
class Target:
    name: str
    capability: int = 0  # 0 is the CPU, or a card that is not NVIDIA's
    shared_bytes: int = 0
    multiprocessors: int = 0
    tf32_gain: float | None = None  # the rate of TF32 products over that of float32, if measured

    @classmethod
    def named(cls, name: str) -> "Target":
        """A card that need not be in this machine, such as ``sm_90``."""
        for capability, limits in _ARCHITECTURES.items():
            if name == f"sm_{capability}":
                return cls(name, capability, *limits)
        known = ", ".join(f"sm_{capability}" for capability in _ARCHITECTURES)
        raise BadInput(f"unknown target {name!r}; choose one of {known}")

    @classmethod
    def of(cls, device: torch.device) -> "Target":
        if device.type != "cuda":
            return cls(f"{platform.machine()} CPU, {torch.get_num_threads()} threads")
        card = torch.cuda.get_device_properties(device)
        if torch.version.hip:  # it numbers AMD's cards alike: gfx90a would pass for sm_90
            return cls(card.name)
        capability = card.major * 10 + card.minor
        shared = card.shared_memory_per_block_optin  # type: ignore[attr-defined]
        return cls(card.name, capability, shared, card.multi_processor_count)


@functools.cache
def software() -> dict[str, str]:
    installed = {"torch": str(torch.__version__), "kernelwright": VERSION}
    triton = next(iter(metadata.distributions(name="triton")), None)
    return installed | ({"triton": triton.version} if triton else {})


def card_for(device: torch.device, absent: str | None = None) -> Target:
    """The card that kernels are written for: the device, or on the CPU one that is not here."""
    if device.type == "cpu":
        return Target.named(absent or "sm_90")
    if absent:
        raise BadInput("target is for an absent card, so the device must be the CPU")
    return Target.of(device)


def require_nvidia(card: torch.device) -> torch.device:
    """Under ROCm, torch calls AMD's cards cuda too."""
    if torch.version.hip:
        name = Target.of(card).name
        raise BadInput(f"{card} is the {name}, and only NVIDIA's cards are supported; use cpu")
    return card


def resolve_device(name: str | None) -> torch.device:
    """The named device with its index, or the GPU if there is one."""
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError as error:
        raise BadInput(f"unknown device {name!r}; use cpu, cuda or cuda:N") from error
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise BadInput(f"device {name!r} is not supported; use cpu, cuda or cuda:N")
    if (device.index or 0) >= torch.cuda.device_count():
        raise BadInput(f"device {name!r} is not in this machine")
    return require_nvidia(torch.device("cuda", device.index or 0))


def device_or_current(device: torch.device | str | None) -> torch.device:
    """For the library's objects: without an index, the current card."""
    if (device is None or str(device) == "cuda") and torch.cuda.is_available():
        return require_nvidia(torch.device("cuda", torch.cuda.current_device()))
    return resolve_device(None if device is None else str(device))
