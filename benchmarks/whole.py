"""Whole networks, for inference and for training, beside every mode of PyTorch."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from benchmarks import speed
from benchmarks.markdown import table
from benchmarks.networks import Network
from benchmarks.request import Request, Result
from kernelwright.optimizer.job import Options

# These hold or loop a recurrent cell: a plain one (33, 34), an LSTM (35 to 38) or a GRU (39 to 42).
# Mamba's 48 and 49 compute their scan with products, and hold no cell.
RECURRENT = tuple(map(str, range(33, 43)))
CORES_PER_JOB = 1.6  # most of a row's time goes into tracing the model, on one core

# Each with its small and its large batch. Those with convolutions take longest, and so start first.
_ARCHITECTURES = (
    (Network("ResNet-50", "vision", {"name": "resnet50"}), 1, 64),
    (Network("MobileNetV3", "vision", {"name": "mobilenetv3_large_100"}), 1, 64),
    (Network("ConvNeXt-T", "vision", {"name": "convnext_tiny"}), 1, 64),
    (Network("U-Net", "unet"), 1, 128),
    (Network("ViT-B", "vision", {"name": "vit_base_patch16_224"}), 1, 64),
    (Network("BERT-base", "bert"), 1, 64),
    (Network("Llama_prefill", "llama"), 1, 8),
    (Network("Whisper_encoder", "whisper"), 1, 8),  # float64 holds all of its attention's scores
)
MODELS = [
    Network(f"{network.name}_batch_{batch}", network.file, {**network.size, "batch": batch})
    for network, *batches in _ARCHITECTURES
    for batch in batches
]
_SMALL_LLAMA = {"width": 576, "inner": 1536, "layers": 12, "heads": 9, "key_heads": 3}
TRAINING = [
    Network("ResNet-50_step", "vision", {"batch": 64, "dtype": "float32", "training": True}),
    Network("Llama_step", "llama", _SMALL_LLAMA | {"words": 49152, "batch": 8, "training": True}),
]


def _written(networks: Sequence[Network], request: Request) -> list[Path]:
    return [network.written() for network in networks]


def section(results: list[Result]) -> list[str]:
    lines = ["## Whole networks", "", *table([*map(speed.figure_cells, results)])]
    for result in results:
        lines.append(speed.conditions(result))
        if "without_recurrent" in result:
            lines.append(f"  Without the recurrent problems: {result['without_recurrent']:.2f}x.")
        for problem, peers in result["missing_peers"].items():
            lines.append(f"  {problem} has no time for {', '.join(peers)}.")
    lines.append("")
    for result in results:
        cells = [*map(speed.problem_cells, result["rows"])]
        lines += [f"### Rows of `{result['name']}`", "", *table(cells)]
    return lines


FIGURES = {
    "level3": speed.Figure(
        "All of KernelBench level 3",
        1.5,
        "level3",
        partial(speed.kernelbench_problems, "level3"),
        Options(every_peer=True),
        cores_per_job=CORES_PER_JOB,
        recurrent=RECURRENT,
    ),
    "models": speed.Figure(
        "Eight architectures in bfloat16, at a small and a large batch",
        1.15,
        "models",
        partial(_written, MODELS),
        Options(every_peer=True),
        cores_per_job=CORES_PER_JOB,
    ),
    "training": speed.Figure(
        "The forward and backward pass of a CNN and of a language model",
        1.1,
        "training",
        partial(_written, TRAINING),
        Options(backward=True, every_peer=True),
        cores_per_job=CORES_PER_JOB,
    ),
}
