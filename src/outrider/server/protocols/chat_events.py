"""OpenAI's chat completions: the answer."""

from typing import ClassVar

from outrider.server.client import Json
from outrider.server.protocols.chat import ChatRequest
from outrider.server.protocols.choice_events import ChoicesEncoder, finish_fields
from outrider.server.protocols.encoding import token_logprobs
from outrider.server.protocols.fields import function_call
from outrider.service import CallPart, Delta


class ChatEncoder(ChoicesEncoder):
    """The `Encoder` of chat completions."""

    id_prefix, kind, chunk_kind = "chatcmpl-", "chat.completion", "chat.completion.chunk"
    nothing_new: ClassVar = {"delta": {}}

    def __init__(self, request: ChatRequest, model: str) -> None:
        super().__init__(request, model)
        self._has_logprobs, self._has_drafts = request.logprobs, request.stream_options.include_drafts

    def open(self, prompt_tokens: int) -> bytes:
        super().open(prompt_tokens)
        opening = {"delta": {"role": "assistant"}, "logprobs": None, "finish_reason": None}
        return b"".join(self.chunk([{"index": choice, **opening}]) for choice in range(self._n))

    def whole_choice(self, delta: Delta) -> Json:
        message = {"role": "assistant", "content": _content(delta), "refusal": None}
        message |= _present(reasoning_content=delta.reasoning, tool_calls=[_call(call) for call in delta.call_parts])
        logprobs = self._logprobs(delta)
        return {"index": delta.choice, "message": message, "logprobs": logprobs, **finish_fields(delta.result)}

    def chunk_choices(self, delta: Delta) -> list[Json]:
        """A choice for each kind of thing in the delta, and one for the finish: some clients read no more at once."""
        parts: list[Json] = [{"reasoning_content": delta.reasoning}] if delta.reasoning else []
        result = delta.result
        if result and not result.text and not result.tool_calls:
            parts.append({"content": ""})
        for news in delta.in_order():
            if isinstance(news, str):
                parts.append({"content": news})
            elif news.is_first or news.arguments:
                fields = _call(news) if news.is_first else {"function": {"arguments": news.arguments}}
                parts.append({"tool_calls": [{"index": news.number, **fields}]})
        if delta.tokens and not parts:
            parts.append({})
        head: Json = {"index": delta.choice, "logprobs": None, "finish_reason": None}
        choices = [head | {"delta": part} for part in parts]
        if delta.tokens:
            choices[0]["logprobs"] = self._logprobs(delta)
            if self._has_drafts:
                choices[0]["tokens"] = [{"bytes": list(t.data), "drafted": t.was_drafted} for t in delta.tokens]
        if result:
            choices.append(head | {"delta": {}} | finish_fields(result))
        return choices

    def _logprobs(self, delta: Delta) -> Json | None:
        return {"content": token_logprobs(delta.tokens), "refusal": None} if self._has_logprobs else None


def _content(delta: Delta) -> str | None:
    return None if delta.tool_calls and not delta.text else delta.text


def _present(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value}


def _call(call: CallPart) -> Json:
    return function_call(call.id, call.name, call.arguments)
