"""Splits a reply's text into reasoning, answer and tool calls, with one result however the text arrives."""

import re
from collections.abc import Iterable, Mapping
from typing import Literal

from outrider.text.formats.base import Call, ReplyFormat
from outrider.text.tools import Tool

ReplyPart = tuple[Literal["reasoning", "text"], str] | tuple[Literal["call"], Call]

_MOST_CLOSERS = 8  # a call's closing tag may also stand inside its values


class _Tags:
    """Patterns for any of some tags: whole, or begun at the end of a text."""

    def __init__(self, tags: Iterable[str]) -> None:
        tags = list(tags)
        heads = {tag[:length] for tag in tags for length in range(1, len(tag))}
        self.whole = re.compile("|".join(map(re.escape, tags)) or "(?!)")
        self.begun = re.compile(rf"(?:{'|'.join(map(re.escape, sorted(heads))) or '(?!)'})\Z")


class ReplyParser:
    """Splits a reply's text into reasoning, answer and tool calls, as it arrives.

    A call counts if it is well formed and names a tool. One in the reasoning counts only if that never closes.
    Blanks around the reasoning and around calls belong to the format, and are dropped.
    """

    def __init__(self, reply_format: ReplyFormat, tools: Mapping[str, Tool], *, is_reasoning: bool) -> None:
        self.is_reasoning = is_reasoning
        self._format, self._tools = reply_format, tools
        tags = [*reply_format.silent_tags, *([reply_format.call_open] if tools else [])]
        self._answer_tags, self._reasoning_tags = _Tags(tags), _Tags([*tags, reply_format.think_close])
        self._unread = ""  # the start of a tag, or of a call
        self._held: list[str] = []  # more of an open call. It is not read again for each token, as it may be long.
        self._tail: str | None = None  # the last of an open call, once only a closing tag can change anything
        self._blanks = ""  # read, and shown only if more text follows
        self._gap_newlines = 0
        self._has_reasoned = self._has_called = False
        self._num_closers_tried = self._searched_to = 0  # in the call that is open
        self._parts: list[ReplyPart] = []

    @property
    def missing_to_close(self) -> str:
        """The shortest text that would end the reasoning."""
        tag, text = self._format.think_close, self._tail or self._unread
        return next(tag[length:] for length in reversed(range(len(tag))) if text.endswith(tag[:length]))

    def push(self, text: str) -> list[ReplyPart]:
        self._held.append(text)
        if self._tail is not None:
            recent, closers = self._tail + text, (self._format.call_close, self._format.think_close)
            if not any(closer in recent for closer in closers):
                self._tail = recent[-max(map(len, closers)) :]
                return []
        return self._read(None)

    def finish(self, *, is_cut: bool) -> list[ReplyPart]:
        """The parts that were held back. A reply that was cut off loses its unfinished call."""
        parts = self._read("cut" if is_cut else "whole")
        if self._blanks and not self.is_reasoning and not self._has_called:
            parts.append(("text", self._blanks))
        return parts

    def _read(self, ending: str | None) -> list[ReplyPart]:
        self._unread, self._held, self._tail = "".join([self._unread, *self._held]), [], None
        while self._unread:
            tags = self._reasoning_tags if self.is_reasoning else self._answer_tags
            found = tags.whole.search(self._unread)
            if not found:
                begun = None if ending else tags.begun.search(self._unread)
                self._show(begun.start() if begun else len(self._unread))
                break
            self._show(found.start())
            if found[0] == self._format.call_open:
                if not self._read_call(ending):
                    if self._unread[len(found[0]) :].lstrip().startswith(self._format.body_start):
                        self._tail = self._unread
                    break
                self._num_closers_tried = self._searched_to = 0
                continue
            self._unread = self._unread[len(found[0]) :]
            if found[0] == self._format.think_close:
                self.is_reasoning, self._blanks, self._gap_newlines = False, "", self._format.think_gap.count("\n")
        parts, self._parts = self._parts, []
        return parts

    def _read_call(self, ending: str | None) -> bool:
        """Takes a call, or shows its opening tag as prose. False if it is too early to tell which."""
        start, expected, closer = len(self._format.call_open), self._format.body_start, self._format.call_close
        is_prose = not expected.startswith(self._unread[start:].lstrip()[: len(expected)])
        if self.is_reasoning and not is_prose:
            is_prose = ending == "cut" or self._format.think_close in self._unread
            if not is_prose and not ending:
                return False
        while not is_prose and (end := self._unread.find(closer, max(self._searched_to, start))) >= 0:
            self._searched_to = end + len(closer)
            if self._take_call(end, self._searched_to):
                return True
            self._num_closers_tried += 1
            is_prose = self._num_closers_tried == _MOST_CLOSERS
        if not is_prose and not ending:
            return False
        if not is_prose and not self._num_closers_tried:
            if ending == "cut":
                self._unread = self._blanks = ""
                return True
            if self._take_call(len(self._unread), len(self._unread)):  # a model may stop before the closing tag
                return True
        self._show(start)
        return True

    def _take_call(self, body_end: int, end: int) -> bool:
        try:
            call = self._format.read_call(self._unread[len(self._format.call_open) : body_end], self._tools)
        except ValueError:
            return False
        if call[0] in self._tools:
            self._parts.append(("call", call))
            self._unread, self._blanks, self._has_called = self._unread[end:], "", True
        else:
            self._show(end)
        return True

    def _show(self, length: int) -> None:
        text, self._unread = self._unread[:length], self._unread[length:]
        while self._gap_newlines and text:
            is_gap = text[0] == "\n"
            text, self._gap_newlines = text[is_gap:], (self._gap_newlines - 1) * is_gap
        if self.is_reasoning and not self._has_reasoned:
            text = text.lstrip()
            self._has_reasoned = bool(text)
        shown = text.rstrip() if self.is_reasoning or self._tools else text
        if shown:
            self._parts.append(("reasoning" if self.is_reasoning else "text", self._blanks + shown))
            self._blanks = ""
        self._blanks += text[len(shown) :]
