"""The engine's one handle on speculation: asks the drafters, and tells them what happened."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from outrider.backends import Buffer
from outrider.prefixes import common_length
from outrider.speculation.chain import Guesses, History, JoinedDraft
from outrider.speculation.constraint import Constraint
from outrider.speculation.depth import DepthController, Drafting
from outrider.speculation.drafter import Drafter, Outcome
from outrider.speculation.experts import WeightsRead
from outrider.speculation.proposer import Context, Draft, SequenceHandle


@dataclass(eq=False)
class DraftState:
    """One running sequence's drafts, and what each drafter keeps for it."""

    contexts: list[Context]  # by drafter
    history: History  # of its salt
    constraint: Constraint | None = None
    # The rest is of this step.
    rivals: list[bytes] | None = None  # for the step to fill, if a drafter learns
    limit: int = 0
    attempts: list[Guesses] = field(default_factory=list)
    joined: JoinedDraft | None = None  # of the attempts
    drafts: list[int] = field(default_factory=list)  # what the step verifies

    @property
    def expected_tokens(self) -> float:
        return sum(self.joined.survivals) if self.joined else 0


class AcceptedRows(NamedTuple):
    """The rows of a step that one sequence keeps."""

    sequence: DraftState
    start: int
    hidden: Buffer  # a row for each fed token that stays

    def split(self, position: int) -> tuple["AcceptedRows", "AcceptedRows"]:
        sequence, start, hidden = self
        return AcceptedRows(sequence, start, hidden[: position - start]), AcceptedRows(
            sequence, position, hidden[position - start :]
        )


