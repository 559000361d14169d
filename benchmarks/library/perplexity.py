"""What each weight format does to a real language model's predictions.

On the CPU every layer runs its plain PyTorch reference, so this says nothing of speed.
"""

import hashlib
import platform
from collections import Counter
from collections.abc import Callable
from functools import cache, partial
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.markdown import provenance, table
from benchmarks.request import Request, Result
from benchmarks.resume import rows_in_turn
from kernelwright.base.errors import KernelwrightError
from kernelwright.judge.problem import blamed_on_user
from kernelwright.ops.linear.formats import GROUP, LOSSY, SPARSE
from kernelwright.ops.models.conversion import convert
from kernelwright.ops.models.examples import inputs_of
from kernelwright.ops.models.outcomes import Outcomes
from kernelwright.optimizer.bench import Row

WEIGHTS = "HuggingFaceTB/SmolLM2-135M"
# Chapters of the language reference that Python ships for `help`.
CALIBRATION = ("specialnames", "formatstrings")
EVALUATION = ("execmodel", "import", "comparisons", "calls")
WINDOW, CALIBRATION_WINDOWS, EVALUATION_WINDOWS = 512, 8, 8


class Case(NamedTuple):
    format: str
    calibrated: bool = False
    options: tuple[tuple[str, Any], ...] = ()
    zeros: float = 0.0

    def __str__(self) -> str:
        options = (f"{name}={value}" for name, value in self.options)
        pruning = f"{self.zeros:.0%} pruned" if self.zeros else ""
        return ", ".join(
            filter(None, (self.format, "examples" * self.calibrated, *options, pruning))
        )


UNROTATED, UNSMOOTHED, GROUPED = (
    (("rotate", False),),
    (("smooth", False),),
    (("group_size", GROUP),),
)
CASES = [
    *(Case(format, calibrated) for format in LOSSY[:3] for calibrated in (False, True)),
    Case("w4a8", False, UNROTATED),
    Case("w4a8"),
    Case("w4a8", True),
    Case("w4a4", False, UNROTATED),
    Case("w4a4"),
    Case("w4a4", True, UNSMOOTHED),
    Case("w4a4", True),
    Case(SPARSE, zeros=0.5),
    Case(SPARSE, zeros=0.7),
]


def paragraphs(chapters: tuple[str, ...]) -> list[str]:
    """The prose, unwrapped: without headings, and without the indented code, grammar and lists."""
    blocks = [block for chapter in chapters for block in topics[chapter].split("\n\n")]
    return [" ".join(b.split()) for b in blocks if b[:1].isalpha() and b.rstrip().endswith(".")]


def texts() -> tuple[str, str]:
    """For calibration and for evaluation, with no paragraph in both."""
    evaluation = dict.fromkeys(paragraphs(EVALUATION))
    calibration = [
        each for each in dict.fromkeys(paragraphs(CALIBRATION)) if each not in evaluation
    ]
    return "\n\n".join(calibration), "\n\n".join(evaluation)


def _windows(tokenizer: Any, text: str, count: int) -> Tensor:
    tokens = tokenizer(text, truncation=True, max_length=count * WINDOW).input_ids
    if len(tokens) < count * WINDOW:
        raise KernelwrightError(f"this Python's help has only {len(tokens)} tokens of such prose")
    return torch.tensor(tokens).view(count, WINDOW)


def losses(model: nn.Module, windows: Tensor) -> Tensor:
    """Of each token after a window's first. The model is widened, so that only formats round."""
    logits = model.float()(windows, use_cache=False).logits
    pairs = zip(logits, windows, strict=True)
    return torch.cat([F.cross_entropy(z[:-1], ids[1:], reduction="none") for z, ids in pairs])


def prune(model: nn.Module, examples: Tensor, zeros: float) -> None:
    """As in Wanda: each row loses the weights that are least, times their input's norm."""
    named = model.named_modules()
    layers = {k: each for k, each in named if isinstance(each, nn.Linear) and k != "lm_head"}
    for name, tokens in list(inputs_of(model, [examples], layers)):
        weight = layers[name].weight
        worth = weight.abs() * tokens.float().norm(dim=0)
        weight.scatter_(1, worth.topk(round(zeros * weight.shape[1]), largest=False).indices, 0.0)


