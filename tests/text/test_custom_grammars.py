"""A custom tool's input is held to its grammar, in each format of calls."""

import json
import random
import re

import pytest
from llguidance import regex_to_lark

from outrider import SamplingParams
from outrider.errors import RequestError
from outrider.server.protocols.fields import Grammar, custom_tool
from outrider.text.json_pattern import json_pattern
from outrider.text.reply import ReplyReader
from tests.support.chats import TEMPLATES, WEATHER, chat_prompt, user, write_with_format
from tests.support.walks import Walker

# The first two are model-written, for the inputs of Codex's apply_patch and exec.
PATCH = r"""
start: "*** Begin Patch" LF edit+ "*** End Patch" LF?

edit: "*** Add File: " path ("+" rest)+ -> add
    | "*** Delete File: " path
    // A file may be renamed as it is changed.
    | "*** Update File: " path ["*** Move to: " path] (hunk+ ("*** End of File" LF)?)?
hunk: ("@@" | "@@ " /(.+)/) LF | ("+" | "-" | " ") rest
path: /(.+)/ LF
rest: /(.*)/ LF

%import common.LF
"""
PROGRAM = r"""
start: [OPTIONS /\r?\n/] CODE
OPTIONS: /[ \t]*\/\/ @exec:[^\r\n]*/
CODE: /[\s\S]+/
"""
LISTS = r"""
?start: list
list.2: "(" item ~ 0..2 ")"  # it holds itself
item: list | NUMBER | TEXT | "nil"i | "a".."c" "\x22"
%import common (WS, INT)
%import common.ESCAPED_STRING -> TEXT
NUMBER: "-"? INT
%ignore WS
"""
CASES = {
    "patch": (
        ("lark", PATCH),
        [
            '*** Begin Patch\n*** Add File: é.py\n+\tprint("a\\n")\n+\n*** End Patch',
            "*** Begin Patch\n*** Update File: a\n@@ def f():\n-</parameter>\n+b\n*** End of File\n*** End Patch\n",
        ],
        ["*** Begin Patch\n*** End Patch", "*** Begin Patch\n*** Add File: a\nb\n*** End Patch"],
    ),
    "program": (("lark", PROGRAM), ['// @exec: {"a": 1}\nrun("\\\\");\n', "\x01"], [""]),
    "lists": (("lark", LISTS), ['(-1\n\t("a\\"b" NiL))', '(b")', "()"], ["(1", "(nil nil nil)", "(- 1)", '(d")']),
    "regex": (("regex", r'^(?i)\d{2}/"[^a-z]?\n$'), ['12/"\n', '12/"\\\n'], ['1/"\n', '12/"A\n', '12/"']),
    "nothing": (("regex", "a*"), ["", "aa"], ["b"]),
}
CALLS = {
    "xml": "<tool_call>\n<function=f>\n<parameter=input>\n{text}\n</parameter>\n</function>\n</tool_call>",
    "hermes": '<tool_call>\n{{"name": "f", "arguments": {json}}}\n</tool_call>',
    "llama3": '{{"name": "f", "parameters": {json}}}',
    "plain": '<tool_call>[{{"name": "f", "arguments": {json}}}]</tool_call>',
    "kimi": "<|tool_calls_section_begin|><|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>{json}"
    "<|tool_call_end|><|tool_calls_section_end|>",
    "k3": '<|close|>response<|sep|><|open|>tools<|sep|><|open|>call tool="f" index="1"<|sep|>'
    '<|open|>argument key="input" type="string"<|sep|>{text}<|close|>argument<|sep|>'
    "<|close|>call<|sep|><|close|>tools<|sep|><|close|>message<|sep|>",
}


@pytest.fixture(scope="module")
def walkers(tmp_path_factory):
    return {form: Walker(write_with_format(tmp_path_factory.mktemp(form), form)) for form in TEMPLATES}


def compiled(walker, syntax, definition, choice="required"):
    """The grammar of a reply that may call the tool, or another, and its prompt."""
    tools = [custom_tool(name, None, Grammar(syntax=syntax, definition=definition)) for name in "fg"]
    how = {"tool_choice": choice, "template_kwargs": {"enable_thinking": False}}
    prompt = chat_prompt(walker.prompts, [user("Hi")], [*tools, WEATHER], **how)
    return walker.prompts.grammars.compile(SamplingParams(), prompt.reply), prompt


def calls_in(walker, prompt, tokens):
    reader = ReplyReader(walker.prompts.tokenizer, prompt, (), 0)
    for token in tokens:
        reader.push(token)
    reader.finish(is_cut=False)
    return [(call["name"], call["arguments"]) for call in reader.tool_calls]


