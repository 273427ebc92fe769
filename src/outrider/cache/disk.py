"""The disk tier. A file is named by a hash of the tokens that lead to it, so equal prefixes share their files.

A block's file has its K and V. A resume point is a length at which a sequence can start. Its file has the rows after
the last whole block, and any snapshot there.
"""

import contextlib
import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from hashlib import blake2b
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np

from outrider import host
from outrider.backends import BLOCK_TOKENS, Bytes
from outrider.cache.folder import MEMORY_PREFIX, Folder
from outrider.cache.storage import Storage
from outrider.errors import BlobError
from outrider.runner import ModelState
from outrider.state.frames import frame, unframe

_VERSION = 1
_TAG = b"FILE"
_LAST_ID = (1 << 32) - 1


class Prefix(NamedTuple):
    """A sequence's first tokens, and the blocks that hold their K and V."""

    salt: str
    tokens: list[int]
    blocks: Sequence[int]


class _Names:
    """The names of one prefix's files, within a model's folder."""

    def __init__(self, salt: str, tokens: list[int]) -> None:
        # An image's first token is a key that is too wide for an id.
        has_images = max(tokens, default=0) > _LAST_ID
        self._images = {at: key for at, key in enumerate(tokens) if key > _LAST_ID} if has_images else {}
        self._ids = np.array([min(token, _LAST_ID) for token in tokens] if self._images else tokens, "<u4")
        self._keys = [blake2b(salt.encode(errors="surrogatepass"), digest_size=20).digest()]  # after each block
        for end in range(BLOCK_TOKENS, len(tokens) + 1, BLOCK_TOKENS):
            self._keys.append(self._key(end // BLOCK_TOKENS - 1, end))

    def block(self, index: int) -> str:
        return f"blocks/{self._keys[index + 1].hex()}"

    def resume_points_after(self, num_blocks: int) -> str:
        return f"points/{self._keys[num_blocks].hex()}"

    def resume_point(self, length: int) -> str:
        return f"{self.resume_points_after(length // BLOCK_TOKENS)}/{self._key(length // BLOCK_TOKENS, length).hex()}"

    def _key(self, num_blocks: int, end: int) -> bytes:
        places = range(num_blocks * BLOCK_TOKENS, end)
        digest = blake2b(self._keys[num_blocks] + self._ids[places.start : end].tobytes(), digest_size=20)
        for at in filter(self._images.__contains__, places if self._images else ()):
            digest.update(hex(self._images[at]).encode())
        return digest.digest()


class DiskTier:
    """The prefix cache's files: read when a sequence starts, and written on a thread of their own.

    Whatever goes wrong is a miss, with one warning of each kind.
    """

    def __init__(
        self, path: Path, limit_bytes: int, storage: Storage, warned: set[str], *, needs_drafts: bool = True
    ) -> None:
        """Unless it `needs_drafts`, the target's files alone are a hit, and the drafters get zeros.

        `warned` has the kinds of warning that have been given of this folder. Others who write there share it.
        """
        self._needed = storage.states if needs_drafts else storage.states[:1]
        self._folder, self._limit_bytes, self._storage = Folder(path), limit_bytes, storage
        self._model_folders = {
            state: self._folder.path / f"v{_VERSION}-{state.fingerprint.hex()}" for state in storage.states
        }
        self._warned = warned
        self._writer = ThreadPoolExecutor(1, "outrider-disk")
        self._submit(self._look_around)

    def close(self) -> None:
        """Waits until all is written."""
        self._writer.shutdown()

    def load(self, prefix: Prefix, start: int, slot: int) -> tuple[int, int]:
        """Extends the state of the first `start` tokens, in these blocks and this slot.

        Returns its new length, and how many tokens an earlier sequence had too, in whole blocks.
        """
        names, first = _Names(prefix.salt, prefix.tokens), start // BLOCK_TOKENS
        end = first
        while end < len(prefix.tokens) // BLOCK_TOKENS and self._exists(names.block(end)):
            end += 1
        loaded = first
        for length in self._lengths(names, start, min(len(prefix.tokens), (end + 1) * BLOCK_TOKENS - 1)):
            if length // BLOCK_TOKENS > end:
                continue
            self._read_ahead([*map(names.block, range(loaded, length // BLOCK_TOKENS)), names.resume_point(length)])
            while loaded < length // BLOCK_TOKENS and self._load_file(names.block(loaded), prefix.blocks[loaded]):
                loaded += 1
            if loaded < length // BLOCK_TOKENS:
                end = loaded
            elif not self._needs_resume_point(length) or self._load_resume_point(
                names.resume_point(length), prefix, length, slot
            ):
                return length, end * BLOCK_TOKENS
        return start, end * BLOCK_TOKENS

    def save(
        self, prefix: Prefix, resume_points: Sequence[int], snapshot: Sequence[int], *, target_only: bool
    ) -> Future[None] | None:
        """Writes a prefix's files, in the background.

        The blocks must stay as they are until it is done. A `snapshot` is that of the one resume point.
        """
        states = self._storage.states[:1] if target_only else self._storage.states
        return self._submit(partial(self._save, prefix, resume_points, snapshot, states))

    def _needs_resume_point(self, length: int) -> bool:
        return bool(self._storage.snapshot_blocks or length % BLOCK_TOKENS)

    def _lengths(self, names: _Names, start: int, most: int) -> Iterator[int]:
        """The lengths beyond `start` that the files offer, the longest first."""
        model_folder = self._model_folders[self._storage.states[0]]
        for index in range(most // BLOCK_TOKENS, start // BLOCK_TOKENS - 1, -1):
            has_any = os.access(model_folder / names.resume_points_after(index), os.F_OK)
            first = index * BLOCK_TOKENS
            for length in range(min(most, first + BLOCK_TOKENS - 1), max(first - 1, start), -1):
                if not self._needs_resume_point(length) or (has_any and self._exists(names.resume_point(length))):
                    yield length

    def _exists(self, name: str) -> bool:
        return all(os.access(self._model_folders[state] / name, os.F_OK) for state in self._needed)

    def _read_ahead(self, names: Sequence[str]) -> None:
        """Lets the disk work on all these files at once."""
        for name, model_folder in product(names, self._model_folders.values()):
            host.read_ahead(model_folder / name)

    def _load_resume_point(self, name: str, prefix: Prefix, length: int, slot: int) -> bool:
        snapshots: list[Bytes] = []
        if not self._load_file(name, prefix.blocks[(length - 1) // BLOCK_TOKENS], length, snapshots):
            return False
        self._storage.copy_bytes(snapshots, self._storage.slot(slot))
        return True

    def _load_file(self, name: str, block: int, length: int = 0, snapshots: list[Bytes] | None = None) -> bool:
        """Reads a whole block, or with `snapshots` to add to, the resume point at this length."""
        num_rows = BLOCK_TOKENS if snapshots is None else length % BLOCK_TOKENS
        for state, model_folder in self._model_folders.items():
            path = model_folder / name
            if state not in self._needed and not os.access(path, os.F_OK):
                self._storage.clear(state, [block] * bool(num_rows))
                if snapshots is not None:
                    snapshots.append(np.zeros(state.snapshot_bytes, np.uint8))
                continue
            try:
                _, sections = unframe(path.read_bytes(), _TAG)
                if not sections or sections[0] != _label(path, model_folder):
                    raise BlobError("It was written under another name.")
                state.write_kv([block], num_rows, sections[1 : 1 + state.num_kv_sections])
                if snapshots is not None:
                    snapshots.append(state.snapshot_from_sections(sections[1 + state.num_kv_sections :], length))
            except FileNotFoundError:  # another process has pruned it
                return False
            except (OSError, BlobError) as error:
                self._warn("read", f"cannot use {path}, so that part of a prompt is computed again. {error}")
                with contextlib.suppress(OSError):
                    path.unlink()
                return False
        return True

    def _save(
        self, prefix: Prefix, resume_points: Sequence[int], snapshot: Sequence[int], states: Sequence[ModelState]
    ) -> None:
        names, now = _Names(prefix.salt, prefix.tokens), time.time_ns()
        files = [(names.block(index), index, 0) for index in range(len(prefix.tokens) // BLOCK_TOKENS)]
        lengths = filter(self._needs_resume_point, resume_points)
        files += [(names.resume_point(n), (n - 1) // BLOCK_TOKENS, n) for n in lengths]
        snapshots = cache(lambda: self._storage.read_snapshot(snapshot))
        with self._folder.locked():
            # A file counts as used just before the one that it depends on, so that prefixes are pruned from their ends.
            for depth, (name, index, length) in enumerate(files):  # only a resume point has a length
                num_rows = length % BLOCK_TOKENS if length else BLOCK_TOKENS
                for number, state in enumerate(states):
                    path, used_at = self._model_folders[state] / name, now - 1000 * depth
                    if path.exists():
                        os.utime(path, ns=(used_at, used_at))
                        continue
                    sections = [
                        _label(path, self._model_folders[state]),
                        *state.read_kv([prefix.blocks[index]], num_rows),
                    ]
                    if length:
                        sections += state.snapshot_to_sections(snapshots()[number], length)
                    if not self._folder.write(path, frame(_TAG, sections), used_at, self._limit_bytes):
                        return

    def _look_around(self) -> None:
        with self._folder.locked():
            found = [path for path in self._folder.model_folders() if not path.name.startswith(MEMORY_PREFIX)]
            if self._folder.drop_unfinished():
                self._warn("read", "had a file that was left half written, which is now deleted.")
            elif found and (absent := [state for state in self._needed if self._model_folders[state] not in found]):
                problem = "was written for another model, format, drafter, kernel set or system, so it starts cold."
                self._warn("other", problem + next(filter(None, (state.mismatch_advice for state in absent)), ""))
            self._folder.prune(self._limit_bytes)

    def _submit(self, job: Callable[[], None]) -> Future[None] | None:
        def guarded() -> None:
            try:
                job()
            except (OSError, MemoryError) as error:
                self._warn("write", f"cannot be written, so new prompts are cached in memory only: {error}")

        try:
            return self._writer.submit(guarded)
        except RuntimeError:  # Python is exiting, and starts no more jobs
            return None

    def _warn(self, kind: str, problem: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            logging.getLogger("outrider").warning("The disk cache in %s %s", self._folder.path, problem)


def _label(path: Path, model_folder: Path) -> bytes:
    return path.relative_to(model_folder.parent).as_posix().encode()
