"""Flags that several commands share."""

from typing import Annotated

import typer

Device = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. Default: a GPU, if any.")]
Tf32 = Annotated[
    bool | None,
    typer.Option(
        "--tf32/--no-tf32",
        help="Allow TF32 everywhere, or nowhere. Default: PyTorch's, convolutions only.",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object on stdout.")]
CandidateTimeout = Annotated[
    float, typer.Option(help="Seconds that a candidate may take, compilation included.")
]
RayAddress = Annotated[
    str | None, typer.Option("--ray", help="Judge on the Ray cluster at this address.")
]
