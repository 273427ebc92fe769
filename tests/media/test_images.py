"""An image reads the same however it was saved, and a bad one is refused in plain words."""

import base64
import io
import pickle
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps

from outrider.errors import RequestError
from outrider.media import limits, read_data_url, read_image
from tests.support.pictures import blank_png, chunk, data_url, noise, saved

FORMATS = ["PNG", "JPEG", "WEBP", "GIF"]
COLOURS = np.array([[[255, 0, 0], [0, 128, 0]], [[0, 0, 255], [255, 255, 255]]], np.uint8).repeat(32, 0).repeat(48, 1)
GREYS = np.array([[0, 85], [170, 255]], np.uint8).repeat(32, 0).repeat(48, 1)
NOISE = noise(24, 16)


def pixels(source):
    image = read_image("It", source)
    picture = image.decode()
    assert (picture.mode, picture.size) == ("RGB", (image.width, image.height))
    return np.asarray(picture)


def with_hole(levels):
    """The white corner becomes black, and clear."""
    is_white = (np.atleast_3d(levels) == 255).all(axis=2)
    return Image.fromarray(np.dstack([levels, np.full_like(GREYS, 255)]) * ~is_white[..., None])


def palette(last):
    picture = Image.fromarray(GREYS // 85)
    picture.putpalette([255, 0, 0, 0, 128, 0, 0, 0, 255, *last])
    return picture


@pytest.mark.parametrize(
    ("picture", "kind", "how", "expected"),
    [
        *((Image.fromarray(COLOURS), kind, {}, COLOURS) for kind in FORMATS),
        *((Image.fromarray(GREYS), kind, {}, GREYS) for kind in FORMATS),
        *((palette([255] * 3), kind, {}, COLOURS) for kind in ("PNG", "GIF")),
        *((palette([0] * 3), kind, {"transparency": 3}, COLOURS) for kind in ("PNG", "GIF")),
        *((with_hole(COLOURS), kind, {"lossless": True}, COLOURS) for kind in ("PNG", "WEBP")),
        *(
            (Image.fromarray(COLOURS), kind, {"save_all": True, "append_images": [noise(96, 64)]}, COLOURS)
            for kind in ("PNG", "WEBP", "GIF", "MPO")
        ),
        (with_hole(GREYS), "PNG", {}, GREYS),
        (Image.fromarray(GREYS > 99), "PNG", {}, (GREYS > 99) * 255),
        (Image.fromarray(GREYS * np.uint16(257)), "PNG", {}, GREYS),
        (Image.fromarray(np.where(GREYS == 255, 7, GREYS * np.uint16(257))), "PNG", {"transparency": 7}, GREYS),
        (Image.fromarray(COLOURS).convert("CMYK"), "JPEG", {}, COLOURS),
        (Image.fromarray(COLOURS), "JPEG", {"progressive": True}, COLOURS),
    ],
)
def test_every_format_and_mode(picture, kind, how, expected):
    data = saved(picture, kind, **how)
    for source in (data, Image.open(io.BytesIO(data))):
        errors = np.abs(pixels(source).astype(int) - np.atleast_3d(expected))
        if kind in ("PNG", "GIF"):
            assert not errors.any()
        else:  # lossy, so the middle of each field
            assert errors[16::32, 24::48].max() <= 4


def test_half_clear_is_half_white():
    assert pixels(saved(Image.new("RGBA", (1, 1), (0, 0, 255, 128)))).tolist() == [[[127, 127, 255]]]


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
@pytest.mark.parametrize("orientation", range(10))
def test_a_photo_is_turned_by_its_tag(kind, orientation):
    exif = Image.Exif()
    exif[0x112] = orientation
    data = saved(NOISE, kind, exif=exif)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    assert upright.size == ((16, 24) if 5 <= orientation <= 8 else (24, 16))
    for source in (data, Image.open(io.BytesIO(data)), upright):
        assert np.array_equal(pixels(source), upright)
    assert np.array_equal(read_image("It", data).decode((10, 7)), upright.resize((10, 7), Image.Resampling.BICUBIC))


def test_a_damaged_tag_is_ignored():
    assert np.array_equal(pixels(saved(NOISE, exif=b"Exif\0\0nonsense")), NOISE)


def test_a_pngs_tag_may_follow_its_pixels():
    exif, data = Image.Exif(), saved(NOISE)
    exif[0x112] = 6
    data = data[:-12] + chunk(b"eXIf", exif.tobytes().removeprefix(b"Exif\0\0")) + data[-12:]
    for source in (data, Image.open(io.BytesIO(data))):
        assert np.array_equal(pixels(source), np.rot90(NOISE, -1))


@pytest.mark.parametrize("place", [33, -12])  # after the header, and before the end
def test_a_pngs_large_or_damaged_notes_do_no_harm(place):
    data, large = saved(NOISE), b"name\0\0" + zlib.compress(bytes(2 << 20))
    for note in (chunk(b"zTXt", large), chunk(b"iCCP", large), chunk(b"tEXt", b"name\0text")[:-4] + bytes(4)):
        assert np.array_equal(pixels(data[:place] + note + data[place:] + b"more"), NOISE)


@pytest.mark.parametrize("kind", ["JPEG", "MPO"])
def test_a_phones_photo_with_more_pictures_and_a_film(kind):
    exif = Image.Exif()
    exif[0x112] = 6
    data = saved(NOISE, kind, exif=exif, **{"save_all": True, "append_images": [noise(8, 8)]} if kind == "MPO" else {})
    film = b"\0\0\0\x18ftypmp42" + np.random.default_rng(0).bytes(1 << 20)
    assert np.array_equal(pixels(data + film), np.rot90(Image.open(io.BytesIO(saved(NOISE, "JPEG"))), -1))


def test_every_source(tmp_path):
    data = saved(NOISE)
    (path := tmp_path / "ä photo.JPG").write_bytes(data)
    digits = base64.b64encode(data).decode()
    spellings = digits.rstrip("="), base64.encodebytes(data).decode(), base64.urlsafe_b64encode(data).decode()
    urls = [f"data:image/png;base64,{text}" for text in spellings]
    urls += [data_url(data, kind) for kind in ("IMAGE/PNG", "image/png;name=a.png", "application/octet-stream", "")]
    images = [read_image("It", source) for source in (data, bytearray(data), path, str(path), *urls)]
    assert len({image.digest for image in images}) == 1
    assert pickle.loads(pickle.dumps(images[0])).decode().tobytes() == NOISE.tobytes()


def test_a_digest_tells_pictures_apart():
    changed = NOISE.copy()
    image = read_image("It", changed)
    changed.putpixel((3, 3), (1, 2, 3))
    assert image.decode().tobytes() == NOISE.tobytes()
    others = [changed, Image.frombytes("RGB", (16, 24), NOISE.tobytes())]
    assert image.digest == read_image("It", NOISE).digest not in [read_image("It", other).digest for other in others]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (b"", "is empty"),
        (b"%PDF-1.7", "not a PNG, JPEG, WebP or GIF"),
        (saved(NOISE, "TIFF"), "not a PNG, JPEG, WebP or GIF"),
        (Image.new("RGB", (0, 4)), "no pixels"),
        ("no such.png", "'no such.png' cannot be read: No such file"),
        ("a\0.png", "cannot be read"),
        (".", "cannot be read"),
        ("https://example.invalid/a.png", "fetches no URL"),
        ("data:image/png,abc", "must be a data URL"),
        ("data:image/png;base64,a*bc", "not valid base64"),
        ("data:image/png;base64,äbcd", "not valid base64"),
        (data_url(saved(NOISE), "text/html"), "media type 'text/html'"),
        (data_url(saved(NOISE), "image/jpeg"), "media type image/jpeg, but its data is image/png"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_mistake_is_named(source, cause):
    with pytest.raises(RequestError, match=cause):
        read_image("It", source)


def test_a_url_cannot_name_a_file(tmp_path):
    (path := tmp_path / "a.png").write_bytes(saved(NOISE))
    for url in (str(path), path.as_uri()):
        with pytest.raises(RequestError, match="must be a data URL"):
            read_data_url("It", url)


@pytest.mark.filterwarnings("error")
def test_limits_are_checked_before_decoding(monkeypatch):
    gif, jpeg = saved(NOISE, "GIF"), saved(NOISE, "JPEG", progressive=True)
    webp, size = saved(NOISE, "WEBP"), jpeg.index(b"\xff\xc2") + 5
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda self: pytest.fail("It was decoded."))
    assert read_image("It", blank_png(12_000, 10_000)).width == 12_000
    for data, cause in [
        (blank_png(12_000, 10_001), "12,000 x 10,001 pixels: the limit is 120,000,000"),
        (blank_png(65_536, 1), "65,535 a side"),
        (gif[:6] + struct.pack("<HH", 40_000, 40_000) + gif[10:], "pixels: the limit"),
        (jpeg[:size] + struct.pack(">HH", 40_000, 40_000) + jpeg[size + 4 :], "pixels: the limit"),
        (webp[:26] + struct.pack("<HH", 16_000, 16_000) + webp[30:], "pixels: the limit"),
        (jpeg[:-2] + jpeg[jpeg.rindex(b"\xff\xda") : -2] * 300, "more than 256 scans"),
        (bytes(limits.MOST_BYTES + 1), "the limit is 48.0 MiB"),
    ]:
        with pytest.raises(RequestError, match=cause):
            read_image("It", data)


@pytest.mark.parametrize("kind", FORMATS)
def test_a_cut_file_is_refused_unless_all_its_pixels_came(kind):
    data = saved(NOISE, kind)
    whole, num_refused = pixels(data), 0
    for end in range(0, len(data), 7):
        try:
            assert np.array_equal(pixels(data[:end]), whole)
        except RequestError:
            num_refused += 1
    assert num_refused >= len(data) // 7 - 3


@pytest.mark.filterwarnings("ignore::UserWarning")  # of a damaged tag
@pytest.mark.parametrize("kind", FORMATS)
def test_damage_raises_nothing_but_a_refusal(kind, monkeypatch):
    monkeypatch.setattr(limits, "MOST_PIXELS", 100_000)
    exif = Image.Exif()
    exif[0x112] = 6
    data, random, outcomes = saved(NOISE, kind, exif=exif), np.random.default_rng(0), set()
    for _ in range(200):
        damaged = bytearray(data)
        damaged[int(len(data) * random.random() ** 3)] = random.integers(256)  # mostly in the header
        try:
            outcomes.add(pixels(damaged).dtype.name)
        except RequestError:
            outcomes.add("refused")
    assert outcomes == {"uint8", "refused"}
