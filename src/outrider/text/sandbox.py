"""The Jinja dialect of chat templates, in a sandbox that also ends runaway templates."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes, pass_context
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

_BUDGET = "render budget"  # not an identifier, so no template can name it
_MAX_LENGTH = 1 << 26
_MAX_INTEGER_BITS = 1 << 12


def compile_template(source: str) -> Template:
    environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
    environment.filters.update(tojson=_to_json, metered_loop=_metered_loop, metered_value=_metered_value)
    environment.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)
    tree = _InsertMeters().visit(environment.parse(source))
    tree.set_environment(environment)
    return environment.from_string(tree)


def render_template(template: Template, variables: Mapping[str, Any], max_steps: int) -> str:
    """Renders within a budget of steps: a call, a turn of a loop, or a kilobyte of built text. It needs no clock."""
    return template.render({**variables, _BUDGET: _Budget(max_steps)})


@dataclass
class _Budget:
    """The steps that one rendering has left."""

    steps_left: int

    def spend(self, steps: int) -> None:
        self.steps_left -= steps
        if self.steps_left < 0:
            raise TemplateError("it takes too many steps")

    def spend_on_length(self, length: int) -> None:
        if length > _MAX_LENGTH:
            raise TemplateError("it builds a value that is too long")
        self.spend(max(length, 0) >> 10)


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's sandbox, which also charges calls and multiplications to the budget."""

    intercepted_binops = frozenset({"*", "**"})  # their cost must be judged before they run

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        context[_BUDGET].spend(1)
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        match left, right:
            case int(), int():
                bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
                if bits > _MAX_INTEGER_BITS:
                    raise TemplateError("it computes a number that is too large")
            case (str() | list() | tuple() as items, int(count)) | (int(count), str() | list() | tuple() as items):
                context[_BUDGET].spend_on_length(len(items) * count)
        return super().call_binop(context, operator, left, right)


class _InsertMeters(NodeTransformer):
    """Routes loops and concatenations through filters that charge the budget, as Jinja has no hook for them."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = nodes.Filter(node.iter, "metered_loop", [], [], None, None, lineno=node.lineno)
        elif isinstance(node, nodes.Concat | nodes.Add):
            return nodes.Filter(node, "metered_value", [], [], None, None, lineno=node.lineno)
        return node


@pass_context
def _metered_loop(context: Context, items: Iterable[Any]) -> Iterator[Any]:
    budget = context[_BUDGET]
    for item in items:
        budget.spend(1)
        yield item


@pass_context
def _metered_value(context: Context, value: Any) -> Any:
    if isinstance(value, str | list | tuple):
        context[_BUDGET].spend_on_length(len(value))
    return value


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it as an instance attribute)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """The `tojson` filter. Jinja's own sorts keys and escapes HTML, which is not what models were trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _strftime_now(format: str) -> str:
    """Templates write %-d for a number with no padding, which not every C library knows."""
    now = datetime.now()

    def unpadded(match: re.Match[str]) -> str:
        return str(int(now.strftime(f"%{match[1]}"))) if match[1] else match[0]

    return now.strftime(re.sub(r"%%|%-([deHIjmMSUWy])", unpadded, format))
