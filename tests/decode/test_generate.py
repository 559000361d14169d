"""`Generator`, as a user calls it."""

import copy
import json
import random
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from transformers import GenerationConfig

import kernelwright as kw
from kernelwright.decode import Generator, ReSET, runner
from kernelwright.decode.checkpoint import Checkpoint
from kernelwright.decode.defaults import sampling_for
from kernelwright.decode.sampling.settings import Sampling
from kernelwright.decode.state import FAULT, NOT_FINITE, POSITION, TOKEN, new_state
from kernelwright.decode.stepping import AHEAD, Steps
from tests.decode.support import tiny_source
from tests.decode.tokenizing import BOS, EOS, byte_level, saved, sentencepiece, speaking_source

PROMPT = "the cat sat"
USER = {"role": "user", "content": PROMPT}


@pytest.fixture(scope="module")
def source():
    return speaking_source()


@pytest.fixture(scope="module")
def tokenizer():
    return byte_level()


@pytest.fixture(scope="module")
def generator(source, tokenizer):
    return Generator(source, tokenizer=tokenizer)


@pytest.fixture(scope="module")
def greedy(generator):
    return generator.generate(PROMPT, max_new_tokens=12)


@pytest.fixture
def engines(monkeypatch):
    """The context of each that is built, and a weak reference to it."""
    built, build = [], runner.engine_for

    def noted(model, context, runtime):
        engine = build(model, context, runtime)
        built.append((context, weakref.ref(engine)))
        return engine

    monkeypatch.setattr(runner, "engine_for", noted)
    return built


def theirs(source, prompt, **options):
    return source.generate(torch.tensor([prompt]), **options)[0, len(prompt) :].tolist()


def test_a_generation_is_that_of_transformers(source, tokenizer, greedy):
    prompt = tokenizer.encode(PROMPT)
    assert greedy.tokens == theirs(source, prompt, max_new_tokens=12)
    assert greedy.text == tokenizer.decode(greedy.tokens, skip_special_tokens=True)
    assert (greedy.prompt_tokens, greedy.finish_reason) == (len(prompt), "length")
    assert greedy.runtime == "cpu" and greedy.prefill_seconds > 0 and greedy.ms_per_token > 0


def test_a_stream_is_the_text_in_pieces_and_a_seed_repeats_it(device):
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    generator = Generator(speaking_source(device=device, dtype=dtype), tokenizer=sentencepiece())
    for options in {"temperature": 1.5}, {"reset": ReSET(threshold=1.0), "top_p": 0.95}:
        options["max_new_tokens"] = 16
        first, second = (generator.generate(PROMPT, **options) for _ in range(2))
        assert first.seed != second.seed and first.tokens != second.tokens
        pieces = [*generator.stream(PROMPT, seed=first.seed, **options)]
        assert "".join(pieces) == first.text and len(pieces) > 1 and all(pieces)


def test_reset_sets_the_temperature(generator, greedy):
    def tokens(**options):
        return generator.generate(PROMPT, max_new_tokens=12, seed=1, **options).tokens

    assert tokens(reset=ReSET(threshold=99.0, low=0.0)) == greedy.tokens
    assert tokens(reset=ReSET(threshold=0.0, high=2.0)) == tokens(temperature=2.0) != greedy.tokens


def test_a_stop_token_ends_the_tokens_and_is_not_in_the_text(generator, tokenizer, greedy):
    last = greedy.tokens.index(greedy.tokens[5])
    made = generator.generate(PROMPT, stop_tokens=[greedy.tokens[last]])
    assert (made.tokens, made.finish_reason) == (greedy.tokens[: last + 1], "stop_token")
    assert made.text == tokenizer.decode(greedy.tokens[:last], skip_special_tokens=True)


@contextmanager
def saying(tokens):
    """Steps give these tokens, whatever the model."""
    said = iter(tokens)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Steps, "next_token", lambda _: next(said))
        patch.setattr(Steps, "seconds_each", 0.0)
        yield


