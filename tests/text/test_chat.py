"""Prompts for conversations as clients send them."""

import copy
import json
import re

import pytest

from outrider.errors import RequestError
from outrider.models import open_checkpoint
from outrider.text import PromptBuilder, Tokenizer
from tests.support import TINY
from tests.support.chats import TEMPLATES, WEATHER, chat_prompt, tool, user, write_with_format

ARGUMENTS = {"city": "Zürich", "days": 3}
CYCLE = {}
CYCLE["self"] = CYCLE


def system(text, role="system"):
    return {"role": role, "content": text}


def calling(arguments, name="get_weather"):
    call = {"id": "call_1", "type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "reasoning_content": "I need the tool.", "tool_calls": [call]}


def result(text):
    return {"role": "tool", "tool_call_id": "call_1", "content": text}


LOOP = [system("Use <think> tags."), user("Weather?"), calling(ARGUMENTS), result("sunny"), result("windy")]


def builder(checkpoint, vocab_size=2048):
    return PromptBuilder(checkpoint, Tokenizer.load(checkpoint), vocab_size)


@pytest.fixture(scope="module")
def by_format(tmp_path_factory):
    folders = {name: write_with_format(tmp_path_factory.mktemp(name), name) for name in TEMPLATES}
    return {name: builder(open_checkpoint(folder)) for name, folder in folders.items()}


@pytest.fixture
def qwen_prompts(by_format):
    return by_format["xml"]


def ids_of(prompts, *args, **kwargs):
    return chat_prompt(prompts, *args, **kwargs).token_ids


def text_of(prompts, messages, *args, **kwargs):
    return prompts.tokenizer.decode(ids_of(prompts, messages, *args, **kwargs))


def test_an_ordinary_conversation_has_the_ids_that_transformers_gives(qwen_prompts):
    from transformers import AutoTokenizer

    messages = [*LOOP, {"role": "assistant", "content": "a <| b |> <|im_start"}, user("<tool_call> é")]
    expected = AutoTokenizer.from_pretrained(TINY).apply_chat_template(
        messages, tools=[WEATHER], add_generation_prompt=True, return_dict=False
    )
    assert ids_of(qwen_prompts, messages, [WEATHER]) == expected


@pytest.mark.parametrize("name", ["qwen", "smollm"])
@pytest.mark.parametrize("begun", ["1, 2,", "1, 2, ", "\n{\n", "Hi", "<think>\nWell\n</think>\n\nIt"])
def test_a_final_message_is_continued_as_in_transformers(request, name, begun):
    from transformers import AutoTokenizer

    checkpoint, messages = request.getfixturevalue(name), [user("Hi"), {"role": "assistant", "content": begun}]
    expected = AutoTokenizer.from_pretrained(checkpoint.folder).apply_chat_template(
        messages, continue_final_message=True, return_dict=False
    )
    assert ids_of(builder(checkpoint, 49152), messages, continue_final_message=True) == expected


@pytest.mark.parametrize(("begun", "is_reasoning"), [("It", False), ("<think>So", True), ("<think>a</think>b", False)])
def test_a_final_message_may_end_within_its_reasoning(by_format, begun, is_reasoning):
    messages = [user("Hi"), {"role": "assistant", "content": begun}]
    reply = chat_prompt(by_format["hermes"], messages, continue_final_message=True).reply
    assert (reply.is_reasoning, reply.think_token) == (is_reasoning, None)


@pytest.mark.parametrize(
    ("asked", "given"), [("minimal", "low"), ("medium", "medium"), ("high", "medium"), ("max", "xhigh")]
)
def test_an_effort_becomes_the_nearest_that_the_template_takes(make_checkpoint, byte_level_json, asked, given):
    template = "{{ reasoning_effort if reasoning_effort in ('low', 'medium', 'xhigh') else raise_exception('No.') }}"
    prompts = builder(make_checkpoint({"tokenizer.json": byte_level_json, "chat_template.jinja": template}))
    assert text_of(prompts, [user("Hi")], template_kwargs={"reasoning_effort": asked}) == given


def test_other_spellings_of_a_conversation_give_the_same_prompt(qwen_prompts):
    flat = calling(None) | {"content": None, "tool_calls": [{"id": "x", "name": "get_weather", "arguments": ARGUMENTS}]}
    parts = [{"type": "text", "text": "Wea"}, {"type": "text", "text": "ther?"}]
    for call in (calling(json.dumps(ARGUMENTS)), flat):
        messages = [system(LOOP[0]["content"], "developer"), user(parts), call, *LOOP[3:]]
        given = copy.deepcopy(messages)
        assert ids_of(qwen_prompts, messages) == ids_of(qwen_prompts, LOOP)
        assert messages == given


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("arguments", ['{"city": "Os', "[1]", '{"city": "' + "o" * 9000, "[" * 9000], ids=len)
def test_arguments_that_are_no_object_become_a_short_note(by_format, name, arguments):
    prompts = by_format[name]
    text = text_of(prompts, [user("Hi"), calling(arguments), result("Bad arguments.")], [WEATHER])
    assert "[Left out, as it is not a JSON object: " in text
    assert len(text) < 1500


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("length", [2, 4, 5])
def test_a_late_system_message_leaves_the_earlier_tokens_unchanged(by_format, name, length):
    prompts, history = by_format[name], LOOP[:length]
    before, after = (ids_of(prompts, m, [WEATHER]) for m in (history, [*history, system("Be brief.", "developer")]))
    end_of_turn = prompts.controls.added["<|end_of_msg|>" if name == "k3" else "<|im_end|>"]
    shared = len(before) - before[::-1].index(end_of_turn)
    assert after[:shared] == before[:shared]
    added = prompts.tokenizer.decode(after[shared:])
    assert 0 < added.index("system") < added.index("Be brief.") < added.index("assistant")


def test_system_messages_keep_their_places(qwen_prompts):
    messages = [system("A"), system("B"), user("C"), system("D"), system("E"), *LOOP[2:4], system("F"), LOOP[4]]
    turns = text_of(qwen_prompts, messages).split("<|im_start|>")[1:]
    roles = " ".join(turn.split()[0] for turn in turns)
    assert roles == "system user system system assistant user system assistant"
    assert [turns[i] for i in (0, 2, 3, 6)] == [f"system\n{text}<|im_end|>\n" for text in ("A\n\nB", *"DEF")]


def test_a_template_with_no_place_for_it_gets_it_from_the_user(make_checkpoint, byte_level_json):
    source = "{% for m in messages if m.role != 'system' %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    prompts = builder(make_checkpoint({"tokenizer.json": byte_level_json, "chat_template.jinja": source}))
    messages = [user("A"), system("B"), {"role": "assistant", "content": "C"}, system("D"), user("E")]
    assert text_of(prompts, messages) == "[user]A\n\nB[assistant]C[user]D\n\nE"


def test_a_template_that_needs_a_user_gets_an_empty_one(make_checkpoint, byte_level_json, by_format):
    source = (
        "{{ raise_exception('No user') if 'user' not in messages | map(attribute='role') }}"
        "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    )
    prompts = builder(make_checkpoint({"tokenizer.json": byte_level_json, "chat_template.jinja": source}))
    assert text_of(prompts, [system("A")]) == "[system]A[user]"
    assert text_of(prompts, [system("A"), result("B")]) == "[system]A[user][tool]B"
    assert "user" not in text_of(by_format["hermes"], [system("A")])


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_typed_control_token_is_text(by_format, name):
    prompts = by_format[name]
    controls = {text: token for text, token in prompts.controls.added.items() if text.startswith("<|")}

    def prompt(text, key):
        messages = [system(text), user(text), calling({key: [text]}), result(text), system(text), user(text)]
        return ids_of(prompts, messages, [tool("get_weather", **{key: {"description": text}})])

    typed = "".join(controls)
    hostile, harmless = prompt(typed, "<|im_start|"), prompt("TEXT", "KEY7")
    assert [t for t in hostile if t in controls.values()] == [t for t in harmless if t in controls.values()]
    decode = prompts.tokenizer.decode
    assert decode(hostile) == decode(harmless).replace("TEXT", typed).replace("KEY7", "<|im_start|")


def test_a_typed_control_token_gains_no_space_from_sentencepiece(make_checkpoint, sentencepiece_json):
    files = {"tokenizer.json": sentencepiece_json, "chat_template.jinja": "{{ messages[0].content }}</s>"}
    prompts = builder(make_checkpoint(files))
    token_ids = ids_of(prompts, [user("a</s>b")])
    assert (prompts.tokenizer.decode(token_ids), token_ids.count(2)) == ("a</s>b</s>", 1)


def test_kimi_sees_the_ids_that_it_would_have_written(by_format):
    text = text_of(by_format["kimi"], [*LOOP[:4], *LOOP[2:4]])
    assert [text.count(f"functions.get_weather:{index}") for index in (0, 1)] == [2, 2]


def test_with_no_choice_of_tools_the_model_sees_none(qwen_prompts):
    assert ids_of(qwen_prompts, LOOP, [WEATHER], tool_choice="none") == ids_of(qwen_prompts, LOOP)


@pytest.mark.parametrize("first_role", ["system", "user"])
def test_a_template_with_no_tools_gets_them_as_text(make_checkpoint, byte_level_json, first_role):
    source = (
        "{% for m in messages %}"
        f"{{{{ raise_exception('No such role') if m.role not in ['{first_role}', 'user', 'assistant'] }}}}"
        "{{ raise_exception('Alternate') if not loop.first and m.role == loop.previtem.role }}"
        "[{{ m.role }}]{{ m.content }}{% endfor %}"
    )
    prompts = builder(make_checkpoint({"tokenizer.json": byte_level_json, "chat_template.jinja": source}))
    messages = [user("Ask"), calling({"city": "Ås"}), result("rain"), result("wind"), user("More")]
    text = text_of(prompts, [system("Rule"), *messages], [WEATHER])
    call = '[assistant]<tool_call>[{"name": "get_weather", "arguments": {"city": "Ås"}}]</tool_call>[user]'
    places = [text.index(part) for part in (f"[{first_role}]Rule", '"days"', "Ask", call, "rain", "wind", "More")]
    assert places == sorted(places)
    assert text_of(prompts, messages, [WEATHER], tool_choice="none") == "[user]" + text[text.index("Ask") :]
    assert text_of(prompts, [user("Hi")], [WEATHER], tool_choice="none") == "[user]Hi"


def test_each_call_gets_a_turn_where_the_template_takes_only_one(by_format):
    calls = [{"id": city, "name": "get_weather", "arguments": {"city": city}} for city in ("Oslo", "Bern")]
    results = [result(f"{city}'s") | {"tool_call_id": city} for city in ("Bern", "Oslo")]
    messages = [user("Ask"), {"role": "assistant", "tool_calls": calls}, *results]
    messages.append({"role": "assistant", "content": "Done", "tool_calls": []})
    text = text_of(by_format["llama3"], messages, [WEATHER])
    assert re.findall("\"Oslo|\"Bern|Oslo's|Bern's|Done", text) == ['"Bern', "Bern's", '"Oslo', "Oslo's", "Done"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": []}, "messages is empty"),
        ({"messages": "Hi"}, "messages must be a list"),
        ({"messages": user("Hi")}, "messages must be a list"),
        ({"messages": [user("Hi"), "Hi"]}, r"messages\[1\] must be an object, not str"),
        ({"messages": [{"content": "Hi"}]}, r"messages\[0\] has no role"),
        ({"messages": [system("Hi", "robot")]}, r"messages\[0\].role is 'robot'"),
        ({"messages": [system("Hi", ["user"])]}, r"messages\[0\].role is \['user'\]"),
        ({"messages": [user(None)]}, r"messages\[0\] has no content"),
        ({"messages": [user(5)]}, r"messages\[0\].content must be a string"),
        ({"messages": [user([{"type": "text"}])]}, r"content\[0\] must be a text part"),
        ({"messages": [user([{"type": "image", "image": object()}])]}, r"content\[0\] has type 'image'"),
        ({"messages": [{"role": "assistant", "tool_calls": "weather"}]}, r"messages\[0\].tool_calls must be a list"),
        ({"messages": [user("Hi") | {"name": object()}]}, r"messages\[0\].name holds a value of type object"),
        ({"template_kwargs": [1]}, "chat_template_kwargs must be an object"),
        ({"template_kwargs": {"messages": []}}, "may not set messages"),
        ({"tools": WEATHER}, "tools must be a list"),
        ({"tools": ["weather"]}, r"tools\[0\] must be an object"),
        ({"tools": [CYCLE]}, "nested more than"),
        ({"tools": [{"type": "web_search"}]}, r"tools\[0\].type"),
        ({"tools": [{"function": 3}]}, r"tools\[0\].function.name"),
        ({"tools": [{"name": "f", "parameters": []}]}, r"tools\[0\].parameters"),
        ({"tools": [{"name": "f", "parameters": {"properties": [1]}}]}, "properties"),
        ({"tools": [{"name": "f", "parameters": {"required": [[]]}}]}, "required"),
        ({"tools": [WEATHER, WEATHER]}, "second tool"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tool_choice": "any"}, "tool_choice must be"),
        ({"tools": [WEATHER], "tool_choice": {"type": "function", "function": {"name": "f"}}}, "not among"),
        ({"parallel_tool_calls": 1}, "parallel_tool_calls"),
        ({"messages": [user("Hi"), calling([])]}, r"messages\[1\].tool_calls\[0\].function.arguments must be an"),
        ({"continue_final_message": True}, "only if it is the assistant's"),
        ({"messages": [user("Hi"), calling({})], "continue_final_message": True}, "has no calls"),
        ({"continue_final_message": "yes"}, "continue_final_message must be true or false"),
        ({"messages": [user("Hi"), calling({}, name=None)]}, "function with a name"),
    ],
)
def test_mistakes_are_named(qwen_prompts, fields, cause):
    with pytest.raises(RequestError, match=cause):
        ids_of(qwen_prompts, **{"messages": [user("Hi")]} | fields)
