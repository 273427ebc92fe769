"""What a service gives back. It is plain data, which can be pickled by a replica."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from outrider.results import Result


class Token(NamedTuple):
    """One output token, spelled out for a reader that has no tokenizer."""

    data: bytes  # it may be part of a character
    was_drafted: bool
    logprob: float  # 0 unless the request asks for logprobs
    top: list[tuple[bytes, float]]


@dataclass(frozen=True, kw_only=True)
class Delta:
    """What is new in one choice of a request. A choice's deltas add up to its result."""

    choice: int
    reasoning: str  # all of it comes before any text
    text: str
    tool_calls: list[dict[str, Any]]  # those that are now complete
    token_ids: list[int]
    tokens: list[Token]  # empty unless the request wants them
    # Only the last delta has these.
    result: Result | None = None
    stop_string: str | None = None  # the one that ended the text
    reasoning_tokens: int = 0  # in the whole output, the tags included
