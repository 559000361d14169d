"""Batch-1 decoding, beside transformers and the memory floor. The weights are random."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from torch import nn

from benchmarks.markdown import provenance, table
from benchmarks.request import Request, Result
from kernelwright.base.settings import Settings
from kernelwright.base.target import software
from kernelwright.decode.loading import BF16, WEIGHT_CHOICES, load_source, prepared, transformers
from kernelwright.decode.study.peers import peers_on
from kernelwright.decode.study.race import OURS, race
from kernelwright.decode.study.summary import (
    Bandwidth,
    bandwidth_text,
    cells_of,
    row_of,
    with_interval,
)
from kernelwright.measure.lock import DeviceLock
from kernelwright.measure.timer import speedup
from kernelwright.ops.linear.formats import INT8, NVFP4

LLAMA, QWEN = "Llama-3.2-1B", "Qwen2.5-7B"
CONFIGS: dict[str, dict[str, Any]] = {
    LLAMA: {
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": True,
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 5e5,
            "factor": 32.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
    },
    QWEN: {
        "model_type": "qwen2",
        "vocab_size": 152064,
        "hidden_size": 3584,
        "intermediate_size": 18944,
        "num_hidden_layers": 28,
        "num_attention_heads": 28,
        "num_key_value_heads": 4,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    },
}
CONTEXTS = 2048, 16384  # the first is the figure

Rows = Callable[[nn.Module, DeviceLock, Bandwidth], list[Result]]


def source_of(model: str, device: torch.device) -> nn.Module:
    config = transformers().AutoConfig.for_model(**CONFIGS[model])
    return load_source(config, device, BF16, random_weights=True)


def beside_peers(source: nn.Module, lock: DeviceLock, bandwidth: Bandwidth) -> list[Result]:
    """Tuning a peer takes minutes, so only the figure's context has that one."""
    models, rows = {OURS: prepared(source)}, []
    for context in CONTEXTS:
        peers = peers_on(lock.device, tuned=context == CONTEXTS[0])
        rows.append(row_of(race(source, models, peers, context, lock), bandwidth))
    return rows


def beside_bf16(source: nn.Module, lock: DeviceLock, bandwidth: Bandwidth) -> list[Result]:
    models, rows = {weights: prepared(source, weights) for weights in WEIGHT_CHOICES}, []
    for context in CONTEXTS:
        raced = race(source, models, (), context, lock)
        dense, narrowest = raced.defaults[BF16], raced.defaults[NVFP4]
        gain = speedup(raced.samples[dense], raced.samples[narrowest])
        rows.append(row_of(raced, bandwidth, INT8, dense) | with_interval("nvfp4_speedup", gain))
    return rows


def measure(model: str, rows_of: Rows, target: float, request: Request) -> Result:
    device = request.card("decoding")
    Settings().apply()
    bandwidth = Bandwidth.of(device)
    rows = rows_of(source_of(model, device), DeviceLock(device), bandwidth)
    return {
        "software": software() | {"transformers": transformers().__version__},
        "value": rows[0]["speedup"],
        "target": target,
        "model": model,
        "bandwidth": asdict(bandwidth),
        "rows": rows,
    }


FIGURES = {
    "decode-1b": partial(measure, LLAMA, beside_peers, 1.7),
    "decode-7b": partial(measure, QWEN, beside_peers, 1.4),
    "decode-7b-int8": partial(measure, QWEN, beside_bf16, 1.5),
}


def headline(result: Result) -> str:
    first, last = result["rows"]
    is_quantized = "nvfp4_speedup" in first
    rival = "our bf16" if is_quantized else "the fastest peer"
    text = (
        f"{result['value']:.2f}x the speed of {rival} at {first['context']:,} tokens "
        f"(target {result['target']:g}x), and {first['contenders'][first['ours']]['share']:.0%} "
        f"of the floor; {last['speedup']:.2f}x at {last['context']:,}"
    )
    if is_quantized:
        text += f"; nvfp4 gives {first['nvfp4_speedup']:.2f}x and {last['nvfp4_speedup']:.2f}x"
    return text


def section(results: list[Result]) -> list[str]:
    method = (
        "Batch 1, greedy, with random weights. [The floor study](decode-floor.md) defines the "
        "decoders and the columns. Here the intervals are over the rounds of one process."
    )
    lines = ["## Decoding", "", method, ""]
    for result in results:
        text = f"`{result['name']}`, the shape of {result['model']}: {headline(result)}."
        lines += [f"{text} {provenance(result)}; {bandwidth_text(result['bandwidth'])}.", ""]
        for row in result["rows"]:
            lines += table([{"Context": f"{row['context']:,}"} | line for line in cells_of(row)])
    return lines
