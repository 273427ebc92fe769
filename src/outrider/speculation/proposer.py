"""How a user's drafter plugs into the engine. A draft can cost time, but it cannot change a token."""

import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any, NamedTuple

from outrider.backends import Floats, Sampler
from outrider.checks import shown
from outrider.errors import RequestError
from outrider.sampling import SamplingParams

_INTEGERS = int, numbers.Integral


class SequenceHandle(NamedTuple):
    """Where the engine keeps a sequence. The built-in drafters file their own state under the same numbers."""

    slot: int
    blocks: Sequence[int]
    sampler: Sampler
    num_cached: int = 0  # the tokens whose state came from the prefix cache
    params: SamplingParams | None = None

    @property
    def salt_key(self) -> str:
        """A short name for its `cache_salt`, which is empty if it has none."""
        salt = self.params and self.params.cache_salt
        return blake2b(salt.encode(errors="surrogatepass"), digest_size=20).hexdigest() if salt else ""


@dataclass(eq=False)
class Context:
    """A running sequence, as one proposer sees it. It lasts until the sequence ends or is preempted."""

    tokens: Sequence[int]  # the prompt, then the output. The engine adds to it; a proposer only reads it.
    _handle: SequenceHandle
    state: Any = None  # from `Proposer.new_state`


class Draft:
    """One sequence's guesses for this step, which a proposer adds."""

    def __init__(self, context: Context, vocab_size: int, judge: Callable[[float | None], bool]) -> None:
        self.context = context
        self.tokens: list[int] = []
        self.wants_more = True  # False once the depth is reached, or another guess is unlikely to pay
        self._vocab_size = vocab_size
        self._judge = judge
        # For a lookup that guesses all at once: at most this many more, while their joint chance is at least this.
        self._room, self._least_chance = 0, 0.0

    def add(self, token: int, confidence: float | None = None) -> None:
        """Does nothing unless `wants_more`. The engine learns what each level of `confidence`, 0 to 1, is worth."""
        if not isinstance(token, _INTEGERS) or not 0 <= int(token) < self._vocab_size:
            raise RequestError(f"The proposer drafted {shown(token)}, but token ids are 0 to {self._vocab_size - 1}.")
        if confidence is not None and not _is_chance(confidence):
            raise RequestError(f"The proposer gave a confidence of {shown(confidence)}, but it must be from 0 to 1.")
        self._add(int(token), confidence)

    def _add(self, token: int, confidence: float | None) -> None:
        """For a built-in drafter, whose guesses need no check."""
        if self.wants_more:
            self.tokens.append(token)
            self.wants_more = self._judge(confidence)


class Verified(NamedTuple):
    """What a step did for one sequence. `context.tokens` already has its new tokens."""

    context: Context
    start: int  # the position of the first token that the step fed
    hidden: Floats  # the target's last hidden state for each fed token that stays, good only during the call
    num_drafted: int  # of this proposer's guesses, how many were verified
    num_accepted: int


class Proposer(ABC):
    """The base of a drafter of your own.

    Its methods are called on the engine's thread. An error in one fails the requests that are running.
    """

    def new_state(self, context: Context) -> Any:
        """What to keep for a sequence that starts to run."""
        return None

    @abstractmethod
    def propose(self, drafts: Sequence[Draft]) -> None:
        """Adds to each draft the tokens that it expects after `draft.context.tokens`: none, or any number."""

    def after_verify(self, outcomes: Sequence[Verified]) -> None:  # noqa: B027
        """Called after every step: also after a prompt's chunks, and when this proposer was not asked.

        Tokens that come from the prefix cache are never fed, so the first `start` need not be 0.
        """


def _is_chance(value: Any) -> bool:
    try:
        return bool(0 <= value <= 1)
    except (TypeError, ValueError):
        return False