def _choices(outcomes: Outcomes) -> dict[str, int]:
    counts: Counter[str] = Counter()
    for each in outcomes.values():
        counts.update(layers=bool(each.format), rotated=each.rotated, smoothed=each.smoothed)
        counts.update(grouped=each.group_size == GROUP)
    return {name: int(count) for name, count in counts.items()}


@torch.no_grad()
def row_of(
    case: Case,
    build: Callable[[], nn.Module],
    examples: Tensor,
    windows: Tensor,
    original: Callable[[], Tensor],
) -> Row:
    model = build()
    if case.zeros:
        prune(model, examples, case.zeros)
        unpacked = build()
        unpacked.load_state_dict(model.state_dict())
    before = losses(unpacked, windows) if case.zeros else original()
    given = examples if case.calibrated else None
    outcomes = convert(model, case.format, examples=given, min_weights=0, **dict(case.options))
    after = losses(model, windows)
    change = (after - before).double()
    by_window = change.view(len(windows), -1).mean(1)
    return {
        "format": case.format,
        "perplexity": float(after.double().mean().exp()),
        "unconverted_perplexity": float(before.double().mean().exp()),
        "change": float(change.mean().expm1()),
        "standard_error": float(change.mean().exp() * by_window.std() / len(windows) ** 0.5),
        "largest_change_of_a_loss": float(change.abs().max()),
        **_choices(outcomes),
    }


def measure(request: Request) -> Result:
    request.require_cpu("perplexity")
    with blamed_on_user(f"loading {WEIGHTS}"):
        from transformers import AutoModelForCausalLM, AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(WEIGHTS)
        build = partial(AutoModelForCausalLM.from_pretrained, WEIGHTS, dtype=torch.bfloat16)
        first = build()
    calibration, evaluation = texts()
    examples = _windows(tokenizer, calibration, CALIBRATION_WINDOWS)
    windows = _windows(tokenizer, evaluation, EVALUATION_WINDOWS)
    original = cache(lambda: losses(first, windows))

    def work(case: Case, _timeout: float | None) -> Row:
        return row_of(case, build, examples, windows, original)

    rows = rows_in_turn("perplexity", request, {str(case): partial(work, case) for case in CASES})
    return summary(rows) | {
        "weights": WEIGHTS,
        "python": platform.python_version(),
        "tokens": {"calibration": examples.numel(), "evaluation": windows.numel()},
        "evaluation_sha256": hashlib.sha256(evaluation.encode()).hexdigest(),
    }


def summary(rows: list[Row]) -> Result:
    """The value is the worst lossy format's perplexity over the original's, with examples."""
    by_name = {row["problem"]: row for row in rows}
    changes = {format: by_name[str(Case(format, True))]["change"] for format in LOSSY}
    changes[SPARSE] = max((row["change"] for row in rows if row["format"] == SPARSE), key=abs)
    return {"value": 1 + max(changes.values()), "changes": changes, "rows": rows}


def headline(result: Result) -> str:
    changes = ", ".join(f"{name} {change:+.1%}" for name, change in result["changes"].items())
    return f"SmolLM2-135M with examples: {changes} (against the pruned model)"


def _cells(row: Row) -> dict[str, object]:
    return {
        "Conversion": row["problem"],
        "Before": f"{row['unconverted_perplexity']:.2f}",
        "After": f"{row['perplexity']:.2f}",
        "Change": f"{row['change']:+.1%}",
        "Standard error": f"{row['standard_error']:.1%}",
        "Layers": row["layers"],
        "Smoothed": row["smoothed"],
        "Rotated": row["rotated"],
        "In groups of 128": row["grouped"],
    }


def section(results: list[Result]) -> list[str]:
    [result] = results
    text = f"`perplexity`: {headline(result)}. {provenance(result)}; Python {result['python']}."
    return [
        "## Perplexity of the weight formats",
        "",
        text,
        "",
        *table([*map(_cells, result["rows"])]),
    ]
