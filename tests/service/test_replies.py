"""Reasoning and tool calls, from a model that was trained to give them."""

import asyncio
from dataclasses import replace

import jsonschema
import pytest

from outrider import LLM, OutriderError, SamplingParams
from outrider.service import GenerationRequest
from outrider.text import Conversation
from tests.support import TINY
from tests.support.chats import TEMPLATES, WEATHER, chat_prompt, prepare_chat, tool, user, write_with_format
from tests.support.stepping import open_service

GREEDY = SamplingParams(temperature=0, seed=1, max_tokens=150)
ASK = user("Weather in Zürich for 3 days?")
OPTIONS = {"threads": 1, "max_context": 1024, "draft_tokens": 3}


@pytest.fixture(scope="module")
def llm():
    with LLM(TINY, **OPTIONS) as llm:
        yield llm


@pytest.fixture(scope="module")
def service():
    with open_service(TINY, **OPTIONS) as service:
        yield service


def finished(service, *args, **kwargs):
    """The one delta of a chat that does not stream."""
    generation = prepare_chat(service, *args, **kwargs)
    service.start([generation])
    [delta] = generation.deltas()
    return delta


def test_reasoning_is_split_off(llm):
    result = llm.chat([user("Count to 5.")], GREEDY)
    assert (result.text, result.tool_calls, result.finish_reason) == ("1, 2, 3, 4, 5.", [], "stop")
    assert llm.detokenize(result.token_ids) == f"{result.reasoning}\n</think>\n\n{result.text}<|im_end|>"
    direct = llm.chat([user("Count to 5.")], GREEDY, chat_template_kwargs={"enable_thinking": False})
    assert (direct.reasoning, direct.text) == ("", result.text)


def test_a_model_may_open_its_own_think_block(tmp_path):
    with LLM(write_with_format(tmp_path, "hermes"), **OPTIONS) as llm:
        [think] = llm.tokenize("<think>")
        eager = replace(GREEDY, logit_bias={think: 40}, max_reasoning_tokens=1, regex="Oslo")
        result = llm.chat([user("Say Oslo.")], eager)
        assert (llm.detokenize(result.token_ids), result.text) == ("<think>\n</think>\n\nOslo<|im_end|>", "Oslo")
        result = llm.chat([user("Say Oslo.")], replace(eager, logit_bias={think: -40}))
        assert llm.detokenize(result.token_ids) == "Oslo<|im_end|>"


def test_a_tool_loop(llm):
    asked = llm.chat([ASK], GREEDY, tools=[WEATHER])
    [call] = asked.tool_calls
    assert (call["name"], call["arguments"]) == ("get_weather", {"city": "Zürich", "days": 3})
    assert (asked.text, asked.finish_reason) == ("", "tool_calls")
    history = [ASK, {"role": "assistant", "reasoning": asked.reasoning, "tool_calls": asked.tool_calls}]
    answer = llm.chat([*history, {"role": "tool", "content": "rainy"}], GREEDY, tools=[WEATHER])
    assert answer.text == "It will be rainy."
    assert answer.stats.cached_tokens >= asked.stats.prompt_tokens + len(asked.token_ids) - 1
    assert llm.chat([ASK], replace(GREEDY, seed=2), tools=[WEATHER]).tool_calls[0]["id"] != call["id"]


@pytest.mark.parametrize("message", [ASK, user("Hello")])
def test_streamed_and_whole_answers_are_equal(llm, message):
    whole, pieces = llm.chat([message], GREEDY, tools=[WEATHER]), list(llm.stream([message], GREEDY, tools=[WEATHER]))
    assert "".join(piece.reasoning for piece in pieces) == whole.reasoning != ""
    assert "".join(piece.text for piece in pieces) == whole.text
    assert [call for piece in pieces for call in piece.tool_calls] == whole.tool_calls
    assert replace(pieces[-1].result, stats=whole.stats) == whole


