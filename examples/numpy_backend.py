"""A whole backend, as small as one can be: NumPy, for Llama and the dense Qwen models, with K and V in f32 or f16.

docs/extending.md says how to plug it in.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from outrider import host
from outrider.backends import BLOCK_TOKENS, Buffer, Bytes, Chunk, Floats, StateMemory, Workload
from outrider.backends.host_sampling import HostSampledModel, sampler_bytes
from outrider.backends.native.device import open_device
from outrider.backends.native.memory import NativeMemory
from outrider.backends.sources import find_source, read_small
from outrider.backends.state_layout import StateLayout
from outrider.checkpoints import TensorStore
from outrider.circuit import Graph, KvCache, Value, Weight, ops
from outrider.circuit.states import StateDtype
from outrider.errors import OptionError


class NumpyLayout:
    """The sizes, for the planner. It is also the place to refuse a workload, as no weight is downloaded yet."""

    weights_format = "f32"

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self.weights = {weight for graph, _ in workload.graphs.values() for weight in graph.weights}
        self.states = {state for graph, _ in workload.graphs.values() for state in graph.states}
        if any(not isinstance(s, KvCache) or s.dtype(workload.formats) is StateDtype.Q8 for s in self.states):
            raise OptionError("The numpy backend keeps only K and V, in f32 or f16.")
        if any(weight.stack_size for weight in self.weights):
            raise OptionError("The numpy backend runs no experts.")
        self.weights_bytes = sum(map(self.weight_size_bytes, self.weights))
        self.scratch_bytes = max(4 * rows * sum(v.width for v in g.values) for g, rows in workload.graphs.values())
        self.sampler_bytes = sampler_bytes(workload)

    def weight_size_bytes(self, weight: Weight) -> int:
        return 4 * weight.size


class NumpyMemory(NativeMemory):
    """Host memory, but with each state's arrays end to end."""

    views = StateLayout.views

    def split_kv(self, cache: KvCache, dtype: StateDtype, blocks: Buffer) -> tuple[Buffer, Buffer]:
        return blocks[:, : blocks.shape[1] // 2], blocks[:, blocks.shape[1] // 2 :]


class NumpyBackend:
    arithmetic = "numpy"
    threads = host.usable_cores()  # NumPy's BLAS takes them all

    def __init__(self) -> None:
        self.memory, self.halted = NumpyMemory(), threading.Event()
        self.sampling_device = open_device(1)

    def load(self, layout: Any, store: TensorStore, state: StateMemory, on_loaded: Callable[[int], None]) -> Any:
        return NumpyModel(self, layout, store, state, on_loaded)

    def halt(self) -> None:
        self.halted.set()


class NumpyModel(HostSampledModel):
    def __init__(
        self,
        backend: NumpyBackend,
        layout: NumpyLayout,
        store: TensorStore,
        state: StateMemory,
        on_loaded: Callable[[int], None],
    ) -> None:
        self.halted, self.weights, self.caches = backend.halted, {}, {}
        for weight in layout.weights:
            self.weights[weight] = read_small(store, find_source(store, weight))
            on_loaded(layout.weight_size_bytes(weight))
        for cache in layout.states:
            dtype, blocks = cache.dtype(layout.workload.formats), backend.memory.read(state.kept[cache.name])
            [keys], [values] = backend.memory.views(cache, dtype, blocks)
            self.caches[cache] = keys, values  # each [blocks, tokens, heads, head_dim]
        executables = {name: Interpreter(self, *graph) for name, graph in layout.workload.graphs.items()}
        super().__init__(executables, layout, backend.memory, backend.sampling_device)

    def weight_bytes(self, weight: Weight) -> Bytes:
        return self.weights[weight].reshape(-1).view(np.uint8)


class Interpreter:
    """An `Executable`. It runs one row at a time, so that no row's result can depend on the others."""

    def __init__(self, model: NumpyModel, graph: Graph, max_rows: int) -> None:
        self.model, self.graph, self.max_rows = model, graph, max_rows

    def run(self, chunks: Sequence[Chunk], hidden: Sequence[Any]) -> Floats:
        places = [(chunk, chunk.start + index) for chunk in chunks for index in range(len(chunk.tokens))]
        given = [row for part in hidden for row in part]
        out = np.empty((len(places or given), self.graph.output.width), np.float32)
        for row in range(len(out)):
            if self.model.halted.is_set():
                raise RuntimeError("The backend has been halted.")
            chunk, position = places[row] if places else (None, 0)  # the logits graph gets no chunks
            results: dict[Value, Floats] = {}
            for value in self.graph.values:
                inputs = [results[operand] for operand in value.inputs]
                is_given = isinstance(value.op, ops.Hidden)
                results[value] = given[row] if is_given else self._compute(value.op, inputs, chunk, position)
            out[row] = results[self.graph.output]
        return out

    def _compute(self, op: ops.Op, inputs: list[Floats], chunk: Any, position: int) -> Floats:
        weights = self.model.weights
        match op, inputs:
            case ops.Constant(weight), []:
                return weights[weight]
            case ops.Embed(table), []:
                return weights[table][chunk.tokens[position - chunk.start]]
            case ops.Linear(weight), [x]:
                return weights[weight] @ x
            case ops.RmsNorm(eps), [x, scale]:
                groups = x.reshape(-1, len(scale))
                return (groups / np.sqrt((groups**2).mean(1, keepdims=True) + eps) * scale).ravel()
            case ops.Pointwise.ADD, [a, b]:
                return a + b
            case ops.Pointwise.SILU_GATE, [a, b]:
                return a * (1 + np.tanh(a / 2)) / 2 * b
            case ops.RopeAngles(frequencies, gain), []:
                angles = position * np.array(frequencies, np.float32)
                return gain * np.concatenate([np.cos(angles), np.sin(angles)])
            case ops.Rope(head_dim), [x, angles]:
                cos, sin = np.split(angles, 2)
                low, high, rest = np.split(x.reshape(-1, head_dim), [len(cos), len(angles)], 1)
                return np.hstack([low * cos - high * sin, high * cos + low * sin, rest]).ravel()
            case ops.StoreKv(cache), _:
                for pool, x in zip(self.model.caches[cache], inputs, strict=True):
                    pool[chunk.blocks[position // BLOCK_TOKENS], position % BLOCK_TOKENS] = x.reshape(cache.heads, -1)
                return np.empty(0, np.float32)
            case ops.Attend(cache, scale, first_position), [q, _]:
                block, offset = np.divmod(np.arange(first_position, position + 1), BLOCK_TOKENS)
                k, v = (pool[np.take(chunk.blocks, block), offset] for pool in self.model.caches[cache])
                scores = scale * np.einsum("hgd,thd->hgt", q.reshape(cache.heads, -1, cache.head_dim), k)
                shares = np.exp(scores - scores.max(2, keepdims=True))
                return np.einsum("hgt,thd->hgd", shares / shares.sum(2, keepdims=True), v).ravel()
        raise NotImplementedError(f"The numpy backend has no {op}.")
