import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from outrider.errors import RequestError
from outrider.text import ChatTemplate
from outrider.text.conversation import with_reasoning_aliases
from outrider.text.messages import check_messages

HI = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "<Zürich> & 'more'", "parameters": {}}}]
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "北京", "days": [1, 2.5, None]}}}
MESSAGES = st.fixed_dictionaries(
    {"role": st.sampled_from(["user", "assistant", "tool"]), "content": st.text(max_size=8)},
    optional={"reasoning": st.text(max_size=4), "tool_calls": st.sampled_from([None, [CALL], [CALL, CALL]])},
)


def render_ours(template, messages, **options):
    """transformers also drops null fields and gives the reasoning its other names, which we do before rendering."""
    return template.render([with_reasoning_aliases(message) for message in check_messages(messages)], **options)


def render_theirs(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, tokenize=False, **{"add_generation_prompt": True} | options)


@pytest.mark.parametrize("name", ["qwen", "smollm"])
def test_conversations_render_as_in_transformers(name, request):
    checkpoint = request.getfixturevalue(name)
    ours, theirs = ChatTemplate.load(checkpoint), AutoTokenizer.from_pretrained(checkpoint.folder)

    @settings(derandomize=True, deadline=None, max_examples=60)
    @given(st.lists(MESSAGES, min_size=1, max_size=5), st.sampled_from([None, TOOLS]), *[st.booleans()] * 3)
    def check(messages, tools, system, prompt, thinking):
        messages = [{"role": "system", "content": " Be brief. "}] * system + messages
        options, extra = {"tools": tools, "add_generation_prompt": prompt}, {"enable_thinking": thinking}
        expected = render_theirs(theirs, messages, **options, **extra)
        assert render_ours(ours, messages, **options, template_kwargs=extra) == expected

    check()


@pytest.mark.parametrize(
    "source",
    [
        "{{ tools | tojson }}{{ tools | tojson(indent=2, sort_keys=true) }}{{ tools | tojson(ensure_ascii=true) }}",
        "{{ tools | tojson(separators=(',', ':')) + '<' }}",
        "{{ bos_token }}|{{ eos_token }}|{{ pad_token }}|{{ image_token }}|{{ documents is none }}",
        "{% for i in range(9) %}\n  {% if i == 1 %}{% continue %}{% elif i > 3 %}{% break %}{% endif %}\n{{ i }}\n"
        "{% endfor %}\n\n",
        "{% for c in 'abc' if c != 'b' %}{{ loop.length }}{{ loop.revindex }}{{ loop.last }}{% endfor %}",
        "{% for c in absent %}a{% else %}none{% endfor %}{% for k, v in messages[0].items() %}{{ k ~ v }}{% endfor %}",
        "{% set x = 1 %}{% generation %}\n{% set x = 2 %}{{ x }}{% endgeneration %}{{ x }}",
        "{% macro m(n) %}{% for _ in [1] %}{{ '-' * n ~ 2**n ~ (m(n - 1) if n) }}{% endfor %}{% endmacro %}{{ m(3) }}",
        "{% set n = namespace(self=[1] + [2]) %}{{ n.self }}{{ dict(context=1, function=2) }}",
        "{{ strftime_now('%Y') | length }}{{ strftime_now('%%') }}",
        "{{ strftime_now('%-d %-m, %%-d') }}",
        "{{ messages | tojson }}",
    ],
)
def test_the_dialect_is_transformers(make_checkpoint, sentencepiece_json, source):
    config = {"tokenizer_class": "LlamaTokenizer", "chat_template": source, "image_token": "<img>", "pad_token": None}
    checkpoint = make_checkpoint({"tokenizer.json": sentencepiece_json, "tokenizer_config.json": config})
    messages = [*HI, {"role": "assistant", "content": None, "reasoning": "Hm", "tool_calls": [CALL]}]
    expected = render_theirs(AutoTokenizer.from_pretrained(checkpoint.folder), messages, tools=TOOLS)
    assert render_ours(ChatTemplate.load(checkpoint), messages, tools=TOOLS) == expected


NAMED = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"tokenizer_config.json": {"chat_template": NAMED}}, ("plain", "tools")),
        ({"tokenizer_config.json": {"chat_template": NAMED}, "chat_template.jinja": "file"}, ("file", "file")),
        ({"chat_template.jinja": "plain", "additional_chat_templates/tool_use.jinja": "tools"}, ("plain", "tools")),
        ({"chat_template.json": {"chat_template": "json"}}, ("json", "json")),
        ({"chat_template.jinja": "\ufeff{% if true %}\r\na\r\nb{% endif %}\r\n"}, ("a\nb", "a\nb")),
    ],
)
def test_where_templates_are_kept(make_checkpoint, files, expected):
    template = ChatTemplate.load(make_checkpoint(files))
    assert (template.render(HI), template.render(HI, tools=TOOLS)) == expected


def test_a_base_model_has_no_template(make_checkpoint):
    assert ChatTemplate.load(make_checkpoint({"tokenizer_config.json": {"chat_template": None}})) is None


@pytest.mark.parametrize(
    ("files", "fault"),
    [
        ({"chat_template.jinja": "\n{% if %}"}, "broken at line 2"),
        ({"chat_template.jinja": "{{ raise_exception('Roles must alternate') }}"}, "Roles must alternate"),
        ({"chat_template.jinja": "{{ 1 / 0 }}"}, "division by zero"),
        ({"chat_template.jinja": "{{ messages.append(1) }}"}, "unsafe"),
        ({"chat_template.jinja": "{{ messages.__class__.__name__ }}"}, "unsafe"),
        ({"chat_template.jinja": "{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}"}, "recursion"),
        ({"chat_template.jinja": b"\xff"}, "not UTF-8"),
        ({"chat_template.json": "{"}, "not valid JSON"),
        ({"tokenizer_config.json": {"chat_template": 5}}, "must be a string"),
        ({"tokenizer_config.json": {"chat_template": NAMED[1:]}}, "no default chat template, only: tool_use"),
    ],
)
def test_a_broken_template_loads_and_fails_at_render(make_checkpoint, files, fault):
    template = ChatTemplate.load(make_checkpoint(files))
    with pytest.raises(RequestError, match=fault):
        template.render(HI)
