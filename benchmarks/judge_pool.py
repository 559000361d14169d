"""A warm pool judges one small, compiled candidate many times: its pace, and its memory."""

import contextlib
import math
import statistics
import time

import psutil
import torch

from benchmarks.cases import Case
from benchmarks.markdown import provenance, table
from benchmarks.request import Request, Result
from kernelwright.base.errors import KernelwrightError
from kernelwright.base.files import home, write_atomically
from kernelwright.base.progress import progress
from kernelwright.judge.job import Job
from kernelwright.judge.pool import Pool

TARGET_SECONDS = 2.0
JOBS, WARM_UP_JOBS, INTERVALS = 1000, 2, 10
PROBLEM = Case("scaled ReLU", "x.relu() * 2", (256, 1000))
TRITON = """\
import torch
import triton
import triton.language as tl


@triton.jit
def scaled_relu(x_ptr, out_ptr, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + at, mask=at < count)
    tl.store(out_ptr + at, tl.where(x < 0, 0.0, x) * 2, mask=at < count)


class ModelNew(torch.nn.Module):
    def forward(self, x):
        out = torch.empty_like(x)
        scaled_relu[(triton.cdiv(x.numel(), 1024),)](x, out, x.numel(), BLOCK=1024)
        return out
"""
CPP = '''\
import torch
from torch.utils.cpp_extension import load_inline

SOURCE = """
torch::Tensor scaled_relu(torch::Tensor x) {
  auto out = torch::empty_like(x);
  const float* from = x.data_ptr<float>();
  float* to = out.data_ptr<float>();
  for (int64_t i = 0, n = x.numel(); i < n; ++i) to[i] = from[i] < 0 ? 0 : from[i] * 2;
  return out;
}
"""
extension = load_inline("scaled_relu", SOURCE, functions=["scaled_relu"], extra_cflags=["-O3"])


class ModelNew(torch.nn.Module):
    def forward(self, x):
        return extension.scaled_relu(x)
'''


def _seconds_to_judge(pool: Pool, job: Job) -> float:
    began = time.perf_counter()
    [(_, outcome)] = pool.run([job])
    if isinstance(outcome, KernelwrightError):
        raise outcome
    if outcome.speedup is None:
        raise KernelwrightError(f"the candidate was not timed: {outcome.reason}")
    return time.perf_counter() - began


def _memory(device: str) -> Result:
    """Between jobs. The process that judges the next one may already have been started."""
    resident = []
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            resident.append(process.memory_info().rss)
    free, total = (0, 0) if device == "cpu" else torch.cuda.mem_get_info(device)
    return {
        "processes": len(resident),
        "resident_bytes": sum(resident),
        "device_bytes": total - free,
    }


def in_a_row(job: Job, device: str, count: int, timeout: float | None = None) -> Result:
    """After ``timeout`` seconds, the result is that of the jobs done."""
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    step, seconds, rows = math.ceil(count / INTERVALS), [], []
    with Pool(device) as pool:
        cold, *_ = [_seconds_to_judge(pool, job) for _ in range(WARM_UP_JOBS)]
        for done in range(0, count, step):
            latest = [_seconds_to_judge(pool, job)]
            while len(latest) < min(step, count - done) and time.monotonic() < deadline:
                latest.append(_seconds_to_judge(pool, job))
            seconds += latest
            pace = {"median_seconds": statistics.median(latest), "longest_seconds": max(latest)}
            rows.append({"jobs": len(seconds), **pace, **_memory(device)})
            progress(f"{len(seconds)} of {count} jobs, {pace['median_seconds']:.2f} s each")
            if time.monotonic() >= deadline:
                break
    return {
        "value": statistics.median(seconds),
        "target": TARGET_SECONDS,
        "jobs": len(seconds),
        "longest_seconds": max(seconds),
        "first_job_seconds": cold,
        "resident_growth_bytes": rows[-1]["resident_bytes"] - rows[0]["resident_bytes"],
        "device_growth_bytes": rows[-1]["device_bytes"] - rows[0]["device_bytes"],
        "rows": rows,
    }


def measure(request: Request) -> Result:
    language, source = ("C++", CPP) if request.device == "cpu" else ("Triton", TRITON)
    folder = home() / "bench" / "judge-pool"
    job = Job(folder / "problem.py", folder / "candidate.py")
    write_atomically({job.problem: PROBLEM.problem(), job.candidate: source})
    result = in_a_row(job, request.device, request.count or JOBS, request.timeout)
    return {"language": language, **result}


def measure_on_cpu(request: Request) -> Result:
    request.require_cpu("judge-pool-cpu")
    return measure(request)


def headline(result: Result) -> str:
    return (
        f"{result['value']:.2f} s per {result['language']} candidate (target: under "
        f"{result['target']:g} s), the median of {result['jobs']:,} in a row. From the first row "
        f"to the last, resident memory changed by "
        f"{result['resident_growth_bytes'] / 2**20:+.0f} MiB"
    )


def section(results: list[Result]) -> list[str]:
    return ["## A warm pool", "", *(line for result in results for line in _part(result))]


def _part(result: Result) -> list[str]:
    rows = [
        {
            "Jobs done": row["jobs"],
            "Median, s": f"{row['median_seconds']:.2f}",
            "Longest, s": f"{row['longest_seconds']:.2f}",
            "Processes": row["processes"],
            "Resident, MiB": row["resident_bytes"] >> 20,
            "On the GPU, MiB": row["device_bytes"] >> 20 or "-",
        }
        for row in result["rows"]
    ]
    text = f"`{result['name']}`: {headline(result)}. {provenance(result)}."
    return [text, "", *table(rows)]
