"""Each gets a 4xx that names its cause, in its API's shape."""

import json
import pickle
import re

import anthropic
import openai
import pytest

from outrider.errors import ContextError
from outrider.server.failures import Failure
from tests.server.running import WEATHER, events, serving, user
from tests.support.systems import MOST_LEVELS

CHAT, TEXT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
VALID = {
    CHAT: {"messages": user("Hi"), "max_tokens": 1},
    TEXT: {"prompt": "Hi", "max_tokens": 1},
    RESPONSES: {"input": "Hi", "max_output_tokens": 1},
    MESSAGES: {"messages": user("Hi"), "max_tokens": 1},
    "/tokenize": {"prompt": "Hi"},
    "/detokenize": {"tokens": [1]},
}
BAD_SCHEMA = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "strnig"}}}
TOOLS = [{"type": "function", "function": WEATHER}]
CALL = {"type": "tool_use", "id": "toolu_1", "name": "f", "input": {}}
RESULT = {"type": "tool_result", "tool_use_id": "toolu_1"}
DEEP = json.loads('{"a":' * (MOST_LEVELS + 2) + "1" + "}" * (MOST_LEVELS + 2))


def message_of(response, status=400):
    assert response.status_code == status, response.text
    return response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("route", "change", "cause"),
    [
        (CHAT, {"messages": []}, "messages must not be empty"),
        (CHAT, {"messages": None}, "messages is required"),
        (CHAT, {"messages": "Hi"}, "messages must be a list, not 'Hi'"),
        (CHAT, {"messages": ["Hi"]}, "messages[0] must be an object"),
        (CHAT, {"messages": [{"content": "Hi"}]}, "messages[0].role is required"),
        (CHAT, {"messages": [{"role": "usr", "content": "Hi"}]}, "messages[0].role must be 'system'"),
        (CHAT, {"messages": [{"role": "user"}]}, "messages[0].content is required"),
        (CHAT, {"messages": user(5)}, "messages[0].content must be a string"),
        (CHAT, {"messages": user([{"type": "image_url"}])}, "messages[0].content[0].image_url is required"),
        (CHAT, {"messages": user([{"type": "image_url", "image_url": "data:"}])}, "cannot see images"),
        (CHAT, {"messages": user([{"type": "input_audio"}])}, "messages[0].content[0] has type 'input_audio'"),
        (CHAT, {"messages": user([{"type": "text", "text": 5}])}, "messages[0].content[0].text must be a string"),
        (CHAT, {"tools": [{"type": "function"}]}, "tools[0].function is required"),
        (CHAT, {"tools": [{"type": "function", "function": {}}]}, "tools[0].function.name is required"),
        (CHAT, {"tools": [{"type": "custom"}]}, "tools[0].type must be 'function', not 'custom'"),
        (CHAT, {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "nope"}}}, "nope"),
        (CHAT, {"tools": TOOLS, "tool_choice": {"type": "function", "function": {}}}, "tool_choice.function.name is"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"top_p": 7}, "top_p must be"),
        (CHAT, {"temperature": "0.5"}, "temperature must be a number"),
        (CHAT, {"max_tokens": 0}, "max_tokens must be greater than or equal to 1, not 0."),
        (CHAT, {"stream": "yes"}, "stream must be a boolean, not 'yes'."),
        (CHAT, {"json_schema": []}, "json_schema must be an object, not []."),
        (CHAT, {"max_tokens": True}, "max_tokens must be an integer"),
        (CHAT, {"n": 10**9}, "n must be less than or equal to 128"),
        (CHAT, {"seed": 2**70}, "seed must be"),
        (CHAT, {"logprobs": True, "top_logprobs": 10**6}, "top_logprobs must be"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs needs logprobs"),
        (CHAT, {"logit_bias": {"99999": 1}}, "logit_bias"),
        (CHAT, {"logit_bias": dict.fromkeys(range(1025), 1)}, "logit_bias is too long: its limit is 1024"),
        (CHAT, {"stop": ["a"] * 1000}, "stop is too long"),
        (CHAT, {"response_format": BAD_SCHEMA}, "strnig"),
        (CHAT, {"response_format": BAD_SCHEMA, "stream": True}, "strnig"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "response_format.json_schema is required"),
        (CHAT, {"response_format": {"type": "yaml"}}, "response_format has type 'yaml'"),
        (CHAT, {"regex": "("}, "regex"),
        (CHAT, {"functions": [WEATHER]}, "functions is not supported. Use tools."),
        (CHAT, {"guided_json": {}}, "guided_json is not supported"),
        (CHAT, {"modalities": ["audio"]}, "modalities[0] must be 'text'"),
        (CHAT, {"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs may not set messages"),
        (CHAT, {"chat_template_kwargs": DEEP}, f"chat_template_kwargs.a is nested more than {MOST_LEVELS}"),
        (
            MESSAGES,
            {"tools": [{"name": "f", "input_schema": DEEP}]},
            f"tools[0].function is nested more than {MOST_LEVELS}",
        ),
        (RESPONSES, {"input": [{"type": "reasoning", "summary": []}]}, "messages is empty"),
        (TEXT, {"prompt": ""}, "prompt is empty"),
        (TEXT, {"prompt": []}, "prompt must not be empty"),
        (TEXT, {"prompt": [10**6]}, "out of range"),
        (TEXT, {"prompt": ["a"] * 100, "n": 2}, "over 128 choices"),
        (CHAT, {"echo": True}, "echo is not supported"),
        (TEXT, {"max_tokens": 0}, "unless echo or prompt_logprobs is given"),
        (TEXT, {"prompt_logprobs": 21}, "prompt_logprobs must be less than or equal to 20"),
        (TEXT, {"best_of": 3}, "best_of is not supported"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id is not supported"),
        (RESPONSES, {"input": user([{"type": "input_image"}])}, "input[0].content[0].image_url is required"),
        (RESPONSES, {"input": user([{"type": "input_file"}])}, "input[0].content[0] has type 'input_file'"),
        (RESPONSES, {"input": [{"type": "item_reference"}]}, "input[0] has type 'item_reference'"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "tools[0] has type 'web_search'"),
        (RESPONSES, {"tools": [{"type": "custom", "name": "f", "format": {"type": "grammar"}}]}, "format.syntax is"),
        (RESPONSES, {"continue_final_message": True}, "only if it is the assistant's"),
        (CHAT, {"add_generation_prompt": False}, "only with continue_final_message"),
        (MESSAGES, {"messages": user([{"type": "document", "source": {"type": "url"}}])}, "has type 'document'"),
        (MESSAGES, {"messages": user([RESULT, {"type": "image"}])}, "messages[0].content[1].source is required"),
        (MESSAGES, {"thread": {"type": "continue", "previous_message_id": "msg_1"}}, "previous_message_id is not"),
        (MESSAGES, {"max_tokens": None}, "max_tokens is required"),
        (
            MESSAGES,
            {"messages": user([{"type": "image", "source": {"type": "url"}}])},
            "source has type 'url', which is not supported",
        ),
        (MESSAGES, {"messages": user([{"type": "thinking"}])}, "role must be assistant"),
        (MESSAGES, {"messages": [*user("Hi"), {"role": "assistant", "content": [CALL]}]}, "its tool_result"),
        (MESSAGES, {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "bash_20250124"),
        (MESSAGES, {"tool_choice": {"type": "tool"}}, "tool_choice.name is required"),
        ("/tokenize", {"prompt": None}, "either prompt or messages"),
        ("/detokenize", {"tokens": [-1]}, "out of range"),
    ],
)
def test_a_bad_field(server, route, change, cause):
    assert cause in message_of(server.http.post(route, json=VALID[route] | change))


@pytest.mark.parametrize("route", VALID)
def test_a_bad_body(server, route):
    as_saved = json.dumps(VALID[route]).encode("utf-8-sig")  # and with no content type, as from `curl -d @FILE`
    assert server.http.post(route, content=as_saved).status_code == 200
    for body, cause in [
        (b"", "body is required"),
        (b"{", "not valid JSON"),
        (b"[]", "body must be an object"),
        (b'{"a": NaN}', "not valid JSON"),
        (b'{"a": "\xff"}', "UTF-8"),
        (rb'{"a": "\ud800"}', "lone surrogate"),
        (rb'{"a": "\udc00 "}', "lone surrogate"),
        (b"[" * 100_000, "nested more than"),
        (b'{"a": %s}' % (b"9" * 100_000), "number out of range"),
    ]:
        assert cause in message_of(server.http.post(route, content=body)), body[:20]


def test_a_large_body(service):
    with serving(service, max_body="1KiB") as server:
        assert "--max-body is 1.0 KiB" in message_of(server.http.post(CHAT, content=b" " * 2000), 413)
        assert "--max-body" in message_of(server.http.post(CHAT, content=iter([b" " * 600] * 4)), 413)


def test_a_body_of_countless_parts(server):
    assert "more than 100,000" in message_of(server.http.post(CHAT, json={"messages": user("") * 50_000}), 413)


@pytest.mark.parametrize(("size", "role"), [(40_000, "user"), (2_000_000, "user"), (2_000_000, "assistant")])
def test_a_long_prompt_gives_both_counts(server, size, role):
    messages = [*user("Hi"), {"role": role, "content": "7 " * size}, *user("Go on")]
    with pytest.raises(openai.BadRequestError, match=r"has (over )?\d+ tokens.* context of 32768") as refusal:
        server.openai.chat.completions.create(model="any", messages=messages, stream=True)
    assert refusal.value.code == "context_length_exceeded"
    assert "This model's maximum context length is 32768 tokens" in refusal.value.body["message"]
    count = int(re.search(r"(\d+) tokens, and", refusal.value.message)[1])
    assert 32768 < count < 1_000_000  # the rest was never tokenized
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > 32767 maximum"):
        server.anthropic.messages.create(model="any", messages=messages, max_tokens=1)


def test_an_overflow_keeps_its_counts_on_the_way_from_a_replica():
    error = pickle.loads(pickle.dumps(ContextError("Shorten it.", 64, 64)))
    assert Failure.of(error).for_anthropic()["error"]["message"] == (
        "prompt is too long: 64 tokens > 63 maximum. Shorten it."
    )


def test_each_apis_shape(server):
    with pytest.raises(openai.BadRequestError) as refusal:
        server.openai.chat.completions.create(model="any", messages=user("Hi"), n=0)
    assert (refusal.value.type, refusal.value.param) == ("invalid_request_error", "n")
    with pytest.raises(anthropic.NotFoundError) as refusal:
        server.anthropic.messages.batches.list()
    assert anthropic.types.ErrorResponse.model_validate(refusal.value.body).error.type == "not_found_error"
    assert "ends in /v1" in message_of(server.http.post("/chat/completions"), 404)
    assert server.http.get(CHAT).headers["allow"] == "POST"


@pytest.mark.parametrize("route", [CHAT, TEXT, RESPONSES, MESSAGES])
def test_a_fault_in_the_engine(server, service, monkeypatch, caplog, route):
    def fail(chunks):
        raise ValueError("-".join(["a", "private", "prompt"]))

    monkeypatch.setattr(service.engine.runner, "step", fail)
    assert "ValueError" in message_of(server.http.post(route, json=VALID[route]), 500)
    last = events(server.http.post(route, json=VALID[route] | {"stream": True}))[-1]
    assert "ValueError" in last.get("response", last)["error"]["message"]
    assert "ValueError" in caplog.text
    assert "a-private-prompt" not in caplog.text
