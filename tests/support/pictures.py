"""Pictures that the tests draw, and image files that are wrong in some way."""

import base64
import io
import struct
import zlib

import numpy as np
from PIL import Image, ImageDraw, ImageFont

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def shape(colour, kind):
    picture = Image.new("RGB", (512, 512), "white")
    draw = ImageDraw.Draw(picture)
    if kind == "triangle":
        draw.polygon([(256, 90), (80, 420), (432, 420)], colour)
    else:
        {"circle": draw.ellipse, "square": draw.rectangle}[kind]((106, 106, 406, 406), colour)
    return picture


def printed(word):
    picture = Image.new("RGB", (512, 384), "white")
    ImageDraw.Draw(picture).text((256, 192), word, "black", ImageFont.load_default(110), anchor="mm", stroke_width=2)
    return picture


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def saved(picture, kind="PNG", **how):
    file = io.BytesIO()
    picture.save(file, kind, **how)
    return file.getvalue()


def data_url(data, media_type="image/png"):
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def chunk(kind, data):
    """A part of a PNG file."""
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def blank_png(width, height):
    """A whole and valid file of a bit a pixel, made without holding the pixels."""
    packer, row = zlib.compressobj(1), bytes(1 + -(-width // 8))
    rows = b"".join(packer.compress(row) for _ in range(height)) + packer.flush()
    header = struct.pack(">IIBBBBB", width, height, 1, 0, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")
