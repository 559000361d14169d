"""What the loop needs of a language model."""

from typing import NamedTuple, Protocol

from kernelwright.base.errors import KernelwrightError


class Reply(NamedTuple):
    text: str  # perhaps empty
    is_cut_off: bool = False
    tokens: int = 0  # with the prompt's


def after_reasoning(text: str) -> str:
    return text.rpartition("</think>")[2]


class EndpointError(KernelwrightError):
    """The endpoint is missing, refuses, or has failed every retry."""


class CapReached(KernelwrightError):
    """Another call could pass the cap on tokens or on cost."""


class PromptTooLong(KernelwrightError):
    """For this model's context. A shorter prompt may do."""


class Chat(Protocol):
    def ask(
        self, role: str, system: str, prompt: str, label: str, temperature: float | None = None
    ) -> Reply:
        """``label`` is unique to this call within its run: asked again, its record answers.

        ``role`` is such as writer or analyst. No ``temperature`` leaves it to the endpoint.
        """
