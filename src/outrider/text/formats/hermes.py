"""Calls as Hermes, Qwen2.5, Qwen3 and Qwen3-Next write them: a JSON object between tags."""

import json
import re
from collections.abc import Mapping

from outrider.text.arguments import from_json, load_json
from outrider.text.formats.base import Call, ReplyFormat, arguments_grammar, parameters_of
from outrider.text.lark import Lark
from outrider.text.tools import Tool


class Hermes(ReplyFormat):
    call_open, call_close, calls_gap = "<tool_call>", "</tool_call>", "\n"
    body_start = "{"

    def is_used_in(self, prompt: str) -> bool:
        return re.search(r'<tool_call>\s*\{"name"', prompt) is not None

    def read_call(self, body: str, tools: Mapping[str, Tool]) -> Call:
        match load_json(body):
            case {"name": str(name), **rest}:
                return name, from_json(rest.get("arguments") or {}, parameters_of(name, tools))
        raise ValueError("no name")

    def body_grammar(self, lark: Lark, tool: Tool) -> str:
        head = f'\n{{"name": {json.dumps(tool.name, ensure_ascii=False)}, "arguments": '
        return " ".join([lark.markup(head), arguments_grammar(lark, tool), lark.markup("}\n")])
