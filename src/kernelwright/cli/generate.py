"""``kernelwright generate`` and ``kernelwright calibrate-reset``."""

import json
import os
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from kernelwright.base.errors import BadInput
from kernelwright.base.reading import read_text
from kernelwright.cli.console import reporting
from kernelwright.cli.options import AsJson, Device, LanguageModel, Weights


def _sampling(description: str) -> Any:
    return typer.Option(help=description, rich_help_panel="Sampling (default: the checkpoint's)")


Context = Annotated[
    int | None, typer.Option(help="Tokens that the cache holds. Default: as many as needed.")
]
Runtime = Annotated[
    Literal["persistent", "graph"] | None, typer.Option(help="On a GPU. Default: the faster.")
]
MaxNewTokens = Annotated[int | None, typer.Option(help="Default: 256, or what the context leaves.")]
Chat = Annotated[bool, typer.Option("--chat", help="Wrap the prompt in the chat template.")]
System = Annotated[str | None, typer.Option(help="A system message. It implies --chat.")]
Temperature = Annotated[float | None, _sampling("0 is greedy.")]
TopK = Annotated[int | None, _sampling("Keep this many tokens. 0 keeps all.")]
TopP = Annotated[float | None, _sampling("Keep the likeliest tokens, up to this probability.")]
MinP = Annotated[float | None, _sampling("Drop tokens under this share of the top probability.")]
Penalty = Annotated[float | None, _sampling("Above 1, earlier tokens become less likely.")]


def generate(
    model: LanguageModel,
    prompt: Annotated[str | None, typer.Option(help="The text to continue.")] = None,
    prompt_file: Annotated[Path | None, typer.Option(help="A UTF-8 file that holds it.")] = None,
    chat: Chat = False,
    system: System = None,
    max_new_tokens: MaxNewTokens = None,
    stop: Annotated[
        list[str] | None, typer.Option(help="End before this text. May be repeated.")
    ] = None,
    stop_token: Annotated[
        list[int] | None, typer.Option(help="End at this token id. May be repeated.")
    ] = None,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    min_p: MinP = None,
    repetition_penalty: Penalty = None,
    reset: Annotated[
        float | None,
        typer.Option(metavar="THRESHOLD", help="Let ReSET choose each token's temperature."),
    ] = None,
    reset_low: Annotated[
        float | None, typer.Option(help="ReSET's low temperature. Default: 0.1.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Default: a fresh one.")] = None,
    weights: Weights = None,
    context: Context = None,
    runtime: Runtime = None,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Continue a prompt with a Llama-family model."""
    # `reporting` sends all else that is written to stdout to stderr, and ends the line.
    with open(os.dup(1), "w", encoding="utf-8", newline="") as out, reporting(as_json) as show:
        if (prompt is None) == (prompt_file is None):
            raise BadInput("give either --prompt or --prompt-file")
        if reset is None and reset_low is not None:
            raise BadInput("--reset-low needs --reset")
        text = read_text(prompt_file) if prompt_file else prompt or ""

        from kernelwright.decode import Generator, ReSET

        low = ReSET.low if reset_low is None else reset_low
        rule = None if reset is None else ReSET(threshold=reset, low=low)
        generator = Generator(
            model, weights=weights, context=context, runtime=runtime, device=device
        )
        stream = generator.stream(
            text,
            chat=chat or None,
            system=system,
            max_new_tokens=max_new_tokens,
            stop=stop,
            stop_tokens=stop_token,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
            reset=rule,
            seed=seed,
        )
        if not as_json:
            for piece in stream:
                print(piece, end="", file=out, flush=True)
        made = stream.finished()
        show(asdict(made), "")
    sys.stdout.flush()  # here Typer ends quietly if the reader has gone, and at exit nothing would
    if not as_json:
        print(
            f"{made.prompt_tokens} tokens of prompt in {made.prefill_seconds:.3f} s; "
            f"{len(made.tokens)} new at {made.ms_per_token:.2f} ms each ({made.runtime}); "
            f"ended by {made.finish_reason}; seed {made.seed}",
            file=sys.stderr,
        )


def _prompts_in(path: Path) -> dict[str, Any]:
    """By where each stands."""
    prompts = {}
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip():
            place = f"{path}, line {number}"
            try:
                prompts[place] = json.loads(line) if path.suffix.lower() == ".jsonl" else line
            except (ValueError, RecursionError) as error:
                raise BadInput(f"{place}: not JSON: {error}") from error
    if not prompts:
        raise BadInput(f"{path} holds no prompt")
    return prompts


def calibrate_reset(
    model: LanguageModel,
    prompts: Annotated[
        Path, typer.Option(help="A prompt on each line: as text, or as JSON in a .jsonl file.")
    ],
    percentile: Annotated[float, typer.Option(help="Of the tokens' entropies.")] = 80.0,
    chat: Chat = False,
    system: System = None,
    max_new_tokens: MaxNewTokens = None,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    seed: Annotated[int, typer.Option(help="Of the first prompt; the others count on.")] = 0,
    weights: Weights = None,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Find ReSET's threshold, from the entropies of what a model generates."""
    with reporting(as_json) as show:
        listed = _prompts_in(prompts)

        from kernelwright.decode.calibrating import calibrate_on
        from kernelwright.decode.checkpoint import Checkpoint

        found = calibrate_on(
            Checkpoint(model, weights=weights, device=device),
            listed,
            percentile,
            seed,
            {
                "chat": chat or None,
                "system": system,
                "max_new_tokens": max_new_tokens,
                "temperature": temperature,
                "top_k": top_k,
                "top_p": top_p,
            },
        )
        spread = ", ".join(f"{share}%: {value:.4f}" for share, value in found.quantiles.items())
        show(
            asdict(found) | {"percentile": percentile, "prompts": len(listed)},
            f"Threshold {found.threshold:.4f} nats, at percentile {percentile:g} "
            f"of {found.tokens} tokens\nEntropy at {spread}",
        )
