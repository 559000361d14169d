"""Real weights, which are downloaded."""

import pytest
import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError
from transformers import AutoModelForCausalLM, AutoTokenizer

import kernelwright as kw

NAME, PROMPT = "HuggingFaceTB/SmolLM2-135M", "The history of the Roman Empire"


def test_the_executor_says_what_transformers_says():
    try:
        hf_hub_download(NAME, "model.safetensors")
    except LocalEntryNotFoundError:
        pytest.skip("the hub cannot be reached")
    made = kw.generate(NAME, PROMPT, max_new_tokens=32, device="cpu")
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    source = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    [expected] = source.generate(**tokenizer(PROMPT, return_tensors="pt"), max_new_tokens=32)
    assert made.tokens == expected[made.prompt_tokens :].tolist() and len(made.tokens) == 32
    assert PROMPT + made.text == tokenizer.decode(expected)