class Speculator:
    """Runs the drafters, the cheapest first, and joins their guesses in one chain for each sequence.

    A drafter that is not a lookup is asked only where those before it promise less than it usually gives.
    With no drafters, this is plain decoding.
    """

    def __init__(
        self,
        drafters: Sequence[Drafter],
        vocab_size: int,
        fixed_depth: int | None,
        clock: Callable[[], float] = time.perf_counter,
        weights: WeightsRead | None = None,
    ) -> None:
        self.drafters = drafters
        self.reads_hidden = any(drafter.reads_hidden for drafter in drafters)
        self._learners = [index for index, drafter in enumerate(drafters) if drafter.learns]
        self._vocab_size, self._clock = vocab_size, clock
        self._controller = DepthController(drafters, fixed_depth, weights or WeightsRead())
        self._proposed_at = 0.0
        self._num_decoding = 0
        self._drafting: dict[int, Drafting] = {}  # in this step, by drafter, but for lookups

    def start(self, tokens: Sequence[int], handle: SequenceHandle, constraint: Constraint | None = None) -> DraftState:
        contexts = [Context(tokens, handle) for _ in self.drafters]
        for drafter, context in zip(self.drafters, contexts, strict=True):
            context.state = drafter.new_state(context)
        return DraftState(
            contexts, self._controller.history_of(handle.salt_key), constraint, [] if self._learners else None
        )

    def propose(self, limits: Sequence[tuple[DraftState, int]]) -> None:
        """Sets the `drafts` of each decoding sequence, to at most its limit."""
        self._num_decoding = len(limits)
        if not self.drafters or not limits:
            return
        for sequence, limit in limits:
            sequence.limit, sequence.drafts = limit, sequence.constraint.forced()[:limit] if sequence.constraint else []
        unsure = [sequence for sequence, limit in limits if limit and not sequence.drafts]
        self._controller.begin_step(len(limits))
        last_step, self._drafting = self._drafting, {}
        for index, drafter in enumerate(self.drafters):
            if not drafter.is_lookup:
                self._ask_if_it_pays(index, unsure, has_rested=index not in last_step)
            elif not self._controller.rests_lookups:
                self._ask(index, unsure)
        for index, drafter in enumerate(self.drafters):
            if drafter.continues_drafts:
                self._ask(index, [each for each in unsure if self._can_go_on(each, index)], goes_on=True)
        self._controller.choose_rows([sequence.joined for sequence in unsure if sequence.joined])
        for sequence in unsure:
            if sequence.joined:
                sequence.drafts = sequence.joined.tokens[: sequence.joined.num_verified]
        self._proposed_at = self._clock()

    def after_verify(self, batch: Sequence[AcceptedRows]) -> None:
        if not self.drafters:
            return
        if self._num_decoding == len(batch) > 0:
            num_rows = sum(len(rows.sequence.drafts) for rows in batch)
            counts = ((rows.sequence.history, len(rows.hidden)) for rows in batch)
            self._controller.record_step(num_rows, counts, self._clock() - self._proposed_at, self._drafting)
        else:
            self._controller.skip_step()
        self.tell_drafters(batch)
        for sequence, start, _ in batch:
            self._learn(sequence, start)
            sequence.attempts, sequence.joined, sequence.drafts = [], None, []

    def tell_drafters(self, batch: Sequence[AcceptedRows]) -> None:
        for index, drafter in enumerate(self.drafters):
            if drafter.needs_outcomes:
                drafter.after_verify([_outcome(rows, index) for rows in batch])

    def flush(self, sequence: DraftState, end: int) -> None:
        for drafter, context in zip(self.drafters, sequence.contexts, strict=True):
            drafter.flush(context, end)

    def close(self) -> None:
        for drafter in self.drafters:
            drafter.close()

    def _learn(self, sequence: DraftState, start: int) -> None:
        if sequence.rivals is not None:
            for index in self._learners:
                self.drafters[index].learn(sequence.contexts[index], sequence.drafts, sequence.rivals)
            sequence.rivals.clear()
        if sequence.joined and not self._controller.is_fixed:
            emitted = list(sequence.contexts[0].tokens[start + 1 :])
            sequence.joined.learn(emitted)
            for guesses in sequence.attempts:
                guesses.learn(emitted)

    def _ask_if_it_pays(self, index: int, sequences: Sequence[DraftState], *, has_rested: bool) -> None:
        limits = {sequence.history: sequence.limit for sequence in sorted(sequences, key=lambda each: each.limit)}
        bars = {history: self._controller.bar_to_ask(history, index, limit) for history, limit in limits.items()}
        if wanted := [sequence for sequence in sequences if sequence.expected_tokens < bars[sequence.history]]:
            began = self._clock()
            drafts, block_size = self._ask(index, wanted), self.drafters[index].block_size
            num_passes = max(1, sum(-(-len(draft.tokens) // block_size) for draft in drafts))
            self._drafting[index] = Drafting(num_passes, None if has_rested else self._clock() - began)

    def _can_go_on(self, sequence: DraftState, index: int) -> bool:
        """Whether the chain ends with another drafter's guess, and is likely enough to be worth one more."""
        joined = sequence.joined
        if not joined or not (depth := len(joined.tokens)) < sequence.limit:
            return False
        is_own = any(each.drafter == index and each.tokens[:depth] == joined.tokens for each in sequence.attempts)
        return not is_own and joined.survivals[-1] > self._controller.row_price(sequence.history, depth)

    def _ask(self, index: int, sequences: Sequence[DraftState], *, goes_on: bool = False) -> list[Draft]:
        controller, records, drafts = self._controller, [], []
        for sequence in sequences:
            guesses = Guesses(index, sequence.history, sequence.limit, [])
            if goes_on and (joined := sequence.joined):
                guesses.tokens += joined.tokens
                guesses.first, guesses.survival = len(joined.tokens), joined.survivals[-1]
            draft = Draft(sequence.contexts[index], self._vocab_size, partial(controller.judge, guesses))
            draft.tokens, draft._room = guesses.tokens, sequence.limit - guesses.first
            draft._least_chance = controller.row_price(sequence.history, guesses.first) / max(guesses.survival, 1e-9)
            records.append(guesses)
            drafts.append(draft)
        if drafts:
            self.drafters[index].propose(drafts)
        for sequence, guesses in zip(sequences, records, strict=True):
            if guesses.chances and sequence.constraint:
                del guesses.chances[max(sequence.constraint.count_allowed(guesses.tokens) - guesses.first, 0) :]
            if guesses.chances:
                sequence.attempts.append(guesses)
                sequence.joined = JoinedDraft(sequence.history, sequence.attempts)
        return drafts


def _outcome(rows: AcceptedRows, drafter: int) -> Outcome:
    """A drafter's guesses count as drafted as far as the chain that was verified went along with them."""
    sequence = rows.sequence
    context = sequence.contexts[drafter]
    own = next((guesses.tokens for guesses in sequence.attempts if guesses.drafter == drafter), [])
    drafts = own[: common_length(own, sequence.drafts)]
    num_accepted = common_length(drafts, list(context.tokens[rows.start + 1 : rows.start + 1 + len(drafts)]))
    return Outcome(context, rows.start, rows.hidden, len(drafts), num_accepted)
