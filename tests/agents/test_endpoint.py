"""The endpoint and the real client against a server with scripted replies."""

import importlib
import logging
import sys
import time
import traceback

import openai._base_client
import pytest

from kernelwright.agents.chat import CapReached, EndpointError, PromptTooLong, Reply
from kernelwright.agents.endpoint import Endpoint, client
from kernelwright.agents.endpoint.keys import Key
from kernelwright.agents.settings import LLM
from kernelwright.base.errors import BadInput
from kernelwright.base.store import Store
from kernelwright.judge.workers import KEY_VARIABLES, Worker
from tests.agents.server import DROP, HANG, MODEL, Response, completion, fault, serving

OWN, SHARED = KEY_VARIABLES
SECRET = "sk-made/up+0123456789"
MOST_PROMPT = len("rulestask") + client.TEMPLATE_TOKENS
MOST = MOST_PROMPT + 50


@pytest.fixture(autouse=True)
def no_keys_and_no_backoff(monkeypatch):
    for name in KEY_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(openai._base_client, "INITIAL_RETRY_DELAY", 0)


def endpoint_of(server, **settings):
    return Endpoint(LLM(MODEL, server.url, **{"reply_tokens": 50} | settings))


def ask(endpoint, label="run/1"):
    return endpoint.ask("writer", "rules", "task", label)


def recorded(run="run"):
    return Store("").records("calls", run)


def test_a_call_is_sent_priced_and_recorded():
    with serving(["a kernel"]) as server:
        endpoint, began = endpoint_of(server, prices=(3, 15)), time.time()
        assert endpoint.ask("writer", "rules", "task", "run/1", 0.0) == ("a kernel", False, 120)
    [request], [record] = server.requests, recorded()
    assert (request.path, request.system, request.prompt) == (
        "/v1/chat/completions",
        "rules",
        "task",
    )
    assert request.body.items() >= {"model": MODEL, "max_tokens": 50, "temperature": 0}.items()
    expected = {"role": "writer", "model": MODEL, "system": "rules", "prompt": "task"}
    expected |= {"reply": "a kernel", "finish_reason": "stop", "cost": 0.0006}
    expected |= {"prompt_tokens": 100, "reply_tokens": 20, "estimated_tokens": 0}
    assert record.items() >= expected.items()
    assert began <= record["time"] < record["time"] + record["seconds"] <= time.time()
    assert endpoint.spent == (1, 120, 0.0006)


@pytest.mark.parametrize(
    ("response", "reply"),
    [
        (completion(""), Reply("", False, 120)),
        (completion(None, "length"), Reply("", True, 120)),
        (completion("def ru", "length"), Reply("def ru", True, 120)),
        (completion([{"type": "thinking"}, {"type": "text", "text": "a"}]), Reply("a", False, 120)),
        (completion("a\ud800"), Reply("a?", False, 120)),
        (Response({"choices": []}), Reply("", False, MOST)),
        (fault(400, "max_tokens or model output limit was reached"), Reply("", True, MOST)),
    ],
)
def test_odd_replies_are_replies(response, reply):
    with serving([response]) as server:
        assert ask(endpoint_of(server)) == reply


@pytest.mark.parametrize(
    ("usage", "tokens", "estimated"),
    [
        (None, MOST, MOST),
        ({"prompt_tokens": 0, "completion_tokens": 0}, MOST, MOST),
        ({"prompt_tokens": "9", "completion_tokens": None}, MOST, MOST),
        ({"prompt_tokens": 9, "completion_tokens": 1, "total_tokens": 40}, 40, 0),
    ],
)
def test_usage_is_read_on_the_safe_side(usage, tokens, estimated):
    with serving([completion("a", usage=usage)]) as server:
        assert ask(endpoint_of(server)).tokens == tokens
    assert recorded()[0]["estimated_tokens"] == estimated


