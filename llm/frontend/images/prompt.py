"""Lays out the images of one chat in its prompt: their tokens, their spans and their positions."""

import re
from collections.abc import Callable
from itertools import accumulate

import numpy as np

from llm.errors import RequestError
from llm.frontend.abandonment import stop_if_abandoned
from llm.frontend.grammar.schema_tree import Json
from llm.frontend.images.decoding import pixels_of, with_file
from llm.frontend.images.messages import MARK, with_image_parts, with_unread_noted
from llm.frontend.images.reader import ImageReader, ReadImage
from llm.frontend.request import Chat, Request
from llm.frontend.text.pieces import TokenIds
from llm.frontend.text.template import ChatTemplate
from llm.frontend.text.typed_tokens import BEFORE_TYPED
from llm.media import Media, Positions, Span

MAX_REQUEST_PIXELS = 1_000_000_000
_TOO_MANY_PIXELS = f"A request's images may total {MAX_REQUEST_PIXELS} pixels."


class PromptImages:
    """The chat is rendered with marks in place of its images, perhaps several times over.

    Only the images of the messages that are rendered are read. `check_tokens` is given how many
    tokens those have so far, and raises if reading more would be in vain.
    """

    def __init__(
        self,
        reader: ImageReader,
        chat: Chat,
        request: Request,
        check_tokens: Callable[[int], None],
    ) -> None:
        self._images = list(map(with_file, chat.images))
        self._is_tools = [each.role == "tool" for each in chat.messages for _ in each.images]
        self._reader = reader
        self._format = reader.format
        self._scope = request.cache_scope
        self._param = chat.param
        self._check_tokens = check_tokens
        self._read: dict[int, ReadImage] = {}
        # Tools' images that the model gets as notes, each with the reason.
        self._unread = dict.fromkeys(self._past_pixel_limit(), _TOO_MANY_PIXELS)
        self._shown: list[ReadImage] = []
        # Each rendering shows the chat's last few images, so their tokens tell which.
        self._shown_by_tokens: dict[int, list[ReadImage]] = {}

    def shape(self, conversation: list[Json], template: ChatTemplate) -> list[Json]:
        """Reads the images that are marked in it, and returns it in the template's form."""
        self._shown, tokens = [], 0
        for message in conversation:
            for number in map(int, MARK.findall(message["content"])):
                if image := self._image(number):
                    self._shown.append(image)
                    self._check_tokens(tokens := tokens + image.token_count)
        self._shown_by_tokens[tokens] = self._shown
        if self._unread:
            conversation = [with_unread_noted(each, self._unread) for each in conversation]
        # A template for text alone gets the marks, and they are replaced afterwards.
        takes_parts = self._format.placeholder in template.with_image
        return list(map(with_image_parts, conversation)) if takes_parts else conversation

    def expand(self, text: str) -> str:
        """Replaces each image in the rendered chat with its tokens."""
        placeholder = re.escape(self._format.placeholder)
        first, *others = re.split(
            f"(?<!{BEFORE_TYPED}){placeholder}", MARK.sub(lambda _: self._format.placeholder, text)
        )
        if len(others) != len(self._shown):
            message = f"The chat template shows {len(others)} images, not {len(self._shown)}."
            raise RequestError(message, self._param)
        pairs = zip(self._shown, others, strict=True)
        return first + "".join(image.text + after for image, after in pairs)

    def media(self, tokens: TokenIds) -> Media | None:
        """For the tokens of one of the renderings."""
        found = np.flatnonzero(np.array(tokens) == self._format.token_id).astype(np.int32)
        if (shown := self._shown_by_tokens.get(len(found))) is None:
            message = f"The prompt holds {self._format.token} outside of an image."
            raise RequestError(message, self._param)
        if not shown:
            return None
        ends = list(accumulate(image.token_count for image in shown[:-1]))
        spans = tuple(
            Span(digest=image.digest, positions=positions, tiles=image.tiles)
            for image, positions in zip(shown, np.split(found, ends), strict=True)
        )
        columns = [image.columns for image in shown]
        return Media(
            spans=spans,
            rope_positions=_rope_positions(len(tokens), spans, columns) if all(columns) else None,
            format=self._format,
        )

    def _past_pixel_limit(self) -> set[int]:
        """Users' images count first, and then tools' from the newest back."""
        room, past = MAX_REQUEST_PIXELS, set()
        for number in sorted(range(len(self._images)), key=lambda n: (self._is_tools[n], -n)):
            stop_if_abandoned()
            if (room := room - pixels_of(self._images[number])) >= 0:
                continue
            if not self._is_tools[number]:
                raise RequestError(_TOO_MANY_PIXELS, self._param)
            past.add(number)
        return past

    def _image(self, number: int) -> ReadImage | None:
        """A client cannot take back what its tool returned, so only a user's image is refused."""
        if number not in self._read and number not in self._unread:
            stop_if_abandoned()
            try:
                self._read[number] = self._reader.read(self._images[number], self._scope)
            except RequestError as error:
                if not self._is_tools[number]:
                    raise
                self._unread[number] = str(error)
        return self._read.get(number)


def _rope_positions(length: int, spans: tuple[Span, ...], columns: list[int]) -> Positions:
    """An image takes one moment of time. The text after it counts on from its longer side."""
    positions = np.repeat(np.arange(length, dtype=np.int32)[:, None], 3, axis=1)
    for span, width in zip(spans, columns, strict=True):
        grid, first = positions[span.start : span.end], int(positions[span.start, 0])
        grid[:] = first
        grid[:, 1:] += np.stack(np.divmod(np.arange(len(grid)), width), axis=1)
        positions[span.end :] -= len(grid) - max(width, len(grid) // width)
    return positions
