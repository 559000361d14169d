"""What Nsight Compute runs: a problem's warm-up, and then one step with the counters on."""

import json
import sys
from pathlib import Path

import torch

from kernelwright.optimizer.job import Job
from kernelwright.optimizer.problems import opened


def main(path: str, device: str, tf32: str, backward: str) -> None:
    with opened(Path(path), torch.device(device), json.loads(tf32)) as (_, built):
        job = Job(built.model, built.example, backward=json.loads(backward))
        step = job.step(job.model, job.model, job.arguments())
        with job.lock.held(), torch.cuda.device(job.device), torch.no_grad():
            step()
            step()
            torch.cuda.synchronize()
            with torch.cuda.profiler.profile():
                step()
                torch.cuda.synchronize()


if __name__ == "__main__":
    main(*sys.argv[1:])
