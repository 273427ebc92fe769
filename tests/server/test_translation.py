"""What a request's body asks of the engine, in each client's way of putting it."""

import logging
import typing

import pytest
from anthropic.types import beta
from openai.types import chat, responses
from typing_extensions import is_typeddict

from outrider.server.protocols import ignored
from outrider.server.protocols.chat import ChatRequest
from outrider.server.protocols.completions import CompletionRequest
from outrider.server.protocols.messages import MessageRequest
from outrider.server.protocols.responses import ResponseRequest
from tests.server.running import WEATHER, user

GRAMMAR = {"syntax": "lark", "definition": 'start: "BEGIN" /[a-z]+/ "END"'}
PATCH = {"type": "custom", "name": "patch", "description": "Edit a file.", "format": {"type": "grammar", **GRAMMAR}}
FORECAST = {"name": "get_weather", "input_schema": WEATHER["parameters"]}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
CALL = {"role": "assistant", "content": [{"type": "tool_use", "id": "toolu_1", "name": "get_weather", "input": {}}]}
SCHEMA = {"type": "object", "required": ["a"]}


def for_chat(**fields):
    return ChatRequest.model_validate({"messages": user("Hi")} | fields).translate({})


def for_responses(**fields):
    return ResponseRequest.model_validate({"input": "Hi"} | fields).translate({})


def for_messages(**fields):
    return MessageRequest.model_validate({"messages": user("Hi"), "max_tokens": 8} | fields).translate({})


def texts(request):
    return [(message["role"], message["content"]) for message in request.prompts[0].messages]


def tool_names(request):
    return [tool["function"]["name"] for tool in request.prompts[0].tools or []]


def note(kind):
    return f"[Left out, as this model cannot read it: {kind}]"


def result(*blocks):
    return {"type": "tool_result", "tool_use_id": "toolu_1", "content": list(blocks)}


def test_a_custom_tool_is_a_function_of_one_string():
    request = for_responses(
        tools=[PATCH, {"type": "custom", "name": "say"}], tool_choice={"type": "custom", "name": "patch"}
    )
    patch, say = (tool["function"] for tool in request.prompts[0].tools)
    assert patch["parameters"]["properties"] == {"input": {"type": "string", "x-grammar": GRAMMAR}}
    assert say["parameters"]["properties"] == {"input": {"type": "string"}}
    assert (patch["strict"], "strict" in say) == (True, False)
    assert request.prompts[0].tool_choice["function"]["name"] == "patch"


def test_a_custom_call_in_the_history():
    call = {"type": "custom_tool_call", "call_id": "c", "name": "patch", "namespace": "files", "input": "BEGINaEND"}
    output = {"type": "custom_tool_call_output", "call_id": "c", "output": [{"type": "input_image"}]}
    _, called, answered = for_responses(input=[*user("Hi"), call, output]).prompts[0].messages
    assert called["tool_calls"][0]["function"] == {"name": "files__patch", "arguments": {"input": "BEGINaEND"}}
    assert answered == {"role": "tool", "content": note("input_image"), "tool_call_id": "c"}


@pytest.mark.parametrize("namespace", [None, "functions"])
def test_a_tool_of_the_default_namespace_keeps_its_name(namespace):
    patch = {"name": "patch", "namespace": namespace}
    call = {"type": "custom_tool_call", "call_id": "c", "input": "BEGINaEND", **patch}
    request = for_responses(
        input=[*user("Hi"), call, {"type": "custom_tool_call_output", "call_id": "c", "output": "Done."}],
        tools=[{"type": "namespace", "name": "functions", "tools": [PATCH]}],
        tool_choice={"type": "custom", **patch},
    )
    assert tool_names(request) == ["patch"]
    assert request.prompts[0].tool_choice["function"]["name"] == "patch"
    assert request.prompts[0].messages[1]["tool_calls"][0]["function"]["name"] == "patch"


def test_tools_that_the_input_adds():
    added = [{"type": "namespace", "name": "files", "tools": [PATCH]}, {"type": "custom", "name": "get_weather"}]
    body = {
        "tools": [{"type": "function", **WEATHER}, {"type": "tool_search"}],
        "input": [{"type": "additional_tools", "role": "developer", "tools": added}, *user("Hi")],
        "tool_choice": {"type": "custom", "name": "patch"},
    }
    found = [(name, space, tool.type) for name, space, tool in ResponseRequest.model_validate(body).functions()]
    assert found == [("files__patch", "files", "custom"), ("get_weather", None, "custom")]
    assert texts(for_responses(**body)) == [("user", "Hi")]
    assert for_responses(**body).prompts[0].tool_choice["function"]["name"] == "files__patch"


def members(union):
    """The typed dictionaries in one of an SDK's unions."""
    return [union] if is_typeddict(union) else [kind for arg in typing.get_args(union) for kind in members(arg)]


