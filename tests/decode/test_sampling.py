"""The sampler draws what transformers' own warpers allow, and its kernels match its reference."""

import math

import pytest
import torch
from scipy.stats import chisquare
from transformers.generation import logits_process as warpers

from kernelwright.base.errors import BadInput
from kernelwright.base.target import Target
from kernelwright.decode.sampling.launching import Launcher
from kernelwright.decode.sampling.reference import filtered, gumbel_noise, penalised
from kernelwright.decode.sampling.reset import BLANK_LINE, NEWLINE, PLAIN, TOTAL
from kernelwright.decode.sampling.sampler import Sampler
from kernelwright.decode.sampling.settings import ReSET, Sampling
from kernelwright.decode.state import FAULT, NOT_FINITE, POSITION, TOKEN, new_state
from kernelwright.runtime.interpreter import interpreted

CPU = torch.device("cpu")
SMALL, QWEN = 2101, 152_064  # the first ends in the middle of its third block
SEED = 2**63 + 12345
FILTERS = {
    "top-k": Sampling(temperature=2, top_k=7),
    "top-k beyond the groups": Sampling(temperature=2, top_k=700),
    "top-p": Sampling(temperature=0.8, top_p=0.6),
    "min-p": Sampling(temperature=1.3, min_p=0.8),
    "top-k, then top-p": Sampling(temperature=0.5, top_k=40, top_p=0.5),
    "min-p after both": Sampling(temperature=1, top_k=90, top_p=0.9, min_p=0.9),
    "top-p before min-p": Sampling(temperature=1, top_p=0.02, min_p=0.8),
}
SETTINGS = {
    "greedy": Sampling(top_k=5, repetition_penalty=3),
    "temperature": Sampling(temperature=0.7),
    "top-p": Sampling(temperature=1.5, top_p=0.3),
    "ReSET": Sampling(reset=ReSET(threshold=3, low=0, window=3)),
    "all": Sampling(
        reset=ReSET(threshold=3, low=0.4, high=2, window=3),
        top_k=50,
        top_p=0.8,
        min_p=0.05,
        repetition_penalty=1.3,
    ),
}


def kinds(vocabulary):
    return torch.tensor([PLAIN, NEWLINE, NEWLINE, BLANK_LINE])[torch.arange(vocabulary) % 4]


def with_kernels(sampling, vocabulary, device):
    sampler = Sampler(sampling, vocabulary, device, kinds(vocabulary))
    if device.type == "cpu":
        sampler.choose = interpreted(Launcher(sampling, sampler.memory, Target.named("sm_90")))
    return sampler


def drawn(sampler, rows, prompt=(), seed=SEED):
    state = new_state(sampler.device)
    sampler.start(prompt, seed)
    tokens = []
    for logits in rows:
        given = logits.to(sampler.device, copy=True)
        sampler(given, state)
        assert torch.equal(given.cpu(), logits)
        tokens.append(int(state[TOKEN]))
    assert (state[POSITION], state[FAULT]) == (len(rows), 0)
    return tokens


def warped(logits, sampling):
    """In float64, so that the rounding of their running sum cannot move top-p's edge."""
    stages = [
        warpers.TemperatureLogitsWarper(float(sampling.temperature)),
        warpers.TopKLogitsWarper(sampling.top_k or len(logits)),
        warpers.TopPLogitsWarper(sampling.top_p),
        warpers.MinPLogitsWarper(sampling.min_p),
    ]
    return warpers.LogitsProcessorList(stages)(None, logits.double()[None])[0]


@pytest.mark.parametrize("name", FILTERS)
@pytest.mark.parametrize("spread", [0.1, 4])
def test_the_reference_keeps_what_transformers_keeps(name, spread):
    sampling, logits = FILTERS[name], torch.randn(SMALL) * spread
    ours = filtered(logits, sampling.temperature, sampling)
    assert torch.equal(ours.isfinite(), warped(logits, sampling).isfinite())
    torch.testing.assert_close(ours.softmax(0), warped(logits, sampling).softmax(0))


def test_the_penalty_is_that_of_transformers():
    logits, seen = torch.randn(99), torch.rand(99) < 0.5
    theirs = warpers.RepetitionPenaltyLogitsProcessor(1.3)(seen.nonzero().T, logits[None])
    assert torch.equal(penalised(logits, seen, 1.3), theirs[0])


def check_the_edge(sampling, vocabulary, device):
    """The luckiest token is drawn if it is the last one kept, and not if it is the next."""
    noise = gumbel_noise(SEED, 0, vocabulary)
    lucky, sampler = int(noise.argmax()), with_kernels(sampling, vocabulary, device)
    logits = torch.randn(vocabulary) * 0.1 - 0.2  # of both signs near the edges
    kept = int(warped(logits, sampling).isfinite().sum())
    for rank in kept - 1, kept:
        other = int(logits.argsort(descending=True)[rank])
        logits[[lucky, other]] = logits[[other, lucky]]
        expected = int((warped(logits, sampling) + noise).argmax())
        assert (expected == lucky) == (rank < kept)
        assert drawn(sampler, [logits]) == [expected]


