"""Kimi K3's replies: nested elements, whose brackets are tokens. Each argument names its own type."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from outrider.text.arguments import Schema, alternatives, from_json, from_text, properties
from outrider.text.formats.base import Call, ReplyFormat, parameters_of
from outrider.text.lark import Lark
from outrider.text.tools import Tool


def _open(tag: str) -> str:
    return f"<|open|>{tag}<|sep|>"


def _close(tag: str) -> str:
    return f"<|close|>{tag}<|sep|>"


_HEAD = re.compile(r'\s*tool="([^"]*)"[^<]*<\|sep\|>\s*')
_ELEMENT = re.compile(r'<\|open\|>(argument|json)((?: \w+="[^"]*")*)<\|sep\|>(.*?)<\|close\|>\1<\|sep\|>\s*', re.DOTALL)
_ATTRIBUTE = re.compile(r'(\w+)="([^"]*)"')


class KimiK3(ReplyFormat):
    think_open, think_close, think_gap = _open("think"), _close("think"), _open("response")
    answer_close = _close("response") + _close("message")
    calls_open, calls_close = _close("response") + _open("tools"), _close("tools") + _close("message")
    call_open, call_close = "<|open|>call", _close("call")
    body_start = 'tool="'
    silent_tags = (_open("response"), _close("response"), _open("tools"), _close("tools"), _close("message"))

    def is_used_in(self, prompt: str) -> bool:
        return self.call_close in prompt

    def read_call(self, body: str, tools: Mapping[str, Tool]) -> Call:
        head = _HEAD.match(body)
        if not head:
            raise ValueError("no tool")
        name, position = _unescaped(head[1]), head.end()
        arguments: dict[str, Any] = {}
        parameters = parameters_of(name, tools)
        while position < len(body):
            element = _ELEMENT.match(body, position)
            if not element:
                raise ValueError("no argument")
            attributes, text, position = dict(_ATTRIBUTE.findall(element[2])), element[3], element.end()
            key = _unescaped(attributes.get("key", ""))
            if element[1] == "json":
                arguments |= from_json(text, parameters)
            else:
                arguments[key] = text if attributes.get("type") == "string" else from_text(text, key, parameters)
        return name, from_json(arguments, parameters)

    def body_grammar(self, lark: Lark, tool: Tool) -> str:
        parts = [lark.markup(f' tool="{_escaped(tool.name)}" index="'), lark.regex("[0-9]{1,6}")]
        parts.append(lark.markup('"<|sep|>'))
        for key, schema in properties(tool.parameters).items():
            argument = lark.either(_argument_grammars(lark, key, schema, tool))
            parts.append(argument if key in (tool.parameters.get("required") or ()) else f"{argument}?")
        return " ".join(parts)


def _argument_grammars(lark: Lark, key: str, schema: Schema, tool: Tool) -> Iterator[str]:
    for option in alternatives(schema, tool.parameters):
        kind = "number" if option["type"] == "integer" else option["type"]
        head = lark.markup(_open(f'argument key="{_escaped(key)}" type="{kind}"'))
        if kind == "string":
            yield f"{head} {lark.bare_string(option, _close('argument'))}"
        else:
            value = lark.json_argument(option, tool.parameters, is_strict=tool.is_strict)
            yield f"{head} {value} {lark.markup(_close('argument'))}"


def _escaped(attribute: str) -> str:
    return attribute.replace("&", "&amp;").replace('"', "&quot;")


def _unescaped(attribute: str) -> str:
    return attribute.replace("&quot;", '"').replace("&amp;", "&")
