"""Brings a picture of any mode and orientation to upright 8-bit RGB."""

import numpy as np
import PIL.Image
from PIL.ExifTags import Base
from PIL.Image import Transpose

_TURNS = {  # by EXIF's orientation
    2: Transpose.FLIP_LEFT_RIGHT,
    3: Transpose.ROTATE_180,
    4: Transpose.FLIP_TOP_BOTTOM,
    5: Transpose.TRANSPOSE,
    6: Transpose.ROTATE_270,
    7: Transpose.TRANSVERSE,
    8: Transpose.ROTATE_90,
}
SIDEWAYS = (Transpose.TRANSPOSE, Transpose.ROTATE_270, Transpose.TRANSVERSE, Transpose.ROTATE_90)


def find_turn(picture: PIL.Image.Image) -> Transpose | None:
    """What makes a picture upright, by its header. A damaged tag is ignored, as viewers ignore it."""
    try:
        # A PNG's own method would decode it.
        return _TURNS.get(PIL.Image.Image.getexif(picture).get(Base.Orientation, 1))
    except Exception:
        return None


def as_rgb(picture: PIL.Image.Image) -> PIL.Image.Image:
    """The picture as it looks on a white page. It may be the same object."""
    if picture.mode.startswith("I"):
        picture = _as_8_bits(picture)
    if not picture.has_transparency_data:
        picture.load()
        return picture if picture.mode == "RGB" else picture.convert("RGB")
    if picture.mode != "RGBA":
        picture = picture.convert("RGBA")
    page = PIL.Image.new("RGB", picture.size, "white")
    page.paste(picture, mask=picture)
    return page


def _as_8_bits(grey: PIL.Image.Image) -> PIL.Image.Image:
    """The high bytes of 16-bit grey. Pillow's own conversion clips, which leaves nearly all of it white."""
    levels = np.asarray(grey)
    high = (levels.clip(0, 0xFFFF) >> 8).astype(np.uint8)
    if (clear := grey.info.get("transparency")) is not None:
        high[levels == clear] = 0xFF
    return PIL.Image.fromarray(high)
