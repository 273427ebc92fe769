"""What a service gives back. It is plain data, which can be pickled by a replica."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from outrider.results import Result
from outrider.service.echo import Echo
from outrider.text.reply import CallPart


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
    call_parts: list[CallPart]  # one for each call that has grown. Unless the request streams, only whole calls.
    token_ids: list[int]
    tokens: list[Token]  # empty unless the request wants them
    echo: Echo | None = None  # only in the first delta, if the request wants it
    # Only the last delta has these.
    result: Result | None = None
    stop_string: str | None = None  # the one that ended the text. It is empty if an `Infill`'s indent did
    is_prompt_trimmed: bool = False  # an `Infill` lost code to fit the context
    reasoning_tokens: int = 0  # in the whole output, the tags included

    def in_order(self) -> Iterator[CallPart | str]:
        """The text, if there is any, and the calls' parts. No text stands inside a call."""
        yield from (part for part in self.call_parts if not part.is_first)
        if self.text:
            yield self.text
        yield from (part for part in self.call_parts if part.is_first)
