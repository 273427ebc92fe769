"""One step: schedule, propose, run, accept. Plain decoding is the same step with no drafts."""

import math
import time
from itertools import zip_longest

import numpy as np

from outrider.backends import BLOCK_TOKENS, Batch, Chunk, ChunkOutput, Floats, Pick
from outrider.cache import PrefixCache
from outrider.engine.caching import Caching
from outrider.engine.request import HiddenRows, Request
from outrider.engine.scheduler import Scheduler
from outrider.engine.scoring import PromptScores
from outrider.engine.sequence import Sequence
from outrider.errors import RequestError
from outrider.runner import Runner
from outrider.speculation.proposer import SequenceHandle
from outrider.speculation.speculator import AcceptedRows, Speculator


class Engine:
    """Runs requests on one model, a step at a time. Only one thread may use it at a time."""

    def __init__(self, runner: Runner, num_tokens: int, speculator: Speculator, cache: PrefixCache | None) -> None:
        """Only ids below `num_tokens` are picked: an embedding often has more rows than its tokenizer has tokens."""
        self.runner, self.speculator, self.cache = runner, speculator, cache
        self._caching = Caching(cache, runner, speculator) if cache else None
        self.scheduler = Scheduler(runner.plan.capacity, BLOCK_TOKENS, self._caching)
        self._num_tokens = num_tokens

    @property
    def is_idle(self) -> bool:
        return not self.scheduler.running and not self.scheduler.waiting

    def take_kernel_seconds(self) -> dict[str, float]:
        """The time in each kind of kernel since the last call, if the backend tells. The first starts the clock."""
        return self.runner.model.take_seconds()

    def add(self, request: Request, caller: object = None) -> None:
        """Queues a request. Those that name the same `caller` get one share of each step between them."""
        max_context = self.runner.plan.capacity.max_context
        max_length = min(len(request.prompt) + (request.params.max_tokens or max_context), max_context)
        sampler = self.runner.model.new_sampler(request.params, request.prompt, self._num_tokens)
        logits = _empty_logits(request.outputs.logit_rows, self.runner.plan.circuit.vocab_size)
        sequence = Sequence(request, sampler, list(request.prompt), max_length, logits, caller or object())
        if (top := request.params.prompt_logprobs) is not None:
            sequence.scores = PromptScores(sequence.keys.copy(), top, sequence.salt)
        self.scheduler.add(sequence)

    def fail_all(self, error: Exception, *, waiting_too: bool) -> None:
        for sequence in [*self.scheduler.running, *(self.scheduler.waiting if waiting_too else ())]:
            sequence.error = error
            self._report(sequence)

    def step(self) -> None:
        self._encode_image()
        began = time.perf_counter()
        batch = self.scheduler.schedule()
        if not batch:
            return
        sequences = [sequence for sequence, _ in batch]
        self._propose(sequences, began)
        chunks, wanted, needs_hidden = [], [], self.speculator.reads_hidden
        for sequence, size in batch:
            chunks.append(sequence.chunk(size))
            wanted.append(sequence.wanted(chunks[-1]))
            needs_hidden |= sequence.request.outputs.hidden
        outputs = self.runner.step(Batch(chunks, wanted, needs_all_hidden=needs_hidden))
        kept = {}
        for sequence, chunk, output in zip(sequences, chunks, outputs, strict=True):
            self._accept(sequence, chunk, output)
            if sequence.draft_state and not sequence.error:
                hidden = output.hidden[: sequence.num_fed - chunk.start]
                kept[sequence] = AcceptedRows(sequence.draft_state, chunk.start, hidden)
                listener = sequence.request.listener
                if sequence.request.outputs.hidden:
                    copy = self.runner.memory.read(hidden)[:, : self.runner.plan.circuit.width].copy()
                    listener.add_hidden(HiddenRows(chunk.start, chunk.tokens[: len(hidden)], copy))
                if not sequence.finish_reason:
                    listener.flush()  # ahead of a snapshot, which may take a while
        self._commit(kept)
        for sequence in sequences:
            self._report(sequence)

    def _encode_image(self) -> None:
        """Gives the tower one turn, if a sequence waits for it. One whose image cannot be encoded fails alone."""
        sequence = self.scheduler.viewer
        image = sequence.next_image if sequence and not sequence.is_cancelled else None
        if not sequence or not image or image.embeddings.rows is not None:
            return
        sequence.first_step_at = sequence.first_step_at or time.perf_counter()
        try:
            image.embeddings.encode()
        except RequestError as error:
            sequence.error = error.with_traceback(None)
            self._report(sequence)

    def _commit(self, kept: dict[Sequence, AcceptedRows]) -> None:
        """Tells the drafters and the cache. At a snapshot inside a chunk, the drafters pause."""
        rests = {}
        for sequence, rows in kept.items():
            if sequence.commit_at:
                kept[sequence], rests[sequence] = rows.split(sequence.commit_at)
        self.speculator.after_verify(list(kept.values()))
        if not self._caching:
            return
        for sequence in kept:
            end, sequence.commit_at = sequence.commit_at or sequence.num_fed, None
            self._caching.after_step(sequence, end)
            if sequence in rests:
                self.speculator.tell_drafters([rests[sequence]])

    def _propose(self, sequences: list[Sequence], now: float) -> None:
        limits = []
        for sequence in sequences:
            if sequence.draft_state is None:
                assert sequence.slot is not None
                sequence.first_step_at = sequence.first_step_at or now
                params = sequence.request.params
                handle = SequenceHandle(sequence.slot, sequence.blocks, sequence.sampler, sequence.num_fed, params)
                sequence.draft_state = self.speculator.start(sequence.tokens, handle, sequence.request.constraint)
            if sequence.is_decoding:
                limits.append((sequence.draft_state, self.scheduler.make_room_for_drafts(sequence)))
        self.speculator.propose(limits)

    def _accept(self, sequence: Sequence, chunk: Chunk, output: ChunkOutput) -> None:
        """Takes a chunk's output into its sequence.

        A draft is accepted exactly when it is the token that would have been picked anyway.
        """
        drafts, sequence.is_finite = sequence.drafts, output.is_finite
        sequence.num_fed, sequence.num_committed = chunk.start + len(chunk.tokens) - len(drafts), chunk.commit_to
        if sequence.scores:
            self._accept_scores(sequence, sequence.scores, output)
        if sequence.num_unfed or sequence.error:
            return
        if sequence.logits is not None:
            sequence.request.listener.add_logits(sequence.logits)
        if sequence.logits is not None or not sequence.request.wants_tokens:
            sequence.finish_reason = "length"
            return
        num_accepted = 0
        for draft, pick in zip_longest([*drafts, None], output.picks):
            if pick is None:
                sequence.error = sequence.mask_error or _no_token(sequence)
                break
            num_accepted += pick.token == draft
            _emit(sequence, pick, was_drafted=pick.token == draft)
            if sequence.finish_reason or sequence.error:
                break
            if pick.token != draft:
                if constraint := sequence.request.constraint:  # the step has moved it past the accepted drafts
                    constraint.advance(pick.token)
                break
        sequence.num_fed = len(sequence.tokens) - 1
        sequence.count_drafts(len(drafts), num_accepted)

    def _accept_scores(self, sequence: Sequence, scores: PromptScores, output: ChunkOutput) -> None:
        if any(math.isnan(entry.chosen) for entry in output.scores):
            sequence.error = RequestError(
                "The prompt cannot be scored: its logits are not finite. "
                "The weights may be damaged, or K or V may have overflowed (try kv_cache_dtype f32)."
            )
            return
        scores.entries += output.scores
        if self._caching:
            self._caching.scores.remember(scores)
        if not sequence.num_unfed:
            sequence.request.listener.add_prompt_logprobs(scores.entries)
            sequence.scores = None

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


