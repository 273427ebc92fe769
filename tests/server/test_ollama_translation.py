"""What Ollama's bodies become, with no engine."""

import contextlib
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from ollama._utils import convert_function_to_tool

from outrider.errors import RequestError
from outrider.server.protocols.chat import ChatRequest
from outrider.server.protocols.ollama.chat import OllamaChatRequest
from outrider.server.protocols.ollama.context import read_context, write_context
from outrider.server.protocols.ollama.fields import read_keep_alive
from outrider.server.protocols.ollama.generate import GenerateRequest
from tests.server.running import WEATHER, user


def chat(**body):
    return OllamaChatRequest.model_validate({"messages": user("Hi")} | body).translate({}, False)


def generate(**body):
    return GenerateRequest.model_validate({"prompt": "Hi"} | body).translate({}, True)


@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        *[(value, 0) for value in (0, 0.0, "0", "0s", "-0m")],
        *[(value, 90) for value in (90, "90", "90s", "1.5m", "+1m30s", ".025h", "90000ms", "90000000µs")],
        *[(value, math.inf) for value in (-1, -0.5, "-1", "-1m", "-1h30m", 1e300, 10**400, "9999999h")],
        ("", None),
    ],
)
def test_keep_alive_in_each_form(value, seconds):
    assert read_keep_alive(value) == pytest.approx(seconds)


@pytest.mark.parametrize("value", [True, [], "m", "1d", "1h30", "1 m", "--1s", "nan", "\u0663s", "1" * 200])
def test_what_is_no_duration(value):
    with pytest.raises(ValueError, match="not a duration"):
        read_keep_alive(value)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"top_k": 40.0, "seed": 7.0, "num_predict": 9.0}, {"top_k": 40, "seed": 7, "max_tokens": 9}),
        ({"top_k": -5, "seed": -1, "num_predict": -2}, {"top_k": 0, "seed": None, "max_tokens": None}),
        ({"num_predict": 0, "stop": None, "temperature": 0}, {"max_tokens": None, "stop": [], "temperature": 0}),
        ({"repeat_penalty": 1.1, "repeat_last_n": 64}, {"repetition_penalty": 1.1}),
        ({"repeat_penalty": 1.1, "repeat_last_n": 0}, {"repetition_penalty": None}),
    ],
)
def test_options(options, expected):
    assert expected.items() <= vars(chat(options=options).params).items()


def test_a_chat_is_what_chat_completions_make_of_it():
    call = {"id": "c", "function": {"name": "get_weather", "arguments": {"city": "Oslo"}}}
    tools, result = [{"type": "function", "function": WEATHER}], {"role": "tool", "content": "Sun"}
    ours = [*user("Hi"), {"role": "Assistant", "thinking": "Hm", "tool_calls": [call]}, result]
    theirs = [
        *user("Hi"),
        {"role": "assistant", "content": "", "reasoning_content": "Hm", "tool_calls": [call]},
        result | {"tool_call_id": "c", "name": "get_weather"},
    ]
    expected = ChatRequest(messages=theirs, tools=tools, reasoning_effort="high").translate({})
    assert chat(messages=ours, tools=tools, think="high", stream=False) == expected


@given(st.lists(st.sampled_from("abc"), min_size=1, max_size=6), st.booleans(), st.randoms(use_true_random=False))
def test_each_result_answers_one_call_of_its_tool(names, are_named, random):
    calls = [{"function": {"name": name, "arguments": {}}} for name in names]
    order = random.sample(names, len(names)) if are_named else names
    results = [{"role": "tool", "content": name, "tool_name": name if are_named else None} for name in order]
    messages = chat(messages=[{"role": "assistant", "tool_calls": calls}, *results] * 2).prompts[0].messages
    called = {call["id"]: call["function"]["name"] for turn in messages for call in turn.get("tool_calls", ())}
    assert {turn["tool_call_id"]: turn["content"] for turn in messages if turn["role"] == "tool"} == called
    assert len(called) == 2 * len(names)


def test_the_quirks_of_clients_tools_become_json_schema():
    def find(key: int | str):
        """Finds."""

    from_go = {"type": "", "function": {"name": "now", "parameters": {"type": "", "properties": None}}}
    from_python = convert_function_to_tool(find).model_dump(exclude_none=True)
    now, found = (tool["function"]["parameters"] for tool in chat(tools=[from_go, from_python]).prompts[0].tools)
    assert (now, found["properties"]["key"]["type"]) == ({}, ["integer", "string"])


def test_a_tool_s_image_is_a_note_to_a_model_that_cannot_see():
    [message] = chat(messages=[{"role": "tool", "content": "Done.", "images": ["aGk="]}]).prompts[0].messages
    assert message["content"] == "[Left out, as this model cannot read it: image]Done."


def test_what_ollama_s_command_line_leaves_empty_is_unset():
    assert generate(suffix="", system="", template="", options=None, context=[]) == generate()
    assert generate(template="{{ .Prompt }}") == generate(raw=True) == generate(raw=True, suffix="x") != generate()


def test_a_new_system_prompt_replaces_the_context_s():
    context = write_context([("system", "Old"), ("user", "A"), ("assistant", "B")])
    for system, first in (("", "Old"), ("New", "New")):
        messages = generate(context=context, system=system).prompts[0].messages
        assert [message["content"] for message in messages] == [first, "A", "B", "Hi"]


def test_a_context_of_the_first_version_stays_readable():
    assert read_context([0x4F550001, 0x5B5B22, 0x757365, 0x72222C, 0x224869, 0x225D5D]) == [("user", "Hi")]


@given(st.lists(st.tuples(st.sampled_from(["system", "user", "assistant"]), st.text())), st.data())
def test_a_context_reads_back_and_a_damaged_one_is_a_mistake(turns, data):
    numbers = write_context(turns)
    assert read_context(numbers) == turns
    assert max(numbers) < 2**31
    with pytest.raises(RequestError):
        read_context(numbers[:-1])
    numbers[data.draw(st.integers(0, len(numbers) - 1))] = data.draw(st.integers())
    with contextlib.suppress(RequestError):  # it may still be a conversation
        assert all(isinstance(text, str) for _, text in read_context(numbers))
