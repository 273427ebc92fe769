"""One step: schedule, run, sample."""

import time
from collections import deque
from collections.abc import Iterator
from itertools import islice

from outrider.backends import Chunk, Floats
from outrider.backends.native import BLOCK_TOKENS
from outrider.engine.request import Request
from outrider.engine.sampling import Sampling
from outrider.engine.scheduler import Scheduler
from outrider.engine.sequence import Sequence
from outrider.errors import RequestError
from outrider.runner import Runner


class Engine:
    """Only one thread may use it at a time."""

    def __init__(self, runner: Runner, sampling: Sampling) -> None:
        self.runner = runner
        self.scheduler = Scheduler(runner.plan.capacity, BLOCK_TOKENS)
        self._sampling = sampling

    @property
    def is_idle(self) -> bool:
        return not self.scheduler.running and not self.scheduler.waiting

    def add(self, request: Request) -> None:
        max_context = self.runner.plan.capacity.max_context
        max_length = min(len(request.prompt) + (request.params.max_tokens or max_context), max_context)
        self.scheduler.add(Sequence(request, self._sampling.new_sampler(request), list(request.prompt), max_length))

    def fail_all(self, error: BaseException, *, waiting_too: bool) -> None:
        for sequence in [*self.scheduler.running, *(self.scheduler.waiting if waiting_too else ())]:
            self.scheduler.remove(sequence)
            sequence.request.listener.fail(error)

    def step(self) -> None:
        batch = self.scheduler.schedule()
        if not batch:
            return
        began = time.perf_counter()
        chunks = [sequence.chunk(num_tokens, []) for sequence, num_tokens in batch]
        hidden = self.runner.forward(chunks)

        counts = [_num_logit_rows(sequence, chunk) for (sequence, _), chunk in zip(batch, chunks, strict=True)]
        rows: list[int] = []
        end = 0
        for chunk, count in zip(chunks, counts, strict=True):
            end += len(chunk.tokens)
            rows += range(end - count, end)
        logits = self.runner.logits(hidden, rows)
        for (sequence, _), chunk, count in zip(batch, chunks, counts, strict=True):
            sequence.first_step_at = sequence.first_step_at or began
            own_logits = islice(logits, count)
            self._advance(sequence, chunk, own_logits)
            deque(own_logits, maxlen=0)  # skips the rows that it did not need

    def _advance(self, sequence: Sequence, chunk: Chunk, logits: Iterator[Floats]) -> None:
        listener = sequence.request.listener
        sequence.num_fed = sequence.num_settled = chunk.settle_to
        reason = None
        if sequence.request.prompt_logits is not None:
            for position, row in enumerate(logits, chunk.start):
                sequence.request.prompt_logits[position] = row
            reason = None if sequence.num_unfed else "length"
        elif not sequence.num_unfed:
            try:
                reason = self._emit(sequence, next(logits))
            except RequestError as error:
                self.scheduler.remove(sequence)
                listener.fail(error)
                return
        if reason:
            self.scheduler.remove(sequence)
            listener.finish(reason, sequence.stats(time.perf_counter()))
        else:
            listener.flush()

    def _emit(self, sequence: Sequence, logits: Floats) -> str | None:
        """Samples the next token. Returns why the output ends, if it does."""
        request = sequence.request
        token = self._sampling.pick(sequence.sampler, logits, len(sequence.tokens))
        sequence.tokens.append(token)
        sequence.first_token_at = sequence.first_token_at or time.perf_counter()
        count = request.params.logprobs
        logprobs = None if count is None else self._sampling.logprobs(sequence.sampler, logits, token, count)
        is_end = token in request.end_tokens
        if request.listener.add(token, logprobs, is_end=is_end) or is_end:
            return "stop"
        return "length" if len(sequence.tokens) >= sequence.max_length else None


def _num_logit_rows(sequence: Sequence, chunk: Chunk) -> int:
    """How many of the chunk's last rows need logits."""
    if sequence.request.prompt_logits is not None:
        return len(chunk.tokens)
    return max(0, chunk.start + len(chunk.tokens) - len(sequence.tokens) + 1)
