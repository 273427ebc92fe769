"""Reads a client's Lark grammar far enough to write it again, as part of ours. llguidance parses what is written.

It takes plain Lark. llguidance's extensions could name control tokens, or change how the whole reply is matched.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from itertools import accumulate
from typing import Literal, NamedTuple, cast

from outrider.checks import shown

_NAME = r"(?:_?[A-Z][_A-Z0-9]*|_?[a-z][_a-z0-9]*)\b"
_STRING = r'"(?:\\.|[^"\\\n])*"'
_GAP = r"(?:\s|(?:#|//)[^\n]*+)*+"
_HEAD = re.compile(
    rf"!?\??(?P<name>{_NAME})(?:\.-?\d+)?[ \t]*:"  # a priority only chooses among parses
    r"|%ignore\b"
    rf"|%import[ \t]+common(?:\.(?P<one>{_NAME})(?:[ \t]*->[ \t]*(?P<alias>{_NAME}))?|[ \t]*\((?P<many>[\w, \t]+)\))"
)
_SYMBOL = re.compile(
    rf"(?P<skipped>[ \t\r]+|(?:#|//)[^\n]*|\n{_GAP}(?=\|)|->[ \t]*{_NAME})"
    rf"|(?P<name>{_NAME})"
    rf"|(?P<first>{_STRING})[ \t]*\.\.[ \t]*(?P<last>{_STRING})"
    rf"|(?P<string>{_STRING})(?P<any_case>i\b)?"
    r"|/(?P<pattern>(?:\\.|[^/\\])+)/(?P<flags>[imsux]*)"
    r"|(?P<operator>[|()\[\]+*?]|\{\d*,?\d*\}|~[ \t]*\d+(?:[ \t]*\.\.[ \t]*\d+)?)"
)
_BETWEEN_STATEMENTS = re.compile(_GAP)
_NESTING = {"(": 1, "[": 1, ")": -1, "]": -1}
# The terminals of Lark's library that match what JSON escapes. The others are left for llguidance to import.
_COMMON = {
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
    "WS": r"[ \t\f\r\n]+",
    "WS_INLINE": r"[ \t]+",
    "ESCAPED_STRING": r'"(?:\\.|[^"\\])*"',
    "SH_COMMENT": "#.*",
    "CPP_COMMENT": "//.*",
    "SQL_COMMENT": "--.*",
    "C_COMMENT": r"/\*(?:[^*]|\*+[^*/])*\*+/",
}


class Symbol(NamedTuple):
    """One item in the body of a rule or terminal. An `import` is the whole of its body."""

    kind: Literal["name", "string", "pattern", "operator", "import"]
    text: str


@dataclass(frozen=True)
class ClientGrammar:
    """The bodies of a grammar's rules and terminals, by name, and those of its `%ignore`s."""

    bodies: dict[str, list[Symbol]]
    ignored: list[list[Symbol]]

    @property
    def is_recursive(self) -> bool:
        try:
            TopologicalSorter({name: _names(body) for name, body in self.bodies.items()}).prepare()
        except CycleError:
            return True
        return False

    @property
    def depth(self) -> int:
        """A bound on a compiler's recursion, as no path enters a definition twice."""
        bodies = [*self.bodies.values(), *self.ignored]
        steps = ((_NESTING.get(text, 0) for kind, text in body if kind == "operator") for body in bodies)
        return sum(max(accumulate(each, initial=1)) for each in steps)


def read_lark(source: str) -> ClientGrammar:
    """Raises ValueError for a grammar that is not plain Lark."""
    grammar = ClientGrammar({}, [])
    for name, body in _statements(source):
        if name is None:
            grammar.ignored.append(body)
        elif grammar.bodies.setdefault(name, body) is not body:
            raise ValueError(f"the Lark grammar defines {shown(name)} twice")
    if "start" not in grammar.bodies:
        raise ValueError("the Lark grammar has no rule named start")
    for user, body in [*grammar.bodies.items(), *(("%IGNORE", body) for body in grammar.ignored)]:
        for name in _names(body):
            if name not in grammar.bodies:
                raise ValueError(f"the Lark grammar does not define {shown(name)}")
            if user.isupper() and not name.isupper():
                raise ValueError(f"the Lark grammar has the rule {shown(name)} in a terminal")
    return grammar


def _statements(source: str) -> Iterator[tuple[str | None, list[Symbol]]]:
    """Each definition's name and body. An `%ignore` has no name."""
    place = 0
    while (place := _expect(_BETWEEN_STATEMENTS, source, place).end()) < len(source):
        head, body = _expect(_HEAD, source, place), []
        place = head.end()
        if imported := head["one"] or head["many"]:
            for name in re.findall(r"\w+", imported):
                symbol = Symbol("pattern", _COMMON[name]) if name in _COMMON else Symbol("import", name)
                yield head["alias"] or name, [symbol]
            continue
        while found := _SYMBOL.match(source, place):
            place = found.end()
            body += [] if found["skipped"] else [_symbol(found)]
        _expect(re.compile(r"\n|\Z"), source, place)
        yield head["name"], body


def _expect(pattern: re.Pattern[str], source: str, place: int) -> re.Match[str]:
    if found := pattern.match(source, place):
        return found
    line, rest = source.count("\n", 0, place) + 1, source[place:].partition("\n")[0]
    raise ValueError(f"line {line} of the Lark grammar is invalid or not supported, at {shown(rest)}")


def _symbol(found: re.Match[str]) -> Symbol:
    if found["first"]:
        ends = [_text(found[end]) for end in ("first", "last")]
        if any(len(end) != 1 for end in ends):
            raise ValueError(f"the ends of the range {shown(found[0])} must be single characters")
        return Symbol("pattern", f"[{'-'.join(map(_literally, ends))}]")
    if found["any_case"]:
        return Symbol("pattern", f"(?i:{_literally(_text(found['string']))})")
    if found["string"]:
        return Symbol("string", _text(found["string"]))
    if found["pattern"]:
        return Symbol("pattern", f"(?{found['flags']})" * bool(found["flags"]) + found["pattern"])
    return Symbol("name" if found["name"] else "operator", found[0])


def _text(literal: str) -> str:
    """The value of a string, which is JSON's but for `\\x`."""
    try:
        return cast(str, json.loads(re.sub(r"(\\\\)|\\x", lambda found: found[1] or r"\u00", literal), strict=False))
    except ValueError:
        raise ValueError(f"the string {shown(literal)} has an invalid escape") from None


def _literally(text: str) -> str:
    return "".join(character if character.isalnum() else f"\\x{{{ord(character):x}}}" for character in text)


def _names(body: list[Symbol]) -> list[str]:
    return [text for kind, text in body if kind == "name"]
