"""The supervisor's side of a runner. Nothing that comes back from one is taken on trust."""

import base64
import io
import pickle
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from kernelwright.base.errors import describe, is_out_of_memory
from kernelwright.judge.calls import Batch, Seen, as_tensor
from kernelwright.judge.nursery import Child, ChildFailed
from kernelwright.judge.space import Space
from kernelwright.judge.values import Weights, tensors_within
from kernelwright.judge.verdict import Fault
from kernelwright.judge.window import Window, room_for, spec_at, tensor_at

SMALLEST_WINDOW = 2**24  # bytes


@dataclass(frozen=True)
class Undelivered:
    """Stands for an output that cannot be compared."""

    fault: Fault
    why: str


@dataclass(frozen=True)
class Performance:
    """One batch, as one contestant ran it."""

    own_ms: float  # by the runner's clock, with the lead-in counted as any other call
    outer_ms: float  # by the supervisor's, with the messages and the delivery of all outputs
    busy_ms: tuple[float, float] | None  # in all kernels, and in its own
    outputs: list[dict[str, Any]]
    delivered: torch.Tensor | None
    views: frozenset[str] = frozenset()  # the outputs of a probe that share an input's memory


@contextmanager
def _distrusted() -> Iterator[None]:
    try:
        yield
    except (ChildFailed, MemoryError):
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise ChildFailed("contract", f"its reply is malformed: {describe(error)}") from error


class Contestant:
    def __init__(self, child: Child, device: torch.device) -> None:
        self.child, self.device = child, device
        self.space = Space.AMPLE
        self.is_candidate = self.interpreted = False
        self.output_room = 0  # for one call
        self.unmatched: list[str] = []
        self.renamed: dict[str, str] = {}  # its names for weights, where they differ
        self.settings: dict[str, bool] = {}
        self._window: Window | None = None
        self._holds_tensors = False
        self._loaded: Weights | None = None

    def _emptied_window(self, size: int) -> Window:
        old, on_card = self._window, self.device.type == "cuda" and self.space is not Space.SHORT
        if old is None or old.size < size or old.on_card != on_card:
            self._window = new = Window(max(size, SMALLEST_WINDOW), on_card)
            try:
                self.child.call("open_window", size=new.size, on_card=on_card, address=new.address)
            finally:
                if old:
                    old.close()
        assert self._window
        self._window.used = 0
        return self._window

    def _settle(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def load_weights(self, weights: Weights) -> None:
        window = self._emptied_window(room_for(weights.values()))
        places = {name: window.put(weight) for name, weight in weights.items()}
        self._settle()
        names = self.child.call("load_weights", places=places)
        with _distrusted():
            self.unmatched = [name for name in weights if name not in names]
            self.renamed = {n: str(names[n]) for n in weights if names.get(n, n) != n}
        self._loaded = weights

    def perform(self, batch: Batch, how: str, refill: bool, reload: bool) -> Performance:
        """``reload`` loads the weights even if they are the ones that it has been given."""
        if reload or batch.weights is not self._loaded:
            self.load_weights(batch.weights)
        tensors = {id(tensor): tensor for tensor in tensors_within(batch.calls)}
        positions = {key: position for position, key in enumerate(tensors)}
        pickler = pickle.Pickler(structure := io.BytesIO())  # only ever towards the runner
        pickler.persistent_id = lambda value: positions.get(id(value))  # type: ignore[assignment]
        pickler.dump(batch.calls)
        # A tensor that is passed twice comes back twice.
        given = room_for([*tensors_within(batch.calls), *batch.weights.values()])
        rooms = given, self.output_room * len(batch.calls)
        window = self._emptied_window(max(rooms) if self.space is Space.TIGHT else sum(rooms))
        places = [window.put(tensor) for tensor in tensors.values()]
        self._settle()
        self.child.call(
            "stage",
            structure=base64.b64encode(structure.getvalue()).decode(),
            places=places,
            refill=refill,
            seed=batch.seed,
            poison=how == "probe",
        )
        self._holds_tensors = True
        began = time.perf_counter()
        reply = self.child.call("run", how=how)
        self.child.freeze()
        with _distrusted():
            # Freezing a process does not stop its kernels, so what is on a card is copied now.
            delivered = window.bytes[: reply["used"]].clone() if window.on_card else window.bytes
            self._settle()
            outer_ms = (time.perf_counter() - began) * 1e3
            self.interpreted |= bool(reply["interpreted"])
            own_ms, busy = float(reply.get("ms", outer_ms)), reply.get("busy_ms")
            return Performance(
                own_ms if 0 < own_ms <= 2 * outer_ms else outer_ms,
                outer_ms,
                (float(busy[0]), float(busy[1])) if busy else None,
                [dict(reply["outputs"][index]) for index in range(len(batch.calls))],
                delivered,
                frozenset(map(str, reply.get("views", ()))),
            )

    def outputs(self, performance: Performance) -> list[Seen]:
        """Of every call. The tensors may be views, which the next batch overwrites."""
        assert performance.delivered is not None
        with _distrusted():
            return [self._read(call, performance.delivered) for call in performance.outputs]

    def observations(
        self, performance: Performance, indices: Sequence[int], with_weights: bool
    ) -> list[tuple[Seen, Seen]]:
        """Per call, its outputs and what is left of its inputs; for the last, of the weights too.

        The tensors may be views, which the next batch overwrites.
        """
        assert self._window and performance.delivered is not None
        reply = self.child.call("leftovers", indices=list(indices), with_weights=with_weights)
        self.rest()
        with _distrusted():
            self.settings = dict(reply["settings"])
            left = [dict(reply["inputs"][position]) for position in range(len(indices))]
            left[-1] |= reply["weights"]
            return [
                (
                    self._read(performance.outputs[index], performance.delivered),
                    self._read(rest, self._window.bytes),
                )
                for index, rest in zip(indices, left, strict=True)
            ]

    def _read(self, described: dict[str, Any], memory: torch.Tensor) -> Seen:
        seen: Seen = {}
        for path, entry in described.items():
            if type(entry.get("value")) is float:
                seen[path] = as_tensor(entry["value"], torch.float32, memory.device)
            elif "value" in entry:
                seen[path] = entry["value"]
            elif "refused" in entry:
                seen[path] = Undelivered(
                    "contract", f"it is {entry['refused']}, not a plain tensor"
                )
            elif entry["place"][0] is None:
                why = f"it is {spec_at(entry['place'])}, and the outputs outgrow the reference's"
                seen[path] = Undelivered("shape", why)
            else:
                seen[path] = tensor_at(memory, entry["place"])
                seen[path].came_from = str(entry["device"])
        return seen

    def rest(self) -> None:
        if self.space is not Space.AMPLE and self._holds_tensors:
            self.child.call("release")
        self._holds_tensors = False
        self.child.freeze()

    def close(self) -> str:
        """Returns the end of its log."""
        log = self.child.close()
        window, self._window, self._loaded = self._window, None, None
        if window:
            window.close()
        return log
