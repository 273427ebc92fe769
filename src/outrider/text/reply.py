"""Reads one output's tokens as reasoning, text and tool calls."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from outrider.text.formats import ReplyFormat
from outrider.text.reply_parser import Part, ReplyParser
from outrider.text.stream import StopStrings, TextStream
from outrider.text.tokenizer import Tokenizer
from outrider.text.tools import Toolbox


@dataclass(frozen=True)
class Turn:
    """What a chat's prompt and request say about the reply."""

    format: ReplyFormat
    toolbox: Toolbox
    is_reasoning: bool  # the prompt has opened the think block
    think_token: int | None  # if not, the token with which the reply may open it


@dataclass
class Reply:
    """Each list only grows."""

    reasoning: list[str] = field(default_factory=list)
    text: list[str] = field(default_factory=list)
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    reasoning_tokens: int = 0  # the tags included


class ReplyReader:
    """With no `turn`, the output continues a raw prompt, and all of it is text. Stop strings act on the text alone."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], turn: Turn | None, stop: Sequence[str], seed: int
    ) -> None:
        self.reply = Reply()
        self.stops = StopStrings(stop)
        self.parser = ReplyParser(turn.format, turn.toolbox.tools, is_reasoning=turn.is_reasoning) if turn else None
        self.think_token = turn.think_token if turn else None  # until the first token
        self.has_ended = False
        self._stream = TextStream(tokenizer, prompt_ids=prompt)
        self._is_one_call_enough = bool(turn and not turn.toolbox.is_parallel)
        self._prompt, self._seed = prompt, seed

    def push(self, token: int) -> None:
        parser = self.parser
        if parser is None:
            self._add_text(self._stream.push(token))
            return
        opens_reasoning, self.think_token = token == self.think_token, None
        parser.is_reasoning |= opens_reasoning
        self.reply.reasoning_tokens += parser.is_reasoning
        if not opens_reasoning:
            self._add(parser.push(self._stream.push(token)))

    def finish(self, *, is_cut: bool) -> None:
        rest = self._stream.finish()
        self._add(self.parser.push(rest) + self.parser.finish(is_cut=is_cut) if self.parser else [("text", rest)])
        self.reply.text.append(self.stops.release("", final=True))

    def _add(self, parts: list[Part]) -> None:
        for part in parts:
            if self.has_ended:
                return
            if part[0] == "call":
                self._add_call(*part[1])
            elif part[0] == "text":
                self._add_text(part[1])
            else:
                self.reply.reasoning.append(part[1])

    def _add_text(self, text: str) -> None:
        self.reply.text.append(self.stops.release(text, final=False))
        self.has_ended = self.stops.found is not None

    def _add_call(self, name: str, arguments: dict[str, Any]) -> None:
        calls = self.reply.tool_calls
        digest = hashlib.sha256(repr((list(self._prompt), self._seed, len(calls), name, arguments)).encode())
        calls.append({"id": f"call_{digest.hexdigest()[:24]}", "name": name, "arguments": arguments})
        self.has_ended = self._is_one_call_enough
