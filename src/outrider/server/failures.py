"""What went wrong, in each API's own shape."""

import logging
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import Scope

from outrider.checks import shown
from outrider.errors import ContextError, OutriderError
from outrider.server.client import Json, UnavailableError

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_OPENAI_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}
# By pydantic's error type: what a value must be, in JSON's terms. The braces are filled from the error's context.
_EXPECTED = {
    **dict.fromkeys(("dict_type", "model_type", "model_attributes_type"), "an object"),
    "list_type": "a list",
    "string_type": "a string",
    "int_type": "an integer",
    "float_type": "a number",
    "bool_type": "a boolean",
    "literal_error": "{expected}",
    "greater_than_equal": "greater than or equal to {ge}",
    "less_than_equal": "less than or equal to {le}",
}


class UnknownModelError(OutriderError):
    """A request names a model that the server does not have."""


@dataclass(frozen=True)
class Failure:
    """An error response, before it takes the shape of OpenAI's, Anthropic's or Ollama's API."""

    status: int
    message: str
    param: str | None = None
    overflow: ContextError | None = None
    headers: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        match error:
            case RequestValidationError():
                return _invalid(error.errors(), error.body)
            case HTTPException():
                return cls(error.status_code, error.detail, headers=error.headers or {})
            case UnavailableError():
                return cls(503, str(error), headers={"Retry-After": "1"})
            case UnknownModelError():
                return cls(404, str(error), "model")
            case ContextError():
                return cls(400, str(error), overflow=error)
            case OutriderError():
                return cls(400, str(error))
        # An exception's message may quote the prompt, so only its place is logged.
        frames = "".join(traceback.format_tb(error.__traceback__))
        logging.getLogger(__name__).error("A request failed with %s:\n%s", type(error).__name__, frames)
        return cls(500, f"The server failed with {type(error).__name__}. Its log says where.")

    def for_openai(self) -> Json:
        kind = "server_error" if self.status >= 500 else _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        message, code = self.message, _OPENAI_CODES.get(self.status)
        if (self.status, self.param) == (404, "model"):
            code = "model_not_found"
        if self.overflow:  # in OpenAI's words, which agents look for to compact their history
            message = f"This model's maximum context length is {self.overflow.context_tokens} tokens. {message}"
            code = "context_length_exceeded"
        return {"error": {"message": message, "type": kind, "param": self.param, "code": code}}

    def for_anthropic(self) -> Json:
        message = self.message
        if self.overflow:  # in Anthropic's words. The longest prompt leaves room for one token of output
            counts = f"{self.overflow.prompt_tokens} tokens > {self.overflow.context_tokens - 1}"
            message = f"prompt is too long: {counts} maximum. {message}"
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": message}}

    def for_ollama(self) -> Json:
        return {"error": "the input length exceeds the context length. " * bool(self.overflow) + self.message}

    def response(self, scope: Scope) -> JSONResponse:
        shape = self.for_ollama if is_ollama(scope) else self.for_anthropic if is_anthropic(scope) else self.for_openai
        return JSONResponse(shape(), self.status, self.headers)


def is_ollama(scope: Scope) -> bool:
    return bool(scope["path"].startswith("/api/"))


def is_anthropic(scope: Scope) -> bool:
    if scope["path"].startswith("/v1/messages"):
        return True
    return any(name == b"anthropic-version" for name, _ in scope["headers"])


def _invalid(errors: Sequence[Mapping[str, Any]], body: object) -> Failure:
    """The failure for a body that its schema refused.

    Of a union's errors, the deepest is from the member that the client meant.
    """
    error = max(errors, key=lambda error: len(_steps(error, body)))
    steps = _steps(error, body)
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step:.80}" for step in steps).removeprefix(".")
    subject, context = path or "The body", error.get("ctx", {})
    match error["type"]:
        case "missing":
            message = f"{subject} is required."
        case "value_error":
            message = f"{path}: {context['error']}" if path else str(context["error"])
        case "union_tag_invalid":
            message = f"{subject} has type {shown(context['tag'])}, which is not supported: only "
            message += f"{context['expected_tags']}."
        case "union_tag_not_found":
            message = f"{subject} must be an object with a type."
        case "too_short" | "string_too_short":
            message = f"{subject} must not be empty."
        case "too_long" | "string_too_long":
            message = f"{subject} is too long: its limit is {context['max_length']}."
        case kind if kind in _EXPECTED:
            message = f"{subject} must be {_EXPECTED[kind].format_map(context)}, not {shown(error['input'])}."
        case _:
            message = f"{subject} cannot be {shown(error['input'])}: {error['msg']}."
    return Failure(400, message, path or None)


def _steps(error: Mapping[str, Any], value: Any) -> list[str | int]:
    """The error's place in the body, without the names that pydantic gives to the members of a union."""
    place, steps = error["loc"][1:], []
    for index, step in enumerate(place, 1):
        is_last = index == len(place)
        is_key = (
            isinstance(value, dict) and step in value and (is_last or value.get("type") != step or _is_nested(value))
        )
        if is_key or (isinstance(value, list) and isinstance(step, int) and step < len(value)):
            steps.append(step)
            value = value[step]
        elif is_last and error["type"] == "missing":
            steps.append(step)
    return steps


def _is_nested(value: Json) -> bool:
    """Whether its type names an object in it, as in {"type": "function", "function": {...}}."""
    return isinstance(value[value["type"]], dict)
