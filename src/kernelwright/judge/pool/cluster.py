"""The pool's two stages as actors on a Ray cluster. Its nodes need share no files."""

import contextlib
import logging
import socket
import threading
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from kernelwright.base.errors import BadInput, KernelwrightError, describe
from kernelwright.base.extras import require
from kernelwright.base.files import digest
from kernelwright.base.version import VERSION
from kernelwright.judge.client import JudgeFailure, build_folder
from kernelwright.judge.job import Job
from kernelwright.judge.pool import builds
from kernelwright.judge.pool.crew import POLL_SECONDS, Batch, Crew
from kernelwright.judge.pool.precompile import Build, Compiler, Toolchain, content_of
from kernelwright.judge.pool.staff import MOST_COMPILERS, LocalJudge, Staff, local_devices
from kernelwright.judge.verdict import Verdict

require("a cluster", "ray", "ray")

import ray  # noqa: E402
from ray.exceptions import GetTimeoutError, RayError  # noqa: E402
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy  # noqa: E402

CONNECT_SECONDS = 10
MOST_FAILED_STARTS = 3  # in a row, after which an actor's node counts as gone
_addresses: list[str] = []  # one for each open pool that uses our connection


class _Parcel(NamedTuple):
    """A job with the contents of its files."""

    job: Job
    problem: bytes
    candidate: bytes

    @classmethod
    def of(cls, job: Job) -> "_Parcel":
        return cls(job, content_of(job.problem), content_of(job.candidate))

    def unpacked(self) -> Job:
        """Within the build folder, so that they are pruned with it."""
        place = Path("sources", digest(self.problem.hex()))
        problem = place / "problem" / self.job.problem.name
        candidate = place / "candidate" / self.job.candidate.name
        contents = {problem: self.problem, candidate: self.candidate}
        files = {str(name): builds.BuiltFile(text, 0o644, 0) for name, text in contents.items()}
        folder = build_folder(self.candidate)
        builds.unpack(builds.Artefacts(str(folder), files), folder)
        return replace(self.job, problem=folder / problem, candidate=folder / candidate)


class _Actor:
    """What runs on a node. Our own errors are returned, since Ray would wrap those raised."""

    def __init__(self, device: str | None) -> None:
        """Without a device it only compiles."""
        self._device = device
        self._compiler, self._judge = Compiler(Toolchain()), LocalJudge(device or "cpu")

    def hello(self) -> tuple[str, int]:
        return VERSION, local_devices(self._device or "cpu")[1]

    def start(self) -> None:
        (self._judge if self._device else self._compiler).start()

    def build(self, parcel: _Parcel, capability: int) -> Build | KernelwrightError:
        try:
            build = self._compiler.build(parcel.unpacked(), capability)
        except JudgeFailure as error:
            return error
        return build._replace(artefacts=builds.pack(build_folder(parcel.candidate)))

    def check(self, parcel: _Parcel, build: Build) -> Verdict | KernelwrightError:
        job, folder = parcel.unpacked(), build_folder(parcel.candidate)
        builds.prune_at_times(folder.parent)
        if build.artefacts:
            builds.unpack(build.artefacts, folder)

        def as_sent(text: str) -> str:
            text = text.replace(str(job.problem), str(parcel.job.problem))
            return text.replace(str(job.candidate), str(parcel.job.candidate))

        try:
            verdict = self._judge.check(job, build)
        except (BadInput, JudgeFailure) as error:
            return type(error)(as_sent(str(error)))
        return replace(verdict, reason=as_sent(verdict.reason), log=as_sent(verdict.log))


