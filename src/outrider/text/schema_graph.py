"""Follows a JSON schema's references, and proves that no value fits two of its parts."""

from collections.abc import Collection, Mapping, Sequence
from itertools import combinations
from typing import Any
from urllib.parse import unquote

Schema = Mapping[str, Any]

_TYPES = {type(None): "null", bool: "boolean", int: "number", float: "number", str: "string", list: "array"}
_ALL_TYPES = {*_TYPES.values(), "object"}
_MOST_STEPS = 200_000  # references may form a loop, or fan out without end
_DEEPEST_PROOF = 8


class UnresolvedError(Exception):
    """A reference that is not a pointer from the root."""


class SchemaGraph:
    """One schema and the parts that its references reach. Too much work on it raises ValueError."""

    def __init__(self, root: Schema) -> None:
        self._root, self._steps = root, 0
        self._has_inner_ids = any(map(_has_id, root.values()))  # a pointer under one starts from there

    def spend(self, steps: int = 1) -> None:
        self._steps += steps
        if self._steps > _MOST_STEPS:
            raise ValueError("it is too complex")

    def resolve(self, pointer: object) -> Any:
        if not isinstance(pointer, str) or pointer.split("/")[0] != "#" or self._has_inner_ids:
            raise UnresolvedError
        if (target := follow(pointer, self._root)) is None:
            raise UnresolvedError
        return target

    def parts(self, *schemas: Any) -> list[Schema]:
        """The schemas, and each that an `allOf` or a reference makes part of one. `false` has no type."""
        found, seen, parts = list(schemas), set(), list[Schema]()
        for part in found:
            self.spend()
            if part is False:
                parts.append({"type": []})
            elif isinstance(part, Mapping) and id(part) not in seen:
                seen.add(id(part))
                parts.append(part)
                found += listed(part, "allOf")
                found += [self.resolve(part["$ref"])] if "$ref" in part else []
        return parts

    def are_exclusive(self, schema: Schema, present: Collection[str]) -> bool:
        """Whether no value fits two branches of a schema's `oneOf`, if as an object it has the keys `present`."""
        shared = {key: schema[key] for key in ("type", "required") if key in schema}
        branches = [self.parts(branch, shared) for branch in schema["oneOf"]]
        return all(self._are_disjoint(one, other, present, 0) for one, other in combinations(branches, 2))

    def _are_disjoint(self, one: list[Schema], other: list[Schema], present: Collection[str], depth: int) -> bool:
        """Whether no value can fit all the parts of both. False is also the answer where there is no proof."""
        parts = one + other
        self.spend()
        types = _ALL_TYPES.intersection(*map(_types, parts))
        if lists := [values for part in parts if (values := listed_values(part)) is not None]:
            self.spend(sum(map(len, lists)) // 16)
            types &= {kind for kind, _ in set.intersection(*({_identity(v) for v in values} for values in lists))}
        if not types or depth == _DEEPEST_PROOF:
            return not types
        if types == {"object"}:
            required = [key for part in parts for key in listed(part, "required") if isinstance(key, str)]
            for key in dict.fromkeys([*present, *required]):
                first, second = (self.parts(*(_property(part, key) for part in side)) for side in (one, other))
                if self._are_disjoint(first, second, (), depth + 1):
                    return True
        for side, opposite in ((one, other), (other, one)):
            for index, part in enumerate(side):
                for key in ("anyOf", "oneOf"):
                    if branches := listed(part, key):
                        rest = [*side[:index], {**part, key: []}, *side[index + 1 :]]
                        each = (rest + self.parts(branch) for branch in branches)
                        return all(self._are_disjoint(branch, opposite, present, depth + 1) for branch in each)
        return False


def follow(pointer: str, root: Any) -> Any:
    """What a JSON pointer in a reference leads to, or None."""
    for step in unquote(pointer).split("/")[1:]:
        try:
            root = root[int(step) if isinstance(root, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            return None
    return root


def listed(schema: Schema, key: str) -> list[Any]:
    return value if isinstance(value := schema.get(key), list) else []


def _has_id(value: Any) -> bool:
    if isinstance(value, Mapping):
        return isinstance(value.get("$id"), str) or any(map(_has_id, value.values()))
    return isinstance(value, list) and any(map(_has_id, value))


def _types(schema: Schema) -> set[str]:
    names = schema.get("type", list(_ALL_TYPES))
    return {"number" if name == "integer" else str(name) for name in (names if isinstance(names, list) else [names])}


def listed_values(schema: Schema) -> Sequence[Any] | None:
    return [schema["const"]] if "const" in schema else listed(schema, "enum") if "enum" in schema else None


def _identity(value: Any) -> tuple[str, Any]:
    """A key that equal values share. So do all arrays, and all objects."""
    return _TYPES.get(type(value), "object"), None if isinstance(value, list | Mapping) else value


def _property(schema: Schema, key: str) -> Any:
    """A schema that the value of this key must fit."""
    if isinstance(described := schema.get("properties"), Mapping) and key in described:
        return described[key]
    return True if "patternProperties" in schema else schema.get("additionalProperties", True)
