"""One answer: its prompt, its text on stdout, and its reasoning and statistics on stderr."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from outrider.cli import output
from outrider.media import Image
from outrider.results import Result
from outrider.sampling import SamplingParams
from outrider.service import GenerationRequest, Service
from outrider.text import Conversation, Prompt

Message = dict[str, Any]


class _Sink(Protocol):
    def write(self, text: str) -> None: ...

    def close(self) -> None: ...


class _Plain:
    """Prints a text as it is, and ends its last line."""

    _is_in_line = False

    def write(self, text: str) -> None:
        self._is_in_line = not text.endswith("\n")
        output.write(text)

    def close(self) -> None:
        if self._is_in_line:
            with contextlib.suppress(output.OutputClosed):  # it would hide the Ctrl-C that ended a whole pipeline
                output.write("\n")


@dataclasses.dataclass(frozen=True, kw_only=True)
class AnswerPrinter:
    """Asks for answers and prints them, as the flags of `run` say."""

    params: SamplingParams
    is_raw: bool
    system: str | None
    template_kwargs: Mapping[str, Any] | None
    as_json: bool
    images: Sequence[Image] = ()  # they come before the text of a conversation's first message
    is_markdown: bool = False  # whether the text is rendered

    @property
    def opening(self) -> list[Message]:
        return [] if self.system is None else [{"role": "system", "content": self.system}]

    def question(self, text: str, history: Sequence[Message] = ()) -> Conversation | str:
        if self.is_raw:
            return text
        messages = [*self.opening, *history, self.message(text, history)]
        return Conversation.checked(messages, template_kwargs=self.template_kwargs)

    def message(self, text: str, history: Sequence[Message]) -> Message:
        images = [] if history else [{"type": "image", "image": image} for image in self.images]
        return {"role": "user", "content": [*images, {"type": "text", "text": text}] if images else text}

    def answer(self, service: Service, prompt: Conversation | str | Prompt, shown: list[str]) -> None:
        """Prints one answer. Its text also goes into `shown`, so that the caller has it even after Ctrl-C."""
        sink = self._open_sink()
        [generation] = service.submit(GenerationRequest([prompt], self.params, streams=not self.as_json))
        is_in_reasoning = False
        try:
            if self.as_json:
                output.write_json(dataclasses.asdict(generation.result()))
                shown.append(generation.result().text)
            else:
                for delta in generation.deltas():
                    if delta.reasoning:
                        is_in_reasoning = True
                        output.aside(delta.reasoning)
                    if delta.text:
                        if is_in_reasoning:
                            is_in_reasoning = False
                            output.aside("\n\n")
                        shown.append(delta.text)
                        sink.write(delta.text)
        finally:
            generation.cancel()
            if is_in_reasoning:
                output.aside("\n")
            if not self.as_json and shown:
                sink.close()
        statistics = describe(generation.result(), self.params)
        if self.is_markdown:
            output.aside(f"{statistics}\n\n")
        else:
            output.note(statistics)

    def _open_sink(self) -> _Sink:
        if not self.is_markdown:
            return _Plain()
        from outrider.cli.markdown import MarkdownStream  # slow to import

        return MarkdownStream()


def describe(result: Result, params: SamplingParams) -> str:
    stats, num_tokens = result.stats, len(result.token_ids)
    prompt = output.count(stats.prompt_tokens, "token")
    if stats.cached_tokens:
        prompt += f" ({stats.cached_tokens:,} cached)"
    parts = [
        f"prompt: {prompt}{_speed(stats.prompt_tokens - stats.cached_tokens, stats.prefill_seconds)}",
        # The first token comes from the prefill.
        f"output: {output.count(num_tokens, 'token')}{_speed(num_tokens - 1, stats.decode_seconds)}",
    ]
    if stats.drafted_tokens:
        parts.append(f"drafts: {stats.accepted_tokens:,} of {stats.drafted_tokens:,} accepted")
    parts.append(f"seed {result.seed}")
    if result.finish_reason == "length":
        parts.append("cut off by --max-tokens" if num_tokens == params.max_tokens else "cut off: the context is full")
    return " | ".join(parts)


def _speed(num_tokens: int, seconds: float) -> str:
    return f", {num_tokens / seconds:,.1f} tokens/s" if num_tokens > 0 and seconds > 0 else ""
