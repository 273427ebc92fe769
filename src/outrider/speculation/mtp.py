"""Drafts with an MTP head: a checkpoint's own, or a trained one.

The head's row at position p reads the token at p and the target's hidden state at p - 1, and guesses the token at
p + 1. It is filed under p, so it depends on the same tokens as the target's own row there. Position 0 has no row.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from outrider.backends import Chunk, Floats
from outrider.runner import Runner
from outrider.runner.head import scored_tokens
from outrider.speculation.draft_fixed import DraftFixed
from outrider.speculation.proposer import CachedProposer, Context, Draft, Verified
from outrider.speculation.rare_tokens import RareTokens


@dataclass
class MtpProposerState:
    """One sequence's place in the head's cache."""

    block_table: Sequence[int] = field(default_factory=list)  # the target's own; the head's pool has the same numbers
    seq_len: int = 0  # the head's rows, which are at positions 1 to seq_len
    last_drafts: list[int] = field(default_factory=list)
    last_num_drafted: int = 0  # until `after_verify` has dropped the rows that were built from these guesses
    pending_catchup: int = 0  # the target's hidden states, from position seq_len on, that wait in `DraftFixed.hidden`
    _rare_tokens: RareTokens | None = None

    @property
    def last_pair_key(self) -> int | None:
        """The position of the hidden state that the last row read."""
        return self.seq_len - 1 if self.seq_len else None


class MtpProposer(CachedProposer):
    def __init__(
        self, runner: Runner, num_tokens: int, added_tokens: Sequence[int], scratch: NDArray[np.uint8]
    ) -> None:
        self.fixed = DraftFixed.allocate(runner)
        self._runner, self._scratch = runner, scratch
        scored = scored_tokens(runner.plan.circuit.draft_vocabulary, self.fixed.vocab)
        self._scored, self._added_tokens = scored[scored < num_tokens], added_tokens
        is_rare = np.ones(num_tokens, np.bool_)
        is_rare[self._scored] = False
        self._is_rare = is_rare.tobytes() if is_rare.any() else b""

    def new_state(self, context: Context) -> MtpProposerState:
        rows = self.fixed.embed[context._seat.slot]
        rare_tokens = RareTokens(rows, self._is_rare, self._added_tokens) if self._is_rare else None
        # A snapshot puts the last hidden state back. Without snapshots, the next row came with the blocks.
        waiting = int(context._seat.num_cached > 0 and "recurrent" in self._runner.pools)
        seq_len = context._seat.num_cached - waiting
        return MtpProposerState(context._seat.blocks, seq_len, pending_catchup=waiting, _rare_tokens=rare_tokens)

    def flush(self, context: Context, end: int) -> None:
        self.catch_up([(context, None)])

    def propose(self, drafts: Sequence[Draft]) -> None:
        self.catch_up([(draft.context, None) for draft in drafts])
        hidden = self.fixed.hidden[[draft.context._seat.slot for draft in drafts], 0]
        for draft in drafts:
            draft.context.state.pending_catchup, draft.context.state.last_drafts = 0, []
        while drafts:
            for row, draft in enumerate(drafts):
                self.fixed.meta[row] = _next_rows(draft.context, (draft.tokens or draft.context.tokens)[-1:])
                draft.context.state.last_num_drafted += 1
            hidden = self._runner.executables["draft"].run(self.fixed.meta_rows(len(drafts)), hidden)
            pairs = enumerate(zip(drafts, self._runner.draft_logits(hidden), strict=True))
            going_on = [row for row, (draft, logits) in pairs if self._guess(draft, logits, hidden[row])]
            drafts, hidden = [drafts[row] for row in going_on], hidden[going_on]

    def after_verify(self, outcomes: Sequence[Verified]) -> None:
        overflowing = []
        for context, _, hidden, _, _ in outcomes:
            state: MtpProposerState = context.state
            # Only the first row read a true hidden state. Accepted or not, the others are computed again.
            state.seq_len -= max(state.last_num_drafted - 1, 0)
            state.last_num_drafted = 0
            room = self.fixed.hidden[context._seat.slot, state.pending_catchup :]
            if len(hidden) <= len(room):
                room[: len(hidden)] = hidden
                state.pending_catchup += len(hidden)
            else:
                overflowing.append((context, hidden))
        self.catch_up(overflowing)

    def catch_up(self, sequences: Sequence[tuple[Context, Floats | None]]) -> None:
        """Stores K and V for the waiting hidden states and the given ones, but for the last, which stays waiting."""
        chunks, inputs = [], []
        for context, newer in sequences:
            state: MtpProposerState = context.state
            waiting = self.fixed.hidden[context._seat.slot]
            hidden = np.concatenate([waiting[: state.pending_catchup], waiting[:0] if newer is None else newer])
            if len(hidden) > 1:
                chunks.append(_next_rows(context, context.tokens[state.seq_len + 1 : state.seq_len + len(hidden)]))
                inputs.append(hidden[:-1])
                waiting[0], state.pending_catchup = hidden[-1], 1
        if chunks:
            self._runner.executables["draft_kv"].run(chunks, np.concatenate(inputs))

    def _guess(self, draft: Draft, logits: Floats, hidden: Floats) -> bool:
        """Returns whether to go on."""
        context, rare = draft.context, None
        if context.state._rare_tokens:
            ids, rows = context.state._rare_tokens.update(context.tokens, self._runner.executables["head_rows"])
            rare = ids, rows, hidden
        position = len(context.tokens) + len(draft.tokens)
        guess = context._seat.sampler.guess(logits, position, draft.tokens, self._scratch, rare, self._scored)
        if guess:
            draft.add(*guess)
            context.state.last_drafts.append(guess[0])
        return bool(guess) and draft.wants_more


def _next_rows(context: Context, tokens: Sequence[int]) -> Chunk:
    """Also counts them in `seq_len`."""
    start = context.state.seq_len + 1
    context.state.seq_len += len(tokens)
    return Chunk(tokens, start, context._seat.slot, context.state.block_table, start, start)
