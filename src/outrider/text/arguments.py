"""Gives a tool call's arguments the types that the tool's schema names."""

import json
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

Schema = Mapping[str, Any]

_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_ANY_TYPE = ("string", "number", "boolean", "null", "array", "object")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # Qwen's template prints values this way
_NOTES = {"title", "description", "default", "examples"}  # they bind nothing
_MOST_STEPS = 2048  # references may form a loop, or fan out without end


def load_json(text: str) -> Any:
    """Parses JSON. Raises ValueError unless the value can be sent on as strict JSON in UTF-8."""
    try:
        value = json.loads(text, strict=False)
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    return value


def properties(parameters: Schema) -> dict[str, Any]:
    """The schema of each parameter that is described or required."""
    described = parameters.get("properties") or {}
    return {**described, **{key: {} for key in parameters.get("required") or () if key not in described}}


def inlined(parameters: dict[str, Any]) -> dict[str, Any]:
    """A tool's schema, with all its parameters named at the root.

    Pydantic writes a reference there for a recursive model, and Zod an `allOf` for an intersection.
    """
    match parameters:
        case {"$ref": str(pointer), **rest} | {"allOf": [{"$ref": str(pointer)}], **rest}:
            target = _resolve(pointer, parameters)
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


def from_text(text: str, key: str, parameters: Schema) -> Any:
    """A value that was written with no quotes. It stays a string unless it spells another type that is allowed."""
    allowed = _types(key, parameters)
    if allowed == {"string"}:
        return text
    try:
        value = load_json(_PYTHON_WORDS.get(text.strip(), text))
    except ValueError:
        return text
    if isinstance(value, float) and value.is_integer() and "number" not in allowed and "integer" in allowed:
        return int(value)
    name = _type_name(value)
    return value if name != "string" and (name in allowed or (name == "integer" and "number" in allowed)) else text


def from_json(arguments: Any, parameters: Schema) -> dict[str, Any]:
    """Mends a model's slips: a number in quotes, a string without them, or the whole object inside a string."""
    arguments = load_json(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict):
        raise ValueError("the arguments are not an object")
    typed = dict(arguments)
    for key, value in arguments.items():
        allowed = _types(key, parameters)
        if isinstance(value, str) and "string" not in allowed:
            typed[key] = from_text(value, key, parameters)
        elif isinstance(value, int | float) and allowed - {"null"} == {"string"}:
            typed[key] = json.dumps(value)
    return typed


def _types(key: str, parameters: Schema) -> set[str]:
    schema = (parameters.get("properties") or {}).get(key, parameters.get("additionalProperties"))
    return {leaf["type"] for leaf in alternatives(schema, parameters)}


def _walk(schema: Any, root: Schema, depth: int) -> Iterator[dict[str, Any] | None]:
    """The alternatives of a schema, with a None for each step, so that the caller can bound the work."""
    yield None
    if depth > 32:
        return
    match schema:
        case {"$ref": str(pointer), **rest}:
            branches = [_resolve(pointer, root)]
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
            for name in dict.fromkeys(map(_type_name, values)):
                yield {"type": name, "enum": [value for value in values if _type_name(value) == name]}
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
        values = [value for value in lists[0] if repr(value) in allowed and _type_name(value) == name]
        return {"type": name, "enum": values} if values else None
    return {"type": name, "allOf": [*first.get("allOf", [first]), *second.get("allOf", [second])]}


def _parts(schema: Any, root: Schema) -> Iterator[dict[str, Any]]:
    """The schema, and each that an `allOf` or a reference makes part of it."""
    parts, seen = [schema], set()
    for part in parts:
        if isinstance(part, dict) and id(part) not in seen:
            seen.add(id(part))
            yield part
            parts += part["allOf"] if isinstance(part.get("allOf"), list) else []
            parts += [_resolve(part["$ref"], root)] if isinstance(part.get("$ref"), str) else []


def _resolve(pointer: str, root: Any) -> Any:
    for step in pointer.split("/")[1:]:
        root = root.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(root, Mapping) else None
    return root


def _type_name(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "null")
