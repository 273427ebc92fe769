"""Has the model write texts, many at once, and keeps the hidden states of the same pass."""

import random
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from queue import Empty, SimpleQueue

import numpy as np
from numpy.typing import NDArray

from outrider.engine import Outputs
from outrider.errors import OptionError
from outrider.loading import MemoryPlan, ModelFiles, plan_memory
from outrider.options import EngineOptions
from outrider.sampling import SamplingParams
from outrider.service import Generation, GenerationRequest, Service
from outrider.text import Prompt
from outrider.training.corpus import Corpus, to_f16
from outrider.training.prompts import GivenPrompts, InventedPrompts, is_held_out

REPLY_TOKENS = 192
HELD_OUT_TOKENS = 128
_SEQS = 64
_TEMPERATURES = (0.2, 0.9)  # low ones are like use, and high ones bring variety
_INVENTION_MIN_P, _REPLY_MIN_P = 0.001, 0.02  # rare words bring new topics, but a small model may lose its thread
_POLL_SECONDS = 0.25

_Row = NDArray[np.float16]


@dataclass(eq=False)
class _Job:
    """One text that is being written, with the hidden states of its steps so far."""

    index: int
    is_held_out: bool
    opening: list[int] = field(default_factory=list)  # of an invented prompt
    prompt: Prompt | None = None  # None while it is being invented
    salt: str = "texts"  # shared, so that an opening is computed once; and not that of requests that record no rows
    tokens: list[int] = field(default_factory=list)
    rows: list[_Row] = field(default_factory=list)
    has_gap: bool = False  # the cache spared it rows that were not kept, as when its prompt is another text's

    def record(self, generation: Generation, openings: dict[tuple[int, ...], _Row]) -> None:
        """Takes the hidden states of the steps so far. `openings` has those that texts may share through the cache.

        A step may go back: where a reply leaves the cache, or after a preemption.
        """
        while not generation.hidden.empty():
            start, tokens, hidden = generation.hidden.get()
            for end in range(len(self.rows) + 1, start + 1):
                if end <= len(self.opening) and (row := openings.get(tuple(self.opening[:end]))) is not None:
                    self.tokens.append(self.opening[end - 1])
                    self.rows.append(row)
            skipped = (self.prompt.token_ids if self.prompt else self.opening)[:start]
            self.has_gap |= start > len(self.rows) or self.tokens[: len(skipped)] != skipped
            self.tokens[start:], self.rows[start:] = tokens, to_f16(hidden)
            if self.prompt is None and not self.has_gap:
                for end in range(start + 1, min(len(self.opening), len(self.rows)) + 1):
                    openings.setdefault(tuple(self.opening[:end]), self.rows[end - 1])

    def afresh(self) -> "_Job":
        """With a salt of its own, it can hit only rows that it has recorded."""
        return _Job(self.index, self.is_held_out, self.opening, self.prompt, salt=str(self.index))

    @property
    def is_worth_keeping(self) -> bool:
        return self.prompt is not None and not self.has_gap and len(self.tokens) >= len(self.prompt.token_ids) + 2


