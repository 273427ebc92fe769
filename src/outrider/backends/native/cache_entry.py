"""One file of the weight cache: the packed weights, then a record for each, then a tag with the format's version.

A record holds the weight's digest, a checksum for each of its parts, and a seal over those and the entry's key. So any
part can be checked alone, and a writer that was killed can tell how far it got.
"""

import errno
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np
import xxhash

from outrider import host
from outrider.backends import Bytes
from outrider.backends.native.pipeline import run_in_order

Bounds = Sequence[int]  # the offsets at which a weight's parts begin, and at which the last ends

_TAG = b"outrider weights 2\n"
_DIGEST_BYTES, _CHECKSUM_BYTES = 16, 8
_HUGE_PAGE_BYTES = 2 << 20


def entry_bytes(weights: Sequence[Bounds]) -> int:
    """The size of the file."""
    return _record_bounds(weights)[-1] + len(_TAG)


class Entry:
    """An open entry, whole or partial. Weights are named by their index. A fault is an OSError."""

    def __init__(self, descriptor: int, path: Path, weights: Sequence[Bounds]) -> None:
        """It keeps a copy of the descriptor. `path` is the whole entry's, and has the key in its name."""
        if not host.is_private(descriptor):
            raise OSError(errno.EPERM, "another user can write to the file")
        self.descriptor = os.dup(descriptor)
        self.close = weakref.finalize(self, os.close, self.descriptor)
        self.path, self.weights, self._record_bounds = path, weights, _record_bounds(weights)

    def check_frame(self) -> None:
        """Checks all but the packed bytes."""
        if os.fstat(self.descriptor).st_size != entry_bytes(self.weights):
            raise OSError(errno.EIO, "the file has the wrong size")
        if host.read_at(self.descriptor, len(_TAG), self._record_bounds[-1]) != _TAG:
            raise _damaged()
        for index in range(len(self.weights)):
            self._read_record(index)

    def check(self, index: int, parts: Iterable[int] | None = None, into: Bytes | None = None) -> None:
        """Checks some parts of a weight, or all. `into` is a place for the weight, and gets the bytes.

        It reads them: through a mapping, a bad sector would be a signal rather than an error.
        """
        bounds, checksums = self.weights[index], self._read_record(index)[_DIGEST_BYTES:]
        for part in range(len(bounds) - 1) if parts is None else parts:
            start, stop = bounds[part], bounds[part + 1]
            data = np.empty(stop - start, np.uint8) if into is None else into[start - bounds[0] : stop - bounds[0]]
            is_whole = host.read_into(self.descriptor, data.data, start) == len(data)
            if not is_whole or not checksums.startswith(_checksum(data), part * _CHECKSUM_BYTES):
                raise _damaged()

    def digest(self, index: int) -> bytes:
        """The digest that was recorded for a weight, whose bytes it does not read."""
        return self._read_record(index)[:_DIGEST_BYTES]

    def count_written(self, workers: int, on_reached: Callable[[int], None]) -> int:
        """How many of the first weights are there and sound."""
        count, checks = 0, (partial(self.check, index) for index in range(len(self.weights)))
        with suppress(OSError), closing(run_in_order(checks, workers)) as checked:
            for count, _ in enumerate(checked, 1):
                on_reached(self.weights[count - 1][-1])
        return count

    def write(
        self, first: int, parts: Iterator[Bytes], digests: Mapping[int, bytes], on_reached: Callable[[int], None]
    ) -> None:
        """Writes the weights from `first` on, from a stream of their parts. `digests` replace those of their bytes."""
        host.set_size(self.descriptor, entry_bytes(self.weights))
        pending, end = bytearray(), 0
        for index, bounds in enumerate(self.weights[first:], first):
            digest, checksums = xxhash.xxh3_128(), []
            for start, end in pairwise(bounds):
                part = next(parts)
                assert len(part) == end - start
                digest.update(part.data)
                checksums.append(_checksum(part))
                pending += part.data
                # Only writes of whole huge pages let the system cache them as such, and so map them as such.
                if (count := len(pending) - end % _HUGE_PAGE_BYTES) > 0:
                    host.write_at(self.descriptor, memoryview(pending)[:count], end - len(pending))
                    pending = pending[count:]
                on_reached(end)
            record = b"".join([digests.get(index) or digest.digest(), *checksums])
            host.write_at(self.descriptor, record + self._seal(index, record), self._record_bounds[index])
        host.write_at(self.descriptor, memoryview(pending), end - len(pending))
        host.write_at(self.descriptor, _TAG, self._record_bounds[-1])

    def discard(self) -> None:
        """Sees to it that no later start uses the file. Where an open file cannot be deleted, it loses its tag."""
        if not host.is_same_file(self.descriptor, self.path):  # another process may have packed it again
            return
        if not host.delete_unless_in_use(self.path):
            with self.path.open("r+b") as file:
                host.write_at(file.fileno(), bytes(len(_TAG)), self._record_bounds[-1])

    def _read_record(self, index: int) -> bytes:
        start, stop = self._record_bounds[index : index + 2]
        sealed = host.read_at(self.descriptor, stop - start, start)
        record, seal = sealed[:-_DIGEST_BYTES], sealed[-_DIGEST_BYTES:]
        if seal != self._seal(index, record):
            raise _damaged()
        return record

    def _seal(self, index: int, record: bytes) -> bytes:
        return xxhash.xxh3_128_digest(_TAG + f"{self.path.stem} {index} ".encode() + record)


def _record_bounds(weights: Sequence[Bounds]) -> list[int]:
    sizes = (2 * _DIGEST_BYTES + _CHECKSUM_BYTES * (len(bounds) - 1) for bounds in weights)
    return list(accumulate(sizes, initial=weights[-1][-1]))


def _checksum(part: Bytes) -> bytes:
    checksum = xxhash.xxh3_64()
    checksum.update(part.data)  # unlike the functions, this releases the GIL
    return checksum.digest()


def _damaged() -> OSError:
    return OSError(errno.EIO, "the file is damaged")
