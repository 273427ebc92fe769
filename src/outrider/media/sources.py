"""Reads an image from what a caller gives: a path, bytes, a PIL image or a data URL."""

import base64
import os
import re

import PIL.Image

from outrider.checks import shown
from outrider.errors import RequestError
from outrider.media import limits
from outrider.media.image import FORMATS, Image

ImageSource = str | os.PathLike[str] | bytes | bytearray | memoryview | PIL.Image.Image | Image

_DATA_URL = re.compile(r"data:([^;,]{0,255})(?:;[^;,]{0,255}){0,8};base64,", re.IGNORECASE)
_WEB_URL = re.compile(r"https?://", re.IGNORECASE)
_MEDIA_TYPES = {f"image/{kind.lower()}": kind for kind in FORMATS} | {"image/jpg": "JPEG"}
_ANY_TYPE = ("", "application/octet-stream")
_STANDARD_DIGITS = bytes.maketrans(b"-_", b"+/")


def read_image(name: str, source: ImageSource) -> Image:
    """The image of a caller on this machine, who may name a file. `name` stands for it in errors."""
    match source:
        case Image():
            return source
        case PIL.Image.Image():
            return Image.of_picture(name, source)
        case bytes() | bytearray() | memoryview():
            return Image.of_file(name, bytes(source))
        case str() if is_data_url(source) or _WEB_URL.match(source):
            return read_data_url(name, source)
    return _read_file(os.fsdecode(source))


def is_image_source(value: object) -> bool:
    return isinstance(value, str | os.PathLike | bytes | bytearray | memoryview | PIL.Image.Image | Image)


def is_data_url(url: str) -> bool:
    return url[:5].lower() == "data:"


def read_data_url(name: str, url: str, *, may_be_mislabelled: bool = False) -> Image:
    """The image in a data URL. It opens no file and no connection, whatever the URL.

    With `may_be_mislabelled`, its media type may be that of another format that is taken.
    """
    if not (head := _DATA_URL.match(url)):
        raise RequestError(
            f"{name} must be a data URL, such as data:image/png;base64,iVBOR..., not {shown(url[:48])}. "
            "Outrider fetches no URL, and reads no file that a URL names."
        )
    media_type = head[1].strip().lower()
    if media_type not in (*_MEDIA_TYPES, *_ANY_TYPE):
        raise RequestError(
            f"{name} has the media type {shown(media_type)}, not image/png, image/jpeg, image/webp or image/gif."
        )
    image = Image.of_file(name, _from_base64(name, url[head.end() :]))
    if _MEDIA_TYPES.get(media_type, image.format) != image.format and not may_be_mislabelled:
        raise RequestError(f"{name} has the media type {media_type}, but its data is image/{image.format.lower()}.")
    return image


def _from_base64(name: str, text: str) -> bytes:
    """Takes either alphabet, in lines or not, and with or without padding."""
    try:
        digits = text.encode("ascii").translate(_STANDARD_DIGITS, b" \t\r\n").rstrip(b"=")
        limits.check_bytes(name, len(digits) * 3 // 4)
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
    except RequestError:
        raise
    except ValueError:
        raise RequestError(f"{name} is not valid base64, or is cut short.") from None


def _read_file(path: str) -> Image:
    name = f"The image {path!r:.200}"
    try:
        with open(os.path.expanduser(path), "rb") as file:  # noqa: PTH111, PTH123, as Path raises for an unknown user
            data = file.read(limits.MOST_BYTES + 1)
    except (OSError, ValueError) as error:
        raise RequestError(f"{name} cannot be read: {getattr(error, 'strerror', error)}.") from None
    return Image.of_file(name, data)
