"""Parses and checks the header of a GGUF file: its metadata, and where its tensors lie.

The gguf package's reader makes two arrays for each string, which takes seconds on a large vocabulary.
"""

import math
import struct
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from gguf.constants import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from outrider.checkpoints.files import LFS_POINTER_FAULT, LFS_POINTER_PREFIX
from outrider.checkpoints.gguf.metadata import STRING_LENGTH, Strings
from outrider.checkpoints.gguf.tensor import Tensor
from outrider.errors import CheckpointError

ReadBytes = Callable[[Path, int, int], bytes]  # path, offset and count; gives fewer only at the end of the file

_MAX_HEADER_BYTES = 1 << 27  # ten times those of the largest vocabularies
_FIRST_BYTES, _CHUNK_BYTES = 1 << 18, 1 << 22  # only the first part of a split model has a long header
_MAX_AXES = 4
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))  # by GGUFValueType


@dataclass(frozen=True)
class Header:
    """The header of one GGUF file: its metadata, and its tensors in the order of their offsets."""

    path: Path
    metadata: dict[str, Any]
    tensors: list[Tensor]

    def check_size(self, file_bytes: int) -> None:
        for tensor in self.tensors:
            if tensor.end > file_bytes:
                raise CheckpointError(
                    f"{self.path} is truncated: tensor {tensor.name!r} ends at byte {tensor.end:,}, but the file "
                    f"has {file_bytes:,} bytes. Delete the file and download it again."
                )


def read_header(path: Path, read: ReadBytes) -> Header:
    """The header of a file. Its tensors lie apart from each other, but may lie past the end of the file."""
    cursor = _Cursor(path, read)
    _check_format(cursor)
    num_tensors, num_keys = cursor.count(), cursor.count()
    metadata: dict[str, Any] = {}
    for _ in range(num_keys):
        key = cursor.string()
        if key in metadata:
            raise cursor.damaged(f"it has the key {key[:80]!r} twice")
        metadata[key] = _read_value(cursor, key[:80])
    tensors = [_read_tensor(cursor) for _ in range(num_tensors)]

    alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment <= 0 or alignment.bit_count() != 1:
        raise cursor.damaged("general.alignment is not a power of two")
    tensors.sort(key=lambda tensor: tensor.start)
    for before, after in pairwise(tensors):
        if after.start < before.end:
            raise cursor.damaged(f"tensors {before.name!r} and {after.name!r} overlap")
    if odd := [tensor.name for tensor in tensors if tensor.start % alignment]:
        raise cursor.damaged(f"tensor {odd[0]!r} is not aligned")
    data_start = cursor.offset + -cursor.offset % alignment
    return Header(path, metadata, [replace(tensor, start=data_start + tensor.start) for tensor in tensors])


class _Cursor:
    """A reader of a header, which fetches more of the file as it goes."""

    def __init__(self, path: Path, read: ReadBytes) -> None:
        self.path, self._read = path, read
        self.data = bytearray(read(path, 0, min(_FIRST_BYTES, _CHUNK_BYTES)))
        self.offset = 0

    def damaged(self, fault: str) -> CheckpointError:
        return CheckpointError(f"{self.path} is damaged: {fault}.")

    def take(self, count: int) -> bytearray:
        start, self.offset = self.offset, self.offset + count
        self._load(self.offset)
        return self.data[start : self.offset]

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(f"<{code}")))[0]

    def count(self) -> int:
        count: int = self.number("Q")
        if count > _MAX_HEADER_BYTES:
            raise self.damaged(f"it has the impossible count {count:,} at byte {self.offset - 8:,}")
        return count

    def string(self) -> str:
        return self.take(self.count()).decode(errors="replace")

    def strings(self, count: int) -> Strings:
        data, unpack, end = self.data, STRING_LENGTH.unpack_from, self.offset
        for _ in range(count):
            try:
                end += 8 + unpack(data, end)[0]
            except (struct.error, OverflowError):
                self._load(end + 8)
                end += 8 + unpack(data, end)[0]
        return Strings(count, bytes(self.take(end - self.offset)))

    def _load(self, end: int) -> None:
        if end > _MAX_HEADER_BYTES:
            raise self.damaged(f"its header claims more than {_MAX_HEADER_BYTES:,} bytes")
        while len(self.data) < end:
            more = self._read(self.path, len(self.data), _CHUNK_BYTES)
            if not more:
                raise CheckpointError(
                    f"{self.path} is truncated: it ends inside its header, after {len(self.data):,} bytes. "
                    "Delete the file and download it again."
                )
            self.data += more


def _check_format(cursor: _Cursor) -> None:
    if cursor.data.startswith(LFS_POINTER_PREFIX.encode()):
        raise CheckpointError(f"{cursor.path} {LFS_POINTER_FAULT}")
    if (magic := bytes(cursor.take(4))) != b"GGUF":
        raise CheckpointError(f"{cursor.path} is not a GGUF file: it starts with {magic!r}.")
    version = cursor.number("I")
    if version in (2 << 24, 3 << 24):
        raise CheckpointError(f"{cursor.path} is a big-endian GGUF file. Use a little-endian one.")
    if version not in (2, 3):
        raise CheckpointError(f"{cursor.path} has GGUF version {version}, but Outrider reads only 2 and 3.")


def _read_value(cursor: _Cursor, key: str) -> object:
    kind = cursor.number("I")
    if kind == GGUFValueType.STRING:
        return cursor.string()
    if kind in _NUMBERS:
        return cursor.number(_NUMBERS[kind])
    if kind == GGUFValueType.ARRAY:
        kind, count = cursor.number("I"), cursor.count()
        if kind == GGUFValueType.STRING:
            return cursor.strings(count)
        if kind in _NUMBERS:
            dtype = np.dtype(f"<{_NUMBERS[kind]}")
            return np.frombuffer(cursor.take(count * dtype.itemsize), dtype)
    raise cursor.damaged(f"key {key!r} has the unknown value type {kind}")


def _read_tensor(cursor: _Cursor) -> Tensor:
    name, num_axes = cursor.string()[:200], cursor.number("I")
    if not 1 <= num_axes <= _MAX_AXES:
        raise cursor.damaged(f"tensor {name!r} has {num_axes:,} axes")
    shape = tuple(reversed([cursor.number("Q") for _ in range(num_axes)]))
    code, start = cursor.number("I"), cursor.number("Q")
    if code not in GGML_QUANT_SIZES:
        raise CheckpointError(
            f"Tensor {name!r} in {cursor.path} has the unknown type {code}. Use another quantisation, such as Q4_K_M."
        )
    kind = GGMLQuantizationType(code)
    if not 0 < math.prod(shape) < 1 << 48 or shape[-1] % GGML_QUANT_SIZES[kind][0]:
        raise cursor.damaged(f"tensor {name!r} has the shape {list(shape)}, which is impossible for {kind.name}")
    return Tensor(name, cursor.path, kind, *GGML_QUANT_SIZES[kind], shape, start)
