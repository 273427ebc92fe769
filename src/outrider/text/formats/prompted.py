"""Calls for a template that has none that we read. The prompt describes them, and history holds them as text."""

import json
from itertools import groupby
from typing import Any

from outrider.text.formats.base import Definitions, Messages, arguments_grammar
from outrider.text.formats.hermes import Hermes
from outrider.text.lark import Lark
from outrider.text.tools import Tool, ToolSet

_INSTRUCTIONS = """\
You can call these tools:
<tools>{tools}</tools>

To call tools, reply in this format, with no other text:
<tool_call>[{{"name": "tool_name", "arguments": {{"argument1": "value1"}}}}]</tool_call>
If no tool is needed, answer in plain words."""
# Without it, a small model calls again, or repeats the result as it stands.
_AFTER_RESULTS = "The call is done, so do not repeat it. If this is enough, explain the result to me in plain words."
_RESULT_ROLES = ("tool", "ipython")


class Prompted(Hermes):
    """Hermes's calls, in a list. `scripts/check-tool-calls` measures how well a small model takes the wording."""

    def __init__(self, *, has_system_role: bool) -> None:
        self._system_role = "system" if has_system_role else "user"

    def adapt(self, messages: Messages, tools: Definitions) -> tuple[Messages, Definitions]:
        turns: Messages = []
        for is_result, run in groupby(messages, lambda message: message["role"] in _RESULT_ROLES):
            turns += map(self._as_text, run)
            turns += [{"role": "user", "content": _AFTER_RESULTS}] * is_result
        if tools:
            place = next((index for index, message in enumerate(messages) if message["role"] != "system"), len(turns))
            turns.insert(place, {"role": self._system_role, "content": _INSTRUCTIONS.format(tools=_dump(tools))})
        joined: Messages = []
        for turn in turns:  # a template may insist that roles alternate
            if joined and joined[-1]["role"] == turn["role"] != "assistant":
                turn = {**turn, "content": f"{joined.pop()['content']}\n\n{turn['content']}"}
            joined.append(turn)
        return joined, None

    def calls_grammar(self, lark: Lark, tool_set: ToolSet, *, may_follow_text: bool) -> str:
        start = lark.bare_string({}, self.call_open) if may_follow_text else lark.markup(self.call_open)
        body = self.any_body_grammar(lark, tool_set)
        more = f"({lark.markup(', ')} {body})*" * tool_set.is_parallel
        return f"{start} {lark.markup('[')} {body} {more} {lark.markup(']' + self.call_close)}"

    def body_grammar(self, lark: Lark, tool: Tool) -> str:
        head = f'{{"name": {_dump(tool.name)}, "arguments": '
        return " ".join([lark.markup(head), arguments_grammar(lark, tool), lark.markup("}")])

    def _as_text(self, message: dict[str, Any]) -> dict[str, Any]:
        if message["role"] in _RESULT_ROLES:
            return {"role": "user", "content": f"Result:\n{message['content']}"}
        turn = {key: value for key, value in message.items() if key != "tool_calls"}
        if calls := [call["function"] for call in message.get("tool_calls", ())]:
            turn["content"] = f"{turn['content']}\n{self.call_open}{_dump(calls)}{self.call_close}".lstrip()
        return turn | {"role": self._system_role} if turn["role"] == "system" else turn


def _dump(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
