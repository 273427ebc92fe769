"""A step for any backend that brings its logits to the host, and picks from them with the native sampler."""

import math
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice, repeat
from typing import Any, NamedTuple, Protocol, cast

from xxhash import xxh3_128_digest

from outrider import host
from outrider.backends import (
    Batch,
    Buffer,
    Bytes,
    Chain,
    Chunk,
    ChunkOutput,
    DraftBuffers,
    Floats,
    Guess,
    Layout,
    Logits,
    Logprobs,
    Memory,
    Pick,
    Sample,
    Sampler,
    Score,
    StepOutput,
    Wanted,
    Workload,
)
from outrider.backends.native import _native
from outrider.backends.shortlist import apply_shortlist
from outrider.circuit import LOGITS, Weight, ops
from outrider.sampling import SamplingParams


class Executable(Protocol):
    """A graph, ready to run."""

    max_rows: int

    def run(self, chunks: Sequence[Chunk], hidden: Sequence[Buffer]) -> Buffer:
        """The output, [rows, width], good until this graph runs again."""
        ...


class _HostSampler(NamedTuple):
    native: _native.Sampler
    scratch: Bytes  # shared by all samplers of a model

    def logprobs(self, logits: Floats, token: int, num_top: int) -> Logprobs:
        total, top = self.native.log_sum_exp(logits), self.native.likeliest(logits, num_top, self.scratch)
        return Logprobs(float(logits[token]) - total, [(rival, float(logits[rival]) - total) for rival in top])


def sampler_bytes(workload: Workload) -> int:
    if LOGITS not in workload.graphs:
        return 0
    logits, _ = workload.graphs[LOGITS]
    return _native.SAMPLER_BYTES_PER_TOKEN * logits.output.width


def sampling_rule(params: SamplingParams, num_tokens: int) -> dict[str, Any]:
    """The settings of the native sampler."""
    assert params.seed is not None
    return {
        "temperature": params.temperature or 0.0,
        "top_k": params.top_k or 0,
        "top_p": params.top_p or 1.0,
        "min_p": params.min_p or 0.0,
        "seed": params.seed % 2**64,
        "presence_penalty": params.presence_penalty or 0.0,
        "frequency_penalty": params.frequency_penalty or 0.0,
        "repetition_penalty": params.repetition_penalty or 1.0,
        "bias": [(token, bias) for token, bias in (params.logit_bias or {}).items() if token < num_tokens],
    }


