"""OpenAI's responses: the answer. The whole response is what its events add up to."""

import itertools
import time
from collections.abc import Iterator
from typing import Any

from outrider.results import Result
from outrider.server.client import Json
from outrider.server.failures import Failure
from outrider.server.protocols.encoding import named_event, new_id, token_logprobs
from outrider.server.protocols.response_calls import CustomCall, FunctionCall
from outrider.server.protocols.responses import ResponseRequest
from outrider.service import CallPart, Delta

_CALLS = {"function": FunctionCall, "custom": CustomCall}
_ECHOED = {
    *("instructions", "tools", "tool_choice", "parallel_tool_calls", "max_output_tokens", "text", "reasoning"),
    *("temperature", "top_p", "top_logprobs", "truncation", "metadata"),
}


class ResponseEncoder:
    """The `Encoder` of responses. Its items are reasoning, text and calls. In a stream, text may follow a call."""

    def __init__(self, request: ResponseRequest, model: str) -> None:
        self._numbers = itertools.count()
        self._tools = {seen: (namespace, tool) for seen, namespace, tool in request.functions()}
        self._call = FunctionCall()  # the last
        self._items: list[Json] = []
        self._part: Json | None = None  # the one that is open, in the last item
        self._logprobs: list[Json] = []  # of tokens that no text has carried yet
        self._response: Json = {
            "object": "response",
            "id": new_id("resp_"),
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": self._items,
            "store": False,
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            **request.model_dump(include=_ECHOED, by_alias=True),
        }

    def open(self, prompt_tokens: int) -> bytes:
        return self._event("created", response=self._response) + self._event("in_progress", response=self._response)

    def add(self, delta: Delta) -> bytes:
        return b"".join(self._events(delta))

    def keep_alive(self) -> bytes:
        """Codex takes no notice of a comment. The output so far is left out, as it may be long."""
        return self._event("in_progress", response=self._response | {"output": []})

    def close(self) -> bytes:
        return self._event(self._response["status"], response=self._response)

    def fail(self, failure: Failure) -> bytes:
        self._response |= {"status": "failed", "error": {"code": "server_error", "message": failure.message}}
        return self.close()

    def whole(self) -> Json:
        return self._response

    def _events(self, delta: Delta) -> Iterator[bytes]:
        self._logprobs += token_logprobs(delta.tokens)
        if delta.reasoning:
            if self._part is None:
                item = {"type": "reasoning", "id": new_id("rs_"), "summary": []}
                yield from self._start(item, {"type": "reasoning_text", "text": ""})
            yield self._extend(delta.reasoning)
        for news in delta.in_order():
            yield from self._extend_text(news) if isinstance(news, str) else self._extend_call(news)
        if result := delta.result:
            is_cut = result.finish_reason == "length"
            self._take_logprobs()
            yield from self._stop("incomplete" if is_cut else "completed")
            self._response |= {
                "status": "incomplete" if is_cut else "completed",
                "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
                "usage": _usage(result, delta.reasoning_tokens),
            }

    def _extend_text(self, text: str) -> Iterator[bytes]:
        if self._part is None or self._part["type"] != "output_text":
            item = {"type": "message", "id": new_id("msg_"), "role": "assistant"}
            yield from self._start(item, {"type": "output_text", "text": "", "annotations": [], "logprobs": []})
        yield self._extend(text, logprobs=self._take_logprobs())

    def _start(self, item: Json, part: Json) -> Iterator[bytes]:
        yield from self._stop("completed")
        yield self._add_item(item | {"content": []})
        yield self._item_event("content_part.added", content_index=0, part=part)
        self._items[-1]["content"].append(part)
        self._part = part

    def _extend(self, text: str, **others: Any) -> bytes:
        assert self._part
        self._part["text"] += text
        return self._item_event(f"{self._part['type']}.delta", content_index=0, delta=text, **others)

    def _take_logprobs(self) -> list[Json]:
        taken, self._logprobs = self._logprobs, []
        if self._part and "logprobs" in self._part:
            self._part["logprobs"] += taken
        return taken

    def _stop(self, status: str) -> Iterator[bytes]:
        part, self._part = self._part, None
        if part:
            whole = {key: part[key] for key in ("text", "logprobs") if key in part}
            yield self._item_event(f"{part['type']}.done", content_index=0, **whole)
            yield self._item_event("content_part.done", content_index=0, part=part)
            yield self._end_item(status=status)

    def _extend_call(self, part: CallPart) -> Iterator[bytes]:
        namespace, tool = self._tools[part.name]
        if part.is_first:
            self._take_logprobs()
            yield from self._stop("completed")
            self._call = call = _CALLS[tool.type]()
            names = {"name": tool.name, "namespace": namespace} if namespace else {"name": tool.name}
            ids = {"id": new_id(call.id_prefix), "call_id": part.id}
            yield self._add_item({"type": call.kind, **ids, **names, call.field: ""})
        call, has_failed = self._call, part.status == "failed"
        added, event = call.extend(part.arguments), f"{call.kind}_{call.field}"
        rest, whole = ("", "") if part.status == "open" else call.end(has_failed=has_failed)
        if added + rest:
            yield self._item_event(f"{event}.delta", delta=added + rest)
        if part.status == "called":
            yield self._item_event(f"{event}.done", name=tool.name, **{call.field: whole})
        if part.status != "open":
            yield self._end_item(status="incomplete" if has_failed else "completed", **{call.field: whole})

    def _add_item(self, item: Json) -> bytes:
        self._items.append(item | {"status": "in_progress"})
        return self._event("output_item.added", output_index=len(self._items) - 1, item=self._items[-1])

    def _end_item(self, **fields: str) -> bytes:
        self._items[-1] |= fields
        return self._event("output_item.done", output_index=len(self._items) - 1, item=self._items[-1])

    def _item_event(self, kind: str, **fields: Any) -> bytes:
        return self._event(kind, item_id=self._items[-1]["id"], output_index=len(self._items) - 1, **fields)

    def _event(self, kind: str, **fields: Any) -> bytes:
        return named_event(f"response.{kind}", sequence_number=next(self._numbers), **fields)


def _usage(result: Result, reasoning_tokens: int) -> Json:
    stats, output = result.stats, len(result.token_ids)
    return {
        "input_tokens": stats.prompt_tokens,
        "input_tokens_details": {"cached_tokens": stats.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": output,
        "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
        "total_tokens": stats.prompt_tokens + output,
    }
