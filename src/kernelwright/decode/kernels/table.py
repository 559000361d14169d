"""A schedule as the words that the kernel reads: 32 for each task, queue after queue."""

import itertools
from collections import defaultdict
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kernelwright.decode.model import Model
from kernelwright.decode.schedule import step as kinds
from kernelwright.decode.schedule.launch import GRAPH
from kernelwright.decode.schedule.tasks import MOST_WAITS, Schedule
from kernelwright.decode.schedule.validator import running_order

WORDS = 32
NO_WINDOW = 2**30


class Kind(IntEnum):
    EMBEDDING, PRODUCT, HEAD_PRODUCT, ATTENTION, MERGE = range(5)


class Field(IntEnum):
    """The waits come first, each with its counter above its threshold."""

    KIND, SIGNAL, FIRST, COUNT, TARGET = range(MOST_WAITS, 13)
    SOURCE, SECOND_SOURCE, THIRD_SOURCE = range(13, 16)  # in the arena, or -1
    COLUMNS, MATRICES = 16, 17
    GAIN, WEIGHT, SCALES, BIAS = 18, 20, 24, 28  # pointers; the last three for two matrices
    WINDOW, CACHE, KEY_GAIN = COLUMNS, WEIGHT, SCALES  # attention's


class Table(NamedTuple):
    words: Tensor  # it points at the model's weights and the cache, which must outlive it
    bounds: Tensor  # by launch and queue, the first task; the last row is where the queues end


def _point(words: NDArray[np.uint32], field: int, tensor: Tensor | None) -> None:
    words.view(np.uint64)[:, field // 2] = 0 if tensor is None else tensor.data_ptr()


def _describe(
    words: NDArray[np.uint32], name: str, schedule: Schedule, model: Model, cache: Tensor
) -> None:
    """Fills in what the tasks of one operation read."""
    shape, operation = model.shape, schedule.step.operations[name]
    sources = [schedule.offsets[source] for source in operation.sources]
    words[:, Field.TARGET] = schedule.offsets[name]
    words.view(np.int32)[:, Field.SOURCE : Field.THIRD_SOURCE + 1] = [*sources, -1, -1, -1][:3]
    words[:, Field.KIND] = Kind[operation.kind.upper()]
    if operation.kind == kinds.EMBEDDING:
        _point(words, Field.WEIGHT, model.embedding)
    elif operation.kind == kinds.PRODUCT:
        linears, gain = model.factors(operation)
        if operation.weights != shape.weights:
            words[:, Field.KIND] = Kind.HEAD_PRODUCT
        words[:, Field.COLUMNS], words[:, Field.MATRICES] = operation.columns, len(linears)
        _point(words, Field.GAIN, gain)
        for at, linear in enumerate(linears):
            tensors = *linear.stored, linear.bias
            for field, tensor in zip(
                (Field.WEIGHT, Field.SCALES, Field.BIAS), tensors, strict=True
            ):
                _point(words, field + 2 * at, tensor)
    elif operation.kind == kinds.ATTENTION:
        layer = model.layers[operation.layer]
        words[:, Field.WINDOW] = min(layer.window or NO_WINDOW, NO_WINDOW)
        _point(words, Field.GAIN, layer.q_gain)
        _point(words, Field.KEY_GAIN, layer.k_gain)
        of_heads = [head.data_ptr() for head in cache[operation.layer]]
        for own in words:
            reads = schedule.step.reads(operation, int(own[Field.FIRST]), 1)
            own[Field.SOURCE : Field.THIRD_SOURCE + 1] += np.array(
                [r.begin for r in reads], np.uint32
            )
            own.view(np.uint64)[Field.CACHE // 2] = of_heads[reads[1].begin // shape.head_dim]


def stages(schedule: Schedule) -> list[int]:
    """For each task, the earliest kernel of a graph in which it can run."""
    found = [0] * len(schedule.tasks)
    of_queues, of_counters = [0] * schedule.queues, defaultdict[int, int](int)
    for at in running_order(schedule)[0]:
        task = schedule.tasks[at]
        after = [of_counters[counter] + 1 for counter, _ in task.waits]
        found[at] = of_queues[task.queue] = max([of_queues[task.queue], *after])
        of_counters[task.signal] = max(of_counters[task.signal], found[at])
    return found


def table_of(schedule: Schedule, model: Model, cache: Tensor) -> Table:
    tasks = schedule.tasks
    words, by_operation = np.zeros((len(tasks) + 1, WORDS), np.uint32), defaultdict(list)
    for at, task in enumerate(tasks):
        words[at, : len(task.waits)] = [counter << 16 | least for counter, least in task.waits]
        words[at, Field.SIGNAL : Field.COUNT + 1] = task.signal, task.first, task.count
        by_operation[task.operation].append(at)
    for name, rows in by_operation.items():
        _describe(own := words[rows], name, schedule, model, cache)
        words[rows] = own
    queues = np.array([task.queue for task in tasks])
    launches = np.array(stages(schedule) if schedule.launch.runtime == GRAPH else [0] * len(tasks))
    order, count = np.argsort(queues, kind="stable"), int(launches.max()) + 1
    wanted = np.add.outer(np.arange(count + 1), np.arange(schedule.queues) * count)
    bounds = np.searchsorted((queues * count + launches)[order], wanted).astype(np.int32)
    ordered = words[[*itertools.chain(order, [len(tasks)])]].view(np.int32)
    return Table(*(torch.from_numpy(each).to(model.device) for each in (ordered, bounds)))
