"""Calls as models really write them, and prose that only looks like one."""

import pytest

from outrider.text.reply_parser import ReplyParser
from outrider.text.tools import choose_tools
from tests.support.chats import WEATHER, tool
from tests.support.systems import MOST_LEVELS
from tests.text.parsing import FORMATS, TOOLS, calls_in, parse, parts_of

OSLO = ("get_weather", {"city": "Oslo", "days": 3})
ARGUMENTS = '{"city": "Oslo", "days": 3}'
JSON = f'{{"name": "get_weather", "arguments": {ARGUMENTS}}}'
LLAMA = JSON.replace("arguments", "parameters")
BODY = "<function=get_weather>\n<parameter=city>\nOslo\n</parameter>\n<parameter=days>\n3\n</parameter>\n</function>"
XML = f"<tool_call>\n{BODY}\n</tool_call>"


def tagged(body):
    return f"<tool_call>\n{body}\n</tool_call>"


@pytest.mark.parametrize(
    ("name", "reply", "text", "count"),
    [
        ("xml", XML.replace("</parameter>\n", "", 1), "", 1),
        ("xml", XML.replace("</parameter>\n", ""), "", 1),
        ("xml", XML.replace("</function>\n", ""), "", 1),
        ("xml", XML.replace("\n", ""), "", 1),
        ("xml", XML.replace("\n", "").replace("</parameter>", ""), "", 1),
        ("xml", f"{BODY}\n</tool_call>", "", 1),
        ("xml", f"Let me look.\n\n{BODY}", "Let me look.", 1),
        ("xml", tagged(f"{BODY}\n{BODY}"), "", 2),
        ("xml", f"<tool_call>\n{BODY}\n{XML}", "", 2),
        ("xml", f"<tool_call>\n{BODY}\nDone.", "\nDone.", 1),
        ("xml", tagged(JSON), "", 1),
        ("xml", tagged(f"<function=get_weather>{ARGUMENTS}</function>"), "", 1),
        ("xml", XML.replace("=city", '="city"').replace("=get_weather", "='get_weather'"), "", 1),
        ("xml", XML.replace("=get_", "=functions.get_"), "", 1),
        ("hermes", tagged(LLAMA), "", 1),
        ("hermes", tagged(f"{{{JSON}}}"), "", 1),
        ("hermes", tagged(f"```json\n{JSON}\n```"), "", 1),
        ("hermes", tagged(f'{{"tool": "get_weather", "args": {ARGUMENTS}}}'), "", 1),
        ("hermes", tagged(f'{{"input": {ARGUMENTS}, "name": "get_weather"}}'), "", 1),
        ("hermes", tagged('{"city": "Oslo", "name": "get_weather", "days": 3}'), "", 1),
        ("hermes", tagged(JSON.replace('"', "'")), "", 1),
        ("hermes", tagged(f"[{JSON}, {JSON},]"), "", 2),
        ("hermes", tagged(f"{JSON}\n{JSON}"), "", 2),
        ("hermes", tagged(JSON[:-1]), "", 1),
        ("hermes", tagged(JSON + "}"), "", 1),
        ("hermes", tagged(f'{{"type": "function", "function": {JSON}}}'), "", 1),
        ("hermes", tagged(f'{{"name": "get_weather", {ARGUMENTS[1:]}'), "", 1),
        ("hermes", f"Let me look.\n{JSON}\n</tool_call>", "Let me look.", 1),
        ("hermes", f"[{JSON}, {JSON}]", "", 2),
        ("plain", "<tool_call>[]</tool_call>", "", 0),
        ("llama3", f"{LLAMA}; {LLAMA}", "", 2),
        ("llama3", f"<|python_tag|>{LLAMA}", "", 1),
        ("llama3", f"Let me look. <|python_tag|>{LLAMA}; {LLAMA}", "Let me look.", 2),
        ("llama3", f'{{"type": "function", {LLAMA[1:]}', "", 1),
        ("llama3", LLAMA.replace("3", '"3"'), "", 1),
        ("llama3", f"{LLAMA}\nThat gets it.", "\nThat gets it.", 1),
        ("llama3", f"Let me look.\n\n{LLAMA}", "Let me look.", 1),
    ],
)
def test_a_call_with_one_reading_is_read(name, reply, text, count):
    assert parse(name, [reply]) == parse(name, reply) == ("", text, [OSLO] * count)


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("xml", f"Write {BODY}"),
        ("xml", f"Like this:\n```\n{BODY}\n```"),
        ("xml", BODY.replace("get_", "no_")),
        ("xml", "<function=get_weather> opens a call."),
        ("hermes", f"Like this:\n```json\n{JSON}\n```"),
        ("hermes", f"{JSON}\nis how a call looks."),
        ("hermes", '{"name": "get_weather"}'),
        ("hermes", '{"name": "get_weather", "description": "A tool.", "parameters": {}}'),
        ("hermes", f'[{JSON}, {{"name": "Bob"}}]'),
        ("hermes", "[]"),
        ("hermes", "{{ name }}\n<tool_call>```"),
        ("xml", "Use <tool_call>{...}</tool_call>."),
        ("hermes", "[A link](x)\n{}\n<tool_call>[1]</tool_call>"),
        ("hermes", tagged(f'{{"name": "write", "arguments": {{"text": \'{tagged(JSON)}\'}}}}')),
        ("llama3", '{"name": "Bob", "age": 3}'),
        ("llama3", "<|python_tag|>print({})"),
        ("llama3", f"Like this:\n{LLAMA}\nSee?"),
    ],
)
def test_prose_stays_prose_and_no_call_begins(name, reply):
    assert parse(name, [reply]) == parse(name, reply) == ("", reply, [])
    assert not calls_in(parts_of(name, reply), "failed")


