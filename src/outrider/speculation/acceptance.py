"""Learns how often guesses are right, at each level of their confidence."""

_LEVELS = 10
_SCALE = _LEVELS - 1e-4  # from a confidence to its level, so that 1 is of the highest
_UNRATED_CHANCE = 0.6  # of a guess that comes with no confidence, before any is seen
_PRIOR_GUESSES = 3
_MEMORY_GUESSES = 48
_CALIBRATED_PATIENCE = 4  # a confidence that is known to be good is corrected this many times more slowly
_LEAST_CHANCE, _MOST_CHANCE = 0.001, 0.995
_HEAVIEST = 1e12


class Acceptance:
    """A record of right and wrong guesses, which turns a confidence into a chance.

    Chances are conditional: that a guess is right, given that those before it were.
    """

    def __init__(self, *, is_calibrated: bool = False) -> None:
        self.mean = _UNRATED_CHANCE
        patience = _CALIBRATED_PATIENCE if is_calibrated else 1
        self._prior, self._memory = _PRIOR_GUESSES * patience, _MEMORY_GUESSES * patience
        self._errors = [0.0] * (_LEVELS + 1)  # the chance less the confidence; the last level is for no confidence
        self._chances = [(level + 0.5) / _LEVELS for level in range(_LEVELS)] + [_UNRATED_CHANCE]
        self._seen = [0] * (_LEVELS + 1)
        self._num_seen = 0
        # The weight of the guesses at each level, and of all. A new one gets more, so the others need not be touched.
        self._weights, self._total_weight = [1.0] * (_LEVELS + 1), _LEVELS + 1.0

    @property
    def is_untried(self) -> bool:
        return self._num_seen < _MEMORY_GUESSES // 4

    def chance(self, confidence: float | None) -> float:
        chance = self._chances[-1] if confidence is None else confidence + self._errors[int(confidence * _SCALE)]
        return _LEAST_CHANCE if chance < _LEAST_CHANCE else _MOST_CHANCE if chance > _MOST_CHANCE else chance

    def record(self, confidence: float | None, was_right: bool) -> None:
        level = _LEVELS if confidence is None else int(confidence * _SCALE)
        self._seen[level] += 1
        self._num_seen += 1
        count = min(self._seen[level] + self._prior, self._memory)
        self._chances[level] += (was_right - self._chances[level]) / count
        self._errors[level] += (was_right - (confidence or 0) - self._errors[level]) / count
        count = min(self._num_seen + self._prior, self._memory)
        self.mean += (was_right - self.mean) / count
        weight = self._total_weight / (count - 1)
        self._weights[level] += weight
        self._total_weight += weight
        if self._total_weight > _HEAVIEST:
            self._weights, self._total_weight = [each / self._total_weight for each in self._weights], 1.0

    def doubt(self) -> None:
        """Discounts what it has seen, so that what comes next counts for more."""
        self._seen = [min(seen, _MEMORY_GUESSES // 4) for seen in self._seen]
        self._num_seen = sum(self._seen)

    def worth_of_guess(self, survival: float, row_price: float) -> float:
        """The tokens that one more guess is expected to win, as it is verified only if it looks worth its row."""
        worth = 0.0
        for level, chance in enumerate(self._chances):
            if (gain := survival * chance - row_price) > 0:
                worth += self._weights[level] * gain
        return worth / self._total_weight
