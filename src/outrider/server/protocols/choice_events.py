"""What OpenAI's completions and chat completions share in an answer: choices, chunks and usage."""

import dataclasses
import time
from abc import ABC, abstractmethod
from typing import ClassVar

from outrider.results import Result
from outrider.server.client import Json
from outrider.server.failures import Failure
from outrider.server.protocols.choices import ChoicesRequest
from outrider.server.protocols.encoding import COMMENT, data_event, new_id
from outrider.service import Delta


class ChoicesEncoder(ABC):
    """The `Encoder` of an API with choices. A subclass says what one choice looks like."""

    id_prefix: ClassVar[str]
    kind: ClassVar[str]
    chunk_kind: ClassVar[str]
    nothing_new: ClassVar[Json]  # the fields of a chunk's choice that adds nothing

    def __init__(self, request: ChoicesRequest, model: str) -> None:
        self._streams, self._includes_usage, self._n = request.stream, request.stream_options.include_usage, request.n
        self._head = {"id": new_id(self.id_prefix), "created": int(time.time()), "model": model}
        self._last_deltas: dict[int, Delta] = {}
        self._prompt_tokens = 0

    @abstractmethod
    def whole_choice(self, delta: Delta) -> Json: ...

    @abstractmethod
    def chunk_choices(self, delta: Delta) -> list[Json]: ...

    def open(self, prompt_tokens: int) -> bytes:
        self._prompt_tokens = prompt_tokens
        return b""

    def add(self, delta: Delta) -> bytes:
        if delta.result:
            self._last_deltas[delta.choice] = delta
        return b"".join(self.chunk([choice]) for choice in self.chunk_choices(delta)) if self._streams else b""

    def keep_alive(self) -> bytes:
        """An empty chunk of a choice that has not ended. SDKs hide a comment from the program that times them."""
        index = next((index for index in range(self._n) if index not in self._last_deltas), None)
        if index is None:
            return COMMENT
        return self.chunk([{"index": index, **self.nothing_new, "logprobs": None, "finish_reason": None}])

    def close(self) -> bytes:
        return (self.chunk([], self._usage()) if self._includes_usage else b"") + b"data: [DONE]\n\n"

    def fail(self, failure: Failure) -> bytes:
        return data_event(failure.for_openai())

    def whole(self) -> Json:
        choices = [self.whole_choice(delta) for _, delta in sorted(self._last_deltas.items())]
        return {**self._head, "object": self.kind, "choices": choices, "usage": self._usage()}

    def chunk(self, choices: list[Json], usage: Json | None = None) -> bytes:
        chunk = {**self._head, "object": self.chunk_kind, "choices": choices}
        return data_event(chunk | {"usage": usage} if self._includes_usage else chunk)

    def _usage(self) -> Json:
        """The token counts. A prompt counts once, however many choices it has."""
        deltas = self._last_deltas.values()
        results = {each.choice: each.result for each in deltas if each.result}
        output = sum(len(result.token_ids) for result in results.values())
        cached = sum(result.stats.cached_tokens for choice, result in results.items() if choice % self._n == 0)
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": output,
            "total_tokens": self._prompt_tokens + output,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {"reasoning_tokens": sum(each.reasoning_tokens for each in deltas)},
        }


def finish_fields(result: Result | None) -> Json:
    """A choice's finish reason, with the seed that repeats it, and the engine's statistics."""
    if result is None:
        return {"finish_reason": None}
    return {"finish_reason": result.finish_reason, "seed": result.seed, "stats": dataclasses.asdict(result.stats)}
