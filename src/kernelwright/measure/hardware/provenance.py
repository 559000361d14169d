"""Where, when and with what a reading was taken."""

import contextlib
import ctypes
import functools
from datetime import UTC, datetime

import psutil
import torch

from kernelwright.base.files import package_digest
from kernelwright.base.target import Target, software

_NVML_CLOCKS = {"SM": 1, "memory": 2}


def provenance(device: torch.device) -> dict[str, str]:
    return {
        "device": Target.of(device).name,
        "driver": _driver() if device.type == "cuda" else "",
        "software": ", ".join(f"{name} {version}" for name, version in software().items()),
        "source_hash": package_digest("measure/hardware/*.py", "measure/timer.py"),
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
    }


def nvrtc_version() -> str:
    from cuda.bindings import nvrtc

    return "NVRTC {}.{}".format(*nvrtc.nvrtcVersion()[1:])


@functools.cache
def _nvml() -> ctypes.CDLL | None:
    """It comes with the driver, and answers sooner than ``nvidia-smi`` could start."""
    try:
        library = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    return None if library.nvmlInit_v2() else library


def _driver() -> str:
    version = ctypes.create_string_buffer(80)
    if nvml := _nvml():
        nvml.nvmlSystemGetDriverVersion(version, len(version))
    return version.value.decode()


def clocks(device: torch.device) -> str:
    """At this moment. Empty if the system does not tell."""
    if device.type != "cuda":
        with contextlib.suppress(AttributeError, NotImplementedError, OSError):  # virtual machines
            if frequency := psutil.cpu_freq():
                return f"{frequency.current:.0f} MHz"
        return ""
    uuid = f"GPU-{torch.cuda.get_device_properties(device).uuid}".encode()
    nvml, card, megahertz = _nvml(), ctypes.c_void_p(), ctypes.c_uint()
    if not nvml or nvml.nvmlDeviceGetHandleByUUID(uuid, ctypes.byref(card)):
        return ""
    return ", ".join(
        f"{name} {megahertz.value} MHz"
        for name, clock in _NVML_CLOCKS.items()
        if not nvml.nvmlDeviceGetClockInfo(card, clock, ctypes.byref(megahertz))
    )
