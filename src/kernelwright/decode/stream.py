"""One call's tokens and text, from its prefill to whatever ends it."""

from collections.abc import Iterator
from dataclasses import dataclass

from kernelwright.base.errors import KernelwrightError
from kernelwright.decode.request import Request
from kernelwright.decode.runner import Runner
from kernelwright.decode.text import Speller, StopFilter


@dataclass(frozen=True)
class Generation:
    """What a call of ``generate`` gave."""

    text: str  # without the prompt, special tokens, and the token or string that ended it
    tokens: list[int]  # the new ones, up to and with the one that ended it
    prompt_tokens: int
    finish_reason: str  # "stop_token", "stop_string" or "length"
    prefill_seconds: float
    ms_per_token: float
    runtime: str  # "persistent", "graph" or "cpu"
    seed: int


class Stream(Iterator[str]):
    """Pieces of text, none of them empty. The prompt is prefilled when this is made."""

    def __init__(self, runner: Runner, request: Request) -> None:
        tokenizer = runner.checkpoint.tokenizer
        self._speller = None if tokenizer is None else Speller(tokenizer, request.prompt)
        self._stops = StopFilter(request.stop_strings)
        self._runner, self._request, self._started = runner, request, runner.start(request)
        self._tokens: list[int] = []
        self._pieces: list[str] = []
        self._reason = ""
        self._is_sound = True

    def __next__(self) -> str:
        with self._runner.lock:
            while not self._reason:
                if not self._is_sound:  # a token may be lost, so the text would be another
                    raise KernelwrightError("this stream has ended, by an error or an interrupt")
                self._is_sound = False
                piece = self._advance()
                self._is_sound = True
                if piece:
                    self._pieces.append(piece)
                    return piece
        raise StopIteration

    def _advance(self) -> str:
        self._tokens.append(token := self._started.steps.next_token())
        is_stop = token in self._request.stop_tokens
        is_last = is_stop or len(self._tokens) == self._request.new_tokens
        piece = ""
        if self._speller:
            piece = "" if is_stop else self._speller.add(token)
            piece = self._stops.add(piece + self._speller.rest() if is_last else piece, is_last)
        if self._stops.has_stopped:
            self._reason = "stop_string"
        elif is_last:
            self._reason = "stop_token" if is_stop else "length"
        if self._reason:
            self._started.steps.close()
        return piece

    def finished(self) -> Generation:
        """Generates whatever is left."""
        for _ in self:
            pass
        return Generation(
            text="".join(self._pieces),
            tokens=self._tokens,
            prompt_tokens=len(self._request.prompt),
            finish_reason=self._reason,
            prefill_seconds=self._started.prefill_seconds,
            ms_per_token=1e3 * self._started.steps.seconds_each,
            runtime=self._started.runtime,
            seed=self._request.seed,
        )
