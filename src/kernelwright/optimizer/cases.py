"""The kinds of call that get a plan each: buckets of sizes, without gradients and with them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from kernelwright.optimizer.job import Arguments, Job, Options
from kernelwright.optimizer.shapes import (
    BATCH,
    SEQUENCE,
    Bucket,
    Resizable,
    describe_bucket,
    parse_shapes,
)


@dataclass(frozen=True)
class Case:
    backward: bool = False
    bucket: Bucket | None = None  # None is the example as it is
    is_part: bool = False

    def parts(self) -> list["Case"]:
        """The largest size apart from the others. A model's limit often gets a graph of its own,
        as when a slice of a table is the whole table."""
        ranges = {name: ends for name, ends in (self.bucket or {}).items() if ends[0] < ends[1]}
        if self.is_part or not ranges or not self.bucket:
            return []
        name = SEQUENCE if SEQUENCE in ranges else BATCH
        low, high = ranges[name]
        halves = (low, high - 1), (high, high)
        return [Case(self.backward, self.bucket | {name: ends}, True) for ends in halves]

    @property
    def name(self) -> str:
        step = "forward and backward" if self.backward else "forward"
        return f"{step}, {describe_bucket(self.bucket)}" if self.bucket else step

    def job(self, given: Job, precision: str | None) -> Job:
        """Planned and timed at the bucket's largest sizes, and verified at others too."""
        if not self.bucket:
            return Job(given.model, given.example, precision, self.backward)
        source = Resizable(given.example, list(self.bucket))
        ranges = {name: ends for name, ends in self.bucket.items() if ends[0] < ends[1]}
        largest, *smaller = map(source.at, _samples(self.bucket))
        sizes: dict[str, Any] | None = None
        if ranges:
            sizes = {"forms": source.forms(self.bucket), "ranges": ranges}
        return Job(given.model, largest, precision, self.backward, sizes, smaller)


def _samples(bucket: Bucket) -> Iterator[dict[str, int]]:
    """Both ends, and odd sizes between them."""
    points = [(high, low, min((low + high) // 2 | 1, high)) for low, high in bucket.values()]
    return (
        dict(zip(bucket, sizes, strict=True)) for sizes in dict.fromkeys(zip(*points, strict=True))
    )


def cases_of(example: Arguments, options: Options) -> list[Case]:
    """The example's own case comes first."""
    buckets: list[Bucket | None] = [None]
    if options.shapes is not None:
        asked = parse_shapes(options.shapes)
        own = Resizable(example, list(asked[0])).sizes
        holding = [b for b in asked if all(lo <= own[name] <= hi for name, (lo, hi) in b.items())]
        first = holding[0] if holding else {name: (size, size) for name, size in own.items()}
        buckets = [first, *(bucket for bucket in asked if bucket != first)]
    steps = [options.backward, *[True] * options.also_backward]
    return [Case(backward, bucket) for backward in steps for bucket in buckets]
