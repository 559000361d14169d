"""Watches a model run, and stores the first call of each distinct scenario."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import KeyPath

from kernelwright.base.errors import describe, is_out_of_memory
from kernelwright.judge.values import copied
from kernelwright.tasks.constructors import Arguments, arguments_of
from kernelwright.tasks.folder import Scenario
from kernelwright.tasks.levels import does_work
from kernelwright.tasks.replay import CPU, Stored
from kernelwright.tasks.values import PLAIN, contents, outline, outline_call, take_apart

MOST_SCENARIOS = 64  # per class; a long generation can bring a new shape at every step


@dataclass
class Recording:
    module: nn.Module
    scenario: Scenario
    values: Path
    failure: str | None = None

    def save(self, destination: Path) -> None:
        """Call it after the run: a constructor's arguments may be modules, with our hooks on."""
        stored: Stored = torch.load(self.values, mmap=True, weights_only=False)
        if stored["path"]:
            if (arguments := arguments_of(self.module)) is None:
                raise ValueError("its constructor did not run while the model was built")
            stored["constructor"], tensors = take_apart((type(self.module), arguments))
            stored["constructor_tensors"] = [_on_host(tensor) for tensor in tensors]
        destination.parent.mkdir(parents=True, exist_ok=True)
        torch.save(stored, destination)


@dataclass
class _OpenCall:
    recording: Recording
    stored: Stored
    before: dict[KeyPath, Any]


def _configuration(module: nn.Module) -> str:
    """Equal for modules that do the same work. Unused arguments make no difference."""
    settings = [
        (type(part).__name__, {k: v for k, v in vars(part).items() if _is_setting(k, v)})
        for part in module.modules()
    ]
    return outline((settings, [*module.parameters(), *module.buffers()]))


def _is_setting(name: str, value: Any) -> bool:
    return not name.startswith("_") or isinstance(value, PLAIN)


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    copy = copied(tensor, CPU)
    return nn.Parameter(copy, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else copy


def _is_same(before: Any, after: Any) -> bool:
    return before is after or (isinstance(before, PLAIN) and repr(before) == repr(after))


class Recorder:
    def __init__(self, model: nn.Module, scratch: Path) -> None:
        self.model, self.scratch, self.workload = model, scratch, ""
        self.recordings: dict[tuple[Any, ...], Recording] = {}
        self.unrecorded: Counter[type[nn.Module]] = Counter()  # calls beyond MOST_SCENARIOS

    def run(self, workload: str, arguments: Arguments) -> None:
        self.workload = workload
        hooks = []
        for path, module in self.model.named_modules():
            if does_work(module) or not path:
                before, after = self._hooks(path, _configuration(module))
                hooks += [
                    module.register_forward_pre_hook(before, with_kwargs=True, prepend=True),
                    module.register_forward_hook(after, with_kwargs=True, always_call=True),
                ]
        try:
            self.model(*arguments[0], **arguments[1])
        finally:
            for hook in hooks:
                hook.remove()

    def _hooks(self, path: str, configuration: str) -> tuple[Callable[..., None], ...]:
        open_calls: list[_OpenCall | None] = []  # a module may call itself

        def before(module: nn.Module, args: Any, keywords: Any) -> None:
            open_calls.append(None)
            open_calls[-1] = self._begin(module, path, configuration, (args, keywords))

        def after(module: nn.Module, args: Any, keywords: Any, _: Any) -> None:
            if call := open_calls.pop():
                self._finish(call, (args, keywords))

        return before, after

    def _begin(
        self, module: nn.Module, path: str, configuration: str, arguments: Arguments
    ) -> _OpenCall | None:
        kind, call = type(module), outline_call(*arguments)
        key = (kind, configuration, call, "" if path else self.workload)
        is_new = key not in self.recordings
        if is_new:
            if sum(known[0] is kind for known in self.recordings) == MOST_SCENARIOS:
                self.unrecorded[kind] += 1
                return None
            constructor = f"{kind.__name__}({outline_call(*arguments_of(module) or ((), {}))})"
            values = self.scratch / f"{len(self.recordings)}.pt"
            self.recordings[key] = Recording(
                module, Scenario("", constructor, call, [], {}), values
            )
        recording = self.recordings[key]
        scenario = recording.scenario
        scenario.calls[self.workload] = scenario.calls.get(self.workload, 0) + 1
        if path not in scenario.modules:
            scenario.modules.append(path)
        if not is_new:
            return None
        try:
            stored = self._snapshot(module, path, arguments)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            recording.failure = f"its inputs cannot be stored: {describe(error)}"
            return None
        return _OpenCall(recording, stored, dict(contents(arguments)))

    def _snapshot(self, module: nn.Module, path: str, arguments: Arguments) -> Stored:
        call, inputs = take_apart(arguments)
        is_direct = not arguments[1] and list(map(id, arguments[0])) == list(map(id, inputs))
        return Stored(
            path=path,
            workload=self.workload,
            constructor=b"",
            constructor_tensors=[],
            buffers=copied(dict(module.named_buffers(remove_duplicate=False)), CPU),
            training={name: part.training for name, part in module.named_modules()},
            call=b"" if is_direct else call,
            inputs=copied(inputs, CPU),
            updated=b"",
        )

    def _finish(self, call: _OpenCall, arguments: Arguments) -> None:
        updated = [
            path
            for path, part in contents(arguments)
            if path not in call.before or not _is_same(call.before[path], part)
        ]
        call.stored["updated"] = take_apart(updated)[0]
        torch.save(call.stored, call.recording.values)
