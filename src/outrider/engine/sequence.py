"""A request on its way through the engine."""

from collections import abc
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from outrider.backends import Chunk, Floats, Logits, Sample, Sampler, Score, Wanted
from outrider.engine.images import PlacedImage
from outrider.engine.request import Request
from outrider.engine.scoring import PromptScores
from outrider.errors import RequestError
from outrider.results import Stats
from outrider.speculation.constraint import Constraint
from outrider.speculation.speculator import DraftState


@dataclass(eq=False)
class Sequence:
    """A request's tokens so far, and where its state is."""

    request: Request
    sampler: Sampler
    tokens: list[int]  # the prompt, then the output
    max_length: int  # it ends at this many tokens
    logits: Floats | None = None  # of the prompt's last rows, if they are wanted in place of tokens
    caller: object = None  # the same for those that were submitted together, which get one share of a step
    scores: PromptScores | None = None  # the prompt's logprobs, if they are wanted, until they are handed on

    slot: int | None = None  # None while it waits
    blocks: list[int] = field(default_factory=list)
    num_fed: int = 0  # the tokens that its state has seen
    num_committed: int = 0  # those of them that are in its slot; the rest wait in the verify pool
    draft_state: DraftState | None = None  # from its first step in this slot

    snapshot_positions: list[int] = field(default_factory=list)  # where ahead the cache wants its state, in order
    commit_at: int | None = None  # a snapshot position inside its next chunk
    num_stored: int = 0  # where the cache last gave or took its state
    is_finite: bool = True  # False once its state is not finite

    cached_tokens: int = 0
    finish_reason: str | None = None
    error: Exception | None = None
    mask_error: RequestError | None = None  # it counts only if the output reaches that row
    preemptions: int = 0
    drafted_by_depth: list[int] = field(default_factory=list)
    accepted_by_depth: list[int] = field(default_factory=list)
    first_step_at: float | None = None
    first_token_at: float | None = None

    @property
    def num_unfed(self) -> int:
        return len(self.tokens) - self.num_fed

    @property
    def salt(self) -> str:
        return self.request.params.cache_salt or ""

    @property
    def keys(self) -> list[int]:
        """Its tokens, as the prefix cache knows them."""
        return self.request.images.keys(self.tokens) if self.request.images else self.tokens

    @property
    def next_image(self) -> PlacedImage | None:
        """The first image that it has not been fed all of."""
        return next(self.request.images.ahead(self.num_fed), None) if self.request.images else None

    @property
    def drafts(self) -> list[int]:
        return self.draft_state.drafts if self.draft_state else []

    @property
    def is_cancelled(self) -> bool:
        return self.request.listener.cancelled

    @property
    def is_decoding(self) -> bool:
        return self.num_unfed == 1 and len(self.tokens) > len(self.request.prompt)

    @property
    def first_logit_position(self) -> int:
        if self.scores:
            return len(self.scores.entries)
        return len(self.tokens) - (1 if self.logits is None else len(self.logits))

    def chunk(self, num_tokens: int) -> Chunk:
        """Its next tokens, which are there to stay, and then its drafts, which may yet be dropped."""
        assert self.slot is not None
        end = self.num_fed + num_tokens
        tokens, commit_to = self.tokens[self.num_fed : end] + self.drafts, self.commit_at or end
        chunk = Chunk(tokens, self.num_fed, self.slot, self.blocks, self.num_committed, commit_to)
        return self.request.images.fill(chunk) if self.request.images else chunk

    def wanted(self, chunk: Chunk) -> Wanted:
        """What the step is to make of the chunk's rows."""
        first = self.first_logit_position
        if (end := chunk.start + len(chunk.tokens)) <= first:
            return None
        if self.logits is not None:
            return Logits(self.logits[max(chunk.start - first, 0) : end - first])
        if self.scores:
            then = self._sample(()) if end == len(self.tokens) else None
            return Score(self.sampler, self.tokens[first + 1 : end + 1], self.scores.top, then)
        return self._sample(chunk.tokens[first + 1 - chunk.start :])

    def _sample(self, drafts: abc.Sequence[int]) -> Sample:
        constraint = self.request.constraint
        masks = self._masks(constraint, drafts) if constraint else None
        rivals = self.draft_state.rivals if self.draft_state else None
        return Sample(self.sampler, drafts, masks, self.request.params.logprobs, rivals)

    def _masks(self, constraint: Constraint, drafts: Iterable[int]) -> Iterator[bytes | None]:
        """Each row's mask, drawn on demand.

        The constraint moves past a draft only when the step asks for the mask after it, and so has accepted it.
        """
        try:
            yield constraint.mask()
            for draft in drafts:
                constraint.advance(draft)
                yield constraint.mask()
        except RequestError as error:
            self.mask_error = error.with_traceback(None)  # which would keep the logits' memory alive

    def count_drafts(self, num_drafted: int, num_accepted: int) -> None:
        for counts, depth in ((self.drafted_by_depth, num_drafted), (self.accepted_by_depth, num_accepted)):
            counts += [0] * (num_drafted - len(counts))
            for index in range(depth):
                counts[index] += 1

    def stats(self, now: float) -> Stats:
        first_token_at = self.first_token_at or now
        return Stats(
            prompt_tokens=len(self.request.prompt),
            cached_tokens=self.cached_tokens,
            drafted_tokens=sum(self.drafted_by_depth),
            accepted_tokens=sum(self.accepted_by_depth),
            drafted_by_depth=self.drafted_by_depth,
            accepted_by_depth=self.accepted_by_depth,
            preemptions=self.preemptions,
            prefill_seconds=first_token_at - (self.first_step_at or now),
            decode_seconds=now - first_token_at,
        )
