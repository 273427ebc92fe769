"""What a request gives back. The attributes are also the JSON keys."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Stats:
    """The counts and times of one request."""

    prompt_tokens: int
    cached_tokens: int
    drafted_tokens: int
    accepted_tokens: int
    drafted_by_depth: list[int]  # entry i counts the drafts that were i + 1 tokens ahead
    accepted_by_depth: list[int]
    preemptions: int  # times that the request gave up its blocks to an older one, and was computed again
    prefill_seconds: float  # from its first step to its first token
    decode_seconds: float  # from its first token to its last


@dataclass(frozen=True, kw_only=True)
class Result:
    """The whole output of one request."""

    token_ids: list[int]  # all that was sampled, the end token included
    text: str  # without the end token or stop string; from a chat, also without the reasoning and the tool calls
    reasoning: str
    tool_calls: list[dict[str, Any]]  # each has "id", "name" and "arguments", which is an object
    finish_reason: str  # "stop", "length" or "tool_calls"
    seed: int
    logprobs: list[float] | None  # per token id, before bias, penalties and temperature
    top_logprobs: list[list[tuple[int, float]]] | None
    stats: Stats
    prompt_logprobs: list[float | None] | None = None  # per prompt token; nothing predicts the first
    prompt_top_logprobs: list[list[tuple[int, float]] | None] | None = None


@dataclass(frozen=True, kw_only=True)
class Piece:
    """What is new in a stream since its last piece. Only the final one has the result."""

    text: str
    reasoning: str  # all of it comes before any text
    tool_calls: list[dict[str, Any]]  # each comes whole, once it is complete
    token_ids: list[int]
    result: Result | None = None
