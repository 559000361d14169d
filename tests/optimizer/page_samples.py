"""Reports as a card would give them, with every name replaced by one that the test chooses."""

HOSTILE = (
    "_</pre></svg></title><script>console.error(1)</script><img src=x.png><marquee>"
    "\"' onmouseover=\"x $\\frac{$ $x$ {{ 7*7 }} &amp; 卷积 \0\x1b\u202e\udc80"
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
