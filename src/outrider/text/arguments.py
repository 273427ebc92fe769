"""Resolves a tool's schema into its parameters and their types."""

import json
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from outrider.text.messages import check_object
from outrider.text.schema_graph import follow, listed

Schema = Mapping[str, Any]

_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_ANY_TYPE = ("string", "number", "boolean", "null", "array", "object")
_NOTES = {"title", "description", "default", "examples"}  # they bind nothing
_MOST_STEPS = 2048  # references may form a loop, or fan out without end


def load_json(text: str) -> Any:
    """Parses JSON. Raises ValueError unless the value can be sent on as strict JSON in UTF-8, and back in a request."""
    try:
        value = json.loads(text, strict=False)
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    check_object(value if isinstance(value, dict) else {"": value}, "it")
    return value


def properties(parameters: Schema) -> dict[str, Any]:
    """The schema of each parameter that is described or required."""
    described = _members(parameters, "properties")
    return {**described, **{key: {} for key in required_keys(parameters) if key not in described}}


def required_keys(parameters: Schema) -> list[str]:
    return [name for name in listed(parameters, "required") if isinstance(name, str)]


def inlined(parameters: dict[str, Any]) -> dict[str, Any]:
    """A tool's schema, with all its parameters named at the root.

    Pydantic writes a reference there for a recursive model, and Zod an `allOf` for an intersection.
    """
    match parameters:
        case {"$ref": str(pointer), **rest} | {"allOf": [{"$ref": str(pointer)}], **rest}:
            target = follow(pointer, parameters)
            if isinstance(target, dict) and "properties" in target and not rest.keys() & {"properties", "required"}:
                parameters = rest | target
    if not parameters.keys() & {"allOf", "$ref"}:
        return parameters
    schemas: dict[str, list[Any]] = {}
    required: dict[str, None] = {}
    for part in _parts(parameters, parameters):
        described, names = part.get("properties") or {}, part.get("required") or []
        if not isinstance(described, dict) or not isinstance(names, list) or {*map(type, names)} - {str}:
            return parameters
        for key, schema in described.items():
            schemas.setdefault(key, []).append(schema)
        required |= dict.fromkeys(names)
    joined = {key: found[0] if len(found) == 1 else {"allOf": found} for key, found in schemas.items()}
    return parameters | {"properties": joined, "required": list(required)}


def alternatives(schema: Any, root: Schema) -> list[dict[str, Any]]:
    """Schemas of one type each, whose union is `schema`. An `allOf` in one lists schemas that have no other."""
    found = [leaf for leaf in islice(_walk(schema, root, 0), _MOST_STEPS) if leaf]
    return found or [{"type": name} for name in _ANY_TYPE]


def parameter_types(key: str, variants: list[Schema], root: Schema) -> set[str]:
    """The types that an argument may have. `variants` are the alternatives of the schema `root`.

    Of `patternProperties` all count, as a client's pattern may take without end to match.
    """
    parts = [part for variant in variants for part in variant.get("allOf", [variant])]
    conditional = [part.get(word) for part in parts for word in ("then", "else")]
    conditional += [schema for part in parts for schema in _members(part, "dependentSchemas").values()]
    unnamed = [schema for part in parts for schema in _members(part, "patternProperties").values()]
    unnamed += [schema for part in parts if (schema := part.get("additionalProperties"))]
    schemas = _described(key, variants) or _described(key, [root, *conditional]) or unnamed
    leaves = alternatives({"anyOf": schemas}, root)
    return {leaf["type"] for leaf in leaves} | {"null" for leaf in leaves if leaf.get("nullable") is True}  # OpenAPI's


def type_name(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "null")


def _described(key: str, schemas: list[Any]) -> list[Any]:
    return [found[key] for schema in schemas if key in (found := _members(schema, "properties"))]


def _members(schema: Any, keyword: str) -> Mapping[str, Any]:
    members = schema.get(keyword) if isinstance(schema, Mapping) else None
    return members if isinstance(members, Mapping) else {}


def _walk(schema: Any, root: Schema, depth: int) -> Iterator[dict[str, Any] | None]:
    """The alternatives of a schema, with a None for each step, so that the caller can bound the work."""
    yield None
    if depth > 32:
        return
    match schema:
        case {"$ref": str(pointer), **rest}:
            branches = [follow(pointer, root)]
        case {"anyOf": list(branches), **rest} | {"oneOf": list(branches), **rest}:
            pass
        case {"allOf": parts, **rest}:
            *others, last = parts if parts and isinstance(parts, list) else [{}]
            branches = [last]
            rest.update({"allOf": others} if others else {})
        case {"const": value, **rest}:
            branches = [{"enum": [value]}]
        case {"enum": list(values), **rest} if "type" in rest:
            steps = list(islice(_walk_both({"enum": values}, rest, root, depth + 1), _MOST_STEPS))
            yield from steps if any(steps) else _walk({"enum": values}, root, depth + 1)  # the type is a slip
            return
        case {"enum": list(values)}:
            for name in dict.fromkeys(map(type_name, values)):
                yield {"type": name, "enum": [value for value in values if type_name(value) == name]}
            return
        case {"type": str()}:
            yield dict(schema)
            return
        case {"type": list(names), **rest}:
            branches = [{"type": name} for name in names]
        case _:
            yield from ({**(schema if isinstance(schema, dict) else {}), "type": name} for name in _ANY_TYPE)
            return
    for branch in branches:
        branch = branch if isinstance(branch, dict) else {}
        if all(rest[key] == branch[key] for key in rest.keys() & branch.keys() - _NOTES):
            yield from _walk({**rest, **branch}, root, depth + 1)
        else:
            yield from _walk_both(rest, branch, root, depth + 1)


def _walk_both(one: Any, other: Any, root: Schema, depth: int) -> Iterator[dict[str, Any] | None]:
    for first in _walk(one, root, depth):
        for second in _walk(other, root, depth) if first else [None]:
            yield first and second and _both(first, second)


def _both(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any] | None:
    """The intersection of two schemas of one type each. A value that is listed is held to no bound or pattern."""
    names = {first["type"], second["type"]}
    if len(names) > 1 and names != {"integer", "number"}:
        return None
    name = "integer" if "integer" in names else first["type"]
    if lists := [leaf["enum"] for leaf in (first, second) if isinstance(leaf.get("enum"), list)]:
        allowed = set(map(repr, lists[-1]))
        values = [value for value in lists[0] if repr(value) in allowed and type_name(value) == name]
        return {"type": name, "enum": values} if values else None
    return {"type": name, "allOf": [*first.get("allOf", [first]), *second.get("allOf", [second])]}


def _parts(schema: Any, root: Schema) -> Iterator[dict[str, Any]]:
    """The schema, and each that an `allOf` or a reference makes part of it."""
    parts, seen = [schema], set()
    for part in parts:
        if isinstance(part, dict) and id(part) not in seen:
            seen.add(id(part))
            yield part
            parts += listed(part, "allOf")
            parts += [follow(part["$ref"], root)] if isinstance(part.get("$ref"), str) else []
