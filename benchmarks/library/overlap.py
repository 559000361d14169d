"""Tensor-parallel linear layers whose product takes as long as their collective."""

import json
import os
import statistics
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from benchmarks.library.overlap_stand_in import BLOCKS, StandIn
from benchmarks.markdown import provenance, table
from benchmarks.request import FailedRow, Request, Result
from benchmarks.rows import race_against_fastest
from kernelwright import overlap
from kernelwright.base.errors import KernelwrightError, describe
from kernelwright.measure.compare import compare
from kernelwright.measure.lock import DeviceLock
from kernelwright.measure.timer import Call
from kernelwright.optimizer.criteria import OURS
from kernelwright.overlap import Setting
from kernelwright.overlap.ranks import Ranks
from kernelwright.overlap.setting import is_two_plain_streams
from kernelwright.overlap.tuning import timed_together

TARGET, ROUNDS, CALIBRATIONS = 1.25, 15, 3
ALL_REDUCE, REDUCE_SCATTER = "linear + all-reduce", "linear + reduce-scatter"
ALL_GATHER = "all-gather + linear"
FORMS: dict[str, Callable[..., Tensor]] = {
    ALL_REDUCE: overlap.linear_all_reduce,
    REDUCE_SCATTER: overlap.linear_reduce_scatter,
    ALL_GATHER: overlap.all_gather_linear,
}
COMPUTE, COMMUNICATE = "compute alone", "communication alone"
PLAIN_CODE, SERIAL, PLAIN = "PyTorch in turn", "serial", "two plain streams"
USUAL = f"{PLAIN}, vendor's GEMM"
# Each is timed at the best of its settings.
KINDS: dict[str, Callable[[Setting], bool]] = {
    SERIAL: lambda s: s.streams == "serial",
    PLAIN: lambda s: s.streams == "plain",
    USUAL: is_two_plain_streams,
    "priority": lambda s: s.streams == "priority" and not (s.resident or s.spare),
    "priority, fewer resident blocks": lambda s: bool(s.resident),
    "priority, spare multiprocessors": lambda s: bool(s.spare),
}
STAND_IN = f"a stand-in for communication: {BLOCKS} blocks that read pinned host memory"


class Sizes(NamedTuple):
    """The layer's other side, its shard, is calibrated in ``step``s, up to ``most``."""

    tokens: int = 16384
    hidden: int = 8192  # that of Llama-70B
    step: int = 256
    most: int = 32768


