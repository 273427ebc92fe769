"""Picks and guesses from logits that stay on the GPU. A pick has the bits of the native sampler's.

The host writes its requests, a graph does them after its logits, and the host reads the tokens. Masks and logprobs take
further launches, as each waits for the token before it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import cast

from outrider.backends import Guess, Logprobs, Pick, Sample, Sampler, Score
from outrider.backends.cuda import transfer
from outrider.backends.cuda.arrays import DeviceArray
from outrider.backends.cuda.builder import Builder
from outrider.backends.cuda.driver import Driver
from outrider.backends.cuda.memory import CudaMemory
from outrider.backends.cuda.operands import pool_of
from outrider.backends.cuda.sampler import CudaSampler
from outrider.backends.cuda.sampler_jobs import Goal, Job, Jobs
from outrider.backends.cuda.sampler_jobs import sampling_bytes as sampling_bytes
from outrider.backends.shortlist import apply_shortlist
from outrider.sampling import SamplingParams


@dataclass
class _Picking:
    """One `Sample`, as far as it has got."""

    wanted: Sample
    first_position: int
    first_row: int
    picked: list[tuple[int, float]] = field(default_factory=list)  # tokens, and their logits
    running: range = range(0)  # the rows whose jobs are on the device
    mask: bytes | None = None  # of the next row
    is_done: bool = False

    @property
    def sampler(self) -> CudaSampler:
        return cast(CudaSampler, self.wanted.sampler)

    def draw_mask(self) -> None:
        if self.wanted.masks is None or self.is_done:
            return
        try:
            self.mask = next(self.wanted.masks)
        except StopIteration:
            self.is_done = True
        if self.mask is not None and 8 * len(self.mask) < self.sampler.num_tokens:
            raise ValueError("the mask is too short")

    def start(self, jobs: Jobs) -> dict[int, Job]:
        """With no masks, all rows go at once, each as if the drafts before it were accepted."""
        tables = jobs.add_tables(self.sampler.adjustments, (self.mask or b"")[: self.sampler.num_tokens // 8 + 1])
        if tables is None:
            return {}
        drafts, first, started = self.wanted.drafts, len(self.picked), {}
        end = len(drafts) + 1 if self.wanted.masks is None else first + 1
        for index in range(first, end):
            job = self.sampler.job(Goal.PICK, self.first_position + index, drafts[first:index], tables[0])
            job.mask = tables[1]
            started[self.first_row + index] = job
        self.running = range(self.first_row + first, self.first_row + end)
        return started

    def finish(self, results: Sequence[Job]) -> None:
        rows, self.running = self.running, range(0)
        for job in (results[row] for row in rows):
            token, index = job.tokens[job.num_tokens - 1], len(self.picked)
            if token >= 0:
                self.sampler.observe(token)
                self.picked.append((token, job.values[job.num_tokens - 1]))
            self.is_done = index == len(self.wanted.drafts) or token != self.wanted.drafts[index]
            if self.is_done:
                return
        if rows:
            self.draw_mask()


class Sampling:
    """For up to `rows` rows of logits at once. Requests take consecutive rows, each with its first token's position."""

    def __init__(self, driver: Driver, vocab: int, rows: int) -> None:
        self._driver, self._jobs = driver, Jobs(driver, vocab, rows)
        self.tokens = self._jobs.tokens  # each row's latest guess; 0 if it has none
        self._pickings: list[_Picking] = []
        self._num_earlier: list[int] = []

    def new_sampler(self, params: SamplingParams, prompt: Sequence[int], num_tokens: int) -> Sampler:
        return CudaSampler(params, prompt, num_tokens)

    def write_picks(self, requests: Sequence[tuple[Sample, int]]) -> None:
        self._pickings, row = [], 0
        for wanted, position in requests:
            self._pickings.append(_Picking(wanted, position, row))
            row += 1 + len(wanted.drafts)
        self._jobs.write(self._start([picking for picking in self._pickings if picking.wanted.masks is None]))

    def add_picks(self, builder: Builder, logits: DeviceArray) -> None:
        builder.flush()
        builder.launches += self._jobs.launches(builder.rows, logits)

    def read_picks(self, logits: DeviceArray) -> list[list[Pick]]:
        pickings, self._pickings = self._pickings, []
        for picking in pickings:  # while the graph runs
            picking.draw_mask()
        rows = max(picking.running.stop for picking in pickings)
        results = self._jobs.read(rows) if rows else []
        while True:
            for picking in pickings:
                picking.finish(results)
            if not (jobs := self._start([picking for picking in pickings if not picking.is_done])):
                return self._with_logprobs(pickings, logits)
            results = self._run(jobs, logits)

    def score(self, wanted: Score, logits: DeviceArray) -> list[Logprobs]:
        """For tokens that follow the first rows of `logits`, which a graph has made."""
        size, asked = cast(CudaSampler, wanted.sampler).num_tokens, {}
        for row, token in enumerate(wanted.tokens):
            asked[row] = transfer.download(self._driver, logits[row, token : token + 1]).item(), wanted.top, size
        return list(self._logprobs(asked, logits).values())

    def write_guesses(self, requests: Sequence[tuple[Guess, int]], scored: int) -> None:
        """`scored` is the width of their logits."""
        if len({id(wanted.ids) for wanted, _ in requests if wanted.ids is not None}) > 1:
            raise ValueError("The guesses of one step must share their ids.")
        self._num_earlier = [len(wanted.earlier) for wanted, _ in requests]
        self._jobs.write({row: self._guess_job(*request, scored) for row, request in enumerate(requests)})

    def add_guesses(self, builder: Builder, logits: DeviceArray, hidden: DeviceArray) -> None:
        """Each run makes one more guess, at the next position, and with the earlier ones in its penalties."""
        builder.flush()
        builder.launches += self._jobs.launches(builder.rows, logits, hidden)

    def read_guesses(self) -> list[list[Pick]]:
        """Those of all runs since they were written, up to the first that found no token."""
        return list(map(_guesses, self._jobs.read(len(self._num_earlier)), self._num_earlier))

    def guess_among_shortlists(
        self, requests: Sequence[tuple[Guess, int]], logits: DeviceArray, hidden: DeviceArray
    ) -> list[list[Pick]]:
        """From logits that a graph has made. The host chooses each shortlist, whose scores then replace its row's."""
        memory, jobs = CudaMemory(self._driver), {}
        for row, (wanted, position) in enumerate(requests):
            scores, narrowed = apply_shortlist(wanted, memory.read(logits[row]), hidden[row], memory)
            assert narrowed.ids is not None
            if tables := self._jobs.add_tables(narrowed.ids.tobytes()):
                memory.copy(scores, logits[row, : len(scores)])
                jobs[row] = self._guess_job(wanted._replace(ids=None, extra=None), position, len(scores))
                [jobs[row].ids] = tables
        results = self._run(jobs, logits)
        return [
            _guesses(results[row], len(each.earlier)) if row in jobs else [] for row, (each, _) in enumerate(requests)
        ]

    def _start(self, pickings: list[_Picking]) -> dict[int, Job]:
        return {row: job for picking in pickings for row, job in picking.start(self._jobs).items()}

    def _run(self, jobs: dict[int, Job], logits: DeviceArray) -> list[Job]:
        if not jobs:
            return []
        self._jobs.write(jobs)
        self._driver.launch(self._jobs.launches(max(jobs) + 1, logits))
        return self._jobs.read(max(jobs) + 1)

    def _with_logprobs(self, pickings: list[_Picking], logits: DeviceArray) -> list[list[Pick]]:
        asked = {
            row: (logit, each.wanted.logprobs, each.sampler.num_tokens)
            for each in pickings
            if each.wanted.logprobs is not None
            for row, (_, logit) in enumerate(each.picked, each.first_row)
        }
        found = self._logprobs(asked, logits)
        return [
            [Pick(token, found.get(row)) for row, (token, _) in enumerate(each.picked, each.first_row)]
            for each in pickings
        ]

    def _logprobs(self, asked: dict[int, tuple[float, int, int]], logits: DeviceArray) -> dict[int, Logprobs]:
        """By row. `asked` has a token's logit, a count of likeliest tokens, and how many ids those are among."""
        normalisers = {row: Job(Goal.NORMALISER, common=logits.shape[1]) for row in asked}
        rankings = {
            row: Job(Goal.LIKELIEST, common=size, top_k=min(count, size))
            for row, (_, count, size) in asked.items()
            if count
        }
        totals, ranked, found = self._run(normalisers, logits), self._run(rankings, logits), {}
        for row, (logit, count, _) in asked.items():
            total, rivals = totals[row].values[0], self._jobs.read_best(row, ranked[row]) if count else []
            found[row] = Logprobs(logit - total, [(rival, score - total) for rival, score in rivals])
        return found

    def _guess_job(self, wanted: Guess, position: int, scored: int) -> Job:
        """A chain cannot wait for room for its tables. It does without them, which can only make its drafts worse."""
        sampler, extra = cast(CudaSampler, wanted.sampler), wanted.extra
        rare = extra.ids.tobytes() if extra else b""
        rare_ids, rare_logits = self._jobs.add_tables(rare, bytes(len(rare))) or (None, None)
        [adjustments] = self._jobs.add_tables(sampler.adjustments) or [None]
        job = sampler.job(Goal.GUESS, position + wanted.ahead, wanted.earlier, adjustments)
        job.common = min(scored if wanted.ids is None else len(wanted.ids), sampler.num_tokens)
        job.ids = None if wanted.ids is None else self._jobs.hold_ids(wanted.ids)
        if extra and rare_ids:
            job.num_rare, job.rare_ids, job.rare_logits = len(extra.ids), rare_ids, rare_logits
            job.rare_rows, job.gain, job.cap = pool_of(cast(DeviceArray, extra.rows)), extra.gain, extra.cap or 0
        if not 0 < job.common + job.num_rare <= sampler.num_tokens:
            raise ValueError("a draft's tokens are out of range")
        return job


def _guesses(job: Job, num_earlier: int) -> list[Pick]:
    end = [*job.tokens[: job.num_tokens], -1].index(-1, num_earlier)
    return [Pick(job.tokens[i], confidence=min(job.values[i], 1.0)) for i in range(num_earlier, end)]
