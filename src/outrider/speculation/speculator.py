"""The engine's one handle on speculation: asks the drafters, and tells them what happened."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from outrider.backends import Buffer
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
        self._lookups = [index for index, drafter in enumerate(drafters) if drafter.is_lookup]
        self._models = [index for index, drafter in enumerate(drafters) if not drafter.is_lookup]
        self._continuers = [index for index, drafter in enumerate(drafters) if drafter.continues_drafts]
        self._listeners = [index for index, drafter in enumerate(drafters) if drafter.needs_outcomes]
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
        unsure = []
        for sequence, limit in limits:
            sequence.limit, sequence.drafts = limit, sequence.constraint.forced()[:limit] if sequence.constraint else []
            if limit and not sequence.drafts:
                unsure.append(sequence)
        self._controller.begin_step(len(limits))
        last_step, self._drafting = self._drafting, {}
        if unsure and not self._controller.rests_lookups:
            for index in self._lookups:
                self._ask(index, unsure)
            _join(unsure)
        for index in self._models:
            self._ask_if_it_pays(index, unsure, has_rested=index not in last_step)
        for index in self._continuers:
            if unfinished := [each for each in unsure if each.joined and self._can_go_on(each, each.joined, index)]:
                self._ask(index, unfinished, goes_on=True)
                _join(unfinished)
        if chains := [sequence.joined for sequence in unsure if sequence.joined]:
            self._controller.choose_rows(chains)
            for sequence in unsure:
                if sequence.joined:
                    sequence.drafts = sequence.joined.tokens[: sequence.joined.num_verified]
        self._proposed_at = self._clock()

    def after_verify(self, batch: Sequence[AcceptedRows]) -> None:
        if not self.drafters:
            return
        if self._num_decoding == len(batch) > 0:
            seconds, num_rows, counts = self._clock() - self._proposed_at, 0, []
            for sequence, _, hidden in batch:
                num_rows += len(sequence.drafts)
                counts.append((sequence.history, len(hidden)))
            self._controller.record_step(num_rows, counts, seconds, self._drafting)
        else:
            self._controller.skip_step()
        self.tell_drafters(batch)
        for sequence, start, _ in batch:
            self._learn(sequence, start)
            sequence.attempts, sequence.joined, sequence.drafts = [], None, []

    def tell_drafters(self, batch: Sequence[AcceptedRows]) -> None:
        for index in self._listeners:
            self.drafters[index].after_verify([_outcome(rows, index) for rows in batch])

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
        limits: dict[History, int] = {}  # the longest of each salt
        for sequence in sequences:
            limits[sequence.history] = max(limits.get(sequence.history, 0), sequence.limit)
        bars = {history: self._controller.bar_to_ask(history, index, limit) for history, limit in limits.items()}
        if wanted := [sequence for sequence in sequences if sequence.expected_tokens < bars[sequence.history]]:
            began, num_passes, block_size = self._clock(), 0, self.drafters[index].block_size
            for draft in self._ask(index, wanted):
                num_passes -= len(draft.tokens) // -block_size
            self._drafting[index] = Drafting(num_passes or 1, None if has_rested else self._clock() - began)
            _join(wanted)

    def _can_go_on(self, sequence: DraftState, joined: JoinedDraft, index: int) -> bool:
        """Whether the chain ends with another drafter's guess, and is likely enough to be worth one more."""
        depth = len(joined.tokens)
        for guesses in sequence.attempts:
            if guesses.drafter == index and guesses.tokens[:depth] == joined.tokens:
                return False
        return depth < sequence.limit and joined.survivals[-1] > self._controller.row_price(sequence.history, depth)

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
        self.drafters[index].propose(drafts)
        for sequence, guesses in zip(sequences, records, strict=True):
            if guesses.chances and sequence.constraint:
                del guesses.chances[max(sequence.constraint.count_allowed(guesses.tokens) - guesses.first, 0) :]
            if guesses.chances:
                sequence.attempts.append(guesses)
        return drafts


def _join(sequences: Sequence[DraftState]) -> None:
    for sequence in sequences:
        if sequence.attempts:
            sequence.joined = JoinedDraft(sequence.history, sequence.attempts)


def _outcome(rows: AcceptedRows, drafter: int) -> Outcome:
    """A drafter's guesses count as drafted as far as the chain that was verified went along with them."""
    sequence, start, hidden = rows
    context, num_drafted, num_accepted = sequence.contexts[drafter], 0, 0
    for guesses in sequence.attempts:
        if guesses.drafter == drafter:
            emitted = context.tokens[start + 1 :]
            for depth, guess in enumerate(guesses.tokens[: len(sequence.drafts)]):
                if guess != sequence.drafts[depth]:
                    break
                num_drafted += 1
                num_accepted += num_accepted == depth < len(emitted) and guess == emitted[depth]
            break
    return Outcome(context, start, hidden, num_drafted, num_accepted)