@pytest.mark.parametrize(
    ("options", "text", "reason"),
    [
        ({"stop": ["t 🙂 s", "none"]}, "the ra", "stop_string"),
        ({"stop": "sat</s>"}, "the rat 🙂 sat on", "length"),
        ({"stop": "on it"}, "the rat 🙂 sat on", "length"),
        ({"stop": "</s>"}, "the rat 🙂 sat", "stop_token"),
        ({"stop": "sat on", "stop_tokens": EOS}, "the rat 🙂 sat", "stop_token"),
    ],
)
def test_what_ends_a_text(generator, tokenizer, options, text, reason):
    tokens = tokenizer.encode("the rat 🙂 sat</s> on", add_special_tokens=False)
    with saying(tokens):
        stream = generator.stream(PROMPT, max_new_tokens=len(tokens), **options)
        assert "".join(stream) == text
        assert stream.finished().finish_reason == reason


@pytest.mark.parametrize(
    ("prompt", "options", "rendered"),
    [
        (PROMPT, {"chat": True}, f"[user]{PROMPT}[assistant]"),
        ([USER], {}, f"[user]{PROMPT}[assistant]"),
        (PROMPT, {"system": "a hat"}, f"[system]a hat[user]{PROMPT}[assistant]"),
        ([USER], {"system": "a hat"}, f"[system]a hat[user]{PROMPT}[assistant]"),
    ],
)
def test_a_chat_is_rendered_with_one_bos(generator, tokenizer, prompt, options, rendered):
    tokens = tokenizer.encode(rendered)
    assert tokens.count(BOS) == 1
    made = generator.generate(prompt, max_new_tokens=3, **options)
    assert made.prompt_tokens == len(tokens)
    assert made.tokens == generator.generate(tokens, max_new_tokens=3).tokens


def test_a_missing_chat_template_is_named(source):
    (tokenizer := byte_level()).chat_template = None
    with pytest.raises(kw.BadInput, match="no chat template"):
        kw.generate(source, PROMPT, tokenizer=tokenizer, chat=True)


@pytest.mark.parametrize(
    ("prompt", "options", "named"),
    [
        ([], {}, "empty"),
        (None, {}, "not a NoneType"),
        (["two", "prompts"], {}, "each token"),
        ([5, 320], {}, "each token"),
        ("\udcff", {}, "encoding the prompt"),
        ([5], {"chat": True}, "a chat must be"),
        ([{"role": "user", "text": "a"}], {}, "content"),
        ([USER], {"chat": False}, "chat=False"),
        (PROMPT, {"chat": "no"}, "chat must be"),
        (PROMPT, {"system": 1}, "system must be"),
        ([{"role": "system", "content": ""}, USER], {"system": "a"}, "system message already"),
        ([5] * 256, {}, "max_position_embeddings"),
        ([5] * 6, {"max_new_tokens": 251}, "max_new_tokens=251 exceed"),
        (PROMPT, {"max_new_tokens": 0}, "max_new_tokens"),
        (PROMPT, {"stop": [""]}, "each stop"),
        (PROMPT, {"stop_tokens": ["</s>"]}, "stop_tokens"),
        (PROMPT, {"temperature": -1}, "temperature"),
        (PROMPT, {"seed": -1}, "seed"),
        (PROMPT, {"reset": 0.5}, "must be a ReSET"),
        (PROMPT, {"reset": ReSET(threshold=1), "temperature": 1}, "only one"),
        (PROMPT, {"num_beams": 2}, "keyword num_beams"),
    ],
)
def test_a_bad_call_is_refused_before_a_stream_is_read(generator, prompt, options, named):
    with pytest.raises(kw.BadInput, match=named):
        generator.stream(prompt, **options)


@pytest.mark.parametrize(
    ("stored", "given", "expected"),
    [
        ({}, {}, {}),
        ({"temperature": 0.6, "repetition_penalty": 1.1}, {}, {"repetition_penalty": 1.1}),
        ({"do_sample": True}, {}, {"temperature": 1.0, "top_k": 50}),
        ({"do_sample": True, "top_k": 0, "top_p": 0.9}, {}, {"temperature": 1.0, "top_p": 0.9}),
        ({"do_sample": True, "top_k": 20}, {"top_k": 0}, {"temperature": 1.0}),
        ({"temperature": 0.6}, {"min_p": 0.1}, {"temperature": 0.6, "top_k": 50, "min_p": 0.1}),
        ({}, {"repetition_penalty": 2, "top_p": None}, {"repetition_penalty": 2}),
        ({"do_sample": True, "typical_p": 0.5}, {"temperature": 0}, {"top_k": 50}),
        ({"num_beams": 1, "suppress_tokens": [], "min_length": 0}, {}, {}),
    ],
)
def test_sampling_follows_the_checkpoint(stored, given, expected):
    assert sampling_for(GenerationConfig(**stored), given) == Sampling(**expected)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("num_beams", 4),
        ("no_repeat_ngram_size", 2),
        ("bad_words_ids", [[3]]),
        ("suppress_tokens", [3]),
        ("typical_p", 0.9),
        ("min_new_tokens", 5),
        ("forced_eos_token_id", 0),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(name, value):
    with pytest.raises(kw.BadInput, match=f"generation_config.{name}"):
        sampling_for(GenerationConfig(do_sample=True, **{name: value}), {})


