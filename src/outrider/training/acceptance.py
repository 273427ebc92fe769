"""Acceptance by depth, as a result's `stats` count it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from outrider.results import Result

DEPTH = 3  # of the drafts that training and its report make


@dataclass(frozen=True)
class Acceptance:
    """How many guesses were drafted and accepted at each depth."""

    drafted: tuple[int, ...]
    accepted: tuple[int, ...]

    @classmethod
    def of_runs(cls, texts: Iterable[Sequence[int]], depth: int) -> "Acceptance":
        """Counts from the accepted length of a draft at each token. Decoding skips the tokens that a draft wins."""
        drafted, accepted = [0] * depth, [0] * depth
        for runs in texts:
            token = 0
            while token < len(runs):
                for level in range(min(depth, len(runs) - token)):
                    drafted[level] += 1
                    accepted[level] += level < runs[token]
                token += 1 + min(depth, runs[token])
        return cls(tuple(drafted), tuple(accepted))

    @classmethod
    def of_results(cls, results: Sequence[Result]) -> "Acceptance":
        def total(counts: Iterable[Sequence[int]]) -> tuple[int, ...]:
            return tuple(map(sum, zip_longest(*counts, fillvalue=0)))

        return cls(total(r.stats.drafted_by_depth for r in results), total(r.stats.accepted_by_depth for r in results))

    @property
    def shares(self) -> list[float]:
        """The accepted share of the guesses at each depth."""
        return [accepted / max(1, drafted) for accepted, drafted in zip(self.accepted, self.drafted, strict=True)]
