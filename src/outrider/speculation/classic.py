"""The classic accept-or-residual rule, for any pair of models that give distributions. It is for study, not speed.

Leviathan et al. (2023) and Chen et al. (2023) show that its output follows the target's distribution.
"""

import math
import numbers
import random
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from outrider.checks import refuse, whole_number
from outrider.errors import RequestError

# (token id, probability). A token that is left out has none, and the rest are scaled to sum to 1.
Distribution = Sequence[tuple[int, float]]


@runtime_checkable
class DraftModel(Protocol):
    """A model that guesses: it gives one distribution at a time."""

    def draft_distribution(self, prefix: Sequence[int], draft_tokens: Sequence[int]) -> Distribution:
        """For the token after the prefix and this round's drafts so far."""
        ...


@runtime_checkable
class TargetModel(Protocol):
    """The model whose distribution the output follows: it scores a round of drafts at once."""

    def verify_batch(self, prefix: Sequence[int], draft_tokens: Sequence[int]) -> Sequence[Distribution]:
        """A distribution for each draft's position, and one for the position after them."""
        ...


class _ByPosition:
    def __init__(self, distributions: Sequence[Distribution]) -> None:
        if not isinstance(distributions, list | tuple) or not distributions:
            raise refuse("distributions", "a list with at least one distribution", distributions)
        for distribution in distributions:
            _normalise(distribution)
        self.distributions = [list(distribution) for distribution in distributions]

    def _at(self, position: int) -> Distribution:
        return list(self.distributions[min(position, len(self.distributions) - 1)])


class SimpleDraftModel(_ByPosition):
    """A draft model of fixed distributions: position i of each round gets the i-th, and the last one repeats."""

    def draft_distribution(self, prefix: Sequence[int], draft_tokens: Sequence[int]) -> Distribution:
        return self._at(len(draft_tokens))


class SimpleTargetModel(_ByPosition):
    """A target model of fixed distributions: position i of each round gets the i-th, and the last one repeats."""

    def verify_batch(self, prefix: Sequence[int], draft_tokens: Sequence[int]) -> list[Distribution]:
        return [self._at(position) for position in range(len(draft_tokens) + 1)]


@dataclass
class DecoderStats:
    """Totals over all of a decoder's calls."""

    rounds: int = 0
    generated_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0

    @property
    def acceptance_rate(self) -> float:
        return self.accepted_tokens / max(self.drafted_tokens, 1)


class SpeculativeDecoder:
    """Generates with a draft model and a target model. An `LLM` can be either."""

    def __init__(self, draft: DraftModel, target: TargetModel, draft_tokens: int = 4, seed: int | None = None) -> None:
        if not isinstance(draft, DraftModel):
            raise refuse("draft", "a DraftModel, with a draft_distribution method", draft)
        if not isinstance(target, TargetModel):
            raise refuse("target", "a TargetModel, with a verify_batch method", target)
        self.stats = DecoderStats()
        self._draft, self._target = draft, target
        self._depth = whole_number(0)("draft_tokens", draft_tokens)
        self._random = random.Random(None if seed is None else whole_number(-(2**63))("seed", seed))

    def generate(self, prefix: Sequence[int], max_tokens: int) -> list[int]:
        """Exactly `max_tokens` new token ids."""
        if not isinstance(prefix, Collection) or not all(isinstance(token, numbers.Integral) for token in prefix):
            raise refuse("prefix", "a list of token ids", prefix)
        output: list[int] = []
        max_tokens = whole_number(0)("max_tokens", max_tokens)
        while len(output) < max_tokens:
            output += self._round([*prefix, *output], min(self._depth, max_tokens - len(output) - 1))
        return output

    def _round(self, prefix: list[int], depth: int) -> list[int]:
        drafts: list[int] = []
        proposals = []
        for _ in range(depth):
            proposals.append(_normalise(self._draft.draft_distribution(prefix, list(drafts))))
            drafts.append(self._draw(proposals[-1]))
        targets = self._target.verify_batch(prefix, list(drafts))
        if len(targets) != depth + 1:
            raise RequestError(f"verify_batch gave {len(targets)} distributions for {depth} drafts, not {depth + 1}.")

        for num_accepted in range(depth + 1):
            p = _normalise(targets[num_accepted])
            if num_accepted < depth:
                token, q = drafts[num_accepted], proposals[num_accepted]
                if self._random.random() * q[token] >= p.get(token, 0.0):
                    p = _residual(p, q)
                    break
        self.stats.rounds += 1
        self.stats.generated_tokens += num_accepted + 1
        self.stats.drafted_tokens += depth
        self.stats.accepted_tokens += num_accepted
        return [*drafts[:num_accepted], self._draw(p)]

    def _draw(self, weights: Mapping[int, float]) -> int:
        return self._random.choices(list(weights), list(weights.values()))[0]


def _residual(p: dict[int, float], q: dict[int, float]) -> dict[int, float]:
    """Where the target wants more than the draft gave. Only rounding can leave nothing."""
    return {token: excess for token, weight in p.items() if (excess := weight - q.get(token, 0.0)) > 0} or p


def _normalise(distribution: Distribution) -> dict[int, float]:
    weights: dict[int, float] = {}
    try:
        for token, weight in distribution:
            if not isinstance(token, int | numbers.Integral) or int(token) < 0 or not 0 <= weight < math.inf:
                raise ValueError
            weights[int(token)] = weights.get(int(token), 0.0) + float(weight)
    except (TypeError, ValueError):
        weights = {}
    total = sum(weights.values())
    if not 0 < total < math.inf:
        raise refuse("A distribution", "a list of (token id, probability) with a sum above 0", distribution)
    return {token: weight / total for token, weight in weights.items() if weight}