def literals(hint):
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if origin is typing.Literal:
        return list(args)
    values = [value for arg in args for value in literals(arg)]
    return [[value] for value in values] if origin is list else values


def type_names(union):
    return {name for kind in members(union) for name in literals(typing.get_type_hints(kind).get("type"))}


def test_every_item_of_openais_own_tools_becomes_a_note():
    read = {"message", "reasoning", "function_call", "function_call_output", "custom_tool_call", "additional_tools"}
    read |= {"custom_tool_call_output", "tool_search_output", "configuration_update", "current_time_reminder"}
    others = type_names(responses.ResponseInputItemParam) - read - {"item_reference", "compaction_trigger"}
    assert "web_search_call" in others
    for kind in others:
        assert texts(for_responses(input=[{"type": kind}])) == [("developer", note(kind))]


def test_every_other_block_of_an_assistant_becomes_a_note():
    read = {"text", "thinking", "redacted_thinking", "tool_use", "tool_result", "tool_addition", "tool_removal"}
    others = type_names(beta.BetaContentBlockParam) - read
    assert "server_tool_use" in others
    for kind in others:
        turns = [{"role": "assistant", "content": [{"type": kind}]}, *user("Hi")]
        assert texts(for_messages(messages=turns))[0] == ("assistant", note(kind))


def variations(params):
    """For each field of an SDK's request that has a set of values, at the top or in an object, an object with each."""
    for name, hint in typing.get_type_hints(params).items():
        yield from ({name: value} for value in literals(hint))
        for inner in members(hint):
            hints = typing.get_type_hints(inner)
            tag = {"type": kinds[0]} if (kinds := literals(hints.get("type"))) else {}
            yield from ({name: tag | {key: value}} for key in hints for value in literals(hints[key]))


@pytest.mark.parametrize(
    ("translate", "params", "hosted"),
    [
        (for_chat, chat.CompletionCreateParams, "audio modalities moderation web_search_options function_call"),
        (for_responses, responses.ResponseCreateParams, "prompt"),
        (for_messages, beta.MessageCreateParams, "mcp_servers"),
    ],
)
def test_every_value_in_the_sdks_types_is_taken(translate, params, hosted):
    tested_elsewhere = {"messages", "input", "system", "tools", "tool_choice", "response_format"}
    changes = [c for c in variations(members(params)[0]) if not c.keys() & {*hosted.split(), *tested_elsewhere}]
    assert len(changes) > 10
    for change in changes:
        assert texts(translate(**change)) == [("user", "Hi")]


def test_what_a_tool_gave_is_read_or_noted():
    document = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "Rain."}}
    found = {"type": "search_result", "title": "Oslo", "source": "met", "content": [{"type": "text", "text": "Sun."}]}
    reference = {"type": "tool_reference", "tool_name": "get_weather"}
    pdf = {"type": "document", "source": {"type": "base64", "data": "AAAA"}}
    turns = [*user([document]), CALL, *user([result(IMAGE, found, reference), pdf])]
    assert texts(for_messages(messages=turns)) == [
        ("user", "Notes\nRain."),
        ("assistant", ""),
        ("tool", f"{note('image')}\n\nOslo\nmet\nSun.\n\n[The tool get_weather can now be called.]"),
        ("user", note("document")),
    ]
    results = [{"role": "tool", "content": [{"type": "image_url"}]}, {"role": "tool", "content": None}]
    assert texts(for_chat(messages=results)) == [("tool", note("image_url")), ("tool", "")]


def test_a_result_may_have_any_apis_text():
    parts = [{"type": "input_text", "text": "a"}, {"type": "refusal", "refusal": "b"}, "c"]
    output = {"type": "function_call_output", "output": parts}
    assert texts(for_chat(messages=[{"role": "tool", "content": parts}])) == [("tool", "abc")]
    assert texts(for_responses(input=[output])) == [("tool", "abc")]
    assert texts(for_messages(messages=user([result(*parts)]))) == [("tool", "a\n\nb\n\nc")]


@pytest.mark.parametrize("arguments", ['{"city": "Os', {"city": "Oslo"}, None])
def test_every_api_takes_a_past_calls_arguments_in_any_state(server, arguments):
    function, block = {"name": "get_weather", "arguments": arguments}, CALL["content"][0] | {"input": arguments}
    for route, field, call in [
        ("chat/completions", "messages", {"role": "assistant", "tool_calls": [{"function": function}]}),
        ("responses", "input", {"type": "function_call", "call_id": "c", **function}),
        ("messages", "messages", CALL | {"content": [block]}),
    ]:
        body = {field: [*user("Hi"), call, *user("Go on")], "max_tokens": 1, "max_output_tokens": 1}
        assert server.http.post(f"/v1/{route}", json=body).is_success


