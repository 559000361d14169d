"""A chat with one model at one address, through the official client."""

from typing import Any

import httpx2
import openai

from kernelwright.agents.chat import EndpointError, PromptTooLong, Reply
from kernelwright.agents.endpoint.account import Account, Call, Spent, Tokens
from kernelwright.agents.endpoint.keys import Key, is_loopback, is_private
from kernelwright.agents.endpoint.responses import Answer, Refusal, answer_in, refusal_in
from kernelwright.agents.settings import LLM
from kernelwright.base.progress import progress

RETRIES, PROBE_RETRIES = 5, 1
CONNECT_SECONDS = 10.0
PROBE, PROBE_TOKENS = "Reply with OK.", 16
TEMPLATE_TOKENS = 256  # allowed for what a server's chat template adds to a prompt
LEAST_REPLY_TOKENS = 512  # fewer would hold no kernel
MOST_QUOTED = 400
_OWN_HEADERS = ("accept", "authorization", "content-", "host", "user-agent", "x-stainless-")


def _most_tokens(call: Call) -> Tokens:
    """The tokenizer is unknown, but no token is shorter than a byte."""
    return Tokens(len((call.system + call.prompt).encode()) + TEMPLATE_TOKENS, call.reply_limit)


def _refusal(response: httpx2.Response) -> Refusal:
    return refusal_in(response.status_code, response.read().decode(errors="replace"))


class _MeteredHttp(openai.DefaultHttpxClient):
    """Sees each of the client's retries: a request that timed out may be billed all the same."""

    def __init__(self, url: str, account: Account, call: Call) -> None:
        # A proxy from the environment would get a local server's key in clear text.
        super().__init__(follow_redirects=False, trust_env=not is_loopback(url))
        self.account, self.call, self._is_private = account, call, is_private(url)

    def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        # The client adds headers from the environment, which were set for another endpoint.
        for name in [] if self._is_private else [*request.headers]:
            if not name.startswith(_OWN_HEADERS):
                del request.headers[name]
        most, nothing = _most_tokens(self.call), Tokens(0, 0)
        self.account.reserve(self.call, most)
        try:
            response = super().send(request, **options)
        except (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError):
            self.account.correct(self.call, most, nothing)
            raise
        if not (response.is_success or _refusal(response).ran_out_thinking):
            self.account.correct(self.call, most, nothing)
        return response


class Endpoint:
    """For one thread at a time."""

    def __init__(self, llm: LLM) -> None:
        self.llm, self._url = llm, str(llm.url)
        self._key, self._account = Key(self._url), Account(llm)
        # Servers that lack max_completion_tokens ignore it, which would void the caps. Those that
        # have dropped this one say so.
        self._limit_name = "max_tokens"

    @property
    def spent(self) -> Spent:
        """With the earlier calls of the runs that were resumed."""
        return self._account.spent

    def resume(self, run: str) -> None:
        """From now on, what ``run`` has spent before counts against the caps."""
        self._account.resume(run)

    def check(self) -> None:
        """A short chat, since /models may be absent, need no key, or list other names."""
        call = Call("probe/", "probe", self.llm.model, "", PROBE, None, PROBE_TOKENS)
        self._make(call, PROBE_RETRIES)
        if call.outcome != "answered":
            raise EndpointError(call.error)
        if call.answered_by not in ("", call.model):
            progress(f"the endpoint answers for {call.model} as {call.answered_by}")

    def ask(
        self, role: str, system: str, prompt: str, label: str, temperature: float | None = None
    ) -> Reply:
        self.resume(label.partition("/")[0])
        if not (call := self._account.settled(label)):
            texts = self._key.cleaned(system), self._key.cleaned(prompt)
            call = Call(label, role, self.llm.model, *texts, temperature, self.llm.reply_tokens)
            self._make(call, RETRIES)
        if call.outcome != "answered":
            raise (PromptTooLong if call.outcome == "too_long" else EndpointError)(call.error)
        return Reply(call.reply, call.finish_reason == "length", call.tokens)

    def _make(self, call: Call, retries: int) -> None:
        while isinstance(found := self._request(call, retries), Refusal):
            if found.wants_newer_limit and self._limit_name == "max_tokens":
                self._limit_name = "max_completion_tokens"
            elif found.wants_lower_limit and call.reply_limit >= 2 * LEAST_REPLY_TOKENS:
                call.reply_limit //= 2
            else:
                call.outcome = "too_long" if found.is_too_long else "failed"
                call.error = self._explained(found, call.requests)
                return self._account.keep(call)
        call.outcome = "answered"
        texts = found.text, found.finish_reason, found.model
        call.reply, call.finish_reason, call.answered_by = map(self._key.cleaned, texts)
        if found.usage:
            self._account.correct(call, _most_tokens(call), found.usage)
        self._account.keep(call)

    def _request(self, call: Call, retries: int) -> Answer | Refusal:
        """The client's errors hold the request with its key, so none leaves, even as a cause."""
        texts = {"system": call.system, "user": call.prompt}
        body: dict[str, Any] = {"model": call.model, self._limit_name: call.reply_limit}
        body["messages"] = [{"role": role, "content": text} for role, text in texts.items() if text]
        body |= {} if call.temperature is None else {"temperature": call.temperature}
        seconds, key = self.llm.timeout, self._key.value or "none"
        try:
            with openai.OpenAI(
                api_key=key,  # or the client would look for one itself
                default_headers={"Authorization": f"Bearer {key}"},  # over OPENAI_CUSTOM_HEADERS
                base_url=self._url,
                timeout=openai.Timeout(seconds, connect=min(seconds, CONNECT_SECONDS)),
                max_retries=retries,
                http_client=_MeteredHttp(self._url, self._account, call),
            ) as client:
                response = client.chat.completions.with_raw_response.create(**body)
                return answer_in(response.status_code, response.text)
        except openai.APIStatusError as error:
            found = _refusal(error.response)
            return Answer("", "length", "", None) if found.ran_out_thinking else found
        except openai.APITimeoutError:
            return Refusal(None, f"no answer within {seconds:g} s")
        except openai.APIConnectionError as error:
            return Refusal(None, f"the connection failed ({error.__cause__})")

    def _explained(self, refusal: Refusal, requests: int) -> str:
        status = refusal.status or 0
        said = " ".join(self._key.cleaned(refusal.text).split())[:MOST_QUOTED]
        parts = [f"status {status}"] * bool(status) + [said] * bool(said)
        message = f"{self.llm.model} at {self._url}: {', '.join(parts)}"
        message += f" (after {requests} requests)" * (requests > 1)
        if status in (401, 403):
            message += f"; {self._key.advice}"
        elif status == 404:
            message += "; check the model's name, and the url, which often ends in /v1"
        elif 300 <= status < 400:
            message += "; redirects are not followed, so give the final url"
        return self._key.cleaned(message)
