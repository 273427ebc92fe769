"""Drafts from what the target said, and nearly said, after like contexts in earlier requests."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from outrider.backends import Bytes
from outrider.backends.draft_memory import DraftMemory, Trail, start_trail
from outrider.errors import OptionError
from outrider.host import reserve
from outrider.runner import ModelState, RunnerPlan
from outrider.sampling import SamplingParams
from outrider.sizes import format_size
from outrider.speculation.drafter import DiskSpace, Drafter, DrafterOptions, DrafterSpec, Parts, Setup
from outrider.speculation.drafters.memory_files import MemoryFiles
from outrider.speculation.proposer import Context, Draft
from outrider.state.plan import PlanItem

_DEFAULT_BYTES, _LEAST_BYTES = 128 << 20, 1 << 20
# Shares are fixed, so that no salt can take room from another, however much it writes.
_SHARES, _UNSALTED_SHARES = 32, 8
MOST_SALTS = _SHARES - _UNSALTED_SHARES
_SAVE_SECONDS = 120
_LEAST_CHANCE = 0.02  # of a draft, where rows seem free or the depth is fixed
_UNDERRATING = 0.75  # it offers guesses a little below the price, so that the controller can find them better


@dataclass(frozen=True)
class MemorySpec(DrafterSpec):
    """Chosen by `auto` wherever the prefix cache is on, as both carry something from one request to the next.

    But not at a fixed depth, which promises drafts that do not depend on batch mates.
    """

    mode = "memory"
    label = "memory"
    lives_on_spare = True

    size_bytes: int
    is_size_given: bool
    disk: DiskSpace | None

    @classmethod
    def check(cls, options: DrafterOptions) -> None:
        size_bytes = options.draft_memory
        if size_bytes == 0 and options.speculate == cls.mode:
            raise OptionError("speculate is memory, but draft_memory is 0.")
        if size_bytes and options.speculate not in ("auto", "off", cls.mode):
            raise OptionError("A draft_memory is given, so speculate must be auto or memory.")
        if size_bytes and size_bytes < _LEAST_BYTES:
            raise OptionError(f"draft_memory must be 0, or at least {format_size(_LEAST_BYTES)}, not {size_bytes} B.")

    @classmethod
    def choose(cls, setup: Setup) -> Self | None:
        if setup.speculate not in ("auto", cls.mode) or setup.draft_memory == 0:
            return None
        least_bytes = setup.draft_memory or _LEAST_BYTES * (setup.speculate == cls.mode)
        return cls(least_bytes, bool(setup.draft_memory), setup.disk) if least_bytes or setup.may_remember else None

    @property
    def wanted_spare_bytes(self) -> int:
        return 0 if self.is_size_given else _DEFAULT_BYTES - self.size_bytes

    def with_spare(self, spare_bytes: int) -> Self | None:
        size_bytes = self.size_bytes + spare_bytes
        return replace(self, size_bytes=size_bytes) if size_bytes >= _LEAST_BYTES else None

    def plan(self, target: RunnerPlan) -> list[PlanItem]:
        salted, unsalted = (DraftMemory.capacity(_share_bytes(self.size_bytes) * n) for n in (1, _UNSALTED_SHARES))
        detail = f"{unsalted:,} contexts, and {salted:,} for each of {MOST_SALTS} salts"
        return [PlanItem("draft_memory", self.size_bytes, detail)]

    def build(self, parts: Parts) -> Drafter:
        files = MemoryFiles(self.disk, ModelState(parts.target).fingerprint, parts.warned) if self.disk else None
        return MemoryDrafter(self.size_bytes, parts.num_tokens, files)


@dataclass(eq=False)
class _Share:
    """One salt's part of the memory."""

    salt_key: str
    pages: Bytes
    memory: DraftMemory | None  # None once it has given way to another salt's
    is_saved: bool = True
    saved_at: float = field(default_factory=time.monotonic)


@dataclass(eq=False)
class _Progress:
    """How far the memory has followed one sequence. It starts at the first pick, so scoring a prompt leaves nothing."""

    num_learnt: int
    share: _Share | None = None
    trail: Trail | None = None


class MemoryDrafter(Drafter):
    """Keeps a native `DraftMemory` for each salt, teaches it every row that a step samples, and guesses from it."""

    is_lookup = True
    is_calibrated = True
    continues_drafts = True
    learns = True
    needs_outcomes = False
    reads_hidden = False

    def __init__(self, size_bytes: int, num_tokens: int, files: MemoryFiles | None = None) -> None:
        self._num_tokens, self._files = num_tokens, files
        shares = reserve(size_bytes)[: _share_bytes(size_bytes) * _SHARES].reshape(_SHARES, -1)
        self._unsalted_pages, self._free_pages = shares[:_UNSALTED_SHARES].reshape(-1), list(shares[_UNSALTED_SHARES:])
        self._shares: dict[str, _Share] = {}  # the least lately used first

    def new_state(self, context: Context) -> _Progress:
        return _Progress(len(context.tokens))

    def propose(self, drafts: Sequence[Draft]) -> None:
        for draft in drafts:
            progress: _Progress = draft.context.state
            if progress.trail and progress.share and (memory := progress.share.memory):
                least_chance = max(draft._least_chance * _UNDERRATING, _LEAST_CHANCE)
                for token, chance in memory.guess(progress.trail, draft.tokens, draft._room, least_chance):
                    draft._add(token, chance)

    def learn(self, context: Context, drafts: Sequence[int], rivals: Sequence[bytes]) -> None:
        progress: _Progress = context.state
        if not (picks := context.tokens[progress.num_learnt :]):
            return
        share = progress.share = progress.share or self._open(context._handle.salt_key)
        if share.memory:
            params = context._handle.params or SamplingParams()
            progress.trail = progress.trail or start_trail(share.memory, context.tokens, progress.num_learnt, params)
            share.memory.learn(progress.trail, picks, drafts, rivals)
            share.is_saved = False
            self._shares[share.salt_key] = self._shares.pop(share.salt_key)
            if self._files and time.monotonic() - share.saved_at > _SAVE_SECONDS and not self._files.is_writing:
                self._save(share)
        progress.num_learnt = len(context.tokens)

    def close(self) -> None:
        if self._files:
            self._files.stop_writer()
        for share in self._shares.values():
            self._save(share)

    def _open(self, salt_key: str) -> _Share:
        if salt_key not in self._shares:
            if salt_key and not self._free_pages:
                oldest = self._shares.pop(next(filter(None, self._shares)))
                self._save(oldest)
                oldest.memory = None
                oldest.pages.fill(0)
                self._free_pages.append(oldest.pages)
            pages = self._free_pages.pop() if salt_key else self._unsalted_pages
            memory = DraftMemory(pages, self._num_tokens)
            if self._files:
                self._files.load(salt_key, memory)
            self._shares[salt_key] = _Share(salt_key, pages, memory)
        return self._shares[salt_key]

    def _save(self, share: _Share) -> None:
        if self._files and share.memory and not share.is_saved:
            self._files.save(share.salt_key, share.memory)
            share.is_saved, share.saved_at = True, time.monotonic()


def _share_bytes(size_bytes: int) -> int:
    return size_bytes // _SHARES // 64 * 64  # whole cache lines
