"""Gathering random rows from a packed table, beside the same rows uncompressed."""

import itertools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from benchmarks.markdown import provenance, table
from benchmarks.request import Request, Result
from benchmarks.rows import race_against_fastest, require_agreement
from kernelwright.base.errors import BadInput
from kernelwright.measure.lock import DeviceLock
from kernelwright.measure.timer import medians, time_calls
from kernelwright.ops import settings
from kernelwright.ops.table.kernels import cuda
from kernelwright.ops.table.layout import (
    INTEGERS,
    SECTOR_BYTES,
    Contents,
    Layout,
    starts_and_lengths,
)
from kernelwright.ops.table.packing import packed
from kernelwright.ops.table.pinned import host_bytes
from kernelwright.ops.table.table import PackedTable
from kernelwright.optimizer.criteria import OURS, fastest_of

TARGET, ROUNDS = 2.0, 9
TABLE_BYTES, BATCHES = 2**32, 8
COUNTED = ("SIFT", "Cora")
SIFT_FILE, CORA_FILE = "sift-dataset-5k.tsv", "cora.npz"
ZERO_COPY, SORTED = "zero-copy gather", "sorted zero-copy gather"
ON_CPU, COPY = "CPU gather and copy", "pinned copy"
# The peer's loads in flight for each thread, and its blocks for each multiprocessor.
PEER_CHOICES = [*itertools.product((1, 2, 4, 8), (0.25, 1.0, 4.0, 8.0))]
STAGED_PARTS = 8
Gather = Callable[[Tensor], Tensor]


def originals(folder: Path | None) -> dict[str, Tensor]:
    if folder is None or not all((folder / name).is_file() for name in (SIFT_FILE, CORA_FILE)):
        raise BadInput(f"ibp-gather needs --data, a folder with {SIFT_FILE} and {CORA_FILE}")
    sift = np.loadtxt(folder / SIFT_FILE, dtype=np.float32, usecols=range(128))  # then an id
    weights = torch.randn(2048, 4096, generator=torch.Generator().manual_seed(0)) * 0.02
    return {
        "SIFT": torch.from_numpy(sift),
        "Cora": torch.from_numpy(np.load(folder / CORA_FILE)["x"]).float(),
        "random bf16 weights": weights.bfloat16(),
    }


def zero_copy(layout: Layout, contents: Contents, sorts: bool, loads: int, blocks: float) -> Gather:
    """From rows that start on a line. It is spared the operator and the wait for a check."""
    records, strayed = contents.records, contents.masks.new_zeros(1)

    def gather(indices: Tensor) -> Tensor:
        out = indices.new_empty(len(indices), *layout.shape[1:], dtype=layout.dtype)
        target = settings.target_of(indices.device)
        order = cuda.by_place(indices, layout.shape[0]) if sorts else None
        cuda.gather_plain(out, indices, order, layout, records, strayed, target, loads, blocks)
        return out

    return gather


def on_cpu(rows: Tensor, staging: Tensor, device: torch.device) -> Gather:
    """Its indices are on the host already, and each part is sent while the next is gathered."""

    def gather(indices: Tensor) -> Tensor:
        out = torch.empty_like(staging, device=device)
        parts = (each.chunk(STAGED_PARTS) for each in (indices, staging, out))
        for some, staged, arrived in zip(*parts, strict=True):
            arrived.copy_(torch.index_select(rows, 0, some, out=staged), non_blocking=True)
        if out.is_cuda:  # before the next call overwrites what is staged
            torch.cuda.current_stream().synchronize()
        return out

    return gather


def in_turn(gather: Gather, batches: Sequence[Tensor]) -> Callable[[], Tensor]:
    """No row comes again before all others have, so none is found in a cache."""
    endless = itertools.cycle(batches)
    return lambda: gather(next(endless))


def require_same_bits(name: str, got: Tensor, wanted: Tensor) -> None:
    got, wanted = (each.view(INTEGERS[each.itemsize]) for each in (got, wanted))
    require_agreement(name, got, wanted, wanted)


