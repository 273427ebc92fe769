"""Turns a regular expression for a text into one for that text as a JSON string spells it.

llguidance does this for a schema's `pattern`, but not for the terminals of a grammar.
"""

import json
import re
from functools import lru_cache

from pydantic_core import SchemaError, SchemaValidator, core_schema

from outrider.checks import shown

_ESCAPED = r'\x00-\x1f"\\'
_SPELLINGS = {character: json.dumps(character)[2:-1] for character in [*map(chr, range(32)), '"', "\\"]}
_ESCAPE = r"\\(?:[pPxuU]\{[^}]*\}|[pP].|x..|u.{4}|U.{8}|.)"
_CLASS_OPEN = r"\[\^?\]?"
_PIECE = re.compile(
    r"\(\?(?P<on>[a-zA-Z]*)(?:-(?P<off>[a-zA-Z]*))?(?P<scope>[:)])"
    r"|(?P<open>\((?:\?P?<[^>]*>)?)"
    r"|(?P<syntax>[)|*+?^$]|\{[\d, ]*\}|\\[AzbB<>])"
    rf"|(?P<class>{_CLASS_OPEN})|{_ESCAPE}|.",
    re.DOTALL,
)
_IN_CLASS = re.compile(rf"{_CLASS_OPEN}|\\.|.", re.DOTALL)


def json_pattern(pattern: str) -> str:
    """Both have Rust's syntax. Each character has one spelling, that of `json.dumps` without `ensure_ascii`."""
    pieces, place = [], 0
    dot_takes_all = [False]  # the flag `s`, in each open group
    while found := _PIECE.match(pattern, place):
        place = _class_end(pattern, found.end()) if found["class"] else found.end()
        piece = pattern[found.start() : place]
        if found["scope"]:
            if not set(found["on"]) <= set("imsu"):
                raise ValueError(f"the pattern {shown(pattern)} has a flag other than i, m, s and u")
            is_set = (dot_takes_all[-1] or "s" in found["on"]) and "s" not in (found["off"] or "")
            dot_takes_all[-1:] = [dot_takes_all[-1], is_set] if found["scope"] == ":" else [is_set]
        elif found["open"]:
            dot_takes_all.append(dot_takes_all[-1])
        elif piece == ")" and len(dot_takes_all) > 1:
            dot_takes_all.pop()
        elif piece == ".":
            piece = _spelled(r"[\s\S]" if dot_takes_all[-1] else r"[^\n]")
        elif not found["syntax"] and (found["class"] or piece[0] in _SPELLINGS):
            piece = _spelled(piece)
        pieces.append(piece)
    return "".join(pieces)


def _class_end(pattern: str, start: int) -> int:
    depth = 1
    for found in _IN_CLASS.finditer(pattern, start):
        depth += found[0].startswith("[") - (found[0] == "]")
        if not depth:
            return found.end()
    raise ValueError(f"the pattern {shown(pattern)} is invalid (unclosed character class)")


@lru_cache(256)
def _spelled(atom: str) -> str:
    """An expression for the spellings of the characters that a class, an escape or a character matches."""
    try:  # pydantic has the same engine as llguidance, so the two agree on every class
        matcher = SchemaValidator(core_schema.str_schema(pattern=f"[{atom}&&[{_ESCAPED}]]", regex_engine="rust-regex"))
    except SchemaError:
        raise ValueError(f"{shown(atom)} is invalid in a pattern") from None
    escapes = [re.escape(rest) for character, rest in _SPELLINGS.items() if matcher.isinstance_python(character)]
    return rf"(?:[{atom}&&[^{_ESCAPED}]]|\\(?-i:{'|'.join(escapes)}))" if escapes else atom
