"""Reports as a card would give them, with every name replaced by one that the test chooses."""

from kernelwright.optimizer.gains import split_gain
from kernelwright.optimizer.plan import AUTOTUNED, Guards, Operator, Plan
from kernelwright.runtime.program import Kernel, Program
from kernelwright.search.candidates import ESTIMATE

HOSTILE = (
    "_</pre></svg></title><script>console.error(1)</script><img src=x.png><marquee>"
    '"\' onmouseover="x $\\frac{$ $x$ {{ 7*7 }} &amp; 卷积 \0\x1b\u202e\udc80'
)
CEILINGS = {"bandwidth": 2.9e12, "tf32": 3.8e14, "launch": 4e5}
MACHINE = {"device": "NVIDIA H100", "software": {"torch": "2.11"}, "settings": {"conv_tf32": True}}


def timed(ms):
    return {"median": ms, "low": ms * 0.98, "high": ms * 1.03}


def profile(name="encoder", count=20):
    kernels = [
        {
            "name": f"{name}_kernel<{'float, ' * 70}>",
            "operator": f"aten::{name}",
            "module": f"{name}.{at}",
            "phase": "forward",
            "group": name,
            "calls": 2,
            "ms": 2 / (1 + at),
            "bytes": 10**8 if at % 5 < 4 else None,
            "flops": 10**11 // (1 + at) ** 2 if at % 5 < 4 else None,
            "arithmetic": "tf32" if at % 5 < 4 else None,
            "floor_ms": 0.26 / (1 + at) if at % 5 < 4 else None,
            "bound": ("compute", "compute", "memory", "launch", None)[at % 5],
            "tensor_cores": (True, False, None)[at % 3],
            "counters": None if at else {name: 41.5},
        }
        for at in range(count)
    ]
    figures = ("calls", "ms", "bytes", "flops", "floor_ms", "bound")
    modules = [
        {"name": row["module"], "type": name, "kernels": 2} | {key: row[key] for key in figures}
        for row in kernels
    ]
    about = {"modules": ["", name], "ms": 1.2}
    return MACHINE | {
        "format": 1,
        "model": name,
        "backward": False,
        "summary": f"{name} takes 8.1 ms, 9 times its floor",
        "times_ms": {"eager": timed(8.1), "graphed": timed(7.2)},
        "split": {
            "total_ms": 8.1,
            "floor_ms": 0.9,
            "launch_ms": 0.9,
            "launch_interval_ms": [0.8, 1.0],
            "launch_method": "eager against a CUDA graph",
            "inefficiency_ms": 6.3,
        },
        "ceilings": CEILINGS,
        "coverage": {"kernels_ms": 7.1, "device_ms": 7.2, "ratio": 7.1 / 7.2},
        "modules": [row | {"name": "", "ms": 7.1} for row in modules[:1]] + modules,
        "kernels": kernels,
        "groups": {name: 5.0, "layout": 2.1},
        "tensor_core_share": 0.4,
        "findings": [about | {"kind": "layout", "message": f"{name} converts its input"}],
        "opportunities": [about | {"title": f"Fuse {name}", "advice": f"Optimize {name}."}],
        "counters_note": f"No counters for {name}",
    }


def region(name, at):
    ms, is_ours = 0.4 / (1 + at), at % 4 < 3
    library = ESTIMATE if at % 2 else "library(channels_last)"
    return {
        "name": f"{name}_{at:06}",
        "operations": ["conv2d", name, "gelu"],
        "inputs": {name: "float32[8, 64, 56, 56]"},
        "uses": 1 + at % 2,
        "runs_on": "generated kernels" if is_ours else "PyTorch",
        "schedule": f"tile({name})" if is_ours else None,
        "bytes": 10**8 // (1 + at),
        "flops": 3 * 10**10 // (1 + at) ** 2 * (at != 2),
        "arithmetic": "tf32" if at != 2 else None,
        "floor": {"ms": ms / 5, "bound": "compute"},
        "chosen_ms": ms / 2.5 if is_ours else None,
        "library_ms": {library: ms, "library(channels_first)": ms * 1.4},
        "fastest_ms": {"generated": ms / 2.5 if is_ours else 2 * ms, "library": ms},
        "library_is_estimated": library == ESTIMATE,
        "trials": {"timed": 9, "verified": 1, "wrong": 1},
        "failures": {name: f"wrong: {name}"},
        "in_other_layout": False,
    }


def plans(name="norm"):
    kernel = Kernel(f"{name}_main", f"\n@triton.jit\ndef main(x):\n    # {name}\n", (), 4, 3)
    program = Program(f"{name}_000000", f"def launch(x):\n    return {name}\n", (kernel,))
    operators = (Operator(program, (), (), False),)
    return [Plan("generated kernels", Guards("cuda", ""), operators=operators, choices={"": "a"})]


def report(name="norm", count=5):
    times = {"eager": 4.4, "torch.compile": 2.1, AUTOTUNED: 1.9, "kernelwright": 0.8}
    errors = {"rms_error": 2e-4, "reference_rms_error": 2e-4, "rms_allowed": 8e-4, "scale": 1}
    return MACHINE | {
        "model": name,
        "training": False,
        "case": "calls without gradients",
        "precision": None,
        "frozen": False,
        "plan": "generated kernels",
        "summary": f"2.38x the speed of {AUTOTUNED}, with {name}",
        "evidence": "measured",
        "speedup": 1.9 / 0.8,
        "speedup_interval": [2.35, 2.4],
        "best_peer": AUTOTUNED,
        "times_ms": {peer: timed(ms) for peer, ms in times.items()},
        "peak_bytes": dict.fromkeys(times, 2**28),
        "floor": {"ms": 0.3, "bound": "compute"},
        "ceilings": CEILINGS,
        "gains": split_gain(plans()[0], {peer: [ms] for peer, ms in times.items()}),
        "verified": True,
        "verification_failure": None,
        "equals_eager": False,
        "errors": {name: errors | {"worst_error": 1e-3, "worst_allowed": 9e-3}},
        "rewrites": [f"{name} moved before the product"],
        "regions": [region(name, at) for at in range(count)],
        "left_to_pytorch": [f"{name}: no kernel"],
        "rejected": {name: f"no gain in {name}"},
        "search": {
            "budget_seconds": 60,
            "seconds": 58.2,
            "interrupted": False,
            "measurements": 50,
            "from_store": 4,
            "progress": [[4, 1.3], [7, 1.0], [12, 0.75], [30, 0.66]] if count else [],
        },
        "target": None,
        "others": [],
    }
