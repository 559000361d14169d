"""Whether a dtype has hardware of its own. Each signal rules out some of three answers."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from kernelwright.measure.hardware.formats import Format

ACCELERATED = "accelerated"  # instructions for products in this very type
EMULATED = "emulated"  # converted to a wider type first
PLAIN = "plain"  # ordinary multiply-adds in its own type
INCONCLUSIVE = "inconclusive"
SHARE_OF_PACE = 0.6  # between a type's own pace and half of it, which is a wider type's
FASTER = 1.25  # than multiply-adds, by more than noise and tuning explain

_MATRIX_INSTRUCTION = r"\b(?:UTC)?[BDHIOQ]G?MMA\b[.\w]*"
_OWN_INSTRUCTIONS = {
    "f64": r"DMMA",
    "tf32": r"HG?MMA.*TF32|UTCHMMA",
    "bf16": r"HG?MMA.*BF16|UTCHMMA",
    "f16": r"HG?MMA(?!.*(TF32|BF16))|UTCHMMA",
    "e4m3": r"(UTC)?QG?MMA",
    "e5m2": r"(UTC)?QG?MMA",
    "s8": r"IG?MMA.*S8|UTCIMMA",
    "s4": r"IMMA.*S4",
}
_CPU_FEATURES = {  # as Linux names them, on x86 and on Arm
    "bf16": ("amx_bf16", "avx512_bf16", "bf16"),
    "f16": ("amx_fp16", "avx512_fp16", "asimdhp"),
    "s8": ("amx_int8", "avx512_vnni", "avx_vnni", "i8mm", "asimddp"),
}


@dataclass(frozen=True)
class Signal:
    evidence: str
    allows: Collection[str]


def verdict(signals: Sequence[Signal]) -> str:
    left = [
        each for each in (ACCELERATED, EMULATED, PLAIN) if all(each in s.allows for s in signals)
    ]
    return left[0] if len(left) == 1 else INCONCLUSIVE


def _unaccelerated(format: Format) -> str:
    return PLAIN if format.name in ("float32", "float64") else EMULATED


def against_float16(format: Format, ratio: float) -> Signal:
    """Tensor cores take a fixed number of bits per cycle, but far fewer in float64."""
    pace = 1 / 16 if format.bits == 64 else 16 / format.bits
    allows = [ACCELERATED] if ratio >= SHARE_OF_PACE * pace else [EMULATED, PLAIN]
    return Signal(f"{ratio:.2f}x float16", allows)


def against_multiply_adds(ratio: float) -> Signal:
    """A type that is emulated on tensor cores outruns the loop too."""
    return Signal(f"{ratio:.2f}x an FMA loop", [EMULATED, ACCELERATED if ratio > FASTER else PLAIN])


def in_machine_code(format: Format, code: str) -> Signal:
    found = sorted(set(re.findall(_MATRIX_INSTRUCTION, code)))
    if not found:
        return Signal("no matrix instruction", [_unaccelerated(format)])
    own = _OWN_INSTRUCTIONS.get(format.ptx)
    is_own = own and any(re.match(own, each) for each in found)
    return Signal(" ".join(found), [ACCELERATED if is_own else EMULATED])


def cpu_signals(format: Format, ratio: float, features: Collection[str]) -> list[Signal]:
    """``ratio`` is to the rate of float32, which a CPU's library computes with multiply-adds."""
    found = [each for each in _CPU_FEATURES.get(format.ptx, ()) if each in features]
    otherwise = _unaccelerated(format)
    return [
        Signal(f"{ratio:.2f}x float32", [ACCELERATED if ratio > FASTER else otherwise]),
        Signal(" ".join(found) or "no CPU feature", [ACCELERATED if found else otherwise]),
    ]