def test_a_folder_brings_its_tokenizer_and_settings(tmp_path, source, tokenizer, greedy):
    source, prompt = copy.deepcopy(source), tokenizer.encode(PROMPT)
    source.generation_config.repetition_penalty = 0.5
    plain = theirs(source, prompt, max_new_tokens=12)
    source.generation_config.eos_token_id = [EOS, plain[-1]]
    expected = theirs(source, prompt, max_new_tokens=12)
    assert expected != greedy.tokens[: len(expected)]
    folder, before = saved(tmp_path, source), (torch.get_rng_state(), random.getstate())
    made = kw.generate(folder, PROMPT, device="cpu", stop_tokens=[2])
    assert (made.tokens, made.finish_reason) == (expected, "stop_token")
    kw.generate(folder, PROMPT, device="cpu", temperature=1, max_new_tokens=2)
    assert torch.equal(torch.get_rng_state(), before[0]) and random.getstate() == before[1]


def test_an_old_folder_keeps_its_settings_with_the_model(tmp_path, source):
    (saved(tmp_path, source) / "generation_config.json").unlink()
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"num_beams": 3}))
    with pytest.raises(kw.BadInput, match="num_beams"):
        kw.generate(tmp_path, PROMPT, device="cpu")


def test_a_long_call_is_refused_without_weights(tmp_path, source):
    (saved(tmp_path, source) / "model.safetensors").unlink()
    with pytest.raises(kw.BadInput, match="exceed the context of 20"):
        kw.generate(tmp_path, PROMPT, context=20, max_new_tokens=19)


@pytest.mark.parametrize("family", ["llama", "qwen2"])  # the second loads an empty tokenizer
def test_token_ids_need_no_tokenizer(tmp_path, family):
    speaking_source(family).save_pretrained(tmp_path)
    generator = Generator(tmp_path, device="cpu")
    made = generator.generate([5], max_new_tokens=3)
    assert (made.text, len(made.tokens)) == ("", 3)
    for prompt, options in (PROMPT, {}), ([5], {"stop": "a"}), ([5], {"reset": ReSET(threshold=1)}):
        with pytest.raises(kw.BadInput, match="needs a tokenizer"):
            generator.generate(prompt, **options)


def test_the_default_length_is_what_the_context_leaves(source, generator, tokenizer, greedy):
    made = kw.generate(source, PROMPT, tokenizer=tokenizer, context=greedy.prompt_tokens + 5)
    assert made.tokens == greedy.tokens[:5]
    assert len(generator.generate([5] * 254).tokens) == 2
    long = Generator(speaking_source(max_position_embeddings=512))
    with saying([5] * 300):
        assert len(long.generate([5]).tokens) == 256


def test_the_cache_grows_for_a_longer_call(engines):
    source = speaking_source(max_position_embeddings=1500)
    generator, prompt = Generator(source), [at % 300 for at in range(1023)]
    earlier = generator.stream([5], max_new_tokens=4)
    generator.generate(prompt, max_new_tokens=1)
    made = generator.generate(prompt, max_new_tokens=3)
    assert made.tokens == theirs(source, prompt, max_new_tokens=3)
    generator.generate([5], max_new_tokens=1)
    alive = [(context, engine() is not None) for context, engine in engines]
    assert alive == [(1024, False), (1500, True)], f"{earlier} must not keep the first"


