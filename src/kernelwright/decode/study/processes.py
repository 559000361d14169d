"""The whole study. Each race has a fresh process, since times differ more between than within."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch

from kernelwright.base.errors import BadInput
from kernelwright.base.progress import progress
from kernelwright.base.settings import Settings
from kernelwright.base.target import Target, software
from kernelwright.decode.loading import (
    check_weights,
    load_config,
    load_source,
    prepared,
    transformers,
)
from kernelwright.decode.study.checking import CHECKED_STEPS
from kernelwright.decode.study.peers import peers_on
from kernelwright.decode.study.race import OURS, STEPS, Race, race
from kernelwright.decode.study.summary import Bandwidth, pooled, row_of
from kernelwright.judge.workers import Worker, report_wait
from kernelwright.measure.lock import DeviceLock

RACE_SECONDS = 2 * 3600  # with a download and the compilers


@dataclass(frozen=True)
class Subject:
    model: str  # a name or a folder
    device: str
    weights: str | None = None  # ours; the peers are never quantized
    random_weights: bool = False
    tuned: bool = False


def race_here(context: int, **fields: Any) -> dict[str, Any]:
    """Runs in the worker."""
    subject = Subject(**fields)
    device = torch.device(subject.device)
    lock, peers = DeviceLock(device, report_wait), peers_on(device, subject.tuned)
    Settings().apply()
    try:
        config = load_config(subject.model)
        source = load_source(config, device, subject.weights, subject.random_weights)
        models = {OURS: prepared(source, subject.weights)}
        return asdict(race(source, models, peers, context, lock, count_kernels=True))
    except BadInput as error:  # whose type a worker's errors do not keep
        return {"refused": str(error)}


def _race_apart(subject: Subject, context: int) -> Race:
    worker = Worker(__name__)
    try:
        reply = worker.call(race_here.__name__, RACE_SECONDS, context=context, **asdict(subject))
    finally:
        worker.stop()
    if "refused" in reply:
        raise BadInput(reply["refused"])
    return Race(**reply)


def _check_contexts(contexts: Sequence[int], most_positions: int) -> None:
    least, most = CHECKED_STEPS + 1, most_positions - STEPS
    for context in contexts:
        if not least <= context <= most:
            why = f"the model's max_position_embeddings, {most_positions}, less {STEPS} timed steps"
            raise BadInput(f"a context must be from {least} to {most} ({why}), not {context}")


def study(
    subject: Subject, contexts: Sequence[int], processes: int, nominal: float | None = None
) -> dict[str, Any]:
    """``nominal`` is the device's bandwidth by its data sheet, in GB/s."""
    check_weights(subject.weights)
    if nominal is not None and not 0 < nominal < math.inf:
        raise BadInput(f"bandwidth must be a positive number of GB/s, not {nominal}")
    _check_contexts(contexts, load_config(subject.model).max_position_embeddings)
    device = torch.device(subject.device)
    bandwidth = Bandwidth.of(device, nominal)
    races: dict[int, list[Race]] = {context: [] for context in contexts}
    for process in range(processes):
        for context, found in races.items():
            progress(f"context {context}: process {process + 1} of {processes}")
            found.append(_race_apart(subject, context))
    return {
        **asdict(subject),
        "device": Target.of(device).name,
        "software": software() | {"transformers": transformers().__version__},
        "processes": processes,
        "bandwidth": asdict(bandwidth),
        "rows": [row_of(pooled(found), bandwidth) for found in races.values()],
    }
