"""One output in progress, between the engine's thread and its caller's."""

import os
import threading
from collections.abc import Callable, Collection, Generator, Sized
from functools import partial
from queue import SimpleQueue

from outrider import host
from outrider.backends import Floats
from outrider.engine import HiddenRows, Logprobs, Outputs, PromptImages, Request, check_not_forked
from outrider.errors import RequestError
from outrider.results import Result, Stats
from outrider.sampling import SamplingParams
from outrider.service.delta import Delta, Token
from outrider.service.echo import Echo
from outrider.text.constraint import AnyConstraint
from outrider.text.reply import ReplyReader, join_parts
from outrider.text.token_bytes import TokenBytes

_Lengths = tuple[int, ...]  # of the output's lists: tokens, reasoning, text, calls and their parts


class Generation:
    """One choice of a request: the caller's handle on it, and the engine's `Listener`.

    A thread waits in `result` or `deltas`; an event loop uses `watch` and `take`. The engine's thread only appends to
    the output's lists and posts their lengths. The one thread that reads deltas cuts them from those lists.
    """

    def __init__(
        self,
        prompt_ids: list[int],
        params: SamplingParams,
        outputs: Outputs,
        *,
        reader: ReplyReader | None = None,  # without one, the output has no text
        constraint: AnyConstraint | None = None,
        end_tokens: Collection[int] = (),
        boundaries: tuple[int, ...] = (),
        images: PromptImages | None = None,
        choice: int = 0,
        streams: bool = False,
        token_bytes: TokenBytes | None = None,  # with it, deltas have `tokens`
        spell_prompt: Callable[[list[Logprobs]], Echo] | None = None,  # with it, the first has `echo`
        is_prompt_trimmed: bool = False,
    ) -> None:
        self.prompt_ids = prompt_ids
        self.cancelled = False
        self.logits: Floats | None = None  # at the end, if `outputs` asks for them
        self.hidden: SimpleQueue[HiddenRows] = SimpleQueue()  # likewise, step by step
        self._params, self._outputs, self._reader, self._constraint = params, outputs, reader, constraint
        self._end_tokens, self._boundaries, self._images = end_tokens, boundaries, images
        self._choice, self._streams, self._token_bytes = choice, streams, token_bytes
        self._spell_prompt, self._is_prompt_trimmed = spell_prompt, is_prompt_trimmed
        self._prompt_logprobs: list[Logprobs] = []
        self._token_ids: list[int] = []
        self._drafted: list[bool] = []
        self._logprobs: list[Logprobs] = []
        self._reasoning = reader.reasoning if reader else []
        self._text = reader.text if reader else []
        self._tool_calls = reader.tool_calls if reader else []
        self._call_parts = reader.call_parts if reader else []
        self._posts: SimpleQueue[_Lengths | None] = SimpleQueue()  # None is the last
        self._num_posted_tokens = 0
        self._taken: _Lengths = self._lengths()
        self._outcome: Result | BaseException | None = None
        self._ended = threading.Event()
        self._on_news: Callable[[], object] | None = None
        self._process = os.getpid()

    def engine_request(self) -> Request:
        """What the engine is given, once. It is not kept, as a cycle would hold a long output until a collection."""
        constraint, self._constraint = self._constraint, None  # its lexer may take megabytes, and ends with the request
        images, self._images = self._images, None  # and these hold their files, and the tower
        return Request(
            self.prompt_ids, self._params, self._end_tokens, self, self._outputs, self._boundaries, constraint, images
        )

    # For the caller.

    @property
    def has_ended(self) -> bool:
        return self._ended.is_set()

    @property
    def num_tokens(self) -> int:
        return len(self._token_ids)

    @property
    def num_ready_tokens(self) -> int:
        """How many tokens the next delta would have, those of its echo included."""
        echoed = len(self.prompt_ids) if self._spell_prompt else 0
        return self.num_tokens - self._taken[0] + echoed if self._streams or self.has_ended else 0

    def result(self) -> Result:
        """Waits for the end. Raises what made the generation fail."""
        host.wait_until_set(self._ended)
        if isinstance(self._outcome, BaseException):
            raise self._outcome
        assert self._outcome
        return self._outcome

    def deltas(self) -> Generator[Delta, None, None]:
        """Waits for each step's delta in turn, and last for the one with the result. Leaving early cancels."""
        try:
            for lengths in iter(partial(host.wait_for_item, self._posts), None):
                yield self._delta(lengths)
                check_not_forked(self._process)
            yield self._last_delta()
        finally:
            self.cancel()

    def watch(self, on_news: Callable[[], object]) -> None:
        """Calls `on_news` now, and whenever there may be something to `take`.

        It runs on the engine's thread, so it must be quick. If it raises, the generation is cancelled.
        """
        self._on_news = on_news
        self._notify()

    def take(self) -> Delta | None:
        """All that is new, as one delta, without waiting. Raises what made the generation fail."""
        posts = [lengths for _ in range(self._posts.qsize()) if (lengths := self._posts.get())]
        if self.has_ended:
            return self._last_delta()
        return self._delta(posts[-1]) if posts else None

    def cancel(self) -> None:
        if not self.has_ended:
            self.cancelled = True
            self.fail(RequestError("The request was cancelled."))

    def _last_delta(self) -> Delta:
        result = self.result()
        return self._delta(self._lengths(), result)

    def _delta(self, lengths: _Lengths, result: Result | None = None) -> Delta:
        tokens, reasoning, text, calls, parts = map(slice, self._taken, lengths)
        self._taken = lengths
        reader = self._reader if result else None
        spell_prompt, self._spell_prompt = self._spell_prompt, None
        return Delta(
            choice=self._choice,
            reasoning="".join(self._reasoning[reasoning]),
            text="".join(self._text[text]),
            tool_calls=self._tool_calls[calls],
            call_parts=[p for p in join_parts(self._call_parts[parts]) if self._streams or p.status == "called"],
            token_ids=self._token_ids[tokens],
            tokens=self._spell(tokens, self._token_bytes) if self._token_bytes else [],
            echo=spell_prompt(self._prompt_logprobs) if spell_prompt else None,
            result=result,
            is_prompt_trimmed=self._is_prompt_trimmed and result is not None,
            stop_string=reader.stops.found if reader else None,
            reasoning_tokens=reader.reasoning_tokens if reader else 0,
        )

    def _spell(self, span: slice, token_bytes: TokenBytes) -> list[Token]:
        def data(token_id: int) -> bytes:
            return token_bytes.get(token_id, opens_text=False) or b""

        token_ids = self._token_ids[span]
        scores = self._logprobs[span] or [Logprobs(0.0, [])] * len(token_ids)
        return [
            Token(data(token_id), was_drafted, score.chosen, [(data(other), logprob) for other, logprob in score.top])
            for token_id, was_drafted, score in zip(token_ids, self._drafted[span], scores, strict=True)
        ]

    # For the engine.

    def add(self, token: int, logprobs: Logprobs | None, *, is_end: bool, was_drafted: bool) -> bool:
        self._token_ids.append(token)
        self._drafted.append(was_drafted)
        if logprobs:
            self._logprobs.append(logprobs)
        if self._reader is None or is_end:
            return False
        self._reader.push(token)
        return self._reader.has_ended

    def add_prompt_logprobs(self, logprobs: list[Logprobs]) -> None:
        self._prompt_logprobs = logprobs

    def add_logits(self, logits: Floats) -> None:
        self.logits = logits

    def add_hidden(self, rows: HiddenRows) -> None:
        self.hidden.put(rows)

    def flush(self) -> None:
        if self._streams and self._num_posted_tokens < len(self._token_ids):
            self._num_posted_tokens = len(self._token_ids)
            self._posts.put(self._lengths())
            self._notify()

    def finish(self, reason: str, stats: Stats) -> None:
        if self._reader:
            self._reader.finish(is_cut=reason == "length")
            reason = "stop" if self._reader.stops.found else reason
        has_logprobs, is_scored = self._params.logprobs is not None, self._params.prompt_logprobs is not None
        assert self._params.seed is not None
        result = Result(
            token_ids=self._token_ids,
            text="".join(self._text),
            reasoning="".join(self._reasoning),
            tool_calls=self._tool_calls,
            finish_reason="tool_calls" if self._tool_calls and reason == "stop" else reason,
            seed=self._params.seed,
            logprobs=[entry.chosen for entry in self._logprobs] if has_logprobs else None,
            top_logprobs=[entry.top for entry in self._logprobs] if has_logprobs else None,
            stats=stats,
            prompt_logprobs=[None, *(entry.chosen for entry in self._prompt_logprobs)] if is_scored else None,
            prompt_top_logprobs=[None, *(entry.top for entry in self._prompt_logprobs)] if is_scored else None,
        )
        self._end(result)

    def fail(self, error: BaseException) -> None:
        self._end(error)

    def _lengths(self) -> _Lengths:
        lists: list[Sized] = [self._token_ids, self._reasoning, self._text, self._tool_calls, self._call_parts]
        return tuple(map(len, lists))

    def _end(self, outcome: Result | BaseException) -> None:
        self._outcome = self._outcome or outcome
        self._ended.set()
        self._posts.put(None)
        self._notify()

    def _notify(self) -> None:
        if on_news := self._on_news:
            try:
                on_news()
            except Exception:  # its event loop has closed, which must not harm the other requests of the step
                self._on_news = None
                self.cancel()
