"""``kernelwright decode-floor``."""

from typing import Annotated, Literal

import typer

from kernelwright.base.errors import BadInput
from kernelwright.cli.console import reporting
from kernelwright.cli.options import AsJson, Device, LanguageModel


def _lengths(contexts: str) -> list[int]:
    try:
        return [int(each) for each in contexts.split(",")]
    except ValueError:
        raise BadInput(f"contexts must be like 2048,4096, not {contexts!r}") from None


def decode_floor(
    model: LanguageModel,
    contexts: Annotated[
        str, typer.Option(help="Tokens in the cache when timing begins.")
    ] = "2048,4096,8192,16384",
    processes: Annotated[int, typer.Option(min=1, help="Fresh processes for each context.")] = 5,
    weights: Annotated[
        Literal["bf16", "int8", "nvfp4"] | None,
        typer.Option(help="Default: the checkpoint's. The peers are never quantized."),
    ] = None,
    random_weights: Annotated[
        bool, typer.Option("--random-weights", help="Read only the configuration.")
    ] = False,
    tuned: Annotated[
        bool,
        typer.Option("--tuned", help="On a GPU, add torch.compile with coordinate descent."),
    ] = False,
    bandwidth: Annotated[
        float | None, typer.Option(help="Nominal GB/s. Default: from a GPU's clock and bus.")
    ] = None,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Time batch-1 decoding, by transformers and by us, as shares of the memory floor."""
    with reporting(as_json) as show:
        lengths = _lengths(contexts)

        from kernelwright.base.target import resolve_device
        from kernelwright.decode.study.processes import Subject, study
        from kernelwright.decode.study.summary import study_text

        subject = Subject(model, str(resolve_device(device)), weights, random_weights, tuned)
        result = study(subject, lengths, processes, bandwidth)
        show(result, study_text(result))