class Writer:
    """Fills a corpus with the model's replies, a batch at a time."""

    def __init__(
        self, service: Service, source: GivenPrompts | InventedPrompts, corpus: Corpus, limit_bytes: int, seed: int
    ) -> None:
        self._service, self._source, self._corpus = service, source, corpus
        self._limit_bytes, self._seed = limit_bytes, seed
        self._running: dict[Generation, _Job] = {}
        self._openings: dict[tuple[int, ...], _Row] = {}
        self._news: SimpleQueue[None] = SimpleQueue()
        self._owes_held_out = False  # after a reply that was too short to be the first
        self.is_full = False
        self.num_begun = 0

    @property
    def has_both_kinds(self) -> bool:
        """Whether, if it stopped now, there would be a text to train on and one to hold out."""
        kinds = {job.is_held_out for job in self._running.values() if job.is_worth_keeping}
        return bool((self._corpus.training or False in kinds) and (self._corpus.held_out or True in kinds))

    def write(self, first_index: int, should_go_on: Callable[[], bool]) -> None:
        """Writes until it is told to stop or the corpus is full. A reply under way is kept as far as it got."""
        self.num_begun = first_index
        if isinstance(self._source, InventedPrompts):
            self._source.choose_first_tokens(lambda tokens: self._service.logits(tokens, 1)[0])
        try:
            while not self.is_full and should_go_on():
                # A few wait in the queue, so that no slot stays empty.
                while len(self._running) < self._service.plan.capacity.max_seqs + 2:
                    self._begin()
                with suppress(Empty):
                    self._news.get(timeout=_POLL_SECONDS)
                for generation in list(self._running):
                    self._follow(generation)
        finally:
            for generation in self._running:
                generation.cancel()
        for generation, job in self._running.items():
            job.record(generation, self._openings)
            self._keep(job)

    def _follow(self, generation: Generation) -> None:
        job, has_ended = self._running[generation], generation.has_ended  # first, so that no last rows are missed
        job.record(generation, self._openings)
        if job.has_gap:
            generation.cancel()
            self._start(self._running.pop(generation).afresh())
        elif has_ended:
            del self._running[generation]
            result = generation.result()
            if job.prompt is None and isinstance(self._source, InventedPrompts):
                job.prompt = self._source.complete(job.index, result)
                self._start(job)
            else:
                self._keep(job)

    def _begin(self) -> None:
        index, self.num_begun = self.num_begun, self.num_begun + 1
        if isinstance(self._source, GivenPrompts):
            prompt, is_held = self._source.take(index)
            self._start(_Job(index, is_held or self._owes_held_out, prompt=prompt))
            self._owes_held_out = False
        else:
            self._start(_Job(index, is_held_out(index), self._source.opening(index)))

    def _start(self, job: _Job) -> None:
        """Asks for its prompt if it has none yet, and else for its reply."""
        if job.prompt is None and isinstance(self._source, InventedPrompts):
            max_tokens, temperature, min_p = self._source.max_tokens, 1.0, _INVENTION_MIN_P
        elif job.is_held_out:
            max_tokens, temperature, min_p = HELD_OUT_TOKENS, 0.0, _REPLY_MIN_P
        else:
            rng = random.Random(f"{self._seed} {job.index}")
            max_tokens, temperature, min_p = REPLY_TOKENS, rng.uniform(*_TEMPERATURES), _REPLY_MIN_P
        params = plain_sampling(max_tokens, temperature, (self._seed << 32) + job.index, min_p)
        prompt, params = job.prompt or job.opening, replace(params, cache_salt=job.salt)
        [generation] = self._service.submit(GenerationRequest([prompt], params, outputs=Outputs(hidden=True)))
        self._running[generation] = job
        generation.watch(lambda: self._news.put(None))

    def _keep(self, job: _Job) -> None:
        if not job.prompt or not job.is_worth_keeping:
            self._owes_held_out |= job.is_held_out and not self._corpus.held_out
            return
        if self._corpus.size_bytes + self._corpus.bytes_for(len(job.tokens)) > self._limit_bytes:
            self.is_full = True
        else:
            self._corpus.add(job.tokens, np.array(job.rows), len(job.prompt.token_ids), is_held_out=job.is_held_out)


def writing_options(files: ModelFiles, plan: MemoryPlan, source: GivenPrompts | InventedPrompts) -> EngineOptions:
    """Engine options for as wide a batch as fits. The cache need only hold openings and invented prompts."""
    context = min(plan.capacity.max_context, source.longest + REPLY_TOKENS)
    base = replace(plan.options, max_context=context)
    for seqs in (_SEQS >> halvings for halvings in range(3)):
        wide = replace(base, max_seqs=seqs)
        if isinstance(source, InventedPrompts) and plan.block_bytes:
            wide = replace(wide, prefix_cache=True, cache_memory=4 * seqs * plan.block_bytes, cache_alpha=0)
        with suppress(OptionError):
            if plan.mapped_bytes or not plan_memory(files, wide).mapped_bytes:  # width is not worth reading from disk
                return wide
    return base


def plain_sampling(max_tokens: int, temperature: float, seed: int = 0, min_p: float = 0.0) -> SamplingParams:
    """Sampling options that leave nothing to a checkpoint's defaults."""
    return SamplingParams(
        max_tokens=max_tokens,
        temperature=temperature,
        seed=seed,
        top_k=0,
        top_p=1.0,
        min_p=min_p,
        repetition_penalty=1.0,
        presence_penalty=0.0,
        frequency_penalty=0.0,
    )
