"""The flags that name a language model."""

import os
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kernelwright.base.errors import BadInput

if TYPE_CHECKING:
    from kernelwright.agents.endpoint import Endpoint
    from kernelwright.agents.settings import LLM


def _option(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="With a language model", show_default=False)


Model = Annotated[str | None, _option("The model's name at its endpoint.")]
Url = Annotated[str | None, _option("Like http://localhost:8000/v1. Default: OPENAI_BASE_URL.")]
Preset = Annotated[
    str | None, _option("guided (the default), best-of-n, kforge, davinci, htam or forecast.")
]
Language = Annotated[str | None, _option("triton or cuda; on the CPU, cpp.")]
Regions = Annotated[int | None, _option("How many regions it gets. Default: 3.")]
Rounds = Annotated[int | None, _option("For each region. Default: 8.")]
MaxTokens = Annotated[int | None, _option("Of all prompts and replies. Default: a million.")]
MaxCost = Annotated[float | None, _option("In the unit of the prices.")]
Prices = Annotated[str | None, _option("Of a million tokens of prompt and of reply, like 3,15.")]
ReplyTokens = Annotated[int | None, _option("In one reply. Default: 8192.")]
Timeout = Annotated[float | None, _option("Seconds for one reply. Default: 600.")]


def llm_of(context: typer.Context) -> "LLM | None":
    """From a command's ``llm`` and ``llm_*`` parameters. One that is None keeps its default."""
    from kernelwright.agents.settings import LLM

    model, parameters = context.params["llm"], context.params.items()
    given = {k.removeprefix("llm_"): v for k, v in parameters if k[:4] == "llm_" and v is not None}
    if (prices := given.get("prices")) is not None:
        try:
            given["prices"] = tuple(map(float, prices.split(",")))
        except ValueError:
            raise BadInput(f"prices must be like 3,15, not {prices!r}") from None
    if model is None and given:
        raise BadInput(f"--llm-{min(given).replace('_', '-')} needs --llm")
    return None if model is None else LLM(model, **given)


def connected(llm: "LLM") -> "Endpoint":
    from kernelwright.agents.endpoint import Endpoint

    endpoint = Endpoint(llm)
    forget_keys()
    endpoint.check()
    return endpoint


def forget_keys() -> None:
    """Once the endpoint has its key. Accepted kernels run in this process too."""
    from kernelwright.judge.workers import KEY_VARIABLES

    for name in KEY_VARIABLES:
        os.environ.pop(name, None)
