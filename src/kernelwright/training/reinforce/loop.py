"""The one loop. All chance comes from the seed and the step, so a checkpoint holds none."""

import copy
import json
import math
import random
import statistics
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from kernelwright.base.errors import BadInput, KernelwrightError, describe
from kernelwright.base.files import replacing
from kernelwright.base.progress import progress
from kernelwright.training.config import Reinforce
from kernelwright.training.folder import FORMAT, ROWS, RunFolder, step_of
from kernelwright.training.logs import Logs
from kernelwright.training.policy.model import Policy, Sample
from kernelwright.training.records import Entry
from kernelwright.training.reinforce.objective import Objective

Item = TypeVar("Item", bound=Entry)
STATE = "state.pt"


@dataclass
class Row:
    """One turn of the model."""

    sample: Sample
    role: str
    reward: float
    advantage: float
    notes: dict[str, Any] = field(default_factory=dict)  # for the record: its task, turn and so on
    counts: bool = True  # False if a filter has left it out of the loss


class Recipe(Generic[Item]):
    objective: Objective

    def rows(self, items: Sequence[Item], seed: str) -> list[Row]:
        """Samples and rewards one batch."""
        raise NotImplementedError

    def rewards(self, items: Sequence[Item], seed: str) -> list[float]:
        """Of one reply to each. It changes no state."""
        raise NotImplementedError

    def figures(self) -> dict[str, float]:
        return {}

    def state(self) -> Any:
        """What it has gathered beside the weights, as JSON's values."""

    def restore(self, state: Any) -> None:
        """The inverse of ``state``."""

    def save(self, folder: Path) -> None:
        """Adds to the model's final folder."""


def batch_at(items: Sequence[Item], step: int, size: int, seed: int) -> list[Item]:
    """Each pass over the items has an order of its own. Steps count from 1."""
    places = [divmod(at, len(items)) for at in range((step - 1) * size, step * size)]
    orders = {
        epoch: random.Random(f"{seed}/{epoch}").sample(items, len(items))
        for epoch in {epoch for epoch, _ in places}
    }
    return [orders[epoch][at] for epoch, at in places]


