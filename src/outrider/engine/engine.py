"""One step: schedule, propose, run, accept. Plain decoding is the same step with no drafts."""

import math
import time
from collections import deque
from collections.abc import Iterator
from itertools import accumulate, islice

from outrider.backends import Chunk, Floats
from outrider.backends.native import BLOCK_TOKENS
from outrider.cache import PrefixCache
from outrider.engine.caching import Caching
from outrider.engine.request import Request
from outrider.engine.sampling import Sampling
from outrider.engine.scheduler import Scheduler
from outrider.engine.sequence import Sequence
from outrider.errors import RequestError
from outrider.runner import Runner
from outrider.speculation.proposer import Seat
from outrider.speculation.speculator import Fed, Speculator


class Engine:
    """Only one thread may use it at a time."""

    def __init__(self, runner: Runner, sampling: Sampling, speculator: Speculator, cache: PrefixCache | None) -> None:
        self.runner, self.speculator, self.cache = runner, speculator, cache
        self._caching = Caching(cache, runner, speculator) if cache else None
        self.scheduler = Scheduler(runner.plan.capacity, BLOCK_TOKENS, self._caching)
        self._sampling = sampling

    @property
    def is_idle(self) -> bool:
        return not self.scheduler.running and not self.scheduler.waiting

    def take_kernel_seconds(self) -> dict[str, float]:
        """The time in each kind of kernel since the last call, if the backend tells. The first starts the clock."""
        sampling, self._sampling.seconds = self._sampling.seconds, 0.0
        seconds = self.runner.take_kernel_seconds()
        return seconds and seconds | {"Sample": sampling}

    def add(self, request: Request) -> None:
        max_context = self.runner.plan.capacity.max_context
        max_length = min(len(request.prompt) + (request.params.max_tokens or max_context), max_context)
        self.scheduler.add(Sequence(request, self._sampling.new_sampler(request), list(request.prompt), max_length))

    def fail_all(self, error: Exception, *, waiting_too: bool) -> None:
        for sequence in [*self.scheduler.running, *(self.scheduler.waiting if waiting_too else ())]:
            sequence.error = error
            self._report(sequence)

    def step(self) -> None:
        began = time.perf_counter()
        batch = self.scheduler.schedule()
        if not batch:
            return
        sequences = [sequence for sequence, _ in batch]
        self._propose(sequences, began)
        chunks = [sequence.chunk(num_tokens) for sequence, num_tokens in batch]
        hidden = self.runner.forward(chunks)

        ends = list(accumulate(len(chunk.tokens) for chunk in chunks))
        counts = [sequence.num_logit_rows(chunk) for sequence, chunk in zip(sequences, chunks, strict=True)]
        rows = [row for end, count in zip(ends, counts, strict=True) for row in range(end - count, end)]
        logits = self.runner.logits(hidden, rows)
        kept = {}
        for sequence, chunk, end, count in zip(sequences, chunks, ends, counts, strict=True):
            own_logits = islice(logits, count)
            self._accept(sequence, chunk, own_logits)
            deque(own_logits, maxlen=0)  # skips the rows after a rejection
            if sequence.speculating and not sequence.error:
                own_hidden = hidden[end - len(chunk.tokens) :][: sequence.num_fed - chunk.start]
                kept[sequence] = Fed(sequence.speculating, chunk.start, own_hidden)
                if on_hidden := sequence.request.on_hidden:
                    on_hidden(chunk.start, chunk.tokens[: len(own_hidden)], own_hidden)
                if not sequence.finish_reason:
                    sequence.request.listener.flush()  # ahead of a snapshot, which may take a while
        self._commit(kept)
        for sequence in sequences:
            self._report(sequence)

    def _commit(self, kept: dict[Sequence, Fed]) -> None:
        """Tells the drafters and the cache. At a snapshot inside a chunk, the drafters pause."""
        parts = {sequence: fed.split(sequence.commit_at or sequence.num_fed) for sequence, fed in kept.items()}
        self.speculator.after_verify([first for first, _ in parts.values()])
        if not self._caching:
            return
        for sequence, (_, rest) in parts.items():
            sequence.is_sound, sequence.commit_at = math.isfinite(kept[sequence].hidden[-1, 0]), None
            self._caching.after_step(sequence, rest.start)
            if len(rest.hidden):
                self.speculator.tell_proposers([rest])

    def _propose(self, sequences: list[Sequence], now: float) -> None:
        limits = []
        for sequence in sequences:
            if sequence.speculating is None:
                assert sequence.slot is not None
                sequence.first_step_at = sequence.first_step_at or now
                seat = Seat(sequence.slot, sequence.blocks, sequence.sampler, sequence.num_fed)
                sequence.speculating = self.speculator.start(sequence.tokens, seat, sequence.request.constraint)
            if sequence.is_decoding:
                limits.append((sequence.speculating, self.scheduler.make_room_for_drafts(sequence)))
        self.speculator.propose(limits)

    def _accept(self, sequence: Sequence, chunk: Chunk, logits: Iterator[Floats]) -> None:
        """A draft is accepted exactly when it is the token that would have been picked anyway."""
        drafts = sequence.drafts
        sequence.num_fed, sequence.num_committed = chunk.start + len(chunk.tokens) - len(drafts), chunk.commit_to
        if (wanted := sequence.request.prompt_logits) is not None:
            for row, values in enumerate(logits, max(chunk.start - sequence.first_logit_position, 0)):
                wanted[row] = values
            sequence.finish_reason = None if sequence.num_unfed else "length"
        elif not sequence.num_unfed:
            num_accepted = 0
            for draft, row_logits in zip([*drafts, None], logits, strict=True):
                is_accepted = self._emit(sequence, row_logits, draft) == draft
                num_accepted += is_accepted
                if not is_accepted or sequence.finish_reason:
                    break
            sequence.num_fed = len(sequence.tokens) - 1
            sequence.count_drafts(len(drafts), num_accepted)

    def _emit(self, sequence: Sequence, logits: Floats, draft: int | None) -> int:
        """Returns -1 if the request fails here."""
        try:
            return self._pick(sequence, logits, draft)
        except RequestError as error:
            sequence.error = error.with_traceback(None)  # which would keep the logits' memory alive
            return -1

    def _pick(self, sequence: Sequence, logits: Floats, draft: int | None) -> int:
        """Picks the next token, and notes whether the output ends there."""
        request, constraint = sequence.request, sequence.request.constraint
        token = self._sampling.pick(
            sequence.sampler, logits, len(sequence.tokens), constraint.mask() if constraint else None
        )
        sequence.tokens.append(token)
        sequence.first_token_at = sequence.first_token_at or time.perf_counter()
        count = request.params.logprobs
        logprobs = None if count is None else self._sampling.logprobs(sequence.sampler, logits, token, count)
        is_end = token in request.end_tokens
        if request.listener.add(token, logprobs, is_end=is_end, was_drafted=token == draft) or is_end:
            sequence.finish_reason = "stop"
        elif len(sequence.tokens) >= sequence.max_length:
            sequence.finish_reason = "length"
        elif constraint:
            constraint.advance(token)
        return token

    def _report(self, sequence: Sequence) -> None:
        if not sequence.error and not sequence.finish_reason:
            self.scheduler.drop_spare_blocks(sequence)
            return
        self.scheduler.remove(sequence)
        listener = sequence.request.listener
        try:
            if sequence.finish_reason and not sequence.error:
                listener.finish(sequence.finish_reason, sequence.stats(time.perf_counter()))
        except Exception as error:  # it has left the scheduler, so nothing else would wake its caller
            sequence.error = error
        if sequence.error:
            listener.fail(sequence.error)
