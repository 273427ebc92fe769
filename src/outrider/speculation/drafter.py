"""What a built-in drafter says of itself: when it runs, what it reserves, and what it needs of a step."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol, Self

from outrider.backends import Buffer
from outrider.checkpoints import Checkpoint
from outrider.circuit import Circuit, Graph
from outrider.runner import Capacity, ModelState, Runner, RunnerPlan
from outrider.speculation.proposer import Context, Draft, Proposer
from outrider.state.plan import PlanItem


class Outcome(NamedTuple):
    """What a step did for one sequence: a `Verified` whose hidden states are still in the backend."""

    context: Context
    start: int
    hidden: Buffer
    num_drafted: int
    num_accepted: int


class Drafter(ABC):
    """A drafter in a running engine. It has a `Proposer`'s methods, and a few more."""

    is_lookup = False  # its guesses cost next to nothing, so the depth controller does not time it
    is_calibrated = False  # its confidences are chances already, so the controller is slow to correct them
    continues_drafts = False  # a lookup that may be handed a draft with other drafters' guesses in it
    block_size = 1  # the guesses that one pass makes, for the cost of one
    learns = False  # if not, `learn` is never called, and a step need not find its rows' likeliest tokens
    needs_outcomes = True  # if not, `after_verify` is never called
    reads_hidden = True  # if not, `after_verify` only counts the hidden states, and a prompt need not compute them
    needs_last_hidden = False  # it resumes from the hidden state of the last cached token

    def new_state(self, context: Context) -> Any:
        return None

    @abstractmethod
    def propose(self, drafts: Sequence[Draft]) -> None: ...

    def after_verify(self, outcomes: Sequence[Outcome]) -> None:  # noqa: B027
        pass

    def learn(self, context: Context, drafts: Sequence[int], rivals: Sequence[bytes]) -> None:  # noqa: B027
        """Called after every step, with the chain that it verified and its rows' `Sample.rivals`."""

    def close(self) -> None:  # noqa: B027
        """Called when the engine stops."""

    def cached_states(self, target: ModelState) -> list[ModelState]:
        """What the prefix cache keeps of it, beside the target's state."""
        return []

    def flush(self, context: Context, end: int) -> None:  # noqa: B027
        """Brings its `cached_states` up to the `end` tokens that it has been told of."""


class DrafterOptions(Protocol):
    """The engine options that say who drafts."""

    @property
    def speculate(self) -> str | Proposer: ...

    @property
    def draft_model(self) -> str | os.PathLike[str] | None: ...

    @property
    def draft_head(self) -> str | os.PathLike[str] | None: ...

    @property
    def draft_memory(self) -> int | None: ...


class DiskSpace(NamedTuple):
    """The cache folder, and the most that it may hold."""

    path: Path
    limit_bytes: int


class DraftCheckpoint(NamedTuple):
    """A second model, which drafts."""

    checkpoint: Checkpoint
    circuit: Circuit


@dataclass(frozen=True)
class Setup:
    """The options and the files from which drafters are chosen."""

    model_name: str
    circuit: Circuit  # the target's, with any trained head attached
    speculate: str | Proposer
    draft_vocab: int | None = None
    draft_model: DraftCheckpoint | None = None
    has_trained_head: bool = False
    draft_memory: int | None = None
    may_remember: bool = True  # whether drafts may depend on other requests, where no option asks for that
    disk: DiskSpace | None = None


@dataclass(frozen=True)
class Parts:
    """What a drafter is built from."""

    target: Runner
    own: Runner | None  # of its `own_model`
    num_tokens: int  # the ids below it can be picked
    added_tokens: Sequence[int]  # the tokenizer's
    warned: set[str]  # the kinds of warning that have been given of the cache folder


class DrafterSpec(ABC):
    """A drafter that has been chosen, before any memory is reserved."""

    mode: ClassVar[str | None]  # the value of `speculate` that asks for it alone
    label: ClassVar[str]  # in the start-up line
    lives_on_spare: ClassVar[bool] = False  # unless an option asks for it, nothing gives way to make room for it

    @classmethod  # noqa: B027
    def check(cls, options: DrafterOptions) -> None:
        """Refuses options that contradict each other, before any file is opened."""

    @classmethod
    @abstractmethod
    def choose(cls, setup: Setup) -> Self | None:
        """None unless it is to run. It refuses settings that it cannot meet."""

    @property
    def is_optional(self) -> bool:
        """Whether it may be left out to fit the memory budget."""
        return False

    @property
    def own_model(self) -> DraftCheckpoint | None:
        """A model of its own, which is planned and loaded with the target's formats and capacity."""
        return None

    def target_graphs(self, circuit: Circuit, capacity: Capacity) -> Mapping[str, tuple[Graph, int]]:
        """The graphs that it runs on the target's weights, by name, each with the most rows that it takes."""
        return {}

    def plan(self, target: RunnerPlan) -> list[PlanItem]:
        """The memory that it reserves besides."""
        return []

    @property
    def wanted_spare_bytes(self) -> int:
        """How much more of the host's memory it would take, once all else has been fitted."""
        return 0

    def with_spare(self, spare_bytes: int) -> Self | None:
        """Itself, with this much of what it wanted. None if it is not worth running so."""
        return self

    @abstractmethod
    def build(self, parts: Parts) -> Drafter: ...