def test_a_prompt_with_a_lone_surrogate_is_sent():
    with serving([lambda request: request.prompt]) as server:
        assert endpoint_of(server).ask("writer", "", "a\udcff", "run/1").text == "a?"


@pytest.mark.parametrize(
    "body", [b'{"choices": [', b"<html>\xff", [], {"choices": [1]}, {"choices": [], "error": "no"}]
)
def test_what_is_no_completion_is_an_error(body):
    with serving([Response(body)]) as server, pytest.raises(EndpointError, match="not a chat"):
        ask(endpoint_of(server))
    assert [record["outcome"] for record in recorded()] == ["failed"]


def test_a_rate_limit_is_waited_out_and_costs_nothing():
    with serving([fault(429, retry_after=0.3), fault(503), "a"]) as server:
        assert ask(endpoint_of(server)) == ("a", False, 120)
    [record] = recorded()
    assert record["requests"] == 3 and record["seconds"] >= 0.3


@pytest.mark.parametrize("lost", [HANG, DROP, Response(b"{", headers={"Content-Length": "9"})])
def test_a_lost_request_is_retried_and_counted_in_full(lost):
    with serving([lost, "a"]) as server:
        assert ask(endpoint_of(server, timeout=0.5)) == ("a", False, MOST + 120)
    assert recorded()[0]["estimated_tokens"] == MOST


@pytest.mark.parametrize(
    ("reply", "words"),
    [(fault(429, "context length a minute"), "429"), (fault(500), "500"), (HANG, "within 0.05 s")],
)
def test_retries_end_in_an_error(reply, words):
    with serving(lambda _: reply) as server, pytest.raises(EndpointError, match=words):
        ask(endpoint_of(server, timeout=0.05 if reply is HANG else 60))
    [record] = recorded()
    assert record["requests"] == client.RETRIES + 1 and words in record["error"]


def test_a_redirect_is_not_followed():
    with serving(["a"]) as other:
        moved = Response({}, 307, {"Location": f"{other.url}/chat/completions"})
        with serving([moved]) as server, pytest.raises(EndpointError, match="final url"):
            ask(endpoint_of(server))
    assert not other.requests


def test_a_local_server_is_not_reached_through_a_proxy(monkeypatch):
    with serving(["proxied"]) as proxy, serving(["direct"]) as server:
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("http_proxy", proxy.url.removesuffix("/v1"))
        assert ask(endpoint_of(server)).text == "direct"


@pytest.mark.parametrize(
    "refusal",
    [
        fault(400, "This model's maximum context length is 8192 tokens."),
        fault(400, "Your input exceeds the context window of this model."),
        fault(400, "The prompt (length 9000) is longer than the maximum model length of 8192."),
        fault(400, "request (9000 tokens) exceeds the available context size (8192 tokens)"),
        Response({"detail": "takes at most 8192, prompt and answer (`--max-model-len`)."}, 400),
        Response(b"<html>", 413),
    ],
)
def test_a_long_prompt_is_refused_once_and_for_all(refusal):
    with serving([refusal]) as server:
        for _ in range(2):
            with pytest.raises(PromptTooLong):
                ask(endpoint := endpoint_of(server, reply_tokens=8192))
    assert len(server.requests) == 1 and endpoint.spent == (1, 0, None)


def test_the_reply_gets_less_room_where_the_context_has_no_more():
    refusal = fault(400, "'max_tokens' is too large. The maximum context length is 4096 tokens")
    with serving([refusal, refusal, "a"] + [refusal] * 5) as server:
        endpoint = endpoint_of(server, reply_tokens=8192)
        assert ask(endpoint) == ("a", False, 120)
        with pytest.raises(PromptTooLong):
            ask(endpoint, "run/2")
    limits = [request.body["max_tokens"] for request in server.requests]
    assert limits == [8192, 4096, 2048, 8192, 4096, 2048, 1024, 512]