def test_a_cache_that_does_not_fit_is_bad_input(source, monkeypatch):
    monkeypatch.setattr(runner, "engine_for", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(kw.BadInput, match="context of 256 ran out of memory"):
        kw.generate(source, [5])


def test_a_later_call_ends_an_open_stream_unless_it_is_refused(generator, greedy):
    stream = generator.stream(PROMPT, max_new_tokens=12)
    text = next(stream)
    with pytest.raises(kw.BadInput):
        generator.generate([])
    assert greedy.text.startswith(text + next(stream))
    assert generator.generate(PROMPT, max_new_tokens=12).tokens == greedy.tokens
    with pytest.raises(kw.KernelwrightError, match="a later call"):
        next(stream)


def test_threads_take_turns(generator, greedy):
    with ThreadPoolExecutor(3) as threads:
        calls = [threads.submit(generator.generate, PROMPT, max_new_tokens=6) for _ in range(3)]
    assert [call.result().tokens for call in calls] == [greedy.tokens[:6]] * 3


def test_the_callers_modes_do_not_matter(source, tokenizer, greedy):
    generator = Generator(source, tokenizer=tokenizer)
    with torch.inference_mode(), torch.autocast("cpu"):
        assert generator.generate(PROMPT, max_new_tokens=6).tokens == greedy.tokens[:6]
    assert generator.generate(PROMPT, max_new_tokens=6).tokens == greedy.tokens[:6]


def test_a_fault_is_raised_and_ends_only_its_own_stream(tokenizer, greedy):
    generator = Generator(source := speaking_source(), tokenizer=tokenizer)
    stream, gain = generator.stream(PROMPT), source.model.norm.weight.data
    kept, gain[0] = float(gain[0]), torch.nan
    for named in "not finite", "has ended":
        with pytest.raises(kw.KernelwrightError, match=named):
            next(stream)
    gain[0] = kept
    assert generator.generate(PROMPT, max_new_tokens=3).tokens == greedy.tokens[:3]


def counting(state, faulty_from=99):
    def step():
        state[POSITION] += 1
        state[TOKEN] = 10 * state[POSITION]
        state[FAULT] = NOT_FINITE * (state[POSITION] >= faulty_from)

    return step


def test_steps_run_ahead_but_never_past_the_last(device):
    state = new_state(device)
    steps = Steps(counting(state), state, 7)
    found = [(steps.next_token(), int(state[POSITION])) for _ in range(7)]
    assert found == [(10 * taken, min(taken + AHEAD, 7)) for taken in range(1, 8)]


def test_a_fault_ahead_spoils_no_earlier_token(device):
    state = new_state(device)
    steps = Steps(counting(state, faulty_from=3), state, 7)
    assert [steps.next_token(), steps.next_token()] == [10, 20]
    with pytest.raises(kw.KernelwrightError, match="not finite"):
        steps.next_token()


def test_the_host_waits_only_for_the_token_that_it_reads(monkeypatch):
    state, waits = new_state(torch.device("cpu")), []

    def new_event():
        event = SimpleNamespace(synchronize=lambda: waits.append(event.after))
        event.record = lambda _: setattr(event, "after", int(state[POSITION]))
        return event

    monkeypatch.setattr(torch.cpu, "Event", new_event)
    steps = Steps(counting(state), state, 9)
    for _ in range(5):
        steps.next_token()
    steps.close()
    assert waits == [0, 1, 2, 3, 4, 5, 5 + AHEAD]


@pytest.mark.gpu
def test_a_stream_may_be_read_under_another_cuda_stream():
    source = speaking_source(device=f"cuda:{torch.cuda.device_count() - 1}", dtype=torch.bfloat16)
    generator = Generator(source, tokenizer=byte_level())
    made = generator.generate(PROMPT, max_new_tokens=40)
    with torch.cuda.stream(torch.cuda.Stream(source.device)):
        stream = generator.stream(PROMPT, max_new_tokens=40)
        first = next(stream)
    assert first + "".join(stream) == made.text
    assert made.runtime in ("persistent", "graph") and torch.cuda.current_device() == 0


def test_a_checkpoint_goes_to_the_current_card(tmp_path, monkeypatch):
    tiny_source().config.save_pretrained(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    devices = [Checkpoint(tmp_path, device=each).device for each in (None, "cuda", "cuda:0")]
    assert [each.index for each in devices] == [1, 1, 0]


def test_the_package_imports_transformers_only_when_it_is_needed():
    code = (
        "import sys, kernelwright.cli.main; assert 'torch' not in sys.modules;"
        "from kernelwright.decode import Generation, Generator, ReSET;"
        "assert not {'transformers', 'kernelwright.compiler'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
