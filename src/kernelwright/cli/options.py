"""Flags that several commands share."""

from typing import Annotated, Literal

import typer

Device = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. Default: a GPU, if any.")]
Tf32 = Annotated[
    bool | None,
    typer.Option(
        "--tf32/--no-tf32",
        help="Allow TF32 everywhere, or nowhere. Default: PyTorch's, convolutions only.",
    ),
]
Budget = Annotated[float, typer.Option(help="Seconds of search per model.")]
Precision = Annotated[
    Literal["tf32", "bf16", "fp16", "int8", "nvfp4", "nvfp4-a4", "w4a8", "w4a4"] | None,
    typer.Option(help="Allow narrower products. Under 16 bits, add --frozen."),
]
Frozen = Annotated[
    bool, typer.Option("--frozen", help="Pack and fold the weights once, not on each call.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object on stdout.")]
CandidateTimeout = Annotated[
    float, typer.Option(help="Seconds that a candidate may take, compilation included.")
]
RayAddress = Annotated[
    str | None, typer.Option("--ray", help="Judge on the Ray cluster at this address.")
]
ProblemOrName = Annotated[
    str,
    typer.Argument(
        help="A file with Model and get_inputs, a .pt2 file, a checkpoint's folder, "
        "timm:NAME or transformers:NAME."
    ),
]
_NAMED = "For a model name"
Batch = Annotated[
    int | None, typer.Option(min=1, help="The batch size. Default: 8.", rich_help_panel=_NAMED)
]
Length = Annotated[
    int | None,
    typer.Option(min=1, help="Tokens, samples, or pixels on a side.", rich_help_panel=_NAMED),
]
Dtype = Annotated[
    Literal["float32", "bfloat16", "float16"] | None,
    typer.Option(help="Default: the checkpoint's.", rich_help_panel=_NAMED),
]
RandomWeights = Annotated[
    bool, typer.Option("--random-weights", help="Download no weights.", rich_help_panel=_NAMED)
]
LanguageModel = Annotated[
    str, typer.Argument(help="A Hugging Face name, or a checkpoint's folder.")
]
Weights = Annotated[
    Literal["bf16", "int8", "nvfp4"] | None, typer.Option(help="Default: the checkpoint's type.")
]
