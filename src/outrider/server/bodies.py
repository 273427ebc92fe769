"""Reads a request's body as JSON, within limits, and makes an answer of whatever a route raises."""

import asyncio
import codecs
import json
import re
from collections.abc import Callable, Coroutine
from itertools import islice
from typing import Any

from fastapi import HTTPException, Request, Response
from fastapi.routing import APIRoute
from pydantic_core import from_json
from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect

from outrider import host
from outrider.media.limits import MOST_IMAGES
from outrider.server.failures import Failure
from outrider.sizes import format_size

_MOST_PARTS = 100_000
_MOST_LEVELS = 200 if host.IS_POSIX else 95  # the parser's own limit, or on Windows what can be written back
_TOO_DEEP = f"The body is nested more than {_MOST_LEVELS} levels deep."
# A data URL, Anthropic's base64, or Ollama's, which is known by how a PNG, JPEG, WebP or GIF file begins.
# In valid JSON, the group lies within one string.
_IMAGE_DATA = re.compile(rb'"(?:data:|data"\s{0,8}:\s{0,8}"|iVBORw0K|\\?/9j\\?/|UklGR|R0lGOD)([^"]*)', re.IGNORECASE)


class JsonRoute(APIRoute):
    """A route whose body is strict JSON, and whose every exception becomes an error response."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handler(request: Request) -> Response:
            MutableHeaders(scope=request.scope)["content-type"] = "application/json"  # `curl -d` names another
            try:
                return await handle(_JsonRequest(request.scope, request.receive))
            except Exception as error:
                return Failure.of(error).response(request.scope)

        return handler


class _JsonRequest(Request):
    """A request whose body is read within the server's limits."""

    _data: bytes | None = None

    async def body(self) -> bytes:
        if self._data is None:
            self._check_size(int(self.headers.get("content-length", 0)))
            data, chunks, seconds = bytearray(), self.stream(), self.app.state.stall_seconds
            try:
                while chunk := await asyncio.wait_for(anext(chunks), seconds):  # the last is empty
                    data += chunk
                    self._check_size(len(data))
            except TimeoutError:
                message = f"The body stopped coming: the server's --stall-seconds is {seconds:g}."
                raise HTTPException(408, message, {"Connection": "close"}) from None
            except ClientDisconnect:
                raise HTTPException(400, "The body was cut short.") from None
            self._check_text_size(data)
            self._data = bytes(data)
        return self._data

    async def json(self) -> Any:
        """The parsed body. Unlike Python's parser, this one limits nesting, and refuses NaN and lone surrogates."""
        body = (await self.body()).removeprefix(codecs.BOM_UTF8)
        try:
            value = from_json(body, allow_inf_nan=False, cache_strings=False)
        except ValueError as error:
            if str(error).startswith("recursion limit"):  # the parser has one error type for all
                raise HTTPException(400, _TOO_DEEP) from None
            cause = await asyncio.to_thread(_hidden_cause, body)
            problem = f"{cause} ({error})" if cause else error
            raise HTTPException(400, f"The body is not valid JSON: {problem}.") from None
        _check_shape(value)
        return value

    def _check_size(self, size_bytes: int) -> None:
        if size_bytes > self.app.state.max_body_bytes + self.app.state.max_image_bytes:
            raise self._too_large()

    def _check_text_size(self, body: bytearray) -> None:
        """Only images may take a body past --max-body. JSON of that size could take gigabytes to parse."""
        if (excess := len(body) - self.app.state.max_body_bytes) > 0:
            images = islice(_IMAGE_DATA.finditer(body), 4 * MOST_IMAGES)
            if sum(image.end(1) - image.start(1) for image in images) < excess:
                raise self._too_large()

    def _too_large(self) -> HTTPException:
        message = f"The body is too large: the server's --max-body is {format_size(self.app.state.max_body_bytes)}"
        if image_bytes := self.app.state.max_image_bytes:
            message += f", to which images may add its --max-image-body, {format_size(image_bytes)}"
        return HTTPException(413, f"{message}.")


def _hidden_cause(body: bytes) -> str | None:
    """The fault of a refused body that looks like good JSON. Python has an error type for each."""
    try:
        json.dumps(json.loads(body.decode()), ensure_ascii=False).encode()
    except UnicodeDecodeError:
        return "it is not valid UTF-8"
    except UnicodeEncodeError:
        return "it has a lone surrogate"
    except (ValueError, RecursionError):
        pass
    return None


def _check_shape(body: object) -> None:
    """Refuses a body of too many levels, or objects, lists and fields: each takes the event loop time to validate."""
    unseen, count = [(body, 0)], 0
    while unseen:
        value, depth = unseen.pop()
        if depth > _MOST_LEVELS:
            raise HTTPException(400, _TOO_DEEP)
        count += 1 + (len(value) if isinstance(value, dict) else 0)
        if count + len(unseen) > _MOST_PARTS:
            raise HTTPException(413, f"The body has more than {_MOST_PARTS:,} objects, lists and fields.")
        if isinstance(value, dict | list):
            items = value.values() if isinstance(value, dict) else value
            unseen += [(item, depth + 1) for item in items if type(item) in (dict, list)]
