"""A scripted OpenAI-compatible server on loopback. No reply here is a real model's."""

import json
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

MODEL = "scripted"
USAGE = {"prompt_tokens": 100, "completion_tokens": 20}
HANG, DROP = object(), object()  # no answer until the server ends; a closed connection


@dataclass(frozen=True)
class Response:
    body: object  # bytes go as they are, and the rest as JSON
    status: int = 200
    headers: dict = field(default_factory=dict)


@dataclass(frozen=True)
class Request:
    path: str
    headers: dict  # with names in lower case
    body: dict

    @property
    def system(self):
        return "".join(m["content"] for m in self.body["messages"] if m["role"] == "system")

    @property
    def prompt(self):
        return self.body["messages"][-1]["content"]


def completion(content, finish_reason="stop", usage=USAGE):
    choice = {"message": {"role": "assistant", "content": content}, "finish_reason": finish_reason}
    return Response({"model": MODEL, "choices": [choice], "usage": usage})


def fault(status, message="a scripted fault", retry_after=0.001):
    return Response({"error": {"message": message}}, status, {"Retry-After": str(retry_after)})


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        headers = {name.lower(): value for name, value in self.headers.items()}
        reply = self.server.reply_to(Request(self.path, headers, body))
        if reply is HANG:
            self.server.ended.wait()
        elif reply is not DROP:
            self._send(completion(reply) if isinstance(reply, str) else reply)

    def _send(self, response):
        body = response.body
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        usual = {"Content-Type": "application/json", "Content-Length": str(len(data))}
        with suppress(ConnectionError):  # the client has given up
            self.send_response(response.status)
            for name, value in (usual | response.headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(data)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    def __init__(self, replies, probe):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.requests, self.probes, self.ended = [], [], threading.Event()
        self._replies, self._probe = replies if callable(replies) else iter(replies), probe

    def reply_to(self, request):
        from kernelwright.agents.endpoint.client import PROBE  # which needs the extra

        if request.prompt == PROBE:
            self.probes.append(request)
            reply = self._probe
        else:
            self.requests.append(request)
            spent = fault(400, "the script has no more replies")
            reply = self._replies if callable(self._replies) else next(self._replies, spent)
        return reply(request) if callable(reply) else reply


@contextmanager
def serving(replies=(), probe="OK"):
    """``replies`` go to the requests in turn, or are one function for all of them.

    Each is a text, a Response, HANG, DROP, or a function of the Request that gives one of those.
    ``Endpoint.check`` gets ``probe``, and is kept in ``probes`` and not in ``requests``.
    """
    pytest.importorskip("openai")
    with Server(replies, probe) as server:
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield server
        finally:
            server.ended.set()
            server.shutdown()
