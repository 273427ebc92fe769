"""The one request that every protocol is translated to, and what comes back. All of it can cross to a replica."""

from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from outrider.errors import OutriderError
from outrider.results import Result
from outrider.sampling import SamplingParams

Json = dict[str, Any]


class UnavailableError(OutriderError):
    """No engine can serve the request now, through no fault of its own."""


@dataclass(frozen=True)
class Conversation:
    """In the shapes of OpenAI's chat completions."""

    messages: list[Json]
    tools: list[Json] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool = True
    template_kwargs: Json = field(default_factory=dict)


Prompt = Conversation | str | list[int]


@dataclass(frozen=True)
class Job:
    """Its choices are numbered by prompt, and then from 0 to n - 1."""

    prompts: Sequence[Prompt]
    params: SamplingParams
    streams: bool
    n: int = 1
    wants_tokens: bool = False

    @property
    def num_choices(self) -> int:
        return len(self.prompts) * self.n


class Token(NamedTuple):
    data: bytes  # it may be part of a character
    was_drafted: bool
    logprob: float
    top: list[tuple[bytes, float]]


class Ending(NamedTuple):
    result: Result
    stop_string: str | None
    reasoning_tokens: int


@dataclass(frozen=True)
class Update:
    """What is new in one choice. A job that does not stream has one per choice, with everything in it."""

    choice: int
    text: str
    reasoning: str
    tool_calls: list[Json]
    tokens: list[Token]  # empty unless the job wants them
    ending: Ending | None


class Started(NamedTuple):
    """The job has passed every check."""

    prompt_tokens: int


class Description(NamedTuple):
    name: str
    max_context: int
    max_seqs: int


class Load(NamedTuple):
    """One engine's, at a moment."""

    running_sequences: int
    waiting_sequences: int
    slots: int
    kv_blocks_used: int
    kv_blocks: int
    cache_bytes_used: int
    cache_bytes: int


class Backend(Protocol):
    """An engine in this process, or replicas of one."""

    description: Description

    @property
    def is_ready(self) -> bool: ...

    def close(self) -> None:
        """Fails the jobs that still run, and flushes the disk cache."""
        ...

    def run(self, job: Job) -> AsyncGenerator[Started | list[Update], None]:
        """`Started` comes first. Closing the generator cancels the job."""
        ...

    async def tokenize(self, prompt: Conversation | str, add_special_tokens: bool = True) -> list[int]: ...

    async def detokenize(self, token_ids: list[int]) -> str: ...

    async def loads(self) -> dict[int, Load]:
        """By replica, for those that are up."""
        ...
