"""What a first run costs: the command as a user types it, alone, with every cache empty."""

import json
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial

import psutil
import torch

from benchmarks.markdown import provenance, table
from benchmarks.networks import Network
from benchmarks.request import Request, Result
from benchmarks.resume import rows_in_turn
from kernelwright.base.errors import BadInput, KernelwrightError
from kernelwright.judge.workers import child_environment
from kernelwright.optimizer.bench import Row

FIRST_RESULT_SECONDS, DEEPER = 300, 10
RESNET_50 = ["timm:resnet50", "--random-weights", "--batch", "64", "--dtype", "bfloat16"]
CACHES = ("KERNELWRIGHT_HOME", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")
SAMPLE_SECONDS = 0.2
COSTS = {
    "seconds": "Whole run, s",
    "search_seconds": "Search, s",
    "host_bytes": "Host memory, GiB",
    "device_bytes": "Device memory, GiB",
}


def _host_bytes(process: psutil.Process) -> int:
    total = 0
    with suppress(psutil.Error):
        for each in (process, *process.children(recursive=True)):
            with suppress(psutil.Error):
                total += each.memory_info().rss
    return total


def _device_bytes(device: torch.device) -> int:
    free, total = torch.cuda.mem_get_info(device) if device.type == "cuda" else (0, 0)
    return total - free


def cold_run(arguments: list[str], request: Request, timeout: float | None) -> Row:
    """Memory is the most that the command and its workers were seen to hold together."""
    device = torch.device(request.device)
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile() as printed:
        command = [sys.executable, "-m", "kernelwright", "optimize", *arguments, "--json"]
        command += ["--out", f"{scratch}/out", "--device", request.device]
        command += ["--budget", str(request.budget)]
        environment = child_environment({name: f"{scratch}/{name}" for name in CACHES})
        host, idle = 0, _device_bytes(device)
        card, began = idle, time.monotonic()
        with psutil.Popen(command, stdout=printed, env=environment) as process:
            try:
                while process.poll() is None:
                    host, card = max(host, _host_bytes(process)), max(card, _device_bytes(device))
                    if timeout is not None and time.monotonic() - began > timeout:
                        raise TimeoutError
                    time.sleep(SAMPLE_SECONDS)
            finally:
                with suppress(psutil.NoSuchProcess):
                    process.kill()  # its workers end when they find it gone
        seconds = time.monotonic() - began
        printed.seek(0)
        report = json.loads(printed.read() or "{}")
    if not report.get("verified"):
        why = report.get("error") or report.get("verification_failure")
        raise KernelwrightError(why or f"the command ended with status {process.returncode}")
    return {
        "seconds": seconds,
        "search_seconds": report["search"]["seconds"],
        "host_bytes": host,
        "device_bytes": card - idle if device.type == "cuda" else None,
        "regions": len(report["regions"]),
        "region_uses": sum(region["uses"] for region in report["regions"]),
        **{name: report[name] for name in ("plan", "speedup", "best_peer")},
    }


def first_result(request: Request) -> Result:
    request.card("first-result")
    works = {"ResNet-50": partial(cold_run, RESNET_50, request)}
    [row] = rows_in_turn("first-result", request, works)
    return {
        "value": row["seconds"],
        "target": FIRST_RESULT_SECONDS,
        "budget_seconds": request.budget,
        "rows": [row],
    }


def depth_networks(device_type: str) -> list[Network]:
    """Each architecture at one and at ten times a depth, in that order."""
    batch, pixels, dtype = (32, 224, "bfloat16") if device_type == "cuda" else (2, 64, "float32")
    size = {"batch": batch, "pixels": pixels, "dtype": dtype}
    resnets = {n: {"layers": (n,) * 4} for n in (1, DEEPER)}
    vits = {n: {"depth": 2 * n, "img_size": pixels} for n in (1, DEEPER)}
    families = ("ResNet", "resnet18", resnets), ("ViT", "vit_small_patch16_224", vits)
    return [
        Network(f"{family}_{times}x", "vision", size | {"name": name, "arguments": arguments})
        for family, name, by_depth in families
        for times, arguments in by_depth.items()
    ]


def growth(rows: list[Row]) -> dict[str, dict[str, float]]:
    return {
        deep["problem"]: {cost: deep[cost] / shallow[cost] for cost in COSTS if shallow[cost]}
        for shallow, deep in zip(rows[::2], rows[1::2], strict=True)
    }


def depth(device_type: str, request: Request) -> Result:
    if torch.device(request.device).type != device_type:
        raise BadInput("depth is measured on a GPU, and depth-cpu with --device cpu")
    works = {
        network.name: partial(cold_run, [str(network.written())], request)
        for network in depth_networks(device_type)
    }
    rows = rows_in_turn(f"depth-{device_type}", request, works)
    factors = growth(rows)
    return {
        "value": max(factor for each in factors.values() for factor in each.values()),
        "target": DEEPER,
        "budget_seconds": request.budget,
        "growth": factors,
        "rows": rows,
    }


def headline(result: Result) -> str:
    if "growth" in result:
        return f"at {DEEPER} times the depth, no cost grows more than {result['value']:.1f} times"
    return f"ResNet-50 has a result after {result['value']:.0f} s (target: {result['target']} s)"


def _cells(row: Row) -> dict[str, object]:
    units = {cost: 2**30 if cost.endswith("bytes") else 1 for cost in COSTS}
    return {
        "Model": row["problem"].replace("_", " "),
        "Regions": row["region_uses"],
        "Distinct": row["regions"],
        **{
            head: "-" if row[cost] is None else f"{row[cost] / units[cost]:.1f}"
            for cost, head in COSTS.items()
        },
        "Runs": row["plan"],
    }


def section(results: list[Result]) -> list[str]:
    lines = ["## The cost of a first run", ""]
    for result in results:
        conditions = f"{result['budget_seconds']:g} s of search at most, on {result['cores']} cores"
        lines += [
            f"`{result['name']}`: {headline(result)}. {provenance(result)}; {conditions}.",
            "",
        ]
        lines += table([*map(_cells, result["rows"])])
    return lines