class _Remote:
    """One actor, for either stage. It is replaced when lost, and Ray itself retries nothing."""

    def __init__(self, device: str | None, **options: Any) -> None:
        self._device, self._options = device, options
        self._actor: Any = None
        self._hello: Any = None
        self._failed_starts = 0
        self._lock = threading.Lock()
        self.capability = 0

    def _handle(self) -> Any:
        with self._lock:
            if not ray.is_initialized():  # Ray would start a cluster of its own
                raise JudgeFailure("the connection to the cluster is closed")
            if self._actor is None:
                self._actor = ray.remote(_Actor).options(**self._options).remote(self._device)
                self._hello = None
            return self._actor

    def start(self) -> None:
        self._handle().start.remote()

    def is_ready(self) -> bool:
        actor = self._handle()
        self._hello = self._hello or actor.hello.remote()
        try:
            version, self.capability = ray.get(self._hello, timeout=POLL_SECONDS)
        except GetTimeoutError:
            return False
        except RayError as error:
            self.close()
            self._failed_starts += 1
            if self._failed_starts < MOST_FAILED_STARTS:
                return False
            raise JudgeFailure(f"a Ray actor does not start: {_last_words(error)}") from error
        if version != VERSION:
            raise JudgeFailure(f"a node has Kernelwright {version}, and this is {VERSION}")
        self._hello, self._failed_starts = None, 0
        return True

    def build(self, job: Job, capability: int) -> Build:
        return self._call("build", _Parcel.of(job), capability)

    def check(self, job: Job, build: Build) -> Verdict:
        return self._call("check", _Parcel.of(job), build)

    def _call(self, method: str, *arguments: object) -> Any:
        try:
            reply = ray.get(getattr(self._handle(), method).remote(*arguments))
        except RayError as error:
            self.close()
            raise JudgeFailure(f"a Ray actor was lost: {_last_words(error)}") from error
        if isinstance(reply, KernelwrightError):
            raise reply
        return reply

    def close(self) -> None:
        with self._lock:
            actor, self._actor = self._actor, None
        if actor is not None and ray.is_initialized():
            ray.kill(actor)  # its processes end when they find it gone


def _last_words(error: BaseException) -> str:
    """Ray's messages begin with a traceback."""
    return str(error).strip().rpartition("\n")[2][:400]


def _join(address: str) -> None:
    host, _, port = address.removeprefix("ray://").rpartition(":")
    if address != "auto" and not (host and port.isdecimal() and int(port) < 2**16):
        raise BadInput(f"a Ray address is HOST:PORT or auto, not {address!r}")
    try:
        if address != "auto":  # Ray would keep trying for many minutes
            socket.create_connection((host.strip("[]"), int(port)), CONNECT_SECONDS).close()
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, RuntimeError, ValueError) as error:  # the last if ray:// lacks ray[client]
        raise BadInput(f"cannot join a Ray cluster at {address}: {describe(error)}") from error


@contextlib.contextmanager
def _connected(address: str) -> Iterator[None]:
    """A process has one connection to Ray. One that the caller has made is used, and left open."""
    if ray.is_initialized() and not _addresses:
        yield
        return
    if not _addresses:
        _join(address)
    elif address != _addresses[0]:
        raise BadInput(f"another pool of this process is using the cluster at {_addresses[0]}")
    _addresses.append(address)
    try:
        yield
    finally:
        _addresses.pop()
        if not _addresses:
            ray.shutdown()


def _judges(nodes: list[str], cards: int) -> list[_Remote]:
    """They reserve no cores, so that compilers can never keep them from starting."""
    if cards:
        return [_Remote("cuda:0", num_cpus=0, num_gpus=1) for _ in range(cards)]
    places = (NodeAffinitySchedulingStrategy(node, soft=False) for node in nodes)
    return [_Remote("cpu", num_cpus=0, scheduling_strategy=place) for place in places]


def _compilers(nodes: list[str], cards: int) -> list[_Remote]:
    cores = int(ray.available_resources().get("CPU", 0))
    count = min(max(cores - cards, 1), cores, MOST_COMPILERS * len(nodes))
    return [_Remote(None, num_cpus=1, scheduling_strategy="SPREAD") for _ in range(count)]


def cluster_staff(address: str, device: str | None) -> Staff:
    if device not in (None, "cpu", "cuda"):
        raise BadInput(f"on a cluster the device is cpu or cuda, not {device!r}")
    with contextlib.ExitStack() as undo:
        undo.enter_context(_connected(address))
        nodes = [n["NodeID"] for n in ray.nodes() if n["Alive"] and n["Resources"].get("CPU")]
        cards = 0 if device == "cpu" else int(ray.cluster_resources().get("GPU", 0))
        if not cards and (device == "cuda" or not nodes):
            raise BadInput(f"the cluster at {address} has no {'GPU' if nodes else 'CPU'}")
        judges = undo.enter_context(contextlib.closing(Crew(_judges(nodes, cards))))
        with judges.borrowed(Batch()) as first:
            capability = first.capability
        compilers = _compilers(nodes, cards)
        return Staff(Crew(compilers), Crew(judges.members), capability, connections=undo.pop_all())
