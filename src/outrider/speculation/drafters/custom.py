"""Drafts with a user's `Proposer`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from outrider.backends import Memory
from outrider.speculation.drafter import Drafter, DrafterSpec, Outcome, Parts, Setup
from outrider.speculation.proposer import Context, Draft, Proposer, Verified


@dataclass(frozen=True)
class CustomSpec(DrafterSpec):
    """Chosen when `speculate` is a `Proposer`."""

    mode = None
    label = "own proposer"

    proposer: Proposer

    @classmethod
    def choose(cls, setup: Setup) -> Self | None:
        return cls(setup.speculate) if isinstance(setup.speculate, Proposer) else None

    def build(self, parts: Parts) -> Drafter:
        return CustomDrafter(self.proposer, parts.target.memory)


class CustomDrafter(Drafter):
    """Passes each call on to the proposer, with the hidden states brought to the host."""

    def __init__(self, proposer: Proposer, memory: Memory) -> None:
        self._proposer, self._memory = proposer, memory

    def new_state(self, context: Context) -> Any:
        return self._proposer.new_state(context)

    def propose(self, drafts: Sequence[Draft]) -> None:
        self._proposer.propose(drafts)

    def after_verify(self, outcomes: Sequence[Outcome]) -> None:
        self._proposer.after_verify(
            [
                Verified(context, start, self._memory.read(hidden), *counts)
                for context, start, hidden, *counts in outcomes
            ]
        )
