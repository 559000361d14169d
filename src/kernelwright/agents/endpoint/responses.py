"""What a server's response means. No field of one can be relied on."""

import json
import re
from typing import Any, NamedTuple

from kernelwright.agents.endpoint.account import Tokens

_TOO_LONG = (
    r"context[ _](length|size|window|limit)"  # OpenAI, vLLM, llama.cpp
    r"|max(imum)?[ _-]model[ _-]len"  # vLLM, transformers
    r"|(prompt|input) is too long|`inputs` (tokens \+|must have less)"  # Anthropic, TGI
)
_NAMES_THE_LIMIT = r"max_(completion_|new_)?tokens|in the completion|output tokens"


class Answer(NamedTuple):
    text: str
    finish_reason: str
    model: str
    usage: Tokens | None


class Refusal(NamedTuple):
    status: int | None  # None if no response came
    text: str

    def _says(self, pattern: str) -> bool:
        # Rate limits speak of tokens too, and a shorter prompt cures neither them nor a bad key.
        is_of_request = self.status not in (None, 401, 403, 404, 429)
        return is_of_request and re.search(pattern, self.text, re.IGNORECASE) is not None

    @property
    def is_too_long(self) -> bool:
        return self.status == 413 or self._says(_TOO_LONG)

    @property
    def wants_newer_limit(self) -> bool:
        return self._says(r"(unsupported|not supported).*max_completion_tokens")

    @property
    def wants_lower_limit(self) -> bool:
        return (self.is_too_long or self._says("too large")) and self._says(_NAMES_THE_LIMIT)

    @property
    def ran_out_thinking(self) -> bool:
        """OpenAI's reasoning models may report a cut-off as an error."""
        return self._says("model output limit was reached")


def _parsed(body: str) -> Any:
    try:
        return json.loads(body)
    except (ValueError, RecursionError):
        return None


def refusal_in(status: int, body: str) -> Refusal:
    match _parsed(body):
        case {"error": {"message": str(text)}} | {"error": str(text)} | {"detail": str(text)}:
            return Refusal(status, text)
    return Refusal(status, body)


def _usage(found: object) -> Tokens | None:
    match found:
        case {"prompt_tokens": int(prompt), "completion_tokens": int(reply), **more}:
            # Some count hidden reasoning only in the total. Others fill every field with zero.
            total = more.get("total_tokens")
            reply = max(reply, total - prompt) if isinstance(total, int) else reply
            return Tokens(prompt, reply) if prompt > 0 and reply >= 0 else None
    return None


def _text(content: object) -> str:
    match content:
        case str(text) | {"type": "text", "text": str(text)}:
            return text
        case list(parts):
            return "".join(map(_text, parts))
    return ""


def answer_in(status: int, body: str) -> Answer | Refusal:
    """A gateway may send an error, or a page of its own, with a status of success."""
    match whole := _parsed(body):
        case {"choices": [{"message": dict(message)} as choice, *_]}:
            text, finish_reason = _text(message.get("content")), choice.get("finish_reason")
        case {"choices": []} if not whole.get("error"):  # as after a content filter
            text, finish_reason = "", None
        case _:
            return Refusal(status, f"not a chat completion: {refusal_in(status, body).text}")
    return Answer(text, _text(finish_reason), _text(whole.get("model")), _usage(whole.get("usage")))
