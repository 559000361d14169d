"""Loads a model, scores and samples replies with it, and saves it as an ordinary folder."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from kernelwright.base.errors import BadInput, describe
from kernelwright.judge.probes import private_rng
from kernelwright.training.config import Sampling, Training, WithModel
from kernelwright.training.policy import sharing
from kernelwright.training.policy.decoding import Drawn, PlainDecoder, SharingDecoder, decoded
from kernelwright.training.policy.tokens import Tokens
from kernelwright.training.records import Messages
from kernelwright.training.team import Team


class Sample(NamedTuple):
    prompt: list[int]
    reply: list[int]
    log_probs: list[float]  # of the reply's tokens, as they were drawn
    text: str
    is_cut_off: bool


def _loaded(load: Callable[..., Any], name: str, **options: Any) -> Any:
    try:
        return load(name, **options)
    except Exception as error:  # the hub, JSON and safetensors each have their own
        raise BadInput(f"cannot load the model {name}: {describe(error)}") from error


def tokens_of(config: WithModel) -> Tokens:
    own = _loaded(transformers.AutoConfig.from_pretrained, config.model).get_text_config()
    most = min(config.tokens, getattr(own, "max_position_embeddings", None) or config.tokens)
    tokenizer = _loaded(transformers.AutoTokenizer.from_pretrained, config.model)
    if not tokenizer.chat_template:
        raise BadInput(f"the tokenizer of {config.model} has no chat template")
    return Tokens(tokenizer, most, config.reply_tokens if isinstance(config, Sampling) else 0)


class Policy:
    def __init__(self, config: WithModel, team: Team, tokens: Tokens) -> None:
        self.config, self.team, self.tokens, self.device = config, team, tokens, team.device
        self.is_narrow = self.device.type == "cuda" if config.bf16 is None else config.bf16
        self.shares = sharing.can_share(
            _loaded(transformers.AutoConfig.from_pretrained, config.model)
        )
        trains = isinstance(config, Training)
        self.lora_rank = config.lora_rank if isinstance(config, Training) else 0
        # Small updates would vanish in the rounding of 16-bit weights.
        is_wide = not self.is_narrow or (trains and not self.lora_rank)
        model = _loaded(
            transformers.AutoModelForCausalLM.from_pretrained,
            config.model,
            dtype=torch.float32 if is_wide else torch.bfloat16,
            attn_implementation=sharing.ATTENTION if self.shares else None,
        )
        own = model.generation_config.eos_token_id
        self.ends = [*dict.fromkeys([tokens.end, *(own if isinstance(own, list) else [own])])]
        self.ends = [each for each in self.ends if each is not None]
        if isinstance(config, Training) and config.recompute:
            renamed = getattr(model, "activation_checkpointing_enable", None)
            (renamed or model.gradient_checkpointing_enable)({"use_reentrant": False})
        self.model = (self._adapted(model) if self.lora_rank else model).to(self.device).eval()

    def _adapted(self, model: Any) -> Any:
        import peft

        rank = self.lora_rank
        lora = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
        with private_rng(torch.device("cpu"), self.config.seed):
            return peft.get_peft_model(model, lora)

    def _precision(self) -> AbstractContextManager[None]:
        return torch.autocast(self.device.type, torch.bfloat16, self.is_narrow)

    def log_probs(
        self,
        pairs: Sequence[tuple[list[int], list[int]]],
        model: Any = None,
        temperature: float = 1,
    ) -> tuple[Tensor, ...]:
        """Of each reply's tokens after its prompt. ``model`` stands in for the policy's own."""
        model, sequences = model or self.model, [prompt + reply[:-1] for prompt, reply in pairs]
        starts = [len(prompt) - 1 for prompt, _ in pairs]
        with self._precision():
            if self.shares:
                tree = sharing.Tree(sequences, self.device)
                paths = zip(tree.places, starts, strict=True)
                logits, which = tree.logits(model, [at for path, s in paths for at in path[s:]])
            else:
                padded = pad_sequence([*map(torch.tensor, sequences)], batch_first=True)
                whole = model(input_ids=padded.to(self.device), use_cache=False).logits
                spans = zip(whole, starts, sequences, strict=True)
                logits = torch.cat([row[start : len(each)] for row, start, each in spans])
                which = torch.arange(len(logits), device=self.device)
        scaled = logits.float() if temperature == 1 else logits.float() / temperature
        targets = which.new_tensor([token for _, reply in pairs for token in reply])
        return scaled.log_softmax(1)[which, targets].split([len(reply) for _, reply in pairs])

    def sample(self, chats: Sequence[Messages], seed: str) -> list[Sample]:
        """All processes ask alike, and share the work. Equal seeds give equal replies."""
        config, prompts = self.config, [*map(self.tokens.prompt, chats)]
        assert isinstance(config, Sampling)
        kind = SharingDecoder if self.shares else PlainDecoder

        def draw(numbers: Sequence[int]) -> list[Drawn]:
            found = []
            for start in range(0, len(numbers), config.sample_batch):
                batch, most = numbers[start : start + config.sample_batch], config.reply_tokens
                decoder = kind(self.model, [prompts[n] for n in batch], most, self.device)
                seeds = [f"{seed}/{number}" for number in batch]
                found += decoded(decoder, seeds, most, config.temperature, self.ends)
            return found

        self.model.eval()
        with torch.no_grad(), self._precision():
            drawn = self.team.divided(draw, range(len(prompts)))
        return [
            Sample(prompt, *each, self.tokens.text(each.tokens), each.tokens[-1] not in self.ends)
            for prompt, each in zip(prompts, drawn, strict=True)
        ]

    def save(self, folder: Path) -> None:
        """An adapter is merged, so the policy cannot be trained further."""
        model = self.model
        if self.lora_rank:
            model = model.to("cpu", torch.float32).merge_and_unload()
        model.generation_config.eos_token_id, model.config.use_cache = self.ends, True
        model.save_pretrained(folder)
        self.tokens.tokenizer.save_pretrained(folder)
