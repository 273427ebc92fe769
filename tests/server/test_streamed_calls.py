"""Tool calls in a stream, as the SDKs' helpers rebuild them. A regex dictates what the model says."""

import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outrider.server.protocols.response_calls import CustomCall
from outrider.text.literals import compact
from tests.server.running import WEATHER, user

CITY = 'A long "name" \\ of\nsome 🌍 city, far away'
ARGUMENTS = {"city": CITY, "days": 3}
ANTHROPIC_TOOL = {"name": WEATHER["name"], "input_schema": WEATHER["parameters"]}


def call(name="get_weather", **arguments):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


GOOD, BAD = call(**ARGUMENTS), "<tool_call>\n<function=get_weather>\nOslo\n</tool_call>"
REPLIES = {  # what the model says, the text, and the calls that a stream begins
    "two": (f"Wait.\n\n{GOOD}\n{call(city='Oslo')}", "Wait.", [ARGUMENTS, {"city": "Oslo"}]),
    "text after": (f"{GOOD}\nDone.", "\nDone.", [ARGUMENTS]),
    "malformed": (f"{BAD}\n{GOOD}", BAD, [None, ARGUMENTS]),
}


@pytest.fixture(scope="module")
def says(service):
    def fields(text):
        [opener] = service.prompts.tokenizer.encode("<tool_call>")
        regex = "".join(f"\\x{{{ord(character):x}}}" for character in text)
        return {"regex": regex, "logit_bias": {opener: -100}, "chat_template_kwargs": {"enable_thinking": False}}

    return fields


def parsed(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return None


@pytest.mark.parametrize(("reply", "text", "calls"), REPLIES.values(), ids=REPLIES)
def test_chat_completions(server, says, reply, text, calls):
    how = {"model": "m", "messages": user("Hi"), "tools": [{"type": "function", "function": WEATHER}], "seed": 1}
    with server.openai.chat.completions.stream(**how, extra_body=says(reply)) as stream:
        streamed = stream.get_final_completion().choices[0]
    whole = server.openai.chat.completions.create(**how, extra_body=says(reply)).choices[0]
    assert streamed.message.content == whole.message.content == text
    assert streamed.finish_reason == whole.finish_reason == "tool_calls"
    streamed_calls, whole_calls = (
        [(c.id, c.function.arguments) for c in x.message.tool_calls] for x in (streamed, whole)
    )
    assert [parsed(arguments) for _, arguments in streamed_calls] == calls
    assert [each for each in streamed_calls if parsed(each[1])] == whole_calls


@pytest.mark.parametrize(("reply", "text", "calls"), REPLIES.values(), ids=REPLIES)
def test_messages(server, says, reply, text, calls):
    how = {"model": "m", "messages": user("Hi"), "tools": [ANTHROPIC_TOOL], "max_tokens": 400}
    with server.anthropic.messages.stream(**how, extra_body=says(reply)) as stream:
        streamed = stream.get_final_message()
    whole = server.anthropic.messages.create(**how, extra_body=says(reply))
    for message, inputs in [(streamed, [each or {} for each in calls]), (whole, list(filter(None, calls)))]:
        assert "".join(block.text for block in message.content if block.type == "text") == text
        assert [block.input for block in message.content if block.type == "tool_use"] == inputs
        assert message.stop_reason == "tool_use"


@pytest.mark.parametrize(("reply", "text", "calls"), REPLIES.values(), ids=REPLIES)
def test_responses(server, says, reply, text, calls):
    how = {"model": "m", "input": "Hi", "tools": [{"type": "function", **WEATHER, "strict": False}]}
    with server.openai.responses.stream(**how, extra_body=says(reply)) as stream:
        joined = {e.output_index: e.snapshot for e in stream if e.type == "response.function_call_arguments.delta"}
        streamed = stream.get_final_response()
    whole = server.openai.responses.create(**how, extra_body=says(reply))
    assert streamed.output_text == whole.output_text == text
    items = {index: item for index, item in enumerate(streamed.output) if item.type == "function_call"}
    assert joined == {index: item.arguments for index, item in items.items()}
    assert [(parsed(item.arguments), item.status) for item in items.values()] == [
        (each, "completed" if each else "incomplete") for each in calls
    ]
    assert [parsed(item.arguments) for item in whole.output if item.type == "function_call"] == [c for c in calls if c]


@pytest.mark.parametrize(
    ("route", "body", "reason"),
    [
        ("chat/completions", {"messages": user("Hi"), "tools": [{"type": "function", "function": WEATHER}]}, "length"),
        ("messages", {"messages": user("Hi"), "tools": [ANTHROPIC_TOOL]}, "max_tokens"),
        ("responses", {"input": "Hi", "tools": [{"type": "function", **WEATHER}]}, "max_output_tokens"),
    ],
)
def test_a_call_that_is_cut_off_has_been_streamed_and_is_not_in_a_whole_reply(server, says, route, body, reason):
    limit = "max_output_tokens" if route == "responses" else "max_tokens"
    body = {"model": "m", **body, **says(call(city="~ " * 200)), limit: 60}
    streamed = server.http.post(f"/v1/{route}", json=body | {"stream": True})
    assert ("~" in streamed.text, f'"{reason}"' in streamed.text) == (True, True)
    whole = server.http.post(f"/v1/{route}", json=body).text
    assert ("~" in whole, f'"{reason}"' in whole) == (False, True)


@given(st.text(), st.lists(st.integers(0, 30)))
def test_the_pieces_of_a_custom_input_add_up(text, places):
    pieces = ["{", '"input":', '"', *(compact(character)[1:-1] for character in text), '"', ',"more":"x"', "}"]
    custom = CustomCall()
    sent = [custom.extend("".join(pieces[start:end])) for start, end in pairwise([0, *sorted(places), None])]
    assert ("".join(sent), custom.end(has_failed=False)) == (text, ("", text))


@pytest.mark.parametrize(("end", "status"), [("", "completed"), ("cut", "incomplete")])
def test_a_custom_tool_gets_its_text(server, says, end, status):
    reply = call("patch", input=CITY)
    reply = reply[: reply.index("\n</parameter>")] if end else reply
    how = {"model": "m", "input": "Hi", "tools": [{"type": "custom", "name": "patch"}], "extra_body": says(reply)}
    with server.openai.responses.stream(**how) as stream:
        sent = "".join(event.delta for event in stream if event.type == "response.custom_tool_call_input.delta")
        [item] = [item for item in stream.get_final_response().output if item.type != "message"]
    assert (sent, item.type, item.name, item.status) == (CITY, "custom_tool_call", "patch", status)
    assert item.input == ("" if end else CITY)
