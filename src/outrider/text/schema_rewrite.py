"""Rewrites a JSON schema that llguidance refuses, in the keywords that it has.

A rewrite may allow fewer values, never more. What has no rewrite is left in, for llguidance to refuse by name.
"""

import math
from collections.abc import Mapping
from itertools import permutations
from typing import Any

from outrider.text.schema_graph import Schema, SchemaGraph, UnresolvedError, listed, listed_values

_HOLD_SCHEMAS = {"items", "prefixItems", "additionalItems", "additionalProperties", "allOf"}
_HOLD_NAMED_SCHEMAS = {"properties", "patternProperties"}
_UNIONS = {"anyOf", "oneOf"}
_COUNTS = {"minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"}
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}  # by their side
_LACKING = {"not", "if", "contains", "uniqueItems", "propertyNames", "unevaluatedItems", "unevaluatedProperties"}
_LACKING |= {"dependencies", "dependentRequired", "dependentSchemas", "$dynamicRef", "$recursiveRef"}
_BINDING = {"$ref", "type", "const", "enum", "required", "pattern", "format", "multipleOf", *_LACKING}
_BINDING |= {*_HOLD_SCHEMAS, *_HOLD_NAMED_SCHEMAS, *_UNIONS, *_COUNTS, *_BOUNDS}
_BINDING_NAMES = {"$ref", "allOf", "type", "const", "enum", "pattern", "format", "minLength", "maxLength"}
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_LARGEST_BOUND = 2**63 - 1024  # llguidance reads a bound as a double, and then as an int64
LARGEST_COUNT = 2**31 - 1
_MOST_UNIQUE_VALUES = 5  # they have 326 arrangements
_MOST_REQUIREMENTS = 32
_IMPLIED_BY_FORMAT = {  # the look-aheads in Zod's patterns
    "email": (r"(?!\.)(?!.*\.\.)",),
    "duration": (r"(?!.*W)(?=\d|T\d)", r"(?=\d)"),
    "hostname": (r"(?=.{1,253}\.?$)",),
}
_LONGEST_HOSTNAME = 253
_DECIMAL_AS_STRING = r"^(?!^[-+.]*$)"  # how pydantic 2.12 begins the pattern

_Tags = frozenset[str]  # the keys that an object must have, as they tell the branches of a union apart
_NO_TAGS: _Tags = frozenset()


def rewritten(schema: Schema, *, is_strict: bool) -> Schema:
    """The schema as llguidance can take it. Unless strict, the keywords that it lacks are left for it to skip."""
    try:
        return _Rewriter(schema, is_strict).whole()
    except UnresolvedError:
        return schema


