"""Learns how often one drafter's guesses are right, at each level of its confidence."""

_LEVELS = 10
_UNRATED_CHANCE = 0.6  # of a guess that comes with no confidence, before any is seen
_PRIOR_GUESSES = 3
_MEMORY_GUESSES = 48


class Acceptance:
    """One drafter's record of right and wrong guesses.

    Chances are conditional: that a guess is right, given that those before it were.
    """

    def __init__(self) -> None:
        self.chances = [(level + 0.5) / _LEVELS for level in range(_LEVELS)] + [_UNRATED_CHANCE]
        self.mean = _UNRATED_CHANCE
        self._seen = [0] * len(self.chances)
        self._shares = [1 / len(self.chances)] * len(self.chances)  # of recent guesses, at each level

    @property
    def is_untried(self) -> bool:
        return sum(self._seen) < _MEMORY_GUESSES // 4

    @staticmethod
    def level(confidence: float | None) -> int:
        return _LEVELS if confidence is None else min(int(confidence * _LEVELS), _LEVELS - 1)

    def record(self, level: int, was_right: bool) -> None:
        self._seen[level] += 1
        self.chances[level] += (was_right - self.chances[level]) * _weight(self._seen[level])
        weight = _weight(sum(self._seen))
        self.mean += (was_right - self.mean) * weight
        self._shares = [share * (1 - weight) for share in self._shares]
        self._shares[level] += weight

    def doubt(self) -> None:
        """Discounts what it has seen, so that what comes next counts for more."""
        self._seen = [min(seen, _MEMORY_GUESSES // 4) for seen in self._seen]

    def worth_of_guess(self, survival: float, row_price: float) -> float:
        """The tokens that one more guess is expected to win, as it is verified only if it looks worth its row."""
        gains = (survival * chance - row_price for chance in self.chances)
        return sum(share * gain for share, gain in zip(self._shares, gains, strict=True) if gain > 0)


def _weight(num_seen: int) -> float:
    return 1 / min(num_seen + _PRIOR_GUESSES, _MEMORY_GUESSES)