def test_a_call_that_is_cut_off_ends_in_length(llm):
    length = len(llm.chat([ASK], GREEDY, tools=[WEATHER]).token_ids)
    result = llm.chat([ASK], replace(GREEDY, max_tokens=length - 5), tools=[WEATHER])
    assert (result.text, result.tool_calls, result.finish_reason) == ("", [], "length")


def test_without_parallel_calls_the_reply_ends_at_the_first(llm):
    result = llm.chat([ASK], GREEDY, tools=[WEATHER], parallel_tool_calls=False)
    assert (llm.detokenize(result.token_ids[-1:]), result.finish_reason) == ("</tool_call>", "tool_calls")


def test_a_forced_call_is_the_one_that_the_model_would_make(llm):
    free, forced = (llm.chat([ASK], GREEDY, tools=[WEATHER], tool_choice=choice) for choice in ("auto", "required"))
    assert (forced.token_ids, forced.tool_calls) == (free.token_ids, free.tool_calls)


def test_a_strict_tool_binds_a_call_and_leaves_an_answer_free(llm):
    strict = tool("get_weather", city={"enum": ["Bern"]})
    strict["function"]["strict"] = True
    [opening] = llm.tokenize("<tool_call>")
    direct = {"tools": [strict], "chat_template_kwargs": {"enable_thinking": False}}
    result = llm.chat([ASK], replace(GREEDY, logit_bias={opening: 50}), parallel_tool_calls=False, **direct)
    assert result.tool_calls[0]["arguments"] == {"city": "Bern"}
    result = llm.chat([user("Hello")], replace(GREEDY, logit_bias={opening: -50}), **direct)
    assert (result.tool_calls, bool(result.text)) == ([], True)


@pytest.mark.parametrize("name", TEMPLATES)
def test_forced_calls_fit_their_schemas_in_every_format(tmp_path, name):
    plan = tool(
        "plan",
        ["mode", "note", "stops", "code"],
        mode={"enum": ["a", "a<b", 7]},
        note={"anyOf": [{"type": "string", "minLength": 1, "maxLength": 6}, {"type": "null"}]},
        urgent={"type": "boolean"},
        flags={"type": "array", "items": {"$ref": "#/properties/urgent"}, "maxItems": 1},
        stops={"type": "array", "items": {"$ref": "#/$defs/stop"}, "maxItems": 2},
        code={"type": "string", "pattern": "^[A-C]{2}/\\d$"},
    )
    stop = tool("_", day={"type": "integer", "minimum": 1, "maximum": 9})["function"]["parameters"]
    plan["function"]["parameters"]["$defs"] = {"stop": stop | {"additionalProperties": False}}
    tools = [plan, tool("plan_b"), tool("ping", times={"const": 2})]
    schemas = {entry["function"]["name"]: entry["function"]["parameters"] for entry in tools}
    with LLM(write_with_format(tmp_path, name), **OPTIONS) as llm:
        for seed in range(8):
            params = SamplingParams(seed=seed, temperature=3, max_tokens=400, max_reasoning_tokens=4)
            choice = "required" if seed % 2 else {"type": "function", "function": {"name": "plan"}}
            result = llm.chat([user("Hello")], params, tools=tools, tool_choice=choice)
            assert (result.text, bool(result.tool_calls)) == ("", True), llm.detokenize(result.token_ids)
            if seed % 2 == 0:
                assert ([call["name"] for call in result.tool_calls], result.finish_reason) == (["plan"], "tool_calls")
            for call in result.tool_calls:
                jsonschema.validate(call["arguments"], schemas[call["name"]])


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_forced_call_takes_one_of_the_alternatives_at_the_root(tmp_path, name):
    shapes = [tool("_", **shape)["function"]["parameters"] for shape in ({"a": {"const": "1"}}, {"b": {"const": 2}})]
    tools = [{"name": "f", "parameters": {"anyOf": [shape | {"additionalProperties": False} for shape in shapes]}}]
    params = replace(GREEDY, max_reasoning_tokens=0)
    with LLM(write_with_format(tmp_path, name), **OPTIONS) as llm:
        result = llm.chat([ASK], params, tools=tools, tool_choice="required", parallel_tool_calls=False)
    assert result.tool_calls[0]["arguments"] in ({"a": "1"}, {"b": 2})


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("plain", 'So: <tool_call>[{"name": "get_weather", "arguments": {"city": "Bern"}}]</tool_call>'),
        ("llama3", '{"name": "get_weather", "parameters": {"city": "Bern"}}'),
    ],
)
def test_a_grammar_tells_a_call_from_an_answer_with_no_token_to_open_it(tmp_path, name, call):
    strict = tool("get_weather", city={"enum": ["Bern"]})
    strict["function"]["strict"] = True
    with open_service(write_with_format(tmp_path, name), **OPTIONS) as service:
        prompts = service.prompts
        reply = chat_prompt(prompts, [ASK], [strict]).reply

        def takes(text, **demand):
            matcher, _ = prompts.grammars.compile(SamplingParams(**demand), reply).compile()
            return matcher.consume_tokens(prompts.tokenizer.encode(text)) and matcher.is_accepting()

        assert takes(call)
        assert takes("It is {sunny} in <Oslo>.")
        assert not takes(call.replace("Bern", "Oslo"))
        person = {"type": "object", "properties": {"name": {"type": "string"}}}
        for text in (call.removeprefix("So: "), '{"name": "get"}', '{"nation": 1}', "{}"):
            assert takes(text, json_schema=person), text


