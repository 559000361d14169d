"""Turns tokens into text as they come, at a cost that does not grow with their number."""

from collections.abc import Sequence
from typing import Any

BROKEN = "\N{REPLACEMENT CHARACTER}"  # how the first bytes of a character decode
CHARACTER_TOKENS = 4  # at most, one for each of its bytes


class Speller:
    """Gives the text that each token adds to the prompt's. Special tokens add none.

    SentencePiece drops the space that begins a text, so tokens are decoded after an anchor: any
    earlier token that is whole characters.
    """

    def __init__(self, tokenizer: Any, prompt: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._anchor: list[int] = []
        self._pending: list[int] = []  # tokens whose text ends within a character
        for token in prompt:
            self._try_anchor(token)
        self._given = self._anchor_length = len(self._decoded(self._anchor))

    def _decoded(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(
            tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )

    def _sample(self, token: int) -> str:
        return self._decoded([token, token])  # a lone space would vanish

    def _try_anchor(self, token: int) -> None:
        if not self._anchor and (text := self._sample(token)) and BROKEN not in text:
            self._anchor, self._anchor_length = [token], len(self._decoded([token]))

    def add(self, token: int) -> str:
        if not self._sample(token):
            return ""
        self._pending.append(token)
        text, given = self._decoded(self._anchor + self._pending), self._given
        if not text.endswith(BROKEN):
            self._try_anchor(token)
            self._pending, self._given = [], self._anchor_length
            return text[given:]
        if len(self._pending) < 2 * CHARACTER_TOKENS:
            return ""
        # Tokens may straddle characters without end, but only the last character is still open.
        del self._pending[:-CHARACTER_TOKENS]
        self._given = len(self._decoded(self._anchor + self._pending)) - 1
        return text[given:-1]

    def rest(self) -> str:
        """What is left when no token follows."""
        return self._decoded(self._anchor + self._pending)[self._given :]


class StopFilter:
    """Passes text up to the first stop string, and holds back whatever may begin one."""

    def __init__(self, strings: Sequence[str]) -> None:
        self._strings, self._held = strings, ""
        self.has_stopped = False

    def add(self, piece: str, is_last: bool = False) -> str:
        text = self._held + piece
        if found := [at for string in self._strings if (at := text.find(string)) >= 0]:
            self.has_stopped = True
            return text[: min(found)]
        safe = 0
        while safe < len(text) and (is_last or not self._may_begin_one(text[safe:])):
            safe += 1
        self._held = text[safe:]
        return text[:safe]

    def _may_begin_one(self, text: str) -> bool:
        return any(string.startswith(text) for string in self._strings)
