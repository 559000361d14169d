"""Every kernel compiles for each card that is not declined, and stays within its limits."""

import ast
import itertools
import re
from dataclasses import asdict
from functools import partial
from pathlib import Path

import pytest

import kernelwright
from kernelwright.compiler.patterns.pattern import LibraryCall, Pattern
from kernelwright.compiler.schedule.schedule import STEP_NAMES
from kernelwright.ops import settings
from kernelwright.runtime import build
from kernelwright.runtime.program import OVERLAP
from kernelwright.search.trials import compile_program, hazard_in
from kernelwright.search.unmeasured import MOST_ATTEMPTS
from tests.cards import generated
from tests.cards.library import ROWS
from tests.cards.support import AMD, CARDS, AbsentCard, Build, building_for, excesses
from tests.compiler import emulation

SOURCE = Path(kernelwright.__file__).parent
PACKAGES = "ops", "apps", "decode", "overlap", "measure"
_IN_TEXT = re.compile(r"(?:@triton\.jit\ndef|__global__ void) ([a-z]\w+)\(")
_DEVICE_FUNCTION = re.compile(r"^(?:template <.*> )?DEVICE void (\w+)\(", re.M)
# Generated passes call these.
_HELPERS = "instructions.cuh", "rows.cuh"


def triton_and_inline_kernels(paths):
    """Those that no other kernel calls, and those whose source is a string."""
    jitted, called, found = set(), set(), set()
    for path in paths:
        if "jit" not in (text := path.read_text("utf-8")) and "__global__" not in text:
            continue
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                found |= {f"{path.stem}.{name}" for name in _IN_TEXT.findall(node.value)}
            elif "triton.jit" in "".join(map(ast.unparse, getattr(node, "decorator_list", ()))):
                jitted.add((path, node.name))
                calls = (each for each in ast.walk(node) if isinstance(each, ast.Call))
                names = (each for call in calls for each in (call.func, *call.args))
                called |= {(path.parent, getattr(each, "id", None)) for each in names}
    return found | {f"{p.stem}.{name}" for p, name in jitted if (p.parent, name) not in called}


def templates(paths):
    """The functions of headers that no header of the same folder calls."""
    texts = {path: re.sub("//.*", "", path.read_text("utf-8")) for path in paths}
    found = set()
    for path, text in texts.items():
        near = "".join(other for place, other in texts.items() if place.parent == path.parent)
        for name in _DEVICE_FUNCTION.findall(text) if path.name not in _HELPERS else ():
            if len(re.findall(rf"(?<![.\w]){name}(<[^;(]*>)?\(", near)) == 1:
                found.add(f"{path.stem}.{name}")
    return found


def descendants(kind):
    return [each for child in kind.__subclasses__() for each in (child, *descendants(child))]


def test_no_kernel_is_missing_from_the_matrix():
    def files(suffix):
        return [path for each in PACKAGES for path in (SOURCE / each).rglob(f"*.{suffix}")]

    listed = {name for row in ROWS.values() for name in row.kernels.split()}
    assert triton_and_inline_kernels(files("py")) | templates(files("cuh")) == listed
    # The training data has a pattern too, which is only text for a model to learn.
    ours = (each for each in descendants(Pattern) if ".compiler." in each.__module__)
    own = (each for each in ours if not issubclass(each, LibraryCall))
    assert {each.kind for each in own if "kind" in vars(each)} == generated.PATTERNS.keys()
    assert {*STEP_NAMES} - {"tile", "warps", "pipeline", "overlap"} == generated.STEPS.keys()


def is_among(name, builds):
    """A template is called by the kernel that ends its source."""
    file, function = name.split(".")
    return any(
        each.name in (name, function)
        or re.search(rf"\b{function}\b", each.source.rpartition("__global__")[2])
        or (file, each.name.rpartition(".")[2]) == ("tl_dot", function)
        for each in builds
    )


@pytest.mark.long
@pytest.mark.parametrize(
    ("card", "name"),
    [(card, name) for card in CARDS for name, row in ROWS.items() if row.suits(CARDS[card])],
)
def test_a_written_kernel(monkeypatch, card, name):
    target, row = CARDS[card], ROWS[name]
    monkeypatch.setattr(settings, "target_of", lambda _: target)
    monkeypatch.setattr(settings, "has_kernels", lambda _: True)
    with building_for(target, partial(emulation._launch, ()) if row.emulates else None) as builds:
        row.call(target)
    assert builds and not [each for kernel in builds for each in excesses(kernel, target)]
    if card == "sm_90":
        assert not [each for each in row.kernels.split() if not is_among(each, builds)]
        assert not any(hazard_in(each.compiled) for each in builds if not each.source)


def is_declined(name, target):
    """Whether the search has nothing of this kind to propose."""
    if name in ("halo", "staged"):
        return target.capability != 90
    if name == "tma":
        return target.capability < 90
    return target.shared_bytes <= 2**16 and name in ("attention", "gated", "siblings", "loss")


@pytest.mark.long
@pytest.mark.parametrize(
    ("card", "name"),
    [
        (card, name)
        for card in ("sm_75", "sm_80", "sm_89", "sm_90", "sm_100", "sm_120", "gfx942")
        for name in (*generated.ANCHORED, *generated.PATTERNS, *generated.STEPS)
        if (card, name) != ("gfx942", "recurrence")  # Triton cannot lower its atomic exchange
    ],
)
def test_a_generated_kernel(monkeypatch, card, name):
    """The search may prune a proposal, with a reason. None may fail to compile, or to launch."""
    target, is_old = CARDS[card], card == "sm_75"  # without tensor cores, most products spill
    monkeypatch.setattr(build, "_AbsentCard", AbsentCard)
    proposing = generated.proposals_with if name in generated.STEPS else generated.proposals
    proposed = itertools.islice(proposing(name, target), 1 if is_old else MOST_ATTEMPTS)
    programs = [each.program for each in proposed]
    assert bool(programs) != is_declined(name, target)
    assert name not in generated.PATTERNS or generated.region_named(name).kind == name
    limits = target.capability, target.shared_bytes
    kept = (p for p in programs if target is AMD or not compile_program(asdict(p), *limits))
    if (program := next(kept, None)) is None:
        assert is_old or not programs
        return
    for kernel in program.kernels:
        compiled = build.compile_kernel(kernel, target.capability)
        assert not excesses(Build(kernel.name, "", compiled, kernel.warps), target)
        assert target.capability >= 90 or OVERLAP not in kernel.flags
