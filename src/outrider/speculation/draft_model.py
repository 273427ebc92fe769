"""Drafts with a second, smaller model, whose pools have the same slot and block numbers as the target's."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from outrider.backends import Chunk
from outrider.runner import Runner
from outrider.speculation.proposer import CachedProposer, Context, Draft, Verified


@dataclass
class _Progress:
    num_fed: int = 0
    num_committed: int = 0  # the rows after these are guesses, which a recurrent layer only logs


class DraftModelProposer(CachedProposer):
    """It keeps up with a prompt. With the output, it catches up only when it is asked to draft."""

    def __init__(self, runner: Runner, scratch: NDArray[np.uint8]) -> None:
        self.runner = runner
        self._scratch = scratch

    def new_state(self, context: Context) -> _Progress:
        return _Progress(context._seat.num_cached, context._seat.num_cached)

    def propose(self, drafts: Sequence[Draft]) -> None:
        capacity = self.runner.plan.capacity
        for draft in drafts:
            if len(draft.context.tokens) - draft.context.state.num_fed > 1 + capacity.max_draft_tokens:
                self.flush(draft.context, len(draft.context.tokens) - 1)
        chunks = [self._feed(draft.context, draft.context.tokens[draft.context.state.num_fed :]) for draft in drafts]
        while drafts:
            last_rows = (np.cumsum([len(chunk.tokens) for chunk in chunks]) - 1).tolist()
            going_on = []
            for draft, logits in zip(drafts, self.runner.logits(self.runner.forward(chunks), last_rows), strict=True):
                position = len(draft.context.tokens) + len(draft.tokens)
                if guess := draft.context._seat.sampler.guess(logits, position, draft.tokens, self._scratch, None):
                    draft.add(*guess)
                    going_on += [draft] * draft.wants_more
            drafts = going_on
            chunks = [self._feed(draft.context, draft.tokens[-1:], are_guesses=True) for draft in drafts]

    def after_verify(self, outcomes: Sequence[Verified]) -> None:
        for context, start, hidden, _, num_accepted in outcomes:
            progress: _Progress = context.state
            progress.num_fed = min(progress.num_fed, start + min(len(hidden), 1 + num_accepted))
            if (
                len(hidden) > 1 + self.runner.plan.capacity.max_draft_tokens
                or start + len(hidden) < len(context.tokens) - 1
            ):
                self.flush(context, start + len(hidden))

    def flush(self, context: Context, end: int) -> None:
        progress: _Progress = context.state
        while progress.num_committed < end:
            tokens = context.tokens[progress.num_fed : min(end, progress.num_fed + self.runner.plan.capacity.step_rows)]
            self.runner.forward([self._feed(context, tokens)])

    def _feed(self, context: Context, tokens: Sequence[int], *, are_guesses: bool = False) -> Chunk:
        progress: _Progress = context.state
        start, committed = progress.num_fed, progress.num_committed
        progress.num_fed += len(tokens)
        progress.num_committed = committed if are_guesses else progress.num_fed
        # The target's embedding may be padded further than ours, and a prompt of ids may use that padding.
        known = [token if token < self.runner.plan.circuit.vocab_size else 0 for token in tokens]
        return Chunk(known, start, context._seat.slot, context._seat.blocks, committed, progress.num_committed)
