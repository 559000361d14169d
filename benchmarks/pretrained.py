"""Real weights on the CPU: an optimized model must predict what eager predicts.

Generated kernels run in Triton's interpreter, so this says nothing of speed.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import kernelwright as kw
from benchmarks.markdown import provenance, table
from benchmarks.request import Request, Result
from benchmarks.resume import rows_in_turn
from kernelwright.judge.problem import blamed_on_user
from kernelwright.optimizer.bench import Row

# The model, the keywords that it is optimized on, and the keywords that it is checked on.
Case = tuple[torch.nn.Module, dict[str, Any], dict[str, Any]]
TOKENS, SAMPLE_RATE = 10, 16_000


def _image(seed: int, pixels: int) -> torch.Tensor:
    """Smooth patches of colour, in the range of a normalized photograph."""
    coarse = torch.randn(1, 3, 7, 7, generator=torch.Generator().manual_seed(seed))
    return torch.nn.functional.interpolate(coarse, size=pixels, mode="bicubic").clamp(-2, 2)


def _resnet(name: str) -> Case:
    import timm

    model = timm.create_model(name.removeprefix("timm/"), pretrained=True)
    return model, {"x": _image(0, 112)}, {"x": _image(1, 112)}


def _vit(name: str) -> Case:
    from transformers import ViTForImageClassification

    model = ViTForImageClassification.from_pretrained(name)
    return model, {"pixel_values": _image(0, 224)}, {"pixel_values": _image(1, 224)}


def _text(kind: str, texts: tuple[str, str], name: str) -> Case:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    fitted = {"padding": "max_length", "truncation": True, "max_length": TOKENS}
    example, other = (dict(tokenizer(text, **fitted, return_tensors="pt")) for text in texts)
    return getattr(transformers, kind).from_pretrained(name), example, other


def _whisper(name: str) -> Case:
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    processor = WhisperProcessor.from_pretrained(name, language="en", task="transcribe")

    def inputs(hertz: float, text: str) -> dict[str, Any]:
        seconds = torch.arange(3 * SAMPLE_RATE) / SAMPLE_RATE
        chirp = torch.sin(2 * torch.pi * hertz * seconds * (1 + seconds)).numpy()
        heard = processor.feature_extractor(chirp, sampling_rate=SAMPLE_RATE, return_tensors="pt")
        tokens = processor.tokenizer(text, return_tensors="pt").input_ids[:, :TOKENS]
        return {"input_features": heard.input_features, "decoder_input_ids": tokens}

    example = inputs(220, " The quick brown fox jumps over the lazy dog.")
    other = inputs(330, " A siren rises, and then it stops at last.")
    return WhisperForConditionalGeneration.from_pretrained(name), example, other


_GAPS = "The cat sat on the [MASK] all day.", "Paris is the [MASK] of France."
_PROMPTS = "One, two, three, four, five, six", "The Eiffel Tower is in the city of"
MODELS: dict[str, tuple[str, Callable[[str], Case]]] = {
    "ResNet-18": ("timm/resnet18.a1_in1k", _resnet),
    "ViT": ("google/vit-base-patch16-224", _vit),
    "BERT": ("google-bert/bert-base-uncased", partial(_text, "BertForMaskedLM", _GAPS)),
    "GPT-2": ("openai-community/gpt2", partial(_text, "GPT2LMHeadModel", _PROMPTS)),
    "Whisper-tiny": ("openai/whisper-tiny", _whisper),
}


def compared(model: torch.nn.Module, example: dict[str, Any], other: dict[str, Any]) -> Row:
    """A prediction is the most likely class, or the most likely token at one position."""
    began = time.monotonic()
    fast = kw.optimize(model.eval(), example, force=True)
    with torch.no_grad():
        outputs = model(**other), fast(**other)
    expected, got = (getattr(output, "logits", output) for output in outputs)
    report = kw.report(fast)
    torch.compiler.reset()
    generated = [region for region in report["regions"] if region["schedule"]]
    return {
        "predictions": expected.argmax(-1).flatten().tolist(),
        "same_predictions": torch.equal(got.argmax(-1), expected.argmax(-1)),
        "largest_difference": float((got - expected).abs().max()),
        "largest_logit": float(expected.abs().max()),
        "planned_path": report["calls"] == {"planned": 1, "fallbacks": {}},
        "regions": sum(region["uses"] for region in report["regions"]),
        "generated_regions": sum(region["uses"] for region in generated),
        **{name: report[name] for name in ("plan", "verified", "left_to_pytorch", "rejected")},
        "seconds": time.monotonic() - began,
    }


def _row(name: str, load: Callable[[str], Case], timeout: float | None) -> Row:
    """A model that is under way is finished, whatever the time."""
    with blamed_on_user(f"loading {name}"):
        case = load(name)
    return {"weights": name} | compared(*case)


def passes(row: Row) -> bool:
    """Agreement counts only if generated kernels gave it."""
    needs = ("same_predictions", "verified", "planned_path", "generated_regions")
    return all(row[need] for need in needs)


def measure(request: Request) -> Result:
    request.require_cpu("pretrained")
    works = {model: partial(_row, *source) for model, source in MODELS.items()}
    rows = rows_in_turn("pretrained", request, works)
    return {"value": sum(map(passes, rows)), "target": len(rows), "rows": rows}


def headline(result: Result) -> str:
    counts = f"{result['value']} of {result['target']} models"
    return f"{counts} predict what eager predicts, on generated kernels"


def _cells(row: Row) -> dict[str, object]:
    return {
        "Weights": row["weights"],
        "Predictions": len(row["predictions"]),
        "Same as eager's": "yes" if row["same_predictions"] else "**no**",
        "Largest difference": f"{row['largest_difference']:.1e}",
        "Largest logit": f"{row['largest_logit']:.3g}",
        "Planned path": "yes" if row["planned_path"] else "**no**",
        "Regions on generated kernels": f"{row['generated_regions']} of {row['regions']}",
    }


def section(results: list[Result]) -> list[str]:
    [result] = results
    summary = f"`pretrained`: {headline(result)}. {provenance(result)}."
    return ["## Pretrained weights", "", summary, "", *table([*map(_cells, result["rows"])])]