@pytest.mark.parametrize("name", FILTERS)
def test_the_kernels_cut_where_transformers_cuts(name, device):
    check_the_edge(FILTERS[name], SMALL, device)


@pytest.mark.gpu
@pytest.mark.parametrize("name", FILTERS)
def test_the_cut_in_a_large_vocabulary(name):
    check_the_edge(FILTERS[name], QWEN, torch.device("cuda:0"))


@pytest.mark.parametrize(
    "sampling", [Sampling(temperature=1, top_k=3), Sampling(temperature=1, top_p=0.01)]
)
def test_equals_of_the_last_kept_token_are_kept(sampling, device):
    noise = gumbel_noise(SEED, 0, SMALL)
    first, second = noise.topk(2).indices.tolist()
    logits = torch.zeros(SMALL)  # in more groups than top-k reads at once
    logits[[first, second, 5]] = torch.tensor([-1e-30, -0.0, 0.01])
    for sampler in with_kernels(sampling, SMALL, device), Sampler(sampling, SMALL, CPU):
        assert drawn(sampler, [logits]) == [second]


def test_top_p_weighs_more_groups_than_it_reads_at_once(device):
    check_the_edge(Sampling(temperature=1, top_p=0.95), 17_000, device)


@pytest.mark.parametrize("strictest", [{"top_k": 1}, {"top_p": 0}, {"min_p": 1}])
def test_the_best_token_is_always_kept(strictest, device):
    sampling, rows = Sampling(temperature=9, **strictest), torch.randn(2, 70)
    for sampler in with_kernels(sampling, 70, device), Sampler(sampling, 70, CPU):
        assert drawn(sampler, rows) == rows.argmax(1).tolist()


def test_greedy_takes_the_first_of_equals(device):
    logits = torch.randn(SMALL) - 20
    logits[[1500, 1700, 2100]] = -3
    assert drawn(with_kernels(Sampling(), SMALL, device), [logits]) == [1500]


def test_the_penalty_covers_the_prompt_and_what_was_generated(device):
    sampling, logits = Sampling(repetition_penalty=2), torch.tensor([4.0, 5, 3, 6, -1])
    for sampler in with_kernels(sampling, 5, device), Sampler(sampling, 5, CPU):
        assert drawn(sampler, [logits] * 3, prompt=[1]) == [3, 0, 2]
        assert drawn(sampler, [logits] * 2, prompt=[3]) == [1, 0]


def varied_logits(steps, vocabulary):
    """From flat to sure, with the ties of bfloat16 and some tokens ruled out."""
    spreads = torch.rand(steps, 1) * 7 + 1
    rows = (torch.randn(steps, vocabulary) * spreads).bfloat16().float()
    return rows.masked_fill(torch.rand(steps, vocabulary) < 0.1, -math.inf)


