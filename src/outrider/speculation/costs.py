"""Learns what drafts cost at one batch size, in plain steps of that batch. It has no clock of its own."""

import math

from outrider.speculation.experts import WeightsRead

_SEGMENTS = 20  # of draft rows: 1, 2, 4 and so on, which with a sequence's own row end where kernels' tiles do
_FIRST_ROW_COST = 0.14  # in a batch of one, before any is measured
_FIRST_GUESS_COST = 0.02
_LEARNING_RATE = 0.12  # higher at first
_LARGEST_SURPRISE = 0.3  # a step can be slow for reasons of its own
_LONGEST_HABIT_STEPS = 128


class StepCosts:
    """An estimate of what draft rows and guesses add to a step.

    A row costs its arithmetic, by a slope for each segment of rows, and the experts that no other row has chosen.
    Only the ratio of two consecutive steps is trusted: a machine's speed and a context's length both drift.
    """

    def __init__(self, num_sequences: int, weights: WeightsRead) -> None:
        self.plain_seconds = 0.0  # by the last step
        self.guess_costs: dict[int, float] = {}  # by drafter, of one pass for one sequence
        self.habit_steps, self._longest_habit_steps = 0, 4  # in a row, all with drafts or all without
        self._num_sequences, self._weights = num_sequences, weights
        self._plain_weights = weights.by(num_sequences)
        slope = _FIRST_ROW_COST / (1 + _FIRST_ROW_COST * (num_sequences - 1)) * weights.always / self._plain_weights
        self._slopes = [slope] * _SEGMENTS + [1.0]  # the last is for the experts, as rows often choose alike
        self._evidence = 0.0

    @property
    def needs_contrast(self) -> bool:
        """Whether it is time for a plain step among those with drafts, or the reverse. Nothing else shows the ratio."""
        return self.habit_steps >= self._longest_habit_steps

    def row_cost(self, num_rows_before: int) -> float:
        cost = self._slopes[(num_rows_before + 1).bit_length() - 1]
        if self._weights.routed:
            cost += self._expert_cost(num_rows_before + 1) - self._expert_cost(num_rows_before)
        return cost

    def step_cost(self, num_rows: int) -> float:
        return 1 + sum(self._parts(num_rows)) if num_rows else 1

    def guess_cost(self, drafter: int) -> float:
        return self.guess_costs.get(drafter, _FIRST_GUESS_COST)

    def record_step(self, num_rows: int, seconds: float, before: tuple[int, float] | None) -> None:
        """`before` has the rows and seconds of the previous step, if that was of the same batch."""
        self.habit_steps += 1
        if before and bool(before[0]) != bool(num_rows):
            self.habit_steps = 0
            self._longest_habit_steps = min(self._longest_habit_steps * 3 // 2, _LONGEST_HABIT_STEPS)
        if before and before[0] != num_rows:
            self._learn(num_rows, before[0], seconds / before[1])
        self.plain_seconds = seconds / self.step_cost(num_rows)

    def record_guesses(self, drafter: int, seconds_each: float) -> None:
        cost = seconds_each / self.plain_seconds
        known = self.guess_costs.setdefault(drafter, cost)
        self.guess_costs[drafter] += (min(cost, 2 * known) - known) * _LEARNING_RATE

    def _learn(self, num_rows: int, earlier_rows: int, ratio: float) -> None:
        """A normalised gradient step on the logarithms of the slopes. They also move together, as they are alike."""
        cost, earlier_cost = self.step_cost(num_rows), self.step_cost(earlier_rows)
        surprise = max(-_LARGEST_SURPRISE, min(math.log(ratio * earlier_cost / cost), _LARGEST_SURPRISE))
        pairs = zip(self._parts(num_rows), self._parts(earlier_rows), strict=True)
        gradient = [part / cost - earlier / earlier_cost for part, earlier in pairs]
        shared = sum(gradient)
        length = sum(term * term for term in gradient) + shared * shared
        step = max(_LEARNING_RATE, 1 / (1.5 + self._evidence)) * surprise / (length + 0.02)
        self._evidence += 0.5 * length / (length + 0.02)
        self._slopes = [
            min(max(slope * math.exp(step * (term + shared)), 1e-3), 2.0)
            for slope, term in zip(self._slopes, gradient, strict=True)
        ]

    def _parts(self, num_rows: int) -> list[float]:
        """What each segment adds to a step with this many draft rows, and then what their experts add."""
        parts, start = [0.0] * _SEGMENTS, 0
        for segment in range(num_rows.bit_length()):
            end = min(num_rows, (2 << segment) - 1)
            parts[segment], start = self._slopes[segment] * (end - start), end
        return [*parts, self._expert_cost(num_rows)]

    def _expert_cost(self, num_rows: int) -> float:
        return self._slopes[-1] * (self._weights.by(self._num_sequences + num_rows) / self._plain_weights - 1)
