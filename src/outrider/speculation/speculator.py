"""The engine's one handle on speculation: asks the proposers, and tells them what happened."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from outrider.backends import Floats
from outrider.speculation.constraint import Constraint
from outrider.speculation.depth import DepthController, Guesses
from outrider.speculation.ngram import NgramProposer
from outrider.speculation.proposer import CachedProposer, Context, Draft, Proposer, Seat, Verified


@dataclass(eq=False)
class Speculating:
    """One running sequence."""

    contexts: list[Context]  # by proposer
    constraint: Constraint | None = None
    forced: list[int] = field(default_factory=list)  # in this step; they are sure, so no proposer is asked
    attempts: list[tuple[Guesses, Draft]] = field(default_factory=list)  # in this step; the last is the one in use

    @property
    def drafts(self) -> list[int]:
        """The guesses that this step verifies."""
        if not self.attempts:
            return self.forced
        guesses, draft = self.attempts[-1]
        return draft.tokens[: guesses.num_verified]


class Fed(NamedTuple):
    sequence: Speculating
    start: int
    hidden: Floats  # a row for each fed token that stays

    def split(self, position: int) -> tuple["Fed", "Fed"]:
        sequence, start, hidden = self
        return Fed(sequence, start, hidden[: position - start]), Fed(sequence, position, hidden[position - start :])


class Speculator:
    """Proposers come cheapest first. One is asked only where those before it are less sure than it usually is.

    With no proposers, this is plain decoding.
    """

    def __init__(
        self,
        proposers: Sequence[Proposer],
        vocab_size: int,
        fixed_depth: int | None,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.proposers = proposers
        self._vocab_size, self._clock = vocab_size, clock
        self._controller = DepthController(len(proposers), fixed_depth)
        self._proposed_at = 0.0
        self._num_decoding = 0
        self._guess_seconds: dict[int, float] = {}
        self._were_asked: set[int] = set()

    def start(self, tokens: Sequence[int], seat: Seat, constraint: Constraint | None = None) -> Speculating:
        contexts = [Context(tokens, seat) for _ in self.proposers]
        for proposer, context in zip(self.proposers, contexts, strict=True):
            context.state = proposer.new_state(context)
        return Speculating(contexts, constraint)

    def propose(self, limits: Sequence[tuple[Speculating, int]]) -> None:
        """Sets the `drafts` of each decoding sequence, to at most its limit."""
        self._num_decoding = len(limits)
        self._guess_seconds = {}
        if not self.proposers or not limits:
            return
        for sequence, limit in limits:
            if sequence.constraint:
                sequence.forced = sequence.constraint.forced()[:limit]
        self._controller.begin_step(len(limits))
        asked = {index for index in range(len(self.proposers)) if self._ask(index, limits)}
        # After a rest, a proposer's time is mostly catching up.
        self._guess_seconds = {i: seconds for i, seconds in self._guess_seconds.items() if i in self._were_asked}
        self._were_asked = asked
        self._controller.choose_rows([sequence.attempts[-1][0] for sequence, _ in limits if sequence.attempts])
        self._proposed_at = self._clock()

    def after_verify(self, batch: Sequence[Fed]) -> None:
        if not self.proposers:
            return
        if self._num_decoding == len(batch) > 0:
            num_rows, num_emitted = sum(len(fed.sequence.drafts) for fed in batch), sum(len(f.hidden) for f in batch)
            self._controller.record_step(num_rows, num_emitted, self._clock() - self._proposed_at, self._guess_seconds)
        else:
            self._controller.skip_step()
        self.tell_proposers(batch)
        for sequence, start, _ in batch:
            for guesses, draft in sequence.attempts:
                self._controller.record_outcome(guesses, draft.tokens, draft.context.tokens[start + 1 :])
            sequence.attempts, sequence.forced = [], []

    def tell_proposers(self, batch: Sequence[Fed]) -> None:
        for index, proposer in enumerate(self.proposers):
            proposer.after_verify([_outcome(fed, index) for fed in batch])

    def flush(self, sequence: Speculating, end: int) -> None:
        for proposer, context in zip(self.proposers, sequence.contexts, strict=True):
            if isinstance(proposer, CachedProposer):
                proposer.flush(context, end)

    def _ask(self, index: int, limits: Sequence[tuple[Speculating, int]]) -> bool:
        proposer, usual = self.proposers[index], self._controller.acceptance[index].mean
        wanted = [(s, n) for s, n in limits if n and not s.forced and not (s.attempts and _first_chance(s) >= usual)]
        # A lookup costs nothing until it finds a match, so it never rests.
        if not wanted or not (isinstance(proposer, NgramProposer) or self._controller.should_ask(index)):
            return False
        records = [Guesses(index, limit) for _, limit in wanted]
        drafts = [
            Draft(sequence.contexts[index], self._vocab_size, partial(self._controller.judge, guesses))
            for (sequence, _), guesses in zip(wanted, records, strict=True)
        ]
        began = self._clock()
        proposer.propose(drafts)
        self._guess_seconds[index] = (self._clock() - began) / max(1, sum(len(draft.tokens) for draft in drafts))
        for (sequence, _), guesses, draft in zip(wanted, records, drafts, strict=True):
            if sequence.constraint:
                del guesses.survivals[sequence.constraint.count_allowed(draft.tokens) :]
            if guesses.survivals:
                is_best = not sequence.attempts or guesses.survivals[0] > _first_chance(sequence)
                sequence.attempts.insert(len(sequence.attempts) if is_best else 0, (guesses, draft))
        return True


def _first_chance(sequence: Speculating) -> float:
    return sequence.attempts[-1][0].survivals[0]


def _outcome(fed: Fed, proposer: int) -> Verified:
    sequence = fed.sequence
    context = sequence.contexts[proposer]
    drafts = sequence.drafts if sequence.attempts and sequence.attempts[-1][0].proposer == proposer else []
    emitted = context.tokens[fed.start + 1 : fed.start + 1 + len(drafts)]
    num_accepted = sum(guess == token for guess, token in zip(drafts, emitted, strict=False))
    return Verified(context, fed.start, fed.hidden, len(drafts), num_accepted)
