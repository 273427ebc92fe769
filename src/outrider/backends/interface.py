"""All that the layers above may assume of a backend."""

from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from outrider.backends.batch import Batch, Buffer, Bytes, Chain, DraftBuffers, Floats, Sampler, StepOutput
from outrider.checkpoints import TensorStore
from outrider.circuit import Graph, KvCache, State, Weight
from outrider.circuit.states import Array, Formats, StateDtype
from outrider.circuit.stored import StoredAs
from outrider.sampling import SamplingParams

# Native arithmetic is the fastest that a processor has. Universal arithmetic gives the same bits on all.
Arithmetic = Literal["native", "universal"]


class Split(NamedTuple):
    """What a GPU leaves to the CPU."""

    lookups: bool = False  # the embeddings that are not also the LM head
    experts: int = 0  # the last of each layer's
    layers: int = 0  # the first


@dataclass(frozen=True)
class Workload:
    """All that a backend must know to size itself."""

    graphs: Mapping[str, tuple[Graph, int]]  # by name: a graph, and the most rows that it takes at once
    weights: str
    formats: Formats
    max_context: int
    stored: Mapping[Weight, StoredAs] = field(default_factory=dict)  # matrices that keep their type, whatever `weights`
    mapped: frozenset[Weight] = frozenset()  # those that stay on disk. Only a backend with a weight cache gets any
    max_seqs: int = 1  # the most chunks in a step
    split: Split = Split()


class EncoderWorkload(Workload):
    """Graphs with no state and no logits, whose attention spans one item."""

    def __init__(
        self, graphs: Mapping[str, tuple[Graph, int]], weights: str, stored: Mapping[Weight, StoredAs] | None = None
    ) -> None:
        super().__init__(graphs, weights, {}, max(rows for _, rows in graphs.values()), stored or {})


class Layout(Protocol):
    """A backend's sizes for one workload. Working them out needs no device and reads no weight."""

    workload: Workload
    weights_bytes: int
    scratch_bytes: int
    sampler_bytes: int

    @property
    def weights_format(self) -> str:
        """How it holds the weights, for people to read."""
        ...

    def weight_size_bytes(self, weight: Weight) -> int: ...


@dataclass(frozen=True)
class DiskUse:
    """The file in which a backend keeps a model's packed weights."""

    folder: Path
    size_bytes: int


@dataclass(frozen=True)
class GpuUse:
    """What a workload takes of a GPU. Its layout's own sizes are then the host's."""

    weights_bytes: int
    scratch_bytes: int
    sampler_bytes: int
    host_weights_bytes: int  # of the layout's, those that stay in memory after the start
    cpu_states: frozenset[str]  # by name
    cpu_work: tuple[str, ...]  # for people to read


@dataclass(frozen=True)
class StateMemory:
    """A model's pools, by a state's name: its bytes in each block or slot, [count, bytes]."""

    kept: Mapping[str, Buffer]
    logs: Mapping[str, Buffer]


class Model(Protocol):
    """A workload with its weights loaded. Only one thread may use it at a time."""

    @property
    def setup_seconds(self) -> float:
        """The time so far that steps have spent on work that is done only once, such as compiling."""
        ...

    def step(self, batch: Batch) -> StepOutput:
        """Runs a graph over the chunks, moves their state on, and works out what is wanted of each."""
        ...

    def new_sampler(self, params: SamplingParams, prompt: Sequence[int], num_tokens: int) -> Sampler:
        """A sampler that picks only ids below `num_tokens`. Any model of the same backend may guess with it."""
        ...

    def bind_chain(self, fixed: DraftBuffers, logits_graph: str) -> Chain | None:
        """None unless the device can run one draft step after another by itself."""
        ...

    def weight_digest(self, weight: Weight) -> bytes:
        """The XXH3-128 of a weight's bytes, as the backend holds them. Under universal arithmetic, see `Packer`."""
        ...

    def take_seconds(self) -> dict[str, float]:
        """The time in each kind of kernel since the last call, if the backend can tell. The first starts the clock."""
        ...


class Encoder(Protocol):
    """An `EncoderWorkload` with its weights loaded. Only one thread may use it at a time."""

    def run(
        self, graph: str, lengths: Sequence[int], given: Mapping[str, Floats], tokens: Sequence[int] | None = None
    ) -> Floats:
        """Runs a graph over items of these lengths, which lie end to end in `tokens` and in each `ops.Given`.

        The output is on the host, and is good until that graph runs again. An item's rows depend on no other item.
        """
        ...

    def run_in_turns(
        self, graph: str, lengths: Sequence[int], given: Mapping[str, Floats], tokens: Sequence[int] | None = None
    ) -> Generator[None, None, Floats]:
        """As `run`, but it may pause between layers. Meanwhile other models may run, but not this one."""
        ...

    def weight_digest(self, weight: Weight) -> bytes:
        """As a `Model`'s."""
        ...


class Memory(Protocol):
    """A backend's memory, and the order of a state's bytes in it. Any thread may use it."""

    def available_bytes(self) -> int: ...

    def reserve(self, *shape: int) -> Buffer:
        """Zeroed bytes."""
        ...

    def view(self, buffer: Buffer, dtype: type[np.generic], *shape: int) -> Buffer:
        """The same bytes, as another type and shape."""
        ...

    def read(self, buffer: Buffer) -> NDArray[Any]:
        """Its values on the host. They may be a view, which changes with the buffer."""
        ...

    def copy(self, source: Buffer, target: Buffer) -> None:
        """Copies between two arrays of one type and shape. Either may be a NumPy array on the host."""
        ...

    def copy_as_bf16(self, source: Buffer, target: Buffer, rows: Sequence[int]) -> None:
        """Rounds each row of floats, and writes it to the row of `target` that `rows` gives."""
        ...

    def export_state(self, state: State, dtype: StateDtype, data: Bytes) -> list[Array]:
        """From a state's bytes on the host, [blocks or slots, bytes], to its arrays, each [tokens or slots, ...]."""
        ...

    def import_state(self, state: State, dtype: StateDtype, arrays: Sequence[Array]) -> Bytes:
        """The reverse. Zeros fill the last block."""
        ...

    def split_kv(self, cache: KvCache, dtype: StateDtype, blocks: Buffer) -> tuple[Buffer, Buffer]:
        """Views of the bytes of K and of V, each [blocks, ...]. Any scales are in the second."""
        ...


class Backend(Protocol):
    """An open device, on which models are loaded."""

    @property
    def arithmetic(self) -> str:
        """Names what, besides weights and formats, decides the bits of a result: "universal", if nothing does."""
        ...

    @property
    def threads(self) -> int:
        """How many of the host's threads it computes with."""
        ...

    @property
    def memory(self) -> Memory: ...

    def load(self, layout: Any, store: TensorStore, state: StateMemory, on_loaded: Callable[[int], None]) -> Model:
        """Reads a model's weights, and reports their bytes as it goes. `layout` is of the backend's own kind."""
        ...

    def load_encoder(self, workload: EncoderWorkload, store: TensorStore, on_loaded: Callable[[int], None]) -> Encoder:
        """As `load`. Only a backend that is to take images or to embed texts needs it."""
        ...

    def halt(self) -> None:
        """Makes a step in progress, and every later one, raise at once."""
        ...
