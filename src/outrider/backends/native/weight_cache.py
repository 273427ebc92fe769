"""Keeps packed weights on disk, so that a second start is quick and processes share pages.

An entry is written as a partial file, under a lock. It is then renamed into place and never written again, so evicting
or replacing it cannot disturb a process that has it mapped. Windows lets neither happen while it is in use.
"""

import contextlib
import errno
import logging
import os
import re
import shutil
import time
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self, TypeVar

import xxhash

from outrider import host
from outrider.backends import Bytes
from outrider.backends.native.cache_entry import Bounds, Entry, entry_bytes
from outrider.sizes import format_size, parse_size

T = TypeVar("T")

LEAST_BYTES = 64 << 20  # smaller models pack in a moment
FOLDER_VARIABLE, LIMIT_VARIABLE = "OUTRIDER_WEIGHT_CACHE", "OUTRIDER_WEIGHT_CACHE_LIMIT"
_DEFAULT_LIMIT_BYTES = 20 << 30
_NOTABLE_BYTES = 1 << 30
_OUR_FILE = re.compile(r"[0-9a-f]{32}\.(weights|\w+\.partial)")
_PARTIAL = ".resumable.partial"  # the first release's partial files have other names, and no lock
_NAME_CHARS = 64  # more than any file's here
_ABANDONED_SECONDS = 24 * 3600
_SPARE_DISK_BYTES = 256 << 20
_LOCK_SECONDS = 1

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Packing:
    """The weights that an entry is to hold."""

    key: bytes  # their bytes must follow from it alone
    weights: Sequence[Bounds]
    parts: Callable[[int], Generator[Bytes, None, None]]  # packs them, from the weight with this index on
    workers: int
    on_reached: Callable[[int], None]  # takes the offset up to which they are done
    is_checked_late: bool = False  # some are checked only when they are used
    # By index, digests that stand in for those of the packed bytes. `parts` adds each before the weight's last part.
    digests: Mapping[int, bytes] = field(default_factory=dict)
    origin: str = ""  # hex digits for the files that they come from, with which the entry's name begins


