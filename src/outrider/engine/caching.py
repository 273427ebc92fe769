"""What a sequence takes from the prefix cache, and what it leaves there."""

from bisect import insort
from collections.abc import Iterable

from outrider.backends import BLOCK_TOKENS, Batch, Chunk
from outrider.cache import Hit, PrefixCache
from outrider.cache.admission import LONGEST_GAP_TOKENS, NEAR_TOKENS, add_snapshot_position, choose_snapshot_positions
from outrider.cache.disk import Prefix
from outrider.engine.scoring import ScoreCache, choose_scoring_positions
from outrider.engine.sequence import Sequence
from outrider.prefixes import common_length
from outrider.runner import Runner
from outrider.speculation.speculator import Speculator

_WORTH_WAITING_TOKENS = 32
_WORTH_WAITING_SCORES = 6  # a scored row also runs the LM head, and a question may be short


class Caching:
    """The scheduler's and the engine's side of the prefix cache: resumes sequences, and takes their snapshots."""

    def __init__(self, cache: PrefixCache, runner: Runner, speculator: Speculator) -> None:
        self.cache, self.scores = cache, ScoreCache(cache.index.budget_blocks * BLOCK_TOKENS)
        self._runner, self._speculator = runner, speculator
        # With no snapshot to keep a hit's last hidden state, that row is run again for a drafter that needs it.
        self._rerun = int(any(drafter.needs_last_hidden for drafter in speculator.drafters) and not cache.has_snapshots)

    def find(self, sequence: Sequence) -> tuple[Hit, list[int]]:
        """A sequence's hit, and those of its blocks that it can share, because it will never write to them."""
        if sequence.scores:
            self.scores.recall(sequence.scores)
        hit = self.cache.index.find(sequence.salt, sequence.keys, self._limit(sequence))
        table = self.cache.index.tree.block_table(hit.node) if hit.node else []
        return hit, table[: max(hit.length - self._rerun, 0) // BLOCK_TOKENS]

    def follows(self, sequence: Sequence, hit: Hit, running: Iterable[Sequence]) -> bool:
        """Whether to wait for a sequence that is about to compute its prefix. That one is told to keep it."""
        for leader in (other for other in running if other.num_unfed > 1):
            length = min(_resumable(leader, sequence), len(leader.tokens) - 1)
            is_promised = sequence.scores and length in leader.snapshot_positions
            if length > max(hit.length + (0 if is_promised else _worth_waiting(sequence)), leader.num_fed):
                if not sequence.scores:
                    add_snapshot_position(leader.snapshot_positions, length)
                elif not is_promised:
                    insort(leader.snapshot_positions, length)
                return True
        return False

    def resume(self, sequence: Sequence, hit: Hit, waiting: Iterable[Sequence]) -> None:
        """Restores a sequence's hit, from memory or disk, into the slot and blocks that it has just been given."""
        assert sequence.slot is not None
        cache, tokens, length, shared_on_disk = self.cache, sequence.keys, hit.length, 0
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
        boundaries: Iterable[int] = sequence.request.boundaries
        if sequence.scores:
            followers = [n for other in waiting if (n := _resumable(sequence, other)) > length + _worth_waiting(other)]
            boundaries, branches = choose_scoring_positions(sequence.scores, length, boundaries, followers), []
        else:
            followers = [n for other in waiting if (n := _shared(sequence, other)) > length + _WORTH_WAITING_TOKENS]
            branches = [max(hit.num_shared, shared_on_disk), *followers]
        sequence.snapshot_positions = choose_snapshot_positions(len(tokens), length, boundaries, branches)

    def cut(self, sequence: Sequence, num_tokens: int) -> int:
        """How many of these tokens its next chunk may have.

        A chunk ends at a snapshot, unless it ends the prompt and the verify pool can log the rows after that.
        """
        end = sequence.num_fed + num_tokens
        inside = (
            [position for position in sequence.snapshot_positions if position < end] if self.cache.has_snapshots else []
        )
        if not inside:
            return num_tokens
        if len(inside) == 1 and end == len(sequence.tokens) and end - inside[0] <= self._runner.plan.capacity.log_rows:
            sequence.commit_at = inside[0]
            return num_tokens
        return inside[0] - sequence.num_fed

    def after_step(self, sequence: Sequence, end: int) -> None:
        """Stores the state after `end` tokens, which the drafters have seen, if a snapshot is due."""
        positions = sequence.snapshot_positions
        is_prefill = positions and not self.cache.has_snapshots
        # While it decodes, a step may go past a place, so the snapshot comes early.
        is_far = end - sequence.num_stored + self._runner.plan.capacity.max_draft_tokens >= LONGEST_GAP_TOKENS
        if is_prefill or (positions[0] <= end if positions else is_far):
            self._store(sequence, end)

    def retire(self, sequence: Sequence) -> None:
        """Stores the state of a sequence before it loses its slot: it has ended, or been cancelled or preempted."""
        self.cache.renew(sequence.salt, sequence.keys[: sequence.cached_tokens])
        least = NEAR_TOKENS if self.cache.has_snapshots and sequence.num_stored else 1
        if sequence.draft_state and sequence.num_fed - sequence.num_stored >= least:
            self._store(sequence, sequence.num_fed, is_resume_point=True)

    def _store(self, sequence: Sequence, end: int, *, is_resume_point: bool = False) -> None:
        assert sequence.slot is not None
        assert sequence.draft_state
        resume_points = [position for position in sequence.snapshot_positions if position <= end]
        sequence.snapshot_positions, sequence.num_stored = sequence.snapshot_positions[len(resume_points) :], end
        if not sequence.is_finite or not sequence.request.outputs.uses_cache:
            return
        if self.cache.has_snapshots and sequence.num_committed < end:
            self._runner.step(Batch([Chunk((), end, sequence.slot, sequence.blocks, sequence.num_committed, end)]))
            sequence.num_committed = end
        self._speculator.flush(sequence.draft_state, end)
        resume_points = [end] if self.cache.has_snapshots else resume_points + [end] * is_resume_point
        self.cache.store(Prefix(sequence.salt, sequence.keys[:end], sequence.blocks), sequence.slot, resume_points)

    def _limit(self, sequence: Sequence) -> int:
        return sequence.first_logit_position + self._rerun if sequence.request.outputs.uses_cache else 0


def _shared(a: Sequence, b: Sequence) -> int:
    may_share = a.salt == b.salt and a.request.outputs.uses_cache and b.request.outputs.uses_cache
    return common_length(a.keys, b.keys) if may_share else 0


def _resumable(leader: Sequence, follower: Sequence) -> int:
    """Where the follower could resume, once the leader has run its prompt."""
    shared = _shared(leader, follower)
    if leader.scores and follower.scores and leader.scores.top == follower.scores.top:
        return max(shared - 1, 0)  # the last row that they share scores the follower's own next token
    return min(shared, follower.first_logit_position)


def _worth_waiting(sequence: Sequence) -> int:
    return _WORTH_WAITING_SCORES if sequence.scores else _WORTH_WAITING_TOKENS