class Loop(Generic[Item]):
    def __init__(self, policy: Policy, recipe: Recipe[Item], folder: RunFolder) -> None:
        assert isinstance(policy.config, Reinforce)
        self.policy, self.recipe, self.folder, self.config = policy, recipe, folder, policy.config
        self.weights = {
            k: each for k, each in policy.model.named_parameters() if each.requires_grad
        }
        self.optimizer = torch.optim.AdamW(
            self.weights.values(), weight_decay=self.config.weight_decay, fused=True
        )
        for module in policy.model.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.0  # or a reply's probabilities would differ from those it was drawn by
        self.held_out: dict[str, float] = {}  # the mean reward, by step
        # With an adapter, the model without it is the reference.
        needs_copy = self.config.kl_weight and not policy.lora_rank
        self.reference = copy.deepcopy(policy.model).requires_grad_(False) if needs_copy else None

    def run(self, train: Sequence[Item], held_out: Sequence[Item]) -> dict[str, Any]:
        config, latest = self.config, self.folder.latest()
        with Logs(self.folder, latest) as logs:
            if latest:
                self._restore(latest)
            else:
                logs.add(0, self._evaluate(0, held_out))
            for step in range(step_of(latest) + 1 if latest else 1, config.steps + 1):
                figures = self._step(step, batch_at(train, step, config.batch, config.seed))
                is_due = step % config.save_every == 0 or step == config.steps
                logs.add(step, figures | (self._evaluate(step, held_out) if is_due else {}))
                if is_due:
                    self.folder.team.first(partial(self._checkpoint, step))
        self.optimizer.state.clear()

        def save(folder: Path) -> None:
            self.policy.save(folder)
            self.recipe.save(folder)

        result = {"steps": config.steps, "held_out": self.held_out, **self.recipe.figures()}
        return result | {"model": self.folder.publish(save)}

    def _evaluate(self, step: int, items: Sequence[Item]) -> dict[str, float]:
        """Always from the same draws, so that only the model differs."""
        repeated = [each for each in items for _ in range(self.config.held_out_samples)]
        if not (
            repeated and (rewards := self.recipe.rewards(repeated, f"{self.config.seed}/test"))
        ):
            return {}
        self.held_out[str(step)] = mean = statistics.mean(rewards)
        progress(f"step {step}: the held-out reward is {mean:.3f}")
        return {"held_out_reward": mean}

    def _step(self, step: int, items: Sequence[Item]) -> dict[str, float]:
        config, by_role = self.config, defaultdict(list)
        rows = self.recipe.rows(items, f"{config.seed}/{step}")
        rate = config.learning_rate * min(step / max(config.warmup * config.steps, 1), 1)
        self.optimizer.param_groups[0]["lr"] = rate
        counted, norms, drifted = [each for each in rows if each.counts], list[float](), 0
        size = max(math.ceil(len(counted) / config.updates), 1)
        for start in range(0, len(counted), size):
            norm, refused = self._update(counted[start : start + size])
            norms, drifted = [*norms, norm], drifted + refused
        self.folder.team.first(partial(self._record, step, rows))
        for row in rows:
            by_role[f"reward/{row.role}"].append(row.reward)
        figures = {name: statistics.mean(each) for name, each in by_role.items()}
        said = [f"{name.partition('/')[2]} {value:.3f}" for name, value in figures.items()]
        said += [f"{drifted} replies had drifted too far to count"] * bool(drifted)
        progress(f"step {step} of {config.steps}: {', '.join(said) or 'nothing was judged'}")
        return (figures | self.recipe.figures()) | {
            "learning_rate": rate,
            "gradient_norm": max(norms, default=0.0),
            "drifted": drifted / max(len(counted), 1),
            "filtered": 1 - len(counted) / max(len(rows), 1),
            "reply_tokens": sum(len(each.sample.reply) for each in rows) / max(len(rows), 1),
        }

    def _reference(self, pairs: Sequence[tuple[list[int], list[int]]]) -> Sequence[Tensor | None]:
        if not self.config.kl_weight:
            return [None] * len(pairs)
        with (
            torch.no_grad(),
            nullcontext() if self.reference else self.policy.model.disable_adapter(),
        ):
            return self.policy.log_probs(pairs, self.reference, self.config.temperature)

    def _losses(self, rows: Sequence[Row]) -> list[Tensor]:
        """Of those that the objective admits."""
        pairs, objective, losses = [each.sample[:2] for each in rows], self.recipe.objective, []
        references = self._reference(pairs)
        found = self.policy.log_probs(pairs, temperature=self.config.temperature)
        for row, new, reference in zip(rows, found, references, strict=True):
            old = new.new_tensor(row.sample.log_probs)
            if objective.admits(new.detach() - old):
                losses.append(objective.loss(new, old, reference, row.advantage))
        return losses

    def _update(self, rows: Sequence[Row]) -> tuple[float, int]:
        """Returns the gradient's norm, and how many replies had drifted."""
        config, team, drifted = self.config, self.folder.team, 0
        if not (telling := [each for each in rows if each.advantage or config.kl_weight]):
            return 0.0, 0
        own = team.share(sorted(telling, key=lambda row: row.sample[:2]))
        self.policy.model.train()
        for start in range(0, len(own), config.micro_batch):
            batch = own[start : start + config.micro_batch]
            if losses := self._losses(batch):
                (torch.stack(losses).sum() / len(rows)).backward()
            drifted += len(batch) - len(losses)
        if (drifted := sum(team.divided(lambda _: [drifted], ()))) == len(telling):
            return 0.0, drifted
        for weight in self.weights.values():
            weight.grad = team.add_up(
                torch.zeros_like(weight) if weight.grad is None else weight.grad
            )
        norm = float(torch.nn.utils.clip_grad_norm_(self.weights.values(), config.most_gradient))
        if not math.isfinite(norm):
            raise KernelwrightError("the gradient is not finite; lower learning_rate")
        self.optimizer.step()
        self.optimizer.zero_grad()
        return norm, drifted

    def _record(self, step: int, rows: Sequence[Row]) -> None:
        with replacing(self.folder.path / ROWS / f"{step:06}.jsonl") as file:
            for row in rows:
                said = {key: getattr(row, key) for key in ("role", "reward", "advantage", "counts")}
                said |= row.notes | row.sample._asdict()
                file.write(json.dumps({"format": FORMAT, **said}).encode() + b"\n")

    def _checkpoint(self, step: int) -> None:
        state = {
            "weights": {name: each.detach() for name, each in self.weights.items()},
            "optimizer": self.optimizer.state_dict(),
            "rest": json.dumps({"held_out": self.held_out, "recipe": self.recipe.state()}),
        }
        with replacing(self.folder.checkpoint(step) / STATE) as file:
            torch.save(state, file)
        self.folder.seal(step)

    def _restore(self, checkpoint: Path) -> None:
        progress(f"going on from step {step_of(checkpoint)}")
        try:
            state = torch.load(checkpoint / STATE, "cpu", weights_only=True)
            with torch.no_grad():
                for name, weight in self.weights.items():
                    weight.copy_(state["weights"][name])
        except Exception as error:  # zip, pickle and torch each have their own
            raise BadInput(f"cannot go on from {checkpoint}: {describe(error)}") from error
        self.optimizer.load_state_dict(state["optimizer"])
        rest = json.loads(state["rest"])
        self.held_out = rest["held_out"]
        self.recipe.restore(rest["recipe"])
