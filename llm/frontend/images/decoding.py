"""Decodes an image's file into upright RGB pixels, within limits of size."""

import binascii
import io
import math
import re
import warnings
from contextlib import suppress
from urllib.parse import quote

import numpy as np
from msgspec.structs import replace
from PIL import ExifTags, UnidentifiedImageError
from PIL import Image as Pillow

from llm.errors import RequestError, first_line
from llm.frontend.request import Image

MAX_PIXELS = 50_000_000
# A JPEG in one scan is decoded at down to an eighth of its size, so it may have more.
MAX_JPEG_PIXELS = 256_000_000
MAX_SIDE = 65_535
# A larger image is shrunk before the processor copies it several times.
WORKING_PIXELS = 2048 * 2048

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF")
_BAND_PIXELS = 1 << 20
_LANCZOS_REACH = 3  # In pixels of the result.
# What turns an image upright, by its EXIF orientation.
_TURNS = {
    2: Pillow.Transpose.FLIP_LEFT_RIGHT,
    3: Pillow.Transpose.ROTATE_180,
    4: Pillow.Transpose.FLIP_TOP_BOTTOM,
    5: Pillow.Transpose.TRANSPOSE,
    6: Pillow.Transpose.ROTATE_270,
    7: Pillow.Transpose.TRANSVERSE,
    8: Pillow.Transpose.ROTATE_90,
}
# What precedes a sequential JPEG's first scan: its frame, tables, metadata and comments.
_SEQUENTIAL_MARKERS = {0xC0, 0xC1, 0xC4, 0xDB, 0xDD, *range(0xE0, 0xF0), 0xFE}
_START_OF_SCAN = b"\xff\xda"
_DATA_URL = re.compile(r"\s{0,16}data:[^,]{0,256},", re.IGNORECASE)
_BASE64_PIECE = 1 << 20
_URL_SAFE = bytes.maketrans(b"-_", b"+/")

Pillow.MAX_IMAGE_PIXELS = MAX_JPEG_PIXELS  # Its own limit would refuse a phone's largest photos.
warnings.filterwarnings("ignore", module=r"PIL\.")  # Users' files must not write to the log.


def file_of(image: Image) -> bytes:
    """The bytes of a data URL, or those that the server has fetched."""
    if image.file is not None:
        return image.file
    if image.fault:
        raise RequestError(image.fault, image.param)
    url = image.url
    if not (header := _DATA_URL.match(url)):
        message = "An image's URL must begin with data:image/png;base64, or the like, or http."
        raise RequestError(message, image.param)
    if "%" in url:
        for character in "+/=":
            url = url.replace(quote(character, safe=""), character)
    pieces, rest = [], b""
    try:
        # In pieces, since each call holds the GIL.
        for start in range(header.end(), len(url), _BASE64_PIECE):
            rest += url[start : start + _BASE64_PIECE].encode().translate(_URL_SAFE, b"= \t\r\n")
            whole = len(rest) // 4 * 4
            pieces.append(binascii.a2b_base64(rest[:whole], strict_mode=True))
            rest = rest[whole:]
        pieces.append(binascii.a2b_base64(rest + b"=" * (-len(rest) % 4), strict_mode=True))
    except binascii.Error as error:
        raise RequestError("The image's data is not valid base64.", image.param) from error
    return b"".join(pieces)


def with_file(image: Image) -> Image:
    """A broken data URL stays as it is, and is refused only if the image is read."""
    with suppress(RequestError):
        return replace(image, file=file_of(image))
    return image


def decode(file: bytes, param: str, most_pixels: int = WORKING_PIXELS) -> Pillow.Image:
    """An animation gives its first frame. What is transparent becomes white."""
    try:
        with Pillow.open(io.BytesIO(file), formats=_FORMATS) as opened:
            _refuse_huge(opened, file, param)
            size = _fitted(opened.size, most_pixels)
            opened.draft(None, size)
            opened.load()
            turn = _turn_of(opened)
            picture = _as_rgb(opened) if opened.size == size else _shrunk(opened, size)
    except RequestError:
        raise
    except UnidentifiedImageError as error:
        raise RequestError("The image is not a JPEG, PNG, WebP or GIF file.", param) from error
    except Exception as error:  # A damaged file can make a decoder raise anything.
        raise RequestError(f"The image cannot be decoded: {first_line(error)}", param) from error
    return picture if turn is None else picture.transpose(turn)


def pixels_of(image: Image) -> int:
    """Reads the file's header alone. One that would be refused for that costs nothing to decode."""
    with suppress(Exception):
        file = image.file or b""
        with Pillow.open(io.BytesIO(file), formats=_FORMATS) as opened:
            _refuse_huge(opened, file, image.param)
            return opened.width * opened.height
    return 0


def _turn_of(opened: Pillow.Image) -> Pillow.Transpose | None:
    with suppress(Exception):  # Damaged metadata leaves the picture as it is stored.
        return _TURNS.get(opened.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def _is_one_scan(jpeg: bytes, channels: int) -> bool:
    """With several scans, the decoder holds the coefficients of the whole image at full size."""
    at = 2
    while jpeg[at] == 0xFF and jpeg[at + 1] in _SEQUENTIAL_MARKERS:
        at += 2 + int.from_bytes(jpeg[at + 2 : at + 4])
    return jpeg[at : at + 2] == _START_OF_SCAN and jpeg[at + 4] == channels


def _refuse_huge(opened: Pillow.Image, file: bytes, param: str) -> None:
    width, height = opened.size
    is_light = opened.format in ("JPEG", "MPO") and _is_one_scan(file, len(opened.getbands()))
    most = MAX_JPEG_PIXELS if is_light else MAX_PIXELS
    if width * height > most or max(width, height) > MAX_SIDE:
        raise RequestError(
            f"The image has {width} by {height} pixels. Such a file may have {most} pixels, and "
            f"{MAX_SIDE} along a side.",
            param,
        )


def _fitted(size: tuple[int, int], most_pixels: int) -> tuple[int, int]:
    width, height = size
    scale = min(1, math.sqrt(most_pixels / (width * height)))
    return max(1, int(width * scale)), max(1, int(height * scale))


def _as_rgb(picture: Pillow.Image) -> Pillow.Image:
    if picture.mode.startswith("I"):  # Converting 16-bit grey would clip it, not scale it.
        values = np.asarray(picture)
        grey = (values >> 8).astype(np.uint8)
        grey[values == picture.info.get("transparency", -1)] = 255
        picture = Pillow.fromarray(grey)
    if not picture.has_transparency_data:
        return picture.convert("RGB")
    white = Pillow.new("RGBA", picture.size, "white")
    return Pillow.alpha_composite(white, picture.convert("RGBA")).convert("RGB")


def _shrunk(picture: Pillow.Image, size: tuple[int, int]) -> Pillow.Image:
    """Works on a band of rows at a time, so that the large image is never copied whole."""
    (width, height), result = size, Pillow.new("RGB", size)
    scale = picture.height / height
    rows, margin = max(1, int(_BAND_PIXELS / picture.width / scale)), _LANCZOS_REACH * scale + 1
    for first in range(0, height, rows):
        end = min(first + rows, height)
        top = max(0, int(first * scale - margin))
        bottom = min(picture.height, int(end * scale + margin))
        band = _as_rgb(picture.crop((0, top, picture.width, bottom)))
        box = (0, first * scale - top, picture.width, min(end * scale, bottom) - top)
        result.paste(band.resize((width, end - first), Pillow.Resampling.LANCZOS, box), (0, first))
    return result
