"""Calls as Llama 3.1 and later write them: a JSON object, which a tag may open and none closes."""

import json
import re

from outrider.text.formats.base import Definitions, Messages, arguments_grammar
from outrider.text.formats.hermes import Hermes
from outrider.text.lark import Lark
from outrider.text.tools import Tool, ToolSet


class Llama3(Hermes):
    call_open, call_close = "<|python_tag|>", ""

    def is_used_in(self, prompt: str) -> bool:
        return re.search(r'\n\s*\{"name": "probe", "parameters": \{"key"', prompt) is not None

    def adapt(self, messages: Messages, tools: Definitions) -> tuple[Messages, Definitions]:
        """Gives each call a turn of its own, before its result, as the template takes exactly one."""
        turns: Messages = []
        waiting: Messages = []
        for message in messages:
            if message["role"] in ("tool", "ipython") and waiting:
                ids = [turn["tool_calls"][0].get("id") for turn in waiting]
                turns.append(waiting.pop(ids.index(found) if (found := message.get("tool_call_id")) in ids else 0))
            else:
                turns, waiting = turns + waiting, []
            if calls := message.get("tool_calls"):
                waiting = [message | {"tool_calls": [call]} for call in calls]
            else:
                turns.append({key: value for key, value in message.items() if key != "tool_calls"})
        return turns + waiting, tools

    def text_grammar(self, lark: Lark) -> str:
        return lark.regex(r"(?s:\s*([^\s{].*)?)")

    def calls_grammar(self, lark: Lark, tool_set: ToolSet, *, may_follow_text: bool) -> str:
        # It was trained on one call to a turn.
        return f"({lark.markup(self.call_open)})? {self.any_body_grammar(lark, tool_set)}"

    def body_grammar(self, lark: Lark, tool: Tool) -> str:
        # In JSON's own lexemes, as llguidance must tell it from an answer in JSON with no looking back.
        head = ["{", '"name"', ":", " ", json.dumps(tool.name, ensure_ascii=False), ",", " ", '"parameters"', ":", " "]
        return " ".join([*map(lark.markup, head), arguments_grammar(lark, tool), lark.markup("}")])
