"""Chooses how many tokens to draft and to verify. It touches no tensor and no clock.

A guess is worth its row if the chance that it is accepted exceeds the tokens that the engine would otherwise make in
the time that the row takes. That price, in tokens, decides everything here.

What it learns of guesses is kept by salt, in a `History`. Only the costs, which are the machine's, are shared.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import NamedTuple

from outrider.speculation.chain import Guesses, History, JoinedDraft
from outrider.speculation.costs import StepCosts
from outrider.speculation.drafter import Drafter
from outrider.speculation.experts import WeightsRead

_GAIN_MEMORY_STEPS = 12
_LEAST_WORTH = 0.4
_PROBE_SHARE = 0.008  # of the time, for trying a drafter that does not pay; as much again for trying rows
_PROBE_STEPS = 2  # the first pays for catching up, so only the second shows a guess's cost
_HOPEFUL_CHANCE = 0.6  # of the guesses of a drafter that is being tried
_MOST_HISTORIES = 1024
_LARGE_BATCH, _IDLE_STEPS, _IDLE_PERIOD = 4, 4, 8


class Drafting(NamedTuple):
    """What a drafter did in one step."""

    num_passes: int  # over all sequences
    seconds: float | None  # None after a rest, when its time is mostly catching up


class DepthController:
    """Decides which drafters to ask, how far they guess, and which guesses a step verifies.

    With a `fixed_depth` it learns nothing, so the drafts do not depend on timing.
    """

    def __init__(self, drafters: Sequence[Drafter], fixed_depth: int | None, weights: WeightsRead) -> None:
        are_calibrated = [drafter.is_calibrated for drafter in drafters]
        self.history_of = lru_cache(_MOST_HISTORIES)(lambda salt: History(are_calibrated))
        self.is_fixed = fixed_depth is not None
        self._drafters, self._weights = drafters, weights
        self._costs_by_batch: dict[int, StepCosts] = {}
        self._num_sequences = 1
        self._costs = StepCosts(1, weights)
        self._last_step: tuple[int, float] | None = None

    def begin_step(self, num_sequences: int) -> None:
        if num_sequences != self._num_sequences or not self._costs_by_batch:
            self._num_sequences, self._last_step = num_sequences, None
            self._costs = self._costs_by_batch.setdefault(num_sequences, StepCosts(num_sequences, self._weights))

    @property
    def rests_lookups(self) -> bool:
        """In a large batch that has long verified nothing, even lookups are asked only now and then."""
        is_idle = self._last_step is not None and not self._last_step[0] and self._costs.habit_steps >= _IDLE_STEPS
        return is_idle and self._num_sequences >= _LARGE_BATCH and self._costs.habit_steps % _IDLE_PERIOD > 0

    def bar_to_ask(self, history: History, drafter: int, limit: int) -> float:
        """A drafter is asked for a sequence whose draft so far is expected to win fewer tokens than this.

        A drafter that does not pay rests, for longer the more it loses, and is then tried again. Call it once a step.
        """
        acceptance, rested = history.acceptance[drafter], history.rested
        if self.is_fixed or acceptance.is_untried:
            return _expected_tokens(max(acceptance.mean, _HOPEFUL_CHANCE), limit)
        if self._pays(history, drafter, survival=1.0, depth=0):
            rested[drafter] = 0
            return _expected_tokens(acceptance.mean, limit) - self._price(history, self._costs.guess_cost(drafter)) / 2
        rested[drafter] += 1
        if rested[drafter] * _PROBE_SHARE > _PROBE_STEPS * -self._profit(history, drafter, survival=1.0, depth=0):
            rested[drafter] = 1 - _PROBE_STEPS
            acceptance.doubt()
        return _expected_tokens(max(acceptance.mean, _HOPEFUL_CHANCE), limit) if rested[drafter] <= 0 else 0

    def row_price(self, history: History, depth: int) -> float:
        """The chance that a guess needs to be worth its row, if every sequence has `depth` before it."""
        count = self._num_sequences
        return 0 if self.is_fixed else self._costs.row_cost(depth * count) * count * history.pace

    def judge(self, guesses: Guesses, confidence: float | None) -> bool:
        """Records a new guess, and says whether to make another."""
        history, drafter, depth = guesses.history, self._drafters[guesses.drafter], len(guesses.tokens)
        guesses.confidences.append(confidence)
        guesses.chances.append(chance := history.acceptance[guesses.drafter].chance(confidence))
        guesses.survival *= chance
        if depth >= guesses.limit:
            return False
        if drafter.is_lookup or depth % drafter.block_size:  # the next guess is free
            return guesses.survival > self.row_price(history, depth)
        return self._pays(history, guesses.drafter, guesses.survival, depth)

    def choose_rows(self, drafts: Sequence[JoinedDraft]) -> None:
        """Sets each draft's `num_verified`. The likeliest rows of the whole batch go first.

        Every sequence waits for a row, so a gain that only a few of them share counts for less.
        """
        rows = [(chance, draft) for draft in drafts for chance in draft.survivals]
        if len(drafts) > 1:
            rows.sort(key=itemgetter(0), reverse=True)
        profits, prices, gain, served = [0.0], [0.0], 0.0, set()  # by the count of rows
        for count, (chance, draft) in enumerate(rows):
            served.add(draft)
            gain += chance
            prices.append(prices[-1] + self._price(draft.history, self._costs.row_cost(count)))
            profits.append(gain * max(len(served) / self._num_sequences, _LEAST_WORTH) - prices[-1])
        count = len(rows) if self.is_fixed else profits.index(max(profits))
        if self._costs.needs_contrast and self._last_step:
            trial = min(self._num_sequences, len(rows))
            # A large batch ends no sooner for a trial's few right guesses, and its rows may cost twice their estimate.
            loss = 2 * prices[trial] if self._num_sequences >= _LARGE_BATCH else -profits[trial]
            can_afford = loss <= self._costs.habit_steps * self._num_sequences * _PROBE_SHARE
            count = 0 if self._last_step[0] else count or trial * can_afford
        for _, draft in rows[:count]:
            draft.num_verified += 1

    def record_step(
        self, num_rows: int, emitted: Iterable[tuple[History, int]], seconds: float, drafting: Mapping[int, Drafting]
    ) -> None:
        """Learns from a step that only decoded. `emitted` has each sequence's count of new tokens."""
        if self.is_fixed or seconds <= 0:
            return
        self._costs.record_step(num_rows, seconds, self._last_step)
        self._last_step = num_rows, seconds
        cost = self._costs.step_cost(num_rows)
        for drafter, (num_passes, drafting_seconds) in drafting.items():
            if drafting_seconds is not None:
                self._costs.record_guesses(drafter, drafting_seconds / num_passes)
            cost += num_passes * self._costs.guess_cost(drafter)
        weight = 1 / (_GAIN_MEMORY_STEPS * self._num_sequences)
        for history, num_tokens in emitted:
            history.recent_tokens += (num_tokens - history.recent_tokens) * weight
            history.recent_cost += (cost - history.recent_cost) * weight
            history.pace = max(1.0, history.recent_tokens / history.recent_cost)

    def skip_step(self) -> None:
        """Notes a step that also ran a prompt, whose time says nothing."""
        self._last_step = None

    def _pays(self, history: History, drafter: int, survival: float, depth: int) -> bool:
        """Whether one more pass is worth its time. Most often it is, even if its first guess is verified unseen."""
        if self.is_fixed:
            return True
        price = self.row_price(history, depth) + self._price(history, self._costs.guess_cost(drafter))
        return (
            survival * history.acceptance[drafter].mean > price or self._profit(history, drafter, survival, depth) > 0
        )

    def _profit(self, history: History, drafter: int, survival: float, depth: int) -> float:
        """The expected gain of one more pass, in tokens."""
        acceptance, worth = history.acceptance[drafter], 0.0
        for index in range(self._drafters[drafter].block_size):
            worth += acceptance.worth_of_guess(survival, self.row_price(history, depth + index))
            survival *= acceptance.mean
        return worth - self._price(history, self._costs.guess_cost(drafter))

    def _price(self, history: History, cost: float) -> float:
        return cost * self._num_sequences * history.pace


def _expected_tokens(chance: float, limit: int) -> float:
    chance = min(chance, 0.999)
    return chance * (1 - chance**limit) / (1 - chance)
