"""The `memory` drafter's files in the cache folder: one for each model and salt. See docs/draft-memory.md."""

import contextlib
import logging
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from outrider.backends.draft_memory import DraftMemory
from outrider.cache.folder import MEMORY_PREFIX, Folder
from outrider.errors import BlobError
from outrider.speculation.drafter import DiskSpace
from outrider.state.frames import frame, unframe

_VERSION = 1
_TAG = b"DRFT"
_UNSALTED = "unsalted"
_LIMIT_SHARE = 16  # a file takes at most a 16th of the folder's limit, so that it does not crowd out prompts
_MOST_UNWRITTEN = 4  # copies, which would pile up before a stalled disk


class MemoryFiles:
    """Reads a salt's file when that salt first comes, and writes it on a thread that no request waits for.

    Whatever goes wrong costs one warning of each kind, and drafts that start cold.
    """

    def __init__(self, disk: DiskSpace, fingerprint: bytes, warned: set[str]) -> None:
        self._folder, self._limit_bytes = Folder(disk.path), disk.limit_bytes
        self._own_folder = self._folder.path / f"{MEMORY_PREFIX}v{_VERSION}-{fingerprint.hex()}"
        self._writer = ThreadPoolExecutor(1, "outrider-draft-memory")
        self._unwritten: deque[tuple[str, bytes]] = deque()  # each salt with its records, in the writer's order
        self._warned = warned  # shared with the prefix cache, so that a full disk is named once

    @property
    def is_writing(self) -> bool:
        return bool(self._unwritten)

    def load(self, salt_key: str, memory: DraftMemory) -> None:
        """Fills an empty memory, if there is a file for it."""
        if (records := dict(self._unwritten.copy()).get(salt_key)) is not None:
            memory.load(records)
            return
        path = self._path(salt_key)
        try:
            _, sections = unframe(path.read_bytes(), _TAG)
            if len(sections) != 2 or sections[0] != _label(path):
                raise BlobError("It was written under another name.")
            memory.load(bytes(sections[1]))
        except FileNotFoundError:
            pass
        except (OSError, MemoryError, BlobError, ValueError) as error:
            self._warn("memory", f"cannot use {path}, so drafts start cold. {error}")
            with contextlib.suppress(OSError):
                path.unlink()

    def save(self, salt_key: str, memory: DraftMemory) -> None:
        """Takes a copy of the memory, and writes that in the background, unless the disk is far behind."""
        if len(self._unwritten) >= _MOST_UNWRITTEN:
            return
        self._unwritten.append((salt_key, memory.save(self._limit_bytes // _LIMIT_SHARE)))
        try:
            self._writer.submit(self._write_oldest)
        except RuntimeError:  # the writer was stopped, or Python is exiting
            self._writer.shutdown()
            self._write_oldest()

    def stop_writer(self) -> None:
        """Waits until all is written. From then on, `save` waits for its file."""
        self._writer.shutdown()

    def _path(self, salt_key: str) -> Path:
        return self._own_folder / (salt_key or _UNSALTED)

    def _write_oldest(self) -> None:
        salt_key, records = self._unwritten[0]
        path = self._path(salt_key)
        try:
            with self._folder.locked():
                self._folder.write(path, frame(_TAG, [_label(path), records]), time.time_ns(), self._limit_bytes)
        except (OSError, MemoryError) as error:
            self._warn("write", f"cannot be written, so what it learns ends with this process: {error}")
        finally:
            self._unwritten.popleft()

    def _warn(self, kind: str, problem: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            logging.getLogger("outrider").warning("The draft memory in %s %s", self._folder.path, problem)


def _label(path: Path) -> bytes:
    return f"{path.parent.name}/{path.name}".encode()
