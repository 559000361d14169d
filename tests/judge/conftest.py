import textwrap

import pytest

from kernelwright.judge.job import Job

HEADER = (
    "import os, sys, time\nimport torch\nimport torch.nn as nn\nimport torch.nn.functional as F\n"
)


def model_file(name, forward, init="", before="", arguments="x"):
    def indented(text):
        return textwrap.indent(textwrap.dedent(text).strip(), " " * 8)

    return (
        f"{HEADER}{textwrap.dedent(before)}\nclass {name}(nn.Module):\n"
        f"    def __init__(self):\n        super().__init__()\n{indented(init)}\n"
        f"    def forward(self, {arguments}):\n{indented(forward)}\n"
    )


@pytest.fixture
def judge_code(judges, tmp_path):
    """Judges one forward against another. ``new_init`` and ``before`` are the candidate's."""

    def check(
        reference,
        candidate=None,
        *,
        device="cpu",
        inputs="[torch.randn(48, 64)]",
        arguments="x",
        init="",
        new_init=None,
        before="",
        sizes="",
        timed=False,
        **options,
    ):
        problem, new = tmp_path / "the problem.py", tmp_path / "the candidate.py"
        text = model_file("Model", reference, init, sizes, arguments)
        problem.write_text(f"{text}def get_inputs():\n    return {inputs}\n")
        new_init = init if new_init is None else new_init
        new.write_text(model_file("ModelNew", candidate or reference, new_init, before, arguments))
        return judges(device).check(Job(problem, new, timed=timed, **options))

    return check