def test_parameters_may_be_a_reference(llm):
    schema = tool("_", city={"enum": ["7"]}, days={"const": 3})["function"]["parameters"]
    for root in ({"$ref": "#/$defs/trip"}, {"allOf": [{"$ref": "#/$defs/trip"}]}, {"$ref": "#/$defs/all"}):
        tools = [{"name": "get_weather", "parameters": {"$defs": {"trip": schema, "all": {"allOf": [schema]}}, **root}}]
        result = llm.chat([ASK], replace(GREEDY, max_reasoning_tokens=0), tools=tools, tool_choice="required")
        assert result.tool_calls[0]["arguments"] == {"city": "7", "days": 3}


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_part_of_an_all_of_binds_a_forced_call(tmp_path, name):
    def record(**properties):
        return tool("_", **properties)["function"]["parameters"]

    first = record(
        code={"type": "string", "pattern": "^[a-f]+$", "maxLength": 4},
        size={"allOf": [{"type": "integer", "minimum": 7}, {"type": "number", "minimum": 0, "maximum": 9}]},
        at={"allOf": [record(x={"const": 1}), record(y={"const": 2})], "maxProperties": 2},
    )
    second = record(
        code={"pattern": "^[d-z]+$", "minLength": 3, "maxLength": 30},
        mode={"allOf": [{"enum": ["a", "7", 1]}, {"enum": ["7", "b", "c", "d", 7]}]},
    )
    parameters = {"$defs": {"first": first}, "allOf": [{"$ref": "#/$defs/first"}, second], "maxProperties": 4}
    with LLM(write_with_format(tmp_path, name), **OPTIONS) as llm:
        for seed in range(3):
            params = SamplingParams(seed=seed, temperature=3, max_tokens=300, max_reasoning_tokens=0)
            how = {"tools": [{"name": "f", "parameters": parameters}], "parallel_tool_calls": False}
            [call] = llm.chat([user("Hello")], params, tool_choice="required", **how).tool_calls
            jsonschema.validate(call["arguments"], parameters)


