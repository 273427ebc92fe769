"""Learns what drafts cost at one batch size, in plain steps of that batch. It has no clock of its own."""

import math

from outrider.speculation.experts import WeightsRead

_FIRST_ROW_COST = 0.14  # in a batch of one, before any is measured
_FIRST_GUESS_COST = 0.02
_LEARNING_RATE = 0.12  # higher at first
_LARGEST_SURPRISE = 0.3  # a step can be slow for reasons of its own
_LONGEST_HABIT_STEPS = 128
_MOST_UNLEARNT = 7


class StepCosts:
    """An estimate of what draft rows and guesses add to a step.

    A row costs its arithmetic, by a slope for each segment of rows, and the experts that no other row has chosen. The
    segments have 1, 2, 4 draft rows and so on, and with a sequence's own row they end where kernels' tiles do.
    Only the ratio of two consecutive steps is trusted: a machine's speed and a context's length both drift.
    """

    def __init__(self, num_sequences: int, weights: WeightsRead) -> None:
        self.plain_seconds = 0.0  # by the last step
        self.guess_costs: dict[int, float] = {}  # by drafter, of one pass for one sequence
        self.habit_steps, self._longest_habit_steps = 0, 4  # in a row, all with drafts or all without
        self._num_sequences, self._weights = num_sequences, weights
        self._plain_weights = weights.by(num_sequences)
        slope = _FIRST_ROW_COST / (1 + _FIRST_ROW_COST * (num_sequences - 1)) * weights.always / self._plain_weights
        self._slopes = [slope]  # by segment. The last stands for all that no step has reached yet
        self._expert_slope = 1.0  # as rows often choose alike
        self._evidence = 0.0
        self._unlearnt: list[tuple[int, int, float]] = []
        self._row_costs: list[float] = []  # the first so many, as far as they have been asked for

    @property
    def needs_contrast(self) -> bool:
        """Whether it is time for a plain step among those with drafts, or the reverse. Nothing else shows the ratio."""
        return self.habit_steps >= self._longest_habit_steps

    def row_cost(self, num_rows_before: int) -> float:
        if num_rows_before >= len(self._row_costs):
            self._tabulate(num_rows_before + 1)
        return self._row_costs[num_rows_before]

    def step_cost(self, num_rows: int) -> float:
        if num_rows > len(self._row_costs):
            self._tabulate(num_rows)
        return 1 + sum(self._row_costs[:num_rows])

    def guess_cost(self, drafter: int) -> float:
        return self.guess_costs.get(drafter, _FIRST_GUESS_COST)

    def record_step(self, num_rows: int, seconds: float, before: tuple[int, float] | None) -> None:
        """`before` has the rows and seconds of the previous step, if that was of the same batch."""
        self.habit_steps += 1
        if before and bool(before[0]) != bool(num_rows):
            self.habit_steps = 0
            self._longest_habit_steps = min(self._longest_habit_steps * 3 // 2, _LONGEST_HABIT_STEPS)
        if before and before[0] != num_rows:
            self._unlearnt.append((num_rows, before[0], seconds / before[1]))
            # A step empties the processor's caches, so code that runs once after it is several times slower.
            if len(self._unlearnt) > min(self._evidence, _MOST_UNLEARNT):
                for sample in self._unlearnt:
                    self._learn(*sample)
                self._unlearnt, self._row_costs = [], []
        self.plain_seconds = seconds / self.step_cost(num_rows)

    def record_guesses(self, drafter: int, seconds_each: float) -> None:
        cost = seconds_each / self.plain_seconds
        known = self.guess_costs.setdefault(drafter, cost)
        self.guess_costs[drafter] += (min(cost, 2 * known) - known) * _LEARNING_RATE

    def _learn(self, num_rows: int, earlier_rows: int, ratio: float) -> None:
        """A normalised gradient step on the logarithms of the slopes. They also move together, as they are alike."""
        self._slopes += self._slopes[-1:] * (max(num_rows, earlier_rows).bit_length() + 1 - len(self._slopes))
        parts, earlier_parts = self._parts(num_rows), self._parts(earlier_rows)
        cost, earlier_cost = 1 + sum(parts), 1 + sum(earlier_parts)
        surprise = max(-_LARGEST_SURPRISE, min(math.log(ratio * earlier_cost / cost), _LARGEST_SURPRISE))
        gradient = [part / cost - earlier / earlier_cost for part, earlier in zip(parts, earlier_parts, strict=True)]
        shared = sum(gradient)
        length = sum(term * term for term in gradient) + shared * shared
        step = max(_LEARNING_RATE, 1 / (1.5 + self._evidence)) * surprise / (length + 0.02)
        self._evidence += 0.5 * length / (length + 0.02)
        *self._slopes, self._expert_slope = (
            min(max(slope * math.exp(step * (term + shared)), 1e-3), 2.0)
            for slope, term in zip([*self._slopes, self._expert_slope], gradient, strict=True)
        )

    def _tabulate(self, num_rows: int) -> None:
        for count in range(len(self._row_costs) + 1, num_rows + 1):
            cost = self._slopes[min(count.bit_length(), len(self._slopes)) - 1]
            self._row_costs.append(cost + self._expert_cost(count) - self._expert_cost(count - 1))

    def _parts(self, num_rows: int) -> list[float]:
        """What each segment adds to a step with this many draft rows, and then what their experts add."""
        parts, start = [0.0] * len(self._slopes), 0
        for segment in range(num_rows.bit_length()):
            end = min(num_rows, (2 << segment) - 1)
            parts[segment], start = self._slopes[segment] * (end - start), end
        return [*parts, self._expert_cost(num_rows)]

    def _expert_cost(self, num_rows: int) -> float:
        if not self._weights.routed:
            return 0
        return self._expert_slope * (self._weights.by(self._num_sequences + num_rows) / self._plain_weights - 1)
