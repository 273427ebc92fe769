"""Reads one output's tokens as reasoning, text and tool calls."""

import hashlib
import json
from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any, Literal, NamedTuple

from outrider.text.formats.message_format import MessageFormat
from outrider.text.indent_stop import IndentStop
from outrider.text.message_parser import MessageParser
from outrider.text.prompt import Prompt, ReplySpec
from outrider.text.reply_parser import ReplyParser, ReplyPart
from outrider.text.spelled_tags import SpelledTags
from outrider.text.stream import StopStrings, TextStream
from outrider.text.tokenizer import Tokenizer


class CallPart(NamedTuple):
    """What is new in a tool call. The parts of one that fails add up to no valid JSON."""

    number: int  # among the reply's calls, those that fail included
    id: str
    name: str
    arguments: str = ""  # the next of their JSON
    is_first: bool = False
    status: Literal["open", "called", "failed"] = "open"


class ReplyReader:
    """Turns an output's tokens into `reasoning`, `text`, `call_parts` and whole `tool_calls`: lists that only grow.

    All that follows a raw prompt is text. Stop strings act on the text alone.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Prompt, stop: Sequence[str], seed: int) -> None:
        spec = prompt.reply
        self.reasoning: list[str] = []
        self.text: list[str] = []
        self.call_parts: list[CallPart] = []
        self._call_start = 0  # in `call_parts`, of the last call
        self.tool_calls: list[dict[str, Any]] = []
        self.reasoning_tokens = 0  # the tags included
        self.stops = IndentStop(stop, prompt.least_indent) if prompt.least_indent else StopStrings(stop)
        self.parser = parser_for(spec) if spec else None
        self.think_token = spec.think_token if spec else None  # until the first token
        self.has_ended = False
        self.stream = TextStream(tokenizer, prompt_ids=prompt.token_ids)
        self._spelled = SpelledTags(spec.tag_tokens if spec else {})
        self._is_one_call_enough = bool(spec and not spec.tool_set.is_parallel)
        self._prompt_ids, self._seed = prompt.token_ids, seed

    def push(self, token: int) -> None:
        """Reads the next token. `has_ended` turns true at a stop string, or after the only call that is allowed."""
        parser = self.parser
        if parser is None:
            self._add_text(self.stream.push(token))
            return
        opens_reasoning, self.think_token = token == self.think_token, None
        parser.is_reasoning |= opens_reasoning
        was_reasoning = parser.is_reasoning
        if not opens_reasoning:
            self._add(parser.push(self._spelled.hide(token, self.stream.push(token))))
        self.reasoning_tokens += was_reasoning or parser.is_reasoning

    def finish(self, *, is_cut: bool) -> None:
        """Ends the reply, and gives out what was held back. `is_cut` says that it ran out of tokens."""
        rest, parser = self.stream.finish(), self.parser
        self._add(parser.push(rest) + parser.finish(is_cut=is_cut) if parser else [ReplyPart("text", rest)])
        self.text.append(self.stops.release("", final=True))

    def _add(self, parts: list[ReplyPart]) -> None:
        for kind, marked in parts:
            if self.has_ended:
                return
            text = self._spelled.reveal(marked)
            match kind:
                case "reasoning":
                    self.reasoning.append(text)
                case "text":
                    self._add_text(text)
                case "name":
                    self._begin_call(text)
                case "arguments":
                    self.call_parts.append(self.call_parts[-1]._replace(arguments=text, is_first=False))
                case _:
                    self._end_call(kind)

    def _add_text(self, text: str) -> None:
        self.text.append(self.stops.release(text, final=False))
        self.has_ended = self.stops.found is not None

    def _begin_call(self, name: str) -> None:
        number = self.call_parts[-1].number + 1 if self.call_parts else 0
        digest = hashlib.sha256(repr((self._prompt_ids, self._seed, number, name)).encode())
        self._call_start = len(self.call_parts)
        self.call_parts.append(CallPart(number, f"call_{digest.hexdigest()[:24]}", name, is_first=True))

    def _end_call(self, status: Literal["called", "failed"]) -> None:
        call = join_parts(self.call_parts[self._call_start :])[0]
        self.call_parts.append(CallPart(call.number, call.id, call.name, status=status))
        if status == "called":
            self.tool_calls.append({"id": call.id, "name": call.name, "arguments": json.loads(call.arguments)})
            self.has_ended = self._is_one_call_enough


def parser_for(spec: ReplySpec) -> ReplyParser:
    form, tools = spec.format, spec.tool_set.tools
    if isinstance(form, MessageFormat):
        return MessageParser(form, tools, is_reasoning=spec.is_reasoning, is_begun=spec.is_begun)
    return ReplyParser(form, tools, is_reasoning=spec.is_reasoning)


def join_parts(parts: Sequence[CallPart]) -> list[CallPart]:
    """One part for each call."""
    calls = (list(group) for _, group in groupby(parts, attrgetter("number")))
    return [
        call[0]._replace(arguments="".join(part.arguments for part in call), status=call[-1].status) for call in calls
    ]
