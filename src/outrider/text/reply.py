"""Reads one output's tokens as reasoning, text and tool calls."""

import hashlib
from collections.abc import Sequence
from typing import Any

from outrider.text.prompt import Prompt
from outrider.text.reply_parser import ReplyParser, ReplyPart
from outrider.text.stream import StopStrings, TextStream
from outrider.text.tokenizer import Tokenizer


class ReplyReader:
    """Turns an output's tokens into `reasoning`, `text` and `tool_calls`, three lists that only grow.

    All that follows a raw prompt is text. Stop strings act on the text alone.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Prompt, stop: Sequence[str], seed: int) -> None:
        spec = prompt.reply
        self.reasoning: list[str] = []
        self.text: list[str] = []
        self.tool_calls: list[dict[str, Any]] = []
        self.reasoning_tokens = 0  # the tags included
        self.stops = StopStrings(stop)
        self.parser = ReplyParser(spec.format, spec.tool_set.tools, is_reasoning=spec.is_reasoning) if spec else None
        self.think_token = spec.think_token if spec else None  # until the first token
        self.has_ended = False
        self._stream = TextStream(tokenizer, prompt_ids=prompt.token_ids)
        self._is_one_call_enough = bool(spec and not spec.tool_set.is_parallel)
        self._prompt_ids, self._seed = prompt.token_ids, seed

    def push(self, token: int) -> None:
        parser = self.parser
        if parser is None:
            self._add_text(self._stream.push(token))
            return
        opens_reasoning, self.think_token = token == self.think_token, None
        parser.is_reasoning |= opens_reasoning
        self.reasoning_tokens += parser.is_reasoning
        if not opens_reasoning:
            self._add(parser.push(self._stream.push(token)))

    def finish(self, *, is_cut: bool) -> None:
        rest = self._stream.finish()
        self._add(self.parser.push(rest) + self.parser.finish(is_cut=is_cut) if self.parser else [("text", rest)])
        self.text.append(self.stops.release("", final=True))

    def _add(self, parts: list[ReplyPart]) -> None:
        for part in parts:
            if self.has_ended:
                return
            if part[0] == "call":
                self._add_call(*part[1])
            elif part[0] == "text":
                self._add_text(part[1])
            else:
                self.reasoning.append(part[1])

    def _add_text(self, text: str) -> None:
        self.text.append(self.stops.release(text, final=False))
        self.has_ended = self.stops.found is not None

    def _add_call(self, name: str, arguments: dict[str, Any]) -> None:
        calls = self.tool_calls
        digest = hashlib.sha256(repr((self._prompt_ids, self._seed, len(calls), name, arguments)).encode())
        calls.append({"id": f"call_{digest.hexdigest()[:24]}", "name": name, "arguments": arguments})
        self.has_ended = self._is_one_call_enough
