"""Ollama's /api/chat and /api/generate: the answer, as one JSON object or as a line of JSON for each piece."""

import time
from abc import ABC, abstractmethod
from datetime import UTC, datetime

from pydantic_core import to_json

from outrider.server.client import Json
from outrider.server.failures import Failure
from outrider.server.protocols.encoding import token_logprobs
from outrider.server.protocols.ollama.context import Turns, write_context
from outrider.server.protocols.ollama.fields import GenerationFields
from outrider.service import Delta

NDJSON = "application/x-ndjson"


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


def nanoseconds(seconds: float) -> int:
    return max(1, round(seconds * 1e9))  # clients divide by it


class LineEncoder(ABC):
    """The `Encoder` of Ollama's routes. A stream's last line has the counts and no text."""

    def __init__(self, request: GenerationFields, model: str) -> None:
        self._model, self._streams, self._has_logprobs = request.model or model, request.stream, request.logprobs
        self._arrived_at = self._started_at = time.perf_counter()
        self._last: Delta | None = None

    @abstractmethod
    def _news(self, text: str, reasoning: str, calls: list[Json]) -> Json:
        """The fields that hold a piece of the reply, or all of it."""

    def _memory(self, text: str) -> Json:
        """The fields with which a client can go on from the whole reply."""
        return {}

    def open(self, prompt_tokens: int) -> bytes:
        self._started_at = time.perf_counter()
        return b""

    def add(self, delta: Delta) -> bytes:
        self._last = delta
        has_news = delta.text or delta.reasoning or delta.tool_calls or delta.tokens
        return _line(self._piece(delta)) if self._streams and has_news else b""

    def keep_alive(self) -> bytes:
        return _line(self._piece())

    def close(self) -> bytes:
        return _line(self._piece() | self._ending())

    def fail(self, failure: Failure) -> bytes:
        return _line(failure.for_ollama())

    def whole(self) -> Json:
        return self._piece(self._last) | self._ending()

    def without_reply(self, reason: str) -> Json:
        """The answer to a request that only loads or unloads the model."""
        return self._piece() | {"done": True, "done_reason": reason}

    def _piece(self, delta: Delta | None = None) -> Json:
        news = self._news(delta.text, delta.reasoning, delta.tool_calls) if delta else self._news("", "", [])
        piece = {"model": self._model, "created_at": timestamp(time.time()), **news, "done": False}
        return piece | {"logprobs": token_logprobs(delta.tokens)} if delta and self._has_logprobs else piece

    def _ending(self) -> Json:
        assert self._last
        result = self._last.result
        assert result
        return {
            "done": True,
            "done_reason": "length" if result.finish_reason == "length" else "stop",
            **self._memory(result.text),
            "total_duration": nanoseconds(time.perf_counter() - self._arrived_at),
            "load_duration": nanoseconds(self._started_at - self._arrived_at),
            "prompt_eval_count": result.stats.prompt_tokens,
            "prompt_eval_duration": nanoseconds(result.stats.prefill_seconds),
            "eval_count": len(result.token_ids),
            "eval_duration": nanoseconds(result.stats.decode_seconds),
        }


class ChatLines(LineEncoder):
    """The `Encoder` of /api/chat. A call comes whole, once it is complete."""

    _num_calls = 0

    def _news(self, text: str, reasoning: str, calls: list[Json]) -> Json:
        message: Json = {"role": "assistant", "content": text} | ({"thinking": reasoning} if reasoning else {})
        if calls:
            message["tool_calls"] = [
                {"id": call["id"], "function": {"index": index, "name": call["name"], "arguments": call["arguments"]}}
                for index, call in enumerate(calls, self._num_calls)
            ]
            self._num_calls += len(calls)
        return {"message": message}


class GenerateLines(LineEncoder):
    """The `Encoder` of /api/generate. With the `turns` of a conversation, its answer has a `context`."""

    def __init__(self, request: GenerationFields, model: str, turns: Turns | None = None) -> None:
        super().__init__(request, model)
        self._turns = turns

    def _news(self, text: str, reasoning: str, calls: list[Json]) -> Json:
        return {"response": text} | ({"thinking": reasoning} if reasoning else {})

    def _memory(self, text: str) -> Json:
        return {"context": write_context([*self._turns, ("assistant", text)])} if self._turns else {}


def _line(value: Json) -> bytes:
    """Ollama's Python client splits lines at Unicode's other line ends too, so these are escaped."""
    return to_json(value, inf_nan_mode="null", ensure_ascii=True) + b"\n"