def test_the_limit_gets_its_newer_name_where_the_server_asks_for_that():
    refusal = fault(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens'.")
    with serving(["a"], lambda got: refusal if "max_tokens" in got.body else "OK") as server:
        (endpoint := endpoint_of(server)).check()
        ask(endpoint)
    assert server.requests[0].body.keys() == {"model", "messages", "max_completion_tokens"}


@pytest.mark.parametrize(
    ("cap", "amount"), [("max_tokens", 120 + MOST), ("max_cost", 140 + MOST_PROMPT + 2 * 50)]
)
@pytest.mark.parametrize(("short_by", "calls"), [(0, 2), (1, 1)])
def test_a_call_that_could_pass_a_cap_is_not_made(cap, amount, short_by, calls):
    with serving(lambda _: "a") as server, pytest.raises(CapReached):
        endpoint = endpoint_of(server, prices=(1e6, 2e6), **{cap: amount - short_by})
        for number in range(3):
            ask(endpoint, f"run/{number}")
    assert len(server.requests) == len(recorded()) == calls


def test_a_retry_that_could_pass_a_cap_is_not_made():
    with serving(lambda _: DROP) as server, pytest.raises(CapReached) as caught:
        ask(endpoint := endpoint_of(server, max_tokens=3 * MOST - 1))
    assert len(server.requests) == 2 and endpoint.spent.tokens == 2 * MOST
    assert caught.value.__context__ is None


def test_a_resumed_run_repeats_no_answered_call_and_keeps_its_spending():
    with serving([completion("a", "length"), fault(400), "b", "c"]) as server:
        first = ask(endpoint := endpoint_of(server))
        with pytest.raises(EndpointError):
            ask(endpoint, "run/2")
        again = endpoint_of(server)
        assert ask(again) == first
        assert ask(again, "run/2").text == "b"
        assert [record["outcome"] for record in recorded()] == ["answered", "failed", "answered"]

        capped = endpoint_of(server, max_tokens=MOST + 239, prices=(1e6, 1e6))
        for _ in range(2):
            capped.resume("run")
        assert capped.spent == (3, 240, 240)
        with pytest.raises(CapReached):
            ask(capped, "other/1")
        assert ask(capped) == first
    assert len(server.requests) == 3


def test_a_call_is_on_record_before_its_answer():
    """So a process that is killed meanwhile has still counted it."""
    with serving([lambda _: "{outcome} {estimated_tokens}".format(**recorded()[0])]) as server:
        assert ask(endpoint_of(server)).text == f"unfinished {MOST}"


def test_each_check_asks_and_counts(monkeypatch):
    monkeypatch.setattr(client, "progress", (said := []).append)
    with serving() as server:
        for model in (MODEL, "another"):
            (endpoint := Endpoint(LLM(model, server.url))).check()
    assert len(server.probes) == len(recorded("probe")) == 2 and endpoint.spent == (1, 120, None)
    assert said == ["the endpoint answers for another as scripted"]


@pytest.mark.parametrize(
    ("status", "advice"), [(401, f"put its key in {OWN}"), (404, "check the model's name")]
)
def test_a_check_fails_at_the_first_refusal(status, advice):
    with serving(probe=fault(status)) as server, pytest.raises(EndpointError, match=advice):
        endpoint_of(server).check()
    assert len(server.probes) == 1


def test_a_missing_server_is_an_error_and_costs_nothing():
    with serving() as server:
        endpoint = endpoint_of(server)
    with pytest.raises(EndpointError, match=f"{server.url}: the connection failed"):
        endpoint.check()
    assert endpoint.spent.tokens == 0


def test_a_missing_client_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "openai", None)
    monkeypatch.delitem(sys.modules, "kernelwright.agents.endpoint")
    with pytest.raises(BadInput, match=r"kernelwright\[agents\]"):
        importlib.import_module("kernelwright.agents.endpoint")


