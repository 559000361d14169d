"""What wastes time, and what to do about it. A gain is the most that the change could bring."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from kernelwright.measure.floor import BANDWIDTH
from kernelwright.optimizer.profiling.events import RELEASE
from kernelwright.optimizer.profiling.rows import PRODUCTS, Ceilings, Charge

LEAST_SHARE = 0.01  # of the step, for an opportunity to be listed


@dataclass(frozen=True)
class Waste:
    title: str
    advice: str
    kind: str | None = None  # of its finding, if it is one
    message: str = ""


_LAYOUT = Waste(
    "Avoid layout conversions",
    "Keep one layout throughout: for convolutions, channels-last in both weights and inputs. "
    "Look for contiguous() or reshape() after a permutation.",
    "layout_conversion",
    "Kernels only move tensors from one layout to another.",
)
_IDLE_KIND = "idle_tensor_cores"
_IDLE = {
    "float32": (
        "TF32 is off",
        "Allow TF32 (--tf32, or torch.backends.cuda.matmul.fp32_precision and "
        "torch.backends.cudnn.conv.fp32_precision), or use bfloat16. kw.optimize can also "
        "reach float32's accuracy on tensor cores, in three passes.",
    ),
    "float64": ("they are in float64", "Use a narrower type where the accuracy allows it."),
    "grouped": (
        "the convolutions are grouped or depthwise",
        "Try channels-last in 16 bits, or fuse them with their neighbours by kw.optimize.",
    ),
    "misaligned": (
        "their channels or features are not multiples of 16 bytes",
        "Pad those sizes to multiples of 4 for TF32, 8 for 16 bits or 16 for 8 bits.",
    ),
    None: (
        "the library chose such a kernel",
        "Try channels-last, torch.backends.cudnn.benchmark, a larger batch or kw.optimize.",
    ),
}
_FUSE = Waste(
    "Fuse the operators between products",
    "Each reads and writes whole tensors. torch.compile fuses them with each other, and "
    "kw.optimize also into the convolution or product before them.",
)
_SLOW = Waste(
    "Bring products closer to their floor",
    "Try a larger batch, a narrower type or channels-last, or let kw.optimize tune kernels.",
)
_GENERATED = Waste(
    "Bring generated kernels closer to their floor",
    "Give kw.optimize a larger budget, a narrower precision or frozen weights.",
)
_UNCOUNTED = Waste(
    "Tune the kernels whose work is unknown",
    "They are compiled, replayed from a graph or an extension's. Start with the slowest.",
)
_GRAPHS = Waste(
    "Launch less",
    "Replay the step from a CUDA graph, as kw.optimize and torch.compile's reduce-overhead mode "
    "do, or use a larger batch. A graph cannot hold a wait for the card, such as item().",
)
_PYTHON = Waste(
    "Spend less time between operators", "Use a larger batch, torch.compile or kw.optimize."
)


def _idle(cause: str | None) -> Waste:
    reason, advice = _IDLE[cause]
    message = f"Products run on CUDA cores, because {reason}."
    return Waste(f"Use the tensor cores ({reason})", advice, _IDLE_KIND, message)


def _dequantized(stored: str, computed: str) -> Waste:
    return Waste(
        "Multiply the quantized weights as they are stored",
        "Use a kernel that unpacks them in registers, or an int8 or fp8 product. Otherwise keep "
        "them as floats, which costs memory but is faster than this.",
        "dequantized",
        f"Quantized weights in {stored} are dequantized on each call, and the product runs in "
        f"{computed}.",
    )


def _wastes(charges: Sequence[Charge], ceilings: Ceilings) -> Iterator[tuple[Charge, Waste, float]]:
    """With the milliseconds to gain. None of a kernel's time is promised twice."""
    widening = {
        charge.module: _dequantized(charge.work.widened, str(charge.work.arithmetic))
        for charge in charges
        if charge.work and charge.work.widened
    }
    for charge in charges:
        work, whole = charge.work, charge.launch.place.work
        excess = max(charge.ms - (charge.floor_ms or 0), 0)
        if work and work.widened:
            yield charge, _dequantized(work.widened, str(work.arithmetic)), 0
        if whole and whole.unpacks and (waste := _nearest(widening, charge)):
            yield charge, waste, charge.ms
        elif whole and whole.is_generated:  # its packing too, which no layout of the user's avoids
            yield charge, _GENERATED, excess
        elif charge.group == "layout":
            yield charge, _LAYOUT, charge.ms
        elif charge.operator == RELEASE:  # of a tensor that fusion would not have made
            yield charge, _FUSE, charge.ms
        elif whole is None or whole.flops is None:
            yield charge, _UNCOUNTED, excess
        elif work is None or charge.group not in PRODUCTS:
            yield charge, _FUSE, charge.ms
        elif charge.tensor_cores is False and work.handicap != "vector":  # which memory bounds
            cause = work.arithmetic if work.arithmetic in _IDLE else work.handicap
            cause = "grouped" if work.handicap == "grouped" else cause
            faster = "tf32" if cause == "float32" else work.arithmetic
            least = max(ceilings.ms(BANDWIDTH, work.bytes), ceilings.ms(faster, work.flops))
            yield charge, _idle(cause), max(charge.ms - least, 0)
        else:
            yield charge, _SLOW, excess


def _nearest(widening: dict[str, Waste], charge: Charge) -> Waste | None:
    """The weights may be unpacked by a module within the one that multiplies them."""
    modules = reversed(charge.launch.place.modules)
    return next((widening[module] for module in modules if module in widening), None)


def caveat(kind: str, message: str, module: str = "") -> dict[str, Any]:
    """A finding about the profile itself, which costs no time."""
    return {"kind": kind, "message": message, "modules": [module], "ms": 0.0}


def diagnose(
    charges: Sequence[Charge], steps: int, split: dict[str, Any], ceilings: Ceilings, on_card: bool
) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """The findings, with their kernels' time, and the opportunities. Both are largest first."""
    spent: dict[Waste, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    gains: dict[Waste, float] = defaultdict(float)
    for charge, waste, gain in _wastes(charges, ceilings):
        spent[waste][charge.module] += charge.ms / steps
        gains[waste] += gain / steps
    for waste in gains:
        if waste.kind != _IDLE_KIND:  # another arithmetic lowers the floor itself
            gains[waste] = min(gains[waste], split["inefficiency_ms"])
    gains[_GRAPHS if on_card else _PYTHON] = split["launch_ms"]

    def modules(waste: Waste) -> list[str]:
        return sorted(spent[waste], key=lambda module: -spent[waste][module])

    findings: list[dict[str, Any]] = [
        {"kind": waste.kind, "message": waste.message, "modules": modules(waste)}
        | {"ms": sum(by_module.values())}
        for waste, by_module in spent.items()
        if waste.kind
    ]
    opportunities = [
        {"title": waste.title, "advice": waste.advice, "modules": modules(waste), "ms": gain}
        for waste, gain in sorted(gains.items(), key=lambda pair: -pair[1])
        if gain >= LEAST_SHARE * split["total_ms"]
    ]
    return sorted(findings, key=lambda finding: -finding["ms"]), opportunities
