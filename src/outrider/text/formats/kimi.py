"""Calls as Kimi Linear and Kimi K2 write them: an id that holds the name, and then JSON."""

import re
from collections.abc import Mapping

from outrider.text.arguments import from_json
from outrider.text.formats.base import Call, ReplyFormat, arguments_grammar, parameters_of
from outrider.text.lark import Lark
from outrider.text.tools import Tool

_ARGUMENTS = "<|tool_call_argument_begin|>"
_ID = re.compile(r"(?:functions\.)?(.+?)(?::\d+)?")


class Kimi(ReplyFormat):
    think_gap = ""
    calls_open, calls_close = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
    call_open, call_close = "<|tool_call_begin|>", "<|tool_call_end|>"
    silent_tags = (calls_open, calls_close)

    def is_used_in(self, prompt: str) -> bool:
        return _ARGUMENTS in prompt

    def call_id(self, name: str, index: int) -> str:
        """The id in Kimi's form. The model copies earlier ids, and with any other its next call would have no name."""
        return f"functions.{name}:{index}"

    def read_call(self, body: str, tools: Mapping[str, Tool]) -> Call:
        head, has_arguments, arguments = body.partition(_ARGUMENTS)
        named = _ID.fullmatch(head.strip())
        if not named or not has_arguments:
            raise ValueError("no id")
        return named[1], from_json(arguments.strip() or {}, parameters_of(named[1], tools))

    def body_grammar(self, lark: Lark, tool: Tool) -> str:
        head = [lark.markup(f"functions.{tool.name}:"), lark.regex("[0-9]{1,6}"), lark.markup(_ARGUMENTS)]
        return " ".join([*head, arguments_grammar(lark, tool)])
