"""Answers that are held to a schema or a regular expression."""

import json
import re
from dataclasses import replace

import jsonschema
import pytest

from outrider import LLM, OutriderError, SamplingParams
from outrider.errors import RequestError
from outrider.service import GenerationRequest
from outrider.speculation import Proposer
from tests.support import TINY
from tests.support.chats import WEATHER, chat_prompt, prepare_chat, user
from tests.support.stepping import open_service


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


WORD, DIGIT = {"type": "string", "maxLength": 8}, {"type": "integer", "minimum": 0, "maximum": 9}
NODE = record(value=DIGIT, next={"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]})
SCHEMAS = [
    {"type": "object"},
    {"type": "boolean"},
    {"type": "integer", "exclusiveMinimum": -50, "maximum": 500, "multipleOf": 7},
    {"type": "number", "minimum": 0.25, "maximum": 0.75},
    {"type": "string", "minLength": 3, "maxLength": 12},
    {"type": "string", "pattern": "^[A-Z]{2}-\\d{3}$"},
    {"type": "string", "format": "date"},
    {"enum": ["Zürich", "北京", "e\u0301", 3, None]},
    {"const": {"tags": ["<think>", "<|im_end|>", 'a "b"\n']}},
    {"type": ["null", "boolean", "string"], "maxLength": 4},
    {"type": "array", "items": DIGIT, "minItems": 2, "maxItems": 5},
    {"type": "array", "prefixItems": [WORD, DIGIT, {"type": "boolean"}], "items": False, "minItems": 3},
    record(city=WORD, temperature_in_celsius=DIGIT),
    record(name=WORD, address=record(street=WORD, number=DIGIT)),
    record(a=DIGIT, b=WORD, c={"type": "null"}) | {"required": ["b"]},
    {"type": "object", "additionalProperties": DIGIT, "maxProperties": 2},
    {"type": "object", "patternProperties": {"^x[0-9]$": {"type": "boolean"}}, "additionalProperties": False},
    {"oneOf": [record(kind={"const": "cat"}, lives=DIGIT), record(kind={"const": "dog"}, name=WORD)]},
    {"allOf": [record(size={"type": "integer", "minimum": 10}), {"properties": {"size": {"maximum": 99}}}]},
    {"$defs": {"node": NODE}, "$ref": "#/$defs/node"},
]
GREEDY = SamplingParams(temperature=0, seed=0, max_tokens=100)
OPTIONS = {"threads": 1, "max_context": 512}


class Script(Proposer):
    """Drafts the tokens that it is given, from the position `first` on."""

    def __init__(self):
        self.tokens, self.first = [], 0

    def propose(self, drafts):
        for draft in drafts:
            position = len(draft.context.tokens)
            for token in self.tokens[position:] if position >= self.first else ():
                draft.add(token)


@pytest.fixture(scope="module")
def plain():
    with open_service(TINY, **OPTIONS, speculate="off") as service:
        yield service


@pytest.fixture(scope="module")
def scripted():
    script = Script()
    with open_service(TINY, **OPTIONS, speculate=script, draft_tokens=8) as service:
        yield service, script


def start(service, each_params, message="Say Oslo.", **how):
    generations = [prepare_chat(service, [user(message)], params, **how) for params in each_params]
    service.start(generations)
    return generations


def run(service, each_params, message="Say Oslo.", **how):
    return [generation.result() for generation in start(service, each_params, message, **how)]


def test_answers_fit_their_schemas_and_do_not_depend_on_speculation(plain):
    each_params = [
        SamplingParams(json_schema=schema, seed=seed, temperature=seed / 5, top_k=seed % 2 * 20, max_tokens=70)
        for schema in SCHEMAS
        for seed in range(10)
    ]
    each_params = [replace(params, max_reasoning_tokens=params.seed * 2, logprobs=0) for params in each_params]
    expected = run(plain, each_params)
    with open_service(TINY, **OPTIONS, draft_tokens=3) as service:
        found = run(service, each_params)
    for params, result, drafted in zip(each_params, expected, found, strict=True):
        assert replace(drafted, stats=result.stats) == result
        if result.finish_reason != "length":
            jsonschema.validate(json.loads(result.text), params.json_schema, format_checker=jsonschema.FormatChecker())
    assert len(expected) == 200
    assert sum(result.finish_reason == "stop" for result in expected) > 150
    assert 0 < sum(r.stats.accepted_tokens for r in found) < sum(r.stats.drafted_tokens for r in found)


def test_reasoning_may_end_at_each_position_of_a_draft(plain, scripted):
    service, script = scripted
    params = replace(GREEDY, json_schema=record(city=WORD))
    [free], [expected] = run(plain, [GREEDY]), run(plain, [params])
    prompt = chat_prompt(plain.prompts, [user("Say Oslo.")]).token_ids
    end = free.token_ids.index(plain.prompts.controls.added["</think>"])
    script.tokens = prompt + free.token_ids[: end + 3]  # to the first token of "Oslo.", which the grammar refuses
    assert (expected.reasoning, list(json.loads(expected.text))) == (free.reasoning, ["city"])
    assert end > 3
    for first in range(1, end + 3):
        script.first = len(prompt) + first
        [result] = run(service, [params])
        assert result.token_ids == expected.token_ids
        assert result.stats.accepted_tokens == result.stats.drafted_tokens >= end - first


def test_forced_text_is_drafted(plain, scripted):
    service, script = scripted
    script.tokens, text = [], "The quick brown fox jumps over the lazy dog, and then it does it all again"
    [result] = run(service, [replace(GREEDY, regex=text)], template_kwargs={"enable_thinking": False})
    assert result.token_ids[:-1] == plain.prompts.tokenizer.encode(text)
    assert result.stats.accepted_tokens == result.stats.drafted_tokens > 0.7 * len(result.token_ids)


def test_blanks_are_bounded(plain):
    decode = plain.prompts.tokenizer.decode
    blanks = {token: 100 for token in range(2032) if decode([token]).isspace()}
    params = replace(GREEDY, json_schema=record(a=DIGIT, b={"type": "array", "maxItems": 0}), logit_bias=blanks)
    [result] = run(plain, [replace(params, max_tokens=300)], template_kwargs={"enable_thinking": False})
    assert (result.finish_reason, json.loads(result.text)["b"]) == ("stop", [])


def test_the_reasoning_cannot_end_the_reply_or_run_on_into_the_answer(plain):
    [end] = plain.prompts.tokenizer.encode("<|im_end|>")
    [result] = run(plain, [replace(GREEDY, regex="[0-9]", logit_bias={end: 100})])
    assert (result.text.isdigit(), bool(result.reasoning)) == (True, True)
    request = prepare_chat(plain, [user("Hi")], replace(GREEDY, regex="[0-9]")).engine_request()
    for token in plain.prompts.tokenizer.encode("</think"):
        request.listener.add(token, None, is_end=False, was_drafted=False)
        request.constraint.advance(token)
    mask, decode = int.from_bytes(request.constraint.mask(), "little"), plain.prompts.tokenizer.decode
    closing = {decode([token]): mask >> token & 1 for token in range(2032) if decode([token]).startswith(">")}
    assert (closing.pop(">"), set(closing.values())) == (1, {0})


def test_a_schema_leaves_the_model_free_to_call_a_tool(plain):
    params = replace(GREEDY, json_schema=record(sky=WORD))
    [called] = run(plain, [params], "Weather in Oslo for 2 days?", tools=[WEATHER])
    assert called.tool_calls[0]["arguments"] == {"city": "Oslo", "days": 2}


@pytest.mark.parametrize("pattern", [r"\s{3}\d{2}/[a-f]{2}", "(yes|no)\n[é北👋]{2}", "", "(?i)oslo"])
def test_a_regex_binds_a_chat_and_a_raw_prompt(plain, pattern):
    params = replace(GREEDY, regex=pattern)
    [raw] = plain.submit(GenerationRequest(["x = "], params))
    for result in (raw.result(), *run(plain, [params])):
        assert re.fullmatch(pattern, result.text)


def test_a_grammar_that_grows_too_costly_fails_that_request_alone(plain):
    each_params = [replace(GREEDY, regex="[ab]c{9999}"), GREEDY]
    doomed, other = start(plain, each_params)
    with pytest.raises(RequestError, match="any further"):
        doomed.result()
    assert other.result().text == "Oslo."


def test_a_grammar_that_the_bias_defeats_fails_that_request_alone(plain):
    [x] = plain.prompts.tokenizer.encode("x")
    each_params = [replace(GREEDY, regex="x", logit_bias={x: -float("inf")}), GREEDY]
    doomed, other = start(plain, each_params)
    with pytest.raises(RequestError, match="that the grammar allows"):
        doomed.result()
    assert other.result().text == "Oslo."


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


def chain(length):
    links = {str(index): {"type": "array", "items": {"$ref": f"#/$defs/{index + 1}"}} for index in range(length)}
    return {"$defs": links | {str(length): {}}, "$ref": "#/$defs/0"}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"json_schema": {"type": "text"}}, "json_schema.*text"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"not": {}, "x-guidance": {"lenient": True}}}, "not"),
        ({"json_schema": {"$ref": "#/$defs/missing"}}, "missing"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ({"json_schema": {"const": "\ud800"}}, "json_schema"),
        ({"json_schema": {"const": {1}}}, "not JSON"),
        ({"json_schema": {"enum": list(range(100_000))}}, "characters"),
        ({"json_schema": nested(200)}, "nested"),
        ({"json_schema": chain(3000)}, "levels of nesting"),
        ({"json_schema": {"$ref": "#"}}, "no text fits"),
        ({"json_schema": {"required": list(map(str, range(2000)))}}, "properties in an object"),
        ({"json_schema": {"allOf": [{"pattern": f"a{index}"} for index in range(40)]}}, "patterns"),
        ({"json_schema": {"const": 10**5000}}, "digits"),
        ({"regex": "a?" * 9999}, "characters in a regular expression"),
        ({"regex": "a{9999}"}, "dictates"),
        ({"regex": "(a"}, r"^Cannot enforce regex: the pattern '\(a' is invalid \(unclosed group\)\.$"),
        ({"json_schema": {"pattern": "[a"}}, r"json_schema: the pattern '\[a' is invalid \(unclosed character"),
        ({"json_schema": {"pattern": "a\n("}}, r"json_schema: the pattern .* is invalid \(unclosed group\)\.$"),
        ({"regex": "a\\"}, "ends in a backslash"),
        ({"json_schema": {"const": [0] * 70_000}}, r"too complex for llguidance\.$"),
        ({"regex": "(?=a)b"}, "look-"),
        ({"regex": "a", "ignore_eos": True}, "ignore_eos"),
    ],
)
def test_a_bad_demand_is_refused_before_it_runs(plain, fields, cause):
    with pytest.raises(RequestError, match=cause):
        prepare_chat(plain, [user("Hi")], SamplingParams(**fields))


def test_a_model_with_no_tokenizer_has_no_grammar(random_models):
    with LLM(random_models["llama"], threads=1) as llm, pytest.raises(OutriderError, match="no tokenizer"):
        llm.generate([1, 2], SamplingParams(regex="a"))
    with pytest.raises(OutriderError, match="not both"):
        SamplingParams(regex="a", json_schema={})
