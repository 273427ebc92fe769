"""Leaves out of a PNG file all that does not decide what its first frame looks like.

Pillow refuses a whole file for a large or damaged note or profile, sees an EXIF tag after the pixels only once it has
decoded them, and in older versions may fill an animation's canvas as it reads the header.
"""

import struct

_SIGNATURE_BYTES = 8
_HEAD, _CHECKSUM_BYTES = struct.Struct(">I4s"), 4  # a chunk is its length and type, its data, and a checksum
_BEFORE_PIXELS = (b"IHDR", b"PLTE", b"tRNS", b"eXIf")


def without_notes(data: bytes) -> bytes:
    """A file that is cut short stays so."""
    header, pixels, start = bytearray(data[:_SIGNATURE_BYTES]), bytearray(), _SIGNATURE_BYTES
    while start + _HEAD.size <= len(data):
        length, kind = _HEAD.unpack_from(data, start)
        end = start + _HEAD.size + length + _CHECKSUM_BYTES
        if kind in (b"IDAT", b"IEND"):
            pixels += data[start:end]
        elif kind in _BEFORE_PIXELS and end <= len(data):
            header += data[start:end]
        start = len(data) if kind == b"IEND" else end
    return b"".join((header, pixels))