def test_system_turns_change_the_tools_and_the_effort():
    def system(*blocks, **fields):
        return {"role": "system", "content": list(blocks), **fields}

    adds = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": FORECAST | {"name": "other"}}}
    removes = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "get_weather"}}
    turns = [*user("Hi"), system(adds, removes), {"role": "system", "output_config": {"effort": "low"}}]
    tools = [FORECAST, {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}]
    request = for_messages(messages=turns, tools=tools, output_config={"effort": "high"})
    assert (texts(request), tool_names(request)) == ([("user", "Hi")], ["other"])
    assert request.prompts[0].template_kwargs["reasoning_effort"] == "low"
    restored = for_messages(messages=[*turns, system(removes | {"type": "tool_addition"})], tools=tools)
    assert tool_names(restored) == ["get_weather", "other"]


def test_a_system_turn_is_cleared_when_it_asks():
    turns = [*user("Hi"), {"role": "system", "content": "Hurry.", "clear_at": "next_user_message"}]
    assert texts(for_messages(messages=turns))[-1] == ("system", "Hurry.")
    assert texts(for_messages(messages=[*turns, *user("Well?")])) == [("user", "Hi"), ("user", "Well?")]


def test_thinking_between_tools_is_off():
    assert for_messages(thinking={"type": "between_tools"}) == for_messages()


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"seed": -1}, {}),
        ({"random_seed": 3}, {"seed": 3}),
        ({"repeat_penalty": 1.5}, {"repetition_penalty": 1.5}),
        ({"repeat_penalty": 1.5, "repetition_penalty": 1.1}, {"repetition_penalty": 1.1}),
        ({"repeat_penalty": 1.5, "repeat_last_n": 0}, {}),
        ({"repeat_penalty": "much"}, {}),
        ({"n_predict": 7}, {"max_tokens": 7}),
        ({"n_predict": -1}, {"max_tokens": 2**31 - 1}),
        ({"max_tokens": -1}, {"max_tokens": 2**31 - 1}),
        ({"top_p": 0}, {"top_k": 1}),
        ({"logit_bias": [[5, 1.5], [6, False]]}, {"logit_bias": {"5": 1.5, "6": float("-inf")}}),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, {"json_schema": SCHEMA}),
        ({"response_format": {"type": "json_schema", "schema": SCHEMA}}, {"json_schema": SCHEMA}),
        ({"response_format": {"type": "json_object", "schema": {}}}, {"json_schema": {"type": "object"}}),
    ],
)
def test_other_servers_spellings(theirs, ours):
    assert for_chat(**theirs) == for_chat(**ours)
    first, second = (CompletionRequest.model_validate({"prompt": "Hi"} | f).translate() for f in (theirs, ours))
    assert first == second


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"reasoning": {"effort": "low"}}, {"reasoning_effort": "low"}),
        ({"reasoning": {"enabled": False}}, {"reasoning_effort": "none"}),
        ({"thinking": {"type": "disabled"}}, {"reasoning_effort": "none"}),
        ({"enable_thinking": False}, {"reasoning_effort": "none"}),
        ({"enable_thinking": False, "reasoning_effort": "low"}, {"reasoning_effort": "low"}),
        ({"think": False}, {"reasoning_effort": "none"}),
        ({"enable_thinking": True}, {"chat_template_kwargs": {"enable_thinking": True}}),
        ({"enable_thinking": True, "reasoning_effort": "none"}, {"reasoning_effort": "none"}),
        ({"reasoning": {"enabled": True}}, {"chat_template_kwargs": {"enable_thinking": True}}),
        ({"thinking": {"type": "enabled", "budget_tokens": 9}}, {"enable_thinking": True, "max_reasoning_tokens": 9}),
        ({"reasoning": {"max_tokens": 9}}, {"max_reasoning_tokens": 9}),
        ({"reasoning_effort": "default", "thinking_budget": 9}, {"max_reasoning_tokens": 9}),
        ({"thinking_token_budget": 9}, {"max_reasoning_tokens": 9}),
        ({"tool_choice": "any"}, {"tool_choice": "required"}),
    ],
)
def test_other_servers_spellings_in_a_chat(theirs, ours):
    assert for_chat(**theirs) == for_chat(**ours) != for_chat()


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(ignored, "_logged", set())
    caplog.set_level(logging.INFO, ignored.__name__)
    return caplog


def test_an_ignored_field_is_logged_once_and_without_its_value(log):
    for _ in range(2):
        for_chat(mirostat="private", seed=1, echo=False, n_predict=5, store=None, **{"a\n\x1b[2J%s": 1})
        for_messages(messages=user([{"type": "text", "text": "Hi", "cache_control": {}}]))
    assert log.messages == [
        r"Ignoring 'a\n\x1b[2J%s', 'mirostat' in requests.",
        "Ignoring 'text.cache_control' in requests.",
    ]


def test_countless_ignored_fields_do_not_fill_the_log(log):
    for number in range(20):
        for_chat(**{f"{number}-{index}" + "x" * 1000: 1 for index in range(100)})
    assert len(log.text) < 25_000
    assert log.messages[-1].endswith("No more will be logged.")
