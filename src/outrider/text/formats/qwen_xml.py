"""Qwen3.5's calls. They look like XML, but nothing in a value is escaped, and only the schema gives its type."""

import re
from collections.abc import Mapping

from outrider.text.arguments import Schema, alternatives, from_text, properties
from outrider.text.formats.base import Call, ReplyFormat, parameters_of
from outrider.text.lark import Lark
from outrider.text.tools import Tool

_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>\s*+(.*)</function>\s*", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>\s*(?=<parameter=|\Z)", re.DOTALL)
_VALUE_CLOSE = "\n</parameter>\n"


class QwenXml(ReplyFormat):
    call_open, call_close, calls_gap = "<tool_call>", "</tool_call>", "\n"
    body_start = "<function="

    def is_used_in(self, prompt: str) -> bool:
        return re.search(r"<tool_call>\s*<function=", prompt) is not None

    def read_call(self, body: str, tools: Mapping[str, Tool]) -> Call:
        function = _FUNCTION.fullmatch(body)
        if not function:
            raise ValueError("no function")
        name, arguments, position = function[1].strip(), {}, 0
        while position < len(function[2]):
            parameter = _PARAMETER.match(function[2], position)
            if not parameter:
                raise ValueError("no parameter")
            key, position = parameter[1], parameter.end()
            arguments[key] = from_text(parameter[2], key, parameters_of(name, tools))
        return name, arguments

    def body_grammar(self, lark: Lark, tool: Tool) -> str:
        parts = [lark.markup(f"\n<function={tool.name}>\n")]
        for key, schema in properties(tool.parameters).items():
            parameter = lark.markup(f"<parameter={key}>\n") + " " + _value_grammar(lark, schema, tool)
            parts.append(parameter if key in (tool.parameters.get("required") or ()) else f"({parameter})?")
        return " ".join([*parts, lark.markup("</function>\n")])


def _value_grammar(lark: Lark, schema: Schema, tool: Tool) -> str:
    options = alternatives(schema, tool.parameters)
    strings = [option for option in options if option["type"] == "string"]
    others = [option for option in options if option["type"] != "string"]
    rules = [lark.bare_string(option, _VALUE_CLOSE) for option in strings]
    if others:
        value = lark.json_argument({"anyOf": others}, tool.parameters, is_strict=tool.is_strict)
        rules.append(f"{value} {lark.markup(_VALUE_CLOSE)}")
    return lark.either(rules)
