"""Runs a schedule on the CPU in float32: its very tasks, in an order that only its waits decide."""

import random
from collections import Counter, deque
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from kernelwright.base.target import Target
from kernelwright.decode import plain
from kernelwright.decode.engine import Engine
from kernelwright.decode.model import Model
from kernelwright.decode.schedule.step import ATTENTION, EMBEDDING, MERGE, PRODUCT, Operation
from kernelwright.decode.schedule.tasks import Schedule, Task
from kernelwright.decode.state import POSITION, TOKEN


class Executor(Engine):
    def __init__(self, model: Model, context: int, schedule: Schedule, seed: int = 0) -> None:
        super().__init__(model.widened(), context, schedule, Target.of(model.device))
        shape = model.shape
        size = shape.layers, 2, shape.key_heads, context, shape.head_dim
        self._cache = torch.zeros(size, dtype=torch.float32, device=model.device)
        self._random = random.Random(seed)

    def _fill_cache(self, tokens: Tensor) -> None:
        def keep(layer: int, keys: Tensor, values: Tensor) -> None:
            self._cache[layer, :, :, : len(tokens)] = torch.stack([keys, values])

        self._prefill_into(tokens, torch.float32, keep)

    def _interleaving(self) -> Iterator[Task]:
        """A queue drawn at random runs as far as it can."""
        queues = [deque[Task]() for _ in range(self.schedule.queues)]
        for task in self.schedule.tasks:
            queues[task.queue].append(task)
        counters = Counter[int]()
        while queues := [queue for queue in queues if queue]:
            for queue in self._random.sample(queues, len(queues)):
                while queue and all(counters[at] >= least for at, least in queue[0].waits):
                    yield queue[0]
                    counters[queue.popleft().signal] += 1

    @torch.no_grad()
    def forward(self) -> None:
        step, offsets = self.schedule.step, self.schedule.offsets
        kinds = {
            EMBEDDING: self._embed,
            PRODUCT: self._multiply,
            ATTENTION: self._attend,
            MERGE: self._merge,
        }
        self.arena.fill_(torch.nan)
        with torch.autocast(self.model.device.type, enabled=False):
            for task in self._interleaving():
                operation = step.operations[task.operation]
                reads = step.reads(operation, task.first, task.count)
                given = [self.arena[offsets[name] :][begin:end] for name, begin, end in reads]
                own = self.arena[offsets[task.operation] + task.first * operation.width :]
                own[: task.count * operation.width] = kinds[operation.kind](operation, task, given)

    def _embed(self, operation: Operation, task: Task, given: list[Tensor]) -> Tensor:
        return self.model.embedding[int(self.state[TOKEN])]

    def _multiply(self, operation: Operation, task: Task, given: list[Tensor]) -> Tensor:
        (linears, gain), rows = (
            self.model.factors(operation),
            slice(task.first, task.first + task.count),
        )
        x = plain.normed(given[0], gain, self.model.epsilon)
        sums = [
            each.stored[0][rows] @ x + (0 if each.bias is None else each.bias[rows])
            for each in linears
        ]
        y = F.silu(sums[0]) * sums[1] if len(sums) == 2 else sums[0]
        return sum(given[1:], y)

    def _attend(self, operation: Operation, task: Task, given: list[Tensor]) -> Tensor:
        model, shape, position = self.model, self.model.shape, int(self.state[POSITION])
        layer, (bundle, split) = (
            model.layers[operation.layer],
            divmod(task.first, self.schedule.splits),
        )
        q, k, v = (each.view(-1, shape.head_dim) for each in given)
        q = plain.rotated(plain.normed(q, layer.q_gain, model.epsilon), self.turns[position])
        k = plain.rotated(plain.normed(k, layer.k_gain, model.epsilon), self.turns[position])
        oldest = max(position + 1 - (layer.window or position + 1), 0)
        seen = torch.arange(oldest, position + 1, device=q.device)
        pages = seen // self.schedule.launch.page_tokens(shape)
        seen = seen[(pages - pages[0]) % self.schedule.splits == split]
        keys, values = self._cache[operation.layer, :, bundle * shape.bundle // shape.group]
        if position in seen:
            keys[position], values[position] = k, v
        scores = q @ keys[seen].T * model.score_scale
        found = torch.cat([(scores.softmax(1) @ values[seen]).flatten(), scores.logsumexp(1)])
        return F.pad(found, (0, operation.width - len(found)))

    def _merge(self, operation: Operation, task: Task, given: list[Tensor]) -> Tensor:
        shape, width = self.model.shape, self.schedule.step.operations[operation.sources[0]].width
        parts, size = given[0].view(-1, self.schedule.splits, width), shape.bundle * shape.head_dim
        weights = parts[..., size : size + shape.bundle].softmax(1)
        means = parts[..., :size].unflatten(2, (shape.bundle, -1))
        heads = (means * weights[..., None]).sum(1).flatten(0, 1)
        return heads[task.first % shape.bundle :][: task.count].flatten()
