"""An image whose header is checked, and whose pixels are decoded only when they are needed."""

import contextlib
import hashlib
import io
import re
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Self

import PIL.Image
from PIL.Image import Resampling, Transpose

from outrider.errors import RequestError
from outrider.media import limits, png
from outrider.media.pixels import SIDEWAYS, as_rgb, find_turn

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")  # Pillow's names. No other decoder sees a user's bytes
_SCAN = re.compile(rb"\xff\xda\x00[\x08\x0a\x0c\x0e]")  # a JPEG's marker, and its length for 1 to 4 channels
_LARGE_PIXELS = 16_000_000
_large_decoding = threading.Lock()


@dataclass(frozen=True)
class Image:
    """An image within the limits. Of an animation, it is the first frame."""

    name: str  # in messages: "Image 2", or a path
    format: str
    width: int  # when upright
    height: int
    digest: bytes  # of the data. Users share a cache, so none must be able to make a collision
    _turn: Transpose | None
    _data: bytes = field(repr=False)

    @classmethod
    def of_file(cls, name: str, data: bytes) -> Self:
        """The image in a file's bytes, of which only the header is decoded."""
        limits.check_bytes(name, len(data))
        if not data:
            raise RequestError(f"{name} is empty.")
        kind = next((kind for kind in FORMATS if _begins_as(kind, data)), None)
        if kind is None:
            raise RequestError(f"{name} is not a PNG, JPEG, WebP or GIF file. Convert it to one of those.")
        if kind == "JPEG" and _SCAN.subn(b"", data, limits.MOST_SCANS + 1)[1] > limits.MOST_SCANS:
            raise RequestError(f"{name} is a JPEG of more than {limits.MOST_SCANS} scans. Save it again.")
        data = png.without_notes(data) if kind == "PNG" else data
        with _naming_faults(name):
            picture = _open(kind, data)
        limits.check_size(name, *picture.size)
        turn = find_turn(picture)
        width, height = picture.size[::-1] if turn in SIDEWAYS else picture.size
        return cls(name, kind, width, height, hashlib.sha256(data).digest(), turn, data)

    @classmethod
    def of_picture(cls, name: str, picture: PIL.Image.Image) -> Self:
        """A copy of a caller's picture, which may change or be closed afterwards."""
        limits.check_size(name, *picture.size)
        file = io.BytesIO()
        with _naming_faults(name):
            rgb, turn = as_rgb(picture), find_turn(picture)  # in this order, as a PNG's tag may follow its pixels
            picture = rgb if turn is None else rgb.transpose(turn)
            picture.save(file, "PPM")
        data = file.getvalue()
        return cls(name, "PPM", *picture.size, hashlib.sha256(data).digest(), None, data)

    def decode(self, size: tuple[int, int] | None = None, resample: Resampling = Resampling.BICUBIC) -> PIL.Image.Image:
        """The upright RGB pixels, resized to `size` (width, height) if that is given.

        A large image takes up to 12 bytes a pixel until it is resized, so only one is decoded at a time.
        """
        is_large = self.width * self.height > _LARGE_PIXELS
        with _large_decoding if is_large else contextlib.nullcontext():
            with _naming_faults(self.name):
                picture = as_rgb(_open(self.format, self._data))
            if self._turn is not None:
                picture = picture.transpose(self._turn)
            return picture if size is None else picture.resize(size, resample)


def _begins_as(kind: str, data: bytes) -> bool:
    PIL.Image.init()
    _, accepts = PIL.Image.OPEN[kind]
    return accepts is not None and accepts(data[:16]) is True


def _open(kind: str, data: bytes) -> PIL.Image.Image:
    """Reads a header. `PIL.Image.open` would also warn of sizes that are within our limits."""
    PIL.Image.init()
    read_header, _ = PIL.Image.OPEN[kind]
    return read_header(io.BytesIO(data), "")


@contextlib.contextmanager
def _naming_faults(name: str) -> Iterator[None]:
    try:
        yield
    except PIL.Image.DecompressionBombError:
        raise limits.too_many_pixels(name) from None
    except MemoryError:
        raise RequestError(f"{name} does not fit in the memory that is free. Scale it down.") from None
    except Exception as error:  # on damaged data, Pillow's parsers raise nearly every type
        raise RequestError(f"{name} is damaged or cut short: {str(error).rstrip('.'):.120}.") from None
