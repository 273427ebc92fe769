"""Describes the public interface as nested dictionaries, and finds where one description breaks another."""

import dataclasses
import enum
import importlib
import inspect
import json
import re
import subprocess
import urllib.request

from tests.releases.command import help_pages, running

_MODULES = ("outrider", "outrider.state", "outrider.speculation")
_PROTOCOLS = ("__enter__", "__exit__", "__iter__", "__next__", "__len__", "__getitem__", "__call__")
_UNLISTED_ROUTES = ("/", "/openapi.json")


def breaks(released, current, path=""):
    """Yields each way in which `current` fails a program that was written for `released`.

    Anything may be added, but for what is "required". A set of "values" may grow, or give way to any value.
    """
    for key, old in released.items():
        new, where = current.get(key), f"{path}/{key}"
        if key == "required":
            yield from (f"{path} now requires {name}" for name in new or () if name not in old)
        elif key == "values":
            yield from (f"{path} no longer takes {value}" for value in old if new is not None and value not in new)
        elif key not in current:
            yield f"{where} is gone"
        elif isinstance(old, dict):
            yield from breaks(old, new, where)
        elif new != old:
            yield f"{where} was {old}, and is {new}"


def describe_python():
    modules = [importlib.import_module(name) for name in _MODULES]
    return {f"{m.__name__}.{name}": _describe(getattr(m, name)) for m in modules for name in m.__all__}


def _describe(thing):
    if not inspect.isclass(thing):
        return _call(inspect.signature(thing).parameters.values()) if callable(thing) else {}
    if issubclass(thing, enum.Enum):
        return {"members": {member.name: repr(member.value) for member in thing}}
    ours = [base for base in thing.__mro__ if base.__module__.startswith("outrider")]
    names = {name for base in ours for name in [*vars(base), *inspect.get_annotations(base)]}
    members = {name: _member(thing, name) for name in sorted(names) if not name.startswith("_") or name in _PROTOCOLS}
    description = {"members": members, "subclass": {"required": sorted(getattr(thing, "__abstractmethods__", ()))}}
    description["bases"] = {base.__name__: {} for base in thing.__mro__[1:-1] if base.__module__ == "builtins"}
    if dataclasses.is_dataclass(thing):
        description["dataclass"] = {}
    if issubclass(thing, tuple):
        description["unpacks to"] = len(thing._fields)
        description["call"] = _call(inspect.signature(thing).parameters.values())
    elif any("__init__" in vars(base) for base in ours) and not getattr(thing, "_is_protocol", False):
        description["call"] = _call(list(inspect.signature(thing.__init__).parameters.values())[1:])
    return description


def _member(owner, name):
    """A field and a property are alike to their readers."""
    member = getattr(owner, name, None)
    if not (inspect.isfunction(member) or inspect.ismethod(member)):
        return {}
    needs_instance = inspect.isfunction(inspect.getattr_static(owner, name))
    call = _call(list(inspect.signature(member).parameters.values())[needs_instance:])
    if name in _PROTOCOLS:  # only the interpreter calls these
        return {}
    return call if needs_instance else call | {"on the class": {}}


def _call(parameters):
    described, required = {}, []
    for position, parameter in enumerate(parameters):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            described["*" if parameter.kind is parameter.VAR_POSITIONAL else "**"] = {}
        elif not parameter.name.startswith("_"):
            facts = described[parameter.name] = {}
            if parameter.kind is not parameter.KEYWORD_ONLY:
                facts["position"] = position
            if parameter.kind is not parameter.POSITIONAL_ONLY:
                facts["by name"] = True
            if parameter.default is parameter.empty:
                required.append(parameter.name)
            else:
                facts["default"] = repr(parameter.default)
    return {"parameters": described, "required": required}


def describe_commands():
    """Every command's arguments and flags, from its help. A flag's "default" is the one that the help states."""
    return _command(help_pages())


def _command(page):
    description = {"arguments": {}, "flags": {}, "required": []}
    for _, row in page["rows"]:
        facts = {"default": default} if (default := _stated_default(row)) else {}
        if flags := re.match(r"\*?\s*((?:--?[\w-]+[\s,]*)+)", row):
            names = flags[1].replace(",", " ").split()
            description["flags"] |= dict.fromkeys(names, facts)
        else:
            names = [f"argument {len(description['arguments']) + 1}"]
            description["arguments"][names[0]] = facts
        if row.startswith("*"):
            description["required"].append(names[0])
    return description | {"commands": {name: _command(inner) for name, inner in page["commands"].items()}}


def describe_engine_options():
    """The keywords of `LLM`, which has a flag for each, and their defaults."""
    rows = [row for panel, row in help_pages()["commands"]["run"]["rows"] if panel == "Engine options"]
    defaults = {row.split()[0][2:].replace("-", "_"): _stated_default(row) for row in rows}
    named = {"on": True, "off": False, None: None}
    return {
        name: named[text] if text in named else json.loads(text) if text[0].isdigit() else text
        for name, text in defaults.items()
    }


def _stated_default(row):
    found = re.search(r"\[default: (.+?)\]|Default: (\S+)\.(?: |$)", row)
    return found and (found[1] or found[2])


def describe_routes(model):
    """Every route of a real server, with the fields of its request."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with running("serve", model, "--port=0", "--threads=1", "--max-context=512", stderr=subprocess.PIPE) as server:
        url = next(found[0] for line in server.stderr if (found := re.search(r"http://127\.0\.0\.1:\d+", line)))
        pages = {}
        for path in _UNLISTED_ROUTES:
            with direct.open(url + path) as response:
                pages[path] = response.read()
    schema = json.loads(pages["/openapi.json"])
    routes = {f"GET {path}": {} for path in pages}
    for path, methods in schema["paths"].items():
        for method, operation in methods.items():
            bodies = [form["schema"] for form in operation.get("requestBody", {}).get("content", {}).values()]
            routes[f"{method.upper()} {path}"] = _fields(bodies, schema["components"]["schemas"])
    return routes


def _fields(schemas, definitions):
    """Merges the forms that one value may take, so that a new form is only an addition."""
    forms = [form for schema in schemas for form in _forms(schema, definitions) if form.get("type") != "null"]
    description = {}
    if defaults := sorted({json.dumps(schema["default"]) for schema in schemas if "default" in schema}):
        description["defaults"] = {default: {} for default in defaults}
    if forms and all("enum" in form or "const" in form for form in forms):
        description["values"] = sorted({json.dumps(v) for form in forms for v in form.get("enum") or [form["const"]]})
    if objects := [form for form in forms if "properties" in form]:
        description["required"] = sorted(set.intersection(*(set(form.get("required", ())) for form in objects)))
        description["fields"] = {
            name: _fields([form["properties"][name] for form in objects if name in form["properties"]], definitions)
            for name in sorted({name for form in objects for name in form["properties"]})
        }
    if items := _fields(inner, definitions) if (inner := [form["items"] for form in forms if "items" in form]) else {}:
        description["items"] = items
    return description


def _forms(schema, definitions):
    if "$ref" in schema:
        return _forms(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    branches = schema.get("anyOf") or schema.get("oneOf")
    return [form for branch in branches for form in _forms(branch, definitions)] if branches else [schema]
