"""Small tokenizers of both kinds, and tiny checkpoints that have one."""

import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from tests.decode.support import tiny_source

BOS, EOS = 0, 1
VOCABULARY = 320  # of the models, which pad theirs
CORPUS = ["the cat sat on the mat, and then the rat ran\n\n", "a hat is on that stand . "]
TEMPLATE = (
    "{{ bos_token }}{% for each in messages %}[{{ each.role }}]{{ each.content }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def _trained(splitter, size, alphabet=()):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = splitter
    options = {"special_tokens": ["<s>", "</s>"], "initial_alphabet": [*alphabet]}
    backend.train_from_iterator(
        CORPUS, trainers.BpeTrainer(vocab_size=size, show_progress=False, **options)
    )
    return backend


def _wrapped(backend):
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


def byte_level():
    """As Llama 3's and Qwen's."""
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend = _trained(splitter, 290, splitter.alphabet())
    backend.decoder = decoders.ByteLevel()
    return _wrapped(backend)


def sentencepiece():
    """As Llama 2's: a text begins with a space, and rare characters are spelt in bytes."""
    spec = json.loads(_trained(pre_tokenizers.Metaspace(), 44).to_str())
    pieces = spec["model"]["vocab"]
    pieces |= {f"<0x{byte:02X}>": len(pieces) + byte for byte in range(256)}
    spec["model"]["byte_fallback"] = True
    backend = Tokenizer.from_str(json.dumps(spec))
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return _wrapped(backend)


def speaking_source(family="llama", **changes):
    """It has no token to end with, so that it says as much as it is asked to."""
    own = {"vocab_size": VOCABULARY, "bos_token_id": BOS, "eos_token_id": None}
    return tiny_source(family, **own | changes)


def saved(folder, source):
    source.save_pretrained(folder)
    byte_level().save_pretrained(folder)
    return folder
