"""Rewrites a value as compact JSON while a model writes it. Models also write Python's literals, which read alike."""

import json
import re
from collections.abc import Callable
from typing import Any

from pydantic_core import to_json

from outrider.text.arguments import load_json
from outrider.text.messages import MOST_LEVELS
from outrider.text.scanner import BLANKS, END, Reading, Scanner, Tags, Write, read_whole

_WORDS = {"True": "true", "False": "false", "None": "null"}  # Qwen's template prints values this way
_ESCAPES = dict(zip("\"'\\/bfnrt", "\"'\\/\b\f\n\r\t", strict=True))
_HEX = re.compile("[0-9a-fA-F]")

QUOTE = Tags((BLANKS, '"'), (BLANKS, "'"))
BRACE, BRACKET = Tags((BLANKS, "{")), Tags((BLANKS, "["))
BRACE_END, BRACKET_END = Tags((BLANKS, "}")), Tags((BLANKS, "]"))
COMMA, COLON = Tags((BLANKS, ",")), Tags((BLANKS, ":"))
_STRING_STOPS = {quote: Tags(quote, "\\") for quote in "\"'"}
_ESCAPED, _CODE = Tags(*_ESCAPES), Tags(("u", *[_HEX] * 4))
_PYTHON_CODE = Tags(("x", *[_HEX] * 2), ("U000", *[_HEX] * 5))
_NEXT_CODE = Tags(("\\u", *[_HEX] * 4))
_WORD_START = Tags((BLANKS, re.compile(r"[\w-]")))
_WORD_END = Tags(*",]})<;` \t\r\n", END)


class Syntax:
    """How strings and keys are written. This base has JSON's and Python's."""

    quote = QUOTE

    def copy_string(self, scanner: Scanner, write: Write) -> Reading[None]:
        return copy_string(scanner, write)

    def read_key(self, scanner: Scanner) -> Reading[str | None]:
        """Reads a key and its colon, if one comes next."""
        if not (yield from scanner.peek(self.quote)):
            return None
        pieces: list[str] = []
        yield from self.copy_string(scanner, pieces.append)
        yield from scanner.expect(COLON)
        return "".join(pieces)

    @property
    def nested(self) -> "Syntax":
        """The syntax within an array or an object."""
        return self


JSON = Syntax()


def compact(value: Any) -> str:
    return to_json(value).decode()


def escaping(write: Write) -> Write:
    """Writes pieces of text as the inside of a JSON string."""
    return lambda text: write(compact(text)[1:-1])


def load_literal(text: str, *, is_lenient: bool) -> Any:
    """The value of a whole text, or a ValueError. Unless lenient, it takes only JSON and Python's three words."""
    try:
        return load_json(_WORDS.get(text.strip(), text))
    except ValueError:
        if not is_lenient:
            raise
    pieces: list[str] = []
    read_whole(text, lambda scanner: copy_value(scanner, pieces.append))
    return json.loads("".join(pieces))


def read_value(scanner: Scanner) -> Reading[Any]:
    pieces: list[str] = []
    yield from copy_value(scanner, pieces.append)
    return json.loads("".join(pieces))


def copy_value(scanner: Scanner, write: Write, depth: int = 0, syntax: Syntax = JSON) -> Reading[None]:
    if depth > MOST_LEVELS:  # as in a request, so that a call can be sent back in one
        raise ValueError("it is nested too deeply")
    if (yield from scanner.peek(syntax.quote)):
        write('"')
        yield from syntax.copy_string(scanner, escaping(write))
        write('"')
    elif (yield from scanner.peek(BRACE)):
        yield from _copy_object(scanner, write, depth, syntax)
    elif (yield from scanner.take(BRACKET)):
        yield from _copy_items(scanner, write, depth, syntax)
    else:
        pieces = [(yield from scanner.expect(_WORD_START))[-1]]
        yield from scanner.until(_WORD_END, pieces.append)
        scanner.back(1)
        write(compact(load_literal("".join(pieces), is_lenient=False)))


def read_members(scanner: Scanner, read_member: Callable[[str], Reading[None]], syntax: Syntax = JSON) -> Reading[None]:
    """Reads an object up to its closing brace. `read_member` gets each key, and reads its value."""
    yield from scanner.expect(BRACE)
    while (key := (yield from syntax.read_key(scanner))) is not None:
        yield from read_member(key)
        if not (yield from scanner.take(COMMA)):
            return


def copy_string(scanner: Scanner, write: Write, followers: Tags | None = None) -> Reading[None]:
    """Writes the text of a quoted string. As in Python, a backslash that escapes nothing stands for itself.

    With `followers`, a quote ends the string only if one of them comes next.
    """
    quote = (yield from scanner.expect(QUOTE))[-1]
    while True:
        if (yield from scanner.until(_STRING_STOPS[quote], write)) == quote:
            if followers is None or (yield from scanner.peek(followers)):
                return
            write(quote)
        elif escape := (yield from scanner.take(_ESCAPED)):
            write(_ESCAPES[escape])
        elif code := (yield from scanner.take(_CODE)):
            if 0xD800 <= int(code[1:], 16) < 0xDC00:  # the first of a surrogate pair
                code += yield from scanner.expect(_NEXT_CODE)
            write(load_json(f'"\\{code}"'))
        elif quote == "'" and (code := (yield from scanner.take(_PYTHON_CODE))):
            write(load_json(json.dumps(chr(int(code[1:], 16)))))  # which refuses a surrogate
        else:
            write("\\")


def _copy_object(scanner: Scanner, write: Write, depth: int, syntax: Syntax) -> Reading[None]:
    comma = ""

    def copy_member(key: str) -> Reading[None]:
        nonlocal comma
        write(f"{comma}{compact(key)}:")
        comma = ","
        yield from copy_value(scanner, write, depth + 1, syntax)

    write("{")
    yield from read_members(scanner, copy_member, syntax)
    yield from scanner.expect(BRACE_END)
    write("}")


def _copy_items(scanner: Scanner, write: Write, depth: int, syntax: Syntax) -> Reading[None]:
    write("[")
    comma = ""
    while not (yield from scanner.peek(BRACKET_END)):
        write(comma)
        yield from copy_value(scanner, write, depth + 1, syntax)
        if not (yield from scanner.take(COMMA)):
            break
        comma = ","
    yield from scanner.expect(BRACKET_END)
    write("]")
