"""How a family of templates writes reasoning and tool calls."""

from collections.abc import Mapping
from typing import Any

from outrider.text.lark import Lark
from outrider.text.tools import Tool

Call = tuple[str, dict[str, Any]]  # a name and its arguments


class ReplyFormat:
    """The tags with which a model writes reasoning and calls. This base has think tags, and no calls.

    A reply in full is think_open REASONING think_close think_gap TEXT, and then either answer_close or
    calls_open (call_open BODY call_close, with calls_gap between them) calls_close.
    """

    think_open, think_close, think_gap = "<think>", "</think>", "\n\n"
    answer_close = ""
    calls_open = calls_gap = calls_close = ""
    call_open = call_close = ""
    body_start = ""  # a call_open that goes on in any other way, blanks aside, is prose
    silent_tags: tuple[str, ...] = ()  # no part of the text

    def is_used_in(self, prompt: str) -> bool:
        """Whether a rendered conversation that has a call is in this format."""
        return False

    def call_id(self, name: str, index: int) -> str | None:
        """The id that the model expects for a conversation's call, if it cares."""
        return None

    def read_call(self, body: str, tools: Mapping[str, Tool]) -> Call:
        """The call in a body. Raises ValueError if it is malformed. The name may be that of no tool."""
        raise NotImplementedError

    def body_grammar(self, lark: Lark, tool: Tool) -> str:
        """The grammar of a body that calls this tool."""
        raise NotImplementedError


def parameters_of(name: str, tools: Mapping[str, Tool]) -> Mapping[str, Any]:
    return tools[name].parameters if name in tools else {}


def arguments_grammar(lark: Lark, tool: Tool) -> str:
    """All of a call's arguments as one JSON object. As in the other formats, they are those that the tool names."""
    schema = {"type": "object", **tool.parameters}
    names_all = "properties" in schema and not schema.keys() & {"allOf", "$ref"}
    if names_all and set(schema.get("required") or ()) <= set(schema["properties"] or ()):
        schema.setdefault("additionalProperties", False)
    return lark.json_argument(schema, None, is_strict=tool.is_strict)