class Layer(NamedTuple):
    """The serial code that a user would write."""

    form: str
    ranks: Ranks
    x: Tensor
    weight: Tensor

    def communicated(self, values: Tensor) -> Tensor:
        if self.form == ALL_REDUCE:
            self.ranks.all_reduce(values)
            return values
        if self.form == REDUCE_SCATTER:
            out = values.new_empty(len(values) // self.ranks.size, values.shape[1])
            self.ranks.reduce_scatter(out, values)
        else:
            out = values.new_empty(len(values) * self.ranks.size, values.shape[1])
            self.ranks.all_gather(out, values)
        return out

    def in_turn(self) -> Tensor:
        if self.form == ALL_GATHER:
            return F.linear(self.communicated(self.x), self.weight)
        return self.communicated(F.linear(self.x, self.weight))

    def halves(self) -> dict[str, Call]:
        if self.form == ALL_GATHER:
            factor, sent = self.communicated(self.x), self.x
        else:
            factor, sent = self.x, F.linear(self.x, self.weight)
        return {
            COMPUTE: partial(F.linear, factor, self.weight),
            COMMUNICATE: partial(self.communicated, sent),
        }

    def under(self, setting: Setting) -> Call:
        return partial(FORMS[self.form], self.x, self.weight, group=self.ranks, setting=setting)


def drawn(form: str, ranks: Ranks, sizes: Sizes, shard: int, device: torch.device) -> Layer:
    normal = partial(torch.randn, dtype=torch.bfloat16, device=device)
    rows = sizes.tokens // ranks.size
    if form == ALL_GATHER:
        x, weight = normal(rows, sizes.hidden), normal(shard, sizes.hidden)
    else:
        x, weight = normal(rows * ranks.size, shard), normal(sizes.hidden, shard)
    return Layer(form, ranks, x, weight * weight.shape[1] ** -0.5)


def balanced(form: str, ranks: Ranks, sizes: Sizes, device: torch.device) -> Layer:
    """The shard's size sets the product's time, and leaves the collective's as it is."""
    layer = drawn(form, ranks, sizes, shard := sizes.hidden, device)
    for _ in range(CALIBRATIONS):
        samples = timed_together(layer.halves(), ranks, device, rounds=3)
        ratio = statistics.median(samples[COMMUNICATE]) / statistics.median(samples[COMPUTE])
        shard = min(max(round(shard * ratio / sizes.step), 1) * sizes.step, sizes.most)
        layer = drawn(form, ranks, sizes, shard, device)
    return layer


def check(layer: Layer, calls: dict[str, Call]) -> None:
    """Each contender runs on inputs that no buffer has seen."""
    for name, call in calls.items():
        layer.x.normal_()
        got: Any = call()
        exact = layer._replace(x=layer.x.double(), weight=layer.weight.double()).in_turn()
        failure = compare(got, layer.in_turn(), exact).failure
        if failures := [each for each in layer.ranks.exchanged(failure, got.device) if each]:
            raise FailedRow(f"{name}: {failures[0]}")


def row_of(layer: Layer) -> Result:
    group: Any = layer.ranks
    tuning = overlap.tune(FORMS[layer.form], layer.x, layer.weight, group=group, fresh=True)
    ranked = sorted(tuning.ms, key=tuning.ms.__getitem__)
    settings = {name: best for name, kind in KINDS.items() for best in [*filter(kind, ranked)][:1]}
    settings[OURS] = tuning.setting
    calls = {setting: layer.under(setting) for setting in settings.values()}
    named = {str(setting): call for setting, call in calls.items()}
    check(layer, named)
    contenders = named | layer.halves() | {PLAIN_CODE: layer.in_turn}
    timed = timed_together(contenders, layer.ranks, layer.x.device, ROUNDS)
    samples = {name: timed[name] for name in (COMPUTE, COMMUNICATE, PLAIN_CODE)}
    samples |= {name: timed[str(setting)] for name, setting in settings.items()}
    race = race_against_fastest(samples, (PLAIN_CODE, SERIAL))
    ms, serial = race["ms"], race["best_peer"]
    return {
        "form": layer.form,
        "x": list(layer.x.shape),
        "weight": list(layer.weight.shape),
        "settings": {name: str(setting) for name, setting in settings.items()},
        "trials": {str(setting): tuning.ms[setting] for setting in ranked},
        "dropped": {str(setting): cause for setting, cause in tuning.dropped.items()},
        **race,
        "hidden_share": (ms[serial] - ms[OURS]) / min(ms[COMPUTE], ms[COMMUNICATE]),
    }


def _result(rows: list[Result], communication: str, stand_in: bool) -> Result:
    value = statistics.geometric_mean(row["speedup"] for row in rows)
    labels = {"communication": communication, "stand_in": stand_in}
    return {"value": value, "target": TARGET, **labels, "rows": rows}


def stand_ins(sizes: Sizes, device: torch.device) -> dict[str, StandIn]:
    """An all-reduce receives a value for each of the result's, and the others half as many."""
    peer = torch.randn(sizes.tokens, sizes.hidden, dtype=torch.bfloat16, device=device).cpu()
    peer = peer.pin_memory() if device.type == "cuda" else peer
    return {form: StandIn(peer if form == ALL_REDUCE else peer[: len(peer) // 2]) for form in FORMS}


def with_stand_in(sizes: Sizes, device: torch.device) -> Result:
    torch.manual_seed(0)
    pairs = stand_ins(sizes, device).items()
    rows = [row_of(balanced(form, ranks, sizes, device)) for form, ranks in pairs]
    return _result(rows, STAND_IN, stand_in=True)


def on_this_rank(sizes: Sizes, device: torch.device) -> Result:
    ranks = Ranks(None)
    torch.manual_seed(ranks.rank)
    rows = [row_of(balanced(form, ranks, sizes, device)) for form in FORMS]
    return _result(rows, f"{ranks.backend.upper()} between {ranks.size} ranks", stand_in=False)


def _rank(rank: int, sizes: Sizes, devices: list[torch.device], folder: Path) -> None:
    os.environ.update(NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")  # all are on this machine
    if on_card := devices[rank].type == "cuda":
        torch.cuda.set_device(devices[rank])
    backend, meeting = "nccl" if on_card else "gloo", (folder / "meeting").as_uri()
    dist.init_process_group(backend, meeting, timedelta(minutes=2), len(devices), rank)
    try:
        result = on_this_rank(sizes, devices[rank])
    finally:
        dist.destroy_process_group()
    if rank == 0:
        (folder / "result.json").write_text(json.dumps(result))


def on_ranks(sizes: Sizes, devices: list[torch.device]) -> Result:
    """A process for each device."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            torch.multiprocessing.spawn(_rank, (sizes, devices, Path(folder)), len(devices))
        except torch.multiprocessing.ProcessRaisedException as error:
            raise KernelwrightError(str(error).strip().splitlines()[-1]) from error
        except torch.multiprocessing.ProcessExitedException as error:
            raise KernelwrightError(describe(error)) from error
        return json.loads(Path(folder, "result.json").read_text())


def measure(request: Request) -> Result:
    request.card("overlap")
    devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    with ExitStack() as locks:
        for device in devices:
            locks.enter_context(DeviceLock(device).held())
        return on_ranks(Sizes(), devices) if devices[1:] else with_stand_in(Sizes(), devices[0])


def headline(result: Result) -> str:
    over_plain = [
        min(map(row["ms"].get, (PLAIN, USUAL))) / row["ms"][OURS] for row in result["rows"]
    ]
    return (
        f"{result['value']:.2f}x the speed of serial order (target {result['target']}x), and "
        f"{min(over_plain):.2f}x to {max(over_plain):.2f}x that of two plain streams, "
        f"with {result['communication']}"
    )


def section(results: list[Result]) -> list[str]:
    [result] = results
    rows = result["rows"]

    def line(label: str, cell: Callable[[Result], object]) -> dict[str, object]:
        return {"": label, **{row["form"]: cell(row) for row in rows}}

    def ms(name: str, row: Result) -> str:
        return f"{row['ms'][name]:.2f}" if name in row["ms"] else ""

    names = dict.fromkeys(name for row in rows for name in row["ms"])
    lines = [
        line("x; weight", lambda row: f"{row['x']}; {row['weight']}"),
        *(line(f"{name}, ms", partial(ms, name)) for name in names),
        line("The tuner's choice", lambda row: f"`{row['settings'][OURS]}`"),
        line("Speedup", lambda row: f"{row['speedup']:.2f}x"),
        line("Hidden, of the shorter half", lambda row: f"{row['hidden_share']:.0%}"),
    ]
    caveat = " **No collective was timed**: see [the method](overlap.md#the-benchmark)."
    return [
        "## Overlap",
        "",
        f"`{result['name']}`: {headline(result)}. {provenance(result)}."
        + caveat * result["stand_in"],
        "",
        *table(lines),
    ]
