"""Decodes and tiles images for one model, and remembers the results by their digests."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from llm.errors import RequestError, first_line
from llm.frontend.images.decoding import WORKING_PIXELS, decode, file_of
from llm.frontend.request import Image
from llm.lru import LruCache
from llm.media import ImageFormat, Tile, Tiling

LOW_DETAIL_PIXELS = 512 * 512
_TILES_BYTES = 32 << 20
_LAYOUTS_BYTES = 16 << 20
_ENTRY_BYTES = 512


class _Layout(NamedTuple):
    text: str
    columns: int


@dataclass(frozen=True, kw_only=True)
class ReadImage:
    digest: bytes
    text: str  # Its tokens and their markup.
    token_count: int  # Without the markup.
    columns: int
    tiles: Callable[[], list[Tile]]


class ImageReader:
    """A chat resends its images with every turn. Those that were read before are only hashed."""

    def __init__(self, image_format: ImageFormat) -> None:
        self.format = image_format
        self._layouts = LruCache[_Layout](_LAYOUTS_BYTES)
        self._tiles = LruCache[list[Tile]](_TILES_BYTES)

    def read(self, image: Image, scope: str) -> ReadImage:
        """It is slow, so call it on a worker thread."""
        file = file_of(image)
        # With the scope in the digest, no cache's speed can tell one key what another has sent.
        hashed = hashlib.sha256(repr((scope, image.is_low_detail)).encode())
        hashed.update(file)
        digest = hashed.digest()
        tile = partial(self._tile, digest, file, image.is_low_detail, image.param)
        layout = self._layouts.get(digest) or tile()
        return ReadImage(
            digest=digest,
            text=layout.text,
            token_count=layout.text.count(self.format.token),
            columns=layout.columns,
            tiles=lambda: self._tiles.get(digest) or tile().tiles,
        )

    def _tile(self, digest: bytes, file: bytes, is_low_detail: bool, param: str) -> Tiling:
        picture = decode(file, param, LOW_DETAIL_PIXELS if is_low_detail else WORKING_PIXELS)
        try:
            tiling = self.format.tile(picture, is_low_detail)
        except ValueError as error:
            message = f"The model's processor refused the image: {first_line(error)}"
            raise RequestError(message, param) from error
        layout = _Layout(tiling.text, tiling.columns)
        self._layouts.put(digest, layout, _ENTRY_BYTES + len(tiling.text))
        self._tiles.put(digest, tiling.tiles, sum(tile.nbytes for tile in tiling.tiles))
        return tiling
