"""Bounds a grammar before llguidance sees it. Past these limits, it may take minutes or overflow the stack."""

from collections import Counter
from typing import Any

_MOST_IN_ALL = {"characters": 256 << 10, "properties": 5000, "patterns": 256, "patternProperties": 32}
_LONGEST_PATTERN = 4096
_LONGEST_LARK = 32 << 10
_WIDEST_OBJECT = 1000
_DEEPEST_REFERENCES = 750  # safe on a stack of 2 MiB
_MOST_PATTERNS_TO_INTERSECT = 12  # each one doubles the time
_COMBINERS = {"$ref", "allOf", "anyOf", "oneOf"}
_MAY_HOLD_PATTERNS = {"pattern", "items", "prefixItems", "properties", "patternProperties", "additionalProperties"}


class GrammarLimits:
    """Adds up the parts of one grammar. Each check raises ValueError."""

    def __init__(self) -> None:
        self._totals: Counter[str] = Counter()
        self._patterns: set[str] = set()  # those of the schema being checked
        self._intersects = False

    def check_rule(self, rule: str) -> None:
        self._add(len(rule), "characters")

    def check_pattern(self, pattern: str) -> None:
        _check(len(pattern), _LONGEST_PATTERN, "characters in a regular expression")

    def count_pattern(self) -> None:
        self._add(1, "patterns")

    def check_lark(self, source: str) -> None:
        _check(len(source), _LONGEST_LARK, "characters in a Lark grammar")

    def check_depth(self, depth: int) -> None:
        _check(depth, _DEEPEST_REFERENCES, "levels of nesting, added up over the definitions of a Lark grammar")

    def check_schema(self, schema: Any) -> None:
        depths: dict[str, int] = {}
        self._patterns, self._intersects = set(), False
        self._walk(schema, 1, depths)
        if self._intersects:
            _check(len(self._patterns), _MOST_PATTERNS_TO_INTERSECT, "patterns in a schema that intersects schemas")
        # No path follows a reference twice, so this sum bounds the compiler's recursion.
        _check(sum(depths.values()), _DEEPEST_REFERENCES, "levels of nesting, added up over the targets of $ref")

    def _walk(self, value: Any, depth: int, reference_depths: dict[str, int]) -> None:
        if isinstance(value, dict):
            if isinstance(target := value.get("$ref"), str):
                reference_depths[target] = max(depth, reference_depths.get(target, 0))
            if isinstance(pattern := value.get("pattern"), str):
                self.check_pattern(pattern)
                self.count_pattern()
                self._patterns.add(pattern)
            if value.keys() & _COMBINERS:
                is_list = isinstance(parts := value.get("allOf"), list) and len(parts) > 1
                self._intersects |= is_list or len(value.keys() & (_COMBINERS | _MAY_HOLD_PATTERNS)) > 1
            if isinstance(patterns := value.get("patternProperties"), dict):
                self._add(len(patterns), "patternProperties")
                self.check_pattern("|".join(patterns))
            lists = value.get("properties"), value.get("required")
            width = max(len(names) if isinstance(names, dict | list) else 0 for names in lists)
            _check(width, _WIDEST_OBJECT, "properties in an object")
            self._add(width, "properties")
        for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
            self._walk(item, depth + 1, reference_depths)

    def _add(self, count: int, what: str) -> None:
        self._totals[what] += count
        _check(self._totals[what], _MOST_IN_ALL[what], what)


def _check(count: int, most: int, what: str) -> None:
    if count > most:
        raise ValueError(f"it has more than {most:,} {what}")
