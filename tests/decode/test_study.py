"""The floor study's peers, checks and arithmetic, on tiny models."""

import functools
import json
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from typer.testing import CliRunner

from kernelwright.base.errors import KernelwrightError
from kernelwright.cli.main import app
from kernelwright.decode.loading import prepared
from kernelwright.decode.proof import drawn_tokens
from kernelwright.decode.schedule.launch import RUNTIMES
from kernelwright.decode.study import peers, processes, race
from kernelwright.decode.study.checking import checked, exact_dtype, references
from kernelwright.decode.study.contenders import runtimes_of
from kernelwright.decode.study.peers import COMPILED, EAGER, GRAPHED, PEERS, Peer
from kernelwright.decode.study.race import OURS, STEPS, Race, sample_ms
from kernelwright.decode.study.summary import Bandwidth, pooled, row_of, study_text
from kernelwright.measure.lock import DeviceLock
from tests.decode.support import tiny_source

CPU, CARD, CONTEXT = torch.device("cpu"), torch.device("cuda:0"), 30


def eager_peer(family="llama"):
    source = tiny_source(family)
    tokens = drawn_tokens(model := prepared(source), CONTEXT)
    peer = Peer(EAGER, source, CONTEXT + STEPS, DeviceLock(CPU))
    return peer, tokens, references(source, model, tokens)


def generated(contender, tokens):
    contender.prefill(tokens)
    return [contender.step() or contender.place()[0] for _ in range(STEPS)]


@pytest.mark.parametrize("family", ["llama3", "mistral", "qwen2"])
def test_a_peer_and_ours_write_what_generate_does(family):
    source = tiny_source(family, vocab_size=96, eos_token_id=None)
    tokens, length = drawn_tokens(model := prepared(source), CONTEXT), CONTEXT + STEPS
    theirs = source.generate(torch.tensor([tokens]), max_new_tokens=STEPS, do_sample=False)
    ours = runtimes_of(model, length)["executor"]
    for contender in (Peer(EAGER, source, length, DeviceLock(CPU)), ours):
        assert generated(contender, tokens) == theirs[0, CONTEXT:].tolist()


@pytest.mark.parametrize("vocabulary", [101, 96, 768])
def test_two_stages_find_the_first_of_the_largest_logits(vocabulary):
    for logits in torch.randint(0, 50, (20, vocabulary)).float():
        assert peers._greedy(logits).tolist() == [int(logits.argmax())]


@pytest.mark.parametrize("family", ["llama3", "mistral", "qwen2", "qwen3"])
def test_a_step_neither_reads_a_tensor_on_the_host_nor_makes_one_there(family):
    """Either would spoil the capture of a CUDA graph."""
    called = set()

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            called.add(operator.overloadpacket.__name__)
            return operator(*args, **kwargs or {})

    peer, tokens, _ = eager_peer(family)
    peer.prefill(tokens)
    with Recording():
        peer.step()
    assert "index_copy_" in called
    assert not called & {"_local_scalar_dense", "lift_fresh", "nonzero", "equal"}


def test_the_compiled_step_is_one_graph_for_all_positions(monkeypatch):
    graphs = []

    def backend(graph, inputs, **_):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    eager, tokens, expected = eager_peer("qwen2")
    peer = Peer(COMPILED, eager._source, CONTEXT + STEPS, DeviceLock(CPU))
    checked(peer, tokens, *expected)
    assert generated(peer, tokens) == generated(eager, tokens)
    assert len(graphs) == 1


def test_every_sample_does_the_same_work():
    peer, tokens, expected = eager_peer()
    generated(peer, tokens)
    peer.step()  # a sample's first step is not timed
    last = peer.place()
    checked(peer, tokens, *expected)
    for _ in range(2):
        sample_ms(peer, tokens, CPU)
        assert peer.place() == last


def test_a_step_that_forgets_the_context_or_chooses_badly_or_stays_is_refused():
    peer, tokens, expected = eager_peer()
    step, prefill = peer.step, peer.prefill
    peer.prefill = lambda given: prefill([0] * 5 + given[5:])
    with pytest.raises(KernelwrightError, match="logits are wrong"):
        checked(peer, tokens, *expected)
    peer.step = lambda: (step(), peer._token.fill_(peer.logits.argmin()))
    with pytest.raises(KernelwrightError, match="not the likeliest"):
        checked(peer, tokens, *expected)
    peer.step = lambda: (peer.seek(0, CONTEXT), step())
    with pytest.raises(KernelwrightError, match=f"reached position {CONTEXT + 1}"):
        sample_ms(peer, tokens, CPU)


def test_float64_is_given_up_only_where_a_card_would_hold_the_scores():
    assert exact_dtype(32, 2048, CARD) == exact_dtype(32, 16384, CPU) == torch.float64
    assert exact_dtype(28, 16384, CARD) == torch.float32


