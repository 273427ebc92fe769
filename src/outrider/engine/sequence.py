"""A request on its way through the engine."""

from dataclasses import dataclass, field

from outrider.backends import Chunk
from outrider.backends.native import Sampler
from outrider.engine.request import Request
from outrider.results import Stats
from outrider.speculation.speculator import Speculating


@dataclass(eq=False)
class Sequence:
    request: Request
    sampler: Sampler
    tokens: list[int]  # the prompt, then the output
    max_length: int  # it ends at this many tokens

    slot: int | None = None  # None while it waits
    blocks: list[int] = field(default_factory=list)
    num_fed: int = 0  # the tokens that its state has seen
    num_committed: int = 0  # those of them that are in its slot; the rest wait in the verify pool
    speculating: Speculating | None = None  # from its first step in this slot

    marks: list[int] = field(default_factory=list)  # where ahead the prefix cache wants its state, in order
    commit_at: int | None = None  # a mark inside its next chunk
    num_stored: int = 0  # where the cache last gave or took its state
    is_sound: bool = True  # False once its state is not finite

    cached_tokens: int = 0
    finish_reason: str | None = None
    error: Exception | None = None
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
    def drafts(self) -> list[int]:
        return self.speculating.drafts if self.speculating else []

    @property
    def is_cancelled(self) -> bool:
        return self.request.listener.cancelled

    @property
    def is_decoding(self) -> bool:
        return self.num_unfed == 1 and len(self.tokens) > len(self.request.prompt)

    @property
    def first_logit_position(self) -> int:
        wanted = self.request.prompt_logits
        return len(self.tokens) - (1 if wanted is None else len(wanted))

    def chunk(self, num_tokens: int) -> Chunk:
        """Its next tokens, which are there to stay, and then its drafts, which may yet be dropped."""
        assert self.slot is not None
        end = self.num_fed + num_tokens
        tokens, commit_to = self.tokens[self.num_fed : end] + self.drafts, self.commit_at or end
        return Chunk(tokens, self.num_fed, self.slot, self.blocks, self.num_committed, commit_to)

    def num_logit_rows(self, chunk: Chunk) -> int:
        """How many of the chunk's last rows need logits."""
        return max(0, len(chunk.tokens) - max(self.first_logit_position - chunk.start, 0))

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
