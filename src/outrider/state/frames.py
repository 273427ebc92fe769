"""The envelope of everything that is stored: a tag, some sections of bytes, and a checksum. See docs/cache.md."""

import struct
from collections.abc import Sequence

from xxhash import xxh3_64, xxh3_64_intdigest

from outrider.errors import BlobError

BytesLike = bytes | bytearray | memoryview

_MAGIC, _VERSION = b"OUTR", 1
_HEADER = struct.Struct("<4sI4sI")  # magic, version, tag, sections
_NUMBER = struct.Struct("<Q")


def frame(tag: bytes, sections: Sequence[BytesLike]) -> bytes:
    pieces = [_HEADER.pack(_MAGIC, _VERSION, tag, len(sections)), *(_NUMBER.pack(len(s)) for s in sections), *sections]
    checksum = xxh3_64()
    for piece in pieces:
        checksum.update(piece)
    return b"".join([*pieces, _NUMBER.pack(checksum.intdigest())])


def unframe(blob: object, *tags: bytes) -> tuple[bytes, list[memoryview]]:
    """The tag, which is one of those given, and views of the sections. No size is believed before it is checked."""
    if not isinstance(blob, BytesLike):
        raise BlobError(f"A blob is bytes, not {type(blob).__name__}.")
    view = memoryview(blob)
    view = view.cast("B") if view.c_contiguous and view.nbytes else memoryview(view.tobytes())
    if view[: len(_MAGIC)] != _MAGIC[: len(view)]:
        raise BlobError("This is not one of Outrider's blobs.")
    end = len(view) - _NUMBER.size
    if end < _HEADER.size:
        raise BlobError(f"The blob is truncated: it has only {len(view)} bytes.")
    _, version, tag, count = _HEADER.unpack_from(view)
    if version != _VERSION:
        raise BlobError(f"The blob has format version {version}, and this release reads version {_VERSION}.")
    if xxh3_64_intdigest(view[:end]) != _NUMBER.unpack_from(view, end)[0]:
        raise BlobError("The blob is damaged or truncated: its checksum is wrong.")
    if tag not in tags:
        raise BlobError(f"The blob holds {repr(tag)[1:]}, not {' or '.join(repr(tag)[1:] for tag in tags)}.")
    start = _HEADER.size + count * _NUMBER.size
    sizes = [size for (size,) in _NUMBER.iter_unpack(view[_HEADER.size : start])] if start <= end else []
    if start + sum(sizes) != end:
        raise BlobError("The blob is damaged: its sections do not add up to its size.")
    return tag, [view[start : (start := start + size)] for size in sizes]