def made_up(scale=1.0, error=0.01, default="ours graph"):
    times = {"ours graph": 2, "ours persistent": 2.5, EAGER: 10, GRAPHED: 4, COMPILED: 5}
    return Race(
        context=2048,
        exact="float64",
        defaults={OURS: default},
        samples={name: [scale * ms, 100, 0.1] for name, ms in times.items()},
        step_bytes={name: 3 * 10**9 // (1 if name in PEERS else 2) for name in times},
        logits={name: {"rms_error": error, "scale": 2.0} for name in times},
        kernels={EAGER: 900},
    )


def test_processes_are_pooled_into_shares_ratios_and_a_split():
    races = [made_up(0.9, default="ours persistent"), made_up(error=0.04), made_up(1.2)]
    row = row_of(pooled(races), Bandwidth(measured=3000, nominal=4000))
    eager, ours = row["contenders"][EAGER], row["contenders"]["ours graph"]
    assert (row["ours"], row["rival"]) == ("ours graph", GRAPHED)
    assert (row["speedup"], row["speedup_interval"]) == (2, [2, 2])  # drift cancels in pairs
    assert (eager["ms"], eager["ms_interval"], eager["over_ours"]) == (10, [9, 12], 5)
    assert (eager["share"], eager["nominal_share"], ours["share"]) == (0.1, 0.075, 0.25)
    split = {"floor_ms": 1, "launch_overhead_ms": 6, "kernel_inefficiency_ms": 3}
    assert row["eager_split"].items() >= (split | {"graph_speedup": 2.5}).items()
    about = {"model": "m", "device": "d", "processes": 3, "bandwidth": {"measured": 3000}}
    text = " ".join(study_text(about | {"rows": [row]}).split())
    assert "eager 10.000 (9.000-12.000) 1.000 10% 8% 900 5.00x (5.00-5.00) 2.0e-02" in text
    assert "1.000 ms of floor, 6.000 of launch overhead and 3.000 of kernel" in text


def floor_command(*arguments):
    result = CliRunner().invoke(app, ["decode-floor", *map(str, arguments), "--json"])
    return result.exit_code, json.loads(result.stdout)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--contexts 64,241", "max_position_embeddings, 256"),
        ("--contexts 8", "from 9 to 240"),
        ("--contexts 2k", "contexts must be like"),
        ("--contexts 64 --bandwidth 0", "bandwidth must be"),
    ],
)
def test_bad_flags_are_refused_before_any_process_starts(flags, named, tmp_path, monkeypatch):
    monkeypatch.delattr(processes, "Worker")
    tiny_source().config.save_pretrained(tmp_path)
    status, output = floor_command(tmp_path, "--random-weights", *flags.split())
    assert status == 2 and named in output["error"]


def test_each_race_has_a_worker_whose_refusal_is_bad_input(tmp_path, monkeypatch):
    events = []

    class InThisProcess:
        def __init__(self, module):
            events.append("started")

        def call(self, function, timeout, **arguments):
            events.append(arguments["context"])
            return getattr(processes, function)(**arguments)

        def stop(self):
            events.append("stopped")

    monkeypatch.setattr(processes, "Worker", InThisProcess)
    monkeypatch.setattr(processes, "race", lambda *given, **_: replace(made_up(), context=given[3]))
    monkeypatch.setattr(Bandwidth, "of", lambda *_: Bandwidth(1.0))
    tiny_source().config.save_pretrained(tmp_path)
    flags = tmp_path, "--contexts", "20,40", "--processes", 2, "--device", "cpu"
    status, output = floor_command(*flags, "--random-weights")
    assert status == 0 and [row["context"] for row in output["rows"]] == [20, 40]
    assert events == ["started", 20, "stopped", "started", 40, "stopped"] * 2
    status, output = floor_command(*flags)  # the folder has no weights
    assert status == 2 and f"loading {tmp_path}" in output["error"]


def test_the_command_in_a_fresh_process(device, tmp_path, monkeypatch):
    if device == CPU:
        monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")  # the C++ compiler would take 20 s
    tiny_source(hidden_size=128, intermediate_size=128).save_pretrained(tmp_path)
    flags = "--contexts", 240, "--processes", 1, "--weights", "int8", "--device", device
    status, output = floor_command(tmp_path, *flags, *["--bandwidth", 50] * (device == CPU))
    assert status == 0, output
    (row,) = output["rows"]
    eager, ours = row["contenders"][EAGER], row["contenders"][row["ours"]]
    assert ours["step_bytes"] < eager["step_bytes"]
    assert 0 < ours["logits"]["rms_error"] <= ours["logits"]["rms_allowed"]
    nominal, measured = output["bandwidth"]["nominal"], output["bandwidth"]["measured"]
    assert eager["share"] / eager["nominal_share"] == pytest.approx(nominal / measured)
    if device == CPU:
        assert ([*row["contenders"]], nominal) == ([EAGER, COMPILED, "ours executor"], 50)
        return
    kernels = {name: entry["kernels"] for name, entry in row["contenders"].items()}
    assert 0.5 * nominal < measured < nominal
    assert 0 < kernels["ours persistent"] < kernels[COMPILED] < kernels[GRAPHED], kernels
    assert row["eager_split"]["launch_overhead_ms"] > 0


@pytest.mark.gpu
@pytest.mark.parametrize("kind", PEERS)
def test_a_peer_on_a_card(kind):
    source = tiny_source("qwen2", CARD, torch.bfloat16, vocab_size=768)
    tokens = drawn_tokens(model := prepared(source), CONTEXT)
    peer = Peer(kind, source, CONTEXT + STEPS, DeviceLock(CARD))
    torch.cuda.empty_cache()  # a graph must own, or be given for good, all that it touches
    checked(peer, tokens, *references(source, model, tokens))
    sample_ms(peer, tokens, CARD)


@pytest.mark.gpu
def test_a_race_on_a_card_where_float64_would_not_fit():
    source = tiny_source("llama3", CARD, torch.bfloat16, max_position_embeddings=2**14)
    raced = race.race(source, {OURS: prepared(source)}, [GRAPHED], 9000, DeviceLock(CARD))
    assert raced.exact == "float32"
    assert set(raced.samples) == {GRAPHED, *(f"{OURS} {runtime}" for runtime in RUNTIMES)}
