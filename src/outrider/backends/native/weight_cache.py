"""Keeps packed weights on disk and maps them, so that a second start is quick and processes share pages.

An entry is the packed bytes, then a tag with the format's version, then a checksum of the key and those bytes. It is
renamed into place and never written again, so evicting or replacing it cannot disturb a process that has it mapped.
"""

import contextlib
import errno
import logging
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import xxhash

from outrider import host
from outrider.backends import Bytes
from outrider.sizes import parse_size

LEAST_BYTES = 64 << 20  # smaller models pack in a moment
_FOLDER_VARIABLE, _LIMIT_VARIABLE = "OUTRIDER_WEIGHT_CACHE", "OUTRIDER_WEIGHT_CACHE_LIMIT"
_DEFAULT_LIMIT = "20GiB"
_TAG = b"outrider weights 1\n"
_TRAILER_BYTES = len(_TAG) + 16
_OUR_FILE = re.compile(r"[0-9a-f]{32}\.(weights|\w+\.partial)")
_READ_BYTES = 256 << 10
_LOCKED = "locked_"  # in the name of a partial file whose writer locks it, which the first release did not
_ABANDONED_SECONDS = 3600
_SPARE_DISK_BYTES = 256 << 20


@dataclass(frozen=True)
class WeightCache:
    folder: Path
    limit_bytes: int

    @classmethod
    def from_environment(cls) -> Self | None:
        """None if it is turned off, or there is no home to keep it in."""
        setting, base = os.environ.get(_FOLDER_VARIABLE), os.environ.get("XDG_CACHE_HOME", "")
        if setting and setting.lower() in ("off", "0"):
            return None
        limit_bytes = parse_size(_LIMIT_VARIABLE, os.environ.get(_LIMIT_VARIABLE) or _DEFAULT_LIMIT, 0)
        default = Path(base if base.startswith("/") else "~/.cache", "outrider", "weights")
        try:
            return cls(Path(setting or default).expanduser(), limit_bytes)
        except RuntimeError:
            return None

    def fetch(self, key: bytes, size_bytes: int, pack: Callable[[], Bytes]) -> Bytes:
        """What `pack` returns, which must follow from `key` alone. A fault of the cache costs one warning."""
        self._drop_abandoned()
        if not LEAST_BYTES <= size_bytes <= self.limit_bytes - _TRAILER_BYTES:
            return pack()
        path = self.folder / f"{xxhash.xxh3_128_hexdigest(key)}.weights"
        problem = None
        try:
            return _map(path, size_bytes)
        except FileNotFoundError:
            pass
        except OSError as error:
            problem = f"Cannot use the cached weights {path}: {error.strerror}. They were packed again."
            with contextlib.suppress(OSError):
                path.unlink()
        memory = pack()
        try:
            self._add(path, memory)
            # Until the mapping is read it takes no room, so the two copies are never resident together.
            memory = _map(path, size_bytes)
        except OSError as error:
            problem = (
                f"Cannot cache the packed weights in {self.folder}: {error.strerror}. "
                f"Set {_FOLDER_VARIABLE} to another folder, or to off."
            )
        if problem:
            logging.getLogger(__name__).warning("%s", problem)
        return memory

    def _add(self, path: Path, memory: Bytes) -> None:
        """If another process gets there first its entry stays, so that both map the same pages."""
        if path.exists():
            return
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        self._evict(self.limit_bytes - memory.size - _TRAILER_BYTES)
        if shutil.disk_usage(self.folder).free < memory.size + _SPARE_DISK_BYTES:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        descriptor, partial = tempfile.mkstemp(".partial", f"{path.stem}.{_LOCKED}", self.folder)
        with contextlib.ExitStack() as stack:
            stack.callback(Path(partial).unlink, missing_ok=True)
            with os.fdopen(descriptor, "wb") as file:  # no fsync: the checksum finds what a crash leaves
                with contextlib.suppress(OSError):  # a file system may have no locks
                    stack.enter_context(host.lock_file(Path(partial), 0))
                file.write(memory.data)
                file.write(_trailer(path, [memory.data]))
            if not path.exists():
                Path(partial).replace(path)

    def _drop_abandoned(self) -> None:
        """Deletes what killed writers have left."""
        with contextlib.suppress(OSError):
            for path in self.folder.glob("*.partial"):
                with contextlib.suppress(OSError):  # it is locked, gone or not ours to delete
                    if _OUR_FILE.fullmatch(path.name):
                        _drop_if_abandoned(path)

    def _evict(self, room_bytes: int) -> None:
        """Keeps the most recently used files that fit. A partial one may have a live writer, so it stays."""
        files = []
        for path in self.folder.iterdir():
            with contextlib.suppress(FileNotFoundError):
                if _OUR_FILE.fullmatch(path.name):
                    files.append((path.stat(), path))
        for status, path in sorted(files, key=lambda file: -file[0].st_mtime_ns):
            room_bytes -= status.st_size
            if room_bytes < 0 and path.suffix != ".partial":
                path.unlink(missing_ok=True)


def _drop_if_abandoned(partial: Path) -> None:
    status = partial.stat()
    if time.time() - status.st_mtime > _ABANDONED_SECONDS:
        partial.unlink()
    elif _LOCKED in partial.name and status.st_size:  # its writer has the lock before the first byte
        with host.lock_file(partial, 0):
            partial.unlink()


def _trailer(path: Path, pieces: Iterable[bytes | memoryview]) -> bytes:
    checksum = xxhash.xxh3_128(path.stem.encode())
    for piece in pieces:
        checksum.update(piece)
    return _TAG + checksum.digest()


def _map(path: Path, size_bytes: int) -> Bytes:
    """Checks every byte, and marks the entry as used."""
    with path.open("rb") as file:
        if not host.is_private(file.fileno()):
            raise OSError(errno.EPERM, "another user can write to the file")
        if os.fstat(file.fileno()).st_size != size_bytes + _TRAILER_BYTES:
            raise OSError(errno.EIO, "the file has the wrong size")
        # By reading: through the mapping, a bad sector would be a signal rather than an error.
        pieces = (file.read(min(_READ_BYTES, size_bytes - at)) for at in range(0, size_bytes, _READ_BYTES))
        if _trailer(path, pieces) != file.read():
            raise OSError(errno.EIO, "the file is damaged")
        with contextlib.suppress(OSError):  # a read-only cache still serves
            host.touch(file.fileno())
        # The binding takes only writable arrays. Nothing writes to this one, so its pages stay shared.
        return host.map_file(file.fileno(), size_bytes)