@pytest.mark.parametrize("choice", ["required", "auto"])
@pytest.mark.parametrize("form", TEMPLATES)
@pytest.mark.parametrize("case", CASES)
def test_a_call_may_have_the_inputs_that_fit_and_no_others(walkers, case, form, choice):
    walker, (definition, good, bad) = walkers[form], CASES[case]
    grammar, prompt = compiled(walker, *definition, choice)
    for text in good + bad:
        call = CALLS[form].format(text=text, json=json.dumps({"input": text}, ensure_ascii=False))
        tokens = walker.prompts.tokenizer.encode(call)
        if text in good:
            assert walker.follows(grammar, tokens), text
            assert calls_in(walker, prompt, tokens) == [("f", {"input": text})]
        else:
            assert not walker.follows(grammar, tokens), text


@pytest.mark.parametrize("form", TEMPLATES)
def test_any_walk_through_the_grammar_is_read_as_a_call_that_fits(walkers, form):
    walker, source = walkers[form], 'start: (/[^a-z]/ | "\\"\\\\" | LF)~1..4 /.?/s\n%import common.LF'
    grammar, prompt = compiled(walker, "lark", source, {"type": "function", "function": {"name": "f"}})
    for seed in range(15):
        [(name, arguments)] = calls_in(walker, prompt, walker.walk(grammar, seed))
        assert name == "f"
        assert re.fullmatch(r'(?s)([^a-z]|"\\){1,4}.?', arguments["input"])


def random_pattern(rng, depth):
    if not depth:
        return rng.choice(["a", "n", '"', ".", "\t", r"\\", r"\n", r"\x22", r"\s", r"\W", "[^n]", r"[]\\]", "[ -a]"])
    one, other = (random_pattern(rng, rng.randrange(depth)) for _ in range(2))
    shape = rng.choice(["{}{}", "({}|{})", "(?s:{}){}", "(?-s:{}){}", "(?i:{}{})", "({})*{}", "(?:{}){{1,2}}{}"])
    return shape.format(one, other)


def test_a_pattern_for_json_matches_the_spellings_of_what_the_original_matches(walkers):
    rng, walker, matches = random.Random(0), walkers["xml"], 0
    for _ in range(60):
        pattern = random_pattern(rng, 3)
        grammar = walker.prompts.grammars.compile(SamplingParams(regex=json_pattern(regex_to_lark(pattern, "dw"))))
        for _ in range(40):
            text = "".join(rng.choices('anN"\\\n\t\x00]', k=rng.randint(1, 3)))
            is_match = bool(re.fullmatch(pattern, text))
            tokens = [*walker.prompts.tokenizer.encode(json.dumps(text)[1:-1]), min(walker.prompts.end_tokens)]
            assert (grammar.matcher().count_allowed(tokens) == len(tokens)) == is_match, (pattern, text)
            matches += is_match
    assert matches > 50


@pytest.mark.parametrize("form", ["xml", "hermes"])
@pytest.mark.parametrize(
    ("syntax", "definition", "cause"),
    [
        ("lark", "", "no rule named start"),
        ("lark", "start: other", "does not define 'other'"),
        ("lark", 'start: "a"\nstart: "b"', "defines 'start' twice"),
        ("lark", 'start: A\nA: b\nb: "b"', "the rule 'b' in a terminal"),
        ("lark", 'start: "a"\n  | <|im_start|>', r"line 2 .* at '<\|im_start\|>'"),
        ("lark", "start: %json {}", "not supported, at '%json"),
        ("lark", "start[max_tokens=3]: /a+/", "line 1"),
        ("lark", "start: ~/a/", "line 1"),
        ("lark", "start: A\n%import other.A", "line 2"),
        ("lark", "start: A\n%import common.A", "Unknown common regex"),
        ("lark", 'start: ("a"', "Expected"),
        ("lark", r'start: "\q"', "invalid escape"),
        ("lark", 'start: "aa".."z"', "single characters"),
        ("lark", "start: " + "(" * 800 + '"a"' + ")" * 800, "750 levels"),
        ("lark", "start: " + "/a/ " * 300, "256 patterns"),
        ("lark", "#" * 40_000, "32,768 characters"),
        ("regex", "[a", "unclosed character class"),
        ("regex", "[z-a]", "invalid"),
        ("regex", "(?=a)a", "look-around"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_grammar_is_refused_with_its_cause(walkers, form, syntax, definition, cause):
    with pytest.raises(RequestError, match=cause):
        compiled(walkers[form], syntax, definition)
