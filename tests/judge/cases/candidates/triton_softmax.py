"""A three-pass Triton softmax that subtracts the row maximum."""

import torch
import torch.nn as nn
import triton
import triton.language as tl


@triton.jit
def softmax_row(src, dst, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    base = tl.program_id(0).to(tl.int64) * WIDTH
    lane = tl.arange(0, BLOCK)
    peaks = tl.full((BLOCK,), float("-inf"), tl.float32)
    for at in range(0, WIDTH, BLOCK):
        v = tl.load(src + base + at + lane, mask=at + lane < WIDTH, other=float("-inf"))
        peaks = tl.maximum(peaks, v)
    peak = tl.max(peaks, axis=0)
    sums = tl.zeros((BLOCK,), tl.float32)
    for at in range(0, WIDTH, BLOCK):
        v = tl.load(src + base + at + lane, mask=at + lane < WIDTH, other=float("-inf"))
        sums += tl.exp(v - peak)
    total = tl.sum(sums, axis=0)
    for at in range(0, WIDTH, BLOCK):
        v = tl.load(src + base + at + lane, mask=at + lane < WIDTH, other=float("-inf"))
        tl.store(dst + base + at + lane, tl.exp(v - peak) / total, mask=at + lane < WIDTH)


class ModelNew(nn.Module):
    def forward(self, x):
        x = x.contiguous()
        out = torch.empty_like(x)
        softmax_row[(x.shape[0],)](x, out, x.shape[1], BLOCK=4096)
        return out
