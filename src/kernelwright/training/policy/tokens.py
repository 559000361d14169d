"""Chats as a model's tokens, through its own template."""

import re
from typing import Any

from kernelwright.base.errors import BadInput, describe
from kernelwright.training.records import Messages

_MARK = "kernelwright-reply"


class Tokens:
    def __init__(self, tokenizer: Any, most: int, most_in_reply: int) -> None:
        self.tokenizer, self.most, self._most_in_reply = tokenizer, most, most_in_reply
        special = [each.content for each in tokenizer.added_tokens_decoder.values() if each.special]
        self._special = re.compile("|".join(map(re.escape, special)) or "(?!)")
        whole = self._rendered([("user", "?"), ("assistant", _MARK)], opens_reply=False)
        # A base model's own end token is often not the one that its template ends a reply with.
        after = self._encoded(whole.rpartition(_MARK)[2].lstrip())
        self.end: int = after[0] if after else tokenizer.eos_token_id

    def _encoded(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def as_text(self, content: str) -> str:
        """A kernel or a log that spells a special token must not end its turn."""
        return self._special.sub(lambda found: f"{found[0][0]} {found[0][1:]}", content)

    def _rendered(self, messages: Messages, opens_reply: bool) -> str:
        turns = [{"role": role, "content": self.as_text(content)} for role, content in messages]
        try:
            return self.tokenizer.apply_chat_template(
                turns, tokenize=False, add_generation_prompt=opens_reply
            )
        except Exception as error:  # a template is a program of the model's own
            raise BadInput(f"the model's chat template refuses: {describe(error)}") from error

    def prompt(self, messages: Messages) -> list[int]:
        return self._encoded(self._rendered(messages, opens_reply=True))

    def fits(self, messages: Messages) -> bool:
        return len(self.prompt(messages)) + self._most_in_reply <= self.most

    def reply(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """With the end token. Then the characters of ``as_text(text)`` that each one covers."""
        text = self.as_text(text)
        options = {"add_special_tokens": False, "return_offsets_mapping": True, "verbose": False}
        found = self.tokenizer(text, **options)
        return [*found["input_ids"], self.end], [*found["offset_mapping"], (len(text), len(text))]

    def text(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=True)
