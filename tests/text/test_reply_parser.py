"""The templates are the reference: what one writes for a message, the parser must read back."""

import tracemalloc
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from outrider.text.conversation import normalise
from outrider.text.messages import check_messages
from outrider.text.reply_parser import ReplyParser
from outrider.text.tools import choose_tools
from tests.support.chats import user
from tests.support.systems import MOST_LEVELS
from tests.text.parsing import CHATS, FORMATS, TOOLS, calls_in, parse, parts_of

CALL = "<tool_call>\n<function=get_weather>\n<parameter=days>\n3\n</parameter>\n</function>\n</tool_call>"
PARSED = ("get_weather", {"days": 3})
TAGGED = [name for name in FORMATS if name != "llama3"]


def written(name, reasoning, text, calls):
    """From after the opening of the think block to before the end token."""
    calls = [{"name": name, "arguments": arguments} for name, arguments in calls]
    answer = {"role": "assistant", "reasoning_content": reasoning, "content": text, "tool_calls": calls}
    messages, _ = FORMATS[name].adapt(normalise([user("Hi"), answer], FORMATS[name]), None)
    whole = CHATS[name].render(messages, add_generation_prompt=False)
    reply = whole.removeprefix(CHATS[name].render([user("Hi")]))
    return reply.removeprefix("<think>").rstrip("\n").removesuffix("<|im_end|>").removesuffix("<|end_of_msg|>")


def cut(text, places):
    return [text[start:end] for start, end in pairwise([0, *sorted(places), None])]


def joined(words, most):
    return st.lists(st.sampled_from(words), max_size=most).map("".join)


PROSE = joined(["a", " ", "\n", "<", "é👋", "<b>", "<tool", "</thin"], 6).map(str.strip)
VALUES = joined(
    ["null", "7", " ", "\n", "a < b && c", '<a href="x">', "\\n", "</tool_call>", "</parameter>!", "😀\\\"'"], 4
)
ARGUMENTS = st.fixed_dictionaries(
    {},
    optional={
        "text": VALUES,
        "line": st.none() | st.integers(-(10**30), 10**30),
        "options": st.fixed_dictionaries({"all": st.lists(st.booleans() | VALUES, max_size=1)}),
    },
)
CALLS = st.lists(st.tuples(st.just("fs.edit"), ARGUMENTS), max_size=3)
PLACES = st.lists(st.integers(0, 400), max_size=12)


@settings(max_examples=40)
@given(ARGUMENTS, PLACES)
def test_a_call_with_no_tags_is_read_back(arguments, places):
    reply = written("llama3", "", "", [("fs.edit", arguments)])
    assert parse("llama3", cut(reply, places)) == ("", "", [("fs.edit", arguments)])


@pytest.mark.parametrize("name", TAGGED)
@settings(max_examples=80)
@given(PROSE.filter(bool), PROSE, CALLS, PLACES)
def test_what_a_template_writes_is_read_back(name, reasoning, text, calls, places):
    reply = written(name, reasoning, text, calls)
    for pieces in ([reply], reply, cut(reply, places)):
        assert parse(name, pieces, is_reasoning=True) == (reasoning, text, calls)


@pytest.mark.parametrize("name", FORMATS)
@settings(max_examples=150)
@given(st.data(), st.booleans(), st.booleans(), PLACES)
def test_any_text_gives_one_result_however_it_is_split(name, data, is_reasoning, is_cut, places):
    form, sound = FORMATS[name], written(name, "a", "b", [PARSED, ("unknown", {})])
    tags = [form.think_close, form.call_open, form.call_close, *form.bare_starts, *form.silent_tags, *"\n x,}]\"'\\"]
    scraps = st.builds(lambda start, length: sound[start:][:length], st.integers(0, len(sound)), st.integers(0, 300))
    reply = "".join(data.draw(st.lists(st.sampled_from(tags) | scraps, max_size=8)))
    how = {"is_reasoning": is_reasoning, "is_cut": is_cut}
    splits = ([reply], reply, cut(reply, places))
    whole, *others = ((parse(name, s, **how), calls_in(parts_of(name, s, **how), "failed")) for s in splits)
    assert others == [whole, whole]


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (f"I will call.\n{CALL}", ("I will call.", "", [PARSED])),
        (f"Try {CALL}?</think>\n\nNo.", (f"Try {CALL}?", "No.", [])),
        ("Use <tool_call> and </tool_call>.", ("Use <tool_call> and </tool_call>.", "", [])),
        (f"</think>\n\nWith <tool_call>:\n\n{CALL}\n", ("", "With <tool_call>:", [PARSED])),
        (f"</think>{CALL.replace('get_', 'no_')}", ("", CALL.replace("get_", "no_"), [])),
        (f"</think><tool_call><function=</tool_call>{CALL}", ("", "<tool_call><function=</tool_call>", [PARSED])),
        (f"</think>{CALL.removesuffix('</tool_call>')}", ("", "", [PARSED])),
        ("</think>\n\n    indented</think>\n", ("", "    indented</think>\n", [])),
    ],
)
def test_calls_and_prose_are_told_apart(reply, expected):
    assert parse("xml", reply, is_reasoning=True) == expected


def test_a_call_that_is_cut_off_is_dropped():
    assert parse("xml", f"Wait.\n\n{CALL}\n{CALL[:-20]}", is_cut=True) == ("", "Wait.", [PARSED])


