"""ReSET's temperatures, against a literal transcription of the method."""

import math
from fractions import Fraction

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from kernelwright.base.errors import BadInput
from kernelwright.decode.sampling.calibration import calibrate
from kernelwright.decode.sampling.processor import ReSETLogitsProcessor
from kernelwright.decode.sampling.reference import gumbel_noise
from kernelwright.decode.sampling.reset import BLANK_LINE, NEWLINE, PLAIN, boundaries, entropy
from kernelwright.decode.sampling.sampler import Sampler
from kernelwright.decode.sampling.settings import ReSET, Sampling
from kernelwright.decode.state import TOKEN, new_state

TEXTS = ["a", "\n", "\n\n", ".\n\n", " \n", "\n ", " ", *"bcdefghijklmn"]
KINDS = [PLAIN, NEWLINE, BLANK_LINE, BLANK_LINE, *[PLAIN] * 16]
VOCABULARY = len(TEXTS) + 4  # models pad theirs
RULE = ReSET(threshold=1.2, low=0.25, high=2.0, window=4)


def tokenizer_of(pieces, decoder, **parts):
    backend = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, []))
    backend.decoder = decoder
    for name, part in parts.items():
        setattr(backend, name, part)
    return PreTrainedTokenizerFast(tokenizer_object=backend)


def byte_level():
    pieces = [text.replace("\n", "Ċ").replace(" ", "Ġ") for text in TEXTS]
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return tokenizer_of(pieces, decoders.ByteLevel(), pre_tokenizer=splitter)


def sentencepiece():
    pieces = ["<0x0A>" if text == "\n" else text.replace(" ", "▁") for text in TEXTS]
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    return tokenizer_of(pieces, decoder, normalizer=normalizers.Prepend("▁"))


class Literal:
    """The seven steps, on texts and lists. Means are exact fractions."""

    def __init__(self, rule):
        self.rule, self.all, self.step = rule, [], []

    def temperature(self, tokens, logits):
        texts = [TEXTS[token] if token < len(TEXTS) else "" for token in tokens[-2:]]
        if "\n\n" in texts[-1] or texts == ["\n", "\n"]:
            self.step = []
        h = Fraction(-sum(p * math.log(p) for p in logits.double().softmax(0).tolist() if p))
        w = self.rule.window
        recent = self.all[-w:] if len(self.step) < w else self.step
        s = sum(recent) / len(recent) if self.all else h
        a = sum(self.all) / len(self.all) if self.all else s
        tau = s if s > a else self.rule.threshold
        self.all.append(h)
        self.step.append(h)
        return self.rule.high if h >= tau else self.rule.low


def varied_logits(*sizes):
    logits = torch.randn(*sizes, VOCABULARY) * (torch.rand(*sizes, 1) * 5 + 0.3)
    logits[..., 1] += 2  # for pairs of newlines
    logits[..., 9] = -math.inf
    return logits


@pytest.mark.parametrize("tokenizer", [byte_level, sentencepiece])
def test_boundaries(tokenizer):
    assert boundaries(tokenizer(), VOCABULARY).tolist() == KINDS + [PLAIN] * 4
    assert boundaries(tokenizer(), 3).tolist() == KINDS[:3]


def test_entropy_is_in_nats_and_passes_over_impossible_tokens():
    logits = torch.tensor([[7, 7, 7, -math.inf], [0, -math.inf, -999, -math.inf]]).bfloat16()
    torch.testing.assert_close(entropy(logits), torch.tensor([math.log(3), 0]))


@pytest.mark.parametrize("window", [1, 4, 32])
def test_the_sampler_follows_the_seven_steps(window, device):
    rule, tokens = ReSET(threshold=1.2, low=0, high=5, window=window), [0, 1]
    sampler = Sampler(
        Sampling(reset=rule), VOCABULARY, device, boundaries(byte_level(), VOCABULARY)
    )
    literal, state = Literal(rule), new_state(device)
    sampler.start(tokens, 5)
    for position, logits in enumerate(varied_logits(150)):
        temperature = literal.temperature(tokens, logits)
        sampler(logits.to(device), state)
        tokens.append(int(state[TOKEN]))
        assert tokens[-1] == (logits + temperature * gumbel_noise(5, position, VOCABULARY)).argmax()


