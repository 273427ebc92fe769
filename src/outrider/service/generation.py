"""One request's output, between the engine's thread and its caller's."""

import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from queue import SimpleQueue

from outrider.backends import Floats
from outrider.engine import HiddenRows, Logprobs, check_not_forked
from outrider.errors import RequestError
from outrider.results import Piece, Result, Stats
from outrider.sampling import SamplingParams
from outrider.text.reply import Reply, ReplyReader


@dataclass(frozen=True)
class Delta:
    """A piece, with what is known of each of its tokens."""

    piece: Piece
    logprobs: list[Logprobs]  # empty unless the request asks for them
    drafted: list[bool]  # whether the token was an accepted draft


class Generation:
    """The engine's `Listener`. A thread waits in `result` or `pieces`; an event loop uses `watch` and `take`.

    Unless it streams, the caller is woken only at the end. With no `reader`, the model has no tokenizer.
    """

    def __init__(self, params: SamplingParams, reader: ReplyReader | None, *, streams: bool) -> None:
        self.cancelled = False
        self.stop_string: str | None = None  # at the end, the one that was met
        self.reasoning_tokens = 0  # at the end, how many of the output's tokens were reasoning
        self.logits: Floats | None = None  # at the end, if the request asks for them
        self.hidden: SimpleQueue[HiddenRows] = SimpleQueue()  # likewise, step by step
        self._on_news: Callable[[], object] | None = None
        self._drafted: list[bool] = []
        self._process = os.getpid()
        self._params, self._reader, self._streams = params, reader, streams
        self._reply = reader.reply if reader else Reply()
        self._token_ids: list[int] = []
        self._logprobs: list[Logprobs] = []
        self._num_sent = 0, 0, 0, 0  # of the tokens, and of the reply's reasoning, text and calls
        self._deltas: SimpleQueue[Delta | None] = SimpleQueue()  # None is the last
        self._outcome: Result | BaseException | None = None
        self._ended = threading.Event()

    @property
    def has_ended(self) -> bool:
        return self._ended.is_set()

    def result(self) -> Result:
        """Waits for the end. Raises what made the request fail."""
        self._ended.wait()
        if isinstance(self._outcome, BaseException):
            raise self._outcome
        assert self._outcome
        return self._outcome

    def pieces(self) -> Iterator[Piece]:
        """For one reader. Leaving it early cancels the request."""
        try:
            for delta in iter(self._deltas.get, None):
                yield delta.piece
                check_not_forked(self._process)
            self.result()
        finally:
            self.cancel()

    def watch(self, on_news: Callable[[], object]) -> None:
        """Calls `on_news` now, after each piece, and at the end. It runs on the engine's thread, so it must be quick.

        Once woken, read `has_ended` before calling `take`, and no piece is missed. If it raises, the request ends.
        """
        self._on_news = on_news
        self._notify()

    def take(self) -> list[Delta]:
        """What is new. It never waits. For one reader."""
        return [delta for _ in range(self._deltas.qsize()) if (delta := self._deltas.get())]

    def cancel(self) -> None:
        if not self.has_ended:
            self.cancelled = True
            self.fail(RequestError("The request was cancelled."))

    def add(self, token: int, logprobs: Logprobs | None, *, is_end: bool, was_drafted: bool) -> bool:
        self._token_ids.append(token)
        self._drafted.append(was_drafted)
        if logprobs:
            self._logprobs.append(logprobs)
        if self._reader is None or is_end:
            return False
        self._reader.push(token)
        return self._reader.has_ended

    def add_logits(self, logits: Floats) -> None:
        self.logits = logits

    def add_hidden(self, rows: HiddenRows) -> None:
        self.hidden.put(rows)

    def flush(self) -> None:
        if self._streams and self._num_sent[0] < len(self._token_ids):
            self._send(None)

    def finish(self, reason: str, stats: Stats) -> None:
        reply = self._reply
        if self._reader:
            self._reader.finish(is_cut=reason == "length")
            self.stop_string, self.reasoning_tokens = self._reader.stops.found, reply.reasoning_tokens
        reason = "stop" if self.stop_string else reason
        has_logprobs = self._params.logprobs is not None
        assert self._params.seed is not None
        result = Result(
            token_ids=self._token_ids,
            text="".join(reply.text),
            reasoning="".join(reply.reasoning),
            tool_calls=reply.tool_calls,
            finish_reason="tool_calls" if reply.tool_calls and reason == "stop" else reason,
            seed=self._params.seed,
            logprobs=[entry.chosen for entry in self._logprobs] if has_logprobs else None,
            top_logprobs=[entry.top for entry in self._logprobs] if has_logprobs else None,
            stats=stats,
        )
        if self._streams:
            self._send(result)
        self._end(result)

    def fail(self, error: BaseException) -> None:
        self._end(error)

    def _send(self, result: Result | None) -> None:
        reply, (tokens, reasoning, text, calls) = self._reply, self._num_sent
        self._num_sent = len(self._token_ids), len(reply.reasoning), len(reply.text), len(reply.tool_calls)
        piece = Piece(
            text="".join(reply.text[text:]),
            reasoning="".join(reply.reasoning[reasoning:]),
            tool_calls=reply.tool_calls[calls:],
            token_ids=self._token_ids[tokens:],
            result=result,
        )
        self._deltas.put(Delta(piece, self._logprobs[tokens:], self._drafted[tokens:]))
        self._notify()

    def _end(self, outcome: Result | BaseException) -> None:
        self._outcome = self._outcome or outcome
        self._ended.set()
        self._deltas.put(None)
        self._notify()

    def _notify(self) -> None:
        if on_news := self._on_news:
            try:
                on_news()
            except Exception:  # its event loop has closed, which must not harm the other requests of the step
                self._on_news = None
                self.cancel()
