"""How much a request's images may hold. Each limit is checked before a pixel is decoded."""

from outrider.errors import RequestError
from outrider.sizes import format_size

MOST_IMAGES = 256  # in one conversation
MOST_BYTES = 48 << 20  # 64 MiB in base64
MOST_PIXELS = 120_000_000  # above a phone's 108 megapixels
MOST_SIDE_PIXELS = 65_535  # as in JPEG and GIF. Resizing takes memory for each pixel of a side
MOST_SCANS = 256  # of a progressive JPEG, each a pass over all pixels. Encoders write about ten


def check_count(count: int) -> None:
    if count > MOST_IMAGES:
        raise RequestError(f"The conversation has {count:,} images, and the limit is {MOST_IMAGES}.")


def check_bytes(name: str, size_bytes: int) -> None:
    if size_bytes > MOST_BYTES:
        raise RequestError(f"{name} is too large: the limit is {format_size(MOST_BYTES)}.")


def check_size(name: str, width: int, height: int) -> None:
    if not width or not height:
        raise RequestError(f"{name} has no pixels.")
    if width * height > MOST_PIXELS or max(width, height) > MOST_SIDE_PIXELS:
        raise too_many_pixels(name, f"{width:,} x {height:,}")


def too_many_pixels(name: str, count: str = "too many") -> RequestError:
    limit = f"{MOST_PIXELS:,} in all, and {MOST_SIDE_PIXELS:,} a side"
    return RequestError(f"{name} has {count} pixels: the limit is {limit}. Scale it down.")