class _Rewriter:
    """Copies one schema without its annotations. The target of each reference goes to the copy's `$defs`."""

    def __init__(self, root: Schema, is_strict: bool) -> None:
        self._root, self._graph, self._is_strict = root, SchemaGraph(root), is_strict
        self._targets: list[tuple[Any, _Tags]] = []
        self._indexes: dict[tuple[int, _Tags], int] = {}

    def whole(self) -> Schema:
        start = self._refer(self._root)
        definitions = {str(index): self._copy(*target) for index, target in enumerate(self._targets)}  # which grow
        draft = {"$schema": self._root["$schema"]} if "$schema" in self._root else {}
        return draft | start | {"$defs": definitions}

    def _refer(self, target: Any, tags: _Tags = _NO_TAGS) -> dict[str, Any]:
        index = self._indexes.setdefault((id(target), tags), len(self._targets))
        if index == len(self._targets):
            self._targets.append((target, tags))
        return {"$ref": f"#/$defs/{index}"}

    def _copy(self, schema: Any, tags: _Tags = _NO_TAGS) -> Any:
        self._graph.spend()
        if isinstance(schema, list):
            return [self._copy(item, tags) for item in schema]
        if not isinstance(schema, Mapping):
            return schema
        copy = {key: value for key, value in schema.items() if key in _BINDING and not _is_idle(key, schema)}
        _mend_numbers(copy)
        _mend_strings(copy)
        if self._is_strict:
            if copy.get("not") in ({}, True):
                return False
            tags |= _discriminator(schema)
            copy = self._without_lacking(copy, tags)
        if tags and not copy.keys() & {"$ref", *_UNIONS}:
            copy["required"] = [*listed(copy, "required"), *sorted(tags)]
        for key, value in copy.items():
            if key == "$ref":
                copy |= self._refer(self._graph.resolve(value), tags)
            elif key in _HOLD_SCHEMAS or key in _UNIONS:
                copy[key] = self._copy(value, tags if key in _UNIONS else _NO_TAGS)
            elif key in _HOLD_NAMED_SCHEMAS and isinstance(value, Mapping):
                copy[key] = {name: self._copy_member(item) for name, item in value.items()}
        return copy

    def _copy_member(self, schema: Any) -> Any:
        if not isinstance(schema, _Shared):
            return self._copy(schema)
        return self._refer(schema.schema) if isinstance(schema.schema, Mapping) else schema.schema

    def _without_lacking(self, schema: dict[str, Any], tags: _Tags) -> dict[str, Any]:
        if listed(schema, "oneOf") and "anyOf" not in schema and self._graph.are_exclusive(schema, tags):
            schema = {"anyOf" if key == "oneOf" else key: value for key, value in schema.items()}
        elif branches := _exclusive_requirements(listed(schema, "oneOf")):
            del schema["oneOf"]
            schema["allOf"] = [*listed(schema, "allOf"), {"anyOf": branches}]
        elif "oneOf" in schema:  # llguidance would judge the branches as they are after the rewrite
            raise ValueError("the branches of a oneOf may overlap. Replace oneOf with anyOf")
        if "unevaluatedProperties" in schema and not schema.keys() & {"$ref", "allOf", *_UNIONS}:
            schema.setdefault("additionalProperties", schema.pop("unevaluatedProperties"))
        if schema.get("uniqueItems") is True and (arrays := self._unique_arrays(schema)):
            del schema["uniqueItems"]
            schema["enum"] = arrays
        if "propertyNames" in schema and (members := self._named_members(schema)) is not None:
            del schema["propertyNames"]
            schema |= members
        return schema

    def _unique_arrays(self, schema: Schema) -> list[list[Any]] | None:
        """Each array of distinct items, if those are among a few listed values."""
        for part in [] if schema.keys() & {"enum", "prefixItems"} else self._graph.parts(schema.get("items")):
            values = listed_values(part)
            if values and len(values) <= _MOST_UNIQUE_VALUES:
                distinct = [value for index, value in enumerate(values) if value not in values[:index]]
                self._graph.spend(len(repr(distinct)) * 2 ** len(distinct))
                return [list(array) for size in range(len(distinct) + 1) for array in permutations(distinct, size)]
        return None

    def _named_members(self, schema: Schema) -> dict[str, Any] | None:
        """The keywords that take the place of `propertyNames`, or None if there are none that can."""
        parts = self._graph.parts(schema["propertyNames"])
        described, patterned = schema.get("properties", {}), schema.get("patternProperties", {})
        lengths = [(part.get("minLength", 0), part.get("maxLength", math.inf)) for part in parts]
        if not (
            all(part.keys() & _BINDING <= _BINDING_NAMES and part.get("type", "string") == "string" for part in parts)
            and all(isinstance(length, int | float) for pair in lengths for length in pair)
            and isinstance(described, Mapping)
        ):
            return None
        least, most = max([0, *(pair[0] for pair in lengths)]), min([math.inf, *(pair[1] for pair in lengths)])
        lists = [values for part in parts if (values := listed_values(part)) is not None]
        patterns = [part["pattern"] for part in parts if "pattern" in part]
        other = schema.get("additionalProperties", True)
        if lists and not patterns and not patterned:
            allowed = set.intersection(*({name for name in names if isinstance(name, str)} for names in lists))
            self._graph.spend(sum(map(len, lists)))
            names = [name for name in lists[0] if isinstance(name, str) and name in allowed]
            members = {name: described.get(name, _Shared(other)) for name in names if least <= len(name) <= most}
            return {"properties": members, "additionalProperties": False}
        if least or most < math.inf:
            patterns.append(f"^(?s:.{{{int(least)},{'' if most > LARGEST_COUNT else int(most)}}})$")
        if not patterns and not lists:
            return {}
        if len(patterns) > 1 or lists or described or patterned or schema.get("required"):
            return None
        return {"patternProperties": {str(patterns[0]): other}, "additionalProperties": False}


