"""Anthropic's messages, through the official client."""

from itertools import groupby

import pytest

from tests.server.running import ASK_WEATHER, WEATHER, user
from tests.server.test_chat import Trip
from tests.support import GREETING

TOOLS = [{"name": WEATHER["name"], "description": WEATHER["description"], "input_schema": WEATHER["parameters"]}]
THINKING = {"type": "enabled", "budget_tokens": 1024}
COMMON = {"model": "any", "max_tokens": 200, "extra_body": {"temperature": 0}}


def ask(server, messages, **fields):
    return server.anthropic.messages.create(messages=messages, **COMMON | fields)


def ask_streaming(server, messages, **fields):
    with server.anthropic.messages.stream(messages=messages, **COMMON | fields) as stream:
        return stream.get_final_message()


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def essence(message):
    blocks = [block.model_dump(exclude={"id", "parsed_output"}, exclude_none=True) for block in message.content]
    return blocks, message.stop_reason, message.stop_sequence, prompt_tokens(message), message.usage.output_tokens


@pytest.mark.parametrize(
    ("text", "fields", "kinds", "reason"),
    [
        ("Hello", {}, ["text"], "end_turn"),
        ("Hello", {"thinking": THINKING}, ["thinking", "text"], "end_turn"),
        ("Hello", {"thinking": {"type": "adaptive"}, "max_tokens": 3}, ["thinking"], "max_tokens"),
        ("Count to 9.", {"stop_sequences": ["never", ", 4"]}, ["text"], "stop_sequence"),
        (ASK_WEATHER, {"tools": TOOLS, "thinking": THINKING}, ["thinking", "tool_use"], "tool_use"),
    ],
)
def test_streamed_equals_whole(server, text, fields, kinds, reason):
    whole = ask(server, user(text), **fields)
    assert ([block.type for block in whole.content], whole.stop_reason) == (kinds, reason)
    assert whole.stop_sequence == (", 4" if reason == "stop_sequence" else None)
    assert essence(ask_streaming(server, user(text), **fields)) == essence(whole)


def test_the_order_of_events(server):
    events = ask(server, user("Hello"), thinking=THINKING, stream=True)
    kinds = [event.delta.type if event.type == "content_block_delta" else event.type for event in events]
    assert [kind for kind, _ in groupby(kinds)] == [
        "message_start",
        *("content_block_start", "thinking_delta", "signature_delta", "content_block_stop"),
        *("content_block_start", "text_delta", "content_block_stop"),
        *("message_delta", "message_stop"),
    ]


@pytest.mark.parametrize("how", [ask, ask_streaming])
@pytest.mark.parametrize("thinking", [THINKING, {"type": "disabled"}])
def test_a_tool_loop(server, how, thinking):
    first = how(server, user(ASK_WEATHER), tools=TOOLS, thinking=thinking)
    call = first.content[-1]
    assert (call.name, call.input) == ("get_weather", {"city": "Zürich", "days": 3})
    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "sunny"}]}
    history = [*user(ASK_WEATHER), {"role": "assistant", "content": first.content}, *user([result])]
    second = how(server, history, tools=TOOLS, thinking=thinking)
    assert second.content[-1].text == "It will be sunny."
    assert second.usage.cache_read_input_tokens >= prompt_tokens(first)
    count = server.anthropic.messages.count_tokens(model="any", messages=history, tools=TOOLS, thinking=thinking)
    assert count.input_tokens == prompt_tokens(second)


def test_the_thinking_budget_and_display(server):
    def thought(**thinking):
        return ask(server, user("Hello"), thinking=THINKING | thinking).content[0].thinking

    assert 0 < len(thought(budget_tokens=2)) < len(thought())
    assert thought(display="omitted") == ""


def test_a_schema_holds_and_a_call_is_forced(server):
    parsed = server.anthropic.messages.parse(messages=user("Say Oslo."), output_format=Trip, **COMMON)
    assert isinstance(parsed.parsed_output, Trip)
    pick = {"name": "pick", "input_schema": Trip.model_json_schema()}
    for tools, choice in (([pick], {"type": "any"}), ([*TOOLS, pick], {"type": "tool", "name": "pick"})):
        forced = ask(server, user("Hello"), tools=tools, tool_choice=choice | {"disable_parallel_tool_use": True})
        assert forced.stop_reason == "tool_use"
        Trip.model_validate(forced.content[-1].input)


@pytest.mark.parametrize("in_blocks", [True, False])
def test_the_billing_line_does_not_reach_the_prompt(server, in_blocks):
    def tokens(*texts):
        system = [{"type": "text", "text": text} for text in texts] if in_blocks else "\n".join(texts)
        message = ask(server, user("Hello"), system=system, max_tokens=1)
        return prompt_tokens(message), message.usage.cache_read_input_tokens

    tokens("You are brief.")
    total, cached = tokens("You are brief.")
    assert cached
    for nonce in ("a1", "b2c3"):
        assert tokens(f"x-anthropic-billing-header: cc_version=2; cch={nonce};", "You are brief.") == (total, cached)


def test_a_limit_beyond_the_context_is_no_error(server):
    assert ask(server, user("Hello"), max_tokens=64000, timeout=100).content[0].text == GREETING
