"""Kernels whose first axis is shorter at run time, and weights that are packed once."""

import contextlib
import json
import math
import os
import random
from dataclasses import asdict, replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from kernelwright.base.errors import IllegalSchedule
from kernelwright.base.tensors import TensorSpec
from kernelwright.compiler.codegen import writer
from kernelwright.compiler.codegen.generate import generate
from kernelwright.compiler.codegen.lengths import follows_length, lengths_of
from kernelwright.compiler.schedule.schedule import Schedule
from kernelwright.runtime.build import compile_kernel, resources
from kernelwright.runtime.program import Program
from tests.compiler.random_regions import RandomModel, random_schedule
from tests.support import TF32, check, region_of, run, sites_of

SEEDS = int(os.environ.get("KERNELWRIGHT_TEST_SEEDS", "5"))


@contextlib.contextmanager
def within_bounds(inputs):
    """Fails if the interpreter touches an address outside the inputs and what is allocated."""
    from triton.runtime.interpreter import InterpreterBuilder

    tensors = list(inputs)

    def recording(allocate):
        return lambda *args, **keywords: tensors.append(allocate(*args, **keywords)) or tensors[-1]

    def checking(access, mask_position):
        def checked(self, pointers, *rest, **keywords):
            touched = pointers.data[rest[mask_position].data.astype(bool)]
            spans = [(t.data_ptr(), TensorSpec.of(t).reach * t.element_size()) for t in tensors]
            assert any(((touched >= a) & (touched < a + n)).all() for a, n in spans)
            return access(self, pointers, *rest, **keywords)

        return checked

    load, store = InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store
    with (
        mock.patch("torch.empty_strided", recording(torch.empty_strided)),
        mock.patch("torch.zeros", recording(torch.zeros)),
        mock.patch.object(InterpreterBuilder, "create_masked_load", checking(load, 0)),
        mock.patch.object(InterpreterBuilder, "create_masked_store", checking(store, 1)),
    ):
        yield


def check_prefixes(region, inputs, schedule, lengths, **options):
    """Each length gives a prefix of what the static kernels give, with NaN past every input."""
    computation = region.computation
    longest = computation.anchor.output.shape[0]
    operands = computation.operands
    varying = {computation.anchor.rows, *(v.tensor for v in operands if follows_length(v.terms))}
    program = generate(replace(region, varies=True), schedule, **options)
    expected = run(generate(region, schedule), inputs)

    def shortened(tensor, length):
        size = len(tensor) * length // longest
        copy = TensorSpec.of(tensor).empty(tensor.device).fill_(torch.nan)
        return copy[:size].copy_(tensor[:size])

    for length in lengths:
        pairs = zip(region.inputs, inputs, strict=True)
        given = [shortened(each, length) if name in varying else each for name, each in pairs]
        with within_bounds(given):
            results = run(program, given)
        for got, whole in zip(results, expected, strict=True):
            prefix = whole[: len(whole) * length // longest]
            torch.testing.assert_close(got, prefix, equal_nan=True, check_stride=True)
    return program


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_regions_at_random_lengths(seed, device):
    rng = random.Random(seed)
    dtype = rng.choice([torch.float32, torch.float16, torch.bfloat16])
    while True:
        model = RandomModel(rng, device, dtype, batch=rng.choice([3, 4, 7]), network=seed % 2)
        _, [site, *_], _ = sites_of(model, model.inputs)
        with contextlib.suppress(IllegalSchedule):
            lengths = lengths_of(site.region.computation)
            if not site.stopped_by and lengths.longest > 1:
                break
    region, inputs = region_of(model, model.inputs)
    every = range(lengths.unit, lengths.longest + 1, lengths.unit)
    for _ in range(20):
        schedule = random_schedule(rng, region.computation.anchor)
        try:
            program = generate(replace(region, varies=True), schedule)
        except IllegalSchedule:
            continue
        used = (resources(compile_kernel(kernel, 90)) for kernel in program.kernels)
        if device.type == "cpu" or all(each.shared_bytes < 100_000 for each in used):
            chosen = {every[0], rng.choice(every)}
            check_prefixes(region, inputs, schedule, chosen, packed_once=rng.random() < 0.5)
            return
    pytest.fail(f"no schedule fits {region.operations}")


def tokens(x, weight, positions, residual):
    h = F.linear(x, weight).view(-1, 7, 24) + positions + residual
    return F.layer_norm(h, (24,)), h.mean(1)


def token_inputs(device):
    shapes = ((42, 16), (24, 16), (1, 7, 24), (6, 7, 24))
    return [torch.randn(shape, device=device) for shape in shapes]


@pytest.mark.parametrize("steps", ["tile(32,32,16) resident(2)", "tile(16,16,16) split pack_input"])
@pytest.mark.parametrize("wide", [False, True])
def test_rows_in_groups_with_an_operand_that_repeats(steps, wide, device, monkeypatch):
    if wide:
        monkeypatch.setattr(writer, "LARGEST_32_BIT_REACH", 0)
    region, inputs = region_of(tokens, token_inputs(device))
    program = check_prefixes(region, inputs, Schedule.parse(steps), [7, 35])
    for kernel in program.kernels:
        compile_kernel(kernel, 90)


@pytest.mark.parametrize("rows", [0, 8, 49])
def test_a_length_that_the_kernels_do_not_cover_is_refused(rows):
    region, inputs = region_of(tokens, token_inputs("cpu"))
    program = generate(replace(region, varies=True), Schedule())
    with pytest.raises(ValueError, match="multiple of 7 up to 42"):
        run(program, (torch.randn(rows, 16), *inputs[1:]))


@pytest.mark.parametrize("tail", [lambda h: h.softmax(0), lambda h: h.t().contiguous().relu()])
def test_a_tail_that_needs_the_whole_first_axis_cannot_vary(tail):
    region, _ = region_of(lambda x, w: tail(x @ w), (torch.randn(8, 4), torch.randn(4, 4)))
    with pytest.raises(IllegalSchedule, match="axis that varies"):
        generate(replace(region, varies=True), Schedule())


def test_a_filter_that_is_packed_once_serves_finite_and_other_images(device):
    x, weight = torch.randn(2, 4, 8, 8, device=device), torch.randn(6, 4, 3, 3, device=device)
    region, inputs = region_of(F.conv2d, (x, weight), TF32)
    program = check(region, inputs, "tile(64,32,16) merge(2,2)", TF32, packed_once=True)
    assert Program.from_json(json.loads(json.dumps(asdict(program)))) == program
    assert program.launcher.count("pack_filter[") == 1
    x[1, 2, 4, 4] = math.nan
    [got] = run(program.renamed("other"), (x, weight))
    assert got.isnan().sum() == 6 * 3 * 3


def test_only_a_weight_that_nothing_else_reads_is_packed_once(device):
    x, weight = torch.randn(16, 16, device=device), torch.randn(16, 16, device=device)
    region, inputs = region_of(lambda x, w, b: torch.addmm(b, x, w), (x, weight, x[0].clone()))
    program = check(region, inputs, "pack_weight", packed_once=True)
    assert list(region.inputs)[program.packed_input] == "weight"
    assert check(region, inputs, "pack_input", packed_once=True).packed is None
    region, inputs = region_of(lambda x, w: x @ w + w, (x, weight))
    assert check(region, inputs, "pack_weight", packed_once=True).packed is None
