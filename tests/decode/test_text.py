"""Text that is spelt token by token, against the tokenizer's text of them all."""

import itertools
import random

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from kernelwright.decode.text import BROKEN, Speller, StopFilter
from tests.decode.tokenizing import BOS, EOS, VOCABULARY, byte_level, sentencepiece


@pytest.fixture(scope="module", params=[byte_level, sentencepiece])
def tokenizer(request):
    return request.param()


def spelt(tokenizer, prompt, tokens):
    speller = Speller(tokenizer, prompt)
    return [*map(speller.add, tokens), speller.rest()]


@pytest.mark.parametrize(
    "text", ["the cat  sat . on it", "größer 東京🙂🙂🙂 the\n\n🙂 cat", "  the mat", "🙂 a"]
)
def test_the_text_continues_the_prompt_wherever_that_ends(tokenizer, text):
    tokens = tokenizer.encode(text)
    whole = tokenizer.decode(tokens, skip_special_tokens=True)
    for cut in range(1, len(tokens)):
        head = tokenizer.decode(tokens[:cut], skip_special_tokens=True)
        if BROKEN not in head:
            pieces = spelt(tokenizer, tokens[:cut], tokens[cut:])
            assert head + "".join(pieces) == whole
            assert pieces[-1] == ""  # nothing waited for the end


def test_tokens_without_text_split_neither_words_nor_characters(tokenizer):
    _, *tokens = tokenizer.encode("the 🙂 cat")
    mixed = [each for token in tokens for each in (token, *[EOS, VOCABULARY - 1] * 5)]
    assert "".join(spelt(tokenizer, [BOS], mixed)) == "the 🙂 cat"


def test_a_character_that_is_cut_short_shows_at_the_end(tokenizer):
    *pieces, rest = spelt(tokenizer, [BOS], tokenizer.encode("the 🙂")[:-1])
    assert "".join(pieces) == "the " and set(rest) == {BROKEN}


def test_any_bytes_are_spelt_as_the_tokenizer_would():
    tokenizer, draw = byte_level(), random.Random(0)
    high = [token for token in range(258) if tokenizer.decode([token]) == BROKEN]
    tokens = draw.choices(high, k=1500) + draw.choices(range(VOCABULARY), k=500)
    expected = tokenizer.decode(tokens, skip_special_tokens=True)
    assert "".join(spelt(tokenizer, [BOS], tokens)) == expected


def test_tokens_that_all_straddle_characters_cost_no_more_as_they_go_on(monkeypatch):
    [(letters, _)] = pre_tokenizers.ByteLevel(add_prefix_space=False).pre_tokenize_str("東")
    pieces = {letters[0]: 0, letters[1:] + letters[0]: 1, letters[1:]: 2}
    backend = Tokenizer(models.BPE(pieces, []))
    backend.decoder = decoders.ByteLevel()
    tokenizer, lengths = PreTrainedTokenizerFast(tokenizer_object=backend), []
    decode = tokenizer.decode

    def counted(tokens, **options):
        lengths.append(len(tokens))
        return decode(tokens, **options)

    monkeypatch.setattr(tokenizer, "decode", counted)
    assert "".join(spelt(tokenizer, [], [0, *[1] * 300, 2])) == "東" * 301
    assert max(lengths) < 12


@pytest.mark.parametrize(
    ("strings", "text", "expected"),
    [
        (["END"], "an EN, ENEND x", "an EN, EN"),
        (["aab"], "aaab", "a"),
        (["cd", "bcd"], "abcde", "a"),
        (["\n\n"], "a\nb\n", "a\nb\n"),
        (["ab"], "abab", ""),
    ],
)
def test_a_stop_string_is_found_however_it_is_split(strings, text, expected):
    for first, second in itertools.combinations_with_replacement(range(len(text) + 1), 2):
        stops, given = StopFilter(strings), ""
        for at, piece in enumerate((text[:first], text[first:second], text[second:])):
            if not stops.has_stopped:
                given += stops.add(piece, is_last=at == 2)
        assert (given, stops.has_stopped) == (expected, expected != text)


def test_only_what_may_begin_a_stop_string_is_held_back():
    stops = StopFilter(["END"])
    assert [stops.add(piece) for piece in ("an E", "N", "Ex")] == ["an ", "", "ENEx"]