def test_only_a_strict_tool_is_refused_for_a_pattern_that_cannot_be_enforced(llm):
    email = {"type": "string", "pattern": r"^(?!\.)\w+@\w+$"}
    send = tool("send", ["pattern"], pattern={"const": 1}, to=email, copies={"type": "array", "items": email})
    request = {"messages": [ASK], "params": replace(GREEDY, max_tokens=1), "tools": [send], "tool_choice": "required"}
    assert llm.chat(**request).finish_reason == "length"
    send["function"]["strict"] = True
    with pytest.raises(OutriderError, match="look-around"):
        llm.chat(**request)


def test_the_budget_closes_the_think_block(service):
    decode = service.prompts.tokenizer.decode
    free = finished(service, [user("Count to 5.")], GREEDY)
    tokens = free.result.token_ids
    assert decode(tokens[: free.reasoning_tokens]).endswith("</think>")
    for budget in range(free.reasoning_tokens - 1):
        result = finished(service, [user("Count to 5.")], replace(GREEDY, max_reasoning_tokens=budget)).result
        assert result.token_ids[:budget] == tokens[:budget]
        assert decode(result.token_ids[budget : budget + 2]) == "\n</think>"
        assert result.reasoning == decode(tokens[:budget]).strip()
    ample = replace(GREEDY, max_reasoning_tokens=free.reasoning_tokens)
    assert finished(service, [user("Count to 5.")], ample).result.token_ids == tokens


def test_a_raw_prompt_has_no_reasoning(llm):
    [result] = llm.generate("<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n<think>\n", GREEDY)
    assert ("</think>" in result.text, result.reasoning) == (True, "")
    with pytest.raises(OutriderError, match="needs a conversation"):
        llm.generate("Hi", SamplingParams(max_reasoning_tokens=5))


def test_stop_strings_act_on_the_answer_alone(service):
    delta = finished(service, [user("Count to 5.")], replace(GREEDY, stop=["\n", ", 4", "."]))
    assert (delta.text, delta.result.finish_reason, delta.stop_string) == ("1, 2, 3", "stop", ", 4")


def test_an_event_loop_is_told_of_each_delta(service):
    async def follow():
        loop, news, deltas = asyncio.get_running_loop(), asyncio.Event(), []
        chat, params = Conversation([user("Count to 9.")]), replace(GREEDY, logprobs=1)
        [generation] = service.submit(GenerationRequest([chat], params, streams=True, wants_tokens=True))
        generation.watch(lambda: loop.call_soon_threadsafe(news.set))
        while not (deltas and deltas[-1].result):
            await news.wait()
            news.clear()
            deltas += filter(None, [generation.take()])
        return deltas

    deltas = asyncio.run(follow())
    result, tokens = deltas[-1].result, [token for delta in deltas for token in delta.tokens]
    assert [token_id for delta in deltas for token_id in delta.token_ids] == result.token_ids
    assert "".join(delta.text for delta in deltas) == result.text
    assert [token.logprob for token in tokens] == result.logprobs
    assert sum(token.was_drafted for token in tokens) == result.stats.accepted_tokens > 0


def test_a_watcher_that_fails_ends_only_its_own_request(service):
    watched, other = (prepare_chat(service, [user("Count to 9.")], GREEDY, streams=True) for _ in range(2))
    watched.watch(iter([None]).__next__)
    service.start([watched, other])
    assert other.result().text.endswith("9.")
    with pytest.raises(OutriderError, match="cancelled"):
        watched.result()


def test_llamas_tag_may_open_a_forced_call(tmp_path):
    with open_service(write_with_format(tmp_path, "llama3"), max_context=512) as service:
        tag = service.prompts.controls.added["<|python_tag|>"]
        params = SamplingParams(temperature=0, max_tokens=100, logit_bias={tag: 100})
        tools = [tool("choose", side={"enum": ["left"]})]
        generation = prepare_chat(service, [user("Hi")], params, tools=tools, tool_choice="required")
        service.start([generation])
        result = generation.result()
    assert (result.token_ids[0], result.text, result.tool_calls[0]["arguments"]) == (tag, "", {"side": "left"})