class HostSampledModel(ABC):
    """The base of such a backend's `Model`. A subclass brings the weights and the executables."""

    setup_seconds = 0.0

    def __init__(
        self, executables: Mapping[str, Executable], layout: Layout, memory: Memory, sampling_device: _native.Device
    ) -> None:
        self._executables, self._layout, self._memory, self._device = executables, layout, memory, sampling_device
        graphs = layout.workload.graphs.items()
        self._widths = {name: x.width for name, (graph, _) in graphs for x in graph.values if x.op == ops.Hidden()}
        self._width = self._widths[LOGITS]  # of what the current step's logits are made from
        self._sampling_seconds = 0.0

    @abstractmethod
    def weight_bytes(self, weight: Weight) -> Bytes:
        """A weight as the backend holds it, on the host."""

    def weight_digest(self, weight: Weight) -> bytes:
        return xxh3_128_digest(self.weight_bytes(weight).data)

    def new_sampler(self, params: SamplingParams, prompt: Sequence[int], num_tokens: int) -> Sampler:
        native = _native.Sampler(self._device, num_tokens, prompt, **sampling_rule(params, num_tokens))
        return _HostSampler(native, self._scratch)

    def bind_chain(self, fixed: DraftBuffers, logits_graph: str) -> Chain | None:
        return None

    def run_graph(self, batch: Batch) -> Buffer:
        return self._executables[batch.graph].run(batch.chunks, batch.hidden)

    def step(self, batch: Batch) -> StepOutput:
        hidden, self._width = self.run_graph(batch), self._widths[batch.logits_graph]
        if len(batch.chunks) == len(hidden) == 1 and batch.wanted and isinstance(guess := batch.wanted[0], Guess):
            return [self._lone_guess(guess, batch, hidden)]
        work, rows, end = [], list[int](), 0
        for chunk, wanted in zip(batch.chunks, batch.wanted or repeat(None), strict=bool(batch.wanted)):
            first, end, count = end, end + len(chunk.tokens), num_logit_rows(wanted)
            work.append((hidden[first:end], chunk.start + len(chunk.tokens), wanted, count))
            rows += range(end - count, end)
        logits = self._logits(self._executables[batch.logits_graph], self._final(hidden), rows)
        outputs = []
        for own_hidden, end_position, wanted, count in work:
            own_logits = islice(logits, count)
            outputs.append(self._output(own_hidden, own_logits, end_position, wanted))
            deque(own_logits, maxlen=0)  # skips the rows after a rejected draft
        return outputs

    def take_seconds(self) -> dict[str, float]:
        seconds, self._sampling_seconds = self._sampling_seconds, 0.0
        return {"Sample": seconds}

    @cached_property
    def _scratch(self) -> Bytes:
        """Reserved on first use, as a draft model makes no sampler."""
        return host.reserve(self._layout.sampler_bytes)

    def _final(self, hidden: Buffer) -> Buffer:
        """Without the columns that only a head reads."""
        return hidden if hidden.shape[1] <= self._width else hidden[:, : self._width]

    def _logits(self, executable: Executable, hidden: Buffer, rows: list[int]) -> Iterator[Floats]:
        """Each row's logits, good until the next are asked for."""
        for first in range(0, len(rows), executable.max_rows):
            end = first + executable.max_rows
            some = hidden[first:end] if len(rows) == len(hidden) else hidden[rows[first:end]]
            yield from self._memory.read(executable.run((), (some,)))

    def _output(self, hidden: Buffer, logits: Iterator[Floats], end_position: int, wanted: Wanted) -> ChunkOutput:
        picks, scores, last_row = [], [], -1
        if isinstance(wanted, Score):
            sampler = cast(_HostSampler, wanted.sampler)
            scores = [sampler.logprobs(next(logits), token, wanted.top) for token in wanted.tokens]
            wanted = wanted.then
        if isinstance(wanted, Sample):
            picks = self._sample(wanted, logits, end_position - len(wanted.drafts))
            last_row = max(len(picks) - 1, 0) - len(wanted.drafts) - 1
        elif isinstance(wanted, Guess):
            picks = self._guess(wanted, next(logits), end_position + wanted.ahead, self._final(hidden)[-1])
        elif wanted:
            for row, values in enumerate(logits):
                wanted.out[row] = values
        is_finite = 0 in hidden.shape or math.isfinite(self._memory.read(hidden[last_row])[0])
        return ChunkOutput(hidden, picks, is_finite, scores)

    def _lone_guess(self, wanted: Guess, batch: Batch, hidden: Buffer) -> ChunkOutput:
        """A short cut, as a small head's pass takes little longer than the Python around it."""
        final, read = self._final(hidden), self._memory.read
        logits = read(self._executables[batch.logits_graph].run((), (final,)))[0]
        picks = self._guess(wanted, logits, batch.chunks[0].start + 1 + wanted.ahead, final[0])
        return ChunkOutput(hidden, picks, math.isfinite(read(hidden)[0, 0]))

    def _sample(self, wanted: Sample, logits: Iterator[Floats], first_position: int) -> list[Pick]:
        sampler, scratch = own = cast(_HostSampler, wanted.sampler)
        picks: list[Pick] = []
        for draft, mask, row in zip((*wanted.drafts, None), wanted.masks or repeat(None), logits, strict=False):
            began = time.perf_counter()
            token = sampler.pick(row, first_position + len(picks), scratch, mask)
            self._sampling_seconds += time.perf_counter() - began
            if token < 0:
                break
            if wanted.rivals is not None:
                wanted.rivals.append(sampler.rivals(row, scratch, mask))
            sampler.observe(token)
            picks.append(Pick(token, None if wanted.logprobs is None else own.logprobs(row, token, wanted.logprobs)))
            if token != draft:
                if wanted.rivals is not None and not wanted.masks:
                    wanted.rivals.extend(sampler.rivals(rejected, scratch) for rejected in logits)
                break
        return picks

    def _guess(self, wanted: Guess, logits: Floats, position: int, hidden: Buffer) -> list[Pick]:
        (sampler, scratch), read = cast(_HostSampler, wanted.sampler), self._memory.read
        if wanted.shortlist:
            logits, wanted = apply_shortlist(wanted, logits, hidden, self._memory)
        extra = (wanted.extra.ids, read(wanted.extra.rows), read(hidden)) if wanted.extra else None
        gain, cap = (wanted.extra.gain, wanted.extra.cap or 0) if wanted.extra else (1, 0)
        guess = sampler.guess(logits, position, wanted.earlier, scratch, extra, wanted.ids, gain, cap)
        return [Pick(guess[0], confidence=guess[1])] if guess else []


def num_logit_rows(wanted: Wanted) -> int:
    if isinstance(wanted, Sample):
        return 1 + len(wanted.drafts)
    if isinstance(wanted, Score):
        return len(wanted.tokens) + num_logit_rows(wanted.then)
    if isinstance(wanted, Logits):
        return len(wanted.out)
    return 1 if wanted else 0