class _Shared:
    """A schema that many properties have. It is copied once, as copies within copies would multiply."""

    def __init__(self, schema: Any) -> None:
        self.schema = schema


def _is_idle(key: str, schema: Schema) -> bool:
    """Whether a keyword binds nothing as it stands."""
    match key:
        case "format":
            return schema[key] not in _FORMATS
        case "if":
            return not schema.keys() & {"then", "else"}
        case "not" | "uniqueItems":
            return schema[key] is False
        case "unevaluatedItems" | "unevaluatedProperties":
            return schema[key] in ({}, True)
    return False


def _discriminator(schema: Schema) -> _Tags:
    """OpenAPI's mark of a tagged union. Pydantic needs the tag, even if its schema gives a default."""
    match schema:
        case {"oneOf": _, "discriminator": {"propertyName": str(name)}}:
            return frozenset([name])
    return _NO_TAGS


def _exclusive_requirements(branches: list[Any]) -> list[Schema]:
    """For a `oneOf` whose branches only require keys, as Go's `oneof_required` does: each without the others' keys."""
    if len(branches) > _MOST_REQUIREMENTS or not all(isinstance(branch, Mapping) for branch in branches):
        return []
    if any(branch.keys() & _BINDING != {"required"} for branch in branches):
        return []
    groups = [set(map(str, listed(branch, "required"))) for branch in branches]
    every_key = set().union(*groups)
    return [
        {"type": "object", "required": sorted(keys), "properties": dict.fromkeys(sorted(every_key - keys), False)}
        for keys in groups
        if sum(other <= keys for other in groups) == 1
    ]


def _mend_numbers(schema: dict[str, Any]) -> None:
    """Moves each bound inward, to a number that llguidance reads exactly."""
    for key, side in _BOUNDS.items():
        bound = schema.get(key)
        if isinstance(bound, int | float) and abs(bound) > 2**53:
            near = float(max(-_LARGEST_BOUND, min(bound, _LARGEST_BOUND)))
            if (near - bound if isinstance(bound, float) else int(near) - bound) * side > 0:
                if abs(bound) > _LARGEST_BOUND:
                    raise ValueError(f"its {key} leaves no number within the range of an int64")
                near = math.nextafter(near, -side * math.inf)
            schema[key] = int(near)  # it may misread the last digit of a float
            if near * side < 0:  # llguidance cannot count on from 19 digits without an end
                schema.setdefault("maximum" if side < 0 else "minimum", -side * _LARGEST_BOUND)
    for key in schema.keys() & _COUNTS:
        if isinstance(count := schema[key], int | float) and count > LARGEST_COUNT and key.startswith("max"):
            del schema[key]  # no output is that long
        elif isinstance(count, float) and count.is_integer():
            schema[key] = int(count)


def _mend_strings(schema: dict[str, Any]) -> None:
    """Takes out the look-aheads that generators write."""
    if isinstance(pattern := schema.get("pattern"), str):
        for look_ahead in _IMPLIED_BY_FORMAT.get(schema.get("format", ""), ()):
            schema["pattern"] = schema["pattern"].replace(look_ahead, "")
        if schema["pattern"] != pattern and schema["format"] == "hostname":
            schema.setdefault("maxLength", _LONGEST_HOSTNAME)
    if branches := listed(schema, "anyOf"):  # a Decimal may as well be a number
        schema["anyOf"] = [branch for branch in branches if not _is_decimal_string(branch)] or branches


def _is_decimal_string(schema: Any) -> bool:
    return isinstance(schema, Mapping) and str(schema.get("pattern")).startswith(_DECIMAL_AS_STRING)
