"""Makes a flag of each field of an options dataclass. A flag only parses its text: the field's own check judges it."""

import dataclasses
import functools
import inspect
import os
import types
import typing
from collections.abc import Callable, Iterator
from typing import Annotated, Any

import typer
from rich.markup import escape
from typer.core import TyperArgument

from outrider.checks import Options, refuse
from outrider.cli.reading import argument_text, open_input, parse_json, read_text
from outrider.errors import OptionError, OutriderError, RequestError

Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="A Hugging Face repo id or URL, repo:Q4_K_M, a checkpoint folder, a GGUF file, or Ollama's name.",
    ),
]
TemplateKwargs = Annotated[
    str | None,
    typer.Option(
        "--chat-template-kwargs",
        metavar="JSON",
        help="Variables for the chat template: '{\"enable_thinking\": false}'.",
    ),
]


def flag_name(field_name: str) -> str:
    return "--" + field_name.replace("_", "-")


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """The command as Typer sees it: each parameter whose type is an `Options` is spread into that class's flags."""
    signature = inspect.signature(command)
    groups: dict[str, type[Options]] = {}
    parameters: list[inspect.Parameter] = []
    for name, parameter in signature.parameters.items():
        if isinstance(parameter.annotation, type) and issubclass(parameter.annotation, Options):
            groups[name] = parameter.annotation
        else:
            parameters.append(parameter)
    for group in groups.values():
        parameters += _parameters(group)

    @functools.wraps(command)
    def call(**values: Any) -> None:
        for name, group in groups.items():
            given = [(field, values.pop(field.name)) for field in dataclasses.fields(group)]
            values[name] = group(**{f.name: _form(f).parse(f.name, text) for f, text in given if text is not None})
        command(**values)

    call.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return call


def hide_types(command: Any, parent: Any = None) -> None:
    """Takes `<bool>` and `<str>`, of switches and arguments, out of the help of a command and of those under it."""
    context = command.context_class(command, parent, **command.context_settings)
    for parameter in command.get_params(context):
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""
        elif isinstance(parameter, TyperArgument):
            parameter.display_type_rich = lambda ctx: None  # type: ignore[method-assign]
    for inner in getattr(command, "commands", {}).values():
        hide_types(inner, context)


def parse_object(name: str, text: str | None) -> dict[str, Any] | None:
    if text is None:
        return None
    try:
        value = parse_json(argument_text("It", text))
    except RequestError as error:
        raise OptionError(f"{flag_name(name)} must be a JSON object. {error}") from None
    if not isinstance(value, dict):
        raise OptionError(f"{flag_name(name)} must be a JSON object, not {text!r:.80}.")
    return value


@dataclasses.dataclass(frozen=True)
class _Form:
    """How a kind of field is typed on the command line."""

    annotation: Any
    metavar: str | None
    parse: Callable[[str, Any], Any]
    hint: str = ""


def _parameters(group: type[Options]) -> Iterator[inspect.Parameter]:
    panel = f"{group._kind.capitalize()}s"
    for field in dataclasses.fields(group):
        form, name, default = _form(field), flag_name(field.name), field.default
        if form is _SWITCH:
            name = f"{name}/--no-{name[2:]}"
        if isinstance(default, bool):
            default = "on" if default else "off"
        hint = f" Default: {default}." if isinstance(default, str | int | float) else ""
        option = typer.Option(
            name,
            metavar=form.metavar,
            help=escape(field.metadata["help"] + form.hint + hint),
            show_default=False,
            rich_help_panel=panel,
        )
        yield inspect.Parameter(
            field.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[form.annotation, option]
        )


def _form(field: dataclasses.Field[Any]) -> _Form:
    if field.name == "json_schema":
        return _SCHEMA
    names = _type_names(field.type)
    if names & {"Mapping", "dict"}:
        return _MAPPING
    if names & {"Sequence", "list", "tuple"}:
        return _TEXTS
    if names & {"PathLike", "Path"}:
        return _PATH
    if names & {"int", "float"}:
        return _NUMBER
    return _SWITCH if "bool" in names and "str" not in names else _TEXT


def _type_names(annotation: Any) -> set[str]:
    """The members of a union, without their arguments."""
    is_union = typing.get_origin(annotation) in (types.UnionType, typing.Union)
    members = typing.get_args(annotation) if is_union else (annotation,)
    return {getattr(typing.get_origin(member) or member, "__name__", "") for member in members}


def _number(name: str, text: str) -> int | float | str:
    """The number in a flag. Other text goes on to the field's check, which takes it (8GiB) or says what it expects."""
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            continue
    return text


def _mapping(name: str, texts: list[str]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for text in texts:
        key, equals, value = text.partition("=")
        if text.lstrip().startswith("{"):
            merged |= parse_object(name, text) or {}
        elif equals:
            merged[key.strip()] = _number(name, value)
        else:
            raise refuse(name, "a JSON object or KEY=VALUE", text)
    return merged


def _schema(name: str, texts: list[str]) -> dict[str, Any]:
    """As `_mapping`, but a text may name a file, with or without curl's @."""

    def read(text: str) -> str:
        if text.lstrip().startswith("{") or ("=" in text and text[0] != "@" and not os.path.lexists(text)):
            return text
        path = text.removeprefix("@")
        try:
            with open_input("./-" if path == "-" else path) as file:  # standard input is for prompts
                value = parse_json(content := read_text(file, "It"))
        except OutriderError as error:
            raise OptionError(f"{flag_name(name)} must be a JSON object, or a file that has one. {error}") from None
        if not isinstance(value, dict):
            raise OptionError(f"{flag_name(name)} must be a JSON object, which {path!r:.80} does not have.")
        return content

    return _mapping(name, [read(text) for text in texts])


_SWITCH = _Form(bool | None, None, lambda name, is_on: is_on)
_NUMBER = _Form(str | None, "N", _number)
_TEXT = _Form(str | None, "TEXT", argument_text)
_PATH = _Form(str | None, "PATH", lambda name, path: path)  # a file's name need not be valid text
_TEXTS = _Form(list[str] | None, "TEXT", lambda name, texts: [argument_text(name, t) for t in texts], " May repeat.")
_MAPPING = _Form(list[str] | None, "JSON", _mapping, " A JSON object, or KEY=VALUE. May repeat.")
_SCHEMA = _Form(list[str] | None, "JSON", _schema, " A JSON object, or a file that has one.")