@pytest.mark.parametrize("name", TAGGED)
@pytest.mark.parametrize("is_reasoning", [False, True])
def test_a_token_of_a_long_call_does_not_copy_the_call(name, is_reasoning):
    reply = written(name, "a", "", [("fs.edit", {"text": "x" * 100_000})])
    parser = ReplyParser(FORMATS[name], TOOLS, is_reasoning=is_reasoning)
    for piece in (reply[reply.index(FORMATS[name].call_open) : reply.rindex("xxx")], "x"):
        parser.push(piece)
    tracemalloc.start()
    parts = parser.push("x")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (parts, peak_bytes < 10_000) == ([] if is_reasoning else [("arguments", "x")], True)


def test_without_tools_a_call_is_text():
    assert parse("xml", CALL, tools={}) == ("", CALL, [])


def test_prose_that_names_a_tag_is_not_held_back():
    parser = ReplyParser(FORMATS["xml"], TOOLS, is_reasoning=True)
    assert "".join(text for _, text in parser.push("A <tool_call> is")) == "A <tool_call> is"


def typed(parameters, text):
    tools = choose_tools([{"name": "f", "parameters": parameters}], None, True).tools
    reply = f"<tool_call><function=f><parameter=key>{text}</parameter></function></tool_call>"
    return parse("xml", reply, tools=tools)[2][0][1]["key"]


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        ({"type": "string"}, "null", "null"),
        ({"type": ["string", "null"]}, "null", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "007", "007"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "7", "7"),
        ({"oneOf": [{"type": "integer"}, {"type": "null"}]}, "12345678901234567891", 12345678901234567891),
        ({"type": "integer"}, "3.0", 3),
        ({"type": "integer"}, "many", "many"),
        ({"type": "number"}, "1e999", "1e999"),
        ({"type": "boolean"}, "True", True),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"allOf": [{"$ref": "#/$defs/word"}]}, "[1]", "[1]"),
        ({"allOf": [{"type": "string"}, {"type": ["string", "integer"]}]}, "7", "7"),
        ({"allOf": [{"enum": ["7", 7]}, {"type": "string"}]}, "7", "7"),
        ({"type": "string", "enum": [1, 2]}, "[2]", "[2]"),
        ({"type": "number", "enum": [1, 2.5]}, "2.5", 2.5),
        ({"allOf": [{"type": "integer"}, {"type": "number"}]}, "2.5", "2.5"),
        ({"$ref": "#/$defs/loop"}, "[1]", [1]),
        ({"$ref": "#/$defs/Either%3CT%3E/anyOf/1"}, "7", "7"),
        ({"type": "integer", "nullable": True}, "null", None),
        ({"type": "array"}, '["\\ud800"]', '["\\ud800"]'),
        ({}, '{"a": 1}', {"a": 1}),
        ({"type": "object"}, "{'a': [True, None, 'it\\'s',],}", {"a": [True, None, "it's"]}),
        ({"type": ["string", "array"]}, "['a']", "['a']"),
        ({"type": ["string", "null"]}, "None of them is", "None of them is"),
    ],
)
def test_types_come_from_the_schema(schema, text, expected):
    definitions = {"word": {"type": "string"}, "loop": {"anyOf": [{"$ref": "#/$defs/loop"}] * 9}}
    definitions["Either<T>"] = {"anyOf": [{"type": "integer"}, {"type": "string"}]}
    value = typed({"properties": {"key": schema}, "$defs": definitions}, text)
    assert (value, type(value)) == (expected, type(expected))


@pytest.mark.parametrize("arguments", ['{"city": 12, "days": "3"}', r'"{\"city\": \"12\", \"days\": 3}"'])
def test_json_arguments_are_typed_too(arguments):
    reply = f'<tool_call>{{"arguments": {arguments}, "name": "get_weather"}}</tool_call>'
    assert parse("hermes", reply)[2] == [("get_weather", {"city": "12", "days": 3})]


STRING = {"properties": {"key": {"type": "string"}}}


@pytest.mark.parametrize(
    "parameters",
    [
        {"oneOf": [{"type": "object", "properties": {"other": {}}}, {"type": "object", **STRING}]},
        {"type": "object", "anyOf": [{"$ref": "#/$defs/a"}, {"type": "null"}], "$defs": {"a": STRING}},
        {"type": ["object", "null"], **STRING},
        {"properties": {"key": {}}, "oneOf": [STRING, {"required": ["key"], **STRING}]},
        {"allOf": [{"properties": {"key": {"type": ["string", "integer"]}}}, {"anyOf": [STRING]}]},
        {"if": {"required": ["a"]}, "then": STRING},
        {"dependentSchemas": {"a": STRING}},
        {"patternProperties": {"^k": {"type": "string"}}},
        {"anyOf": [{"additionalProperties": {"type": "string"}}]},
    ],
)
def test_a_parameter_is_found_anywhere_in_the_schema(parameters):
    assert (typed(parameters, "5003"), typed({}, "5003")) == ("5003", 5003)


@pytest.mark.parametrize("levels", [MOST_LEVELS, MOST_LEVELS + 2, 300, 5000])
def test_a_call_can_be_sent_back_however_deeply_its_value_nests(levels):
    text = "[" * levels + "]" * levels
    value = typed({"properties": {"key": {"type": "array"}}}, text)
    assert (value == text) == (levels > MOST_LEVELS)
    for arguments in ({"key": value}, f'{{"key": {text}}}'):
        call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
        [message] = normalise(check_messages([{"role": "assistant", "tool_calls": [call]}]), FORMATS["xml"])
        assert list(message["tool_calls"][0]["function"]["arguments"]) in (["key"], ["error"])
