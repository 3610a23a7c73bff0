"""Image files as cameras and screenshot tools save them, and files that are broken or too large."""

import base64
import struct
import zlib
from urllib.parse import quote

import numpy as np
import pytest
from hypothesis import given, settings, strategies
from PIL import ExifTags, ImageOps
from PIL import Image as Pillow

from llm.errors import RequestError
from llm.frontend.images import decoding
from llm.frontend.images.decoding import decode, file_of
from llm.frontend.request import Image
from tests.support.vision import picture, saved

PICTURE = picture()


def difference(image, expected):
    assert (image.mode, image.size) == ("RGB", expected.size)
    return np.abs(np.asarray(image, int) - np.asarray(expected.convert("RGB"), int)).mean()


@pytest.mark.parametrize(
    ("file", "tolerance"),
    [
        (saved(PICTURE), 0),
        (saved(PICTURE, "JPEG", quality=95), 4),
        (saved(PICTURE, "JPEG", quality=95, progressive=True), 4),
        (saved(PICTURE.convert("CMYK"), "JPEG", quality=95), 4),
        (saved(PICTURE, "MPO", quality=95, save_all=True, append_images=[picture(seed=1)]), 4),
        (saved(PICTURE, "WEBP", lossless=True), 0),
        (saved(PICTURE, "GIF", save_all=True, append_images=[picture(seed=1)]), 9),
    ],
    ids=["png", "jpeg", "progressive", "cmyk", "two views", "webp", "animated gif"],
)
def test_each_kind_of_file_gives_its_picture(file, tolerance):
    assert difference(decode(file, "p"), PICTURE) <= tolerance


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_a_photo_is_turned_upright(orientation, kind):
    tagged = PICTURE.copy()
    tagged.getexif()[ExifTags.Base.Orientation] = orientation
    file = saved(PICTURE, kind, exif=tagged.getexif(), quality=95)
    assert difference(decode(file, "p"), ImageOps.exif_transpose(tagged)) < 6


def test_damaged_metadata_is_passed_over():
    assert difference(decode(saved(PICTURE, exif=b"Exif\0\0damaged"), "p"), PICTURE) == 0


def test_sixteen_bits_are_scaled_and_not_clipped():
    grey = PICTURE.convert("L")
    wide = Pillow.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    assert difference(decode(saved(wide), "p"), grey) == 0


@pytest.mark.parametrize(
    "file",
    [
        saved(Pillow.new("RGBA", (3, 2), (0, 0, 0, 0))),
        saved(Pillow.new("LA", (3, 2), (0, 0))),
        saved(Pillow.new("RGBA", (3, 2), (9, 9, 9, 0)), "WEBP", lossless=True),
        saved(Pillow.new("P", (3, 2), 0), "GIF", transparency=0),
        saved(Pillow.new("I;16", (3, 2), 7), transparency=7),
    ],
    ids=["rgba", "grey", "webp", "gif", "16 bits"],
)
def test_what_is_transparent_becomes_white(file):
    assert difference(decode(file, "p"), Pillow.new("RGB", (3, 2), "white")) == 0


@pytest.mark.parametrize(("kind", "tolerance"), [("PNG", 0.01), ("JPEG", 2)])
def test_a_large_image_is_shrunk_as_if_in_one_piece(kind, tolerance):
    large = picture(1500, 1000)
    shrunk = decode(saved(large, kind, compress_level=0), "p", most_pixels=60_000)
    assert difference(shrunk, large.resize((300, 200), Pillow.Resampling.LANCZOS)) < tolerance


def claiming(width, height):
    """A small PNG whose header claims this size."""
    file = saved(PICTURE)
    header = b"IHDR" + struct.pack(">II", width, height) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


@pytest.mark.parametrize(
    ("file", "words"),
    [
        (b"", "not a JPEG, PNG, WebP or GIF"),
        (b"<svg></svg>", "not a JPEG, PNG, WebP or GIF"),
        (saved(PICTURE, "TIFF"), "not a JPEG, PNG, WebP or GIF"),
        (saved(PICTURE)[:900], "cannot be decoded: .*truncated"),
        (saved(PICTURE, "JPEG")[:900], "cannot be decoded: .*truncated"),
        (claiming(8000, 7000), "8000 by 7000 pixels"),
        (claiming(70_000, 1), "65535 along a side"),
        (claiming(60_000, 60_000), "pixels"),
    ],
    ids=["empty", "svg", "tiff", "cut png", "cut jpeg", "large", "long", "huge"],
)
def test_a_bad_file_is_refused_with_the_cause(file, words):
    with pytest.raises(RequestError, match=words) as refusal:
        decode(file, "messages[0]")
    assert refusal.value.param == "messages[0]"


def test_only_a_jpeg_in_one_scan_may_have_more_pixels(monkeypatch):
    monkeypatch.setattr(decoding, "MAX_PIXELS", 100)
    file = saved(PICTURE, "JPEG", comment=b"\xff\xda")
    assert decode(file, "p").size == PICTURE.size
    scan = file.rindex(b"\xff\xda")
    one_channel = file[:scan] + b"\xff\xda\x00\x08\x01\x01\x00\x00\x3f\x00" + file[scan + 14 :]
    for other in (one_channel, saved(PICTURE, "JPEG", progressive=True)):
        with pytest.raises(RequestError, match="may have 100 pixels"):
            decode(other, "p")


FILES = [saved(picture(16, 12), kind) for kind in ("PNG", "JPEG", "WEBP", "GIF")]


@settings(max_examples=100)
@given(strategies.sampled_from(FILES), strategies.integers(0, 150), strategies.integers(0, 255))
def test_a_damaged_file_gives_a_picture_or_a_refusal(file, place, byte):
    try:
        assert decode(file[:place] + bytes([byte]) + file[place + 1 :], "p", 999).mode == "RGB"
    except RequestError as error:
        assert error.param == "p"  # noqa: PT017


@pytest.mark.parametrize(
    "spell",
    [
        lambda file: base64.b64encode(file).decode(),
        lambda file: base64.b64encode(file).decode().rstrip("="),
        lambda file: base64.encodebytes(file).decode().replace("\n", "\r\n"),
        lambda file: base64.urlsafe_b64encode(file).decode(),
        lambda file: quote(base64.b64encode(file), safe=""),
    ],
    ids=["plain", "unpadded", "in lines", "url-safe", "percent-encoded"],
)
def test_base64_is_read_as_clients_write_it(spell):
    for size in (100, 101, 1_000_002):
        file = np.random.default_rng(0).bytes(size)
        assert file_of(Image(url=f"DATA:image/jpg;base64,{spell(file)}")) == file


@pytest.mark.parametrize("url", ["", "cat.png", "file:///cat.png", "data:,A", "data:,%%%%%%%%%"])
def test_any_other_url_is_refused(url):
    with pytest.raises(RequestError, match=r"must begin with data:|not valid base64"):
        file_of(Image(url=url))