def _emit(sequence: Sequence, pick: Pick, *, was_drafted: bool) -> None:
    """Hands a token on, and notes whether the output ends there."""
    request, token = sequence.request, pick.token
    sequence.tokens.append(token)
    sequence.first_token_at = sequence.first_token_at or time.perf_counter()
    is_end = token in request.end_tokens
    try:
        has_stopped = request.listener.add(token, pick.logprobs, is_end=is_end, was_drafted=was_drafted)
    except Exception as error:  # it reads whatever the model writes, and must not fail the rest of the step
        sequence.error = error
        return
    if has_stopped or is_end:
        sequence.finish_reason = "stop"
    elif len(sequence.tokens) >= sequence.max_length:
        sequence.finish_reason = "length"


def _no_token(sequence: Sequence) -> RequestError:
    return RequestError(
        f"No token can be picked for position {len(sequence.tokens)}: its logits are not finite. The weights may be "
        "damaged, K or V may have overflowed (try kv_cache_dtype f32), or logit_bias may ban every token"
        f"{' that the grammar allows' if sequence.request.constraint else ''}."
    )


def _empty_logits(num_rows: int, vocab_size: int) -> Floats | None:
    try:
        return np.empty((num_rows, vocab_size), np.float32) if num_rows else None
    except MemoryError:
        raise RequestError(f"There is no memory for {num_rows} rows of {vocab_size} logits.") from None
