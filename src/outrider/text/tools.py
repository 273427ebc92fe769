"""The tools that a reply may call, from a request in OpenAI's shapes."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from outrider.checks import shown
from outrider.errors import RequestError
from outrider.text.arguments import Schema, alternatives, inlined, properties

_NAME = re.compile(r"[^\s<>\"\\]{1,256}")  # what every format can write
_BEYOND_RUST = re.compile(r"\(\?<?[=!]|\\[1-9]|(?<!\\)\\[bB]")  # look-around, back-references, word boundaries


@dataclass(frozen=True)
class Tool:
    """A function that the model may call."""

    name: str
    parameters: Schema
    is_strict: bool  # its calls must fit the schema even where the model is free not to call

    @cached_property
    def variants(self) -> list[Schema]:
        """The objects that its arguments may be, each with its parameters named at the root."""
        return [inlined(leaf) for leaf in alternatives(self.parameters, self.parameters) if leaf["type"] == "object"]

    @cached_property
    def keys(self) -> set[str]:
        """The names of its parameters."""
        return {key for schema in (self.parameters, *self.variants) for key in properties(schema)}

    @property
    def signatures(self) -> list[Schema]:
        """The lists of parameters that a forced call chooses from: the root's, unless a variant names more."""
        return self.variants if len(self.keys) > len(properties(self.parameters)) else [self.parameters]


@dataclass(frozen=True)
class ToolSet:
    """The tools of one reply, after `tool_choice` has narrowed them."""

    tools: Mapping[str, Tool] = field(default_factory=dict)
    must_call: bool = False
    is_parallel: bool = True


def choose_tools(definitions: list[dict[str, Any]], choice: object, is_parallel: bool) -> ToolSet:
    tools: dict[str, Tool] = {}
    for index, definition in enumerate(definitions):
        tool = _read_tool(definition, f"tools[{index}]")
        if tools.setdefault(tool.name, tool) is not tool:
            raise RequestError(f"tools[{index}] is the second tool named {tool.name!r}.")
    match choice:
        case "none":
            return ToolSet()
        case None | "auto":
            return ToolSet(tools, is_parallel=is_parallel)
        case "required" if tools:
            return ToolSet(tools, must_call=True, is_parallel=is_parallel)
        case "required":
            raise RequestError("tool_choice is required, but there are no tools.")
        case {"type": "function", "function": {"name": str(name)}} if name in tools:
            return ToolSet({name: tools[name]}, must_call=True, is_parallel=False)
        case {"type": "function", "function": {"name": name}}:
            raise RequestError(f"tool_choice names {shown(name)}, which is not among the tools.")
    raise RequestError(
        'tool_choice must be "auto", "none", "required" or {"type": "function", "function": {"name": ...}}, '
        f"not {shown(choice)}."
    )


def _read_tool(definition: dict[str, Any], where: str) -> Tool:
    if definition.get("type", "function") != "function":
        raise RequestError(f"{where}.type is {shown(definition['type'])}, but only function tools are supported.")
    if "function" in definition:
        definition, where = definition["function"], f"{where}.function"
    name = definition.get("name") if isinstance(definition, dict) else None
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise RequestError(f"{where}.name must be a name with no space, quote or angle bracket, not {shown(name)}.")
    parameters = {} if definition.get("parameters") is None else definition["parameters"]
    parameters = inlined(parameters) if isinstance(parameters, dict) else parameters
    match parameters:
        case {"type": [*names]} if "object" in names:
            parameters = parameters | {"type": "object"}
    if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
        raise RequestError(f"{where}.parameters must be the JSON schema of an object, not {shown(parameters)}.")
    if not isinstance(parameters.get("properties") or {}, dict):
        raise RequestError(f"{where}.parameters.properties must be an object.")
    required = parameters.get("required") or []
    if not isinstance(required, list) or not all(isinstance(key, str) for key in required):
        raise RequestError(f"{where}.parameters.required must be a list of names.")
    is_strict = definition.get("strict") is True
    return Tool(name, parameters if is_strict else _without_hard_patterns(parameters), is_strict)


def _without_hard_patterns(schema: Any) -> Any:
    """A schema without look-around or back-references, which llguidance refuses and Zod writes for an email."""
    if isinstance(schema, list):
        return [_without_hard_patterns(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    return {
        key: value if key in ("const", "enum") else _without_hard_patterns(value)
        for key, value in schema.items()
        if not (key == "pattern" and isinstance(value, str) and _BEYOND_RUST.search(value))
    }
