"""One request's output, between the engine's thread and its caller's."""

import os
import threading
from collections.abc import Iterator
from queue import SimpleQueue

from outrider.engine import Logprobs, check_not_forked
from outrider.errors import RequestError
from outrider.results import Piece, Result, Stats
from outrider.sampling import SamplingParams
from outrider.text import TextStream


class Generation:
    """The engine's `Listener`. The caller uses `result`, `pieces` and `cancel`.

    Unless it streams, the caller is woken only at the end. With no `text`, the model has no tokenizer.
    """

    def __init__(self, params: SamplingParams, text: TextStream | None, *, streams: bool) -> None:
        self.cancelled = False
        self._process = os.getpid()
        self._params, self._text, self._streams = params, text, streams
        self._token_ids: list[int] = []
        self._logprobs: list[Logprobs] = []
        self._new_text = ""
        self._num_sent = 0
        self._pieces: SimpleQueue[Piece | None] = SimpleQueue()  # None is the last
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
            for piece in iter(self._pieces.get, None):
                yield piece
                check_not_forked(self._process)
            self.result()
        finally:
            self.cancel()

    def cancel(self) -> None:
        if not self.has_ended:
            self.cancelled = True
            self.fail(RequestError("The request was cancelled."))

    def add(self, token: int, logprobs: Logprobs | None, *, is_end: bool) -> bool:
        self._token_ids.append(token)
        if logprobs:
            self._logprobs.append(logprobs)
        if self._text is None or is_end:
            return False
        text = self._text.push(token)
        if self._streams:
            self._new_text += text
        return self._text.stopped

    def flush(self) -> None:
        if self._streams and self._num_sent < len(self._token_ids):
            self._send(None)

    def finish(self, reason: str, stats: Stats) -> None:
        if self._text:
            self._new_text += self._text.finish()
        has_logprobs = self._params.logprobs is not None
        assert self._params.seed is not None
        result = Result(
            token_ids=self._token_ids,
            text=self._text.text if self._text else "",
            finish_reason="stop" if self._text and self._text.stopped else reason,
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
        self._pieces.put(Piece(text=self._new_text, token_ids=self._token_ids[self._num_sent :], result=result))
        self._new_text, self._num_sent = "", len(self._token_ids)

    def _end(self, outcome: Result | BaseException) -> None:
        self._outcome = self._outcome or outcome
        self._ended.set()
        self._pieces.put(None)
