"""From a text, a chat or token ids to the ids that are prefilled."""

from collections.abc import Mapping, Sequence
from typing import Any

from kernelwright.base.errors import BadInput
from kernelwright.decode.checkpoint import Checkpoint
from kernelwright.decode.sampling.settings import check_integer
from kernelwright.judge.problem import blamed_on_user

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]


def tokens_of(
    checkpoint: Checkpoint, prompt: Prompt, chat: bool | None, system: str | None
) -> list[int]:
    if not isinstance(prompt, str | list | tuple):
        kinds = "text, a list of token ids or a list of messages"
        raise BadInput(f"the prompt must be {kinds}, not a {type(prompt).__name__}")
    if not (chat is None or isinstance(chat, bool)):
        raise BadInput(f"chat must be True or False, not {chat!r}")
    if not (system is None or isinstance(system, str)):
        raise BadInput(f"system must be text, not {system!r}")
    has_messages = any(isinstance(each, Mapping) for each in prompt[:1])
    if chat or system is not None or has_messages:
        if chat is False:
            raise BadInput("messages need the chat template, which chat=False forbids")
        tokens = _chat_tokens(checkpoint.tokenizer_for("a chat"), _messages(prompt, system))
    elif isinstance(prompt, str):
        tokens = _encoded(checkpoint.tokenizer_for("a prompt of text"), prompt, adds_marks=True)
    else:
        tokens = [*prompt]
    if not tokens:
        raise BadInput("the prompt is empty")
    for token in tokens:
        check_integer("each token of the prompt", token, 0, checkpoint.config.vocab_size - 1)
    return tokens


def _messages(prompt: Prompt, system: str | None) -> list[Any]:
    messages: list[Any] = (
        [{"role": "user", "content": prompt}] if isinstance(prompt, str) else [*prompt]
    )
    if not messages or not all(isinstance(each, Mapping) and "role" in each for each in messages):
        raise BadInput("a chat must be a text, or messages that each have a role")
    # A template would render a missing text as an empty one. A call of a tool has none.
    if not all("content" in each or "tool_calls" in each for each in messages):
        raise BadInput("each message needs a content")
    if system is None:
        return messages
    if messages[0]["role"] == "system":
        raise BadInput("the chat has a system message already")
    return [{"role": "system", "content": system}, *messages]


def _chat_tokens(tokenizer: Any, messages: list[Any]) -> list[int]:
    if not tokenizer.chat_template:
        raise BadInput("the tokenizer has no chat template; give plain text, or use a chat model")
    with blamed_on_user("the chat template"):
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return _encoded(tokenizer, text, adds_marks=False)  # the template has written its own


def _encoded(tokenizer: Any, text: str, adds_marks: bool) -> list[Any]:
    with blamed_on_user("encoding the prompt"):
        return tokenizer.encode(text, add_special_tokens=adds_marks, verbose=False)
