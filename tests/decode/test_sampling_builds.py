"""The sampler's kernels compile for each card, and keep what their correctness rests on."""

import re

import pytest
import torch
from triton.runtime import JITFunction, driver

from kernelwright.base.target import Target
from kernelwright.decode.sampling.launching import Launcher
from kernelwright.decode.sampling.memory import Memory
from kernelwright.decode.sampling.settings import ReSET, Sampling
from kernelwright.decode.state import new_state
from kernelwright.runtime import build

VOCABULARY, META = 152_064, torch.device("meta")
EVERYTHING = Sampling(
    reset=ReSET(threshold=0.5), top_k=50, top_p=0.9, min_p=0.1, repetition_penalty=1.1
)


@pytest.mark.parametrize(
    ("card", "sampling"),
    [("sm_80", Sampling()), ("sm_90", EVERYTHING), ("sm_120", Sampling(temperature=1, top_p=0.9))],
)
def test_both_kernels_compile(monkeypatch, card, sampling):
    target, kernels, run = Target.named(card), [], JITFunction.run

    def compile_only(function, *arguments, warmup, **keywords):
        kernels.append(run(function, *arguments, warmup=True, **keywords))

    monkeypatch.setattr(driver, "_active", build._AbsentCard(target.capability))
    monkeypatch.setattr(JITFunction, "run", compile_only)
    logits = torch.empty(VOCABULARY, device=META)
    Launcher(sampling, Memory(sampling, VOCABULARY, META, logits), target)(logits, new_state(META))
    assert [kernel.name for kernel in kernels] == ["survey", "finish"]
    for kernel in kernels:
        before_any_load = kernel.asm["ptx"].partition("ld.global")[0]
        assert ("griddepcontrol.wait" in before_any_load) == kernel.metadata.launch_pdl
        # A bar just below zero is subnormal, and must not compare as zero.
        assert not re.search(r"(setp|max)\S*\.ftz", kernel.asm["ptx"])