@pytest.mark.parametrize(
    ("url", "is_sent"),
    [
        ("https://models.invalid/v1", True),
        ("http://localhost:8000/v1", True),
        ("http://[::1]:8000/v1", True),
        ("http://models.invalid/v1", False),
        ("http://127.0.0.1.invalid/v1", False),
    ],
)
def test_only_our_own_key_may_leave_the_machine_in_clear_text(url, is_sent, monkeypatch):
    monkeypatch.setenv(SHARED, SECRET)
    assert Key(url).value == SECRET * is_sent
    assert ("without https" in Key(url).advice) != is_sent
    monkeypatch.setenv(OWN, "ours\n")
    assert Key(url).value == "ours"


@pytest.mark.parametrize("is_private", [True, False])
def test_the_clients_own_variables_follow_the_shared_key(is_private, monkeypatch):
    monkeypatch.setenv(OWN, "ours")
    monkeypatch.setenv("OPENAI_ORG_ID", SECRET)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"authorization: {SECRET}\nX-Gateway: {SECRET}")
    monkeypatch.setattr(client, "is_private", lambda _: is_private)
    with serving(["a"]) as server:
        assert ask(endpoint_of(server)).text == "a"
    headers = server.requests[0].headers
    told = {name for name, value in headers.items() if SECRET in value}
    assert told == ({"openai-organization", "x-gateway"} if is_private else set())
    assert headers["authorization"] == "Bearer ours"


def test_a_key_that_no_header_can_hold_is_refused_unquoted(monkeypatch):
    monkeypatch.setenv(OWN, f"{SECRET}\nmore")
    with pytest.raises(BadInput, match=f"^{OWN} holds a character that no key has$"):
        Key("http://localhost/v1")


def test_a_placeholder_key_rewrites_no_kernel(monkeypatch):
    monkeypatch.setenv(SHARED, "EMPTY")
    with serving(["EMPTY = -1"]) as server:
        assert ask(endpoint_of(server)).text == "EMPTY = -1"


@pytest.mark.parametrize("variable", KEY_VARIABLES)
def test_an_echoed_key_reaches_no_reply_error_log_or_store(variable, monkeypatch, capfd):
    echoes = [
        fault(401, f"wrong key {SECRET}"),
        fault(400, "." * (client.MOST_QUOTED - 10) + SECRET),
        fault(400, f"context length of {SECRET}"),
        Response(b'{"sent": "%s"}' % SECRET.replace("/", "\\/").encode()),
    ]
    log = logging.getLogger("openai")
    monkeypatch.setattr(log, "handlers", [logging.StreamHandler()])
    log.setLevel(logging.DEBUG)
    monkeypatch.setenv(variable, SECRET)
    with serving([completion(f"use {SECRET}", SECRET), *echoes]) as server:
        endpoint = endpoint_of(server)
        monkeypatch.delenv(variable)
        shown = [endpoint.ask("writer", SECRET, SECRET, "run/reply").text, repr(vars(endpoint))]
        for number in range(len(echoes)):
            with pytest.raises((EndpointError, PromptTooLong)) as caught:
                ask(endpoint, f"run/{number}")
            assert caught.value.__context__ is None
            shown += traceback.format_exception(caught.value)
    log.setLevel(logging.NOTSET)
    assert {each.headers["authorization"] for each in server.requests} == {f"Bearer {SECRET}"}
    logged, stored = capfd.readouterr().err, Store("").path.read_bytes().decode("latin-1")
    assert shown[0] == "use [key]" and "HTTP" in logged and "wrong key [key]" in stored
    assert "sk-made" not in "".join([*shown, logged, stored, server.requests[0].prompt])


def test_a_worker_has_no_key(monkeypatch):
    for name in (*KEY_VARIABLES, "NO_KEY"):
        monkeypatch.setenv(name, SECRET)
    worker = Worker("os")
    try:
        seen = [worker.call("getenv", 60, key=name) for name in (*KEY_VARIABLES, "NO_KEY")]
    finally:
        worker.stop()
    assert seen == [None, None, SECRET]
