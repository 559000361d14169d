"""The text of the files that are generated: problems, starters and the judge's candidates."""

import inspect
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kernelwright.tasks.folder import LEVELS, SOURCE_ALIAS, Scenario, Task

_PROBLEM = '''"""A captured scenario. The inputs are the call's tensors, in order of appearance."""

{comment}

from pathlib import Path

from kernelwright.tasks.replay import Harness, Replay
{mode}
REPLAY = Replay({values})


class Model(Harness):
    """The captured module is ``self.module``."""

    def __init__(self, scenario):
        super().__init__(Replay(REPLAY.folder / scenario))


def get_inputs():
    return REPLAY.inputs()


def get_init_inputs():
    return [REPLAY.name]
'''

# It names no scenario, so that all of a task's scenarios share one build.
_CANDIDATE = '''"""A captured module with candidates swapped in. Their version is {version}."""

from pathlib import Path

from kernelwright.tasks.replay import Harness, Replay
from kernelwright.tasks.swap import load_candidates, swapped

TASKS = Path({tasks!r})
CLASSES = load_candidates(TASKS, Path({folder!r}), {names!r})


class ModelNew(Harness):
    def __init__(self, scenario):
        replay = Replay(TASKS / scenario)
        super().__init__(replay, swapped(replay, CLASSES))
'''

_STARTER = '''"""Keep the class's name, its constructor, its forward and its parameters' names."""

{comment}

from {module} import {outer} as Baseline


class {name}(Baseline{inner}):
    def forward({parameters}):
        return super().forward({arguments})
'''


def _comment(*lines: str) -> str:
    printable = ("".join(c if c.isprintable() else " " for c in line) for line in lines)
    wrapper = textwrap.TextWrapper(100, initial_indent="# ", subsequent_indent="#     ")
    return "\n".join(map(wrapper.fill, printable))


def _described(scenario: Scenario) -> str:
    return f"{sum(scenario.calls.values())} x {scenario.constructor}({scenario.call})"


def scenario_problem(scenario: Scenario) -> str:
    """It finds its values beside itself, so that the folder can be moved."""
    comment = _comment(_described(scenario), f"from {scenario.modules[0] or 'the whole model'}")
    values = 'Path(__file__).resolve().with_suffix(".pt")'
    return _PROBLEM.format(comment=comment, mode="", values=values)


def job_problem(values: Path, mode: str | None) -> str:
    line = f"from kernelwright.tasks.modes import {mode} as accelerate\n" if mode else ""
    return _PROBLEM.format(comment="", mode=line, values=f"Path({str(values)!r})")


def job_candidate(tasks: Path, folder: Path, names: Sequence[str], version: str) -> str:
    fields = {"tasks": str(tasks), "folder": str(folder), "names": list(names)}
    return _CANDIDATE.format(version=version, **fields)


def _signature(forward: Any) -> tuple[str, str]:
    """Its parameters without annotations, and the arguments that pass them on."""
    parameters = [
        p.replace(annotation=p.empty) for p in inspect.signature(forward).parameters.values()
    ]
    literals = (bool, int, str, type(None))
    defaults = [p.default for p in parameters if p.default is not p.empty]
    if not all(type(d) in literals or (type(d) is float and d - d == 0) for d in defaults):
        return "self, *args, **kwargs", "*args, **kwargs"
    forms = {"VAR_POSITIONAL": "*{0}", "VAR_KEYWORD": "**{0}", "KEYWORD_ONLY": "{0}={0}"}
    by_name = not any(p.kind is p.VAR_POSITIONAL for p in parameters)
    arguments = [
        # Decorators in transformers look for optional arguments among the keywords.
        f"{p.name}={p.name}"
        if by_name and p.kind is p.POSITIONAL_OR_KEYWORD and p.default is not p.empty
        else forms.get(p.kind.name, "{0}").format(p.name)
        for p in parameters[1:]
    ]
    return str(inspect.Signature(parameters))[1:-1], ", ".join(arguments)


def starter(task: Task, kind: type[Any], source_module: str) -> str:
    parameters, arguments = _signature(kind.forward)
    outer, dot, inner = task.qualname.partition(".")
    heading = f"{task.name} ({LEVELS[task.level]}) is judged on:"
    return _STARTER.format(
        comment=_comment(heading, *map(_described, task.scenarios)),
        module=SOURCE_ALIAS if task.module == source_module else task.module,
        outer=outer,
        inner=dot + inner,
        name=task.class_name,
        parameters=parameters,
        arguments=arguments,
    )
