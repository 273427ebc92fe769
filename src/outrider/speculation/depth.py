"""Chooses how many tokens to draft and to verify. It touches no tensor and no clock.

A guess is worth its row if the chance that it is accepted exceeds the tokens that the engine would otherwise make in
the time that the row takes. That price, in tokens, decides everything here.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from outrider.speculation.acceptance import Acceptance
from outrider.speculation.costs import StepCosts

_GAIN_MEMORY_STEPS = 12
_LEAST_WORTH = 0.4
_PROBE_SHARE = 0.008  # of the time, for trying a drafter that does not pay
_PROBE_STEPS = 2  # the first pays for catching up, so only the second shows a guess's cost


@dataclass(eq=False)
class Guesses:
    """The controller's record of one draft."""

    drafter: int
    limit: int
    levels: list[int] = field(default_factory=list)
    survivals: list[float] = field(default_factory=list)  # the chance that a guess and all before it are right
    num_verified: int = 0


class DepthController:
    """Decides which drafters to ask, how far they guess, and which guesses a step verifies.

    With a `fixed_depth` it learns nothing, so the drafts do not depend on timing.
    """

    def __init__(self, num_drafters: int, fixed_depth: int | None) -> None:
        self.acceptance = [Acceptance() for _ in range(num_drafters)]
        self._is_fixed = fixed_depth is not None
        self._costs_by_batch: dict[int, StepCosts] = {}
        self._num_sequences = 1
        self._costs = StepCosts(1)
        self._last_step: tuple[int, float] | None = None
        self._recent_tokens = self._recent_cost = 1.0  # per sequence and step
        self._rested = [0] * num_drafters  # steps; below 0 during a probe

    def begin_step(self, num_sequences: int) -> None:
        if num_sequences != self._num_sequences or not self._costs_by_batch:
            self._num_sequences, self._last_step = num_sequences, None
            self._costs = self._costs_by_batch.setdefault(num_sequences, StepCosts(num_sequences))

    def should_ask(self, drafter: int) -> bool:
        """Whether to ask a drafter in this step.

        A drafter that does not pay rests, for longer the more it loses, and is then tried again.
        """
        profit = self._profit(drafter, survival=1.0, depth=0)
        if profit > 0 or self.acceptance[drafter].is_untried:
            self._rested[drafter] = 0
            return True
        self._rested[drafter] += 1
        if self._rested[drafter] * _PROBE_SHARE > _PROBE_STEPS * -profit:
            self._rested[drafter] = 1 - _PROBE_STEPS
            self.acceptance[drafter].doubt()
        return self._rested[drafter] <= 0

    def judge(self, guesses: Guesses, confidence: float | None) -> bool:
        """Records a new guess, and says whether to make another."""
        level = Acceptance.level(confidence)
        survival = self.acceptance[guesses.drafter].chances[level] * (guesses.survivals or [1.0])[-1]
        guesses.levels.append(level)
        guesses.survivals.append(survival)
        depth = len(guesses.levels)
        return depth < guesses.limit and self._profit(guesses.drafter, survival, depth) > 0

    def choose_rows(self, drafts: Sequence[Guesses]) -> None:
        """Sets each draft's `num_verified`. The likeliest rows of the whole batch go first.

        Every sequence waits for a row, so a gain that only a few of them share counts for less.
        """
        rows = sorted(((chance, draft) for draft in drafts for chance in draft.survivals), key=lambda row: -row[0])
        best_count, best_profit, gain, price, served = 0, 0.0, 0.0, 0.0, set()
        for count, (chance, draft) in enumerate(rows):
            served.add(draft)
            gain, price = gain + chance, price + self._price(self._costs.row_cost(count))
            profit = gain * max(len(served) / self._num_sequences, _LEAST_WORTH) - price
            if profit > best_profit or self._is_fixed:
                best_count, best_profit = count + 1, profit
        if self._costs.needs_contrast and self._last_step:
            best_count = 0 if self._last_step[0] else best_count or self._num_sequences
        for _, draft in rows[:best_count]:
            draft.num_verified += 1

    def record_outcome(self, guesses: Guesses, tokens: Sequence[int], emitted: Sequence[int]) -> None:
        """Learns from what became of a draft.

        Every emitted token tests a guess, verified or not, so acceptance is learnt at depth 0 too.
        """
        if self._is_fixed:
            return
        for level, guess, token in zip(guesses.levels, tokens, emitted, strict=False):
            self.acceptance[guesses.drafter].record(level, guess == token)
            if guess != token:
                break

    def record_step(self, num_rows: int, num_emitted: int, seconds: float, guess_seconds: dict[int, float]) -> None:
        """Learns from a step that only decoded. `guess_seconds` has, by drafter, the time of one guess."""
        if self._is_fixed or seconds <= 0:
            return
        self._costs.record_step(num_rows, seconds, self._last_step)
        self._last_step = num_rows, seconds
        for drafter, seconds_each in guess_seconds.items():
            self._costs.record_guesses(drafter, seconds_each)
        cost = self._costs.step_cost(num_rows) + num_rows * max(map(self._costs.guess_cost, guess_seconds), default=0)
        self._recent_tokens += (num_emitted / self._num_sequences - self._recent_tokens) / _GAIN_MEMORY_STEPS
        self._recent_cost += (cost - self._recent_cost) / _GAIN_MEMORY_STEPS

    def skip_step(self) -> None:
        """Notes a step that also ran a prompt, whose time says nothing."""
        self._last_step = None

    def _profit(self, drafter: int, survival: float, depth: int) -> float:
        """The expected gain of one more guess, in tokens."""
        if self._is_fixed:
            return 1
        row_price = self._price(self._costs.row_cost(depth * self._num_sequences))
        worth = self.acceptance[drafter].worth_of_guess(survival, row_price)
        return worth - self._price(self._costs.guess_cost(drafter))

    def _price(self, cost: float) -> float:
        return cost * self._num_sequences * max(1.0, self._recent_tokens / self._recent_cost)
