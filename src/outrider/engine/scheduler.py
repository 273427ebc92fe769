"""Decides which rows each step runs. It touches no tensor and no clock."""

from collections import Counter, deque
from itertools import islice

from outrider.cache import Hit
from outrider.engine.caching import Caching
from outrider.engine.images import PlacedImage
from outrider.engine.sequence import Sequence
from outrider.runner import Capacity
from outrider.state.allocator import Allocator

_LOOK_AHEAD = 32  # waiting prompts that a new one is compared with
_BESIDE_PROMPT, _BESIDE_DECODE = 8, 2  # a long prompt's chunk is divided by these, beside a short one or a reply


class Scheduler:
    """Gives sequences their slots and blocks, in order of arrival, and shares each step's rows between them.

    When blocks run out, the youngest sequence gives its up, and resumes later. Running sequences have `kv_blocks`
    between them, whatever the cache holds. That is at least one full context, so the oldest always moves on.
    """

    def __init__(self, capacity: Capacity, block_size_tokens: int, caching: Caching | None = None) -> None:
        self.slots = Allocator(capacity.max_seqs)
        self.blocks = caching.cache.allocator if caching else Allocator(capacity.kv_blocks)
        self.running: list[Sequence] = []  # the oldest first
        self.waiting: deque[Sequence] = deque()
        self._users: Counter[int] = Counter()  # by block: the running sequences that have it
        self._capacity, self._caching = capacity, caching
        self._block_size_tokens = block_size_tokens
        self.long_chunk = capacity.prefill_chunk  # the most tokens that a long prompt feeds in a step
        self._viewer: tuple[Sequence, PlacedImage] | None = None

    @property
    def num_free_blocks(self) -> int:
        return self._capacity.kv_blocks - len(self._users)

    @property
    def viewer(self) -> Sequence | None:
        """The one sequence whose images may be encoded and fed. It is so until it is past the one it was chosen for.

        So no encoding is begun twice, only one image's embeddings need be kept, and only one chunk grows to an image's
        end.
        """
        return self._viewer[0] if self._viewer and self._viewer[0].next_image is self._viewer[1] else None

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence.slot is None:
            self.waiting.remove(sequence)
        else:
            self._release(sequence)

    def schedule(self) -> list[tuple[Sequence, int]]:
        """Each sequence of the next step, with how many of its tokens to feed. Each has the blocks that they need."""
        for sequence in [sequence for sequence in self.running if sequence.is_cancelled]:
            self._release(sequence)
        for sequence in list(self.running):
            while sequence.slot is not None and not self._grow(sequence, len(sequence.tokens)):
                self._preempt(self.running[-1])
        if self.waiting:
            self._admit()
        chunks = self._share_prefill()
        return [(sequence, size) for sequence in self.running if (size := chunks.get(sequence, 1))]

    def make_room_for_drafts(self, sequence: Sequence) -> int:
        """How many drafts it may have. They get free blocks only, and none goes where the last token will."""
        length = len(sequence.tokens)
        most = (len(sequence.blocks) + self.num_free_blocks) * self._block_size_tokens
        end = min(length + self._capacity.max_draft_tokens, sequence.max_length - 1, most)
        self._grow(sequence, end)
        return end - length

    def drop_spare_blocks(self, sequence: Sequence) -> None:
        if len(sequence.blocks) > (needed := self._num_blocks(len(sequence.tokens))):
            self._shrink(sequence, needed)

    def _share_prefill(self) -> dict[Sequence, int]:
        """Divides a step's prompt tokens between callers, and gives a caller's to its prompts in order.

        The caller with the least left to feed goes first, but leaves half for the oldest, which so never starves.
        """
        prefills = [sequence for sequence in self.running if sequence.num_unfed > 1]
        if not prefills:
            if not self.viewer:
                self._viewer = None  # which would keep an ended request's image in memory
            return {}
        unfed: Counter[object] = Counter()  # by caller
        for sequence in prefills:
            unfed[sequence.caller] += sequence.num_unfed
        left, long_left = self._capacity.prefill_chunk, self._long_tokens(unfed)
        kept, long_kept = left // 2, long_left // 2
        chunks, viewer = {}, self.viewer or self._choose_viewer(prefills)
        for sequence in sorted(prefills, key=lambda sequence: unfed[sequence.caller]):
            if sequence is prefills[0]:
                kept = long_kept = 0
            is_long = unfed[sequence.caller] > self.long_chunk
            size = min(sequence.num_unfed, left - kept, long_left - long_kept if is_long else left)
            if images := sequence.request.images:
                size = images.round_down(sequence.num_fed, size, takes_encoded=sequence is viewer)
            size = self._caching.cut(sequence, size) if self._caching else size
            chunks[sequence] = images.round_up(sequence.num_fed, size) if images else size
            left -= size
            long_left -= size * is_long
        return chunks

    def _choose_viewer(self, prefills: list[Sequence]) -> Sequence | None:
        """A sequence that is inside an image, or else the oldest near one."""
        images = {each: image for each in prefills if (image := each.next_image)}
        distances = {each: image.span.start - each.num_fed for each, image in images.items()}
        near = (sequence for sequence, distance in distances.items() if distance < self._capacity.prefill_chunk)
        chosen = min(near, key=lambda sequence: distances[sequence] >= 0, default=None)
        self._viewer = (chosen, images[chosen]) if chosen else None
        return chosen

    def _long_tokens(self, unfed: Counter[object]) -> int:
        """How many tokens the step takes from callers whose prompts need several steps.

        Every sequence waits for the whole step, so they are fewer while another caller is getting its tokens.
        """
        if self.waiting and not self.slots.num_free:  # a queue is served best by full steps
            return self._capacity.prefill_chunk
        others = [unfed[sequence.caller] for sequence in self.running if unfed[sequence.caller] <= self.long_chunk]
        if not others:
            return self.long_chunk
        return max(self.long_chunk // (_BESIDE_PROMPT if any(others) else _BESIDE_DECODE), 1)

    def _admit(self) -> None:
        """Starts the waiting sequences that fit.

        One that waits for another's prefix keeps its claim to a slot, and lets those behind it pass.
        """
        index = 0
        while index < min(len(self.waiting), self.slots.num_free):
            sequence = self.waiting[index]
            if sequence.is_cancelled:
                del self.waiting[index]
                continue
            hit, shared = self._caching.find(sequence) if self._caching else (Hit(), [])
            if self._caching and self._caching.follows(sequence, hit, self.running):
                index += 1
                continue
            if self._num_blocks(len(sequence.tokens)) - sum(b in self._users for b in shared) > self.num_free_blocks:
                return
            del self.waiting[index]
            self.blocks.retain(shared)
            self._users.update(shared)
            sequence.slot, sequence.blocks = self.slots.take(), shared
            self.running.append(sequence)
            self._grow(sequence, len(sequence.tokens))
            if self._caching:
                self._caching.resume(sequence, hit, islice(self.waiting, _LOOK_AHEAD))

    def _num_blocks(self, num_tokens: int) -> int:
        return -(-num_tokens // self._block_size_tokens)

    def _grow(self, sequence: Sequence, num_tokens: int) -> bool:
        """Gives it blocks for this many tokens, or none."""
        missing = self._num_blocks(num_tokens) - len(sequence.blocks)
        if missing <= 0:
            return True
        if missing > self.num_free_blocks:
            return False
        for _ in range(missing):
            sequence.blocks.append(self.blocks.take())
            self._users[sequence.blocks[-1]] = 1
        return True

    def _shrink(self, sequence: Sequence, num_blocks: int) -> None:
        for block in sequence.blocks[num_blocks:]:
            self._users[block] -= 1
            if not self._users[block]:
                del self._users[block]
        self.blocks.release(sequence.blocks[num_blocks:])
        del sequence.blocks[num_blocks:]

    def _preempt(self, sequence: Sequence) -> None:
        self._release(sequence)
        sequence.preemptions += 1
        self.waiting.appendleft(sequence)

    def _release(self, sequence: Sequence) -> None:
        assert sequence.slot is not None
        if self._caching and not sequence.error:
            self._caching.retire(sequence)
        self.running.remove(sequence)
        if self._viewer and self._viewer[0] is sequence:
            self._viewer = None
        self.slots.release([sequence.slot])
        self._shrink(sequence, 0)
        sequence.slot, sequence.draft_state, sequence.num_fed, sequence.num_committed = None, None, 0, 0
