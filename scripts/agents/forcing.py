"""A proxy that makes a model too small to choose a call write it anyway.

It only dictates the model's text. The agent's messages and tools, and the server's answers, pass unchanged.
"""

import http.client
import json
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

Json = dict[str, Any]
ANSWER = "The sum is done"
CALL_TOKEN = "2035"  # the tiny model's <tool_call>. A regex holds only text, so the tag must be spelt out


def objects_in(value: object) -> Iterator[Json]:
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from objects_in(inner)


def results_in(body: Json) -> list[str]:
    kinds = ("function_call_output", "custom_tool_call_output", "tool_result")
    return [
        json.dumps(item.get("output") or item.get("content")) for item in objects_in(body) if item.get("type") in kinds
    ]


def call_text(name: str, arguments: Json) -> str:
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def dictating(text: str) -> Json:
    """The sampling options that leave the model nothing else to write."""
    return {"regex": "".join(f"\\x{{{ord(character):x}}}" for character in text), "logit_bias": {CALL_TOKEN: -100}}


def constrained(body: Json, name: str, arguments: Json) -> Json:
    """A request whose reply is the call, or once there is a result, the answer."""
    text = ANSWER if results_in(body) else call_text(name, arguments)
    return body | dictating(text) | {"chat_template_kwargs": {"enable_thinking": False}}


@contextmanager
def forcing(port: int, server_port: int, name: str, arguments: Json) -> Iterator[list[str]]:
    """Listens on `port`. Gives a list, which grows by each result of a tool that the agent sends."""
    results: list[str] = []

    class Proxy(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            results.extend(results_in(body))
            with closing(http.client.HTTPConnection("127.0.0.1", server_port)) as server:
                server.request("POST", self.path, json.dumps(constrained(body, name, arguments)))
                answer = server.getresponse()
                self.send_response(answer.status)
                self.send_header("Content-Type", answer.headers["Content-Type"])
                self.end_headers()
                while data := answer.read1():
                    self.wfile.write(data)

        def log_message(self, *_: object) -> None:
            pass  # the server logs each request

    with ThreadingHTTPServer(("127.0.0.1", port), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever).start()
        try:
            yield results
        finally:
            proxy.shutdown()
