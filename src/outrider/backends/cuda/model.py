"""A model on the GPU. A step's layers, logits and sampling are one graph, unless the CPU runs some of them."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from enum import Enum, auto
from functools import partial
from itertools import accumulate
from threading import Event
from typing import Any, NamedTuple, cast

import numpy as np

from outrider import host
from outrider.backends import (
    Batch,
    Buffer,
    Chain,
    ChunkOutput,
    DraftBuffers,
    Guess,
    Logits,
    Logprobs,
    Pick,
    Sample,
    Sampler,
    Score,
    StateMemory,
    StepOutput,
)
from outrider.backends.cuda import transfer
from outrider.backends.cuda.arrays import DeviceArray
from outrider.backends.cuda.driver import Driver
from outrider.backends.cuda.executable import CpuSide, CudaExecutable
from outrider.backends.cuda.instructions.moves import move_rows, next_link
from outrider.backends.cuda.layout import CudaLayout
from outrider.backends.cuda.memory import CudaMemory, needing_room
from outrider.backends.cuda.sampling import Sampling
from outrider.backends.cuda.shared_experts import VisitMemory
from outrider.backends.cuda.step import Bucket
from outrider.backends.cuda.weights import upload_weights
from outrider.backends.cuda.workspace import Action, Work, Workspace
from outrider.backends.host_sampling import num_logit_rows
from outrider.backends.native._native import Device
from outrider.backends.native.loading import LoadedWeights, view_weights
from outrider.backends.native.packed_weights import PackedWeights
from outrider.backends.native.program_writer import Operands
from outrider.circuit import DRAFT, Weight
from outrider.sampling import SamplingParams


class _Ending(Enum):
    """What follows the logits."""

    NOTHING = auto()
    PICKS = auto()
    GUESSES = auto()
    NEXT_LINK = auto()  # guesses, which become the graph's next input


class _Pass(NamedTuple):
    """All that decides the launches of one run."""

    graph: CudaExecutable
    bucket: Bucket | None  # None if the graph has already run
    logits: CudaExecutable | None = None
    logits_bucket: Bucket | None = None
    ending: _Ending = _Ending.NOTHING


class CudaModel:
    """Each pass is captured when it is first needed, and then kept."""

    def __init__(
        self, driver: Driver, cpu: Device, layout: CudaLayout, packed: PackedWeights, state: StateMemory, halted: Event
    ) -> None:
        self._driver, self._placement, self._halted = driver, layout.placement, halted
        self._digests = {weight: packed.digest(weight) for weight in packed.data}  # as the host may let go of them
        allocate, native = CudaMemory(driver).allocate, layout.native
        temporaries = allocate(layout.work_bytes)
        self._workspace = Workspace(driver, layout.workload.max_context, temporaries)
        weights = upload_weights(driver, layout, packed.data, cpu, allocate(layout.gpu.weights_bytes), temporaries)
        self._operands = _operands(layout, weights, allocate(native.scratch_bytes), state)
        self._cpu = None
        if layout.placement.cpu_work:
            operands = _operands(
                layout, view_weights(native.weights, packed.data), host.reserve(native.scratch_bytes), state
            )
            on_device = map(allocate, (layout.visit_bytes[-1], layout.visit_table_bytes))
            self._cpu = CpuSide(cpu, operands, VisitMemory(list(map(host.reserve, layout.visit_bytes)), *on_device))
        self._executables = {
            name: self._bind(name, self._operands, allocate(layout.table_bytes(name))) for name in native.graphs
        }
        self._sampling = Sampling(driver, layout.vocab, layout.logit_rows)
        self._captured: dict[_Pass, list[Action]] = {}
        self.setup_seconds = 0.0

    def new_sampler(self, params: SamplingParams, prompt: Sequence[int], num_tokens: int) -> Sampler:
        return self._sampling.new_sampler(params, prompt, num_tokens)

    def weight_digest(self, weight: Weight) -> bytes:
        return self._digests[weight]

    def take_seconds(self) -> dict[str, float]:
        return {}

    def step(self, batch: Batch) -> StepOutput:
        graph, logits = self._executables[batch.graph], self._executables[batch.logits_graph]
        bucket: Bucket | None = graph.begin(batch.chunks, batch.hidden)
        ends = list(accumulate(len(chunk.tokens) for chunk in batch.chunks))
        scored = {index: each for index, each in enumerate(batch.wanted) if isinstance(each, Score)}
        wanted: Sequence[Any] = [w.then if isinstance(w, Score) else w for w in batch.wanted] or [None] * len(ends)
        rows = [range(end - num_logit_rows(each), end) for end, each in zip(ends, wanted, strict=True)]
        picks: dict[int, list[Pick]] = {}

        def run(numbers: Sequence[int], ending: _Ending) -> None:
            """The first run includes the graph itself. A prompt's has one of its own, or there would be hundreds."""
            nonlocal bucket
            if bucket and len(numbers) < ends[-1]:
                self._run(_Pass(graph, bucket))
                bucket = None
            self._run(_Pass(graph, bucket, logits, logits.begin_on_rows(numbers), ending))
            bucket = None

        for kind in (Sample, Guess):
            counts = {index: len(rows[index]) for index, each in enumerate(wanted) if isinstance(each, kind)}
            for group in _groups(counts, logits.max_rows):
                numbers = [row for index in group for row in rows[index]]
                requests = [
                    (wanted[i], batch.chunks[i].start + len(batch.chunks[i].tokens) - counts[i] + 1) for i in group
                ]
                if kind is Sample:
                    self._sampling.write_picks(requests)
                    run(numbers, _Ending.PICKS)
                    picks |= zip(group, self._sampling.read_picks(logits.output), strict=True)
                elif any(guess.shortlist for guess, _ in requests):
                    run(numbers, _Ending.NOTHING)
                    guesses = self._sampling.guess_among_shortlists(requests, logits.output, logits.inputs[0])
                    picks |= zip(group, guesses, strict=True)
                else:
                    self._sampling.write_guesses(requests, logits.output.shape[1])
                    run(numbers, _Ending.GUESSES)
                    picks |= zip(group, self._sampling.read_guesses(), strict=True)
        for each, own in zip(wanted, rows, strict=True):
            for first in range(0, len(own) if isinstance(each, Logits) else 0, logits.max_rows):
                some = own[first : first + logits.max_rows]
                run(some, _Ending.NOTHING)
                transfer.copy(self._driver, logits.output[: len(some)], each.out[first : first + len(some)])
        scores: dict[int, list[Logprobs]] = {index: [] for index in scored}
        for index, score in scored.items():
            own = range(rows[index].start - len(score.tokens), rows[index].start)
            for first in range(0, len(own), logits.max_rows):
                run(own[first : first + logits.max_rows], _Ending.NOTHING)
                part = score._replace(tokens=score.tokens[first : first + logits.max_rows])
                scores[index] += self._sampling.score(part, logits.output)
        if bucket:
            self._run(_Pass(graph, bucket))

        is_finite = self._are_finite(graph.output[: ends[-1]])
        outputs = []
        for index, (chunk, end, each) in enumerate(zip(batch.chunks, ends, wanted, strict=True)):
            own_picks = picks.get(index, [])
            last = rows[index][max(len(own_picks) - 1, 0)] if isinstance(each, Sample) else end - 1
            hidden = graph.output[end - len(chunk.tokens) : end]
            outputs.append(ChunkOutput(hidden, own_picks, not chunk.tokens or is_finite[last], scores.get(index, ())))
        return outputs

    def bind_chain(self, fixed: DraftBuffers, logits_graph: str) -> Chain | None:
        if any(self._placement.on_cpu[DRAFT]):
            return None
        [cache] = self._operands.layout.graphs[DRAFT].graph.states
        operands = replace(self._operands, kept={cache.name: cast(Any, _pages(fixed))})
        graph = self._bind(DRAFT, operands, self._executables[DRAFT].tables)
        return partial(self._run_chain, fixed, graph, self._executables[logits_graph])

    def _run_chain(
        self,
        fixed: DraftBuffers,
        graph: CudaExecutable,
        logits: CudaExecutable,
        guesses: Sequence[Guess],
        hidden: Sequence[Buffer],
        links: int,
    ) -> StepOutput:
        chunks = fixed.meta_rows(len(guesses))
        if any(chunk.start + links > len(chunk.blocks) * fixed.block_size for chunk in chunks):
            raise ValueError(f"A chain of {links} drafts would run past its blocks.")
        requests = [(guess, chunk.start + 1) for guess, chunk in zip(guesses, chunks, strict=True)]
        self._sampling.write_guesses(requests, fixed.vocab)
        link = _Pass(
            graph, graph.begin(chunks, hidden), logits, logits.begin_on_rows(range(len(chunks))), _Ending.NEXT_LINK
        )
        for _ in range(links):  # a launch does not wait, so they follow each other on the device
            self._run(link)
        picks = self._sampling.read_guesses()
        return [ChunkOutput(graph.output[row : row + 1], own, len(own) == links) for row, own in enumerate(picks)]

    def _bind(self, name: str, operands: Operands, tables: DeviceArray) -> CudaExecutable:
        return CudaExecutable(self._workspace, name, self._placement, operands, tables, self._cpu)

    def _run(self, one: _Pass) -> None:
        if one not in self._captured:
            began = time.perf_counter()
            with needing_room(self._driver, "graph"):
                self._captured[one] = self._workspace.capture(self._work(one))
            self.setup_seconds += time.perf_counter() - began
        for action in self._captured[one]:
            if self._halted.is_set():
                raise RuntimeError("the device has been halted")
            action()

    def _work(self, one: _Pass) -> list[Work]:
        graph, bucket, logits, logits_bucket, ending = one
        work = graph.work(bucket) if bucket else []
        if not (logits and logits_bucket):
            return work
        on_logits, sampling = partial(self._workspace.launches, logits.tables, logits_bucket), self._sampling
        work += on_logits([partial(move_rows, source=graph.output, target=logits.inputs[0])])
        work += logits.work(logits_bucket)
        if ending is _Ending.PICKS:
            work += on_logits([lambda builder: sampling.add_picks(builder, logits.output)])
        elif ending is not _Ending.NOTHING:
            work += on_logits([lambda builder: sampling.add_guesses(builder, logits.output, logits.inputs[0])])
        if ending is _Ending.NEXT_LINK and bucket:
            link = partial(next_link, guesses=sampling.tokens, output=graph.output, hidden=graph.inputs[0])
            work += self._workspace.launches(graph.tables, bucket, [link])
        return work

    def _are_finite(self, hidden: DeviceArray) -> list[bool]:
        """After the final norm, a row's first value tells. A graph with no output is not waited for."""
        if not hidden.size:
            return [True] * len(hidden)
        return list(np.isfinite(transfer.download(self._driver, hidden[:, 0])).tolist())


def _operands(layout: CudaLayout, weights: LoadedWeights, scratch: Any, state: StateMemory) -> Operands:
    """Each side's instructions look up only the states that are on that side."""
    return Operands(layout.native, weights, None, scratch, cast(Any, state.kept), cast(Any, state.logs))


def _groups(counts: dict[int, int], most: int) -> Iterator[list[int]]:
    """The keys in order, in runs whose counts add up to at most `most`."""
    group, total = list[int](), 0
    for key, count in counts.items():
        if total + count > most:
            yield group
            group, total = [], 0
        group.append(key)
        total += count
    if group:
        yield group


def _pages(fixed: DraftBuffers) -> DeviceArray:
    """The head's pool as the kernels take it: each block's bytes, from its first key to its last value."""
    keys, values = cast(DeviceArray, fixed.k_pool), cast(DeviceArray, fixed.v_pool)
    last = values[(0, *[-1] * (len(values.shape) - 1))]
    return replace(keys, shape=(len(keys), last.address + 1 - keys.address), strides=(fixed.cache_stride, 1))
