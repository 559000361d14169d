"""All the experiments, in order. One that fails leaves its reason, and the others go on."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch

from kernelwright.base.errors import KernelwrightError, describe
from kernelwright.base.progress import progress
from kernelwright.base.target import Target
from kernelwright.measure.floor import BANDWIDTH
from kernelwright.measure.hardware import verdicts
from kernelwright.measure.hardware.accumulators import accumulation, input_precision
from kernelwright.measure.hardware.ceilings import GRAPH_LAUNCH, LAUNCH, experiment, matrix_rate
from kernelwright.measure.hardware.formats import FORMATS, Format
from kernelwright.measure.hardware.library import FAST_LIBRARY, LIBRARY, LibraryProduct
from kernelwright.measure.hardware.loops import cached_read_timing, multiply_add_timing
from kernelwright.measure.hardware.mma import MMA, Fragment, WarpProduct
from kernelwright.measure.hardware.readings import Reading, failed, keep, rate
from kernelwright.measure.hardware.tl_dot import TL_DOT, TritonProduct
from kernelwright.measure.hardware.verdicts import Signal
from kernelwright.measure.lock import DeviceLock

_Compiled = TritonProduct | WarpProduct
_Route = TypeVar("_Route", bound=LibraryProduct | _Compiled)
FMA_LOOP, VERDICT, LAYOUT, RATIO = "FMA loop", "verdict", "fragment layout", "tensor to CUDA cores"
CACHE = Reading(BANDWIDTH, route="L2 reads", unit="bytes/s")


class Probe:
    def __init__(self, device: torch.device) -> None:
        self.device, self.target = device, Target.of(device)
        self.readings: dict[str, Reading] = {}
        self.fragments: dict[str, list[Fragment]] = {}  # by dtype

    def run(self) -> None:
        """Fills ``readings``, which replace those in the store."""
        try:
            with DeviceLock(self.device).held():
                if self.device.type == "cuda":
                    self._on_card()
                else:
                    self._on_cpu()
        except RuntimeError as error:  # after a kernel's fault, a card refuses every call
            if not self.readings:
                raise KernelwrightError(f"cannot use {self.device}: {describe(error)}") from error
            self._add(failed(Reading("device"), error))
        keep(self.readings.values(), self.device)

    def _on_cpu(self) -> None:
        self._ceilings(BANDWIDTH, LAUNCH)
        formats = [each for each in FORMATS.values() if each.name != "tf32"]
        features = _cpu_features()
        for format in self._route(LIBRARY, partial(LibraryProduct, device=self.device), formats):
            self._judge(format, LIBRARY, partial(self._cpu_signals, format, features))
        absent = CACHE, experiment(GRAPH_LAUNCH)[0], matrix_rate("tf32", LIBRARY)
        others = matrix_rate("", MMA), matrix_rate("", TL_DOT)
        for subject in (*absent, *others, Reading(LAYOUT), Reading(RATIO)):
            self._add(replace(subject, note="needs a CUDA card"))

    def _on_card(self) -> None:
        device, target, formats = self.device, self.target, FORMATS.values()
        with torch.cuda.device(device):
            # The ceilings come first, so that they outlast a fault in a kernel of ours.
            self._ceilings(BANDWIDTH, LAUNCH, GRAPH_LAUNCH)
            self._route(LIBRARY, partial(LibraryProduct, device=device), formats)
            float8 = [each for each in formats if each.name.startswith("float8")]
            self._route(FAST_LIBRARY, partial(LibraryProduct, device=device, fast=True), float8)
            cache_bytes = torch.cuda.get_device_properties(device).L2_cache_size
            self._add(rate(CACHE, partial(cached_read_timing, cache_bytes, device, target), device))
            for name in ("float32", "float64"):
                timing = partial(multiply_add_timing, FORMATS[name].storage, device, target)
                self._add(rate(matrix_rate(name, FMA_LOOP), timing, device))
            for name, kind in ((TL_DOT, TritonProduct), (MMA, WarpProduct)):
                self._compiled_route(name, partial(kind, device=device, target=target))
        for format in formats:
            self._ratio(format)

    def _add(self, reading: Reading) -> None:
        self.readings[reading.key] = reading

    def _attempt(self, subject: Reading, find: Callable[[], Iterable[Reading]]) -> None:
        try:
            for reading in find():
                self._add(reading)
        except Exception as error:  # as in `rate`
            self._add(failed(subject, error))

    def _rate(self, dtype: str, route: str) -> float:
        found = self.readings.get(matrix_rate(dtype, route).key)
        if found is None or found.value is None:
            raise KernelwrightError(f"there is no rate of {dtype} by {route} to compare with")
        return float(found.value)

    def _ceilings(self, *names: str) -> None:
        progress("bandwidth and launches")
        for subject, timing in map(experiment, names):
            self._add(rate(subject, partial(timing, self.device), self.device))

    def _route(
        self, name: str, make: Callable[[Format], _Route], formats: Iterable[Format]
    ) -> dict[Format, _Route]:
        """Each format's rate and arithmetic. Returns those that gave a rate."""
        progress(f"products by {name}")
        working: dict[Format, _Route] = {}

        def readings(format: Format) -> Iterator[Reading]:
            route = make(format)
            yield (timed := rate(matrix_rate(format.name, name), route.timing, self.device))
            if timed.value is not None:
                working[format] = route

        for format in formats:
            self._attempt(matrix_rate(format.name, name), partial(readings, format))
        for format, route in working.items():
            if format.storage.is_floating_point:
                subject = Reading("accumulator bits", format.name, name, compiler=route.compiler)
                self._attempt(subject, partial(_arithmetic, subject, route))
        return working

    def _compiled_route(self, name: str, make: Callable[[Format], _Compiled]) -> None:
        for format, route in self._route(name, make, FORMATS.values()).items():
            self._judge(format, name, partial(self._card_signals, name, route))
            if isinstance(route, WarpProduct):  # its rate's checksum went through the layout
                self.fragments[format.name] = [*route.fragments()]
                note = "a bijection, and exact in a product of several tiles"
                subject = Reading(LAYOUT, format.name, name, compiler=route.compiler)
                self._add(replace(subject, value="m{}n{}k{}".format(*route.shape), note=note))

    def _judge(self, format: Format, route: str, find: Callable[[], list[Signal]]) -> None:
        subject = Reading(VERDICT, format.name, route)

        def readings() -> Iterator[Reading]:
            signals = find()
            evidence = "; ".join(signal.evidence for signal in signals)
            yield replace(subject, value=verdicts.verdict(signals), note=evidence)

        self._attempt(subject, readings)

    def _cpu_signals(self, format: Format, features: set[str]) -> list[Signal]:
        ratio = self._rate(format.name, LIBRARY) / self._rate("float32", LIBRARY)
        return verdicts.cpu_signals(format, ratio, features)

    def _card_signals(self, name: str, route: _Compiled) -> list[Signal]:
        format, own = route.format, self._rate(route.format.name, name)
        return [
            verdicts.against_float16(format, own / self._rate("float16", name)),
            verdicts.against_multiply_adds(own / self._rate(_plain_type(format), FMA_LOOP)),
            verdicts.in_machine_code(format, route.machine_code()),
        ]

    def _ratio(self, format: Format) -> None:
        """Of the fastest route."""
        keys = (matrix_rate(format.name, name).key for name in (LIBRARY, FAST_LIBRARY, TL_DOT, MMA))
        timed = [each for key in keys if (each := self.readings.get(key)) and each.value]
        if not timed or format.name == "float32":
            return
        best, plain = max(timed, key=lambda each: float(each.value or 0)).route, _plain_type(format)
        subject = Reading(RATIO, format.name, unit="x", note=f"{best} over an FMA loop in {plain}")

        def readings() -> Iterator[Reading]:
            value = self._rate(format.name, best) / self._rate(plain, FMA_LOOP)
            yield replace(subject, value=value)

        self._attempt(subject, readings)


def _plain_type(format: Format) -> str:
    return "float64" if format.bits == 64 else "float32"


def _arithmetic(subject: Reading, route: LibraryProduct | _Compiled) -> Iterator[Reading]:
    format = route.format
    stored_bits = round(-math.log2(torch.finfo(format.storage).eps))
    # Smaller terms than these have no factors in e4m3.
    findings = accumulation(route.product, route.depth, 60 if format.bits == 64 else 30)
    findings |= input_precision(route.product, route.depth, stored_bits)
    for quantity, value in findings.items():
        yield replace(subject, quantity=quantity, value=value, shape=f"{route.depth} terms")


def _cpu_features() -> set[str]:
    with contextlib.suppress(OSError):
        return set(Path("/proc/cpuinfo").read_text(encoding="utf-8").split())
    return set()
