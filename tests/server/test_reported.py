"""Requests that once failed. The fixtures' README explains a case's fields."""

import copy
import json
import re
from contextlib import ExitStack

import pytest

from outrider.loading import ModelFiles, Progress
from outrider.options import EngineOptions
from outrider.service import Service
from tests.server.running import serving
from tests.support import FIXTURES, TINY

CASES = [json.loads(line) for line in (FIXTURES / "reported-requests.jsonl").read_text().splitlines()]
TOOL_CALL_TOKEN = "2035"


@pytest.fixture(scope="module")
def server_with(tmp_path_factory):
    """Gives the server that has a template, or with None the model's own."""
    servers = {}

    def find(template):
        if template not in servers:
            file = None
            if template:
                file = tmp_path_factory.mktemp("template") / "chat.jinja"
                file.write_text(template)
            options = EngineOptions(threads=1, max_context=2048)
            service = stack.enter_context(Service(ModelFiles(TINY, file), options, Progress(False)))
            servers[template] = stack.enter_context(serving(service))
        return servers[template]

    with ExitStack() as stack:
        yield find


def text_of(response):
    match response.json():
        case {"content": blocks}:
            return "".join(block.get("text", "") for block in blocks)
        case {"choices": [{"text": text} | {"message": {"content": text}}]}:
            return text or ""
    pytest.fail(response.text)


def calls_of(response):
    functions = [call["function"] for call in response.json()["choices"][0]["message"].get("tool_calls", [])]
    return [[function["name"], json.loads(function["arguments"])] for function in functions]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_a_reported_request(server_with, case):
    def post(body):
        return server_with(case.get("template")).http.post(case["route"], json=body)

    body, expect = copy.deepcopy(case["body"]), case["expect"]
    if "says" in case:  # with its token banned, the opening tag is spelt out, as a regex needs
        regex = "".join(f"\\x{{{ord(character):x}}}" for character in case["says"])
        body |= {"regex": regex, "logit_bias": {TOOL_CALL_TOKEN: -100}, "reasoning_effort": "none"}
    if "repeat" in case:
        body["messages"][0]["content"] *= case["repeat"]
    for earlier in case.get("before", []):
        post(earlier)
    response = post(body)
    assert response.status_code == expect.get("status", 200), response.text
    for pattern in expect.get("matches", []):
        assert re.search(pattern, response.text)
    if "calls" in expect:  # as JSON, in which 1 is not true
        assert json.dumps(calls_of(response), sort_keys=True) == json.dumps(expect["calls"], sort_keys=True)
    if "text" in expect:
        assert re.fullmatch(expect["text"], text_of(response), re.DOTALL)
    if "same_as" in expect:
        assert text_of(post(body | expect["same_as"])) == text_of(response)
    if expect.get("varies"):
        assert text_of(post(body)) != text_of(response)
