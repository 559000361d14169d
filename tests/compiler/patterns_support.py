"""Finds patterns in plain functions and modules, and checks their programs."""

import torch

import kernelwright as kw
from kernelwright.base.target import Target
from kernelwright.compiler.graph.capture import to_aten
from kernelwright.compiler.patterns import find_patterns
from kernelwright.runtime.build import compile_kernel, resources
from kernelwright.search.candidates import Proposer, candidate_named
from tests.support import STRICT, Function, values_of, verified

H100 = Target.named("sm_90")


def patterns_of(function, inputs, settings=STRICT):
    aten = to_aten(Function(function), inputs)
    return aten, find_patterns(aten, settings)


def pattern_of(function, inputs, settings=STRICT):
    """The function's one pattern, and the values of that pattern's inputs."""
    aten, [site] = patterns_of(function, inputs, settings)
    values = values_of(aten, inputs)
    return site.region, tuple(values[node] for node in site.inputs)


def favourite(region):
    return Proposer(region, H100).propose({}, None)


def check(region, inputs, name=None, settings=STRICT):
    """Runs the named candidate, or else the favourite, against the specification."""
    program = (candidate_named(region, name) if name else favourite(region)).program
    return verified(program, region, inputs, settings, name)


def compiled_for_h100(program):
    """Each kernel's PTX, by the last word of its name. None may spill or exceed the card."""
    found = {}
    for kernel in program.kernels:
        compiled = compile_kernel(kernel, H100.capability)
        used = resources(compiled)
        assert used.shared_bytes <= H100.shared_bytes and used.spilled_bytes <= 64, kernel.name
        found[kernel.name.rpartition("_")[2]] = compiled.asm["ptx"]
    return found


def optimized_kinds(model, *inputs):
    """The patterns that run as generated kernels in the optimized model, which must be right."""
    with torch.no_grad():
        fast = kw.optimize(model.eval(), inputs, force=True, budget=0)
        torch.testing.assert_close(fast(*inputs), model(*inputs), rtol=1e-4, atol=1e-4)
    report = kw.report(fast)
    assert report["verified"] and not report["calls"]["fallbacks"], report
    return [row["operations"][0] for row in report["regions"] if row["schedule"]]
