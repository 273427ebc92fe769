"""A cache's files: written whole or not at all, bounded in size, and safe for several processes."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from outrider import host

_MODEL_FOLDER = re.compile(r"v\d+-[0-9a-f]{32}")  # a format's version, and a model's fingerprint
MEMORY_PREFIX = "memory-"  # before such a name, for the files of the memory drafter
_USAGE, _UNFINISHED = "outrider-usage", "outrider-unfinished"
_NAME_CHARS = 128  # more than the path of any file within the folder
_LOCK_SECONDS = 10
_PRUNE_TO = 0.9  # of the limit, so that the folder is seldom scanned


class File(NamedTuple):
    used_at_ns: int
    size_bytes: int
    path: str


class Folder:
    """Readers take no lock. Nothing in it but the folders of models is ever deleted."""

    def __init__(self, path: Path) -> None:
        self.path = host.with_room(path, _NAME_CHARS)
        self._usage = -1  # the locked file's descriptor
        self._has_timed_out = False  # a stopped process may hold the lock, and must not delay each queued write

    def model_folders(self) -> list[Path]:
        """Those of cached state, and those of the memory drafter."""
        found = self.path.iterdir() if self.path.exists() else ()
        named = (path for path in found if _MODEL_FOLDER.fullmatch(path.name.removeprefix(MEMORY_PREFIX)))
        return sorted(path for path in named if path.is_dir() and not path.is_symlink())

    def files(self, model_folder: Path | None = None) -> list[File]:
        files = []
        for top in [model_folder] if model_folder else self.model_folders():
            for folder, _, names in os.walk(top):
                for name in names:
                    with contextlib.suppress(FileNotFoundError):
                        status = os.lstat(path := f"{folder}{os.sep}{name}")
                        files.append(File(status.st_mtime_ns, status.st_size, path))
        return files

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Every method below needs it."""
        _make_private(self.path)
        try:
            with host.lock_file(self.path / _USAGE, 0 if self._has_timed_out else _LOCK_SECONDS) as self._usage:
                self._has_timed_out = False
                yield
        except TimeoutError:
            self._has_timed_out = True
            raise

    def drop_unfinished(self) -> bool:
        """Whether a writer had been killed."""
        try:
            (self.path / _UNFINISHED).unlink()
        except FileNotFoundError:
            return False
        return True

    def write(self, path: Path, data: bytes, used_at_ns: int, limit_bytes: int) -> bool:
        """Makes room by deleting files that were used before this one. False if that is not enough."""
        used = self._read_usage()
        if used + len(data) > limit_bytes and len(data) <= limit_bytes:
            used = self.prune(min(int(limit_bytes * _PRUNE_TO), limit_bytes - len(data)), used_at_ns)
        if used + len(data) > limit_bytes:
            return False
        self._write_usage(used + len(data))  # first, so that a kill can only make it too high
        _make_private(path.parent)
        unfinished = self.path / _UNFINISHED
        self.drop_unfinished()
        try:
            with os.fdopen(host.open_private(unfinished, is_new=True), "wb") as file:
                file.write(data)
            os.utime(unfinished, ns=(used_at_ns, used_at_ns))
            replaced_bytes = path.stat().st_size if path.is_file() else 0
            host.replace_file(unfinished, path)
            if replaced_bytes:
                self._write_usage(max(used - replaced_bytes, 0) + len(data))
        finally:
            self.drop_unfinished()
        return True

    def prune(self, limit_bytes: int, before_ns: float = float("inf")) -> int:
        """Deletes the least recently used files. Returns the bytes that are left."""
        files = sorted(self.files())
        used = sum(file.size_bytes for file in files)
        for file in files:
            if (used <= limit_bytes and limit_bytes) or file.used_at_ns >= before_ns:
                break
            if host.delete_unless_in_use(Path(file.path)):
                used -= file.size_bytes
        for model_folder in self.model_folders():
            for folder, _, names in os.walk(model_folder, topdown=False):
                with contextlib.suppress(OSError):
                    if not names:
                        Path(folder).rmdir()
        self._write_usage(used)
        return used

    def _read_usage(self) -> int:
        text = host.read_at(self._usage, 20, 0)
        return int(text) if len(text) == 20 and text.isdigit() else sum(file.size_bytes for file in self.files())

    def _write_usage(self, size_bytes: int) -> None:
        host.write_at(self._usage, b"%020d" % size_bytes, 0)


def _make_private(folder: Path) -> None:
    if not folder.is_dir():
        if folder.parent != folder:  # on Windows, the drive itself may be absent
            _make_private(folder.parent)
        folder.mkdir(0o700, exist_ok=True)
