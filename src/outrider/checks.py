"""Options as dataclass fields, each with a check: a pydantic schema, and the words for what it takes.

The schemas are `pydantic_core`'s. Models and type adapters would add their import to the start of every program.
"""

import dataclasses
import difflib
import functools
import numbers
import os
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, Self

from pydantic_core import CoreSchema, SchemaValidator, ValidationError, core_schema

from outrider.errors import OptionError

Check = Callable[[str, Any], Any]  # takes a name and a value; returns the value's plain form, or raises OptionError


def checked(expected: str, *steps: CoreSchema) -> Check:
    """A check that passes a value through each schema in turn. If one fails: "NAME must be `expected`"."""
    validator = SchemaValidator(core_schema.chain_schema(list(steps)))

    def check(name: str, value: Any) -> Any:
        try:
            return validator.validate_python(value)
        except (ValidationError, OverflowError):
            raise refuse(name, expected, value) from None

    return check


def instance_of(*kinds: type) -> CoreSchema:
    """The schema of any instance of these types, which it leaves as it is."""
    return core_schema.is_instance_schema(kinds, cls_repr="the type")


def where(test: Callable[[Any], object]) -> CoreSchema:
    """The schema of the values that pass a test. pydantic's own tests of text refuse a lone surrogate."""

    def validate(value: Any) -> Any:
        if not test(value):
            raise ValueError
        return value

    return core_schema.no_info_plain_validator_function(validate)


def _numeric(kind: type, plain: type) -> tuple[CoreSchema, ...]:
    """Steps that turn any number of this kind, numpy's too, into Python's own. A bool is no number."""
    is_no_bool = where(lambda value: not isinstance(value, bool))
    return instance_of(kind), is_no_bool, core_schema.no_info_plain_validator_function(plain)


@functools.cache
def whole_number(least: int, most: int | None = None) -> Check:
    expected = f"a whole number, at least {least}" if most is None else f"a whole number from {least} to {most}"
    return checked(expected, *_numeric(numbers.Integral, int), core_schema.int_schema(ge=least, le=most))


def number(least: float, most: float, *, above_least: bool = False) -> Check:
    span = f"above {least:g} and at most {most:g}" if above_least else f"from {least:g} to {most:g}"
    bounds = core_schema.float_schema(ge=least, gt=least if above_least else None, le=most)
    return checked(f"a number {span}", *_numeric(numbers.Real, float), bounds)


def one_of(*choices: str) -> Check:
    return checked(f"one of {', '.join(choices)}", instance_of(str), core_schema.literal_schema(list(choices)))


def matching(pattern: str, expected: str) -> Check:
    return checked(expected, core_schema.str_schema(strict=True, pattern=re.compile(rf"\A(?:{pattern})\Z")))


def _is_path(value: str | os.PathLike[Any]) -> bool:
    name = os.fspath(value)
    return isinstance(name, str) and name != "" and "\0" not in name


flag = checked("true or false", core_schema.bool_schema(strict=True))
text = checked("a string", instance_of(str))
path = checked("a name or a path", instance_of(str, os.PathLike), where(_is_path))


def refuse(name: str, expected: str, value: object) -> OptionError:
    """The error for a value that an option does not take."""
    return OptionError(f"{name} must be {expected}, not {shown(value)}.")


def shown(value: object) -> str:
    """A user's value, short enough for a message."""
    try:
        return f"{value!r:.80}"
    except (ValueError, RecursionError):  # an integer of thousands of digits, or lists in lists without end
        return "a value too large to print"


def check_names(kind: str, names: Iterable[str], known: Sequence[str]) -> None:
    """Refuses a name that is not known, with a guess at the one that was meant."""
    for name in names:
        if name not in known:
            guesses = difflib.get_close_matches(name[:80].lower(), known, n=1, cutoff=0.75)
            hint = f"Did you mean {guesses[0]}?" if guesses else f"There are: {', '.join(known)}."
            raise OptionError(f"There is no {kind} {shown(name)}. {hint}")


def option(default: Any, check: Check, description: str) -> Any:
    """A dataclass field that serves both Python and the command line. None always stands for the default."""
    return dataclasses.field(default=default, metadata={"check": check, "help": description})


class Options:
    """The base of a frozen dataclass of options. It checks each name and value, and stores the plain forms."""

    _kind: ClassVar[str]
    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]

    def __init_subclass__(cls, kind: str = "option") -> None:
        cls._kind = kind

    def __new__(cls, /, *_: object, **values: object) -> Self:
        check_names(cls._kind, values, [field.name for field in dataclasses.fields(cls)])
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if value is field.default:
                continue
            if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
                value = int(value)  # pandas writes 64.0 in a column that has gaps
            plain = field.default if value is None else field.metadata["check"](field.name, value)
            object.__setattr__(self, field.name, plain)
