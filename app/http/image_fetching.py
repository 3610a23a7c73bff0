"""Fetches a request's remote images, from the hosts that the server's settings allow."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Collection
from contextlib import aclosing
from urllib.parse import quote, urljoin, urlsplit

import aiohttp
from msgspec.structs import replace
from yarl import URL

from app.config.settings import Settings
from app.http.held_bytes import HeldBytes
from llm.errors import RequestError
from llm.frontend.events import Event
from llm.frontend.request import Chat, Image, Message, Request
from pool.service import ModelService, Stats

FETCH_SECONDS = 20  # For all of a request's images.
MAX_REDIRECTS = 3
# The parser of URLs holds the GIL, and keeps the latest in a cache.
MAX_URL_CHARACTERS = 16 << 10
_REDIRECTS = (301, 302, 303, 307, 308)
_SCHEMES = ("http", "https")
_URL_PUNCTUATION = "%/?:@!$&'()*+,;=[]"


def is_allowed(url: URL, domains: Collection[str]) -> bool:
    """A domain is a whole host name or address. With a port, it allows only that port."""
    allowed = (URL(f"//{domain}") for domain in domains)
    return url.scheme in _SCHEMES and any(
        each.host == url.host and each.explicit_port in (None, url.port) for each in allowed
    )


def _as_written(text: str) -> URL:
    """yarl would rewrite the escapes, which a URL's signature may cover."""
    url, parts = URL(text), urlsplit(text)
    path, query = (quote(each, safe=_URL_PUNCTUATION) for each in (parts.path, parts.query))
    return URL.build(
        scheme=url.scheme, authority=url.raw_authority, path=path, query_string=query, encoded=True
    )


def _is_remote(image: Image) -> bool:
    return image.url[:16].lstrip().lower().startswith(("http:", "https:"))


class FetchingModel:
    """A model whose requests may name images by their URLs."""

    def __init__(self, model: ModelService, settings: Settings, held: HeldBytes) -> None:
        self._model = model
        self._settings = settings
        self._held = held

    def generate(self, request: Request) -> AsyncGenerator[list[Event], None]:
        if any(map(_is_remote, request.images)) and self.stats().reads_images:
            return self._fetch_and_generate(request)
        return self._model.generate(request)

    def stats(self) -> Stats:
        return self._model.stats()

    async def _fetch_and_generate(self, request: Request) -> AsyncGenerator[list[Event], None]:
        with self._held.holding(request.tenant) as hold:
            fetched = await _Fetch(hold, self._settings).request(request)
            async with aclosing(self._model.generate(fetched)) as batches:
                async for events in batches:
                    yield events


class _Fetch:
    """One request's downloads, which together may be as large as a body."""

    def __init__(self, hold: Callable[[int], None], settings: Settings) -> None:
        self._nbytes = 0
        self._hold = hold
        self._domains = settings.allowed_media_domains
        self._most_bytes = settings.max_body_bytes
        self._deadline = asyncio.get_running_loop().time() + FETCH_SECONDS
        self._files: dict[str, bytes] = {}

    async def request(self, request: Request) -> Request:
        [chat] = request.prompts
        assert isinstance(chat, Chat)
        messages = list(chat.messages)
        places = [index for index, message in enumerate(messages) if message.images][::-1]
        # No cookie is kept, and nothing is decompressed: the limit is on the bytes as they come.
        async with aiohttp.ClientSession(
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            headers={"Accept": "image/*", "Accept-Encoding": "identity", "User-Agent": "hotslot"},
        ) as session:
            # Tools' images come last, and the newest first, so that stale ones are left out.
            for index in sorted(places, key=lambda index: messages[index].role == "tool"):
                messages[index] = await self._message(session, messages[index])
        prompts = (replace(chat, messages=tuple(messages)),)
        return replace(request, prompts=prompts, nbytes=request.nbytes + self._nbytes)

    async def _message(self, session: aiohttp.ClientSession, message: Message) -> Message:
        """The model gets a note for a tool's image that cannot be fetched."""
        images = []
        for image in reversed(message.images):
            try:
                file = await self._file(session, image) if _is_remote(image) else None
                images.append(replace(image, file=file))
            except RequestError as error:
                if message.role != "tool":
                    raise
                images.append(replace(image, fault=str(error)))
        return replace(message, images=tuple(reversed(images)))

    async def _file(self, session: aiohttp.ClientSession, image: Image) -> bytes:
        try:
            if len(image.url) > MAX_URL_CHARACTERS:
                raise ValueError(f"its URL has more than {MAX_URL_CHARACTERS} characters")
            if (file := self._files.get(image.url)) is not None:
                # Each use is hashed, and sent to a replica.
                self._check_size(self._nbytes + len(file))
                self._count(len(file))
            else:
                async with asyncio.timeout_at(self._deadline):
                    self._files[image.url] = await self._follow(session, image.url.strip())
            return self._files[image.url]
        except TimeoutError:
            reason = f"a request's images must all arrive within {FETCH_SECONDS} seconds"
        except aiohttp.ClientError as error:
            reason = f"the connection failed ({type(error).__name__})"
        except ValueError as error:
            reason = str(error)[:300]
        raise RequestError(f"The image cannot be fetched: {reason}.", image.param)

    async def _follow(self, session: aiohttp.ClientSession, text: str) -> bytes:
        for _ in range(MAX_REDIRECTS + 1):
            if not is_allowed(url := _as_written(text), self._domains):
                raise ValueError(
                    f"{(url.host_port_subcomponent or url.scheme)[:100]!r} is not among the "
                    "server's allowed-media-domains; send the image as a data URL"
                )
            async with session.get(url, allow_redirects=False) as response:
                if response.status == 200:
                    return await self._body(response)
                if response.status not in _REDIRECTS or "Location" not in response.headers:
                    raise ValueError(f"its server answered with status {response.status}")
                text = urljoin(text, response.headers["Location"])
        raise ValueError(f"it is redirected more than {MAX_REDIRECTS} times")

    async def _body(self, response: aiohttp.ClientResponse) -> bytes:
        pieces = []
        self._check_size(self._nbytes + (response.content_length or 0))
        async for piece in response.content.iter_any():
            pieces.append(piece)
            self._count(len(piece))
        return b"".join(pieces)

    def _count(self, nbytes: int) -> None:
        self._nbytes += nbytes
        self._check_size(self._nbytes)
        self._hold(nbytes)

    def _check_size(self, nbytes: int) -> None:
        if nbytes > self._most_bytes:
            raise ValueError(f"a request's images may total {self._most_bytes} bytes")
