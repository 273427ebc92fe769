"""What the answers of every API share."""

import secrets
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

from pydantic_core import to_json

from outrider.server.client import Json
from outrider.server.failures import Failure
from outrider.service import Delta, Token

COMMENT = b": keep-alive\n\n"
_LEAST_LOGPROB = -9999.0  # JSON has no infinity


class Encoder(Protocol):
    """Turns one request's deltas into an API's response.

    A stream sends the bytes that each method returns; otherwise only `whole` is sent.
    """

    def open(self, prompt_tokens: int) -> bytes: ...

    def add(self, delta: Delta) -> bytes: ...

    def keep_alive(self) -> bytes:
        """An event that adds nothing, and that the API's clients count as a sign of life."""
        ...

    def close(self) -> bytes: ...

    def fail(self, failure: Failure) -> bytes: ...

    def whole(self) -> Json: ...


def encode(value: Any) -> bytes:
    return to_json(value, inf_nan_mode="null")


def encode_in_parts(value: Json) -> bytes:
    """As `encode`, but other threads get the GIL between the items of its lists, as a generator runs Python."""
    return encode({key: (item for item in each) if isinstance(each, list) else each for key, each in value.items()})


def data_event(value: Json) -> bytes:
    """A server-sent event. Some clients split lines at Unicode's other line ends, so these are escaped."""
    return b"data: %s\n\n" % to_json(value, inf_nan_mode="null", ensure_ascii=True)


def named_event(kind: str, /, **fields: Any) -> bytes:
    return b"event: %s\n%s" % (kind.encode(), data_event({"type": kind, **fields}))


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def finite(logprob: float) -> float:
    return max(logprob, _LEAST_LOGPROB)


def token_logprobs(tokens: Iterable[Token]) -> Iterator[Json]:
    """Each token's entry, made as it is encoded. Millions at once would stop every thread for garbage collection."""

    def entry(data: bytes, logprob: float) -> Json:
        return {"token": data.decode(errors="replace"), "bytes": list(data), "logprob": finite(logprob)}

    return (entry(t.data, t.logprob) | {"top_logprobs": [entry(*pair) for pair in t.top]} for t in tokens)