@dataclass(frozen=True)
class WeightCache:
    """The folder of entries. A limit that the user gave is kept. The default one gives way to the model in hand."""

    folder: Path
    limit_bytes: int
    is_limit_given: bool = True
    _fetched: set[Path] = field(default_factory=set, init=False, compare=False)

    @classmethod
    def from_environment(cls) -> Self | None:
        """None if it is turned off, or there is no home to keep it in."""
        setting, base = os.environ.get(FOLDER_VARIABLE), os.environ.get("XDG_CACHE_HOME", "")
        if setting and setting.lower() in ("off", "0"):
            return None
        limit = os.environ.get(LIMIT_VARIABLE)
        limit_bytes = parse_size(LIMIT_VARIABLE, limit, 0) if limit else _DEFAULT_LIMIT_BYTES
        default = Path(base if Path(base).is_absolute() else "~/.cache", "outrider", "weights")
        try:
            return cls(host.with_room(Path(setting or default).expanduser(), _NAME_CHARS), limit_bytes, bool(limit))
        except RuntimeError:
            return None

    def takes(self, size_bytes: int, *, is_needed: bool) -> bool:
        """Whether an entry of this size is worth making, and allowed."""
        is_allowed = size_bytes <= self.limit_bytes or not self.is_limit_given
        return is_allowed and (is_needed or size_bytes >= LEAST_BYTES)

    def fetch(self, packing: Packing, use: Callable[[Entry], T]) -> T:
        """What `use` makes of the entry, which is packed if need be. Raises OSError if there can be none.

        An entry in which `use` finds a fault, by raising OSError, costs one warning and is packed again.
        """
        path = self.folder / f"{packing.origin + xxhash.xxh3_128_hexdigest(packing.key):.32}.weights"
        self._fetched.add(path)
        self._drop_abandoned(path.with_suffix(_PARTIAL))
        try:
            with _closed_at_a_fault(_open(path, packing)) as entry:
                return use(entry)
        except FileNotFoundError:
            pass
        except OSError as error:
            path.unlink(missing_ok=True)
            _log.warning("Cannot use the cached weights %s: %s. They will be packed again.", path, error.strerror)
        return use(self._add(path, packing))

    def files_from(self, origins: Collection[str]) -> list[Path]:
        """The whole and partial entries that have one of these origins."""
        with contextlib.suppress(OSError):
            ours = (path for path in self.folder.iterdir() if _OUR_FILE.fullmatch(path.name))
            return [path for path in ours if path.name.startswith(tuple(origins))]
        return []

    def _add(self, path: Path, packing: Packing) -> Entry:
        """If another process gets there first its entry stays, so that both map the same pages."""
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        partial = path.with_suffix(_PARTIAL)
        with _claim(partial) as descriptor:
            try:
                if path.exists():
                    partial.unlink(missing_ok=True)
                    return _open(path, packing)
                entry = Entry(descriptor, path, packing.weights)
                self._write(entry, packing)
                with contextlib.suppress(FileNotFoundError):  # the open file serves all the same
                    host.replace_file(partial, path)
            except Exception:  # but what an interrupt or a kill leaves, the next start resumes
                with contextlib.suppress(OSError):
                    partial.unlink()
                raise
        return entry

    def _write(self, entry: Entry, packing: Packing) -> None:
        first = entry.count_written(packing.workers, packing.on_reached)
        size_bytes, done_bytes = entry_bytes(packing.weights), packing.weights[first - 1][-1] if first else 0
        self._evict(entry.path, size_bytes)
        free_bytes = shutil.disk_usage(self.folder).free
        if free_bytes < size_bytes - done_bytes + max(_SPARE_DISK_BYTES, size_bytes // 16):
            sizes = f"they take {format_size(size_bytes)} and a margin, and {format_size(free_bytes)} is free"
            raise OSError(errno.ENOSPC, f"{os.strerror(errno.ENOSPC)} ({sizes})")
        _log.log(
            logging.WARNING if size_bytes >= _NOTABLE_BYTES else logging.INFO,
            "Packing the weights for later starts. They take %s of disk in %s%s.",
            format_size(size_bytes),
            self.folder,
            f", of which an earlier start wrote {format_size(done_bytes)}" if first else "",
        )
        with contextlib.closing(packing.parts(first)) as parts:
            entry.write(first, parts, packing.digests, packing.on_reached)
        if packing.is_checked_late:  # what a crash damaged would then fail a request, and not just cost a packing
            os.fsync(entry.descriptor)

    def _drop_abandoned(self, wanted: Path) -> None:
        """Deletes what killed writers left long ago."""
        with contextlib.suppress(OSError):
            for path in self.folder.glob("*.partial"):
                with contextlib.suppress(OSError):  # it is locked, gone or not ours to delete
                    is_old = time.time() - path.stat().st_mtime > _ABANDONED_SECONDS
                    if is_old and _OUR_FILE.fullmatch(path.name) and path != wanted:
                        _drop_partial(path)

    def _evict(self, new: Path, size_bytes: int) -> None:
        """Keeps the most recently used files that fit beside a new entry.

        Under the default limit, the one entry that exceeds it is counted apart, so that no small model displaces it.
        Nor does a draft model displace its target.
        """
        files = []
        for path in self.folder.iterdir():
            with contextlib.suppress(FileNotFoundError):
                if _OUR_FILE.fullmatch(path.name) and path != new.with_suffix(_PARTIAL):
                    files.append((path.stat(), path))
        room_bytes = self.limit_bytes - size_bytes
        for status, path in sorted(files, key=lambda file: -file[0].st_mtime_ns):
            is_apart = (status.st_size > self.limit_bytes) != (size_bytes > self.limit_bytes)
            if is_apart and not self.is_limit_given:
                continue
            room_bytes -= status.st_size
            if room_bytes >= 0 or (path in self._fetched and not self.is_limit_given):
                continue
            if path.suffix == ".weights":
                host.delete_unless_in_use(path)
            elif path.name.endswith(_PARTIAL):
                with contextlib.suppress(OSError):  # its writer is alive
                    _drop_partial(path)


def _open(path: Path, packing: Packing) -> Entry:
    """Opens a whole entry, and marks it as used."""
    with path.open("rb") as file:
        entry = Entry(file.fileno(), path, packing.weights)
    with _closed_at_a_fault(entry):
        entry.check_frame()
    with contextlib.suppress(OSError):  # a read-only cache still serves
        os.utime(path)
    return entry


@contextlib.contextmanager
def _closed_at_a_fault(entry: Entry) -> Iterator[Entry]:
    """The error's traceback would hold the file open, and so might keep it from being deleted."""
    try:
        yield entry
    except OSError:
        entry.close()
        raise


@contextlib.contextmanager
def _claim(partial: Path) -> Iterator[int]:
    """The descriptor of a partial file, once no other process is writing it."""
    has_waited = False
    while True:
        with contextlib.ExitStack() as stack:
            try:
                descriptor = stack.enter_context(host.lock_file(partial, _LOCK_SECONDS))
            except TimeoutError:
                if not has_waited:
                    _log.warning("Waiting for another process, which is packing the same weights into %s.", partial)
                has_waited = True
                continue
            except OSError:  # a file system may have no locks. Two writers then write the same bytes
                descriptor = host.open_private(partial, follow_link=False)
                stack.callback(os.close, descriptor)
            if host.is_same_file(descriptor, partial):  # the last holder may have renamed or deleted it
                yield descriptor
                return


def _drop_partial(path: Path) -> None:
    with host.lock_file(path, 0):
        path.unlink()
