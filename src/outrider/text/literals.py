"""Rewrites a value as compact JSON while a model writes it. Models also write Python's literals, which read alike."""

import json
import re
from collections.abc import Callable
from typing import Any

from pydantic_core import to_json

from outrider.text.arguments import load_json
from outrider.text.scanner import BLANKS, END, Reading, Scanner, Tags, Write, read_whole

_MOST_LEVELS = 100  # as in a request, so that a call can be sent back in one
_WORDS = {"True": "true", "False": "false", "None": "null"}  # Qwen's template prints values this way
_ESCAPES = dict(zip("\"'\\/bfnrt", "\"'\\/\b\f\n\r\t", strict=True))
_HEX = re.compile("[0-9a-fA-F]")

QUOTE = Tags((BLANKS, '"'), (BLANKS, "'"))
BRACE, BRACKET = Tags((BLANKS, "{")), Tags((BLANKS, "["))
BRACE_END, BRACKET_END = Tags((BLANKS, "}")), Tags((BLANKS, "]"))
_COMMA, _COLON = Tags((BLANKS, ",")), Tags((BLANKS, ":"))
_STRING_STOPS = {quote: Tags(quote, "\\") for quote in "\"'"}
_ESCAPED, _CODE = Tags(*_ESCAPES), Tags(("u", *[_HEX] * 4))
_NEXT_CODE = Tags(("\\u", *[_HEX] * 4))
_WORD_START = Tags((BLANKS, re.compile(r"[\w-]")))
_WORD_END = Tags(*",]}<;` \t\r\n", END)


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


def copy_value(scanner: Scanner, write: Write, depth: int = 0) -> Reading[None]:
    if depth > _MOST_LEVELS:
        raise ValueError("it is nested too deeply")
    if (yield from scanner.peek(QUOTE)):
        write('"')
        yield from copy_string(scanner, escaping(write))
        write('"')
    elif (yield from scanner.peek(BRACE)):
        yield from _copy_object(scanner, write, depth)
    elif (yield from scanner.take(BRACKET)):
        yield from _copy_items(scanner, write, depth)
    else:
        pieces = [(yield from scanner.expect(_WORD_START))[-1]]
        yield from scanner.until(_WORD_END, pieces.append)
        scanner.back(1)
        write(compact(load_literal("".join(pieces), is_lenient=False)))


def read_members(scanner: Scanner, read_member: Callable[[str], Reading[None]]) -> Reading[None]:
    """Reads an object up to its closing brace. `read_member` gets each key, and reads its value."""
    yield from scanner.expect(BRACE)
    while (yield from scanner.peek(QUOTE)):
        pieces: list[str] = []
        yield from copy_string(scanner, pieces.append)
        yield from scanner.expect(_COLON)
        yield from read_member("".join(pieces))
        if not (yield from scanner.take(_COMMA)):
            return


def copy_string(scanner: Scanner, write: Write) -> Reading[None]:
    """Writes the text of a quoted string. As in Python, a backslash that escapes nothing stands for itself."""
    stops = _STRING_STOPS[(yield from scanner.expect(QUOTE))[-1]]
    while (yield from scanner.until(stops, write)) == "\\":
        if escape := (yield from scanner.take(_ESCAPED)):
            write(_ESCAPES[escape])
        elif code := (yield from scanner.take(_CODE)):
            if 0xD800 <= int(code[1:], 16) < 0xDC00:  # the first of a surrogate pair
                code += yield from scanner.expect(_NEXT_CODE)
            write(load_json(f'"\\{code}"'))
        else:
            write("\\")


def _copy_object(scanner: Scanner, write: Write, depth: int) -> Reading[None]:
    comma = ""

    def copy_member(key: str) -> Reading[None]:
        nonlocal comma
        write(f"{comma}{compact(key)}:")
        comma = ","
        yield from copy_value(scanner, write, depth + 1)

    write("{")
    yield from read_members(scanner, copy_member)
    yield from scanner.expect(BRACE_END)
    write("}")


def _copy_items(scanner: Scanner, write: Write, depth: int) -> Reading[None]:
    write("[")
    comma = ""
    while not (yield from scanner.peek(BRACKET_END)):
        write(comma)
        yield from copy_value(scanner, write, depth + 1)
        if not (yield from scanner.take(_COMMA)):
            break
        comma = ","
    yield from scanner.expect(BRACKET_END)
    write("]")
