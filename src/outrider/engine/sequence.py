"""A request on its way through the engine."""

from dataclasses import dataclass, field

from outrider.backends import Chunk
from outrider.backends.native import Sampler
from outrider.engine.request import Request
from outrider.results import Stats


@dataclass(eq=False)
class Sequence:
    request: Request
    sampler: Sampler
    tokens: list[int]  # the prompt, then the output
    max_length: int  # it ends at this many tokens

    slot: int | None = None  # None while it waits
    blocks: list[int] = field(default_factory=list)
    num_fed: int = 0  # the tokens that its state has seen
    num_settled: int = 0  # those of them that are in its slot; the rest wait in the verify pool

    preemptions: int = 0
    drafted_by_depth: list[int] = field(default_factory=list)
    accepted_by_depth: list[int] = field(default_factory=list)
    first_step_at: float | None = None
    first_token_at: float | None = None

    @property
    def num_unfed(self) -> int:
        return len(self.tokens) - self.num_fed

    @property
    def is_cancelled(self) -> bool:
        return self.request.listener.cancelled

    def chunk(self, num_tokens: int, drafts: list[int]) -> Chunk:
        """Its next tokens, which are there to stay, and then drafts, which may yet be dropped."""
        assert self.slot is not None
        end = self.num_fed + num_tokens
        return Chunk(
            self.tokens[self.num_fed : end] + drafts, self.num_fed, self.slot, self.blocks, self.num_settled, end
        )

    def count_drafts(self, num_drafted: int, num_accepted: int) -> None:
        for counts, depth in ((self.drafted_by_depth, num_drafted), (self.accepted_by_depth, num_accepted)):
            counts += [0] * (num_drafted - len(counts))
            for index in range(depth):
                counts[index] += 1

    def stats(self, now: float) -> Stats:
        first_token_at = self.first_token_at or now
        return Stats(
            prompt_tokens=len(self.request.prompt),
            cached_tokens=0,
            drafted_tokens=sum(self.drafted_by_depth),
            accepted_tokens=sum(self.accepted_by_depth),
            drafted_by_depth=self.drafted_by_depth,
            accepted_by_depth=self.accepted_by_depth,
            preemptions=self.preemptions,
            prefill_seconds=first_token_at - (self.first_step_at or now),
            decode_seconds=now - first_token_at,
        )