def link_bytes(packed_table: PackedTable) -> float:
    """Of the mean row."""
    layout, directory = packed_table._layout, packed_table._contents.directory
    if not layout.piece_words:
        return layout.row_bytes
    return int(starts_and_lengths(directory)[1].sum()) * SECTOR_BYTES / len(packed_table)


def _row(name: str, original: Tensor, table_bytes: int, device: torch.device) -> Result:
    row_bytes = original[0].nbytes
    count = table_bytes // row_bytes // BATCHES
    origins = torch.randint(len(original), (count * BATCHES,))
    rows = original.index_select(0, origins)
    began = time.perf_counter()
    ours = PackedTable(rows, device=device)
    packing_seconds = time.perf_counter() - began
    layout, plain = packed(rows, device, compress=False)
    batches = torch.randperm(len(rows), device=device).chunk(BATCHES)

    field: dict[str, tuple[Gather, Sequence[Tensor]]] = {OURS: (ours.__getitem__, batches)}
    choices = {}
    for peer in (ZERO_COPY, SORTED):
        forms = {str(c): zero_copy(layout, plain, peer == SORTED, *c) for c in PEER_CHOICES}
        trials = time_calls({key: in_turn(f, batches) for key, f in forms.items()}, device, 3)
        choices[peer] = fastest_of(tuple(forms), trials)
        field[peer] = forms[choices[peer]], batches
    staging = host_bytes(count * row_bytes, device).view(rows.dtype).view(count, -1)
    field[ON_CPU] = on_cpu(rows, staging, device), [batch.cpu() for batch in batches]
    original, origins = original.to(device), origins.to(device)
    for contender, (gather, given) in field.items():
        for batch in given:
            require_same_bits(f"{name}, {contender}", gather(batch), original[origins[batch]])
    calls = {contender: in_turn(*each) for contender, each in field.items()}
    calls[COPY] = partial(
        torch.empty_like(staging, device=device).copy_, staging, non_blocking=True
    )
    samples = time_calls(calls, device, ROUNDS)

    ms = medians(samples)
    moved = dict.fromkeys(ms, float(row_bytes)) | {OURS: link_bytes(ours)}
    return {
        "table": name,
        "shape": list(rows.shape),
        "gathered_rows": count,
        "ratio": ours.ratio,
        "row_bytes": row_bytes,
        "link_bytes_per_row": moved[OURS],
        "packing_seconds": packing_seconds,
        "link_gb_per_second": {key: count * moved[key] / ms[key] / 1e6 for key in ms},
        "zero_copy_choices": choices,
        **race_against_fastest(samples, (ZERO_COPY, SORTED, ON_CPU)),
    }


def measured(tables: Mapping[str, Tensor], table_bytes: int, device: torch.device) -> Result:
    torch.manual_seed(0)
    with settings.current(device), DeviceLock(device).held():
        rows = [_row(name, original, table_bytes, device) for name, original in tables.items()]
    value = statistics.geometric_mean(row["speedup"] for row in rows if row["table"] in COUNTED)
    return {"value": value, "target": TARGET, "rows": rows}


def measure(request: Request) -> Result:
    device = request.card("ibp-gather")
    return measured(originals(request.data), TABLE_BYTES, device)


def headline(result: Result) -> str:
    each = ", ".join(f"{row['speedup']:.2f}x on {row['table']}" for row in result["rows"])
    return (
        f"{result['value']:.2f}x the speed of the fastest uncompressed gather on "
        f"{' and '.join(COUNTED)} (target {result['target']}x); {each}"
    )


def section(results: list[Result]) -> list[str]:
    [result] = results
    rows = [
        {
            "Table": f"{row['table']}, {' x '.join(map(str, row['shape']))}",
            "Ratio": f"{row['ratio']:.2f}",
            "Packing, s": f"{row['packing_seconds']:.1f}",
            "Rows gathered": row["gathered_rows"],
            **{
                f"{name}, ms (link GB/s)": f"{ms:.2f} ({row['link_gb_per_second'][name]:.1f})"
                for name, ms in row["ms"].items()
            },
            "Speedup": f"{row['speedup']:.2f}x",
        }
        for row in result["rows"]
    ]
    summary = f"`ibp-gather`: {headline(result)}. {provenance(result)}."
    return ["## Packed tables", "", summary, "", *table(rows)]
