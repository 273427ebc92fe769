"""Learns how often guesses are right, at each level of their confidence."""

_LEVELS = 10
_UNRATED_CHANCE = 0.6  # of a guess that comes with no confidence, before any is seen
_PRIOR_GUESSES = 3
_MEMORY_GUESSES = 48
_CALIBRATED_PATIENCE = 4  # a confidence that is known to be good is corrected this many times more slowly
_LEAST_CHANCE, _MOST_CHANCE = 0.001, 0.995


class Acceptance:
    """A record of right and wrong guesses, which turns a confidence into a chance.

    Chances are conditional: that a guess is right, given that those before it were.
    """

    def __init__(self, *, is_calibrated: bool = False) -> None:
        self.mean = _UNRATED_CHANCE
        self._patience = _CALIBRATED_PATIENCE if is_calibrated else 1
        self._errors = [0.0] * (_LEVELS + 1)  # the chance less the confidence; the last level is for no confidence
        self._chances = [(level + 0.5) / _LEVELS for level in range(_LEVELS)] + [_UNRATED_CHANCE]
        self._seen = [0] * (_LEVELS + 1)
        self._shares = [1 / (_LEVELS + 1)] * (_LEVELS + 1)  # of recent guesses, at each level

    @property
    def is_untried(self) -> bool:
        return sum(self._seen) < _MEMORY_GUESSES // 4

    def chance(self, confidence: float | None) -> float:
        chance = self._chances[-1] if confidence is None else confidence + self._errors[_level(confidence)]
        return min(max(chance, _LEAST_CHANCE), _MOST_CHANCE)

    def record(self, confidence: float | None, was_right: bool) -> None:
        level = _LEVELS if confidence is None else _level(confidence)
        self._seen[level] += 1
        weight = self._weight(self._seen[level])
        self._chances[level] += (was_right - self._chances[level]) * weight
        self._errors[level] += (was_right - (confidence or 0) - self._errors[level]) * weight
        weight = self._weight(sum(self._seen))
        self.mean += (was_right - self.mean) * weight
        self._shares = [share * (1 - weight) for share in self._shares]
        self._shares[level] += weight

    def doubt(self) -> None:
        """Discounts what it has seen, so that what comes next counts for more."""
        self._seen = [min(seen, _MEMORY_GUESSES // 4) for seen in self._seen]

    def worth_of_guess(self, survival: float, row_price: float) -> float:
        """The tokens that one more guess is expected to win, as it is verified only if it looks worth its row."""
        gains = (survival * chance - row_price for chance in self._chances)
        return sum(share * gain for share, gain in zip(self._shares, gains, strict=True) if gain > 0)

    def _weight(self, num_seen: int) -> float:
        return 1 / min(num_seen + _PRIOR_GUESSES * self._patience, _MEMORY_GUESSES * self._patience)


def _level(confidence: float) -> int:
    return min(int(confidence * _LEVELS), _LEVELS - 1)
