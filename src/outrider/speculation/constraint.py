"""All that the engine and its drafters see of a grammar or a reasoning budget."""

from collections.abc import Sequence
from typing import Protocol


class Constraint(Protocol):
    """Limits the tokens of one output, on the engine's thread. A RequestError from `mask` fails that request alone."""

    def mask(self) -> bytes | None:
        """A bit for each token that may come next, the lowest bit first. None allows all."""
        ...

    def advance(self, token: int) -> None:
        """Takes the next token, which its last mask allowed."""
        ...

    def forced(self) -> list[int]:
        """The tokens that must come next, if any."""
        ...

    def count_allowed(self, tokens: Sequence[int]) -> int:
        """How many of these may come next, in order. An error costs only time, as `mask` has the last word."""
        ...
