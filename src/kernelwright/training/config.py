"""What a config file may say, by recipe. Defaults follow the publications where they give one."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar, Literal, NamedTuple


class Within(NamedTuple):
    least: float
    most: float = math.inf


Count = Annotated[int, Within(1, 2**31)]
Several = Annotated[int, Within(2, 2**31)]
Amount = Annotated[int, Within(0, 2**31)]
Share = Annotated[float, Within(0, 1)]
Number = Annotated[float, Within(0)]
Positive = Annotated[float, Within(1e-12)]
Family = Literal["pointwise", "rows", "products"]


@dataclass(frozen=True, kw_only=True)
class Config:
    recipe: ClassVar[str]
    out: Path
    seed: Amount = 0
    device: str | None = None


@dataclass(frozen=True, kw_only=True)
class Data(Config):
    recipe = "data"
    exclude: tuple[Path, ...]  # without a default, so that nobody trains on a benchmark by omission
    single: Amount = 200
    chains: Amount = 2000
    graphs: Amount = 2000
    families: tuple[Family, ...] = ("pointwise", "rows", "products")
    elements: Annotated[int, Within(256, 2**28)] | None = None
    target: str | None = None
    store: bool = True
    steps: Path | None = None
    most_similarity: Share = 0.85
    per_program: Count = 8
    per_skill: Count = 200


@dataclass(frozen=True, kw_only=True)
class WithModel(Config):
    model: str
    data: Path
    bf16: bool | None = None
    tokens: Several = 32_768  # of a prompt with its reply; fewer if the model takes fewer


@dataclass(frozen=True, kw_only=True)
class Sampling(WithModel):
    temperature: Number = 1.0
    reply_tokens: Count = 2048
    sample_batch: Count = 32


@dataclass(frozen=True, kw_only=True)
class Judging(Sampling):
    judge: str | None = None
    ray: str | None = None
    judge_seconds: Annotated[float, Within(1, 1e5)] = 60.0


@dataclass(frozen=True, kw_only=True)
class Evaluate(Judging):
    recipe = "evaluate"
    tasks: Count | None = None
    samples: Count = 8


@dataclass(frozen=True, kw_only=True)
class Training(WithModel):
    learning_rate: Positive = 1e-6
    warmup: Share = 0.0
    weight_decay: Number = 0.0
    most_gradient: Positive = 1.0
    lora_rank: Annotated[int, Within(0, 4096)] = 0
    recompute: bool = False
    micro_batch: Count = 4
    save_every: Count = 50


@dataclass(frozen=True, kw_only=True)
class Sft(Training):
    recipe = "sft"
    learning_rate: Positive = 1e-5
    warmup: Share = 0.03
    weight_decay: Number = 0.01
    batch: Count = 64
    epochs: Count = 1
    steps: Count | None = None
    confidence: Share = 0.0
    mask: bool = True
    region_weight: Number = 0.0


@dataclass(frozen=True, kw_only=True)
class Cuset(Sft):
    recipe = "cuset"
    confidence: Share = 0.5
    region_weight: Number = 1.0


@dataclass(frozen=True, kw_only=True)
class Rejection(Sft, Judging):
    recipe = "rejection"
    tasks: Count | None = None
    samples: Count = 16
    keep: Count = 4


@dataclass(frozen=True, kw_only=True)
class Reinforce(Training, Sampling):
    steps: Count
    batch: Count
    temperature: Positive = 1.0
    updates: Count = 1
    clip_low: Share = 0.8
    clip_high: Annotated[float, Within(1)] = 1.28
    kl_weight: Number = 0.0
    held_out: Amount = 64
    held_out_samples: Count = 1


@dataclass(frozen=True, kw_only=True)
class DaVinci(Reinforce, Judging):
    recipe = "davinci"
    batch: Count = 16
    selections: Amount = 3
    rollouts: Count = 4
    turns: Count = 3
    summaries: Amount = 8
    ratio_window: Positive = 0.001
    skills: Path | None = None


@dataclass(frozen=True, kw_only=True)
class MusaCoder(Reinforce, Judging):
    recipe = "musacoder"
    batch: Count = 64
    warmup: Share = 0.1
    weight_decay: Number = 0.1
    most_gradient: Positive = 0.5
    kl_weight: Number = 0.001
    group: Several = 8
    turns: Count = 3
    retry: Share = 0.1
    most_drift: Positive = 0.05


@dataclass(frozen=True, kw_only=True)
class Surrogate(Reinforce):
    recipe = "surrogate"
    steps: Count = 20
    batch: Count = 8
    learning_rate: Positive = 4e-5
    lora_rank: Annotated[int, Within(0, 4096)] = 32
    group: Several = 8
    reward: Literal["accuracy", "brier", "crps"] = "brier"


RECIPES = {
    each.recipe: each
    for each in (Data, Sft, Cuset, Rejection, DaVinci, MusaCoder, Surrogate, Evaluate)
}