def test_the_processor_follows_the_seven_steps_in_each_row_and_request(device):
    processor = ReSETLogitsProcessor(byte_level(), RULE)
    # The second prompt is as long as a next call of the first request would be.
    for rows, first in (3, 2), (3, 62), (1, 1):
        tokens = torch.randint(VOCABULARY, (rows, first + 60))
        tokens[torch.rand(tokens.shape) < 0.25] = 1
        literals = [Literal(RULE) for _ in range(rows)]
        for length, logits in enumerate(varied_logits(60, rows), first):
            given = zip(literals, tokens[:, :length].tolist(), logits, strict=True)
            expected = [row / literal.temperature(ids, row) for literal, ids, row in given]
            result = processor(tokens[:, :length].to(device), logits.to(device))
            torch.testing.assert_close(result.cpu(), torch.stack(expected))


def test_a_low_temperature_of_zero_leaves_only_the_best_token():
    processor = ReSETLogitsProcessor(byte_level(), ReSET(threshold=0.5, low=0))
    scores = torch.tensor([[0.0, 9, 1], [0, 0.1, 0]])
    result = processor(torch.zeros(2, 0, dtype=torch.int64), scores)
    assert result.isfinite().tolist() == [[False, True, False], [True] * 3]


def test_a_restart_forgets_what_looks_like_the_same_request():
    rule, tokens = ReSET(threshold=0.1, window=1), torch.tensor([[0, 2, 0]])
    sure, flat, between = torch.tensor([[[9.0, 0]], [[0, 0]], [[2, 0]]])
    for restarts, temperature in (False, rule.low), (True, rule.high):
        processor = ReSETLogitsProcessor(byte_level(), rule)
        processor(tokens[:, :1], sure)
        processor(tokens[:, :2], flat)
        if restarts:
            processor.restart()
        assert torch.equal(processor(tokens, between), between / temperature)


def test_the_processor_reads_nothing_back():
    processor = ReSETLogitsProcessor(byte_level(), ReSET(threshold=0.5, low=0))
    for length in 1, 2:  # a meta tensor has no values, so any read raises
        tokens = torch.zeros(2, length, dtype=torch.int64, device="meta")
        assert processor(tokens, torch.zeros(2, VOCABULARY, device="meta")).is_meta


def test_generate_applies_it_to_the_raw_logits():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        num_hidden_layers=1,
        initializer_range=1.0,
        eos_token_id=None,
        **sizes,
    )
    model, processor = LlamaForCausalLM(config), ReSETLogitsProcessor(byte_level(), RULE)
    options = {"output_scores": True, "output_logits": True, "return_dict_in_generate": True}
    for prompts in torch.tensor([[0, 7], [8, 1]]), torch.tensor([[9, 7], [8, 4]]):
        out = model.generate(
            prompts, do_sample=True, max_new_tokens=12, logits_processor=[processor], **options
        )
        for row, tokens in enumerate(out.sequences.tolist()):
            literal = Literal(RULE)
            for length, (logits, scores) in enumerate(zip(out.logits, out.scores, strict=True), 2):
                temperature = literal.temperature(tokens[:length], logits[row])
                torch.testing.assert_close(scores[row], logits[row] / temperature)


def test_calibration_takes_a_percentile():
    entropies = torch.randperm(101) / 10
    result = calibrate(entropies)
    assert (result.threshold, result.tokens, result.quantiles[25]) == (8, 101, 2.5)
    assert calibrate([0, 1], percentile=30).threshold == pytest.approx(0.3)


@pytest.mark.parametrize("arguments", [([],), ([1, math.nan],), ([-1],), ([1], 101)])
def test_calibration_refuses_what_gives_no_threshold(arguments):
    with pytest.raises(BadInput):
        calibrate(*arguments)
