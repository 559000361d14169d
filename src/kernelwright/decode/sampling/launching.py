"""Gives the kernels their room, and leaves out whatever the settings do not need."""

import math

import torch
from torch import Tensor

from kernelwright.base.rounding import ceil_div, padded
from kernelwright.base.target import OVERLAPS_FROM, Target
from kernelwright.decode.sampling import kernels
from kernelwright.decode.sampling.memory import Memory
from kernelwright.decode.sampling.settings import COLDEST, Sampling

BLOCK, GROUP = kernels.BLOCK.value, kernels.GROUP.value
SUMMARY_ROWS = kernels.LEAD.value + 2 * kernels.PER_TEMPERATURE.value
SURVEY_WARPS = 8  # a 16-byte load for each thread
FILTER_WARPS = 16
FILTER_REGISTERS = 128  # or the assembler spills, to leave room for a second program
MOST_ROWS = 256  # groups that `finish` reads at once; more would not fit its registers


class Launcher:
    """The twin of `reference.Reference`."""

    def __init__(self, sampling: Sampling, memory: Memory, target: Target) -> None:
        self.device, self.blocks = memory.seed.device, ceil_div(memory.vocabulary, BLOCK)
        padded_blocks, rule, draws = padded(self.blocks, 2), sampling.reset, not sampling.is_greedy
        groups = padded_blocks * BLOCK // GROUP
        top_k = sampling.top_k if draws and 0 < sampling.top_k < memory.vocabulary else None
        top_p = float(sampling.top_p) if draws and sampling.top_p < 1 else None
        log_min_p = math.log(sampling.min_p) if draws and sampling.min_p > 0 else None
        filters = (top_k, top_p, log_min_p) != (None, None, None)
        overlaps = target.capability >= OVERLAPS_FROM

        def hidden(size: int) -> Tensor:
            return torch.full((size,), -math.inf, dtype=torch.float32, device=self.device)

        shared = {
            "seen_ptr": memory.seen if sampling.repetition_penalty != 1 else None,
            "summary_ptr": hidden(SUMMARY_ROWS * padded_blocks),
            "scores_ptr": hidden(self.blocks * BLOCK) if filters else None,
            "noise_ptr": hidden(self.blocks * BLOCK) if filters else None,
            "tops_ptr": hidden(groups) if filters else None,  # its padding is read, never written
            "scales": tuple(1 / each if each > COLDEST else 0.0 for each in sampling.temperatures),
            "PADDED_BLOCKS": padded_blocks,
            "OVERLAPS": overlaps,
            "launch_pdl": overlaps,
        }
        self.for_survey = shared | {
            "seed_ptr": memory.seed if draws else None,
            "penalty": float(sampling.repetition_penalty),
            "VOCABULARY": memory.vocabulary,
            "RESET": rule is not None,
            "NEEDS_MASS": top_p is not None and top_k is None,
            "num_warps": SURVEY_WARPS,
        }
        self.for_finish = shared | {
            "kinds_ptr": memory.kinds,
            "history_ptr": memory.history,
            "shortlist_ptr": memory.seed.new_zeros(groups, dtype=torch.int32) if filters else None,
            "threshold": float(rule.threshold) if rule else None,
            "top_k": top_k,
            "top_p": top_p,
            "log_min_p": log_min_p,
            "BLOCKS": self.blocks,
            "ROWS": min(padded(top_k or groups, 32), groups, MOST_ROWS),
            "WINDOW": rule.window if rule else None,
            "SLOTS": padded(rule.window, 2) if rule else None,
            "num_warps": FILTER_WARPS if filters else 1,  # one warp reduces without barriers
            "num_stages": 1,
            "maxnreg": FILTER_REGISTERS if filters else None,
            # With a fused product, a sum rounds differently in each lane. They must branch alike.
            "enable_fp_fusion": False,
        }

    def __call__(self, logits: Tensor, state: Tensor) -> None:
        with torch.cuda.device_of(logits):
            kernels.survey[(self.blocks,)](logits, state, **self.for_survey)
            kernels.finish[(1,)](state, **self.for_finish)
