"""OpenAI's responses: the tools of a request."""

from collections.abc import Iterable, Iterator
from typing import Literal

from outrider.server.client import Json
from outrider.server.protocols.choices import TextFormat
from outrider.server.protocols.fields import Fields, Grammar, Items, Name, Tagged, custom_tool, function_tool


class FunctionTool(Fields):
    type: Literal["function"]
    name: Name
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    def plain(self, name: str) -> Json:
        return function_tool(name, self.description, self.parameters, self.strict)


class GrammarFormat(Grammar):
    type: Literal["grammar"]


class CustomTool(Fields):
    """A tool whose input is one text."""

    type: Literal["custom"]
    name: Name
    description: str | None = None
    format: Tagged[TextFormat | GrammarFormat] = TextFormat(type="text")

    def plain(self, name: str) -> Json:
        return custom_tool(name, self.description, self.format if isinstance(self.format, Grammar) else None)


class Namespace(Fields):
    type: Literal["namespace"]
    name: Name
    description: str = ""
    tools: Items[Tagged[FunctionTool | CustomTool]]


class ToolSearch(Fields):
    """A tool that finds deferred tools. It is not offered, as the model sees every tool that a request defines."""

    type: Literal["tool_search"]


Tool = FunctionTool | CustomTool | Namespace | ToolSearch
NamedTool = tuple[str, str | None, FunctionTool | CustomTool]  # after the name that the model sees, and its namespace


class ToolName(Fields):
    """A tool, as `tool_choice` names it. Some clients repeat its definition, which has no effect here."""

    type: Literal["function", "custom"]
    name: Name
    namespace: str | None = None
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    def among(self, tools: list[NamedTool]) -> str:
        """The name that the model sees. The namespace may be left out if only one has such a tool."""
        exact = qualified(self.namespace, self.name)
        found = [seen for seen, _, tool in tools if tool.name == self.name]
        return found[0] if len(found) == 1 and not self.namespace and all(exact != t[0] for t in tools) else exact


class AllowedTools(Fields):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Items[ToolName]


def named(tools: Iterable[Tool]) -> Iterator[NamedTool]:
    for tool in tools:
        if isinstance(tool, Namespace):
            yield from ((qualified(tool.name, member.name), tool.name, member) for member in tool.tools)
        elif not isinstance(tool, ToolSearch):
            yield tool.name, None, tool


def qualified(namespace: str | None, name: str) -> str:
    """The name that the model sees. `functions` is the default namespace, which Codex spells out."""
    return f"{namespace}__{name}" if namespace and namespace != "functions" else name
