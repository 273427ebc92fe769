"""What a sequence takes from the prefix cache, and what it leaves there."""

from collections.abc import Iterable

from outrider.backends import BLOCK_TOKENS, Batch, Chunk
from outrider.cache import Hit, PrefixCache
from outrider.cache.admission import LONGEST_GAP_TOKENS, NEAR_TOKENS, add_mark, choose_marks
from outrider.cache.disk import Prefix
from outrider.engine.sequence import Sequence
from outrider.prefixes import common_length
from outrider.runner import Runner
from outrider.speculation.speculator import Speculator

_WORTH_WAITING_TOKENS = 32


class Caching:
    def __init__(self, cache: PrefixCache, runner: Runner, speculator: Speculator) -> None:
        self.cache = cache
        self._runner, self._speculator = runner, speculator
        # With no snapshot to keep a hit's last hidden state, that row is run again for a drafter that needs it.
        self._rerun = int(any(drafter.needs_last_hidden for drafter in speculator.drafters) and not cache.has_snapshots)

    def find(self, sequence: Sequence) -> tuple[Hit, list[int]]:
        """Also the blocks that it can share, because it will never write to them."""
        hit = self.cache.index.find(sequence.salt, sequence.tokens, self._limit(sequence))
        table = self.cache.index.tree.block_table(hit.node) if hit.node else []
        return hit, table[: max(hit.length - self._rerun, 0) // BLOCK_TOKENS]

    def follows(self, sequence: Sequence, hit: Hit, running: Iterable[Sequence]) -> bool:
        """Whether to wait for a sequence that is about to compute its prefix. That one is told to keep it."""
        for leader in (other for other in running if other.num_unfed > 1):
            length = min(_shared(leader, sequence), sequence.first_logit_position, len(leader.tokens) - 1)
            if length > max(hit.length + _WORTH_WAITING_TOKENS, leader.num_fed):
                add_mark(leader.marks, length)
                return True
        return False

    def resume(self, sequence: Sequence, hit: Hit, waiting: Iterable[Sequence]) -> None:
        """It has just been given its slot and blocks."""
        assert sequence.slot is not None
        cache, tokens, length, shared_on_disk = self.cache, sequence.tokens, hit.length, 0
        cache.restore(hit, sequence.blocks, sequence.slot)
        if cache.disk and self._limit(sequence) - length > NEAR_TOKENS:
            prefix = Prefix(sequence.salt, tokens[: self._limit(sequence)], sequence.blocks)
            length, shared_on_disk = cache.disk.load(prefix, length, sequence.slot)
            if length > hit.length:
                cache.store(prefix._replace(tokens=tokens[:length]), sequence.slot, [length])
        sequence.num_stored = length
        sequence.num_fed = sequence.num_committed = length = max(length - self._rerun, 0)
        if not sequence.preemptions:
            sequence.cached_tokens = length
        followers = [n for other in waiting if (n := _shared(sequence, other)) > length + _WORTH_WAITING_TOKENS]
        branches = [max(hit.num_shared, shared_on_disk), *followers]
        sequence.marks = choose_marks(len(tokens), length, sequence.request.boundaries, branches)

    def cut(self, sequence: Sequence, num_tokens: int) -> int:
        """A chunk ends at a snapshot, unless it ends the prompt and the verify pool can log the rows after that."""
        end = sequence.num_fed + num_tokens
        inside = [mark for mark in sequence.marks if mark < end] if self.cache.has_snapshots else []
        if not inside:
            return num_tokens
        if len(inside) == 1 and end == len(sequence.tokens) and end - inside[0] <= self._runner.plan.capacity.log_rows:
            sequence.commit_at = inside[0]
            return num_tokens
        return inside[0] - sequence.num_fed

    def after_step(self, sequence: Sequence, end: int) -> None:
        """The drafters have seen `end` tokens."""
        is_prefill = sequence.marks and not self.cache.has_snapshots
        # While it decodes, a step may go past a place, so the snapshot comes early.
        is_far = end - sequence.num_stored + self._runner.plan.capacity.max_draft_tokens >= LONGEST_GAP_TOKENS
        if is_prefill or (sequence.marks[0] <= end if sequence.marks else is_far):
            self._store(sequence, end)

    def retire(self, sequence: Sequence) -> None:
        """It is about to lose its slot: it has ended, or been cancelled or preempted."""
        self.cache.renew(sequence.salt, sequence.tokens[: sequence.cached_tokens])
        least = NEAR_TOKENS if self.cache.has_snapshots and sequence.num_stored else 1
        if sequence.draft_state and sequence.num_fed - sequence.num_stored >= least:
            self._store(sequence, sequence.num_fed, is_point=True)

    def _store(self, sequence: Sequence, end: int, *, is_point: bool = False) -> None:
        assert sequence.slot is not None
        assert sequence.draft_state
        points = [mark for mark in sequence.marks if mark <= end]
        sequence.marks, sequence.num_stored = sequence.marks[len(points) :], end
        if not sequence.is_finite:
            return
        if self.cache.has_snapshots and sequence.num_committed < end:
            self._runner.step(Batch([Chunk((), end, sequence.slot, sequence.blocks, sequence.num_committed, end)]))
            sequence.num_committed = end
        self._speculator.flush(sequence.draft_state, end)
        points = [end] if self.cache.has_snapshots else points + [end] * is_point
        self.cache.store(Prefix(sequence.salt, sequence.tokens[:end], sequence.blocks), sequence.slot, points)

    def _limit(self, sequence: Sequence) -> int:
        return sequence.first_logit_position + self._rerun


def _shared(a: Sequence, b: Sequence) -> int:
    return common_length(a.tokens, b.tokens) if a.salt == b.salt else 0
