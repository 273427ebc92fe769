"""Anthropic's messages: the answer. The whole message is what its events add up to."""

from collections.abc import Iterator

from outrider.results import Result
from outrider.server.client import Json
from outrider.server.failures import Failure
from outrider.server.protocols.encoding import named_event, new_id
from outrider.server.protocols.messages import MessageRequest
from outrider.service import CallPart, Delta

_SIGNATURE = "outrider"  # clients drop thinking that has none; nothing checks it


class MessageEncoder:
    """The `Encoder` of messages. Its blocks are thinking, text and calls. In a stream, text may follow a call."""

    def __init__(self, request: MessageRequest, model: str) -> None:
        self._max_tokens, self._shows_thinking = request.max_tokens, request.thinking.display != "omitted"
        self._blocks: list[Json] = []
        self._open_kind: str | None = None
        self._message: Json = {
            "type": "message",
            "id": new_id("msg_"),
            "role": "assistant",
            "model": model,
            "content": self._blocks,
            "stop_reason": None,
            "stop_sequence": None,
        }

    def open(self, prompt_tokens: int) -> bytes:
        """The first event. What is cached is not known yet, so the usage at the end replaces this one's."""
        self._message["usage"] = _usage(prompt_tokens, 0, 0)
        return named_event("message_start", message=self._message)

    def add(self, delta: Delta) -> bytes:
        return b"".join(self._events(delta))

    def keep_alive(self) -> bytes:
        return named_event("ping")

    def close(self) -> bytes:
        delta = {key: self._message[key] for key in ("stop_reason", "stop_sequence")}
        return named_event("message_delta", delta=delta, usage=self._message["usage"]) + named_event("message_stop")

    def fail(self, failure: Failure) -> bytes:
        return named_event("error", error=failure.for_anthropic()["error"])

    def whole(self) -> Json:
        return self._message

    def _events(self, delta: Delta) -> Iterator[bytes]:
        if delta.reasoning:
            yield from self._extend("thinking", delta.reasoning if self._shows_thinking else "", signature="")
        for news in delta.in_order():
            yield from self._extend("text", news) if isinstance(news, str) else self._extend_call(news, delta)
        if result := delta.result:
            yield from self._stop()
            reason = self._stop_reason(result, delta.stop_string)
            usage = _usage(result.stats.prompt_tokens, result.stats.cached_tokens, len(result.token_ids))
            self._message |= {
                "stop_reason": reason,
                "stop_sequence": delta.stop_string if reason == "stop_sequence" else None,
                "usage": usage | {"output_tokens_details": {"thinking_tokens": delta.reasoning_tokens}},
            }

    def _extend(self, kind: str, text: str, **others: str) -> Iterator[bytes]:
        if self._open_kind != kind:
            yield from self._start({"type": kind, kind: "", **others})
        if text:
            self._blocks[-1][kind] += text
            yield self._delta(f"{kind}_delta", **{kind: text})

    def _extend_call(self, part: CallPart, delta: Delta) -> Iterator[bytes]:
        if part.is_first:
            yield from self._start({"type": "tool_use", "id": part.id, "name": part.name, "input": {}})
        if part.arguments:
            yield self._delta("input_json_delta", partial_json=part.arguments)
        if part.status != "open":
            self._blocks[-1]["input"] = next((c["arguments"] for c in delta.tool_calls if c["id"] == part.id), {})
            yield from self._stop()

    def _start(self, block: Json) -> Iterator[bytes]:
        yield from self._stop()
        yield named_event("content_block_start", index=len(self._blocks), content_block=block)
        self._blocks.append(block)
        self._open_kind = block["type"]

    def _stop(self) -> Iterator[bytes]:
        if self._open_kind == "thinking":
            self._blocks[-1]["signature"] = _SIGNATURE
            yield self._delta("signature_delta", signature=_SIGNATURE)
        if self._open_kind:
            yield named_event("content_block_stop", index=len(self._blocks) - 1)
        self._open_kind = None

    def _delta(self, kind: str, /, **fields: str) -> bytes:
        return named_event("content_block_delta", index=len(self._blocks) - 1, delta={"type": kind, **fields})

    def _stop_reason(self, result: Result, stop_string: str | None) -> str:
        match result.finish_reason:
            case "tool_calls":
                return "tool_use"
            case "length":
                is_spent = len(result.token_ids) >= self._max_tokens
                return "max_tokens" if is_spent else "model_context_window_exceeded"
        return "end_turn" if stop_string is None else "stop_sequence"


def _usage(prompt_tokens: int, cached_tokens: int, output_tokens: int) -> Json:
    """The token counts. In this API, the input does not include what was cached."""
    return {
        "input_tokens": prompt_tokens - cached_tokens,
        "cache_read_input_tokens": cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": output_tokens,
    }
