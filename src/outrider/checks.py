"""Checks for the values of options. A check returns the value in its plain form, or raises an error that names it."""

import dataclasses
import difflib
import numbers
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, Self

from outrider.errors import OptionError

Check = Callable[[str, Any], Any]


def refuse(name: str, expected: str, value: object) -> OptionError:
    return OptionError(f"{name} must be {expected}, not {shown(value)}.")


def shown(value: object) -> str:
    """A user's value, short enough for a message."""
    try:
        return f"{value!r:.80}"
    except (ValueError, RecursionError):  # an integer of thousands of digits, or lists in lists without end
        return "a value too large to print"


def whole_number(least: int, most: int | None = None) -> Check:
    expected = f"a whole number, at least {least}" if most is None else f"a whole number from {least} to {most}"

    def check(name: str, value: Any) -> int:
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise refuse(name, expected, value)
        if int(value) < least or (most is not None and int(value) > most):
            raise refuse(name, expected, value)
        return int(value)

    return check


def number(least: float, most: float, *, above_least: bool = False) -> Check:
    expected = (
        f"a number above {least:g} and at most {most:g}" if above_least else f"a number from {least:g} to {most:g}"
    )

    def check(name: str, value: Any) -> float:
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        if not is_number or not least <= value <= most or (above_least and value == least):
            raise refuse(name, expected, value)
        try:
            return float(value)
        except OverflowError:
            raise refuse(name, expected, value) from None

    return check


def one_of(*choices: str) -> Check:
    def check(name: str, value: Any) -> str:
        if not isinstance(value, str) or value not in choices:
            raise refuse(name, f"one of {', '.join(choices)}" if len(choices) > 1 else choices[0], value)
        return value

    return check


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise refuse(name, "true or false", value)
    return value


def text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise refuse(name, "a string", value)
    return value


def check_names(kind: str, names: Iterable[str], known: Sequence[str]) -> None:
    for name in names:
        if name not in known:
            guesses = difflib.get_close_matches(name[:80].lower(), known, n=1, cutoff=0.75)
            hint = f"Did you mean {guesses[0]}?" if guesses else f"There are: {', '.join(known)}."
            raise OptionError(f"There is no {kind} {shown(name)}. {hint}")


def path(name: str, value: Any) -> Any:
    if (
        not isinstance(value, str | os.PathLike)
        or not isinstance(given := os.fspath(value), str)
        or not given
        or "\0" in given
    ):
        raise refuse(name, "a name or a path", value)
    return value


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
            is_default = value is None or value is field.default
            if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
                value = int(value)  # pandas writes 64.0 in a column that has gaps
            object.__setattr__(
                self, field.name, field.default if is_default else field.metadata["check"](field.name, value)
            )
