"""Decodes an image's file into upright RGB pixels, within limits of size."""

import binascii
import io
import math
import warnings
from urllib.parse import unquote_to_bytes

import numpy as np
from PIL import ExifTags, UnidentifiedImageError
from PIL import Image as Pillow

from llm.errors import RequestError, first_line
from llm.frontend.request import Image

MAX_PIXELS = 25_000_000
# A baseline JPEG is decoded at down to an eighth of its size, so it may have more.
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
_URL_SAFE_BASE64 = bytes.maketrans(b"-_", b"+/")

Pillow.MAX_IMAGE_PIXELS = MAX_JPEG_PIXELS  # Its own limit would refuse a phone's largest photos.
warnings.filterwarnings("ignore", module=r"PIL\.")  # Users' files must not write to the log.


def file_of(image: Image) -> bytes:
    """The bytes of a data URL, or those that the server has fetched."""
    if image.fetched is not None:
        return image.fetched
    header, comma, payload = image.url.partition(",")
    if not (comma and header.lstrip().lower().startswith("data:")):
        message = "An image's URL must begin with data:, such as data:image/png;base64, or http."
        raise RequestError(message, image.param)
    data = unquote_to_bytes(payload) if _is_quoted(payload, image) else payload.encode()
    try:
        # The decoder skips line breaks and spare padding, but not padding that is missing.
        return binascii.a2b_base64(data.translate(_URL_SAFE_BASE64) + b"==")
    except binascii.Error as error:
        raise RequestError("The image's data is not valid base64.", image.param) from error


def decode(file: bytes, param: str, most_pixels: int = WORKING_PIXELS) -> Pillow.Image:
    """An animation gives its first frame. What is transparent becomes white."""
    try:
        with Pillow.open(io.BytesIO(file), formats=_FORMATS) as opened:
            _refuse_huge(opened, param)
            size = _fitted(opened.size, most_pixels)
            opened.draft(None, size)
            opened.load()
            turn = _TURNS.get(opened.getexif().get(ExifTags.Base.Orientation, 1))
            picture = _as_rgb(opened) if opened.size == size else _shrunk(opened, size)
    except RequestError:
        raise
    except UnidentifiedImageError as error:
        raise RequestError("The image is not a JPEG, PNG, WebP or GIF file.", param) from error
    except Exception as error:  # A damaged file can make a decoder raise anything.
        raise RequestError(f"The image cannot be decoded: {first_line(error)}", param) from error
    return picture if turn is None else picture.transpose(turn)


def _is_quoted(payload: str, image: Image) -> bool:
    """Some clients percent-encode their base64. Each escape costs an object to undo."""
    escapes = payload.count("%")
    if escapes > len(payload) // 8 + 2:
        raise RequestError("The image's data is not valid base64.", image.param)
    return escapes > 0


def _refuse_huge(opened: Pillow.Image, param: str) -> None:
    width, height = opened.size
    is_baseline = opened.format in ("JPEG", "MPO") and not opened.info.get("progressive")
    most = MAX_JPEG_PIXELS if is_baseline else MAX_PIXELS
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
