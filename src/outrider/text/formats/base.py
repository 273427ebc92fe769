"""How a family of templates writes reasoning and tool calls."""

import re
from collections.abc import Callable
from typing import Any

from outrider.text.arguments import Schema, properties, required_keys
from outrider.text.calls import CallWriter
from outrider.text.lark import Lark
from outrider.text.scanner import BLANKS, END, Reading, Scanner, Tags, cached_tags
from outrider.text.tools import Tool, ToolSet

Messages = list[dict[str, Any]]
Definitions = list[dict[str, Any]] | None  # of tools

_SPACES = re.compile(r"[^\S\n]*")


class ReplyFormat:
    """The tags with which a model writes reasoning and calls. This base has think tags, and no calls.

    A reply in full is think_open REASONING think_close think_gap TEXT, and then either answer_close or
    calls_open (call_open BODY call_close, with calls_gap between them) calls_close.
    """

    think_open, think_close, think_gap = "<think>", "</think>", "\n\n"
    answer_close = ""
    calls_open = calls_gap = calls_close = ""
    call_open = call_close = ""
    body_start = Tags((BLANKS,))  # a call_open that goes on in any other way is prose
    bare_starts: tuple[str, ...] = ()  # how a body begins, if it may stand without call_open
    silent_tags: tuple[str, ...] = ()  # no part of the text

    def is_used_in(self, prompt: str) -> bool:
        """Whether a rendered conversation that has a call is in this format."""
        return False

    def adapt(self, messages: Messages, tools: Definitions) -> tuple[Messages, Definitions]:
        """A conversation with tools, in a shape that the template can render."""
        return messages, tools

    def call_id(self, name: str, index: int) -> str | None:
        """The id that the model expects for a conversation's call, if it cares."""
        return None

    def read_call(self, scanner: Scanner, call: CallWriter) -> Reading[bool]:
        """Reads a body and its closing tag, or raises ValueError. Returns whether another body follows instead."""
        raise NotImplementedError

    def read_close(self, scanner: Scanner, call: CallWriter) -> Reading[None]:
        """Reads the closing tag. A model may leave it out if the reply ends there, or the line of a sure call."""
        if (yield from scanner.take(cached_tags(*((BLANKS, tag) for tag in (self.call_close, END) if tag)))):
            return
        followers = cached_tags(*((_SPACES, tag) for tag in ("\n", self.call_open) if tag))
        if not call.is_sure or not (yield from scanner.peek(followers)):
            raise ValueError("it runs on into prose")

    def text_grammar(self, lark: Lark) -> str:
        """The grammar of a free answer, in a reply that may call instead."""
        return lark.any_text()

    def calls_grammar(self, lark: Lark, tool_set: ToolSet, *, may_follow_text: bool) -> str:
        call = f"{self.any_body_grammar(lark, tool_set)} {lark.markup(self.call_close)}"
        more = f"({lark.markup(self.calls_gap)} {lark.markup(self.call_open)} {call})*" * tool_set.is_parallel
        opener = self.calls_open + self.call_open
        start = lark.bare_string({}, opener) if may_follow_text and opener else lark.markup(opener)
        return f"{start} {call} {more} {lark.markup(self.calls_close)}"

    def any_body_grammar(self, lark: Lark, tool_set: ToolSet) -> str:
        return lark.either(self.body_grammar(lark, tool) for tool in tool_set.tools.values())

    def body_grammar(self, lark: Lark, tool: Tool) -> str:
        """The grammar of a body that calls this tool."""
        raise NotImplementedError


def arguments_grammar(lark: Lark, tool: Tool) -> str:
    """All of a call's arguments as one JSON object. As in the other formats, they are those that the tool names."""
    schema = {"type": "object", **tool.parameters}
    names_all = "properties" in schema and not schema.keys() & {"allOf", "$ref"}
    if names_all and set(schema.get("required") or ()) <= set(schema["properties"] or ()):
        schema.setdefault("additionalProperties", False)
    return lark.json_argument(schema, None, is_strict=tool.is_strict)


def signatures_grammar(tool: Tool, argument_grammar: Callable[[str, Schema], str]) -> str:
    """A call's arguments one after another, in the order of the tool's schema."""

    def signature_grammar(signature: Schema) -> str:
        required = set(required_keys(signature))
        members = properties(signature).items()
        return " ".join(f"({argument_grammar(key, schema)}){'?' * (key not in required)}" for key, schema in members)

    return f"({' | '.join(map(signature_grammar, tool.signatures))})" if tool.keys else ""
