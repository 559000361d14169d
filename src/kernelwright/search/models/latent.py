"""A latent-dynamics model: it rolls a schedule's steps forward from the unscheduled region.

The idea is that of the published "compiler world model". The networks and losses are ours.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kernelwright.base.store import Example
from kernelwright.compiler.schedule.schedule import STEP_NAMES, Schedule
from kernelwright.search.models.features import (
    HARDWARE,
    MOST_NUMBERS,
    REGION,
    Array,
    named,
    residuals,
    schedule_numbers,
    step_numbers,
)

WIDTH, ACTION_WIDTH, BATCH = 64, 16, 192
ENCODER_UPDATES, UPDATES, RATE = 150, 400, 3e-3
DYNAMICS_WEIGHT = 0.5
LEAST_LEAD = np.log2(1.02)  # closer pairs are noise
SHARPNESS = 4.0  # of the ranking's odds per doubling of time, so that scores read as log2 of time


@dataclass(frozen=True)
class _Trajectories:
    """Padded to one length."""

    states: Tensor  # before the first step, and after each
    kinds: Tensor  # of the steps; 0 is padding
    numbers: Tensor
    hardware: Tensor

    def __getitem__(self, rows: Tensor) -> "_Trajectories":
        return _Trajectories(*(tensor[rows] for tensor in vars(self).values()))


def _trajectories(examples: Sequence[Example], with_states: bool) -> _Trajectories:
    """Only training looks at the states on the way."""
    paths = [Schedule.parse(each.candidate).steps() for each in examples]
    length, regions = max(map(len, paths)), named(examples, REGION)
    kinds, numbers = np.zeros((len(paths), length)), np.zeros((len(paths), length, MOST_NUMBERS))
    initial = schedule_numbers(Schedule())
    schedules = np.tile(initial, (len(paths), 1 + length * with_states, 1))
    for row, steps in enumerate(paths):
        kinds[row, : len(steps)] = [1 + STEP_NAMES.index(step.name) for step in steps]
        numbers[row, : len(steps)] = [*map(step_numbers, steps)]
        if with_states:
            states = itertools.accumulate(steps, Schedule.after, initial=Schedule())
            schedules[row, : len(steps) + 1] = [*map(schedule_numbers, states)]
    whole = np.concatenate([regions[:, None].repeat(schedules.shape[1], 1), schedules], -1)
    given = whole, kinds, numbers, named(examples, HARDWARE)
    return _Trajectories(*(torch.tensor(x, dtype=torch.float32, device="cpu") for x in given))


def _layers(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, WIDTH), nn.GELU(), nn.Linear(WIDTH, outputs))


class _Standardised(nn.Module):
    def __init__(self, samples: Tensor) -> None:
        super().__init__()
        self.mean, self.spread = samples.mean(0), samples.std(0).clamp(min=0.5)

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.spread


class _Network(nn.Module):
    def __init__(self, data: _Trajectories) -> None:
        super().__init__()
        size = data.states.shape[-1]
        self.state = _Standardised(data.states.flatten(0, 1))
        self.hardware = _Standardised(data.hardware)
        self.encoder, self.decoder = _layers(size, WIDTH), nn.Linear(WIDTH, size)
        self.action = nn.Embedding(1 + len(STEP_NAMES), ACTION_WIDTH * (1 + MOST_NUMBERS))
        self.transition = _layers(WIDTH + ACTION_WIDTH, WIDTH)
        self.ranker = _layers(WIDTH + ACTION_WIDTH + len(HARDWARE), 1)

    def encoded(self, states: Tensor) -> Tensor:
        return F.layer_norm(self.encoder(self.state(states)), [WIDTH])

    def forward(self, data: _Trajectories) -> tuple[Tensor, Tensor]:
        """The corrections, and the latent state after each step."""
        # Each kind of step has a vector of its own, and one for each of its numbers.
        vectors = self.action(data.kinds.long()).unflatten(-1, (-1, ACTION_WIDTH))
        weights = F.pad(data.numbers / 4, (1, 0), value=1.0)
        is_step = (data.kinds > 0)[..., None]
        actions = (vectors * weights[..., None]).sum(-2) * is_step
        latent, path = self.encoded(data.states[:, 0]), []
        for action, is_real in zip(actions.unbind(1), is_step.unbind(1), strict=True):
            moved = latent + self.transition(torch.cat([latent, action], -1))
            path.append(latent := torch.where(is_real, F.layer_norm(moved, [WIDTH]), latent))
        summary = latent, actions.sum(1) / is_step.sum(1), self.hardware(data.hardware)
        return self.ranker(torch.cat(summary, -1))[:, 0], torch.stack(path, 1)


def _descend(parameters: Iterable[nn.Parameter], loss: Callable[[], Tensor], updates: int) -> None:
    optimizer = torch.optim.AdamW(parameters, RATE)
    for update in range(updates):
        optimizer.param_groups[0]["lr"] = RATE * (1 - update / updates)
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()


@contextmanager
def _one_thread() -> Iterator[None]:
    """More gain nothing at this size, and on a busy host they spin: a fit then takes minutes."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


class LatentDynamics:
    def __init__(self, examples: Sequence[Example]) -> None:
        with (
            _one_thread(),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.device("cpu"),
            torch.autocast("cpu", enabled=False),
            torch.random.fork_rng([]),
        ):
            torch.default_generator.manual_seed(0)
            self._fit(sorted(examples, key=lambda each: each.group))

    def _fit(self, examples: Sequence[Example]) -> None:
        data = _trajectories(examples, with_states=True)
        network = self._network = _Network(data).float()
        states = data.states.flatten(0, 1)

        def reconstruction() -> Tensor:
            some = states[torch.randint(len(states), (BATCH,))]
            return F.mse_loss(network.decoder(network.encoded(some)), network.state(some))

        _descend(network.parameters(), reconstruction, ENCODER_UPDATES)
        network.encoder.requires_grad_(False)  # or all states could collapse into one

        estimates = torch.from_numpy(named(examples, ["estimate"])[:, 0]).float()
        times = estimates + torch.from_numpy(residuals(examples)).float()
        names = [each.group for each in examples]
        firsts, groups, sizes = map(torch.from_numpy, np.unique(names, True, True, True)[1:])

        def loss() -> Tensor:
            # Several trials of each of several regions, so that there are pairs to rank.
            chosen = groups[torch.randint(len(groups), (BATCH // 16,))].repeat_interleave(16)
            rows = firsts[chosen] + (torch.rand(len(chosen)) * sizes[chosen]).long()
            corrections, path = network(some := data[rows])
            scores, truth = estimates[rows] + corrections, times[rows]
            leads = (chosen[:, None] == chosen) & (truth[:, None] + LEAST_LEAD < truth)
            misranked = F.softplus(SHARPNESS * (scores[:, None] - scores))
            drift = 1 - F.cosine_similarity(path, network.encoded(some.states[:, 1:]), -1)
            ranking = misranked[leads].sum() / leads.sum().clamp(min=1)
            return ranking + DYNAMICS_WEIGHT * drift[some.kinds > 0].mean()

        _descend(network.parameters(), loss, UPDATES)

    def corrections(self, examples: Sequence[Example]) -> Array:
        with _one_thread(), torch.no_grad(), torch.autocast("cpu", enabled=False):
            return self._network(_trajectories(examples, with_states=False))[0].double().numpy()