def check_against_the_reference(sampling, vocabulary, steps, device):
    rows = varied_logits(steps, vocabulary)
    prompt = [*rows[:2].argmax(1).tolist(), 1]
    ours = with_kernels(sampling, vocabulary, device)
    plain = Sampler(sampling, vocabulary, CPU, kinds(vocabulary))
    assert drawn(ours, rows, prompt) == drawn(plain, rows, prompt)
    if sampling.reset:
        histories = ours.memory.history.cpu(), plain.memory.history
        torch.testing.assert_close(*histories, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", SETTINGS)
def test_the_kernels_draw_the_tokens_of_the_reference(name, device):
    check_against_the_reference(SETTINGS[name], 1100, 5, device)


@pytest.mark.gpu
@pytest.mark.parametrize("vocabulary", [32_001, QWEN])
@pytest.mark.parametrize("name", SETTINGS)
def test_large_vocabularies(name, vocabulary):
    check_against_the_reference(SETTINGS[name], vocabulary, 40, torch.device("cuda:0"))


@pytest.mark.parametrize("window", [2, 3])
def test_the_kernels_choose_resets_temperatures_as_the_reference_does(window, device):
    # So far apart that a token shows which it was.
    sampling = Sampling(reset=ReSET(threshold=1.5, low=0, high=1000, window=window))
    rows = torch.randn(60, 64) * (torch.rand(60, 1) * 3 + 0.5)
    plain = drawn(Sampler(sampling, 64, CPU, kinds(64)), rows, [1])
    assert 10 < (torch.tensor(plain) == rows.argmax(1)).sum() < 50
    assert drawn(with_kernels(sampling, 64, device), rows, [1]) == plain


def test_rounding_does_not_make_the_first_step_a_hard_one(device):
    sampling, logits = Sampling(reset=ReSET(threshold=0.1, low=0, high=1000)), torch.randn(64)
    for sampler in with_kernels(sampling, 64, device), Sampler(sampling, 64, CPU, kinds(64)):
        drawn(sampler, [torch.zeros(64)])
        sampler.memory.history[0, TOTAL] *= 1 - 1e-15  # now below the ring's sum
        state = new_state(sampler.device)
        sampler(logits.to(sampler.device), state)
        assert state[TOKEN] != logits.argmax()


@pytest.mark.parametrize("filters", [{}, {"top_k": 9, "top_p": 0.8}])
def test_draws_follow_the_distribution(filters, device):
    sampling, logits, draws = Sampling(temperature=1.5, **filters), torch.randn(12), 800
    tokens = drawn(Sampler(sampling, 12, device), [logits] * draws)
    counts, chances = torch.tensor(tokens).bincount(minlength=12), warped(logits, sampling).exp()
    is_kept = chances > 0
    assert counts[~is_kept].sum() == 0
    assert chisquare(counts[is_kept], draws * chances[is_kept] / chances.sum()).pvalue > 0.01


def test_the_seed_decides_and_torchs_generator_is_left_alone(device):
    sampler, rows = Sampler(SETTINGS["all"], 99, device, kinds(99)), torch.randn(12, 99)
    before = torch.get_rng_state()
    first, other, again = (drawn(sampler, rows, [1], seed) for seed in (7, 7 + 2**32, 7))
    assert first == again != other
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("name", ["greedy", "top-p", "all"])
@pytest.mark.parametrize("flaw", ["NaN", "+inf", "all NaN", "all -inf"])
def test_bad_logits_are_reported_and_the_token_is_in_range(name, flaw, device):
    logits = torch.randn(70, device=device)
    logits[slice(None) if "all" in flaw else 69] = float(flaw.removeprefix("all "))
    for sampler in (
        with_kernels(SETTINGS[name], 70, device),
        Sampler(SETTINGS[name], 70, CPU, kinds(70)),
    ):
        state = torch.tensor([-1, 8, 5, 0], dtype=torch.int32, device=sampler.device)
        sampler(logits.to(sampler.device), state)
        assert 0 <= state[TOKEN] < 70
        assert (state[POSITION], state[FAULT]) == (9, 5 | NOT_FINITE)


@pytest.mark.parametrize("temperature", [2e-6, 1e6])
def test_extreme_logits_are_not_a_fault(temperature, device):
    sampling = Sampling(temperature=temperature, top_k=3, top_p=0.9, repetition_penalty=0.5)
    logits = torch.full((1100,), -math.inf)  # the whole first block too
    logits[[1030, 1099]] = torch.tensor([-3e38, 3e38])
    for sampler in with_kernels(sampling, 1100, device), Sampler(sampling, 1100, CPU):
        assert drawn(sampler, [logits], prompt=[0, 1099]) == [1099]


@pytest.mark.gpu
@pytest.mark.parametrize("name", SETTINGS)
def test_one_graph_serves_any_prompt_and_seed(name):
    device, rows = torch.device("cuda:0"), varied_logits(20, QWEN)
    sampler = with_kernels(SETTINGS[name], QWEN, device)
    logits, state, graph = rows[0].to(device), new_state(device), torch.cuda.CUDAGraph()
    sampler(logits, state)
    with torch.cuda.graph(graph):
        sampler(logits, state)
    for prompt, seed in ([1], 3), (rows.argmax(1).tolist(), 4):
        expected = drawn(sampler, rows, prompt, seed)
        sampler.start(prompt, seed)
        state.zero_()
        for row, token in zip(rows, expected, strict=True):
            logits.copy_(row)
            graph.replay()
            assert state[TOKEN] == token


@pytest.mark.parametrize(
    ("name", "values"),
    {
        "temperature": [-0.1, math.nan, math.inf, True, "1", None],
        "top_k": [-1, 2.0, True],
        "top_p": [-0.1, 1.1, math.nan],
        "min_p": [-0.1, 1.1],
        "repetition_penalty": [0, math.inf],
        "reset": [0.5, False],
        "threshold": [-1, math.nan],
        "low": [-1, 1.5],
        "high": [math.nan],
        "window": [0, 1.5, 10**6],
    }.items(),
)
def test_bad_settings_are_refused_by_name(name, values):
    for value in values:
        with pytest.raises(BadInput, match=name):
            if name in Sampling.__dataclass_fields__:
                Sampling(**{name: value})
            else:
                ReSET(**{"threshold": 0.5, name: value})


def test_bad_arguments_are_refused():
    sampler, state = Sampler(Sampling(), 8, CPU), new_state(CPU)
    for logits in torch.zeros(9), torch.zeros(1, 8), torch.zeros(8).half(), torch.zeros(16)[::2]:
        with pytest.raises(BadInput, match="logits"):
            sampler(logits, state)
    with pytest.raises(BadInput, match="state"):
        sampler(torch.zeros(8), state.long())
    for prompt in [8], [0, -1]:
        with pytest.raises(BadInput, match="prompt"):
            sampler.start(prompt, 0)
    with pytest.raises(BadInput, match="seed"):
        sampler.start([], -1)
    for table in None, kinds(7):
        with pytest.raises(BadInput, match="boundaries"):
            Sampler(SETTINGS["ReSET"], 8, CPU, table)