@pytest.mark.parametrize(
    ("name", "reply", "sent"),
    [
        ("hermes", tagged(JSON.replace("3", "three")), '{"city":"Oslo","days":'),
        ("hermes", f"Write `<tool_call>{JSON}` for that.", '{"city":"Oslo","days":3'),
        ("hermes", tagged(JSON.replace("3", "[" * 500)), '{"city":"Oslo","days":' + "[" * (MOST_LEVELS + 1)),
        ("xml", XML[: XML.index("lo")], '{"city":"Os'),
    ],
)
def test_a_malformed_call_fails_and_becomes_text(name, reply, sent):
    assert parse(name, reply) == ("", reply, [])
    assert calls_in(parts_of(name, reply), "failed") == [("get_weather", sent)]


def test_an_undeclared_tool_costs_the_others_in_its_list_nothing():
    _, text, calls = parse("hermes", tagged(f'[{{"name": "other"}}, {JSON}]'))
    assert ("other" in text, calls) == (True, [OSLO])


def test_a_value_may_name_a_parameter():
    strict = choose_tools([{**WEATHER["function"], "strict": True}], None, True).tools
    cities = ["<parameter=x>\n<parameter=city>", 'tag = "<parameter=days>"', 'end = "</function></tool_call>"']
    for tools, city in [*((TOOLS, city) for city in cities), (strict, "a\n<parameter=days>\nb")]:
        assert parse("xml", XML.replace("Oslo", city), tools=tools)[2] == [("get_weather", {"city": city, "days": 3})]


@pytest.mark.parametrize(
    ("name", "reply"), [("xml", XML), ("hermes", tagged(JSON)), ("llama3", LLAMA), ("llama3", f"<|python_tag|>{LLAMA}")]
)
def test_the_name_and_a_string_go_out_as_they_are_written(name, reply):
    parser = ReplyParser(FORMATS[name], TOOLS, is_reasoning=False)
    assert parser.push(reply[: reply.index("get_weather") + len("get_weather>")])[0] == ("name", "get_weather")
    parts = parser.push(reply[reply.index("get_weather") + len("get_weather>") : reply.index("lo")])
    assert "".join(text for _, text in parts) == '"city":"Os'


def test_a_parameter_may_have_the_name_of_a_calls_own_key():
    tools = choose_tools([tool("f", input={"type": "object"}, type={"type": "string"})], None, True).tools
    reply = tagged('{"type": "function", "name": "f", "input": {"a": 1}}')
    assert parse("hermes", reply, tools=tools)[2] == [("f", {"input": {"a": 1}})]
