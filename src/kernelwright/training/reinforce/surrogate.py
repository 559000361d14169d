"""The forecaster: GRPO on how well its probabilities met the measured speedup."""

from collections.abc import Sequence

from kernelwright.agents.chat import Reply
from kernelwright.training.config import Surrogate
from kernelwright.training.policy.model import Policy, Sample
from kernelwright.training.records import Question
from kernelwright.training.reinforce.loop import Recipe, Row
from kernelwright.training.reinforce.objective import Objective
from kernelwright.training.reinforce.rewards import forecast_reward, standardized


class Forecasting(Recipe[Question]):
    def __init__(self, config: Surrogate, policy: Policy) -> None:
        self.config, self.policy, self.objective = config, policy, Objective(config)

    def _answers(self, items: Sequence[Question], seed: str) -> tuple[list[Sample], list[float]]:
        samples = self.policy.sample([each.messages for each in items], seed)
        return samples, [
            forecast_reward(Reply(each.text, each.is_cut_off), item.speedup, self.config.reward)
            for item, each in zip(items, samples, strict=True)
        ]

    def rows(self, items: Sequence[Question], seed: str) -> list[Row]:
        size, rows = self.config.group, []
        samples, rewards = self._answers([each for each in items for _ in range(size)], seed)
        for start, item in zip(range(0, len(samples), size), items, strict=True):
            for at, advantage in enumerate(standardized(rewards[start : start + size]), start):
                notes = {"program": item.program, "rollout": at - start, "speedup": item.speedup}
                rows.append(Row(samples[at], "forecaster", rewards[at], advantage, notes))
        return rows

    def rewards(self, items: Sequence[Question], seed: str) -> list[float]:
        return self._answers(items, seed)[1]
