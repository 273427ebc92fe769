"""Joins the drafts that several drafters made for one sequence into the one chain that a step verifies."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from outrider.speculation.acceptance import Acceptance


class History:
    """What the controller has learnt from the requests of one salt."""

    def __init__(self, are_calibrated: Sequence[bool]) -> None:
        self.acceptance = [Acceptance(is_calibrated=flag) for flag in are_calibrated]  # by drafter
        # Of the best guess for a place, when another drafter made it too, and when all others made another.
        self.agreed, self.disputed = Acceptance(is_calibrated=True), Acceptance(is_calibrated=True)
        self.rested = [0] * len(are_calibrated)  # steps; below 0 during a probe
        self.recent_tokens = self.recent_cost = 1.0  # per sequence and step
        self.pace = 1.0  # the tokens that a sequence gets in the time of a plain step


@dataclass(eq=False)
class Guesses:
    """One drafter's draft, as the controller sees it."""

    drafter: int
    history: History
    limit: int
    tokens: list[int]
    first: int = 0  # its own guesses start here, after those of a chain that it continues
    survival: float = 1.0  # the chance that all its tokens are right
    confidences: list[float | None] = field(default_factory=list)  # of its own guesses
    chances: list[float] = field(default_factory=list)  # likewise, up to the first that a grammar forbids

    def learn(self, emitted: Sequence[int]) -> None:
        """Every emitted token tests a guess, verified or not, so acceptance is learnt at depth 0 too."""
        for depth in range(min(len(self.tokens), len(emitted))):
            was_right = self.tokens[depth] == emitted[depth]
            if 0 <= depth - self.first < len(self.confidences):
                self.history.acceptance[self.drafter].record(self.confidences[depth - self.first], was_right)
            if not was_right:
                break


class JoinedDraft:
    """A chain that takes, at each place, the likeliest guess of the drafts that agree with it so far."""

    def __init__(self, history: History, drafts: Sequence[Guesses]) -> None:
        self.history = history
        self.tokens: list[int] = []
        self.survivals: list[float] = []  # the chance that a guess and all before it are right
        self.num_verified = 0
        self._contests: list[tuple[int, Acceptance, float]] = []  # where several guessed: the place and the best chance
        depth, survival = 0, 1.0
        while True:
            chance, token, guessed = 0.0, 0, []
            for draft in drafts:
                if 0 <= (index := depth - draft.first) < len(draft.chances):
                    guessed.append(draft.tokens[depth])
                    if draft.chances[index] >= chance:
                        chance, token = draft.chances[index], guessed[-1]
            if not guessed:
                break
            if len(guessed) > 1:
                record = history.agreed if guessed.count(token) > 1 else history.disputed
                self._contests.append((depth, record, chance))
                chance = record.chance(chance)
                drafts = [draft for draft in drafts if draft.tokens[depth : depth + 1] == [token]]
            depth, survival = depth + 1, survival * chance
            self.tokens.append(token)
            self.survivals.append(survival)

    def learn(self, emitted: list[int]) -> None:
        for depth, record, chance in self._contests:
            if depth < len(emitted) and emitted[:depth] == self.tokens[:depth]:
                record.record(chance, emitted[depth] == self.tokens[depth])
