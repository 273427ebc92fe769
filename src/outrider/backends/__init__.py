"""Backends run a circuit's graphs. This is what the layers above may assume of one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from outrider.checkpoints import TensorStore
from outrider.circuit import Graph, Weight
from outrider.circuit.stored import StoredAs
from outrider.state import StateDtype

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]


class Chunk(NamedTuple):
    """Consecutive rows of one sequence, in a step.

    The slot holds the recurrent state after `committed` tokens, and the verify pool logs the updates from there up to
    `start`. The step moves the slot on to `commit_to` and logs its own rows from that position on, so that they can
    still be dropped. With no speculation, `committed` is `start` and `commit_to` is the chunk's end.
    """

    tokens: Sequence[int]
    start: int  # the position of the first token
    slot: int
    blocks: Sequence[int]  # covers every position up to the chunk's end
    committed: int
    commit_to: int


@dataclass(frozen=True)
class Workload:
    """All that a backend must know to size itself."""

    graphs: Mapping[str, tuple[Graph, int]]  # by name: a graph, and the most rows that it takes at once
    weights: str
    formats: Mapping[str, StateDtype]
    max_context: int
    stored: Mapping[Weight, StoredAs] = field(default_factory=dict)  # matrices that keep their type, whatever `weights`


@dataclass(frozen=True)
class StateMemory:
    """By a state's name: its bytes in each block or slot, [count, bytes]."""

    kept: Mapping[str, NDArray[np.uint8]]
    logs: Mapping[str, NDArray[np.uint8]]


class Executable(Protocol):
    """A graph, ready to run."""

    max_rows: int

    def run(self, chunks: Sequence[Chunk] = (), hidden: Floats | None = None) -> Floats:
        """The output, [rows, width], good until this executable runs again. `hidden` has a row for each row."""
        ...

    def take_seconds(self) -> dict[str, float]:
        """The time in each kind of kernel since the last call, if the backend can tell."""
        ...


class Model(Protocol):
    @property
    def executables(self) -> Mapping[str, Executable]: ...

    def weight_bytes(self, weight: Weight) -> Bytes:
        """As the backend holds it."""
        ...


class Backend(Protocol):
    @property
    def arithmetic(self) -> str:
        """Names what, besides weights and formats, decides the bits of a result."""
        ...

    def reserve(self, size_bytes: int) -> Bytes:
        """Zeroed memory for a pool. It may be on a device: index it, assign to it, or copy it with `np.asarray`."""
        ...

    def load(self, layout: Any, store: TensorStore, state: StateMemory, on_loaded: Callable[[int], None]) -> Model:
        """`layout` is of the backend's own kind."""
        ...

    def halt(self) -> None:
        """Makes a step in progress, and every later one, raise at once."""
        ...
