"""The schemas that programs generate compile, allow what they should, and allow nothing else."""

import enum
import json
import random
import sys
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from outrider import SamplingParams
from outrider.errors import RequestError
from outrider.text.schema_rewrite import rewritten
from tests.support.chats import chat_prompt, user, write_with_format
from tests.support.walks import Walker, is_valid


class Colour(enum.Enum):
    RED, GREEN = "red", "green"


class Number(pydantic.BaseModel):
    kind: Literal["number"] = "number"
    value: bool = True


class Negation(pydantic.BaseModel):
    kind: Literal["not"] = "not"
    of: Annotated["Number | Negation", pydantic.Field(discriminator="kind", description="An operand.")]


class Old(pydantic.BaseModel):
    name: Annotated[bool, pydantic.Field(deprecated=True)]
    path: Path


def schema_of(annotation):
    return pydantic.TypeAdapter(annotation).json_schema()


def string(pattern, format):
    return {"type": "string", "format": format, "pattern": pattern}


BOOLEAN, INT64 = {"type": "boolean"}, {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}
LABEL = "[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
GO_STRUCT = {
    "$id": "https://example.com/item",
    "$ref": "#/$defs/Item",
    "$defs": {
        "Item": {
            "type": "object",
            "properties": {"id": INT64, "next": {"oneOf": [{"$ref": "#/$defs/Item"}, {"type": "null"}]}},
            "additionalProperties": {"not": {}},
        }
    },
}
# Each schema has values that must be allowed. Those of Go, Rust and Zod are model-written, in their generators' style.
GENERATED = {
    "path": (schema_of(Path), ["/tmp"]),
    "uuid4": (schema_of(pydantic.UUID4), ["c0ffee"]),
    "bytes": (schema_of(bytes), [""]),
    "JSON in a string": (schema_of(pydantic.Json[int]), ["1"]),
    "deprecated": (schema_of(Old), [{"name": True, "path": "."}]),
    "keys of an enum": (schema_of(dict[Colour, bool]), [{}, {"green": True}, {"red": True, "green": False}]),
    "short keys": (schema_of(dict[Annotated[str, pydantic.Field(max_length=3)], bool]), [{"abc": True, "": False}]),
    "uuids as keys": (schema_of(dict[pydantic.UUID4, bool]), [{}]),
    "set of an enum": (schema_of(set[Colour]), [[], ["green", "red"]]),
    "tagged union": (schema_of(Negation), [{"of": {"kind": "not", "of": {"kind": "number"}}}]),
    "decimal": ({"anyOf": [{"type": "number"}, {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?\d*$"}]}, [1.5]),
    "int64": (INT64, [0, -9 * 10**18, 9 * 10**18]),
    "uint64": ({"type": "integer", "format": "uint64", "minimum": 0, "maximum": 2**64 - 1}, [0, 9 * 10**18]),
    "int128": ({"type": "integer", "exclusiveMinimum": -(2**127), "exclusiveMaximum": 2**127}, [-5, 5]),
    "nanoseconds": ({"type": "integer", "minimum": 1_700_000_000_000_000_001}, [18 * 10**17]),
    "double": ({"type": "number", "minimum": -sys.float_info.max, "maximum": sys.float_info.max}, [-0.25, 10**18]),
    "float": ({"type": "number", "minimum": 0, "maximum": 3.4028234663852886e38}, [0, 12.5]),
    "endless string": ({"type": "string", "format": "path", "maxLength": 2**63 - 1, "minLength": 1.0}, ["a"]),
    "endless array": ({"type": "array", "items": INT64, "maxItems": 2**32 - 1, "uniqueItems": False}, [[1, 1]]),
    "struct": (GO_STRUCT, [{"id": 1, "next": {"next": None}}]),
    "one group of keys": (
        {"properties": {"a": BOOLEAN, "b": BOOLEAN}, "oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [{"a": True}, {"b": True}],
    ),
    "closed": ({"properties": {"a": BOOLEAN}, "unevaluatedProperties": False}, [{"a": True}]),
    "record": ({"propertyNames": {"type": "string"}, "additionalProperties": BOOLEAN}, [{"any": True}]),
    "keys by pattern": ({"propertyNames": {"pattern": "^x-"}, "additionalProperties": BOOLEAN}, [{"x-a": True}]),
    "undefined": ({"anyOf": [{"not": {}}, BOOLEAN]}, [True]),
    "email": (string(r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[a-z]@([a-z]+\.)+[a-z]{2,}$", "email"), ["a.b@c.de"]),
    "duration": (
        string(r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+D)?(T(?=\d)(\d+H)?(\d+S)?)?)$", "duration"),
        ["P1DT2H", "P3W"],
    ),
    "hostname": (string(rf"^(?=.{{1,253}}\.?$){LABEL}(?:\.{LABEL})*\.?$", "hostname"), ["example.com"]),
}


@pytest.fixture(scope="module")
def walker():
    return Walker()


@pytest.mark.parametrize("name", GENERATED)
def test_a_generated_schema_allows_its_values_and_no_others(walker, name):
    schema, values = GENERATED[name]
    assert [value for value in values if not walker.accepts(schema, json.dumps(value))] == []
    answers = walker.answers(schema, 12)
    assert answers
    assert [text for text in answers if not is_valid(text, schema)] == []


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("tagged union", {"of": {}}),
        ("set of an enum", ["red", "red"]),
        ("keys of an enum", {"blue": True}),
        ("short keys", {"abcd": True}),
        ("one group of keys", {"a": True, "b": True}),
        ("int64", 2**63),
        ("int64", -(2**63) - 1),
        ("nanoseconds", 1_700_000_000_000_000_000),
        ("email", "a..b@c.de"),
        ("email", ".a@c.de"),
        ("duration", "P1DT"),
        ("hostname", "a." * 130 + "a"),
    ],
)
def test_a_value_just_outside_is_not_allowed(walker, name, value):
    assert not walker.accepts(GENERATED[name][0], json.dumps(value))


def call_grammar(walker, schema, is_strict):
    parameters = {"$defs": schema.get("$defs", {}), "properties": {"value": schema}}
    function = {"name": "f", "parameters": schema if "$ref" in schema else parameters, "strict": is_strict}
    prompt = chat_prompt(walker.prompts, [user("Hi")], [{"function": function}], tool_choice="required")
    return walker.prompts.grammars.compile(SamplingParams(), prompt.reply)


@pytest.mark.parametrize("is_strict", [False, True])
@pytest.mark.parametrize("form", ["xml", "hermes"])
def test_generated_schemas_compile_as_a_tools_parameters(tmp_path, form, is_strict):
    walker, refused = Walker(write_with_format(tmp_path, form)), {}
    for name, (schema, _) in GENERATED.items():
        try:
            call_grammar(walker, schema, is_strict)
        except RequestError as error:
            refused[name] = str(error)
    assert list(refused) == (["duration"] if form == "xml" and is_strict else []), refused  # it looks ahead in mid-text


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [("email", "a.b@c.de", "a..b@c.de"), ("decimal", "+15", "+"), ("hostname", "a.b", "a." * 130 + "a")],
)
def test_a_string_without_quotes_is_held_to_the_look_aheads_that_begin_its_pattern(walker, name, good, bad):
    grammar, encode = call_grammar(walker, GENERATED[name][0], is_strict=True), walker.prompts.tokenizer.encode
    call = "<tool_call>\n<function=f>\n<parameter=value>\n{}\n</parameter>\n</function>\n</tool_call>"
    assert [walker.follows(grammar, encode(call.format(text))) for text in (good, bad)] == [True, False]


@pytest.mark.parametrize("count", [499, 1000])
def test_an_object_may_have_many_optional_properties(walker, count):
    schema = {"type": "object", "properties": {f"p{index}": BOOLEAN for index in range(count)}}
    text = json.dumps({"p0": True, "p7": False, f"p{count - 1}": True})
    assert walker.follows(walker.grammar(schema), walker.prompts.tokenizer.encode(text))


def test_a_schema_that_llguidance_takes_is_not_rewritten(walker):
    schema = {"type": "integer", "minimum": 0, "maximum": 2**63 - 1}
    assert rewritten(schema, is_strict=True)["$defs"]["0"]["maximum"] < 2**63 - 1
    assert walker.accepts(schema, str(2**63 - 1))


def nested_records(depth):
    names = {"enum": list("abcdefghij")}
    return {"propertyNames": names, "additionalProperties": nested_records(depth - 1)} if depth else BOOLEAN


def test_records_within_records_do_not_multiply(walker):
    assert walker.accepts(nested_records(20), '{"a": {"j": {}}}')


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (schema_of(set[str]), "uniqueItems"),
        ({"oneOf": [INT64, {"minimum": 3}]}, "branches of a oneOf may overlap"),
        ({"propertyNames": {"pattern": "a", "maxLength": 3}}, "propertyNames"),
        ({"type": "number", "minimum": 1e30}, "minimum leaves no number"),
        ({"format": "path", "not": {"type": "null"}}, r'keys: \["not"\]\.$'),
        ({"format": "path", "oneOf": [{"const": index} for index in range(700)]}, "too complex"),
    ],
)
def test_what_has_no_rewrite_is_refused_by_name(walker, schema, cause):
    with pytest.raises(RequestError, match=cause):
        walker.grammar(schema)


def random_schema(rng, depth):
    """Keywords in any mixture. Some have values of the wrong kind."""
    if not depth or rng.random() < 0.1:
        return rng.choice([True, False, {}, BOOLEAN, INT64, {"const": "a"}, {"const": "b"}, {"$ref": "#/$defs/x"}])

    def inner():
        return random_schema(rng, depth - 1)

    def keys():
        return rng.sample("abc", rng.randint(1, 2))

    makers = {
        "type": lambda: rng.choice(["object", "object", "array", "string", "integer", ["null", "object"]]),
        "properties": lambda: {key: inner() for key in keys()},
        "required": keys,
        "enum": lambda: rng.sample(["a", "b", 1, True, None, [1], {}], 3),
        "oneOf": lambda: [inner(), inner()],
        "anyOf": lambda: [inner(), inner()],
        "allOf": lambda: [inner()],
        "discriminator": lambda: {"propertyName": "a"},
        "propertyNames": lambda: rng.choice([{"enum": keys()}, {"maxLength": 1}, {"pattern": "^a"}, inner()]),
        "uniqueItems": lambda: rng.random() < 0.5,
        "maximum": lambda: rng.choice([3, 2**53 + 3, 1e300]),
        **dict.fromkeys(["items", "not", "additionalProperties", "unevaluatedProperties"], inner),
    }
    wrong = [None, 1.5, "a", [[]], {"a": []}]
    return {key: rng.choice(wrong) if rng.random() < 0.02 else makers[key]() for key in rng.sample(list(makers), 3)}


def check_random_schemas(walker, seeds):
    """How many of them compiled."""
    count = 0
    for seed in seeds:
        rng = random.Random(seed)
        schema = {"allOf": [random_schema(rng, rng.randint(1, 2))], "$defs": {"x": {"required": ["a"]}}}
        schema["anyOf"] = [True, {"format": "path"}]  # so that each is rewritten
        try:
            answers = walker.answers(schema, 4)
        except RequestError:
            continue
        if jsonschema.Draft202012Validator(jsonschema.Draft202012Validator.META_SCHEMA).is_valid(schema):
            assert [text for text in answers if not is_valid(text, schema)] == [], (seed, schema)
            count += 1
    return count


def test_a_rewrite_allows_no_value_that_its_schema_does_not(walker):
    assert check_random_schemas(walker, range(150)) > 40


def test_a_word_boundary_is_refused_only_in_a_strict_tool(walker):
    schema = {"type": "string", "pattern": r"\bword\b"}
    assert not call_grammar(walker, schema, is_strict=False).fault
    with pytest.raises(RequestError, match="lookarounds"):
        call_grammar(walker, schema, is_strict=True)
