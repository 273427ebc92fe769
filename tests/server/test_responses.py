"""The responses route, through the official client."""

import json
from itertools import groupby

import pytest

from tests.server.running import ASK_WEATHER, WEATHER
from tests.server.test_chat import Trip
from tests.support import GREETING

TOOLS = [{"type": "function", **WEATHER}]


def ask(server, text, **fields):
    return server.openai.responses.create(model="any", input=text, temperature=0, **fields)


def ask_streaming(server, text, **fields):
    with server.openai.responses.stream(model="any", input=text, temperature=0, **fields) as stream:
        events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    response = events[-1].response
    assert (
        "".join(event.delta for event in events if event.type == "response.output_text.delta") == response.output_text
    )
    return response


def essence(response):
    ignored = {"id": True, "call_id": True, "parsed_arguments": True, "content": {"__all__": {"parsed"}}}
    items = [item.model_dump(exclude=ignored, warnings=False) for item in response.output]
    return items, response.status, response.usage.total_tokens


@pytest.mark.parametrize(
    ("text", "fields"),
    [
        ("Hello", {}),
        ("Hello", {"max_output_tokens": 3}),
        ("Hello", {"top_logprobs": 2}),
        (ASK_WEATHER, {"tools": TOOLS}),
    ],
)
def test_streamed_equals_whole(server, text, fields):
    assert essence(ask_streaming(server, text, **fields)) == essence(ask(server, text, **fields))


def test_the_order_of_events(server):
    kinds = [event.type.removeprefix("response.") for event in ask(server, "Hello", stream=True)]

    def item(text):
        opening = ["output_item.added", "content_part.added"]
        return [*opening, f"{text}.delta", f"{text}.done", "content_part.done", "output_item.done"]

    expected = ["created", "in_progress", *item("reasoning_text"), *item("output_text"), "completed"]
    assert [kind for kind, _ in groupby(kinds)] == expected


def test_a_cut_reply_is_incomplete(server):
    whole = ask(server, "Hello", reasoning={"effort": "none"})
    assert (whole.status, whole.output_text, len(whole.output)) == ("completed", GREETING, 1)
    cut = ask(server, "Hello", reasoning={"effort": "none"}, max_output_tokens=2)
    assert (cut.status, cut.output[0].status) == ("incomplete", "incomplete")
    assert cut.incomplete_details.reason == "max_output_tokens"


@pytest.mark.parametrize("how", [ask, ask_streaming])
def test_a_tool_loop(server, how):
    question = [{"role": "user", "content": [{"type": "input_text", "text": ASK_WEATHER}]}]
    first = how(server, question, tools=TOOLS)
    reasoning, call = first.output
    assert reasoning.content[0].text
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Zürich", "days": 3})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "windy"}
    second = how(server, [*question, *first.output, result], tools=TOOLS)
    assert second.output_text == "It will be windy."
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens


def test_structured_output_and_a_forced_call(server):
    parsed = server.openai.responses.parse(model="any", input="Say Oslo.", temperature=0, text_format=Trip)
    assert isinstance(parsed.output_parsed, Trip)
    tools = [*TOOLS, {"type": "function", "name": "pick", "parameters": Trip.model_json_schema()}]
    choice = {"type": "function", "name": "pick"}
    forced = ask(server, "Hello", tools=tools, tool_choice=choice, max_output_tokens=200, reasoning={"effort": "none"})
    Trip.model_validate_json(forced.output[-1].arguments)


def test_instructions_are_a_system_message(server):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
    count = server.http.post("/tokenize", json={"messages": messages}).json()["count"]
    assert ask(server, "Hello", instructions="Be brief.", max_output_tokens=1).usage.input_tokens == count


def test_a_call_in_a_namespace(server):
    pick = {"type": "function", "name": "pick", "parameters": Trip.model_json_schema()}
    tools = [{"type": "namespace", "name": "trips", "description": "Plan trips.", "tools": [pick]}]
    fields = {"tool_choice": "required", "parallel_tool_calls": False, "reasoning": {"effort": "none"}}
    call = ask_streaming(server, "Hello", tools=tools, max_output_tokens=200, **fields).output[-1]
    assert (call.namespace, call.name) == ("trips", "pick")
