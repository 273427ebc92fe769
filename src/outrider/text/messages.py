"""Checks what a caller hands to a chat template, and reduces it to plain data."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from outrider import host
from outrider.errors import RequestError
from outrider.media import is_image_source

_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_IMAGE_ROLES = ("user", "tool", "ipython")
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
# On Windows pydantic writes no JSON of over 99 levels, and requests and responses add some of their own.
MOST_LEVELS = 100 if host.IS_POSIX else 85
# What wraps a call's arguments is not counted, so that any call that we parse can be sent back.
_FIRST_LEVELS = {"tool_calls": -4}


def check_messages(messages: object) -> list[dict[str, Any]]:
    """A checked copy of the messages, in which each content that has no image is one string."""
    if not isinstance(messages, list | tuple):
        raise RequestError(f"messages must be a list of objects with a role and content, not {_kind(messages)}.")
    if not messages:
        raise RequestError("messages is empty: a conversation needs at least one message.")
    return [_check_message(message, f"messages[{i}]") for i, message in enumerate(messages)]


def check_tools(tools: object) -> list[dict[str, Any]] | None:
    if tools is None:
        return None
    if not isinstance(tools, list | tuple):
        raise RequestError(f"tools must be a list of objects, not {_kind(tools)}.")
    return [check_object(tool, f"tools[{i}]") for i, tool in enumerate(tools)]


def check_object(value: object, where: str) -> dict[str, Any]:
    """A copy of an object in JSON's types alone: the sandbox cannot tell which methods of other types are safe."""
    if not isinstance(value, Mapping):
        raise RequestError(f"{where} must be an object, not {_kind(value)}.")
    return {str(key): _plain(item, f"{where}.{key}", _FIRST_LEVELS.get(key, 0)) for key, item in value.items()}


def _check_message(value: object, where: str) -> dict[str, Any]:
    parts: list[dict[str, Any]] = []
    if isinstance(value, Mapping) and value.get("content") is not None:
        parts = _check_parts(value["content"], f"{where}.content")
        value = {**value, "content": "".join(part.get("text", "") for part in parts)}
    # Templates cope with a missing field, but would print a null one as "None".
    message = {key: item for key, item in check_object(value, where).items() if item is not None}
    if "role" not in message:
        raise RequestError(f"{where} has no role. Give one of: {', '.join(_ROLES)}.")
    if message["role"] not in _ROLES:
        raise RequestError(f"{where}.role is {message['role']!r}, but must be one of: {', '.join(_ROLES)}.")
    if "tool_calls" in message and not isinstance(message["tool_calls"], list):
        raise RequestError(f"{where}.tool_calls must be a list, not {_kind(message['tool_calls'])}.")
    says_something = any(name in message for name in REASONING_FIELDS) or message.get("tool_calls")
    if "content" not in message and not (message["role"] == "assistant" and says_something):
        raise RequestError(f"{where} has no content.")
    if all(part["type"] == "text" for part in parts):
        return message
    if message["role"] not in _IMAGE_ROLES:
        raise RequestError(f"{where} has an image, which only a user's message or a tool's result may have.")
    return message | {"content": parts}


def _check_parts(content: object, where: str) -> list[dict[str, Any]]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    if not isinstance(content, list | tuple):
        raise RequestError(f"{where} must be a string or a list of parts, not {_kind(content)}.")
    return [_check_part(part, f"{where}[{i}]") for i, part in enumerate(content)]


def _check_part(part: object, where: str) -> dict[str, Any]:
    """A text or an image. Only the type `image` can name a file, and the server never passes that on."""
    match part:
        case {"type": "text", "text": str(text)}:
            return {"type": "text", "text": str.__str__(text)}
        case {"type": "image_url", "image_url": str(url) | {"url": str(url)}}:
            return {"type": "image_url", "image_url": url}
        case {"type": "image_url"}:
            raise RequestError(f'{where} has type \'image_url\', so it needs "image_url": {{"url": "data:..."}}.')
        case (
            {"type": "image", "image": source} | {"type": "image", "path": source} | {"type": "image", "url": source}
        ) if is_image_source(source):
            return {"type": "image", "image": source}
        case {"type": "image"}:
            raise RequestError(f"{where} has type 'image', so its \"image\" must be a path, bytes or a PIL image.")
        case {"type": str(kind)} if kind != "text":
            raise RequestError(f"{where} has type {kind!r}, but only text and images are supported.")
    raise RequestError(f'{where} must be a text part, such as {{"type": "text", "text": "Hi"}}.')


def _plain(value: object, where: str, depth: int) -> Any:
    if depth > MOST_LEVELS:
        raise RequestError(f"{where} is nested more than {MOST_LEVELS} levels deep.")
    match value:
        case str():
            return str.__str__(value)  # the text of a subclass, such as a string enum
        case np.bool_() | np.integer() | np.floating():
            return value.item()
        case None | bool() | int() | float():
            return value
        case Mapping():
            return {key: _plain(item, where, depth + 1) for key, item in value.items()}
        case list() | tuple():
            return [_plain(item, where, depth + 1) for item in value]
    raise RequestError(f"{where} holds a value of type {_kind(value)}, which is not JSON data.")


def _kind(value: object) -> str:
    return "null" if value is None else type(value).__name__
