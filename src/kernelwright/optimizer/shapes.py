"""``shapes=``: the batch and sequence sizes to plan for, cut into buckets."""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from kernelwright.base.errors import BadInput
from kernelwright.base.tensors import dtype_name
from kernelwright.runtime.sizes import memory_order
from kernelwright.runtime.tracing import tensors_in

BATCH, SEQUENCE = "batch", "sequence"
MOST_BUCKETS = 16  # each is compiled, verified and timed on its own
BUCKET_RATIO = 4  # of its largest size to the one below its smallest, unless they are too many
LARGEST_SIZE = 2**24
_FORMS = "such as 1,8,32 or 1:64 or batch=1:64,sequence=128:512 or 8x128,1x512"
Range = tuple[int, int]  # both ends count
Bucket = dict[str, Range]


def shapes_text(shapes: Any) -> str | None:
    """What Python callers give, as the flag spells it."""

    def sizes(given: Any) -> str:
        if isinstance(given, range) and len(given) > 1:
            ends = sorted((given[0], given[-1]))
            return f"{ends[0]}:{ends[1]}"
        if isinstance(given, (list, tuple, range)):
            pairs = (each if isinstance(each, (list, tuple)) else [each] for each in given)
            return ",".join("x".join(map(repr, pair)) for pair in pairs)
        return repr(given)

    if shapes is None or isinstance(shapes, str):
        return shapes
    if isinstance(shapes, Mapping):
        return ",".join(f"{name}={sizes(given)}" for name, given in shapes.items())
    return sizes(shapes)


def parse_shapes(text: str) -> list[Bucket]:
    """A listed size is a bucket of its own. A range is cut into several."""
    items = "".join(text.split()).split(",")
    if all(re.fullmatch(r"[0-9]+x[0-9]+", item) for item in items):
        pairs = [[_range(size, text) for size in item.split("x")] for item in dict.fromkeys(items)]
        return _few([dict(zip((BATCH, SEQUENCE), pair, strict=True)) for pair in pairs])
    name, ranges = BATCH, dict[str, list[Range]]()
    for item in items:
        given, _, sizes = item.rpartition("=")
        name = given or name
        if name not in (BATCH, SEQUENCE):
            raise BadInput(f"shapes can name {BATCH} and {SEQUENCE}, not {name!r}")
        ranges.setdefault(name, []).append(_range(sizes, text))
    ratio = BUCKET_RATIO
    while True:
        cuts = [dict.fromkeys(c for r in each for c in _cut(r, ratio)) for each in ranges.values()]
        products = itertools.islice(itertools.product(*cuts), MOST_BUCKETS + 1)
        buckets = [dict(zip(ranges, chosen, strict=True)) for chosen in products]
        if len(buckets) <= MOST_BUCKETS or ratio > LARGEST_SIZE:
            return _few(buckets)
        ratio *= 2


def _few(buckets: list[Bucket]) -> list[Bucket]:
    if len(buckets) > MOST_BUCKETS:
        raise BadInput(f"shapes lists over {MOST_BUCKETS} cases; give a range, such as 1:64")
    return buckets


def _range(item: str, text: str) -> Range:
    if not (match := re.fullmatch(r"([0-9]{1,9})(?::([0-9]{1,9}))?", item)):
        raise BadInput(f"shapes must be sizes {_FORMS}, not {text!r:.80}")
    low, high = int(match[1]), int(match[2] or match[1])
    if not 1 <= low <= high <= LARGEST_SIZE:
        raise BadInput(f"sizes in shapes must rise, from 1 to {LARGEST_SIZE} at most, not {item}")
    return low, high


def _cut(sizes: Range, ratio: int) -> list[Range]:
    """From the top. Dynamo gives a size of 1 a graph of its own."""
    low, high = sizes
    cuts = []
    while high >= low:
        bottom = low if high <= ratio * low else high // ratio + 1
        cuts.append((max(bottom, min(high, 2)), high))
        high = cuts[-1][0] - 1
    return cuts[::-1]


def describe_bucket(bucket: Bucket) -> str:
    return " and ".join(
        f"{name} {low}" + f" to {high}" * (low < high) for name, (low, high) in bucket.items()
    )


@dataclass(frozen=True)
class Resizable:
    """An example, and which of its dimensions are the batch and the sequence.

    They are the first two of the first tensor, and those of other tensors that match them.
    """

    example: Any
    names: Sequence[str]

    def __post_init__(self) -> None:
        needed, tensors = 1 + (SEQUENCE in self.names), tensors_in(self.example)
        if not any(tensor.dim() >= needed for tensor in tensors) or 0 in self._lead.shape:
            raise BadInput(f"shapes needs an input of {needed} or more dimensions, not empty")
        if any(memory_order(tensor) is None for tensor in tensors):
            raise BadInput("shapes needs example inputs that are dense; call .contiguous() on them")

    @property
    def _lead(self) -> torch.Tensor:
        return next(t for t in tensors_in(self.example) if t.dim() > (SEQUENCE in self.names))

    @property
    def sizes(self) -> dict[str, int]:
        return {name: self._lead.shape[name == SEQUENCE] for name in self.names}

    def _dims(self, tensor: torch.Tensor) -> dict[int, str]:
        lead, shape = self._lead, tensor.shape
        dims = {0: BATCH} if shape[:1] == lead.shape[:1] else {}
        if SEQUENCE in self.names:
            length = lead.shape[1]
            if tensor is not lead and tensor.dim() > 1 and shape[-2:] == (length, length):
                is_batch = tensor.dim() == 2 and dims  # ids, where the batch is as long
                dims |= {tensor.dim() - 1: SEQUENCE} | (
                    {} if is_batch else {tensor.dim() - 2: SEQUENCE}
                )
            elif shape[1:2] == (length,):
                dims[1] = SEQUENCE
            elif tensor.dim() in (1, 4) and tensor is not lead and shape[-1] == length:
                dims.setdefault(tensor.dim() - 1, SEQUENCE)  # positions, or a mask of keys
        return {dim: name for dim, name in dims.items() if name in self.names}

    def at(self, sizes: Mapping[str, int]) -> Any:
        """The example's values, cut short or repeated."""
        done: dict[int, torch.Tensor] = {}

        def resized(tensor: torch.Tensor) -> torch.Tensor:
            result = tensor.detach()
            for dim, name in self._dims(tensor).items():
                steps = torch.arange(sizes[name], device=tensor.device)
                result = result.index_select(dim, steps % tensor.shape[dim])
            order = tensor.dim_order()
            laid_out = torch.empty_permuted(
                result.shape, order, dtype=tensor.dtype, device=tensor.device
            )
            return done.setdefault(
                id(tensor), laid_out.copy_(result).requires_grad_(tensor.requires_grad)
            )

        return tree_map_only(torch.Tensor, resized, self.example)

    def forms(self, bucket: Bucket) -> list[Any]:
        """The inputs of a bucket, as the dispatcher checks them."""
        largest = self.at({name: high for name, (_, high) in bucket.items()})
        forms = []
        for tensor, sized in zip(tensors_in(self.example), tensors_in(largest), strict=True):
            named = {d: n for d, n in self._dims(tensor).items() if len(set(bucket[n])) > 1}
            shape = [named.get(dim, size) for dim, size in enumerate(sized.shape)]
            forms.append([dtype_name(sized.dtype), shape, memory_order(sized)])
        # An input without names must find its own form, and not use up one that has them.
        return sorted(forms, key=lambda form: sum(isinstance(size, str) for size in form[1]))
