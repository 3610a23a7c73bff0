"""Holds each API key to its limits: requests at once, and tokens a minute."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler

from app.config.keys import ApiKey
from app.http.errors import ApiError
from app.http.record import RECORD

TOKEN_HEADERS = tuple(f"x-ratelimit-{each}-tokens" for each in ("limit", "remaining", "reset"))


class TokenBucket:
    """The tokens that a key has used lately. They drain away at its rate.

    Any request may start while some of the limit is left. What it uses beyond that is owed, so
    no request is too large ever to run, and over time the rate still holds.
    """

    def __init__(self) -> None:
        self.limit = 1
        self._used = 0.0
        self._drained_at = time.monotonic()

    @property
    def used(self) -> float:
        now = time.monotonic()
        self._used = max(0, self._used - (now - self._drained_at) * self.limit / 60)
        self._drained_at = now
        return self._used

    def charge(self, tokens: int) -> None:
        """A negative number is given back."""
        self._used = max(0, self.used + tokens)

    def refuse_if_spent(self) -> None:
        if (excess := self.used + 1 - self.limit) > 0:
            seconds = math.ceil(60 * excess / self.limit)
            raise _over_limit(f"{self.limit} tokens a minute. Try again in {seconds}s", seconds)

    def headers(self) -> dict[str, str]:
        """OpenAI's. The reset is the time until the whole limit is free again."""
        minutes, seconds = divmod(math.ceil(60 * self.used / self.limit), 60)
        reset = f"{minutes}m{seconds}s" if minutes else f"{seconds}s"
        values = self.limit, max(0, int(self.limit - self.used)), reset
        return dict(zip(TOKEN_HEADERS, map(str, values), strict=True))


BUCKET = web.RequestKey("bucket", TokenBucket)


class Quotas:
    """Usage goes by a key's digest, so it outlasts a reload. `exempt` routes are not counted."""

    def __init__(self, exempt: set[str]) -> None:
        self._exempt = exempt
        self._open: Counter[str] = Counter()
        self._buckets: defaultdict[str, TokenBucket] = defaultdict(TokenBucket)

    @web.middleware
    async def enforce(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        record = request[RECORD]
        if not record.key or request.method != hdrs.METH_POST or record.route in self._exempt:
            return await handler(request)
        if limit := record.key.rights.tokens_per_minute:
            request[BUCKET] = self._buckets[record.key.digest]
            request[BUCKET].limit = limit
        with self._counted(record.key):
            return await handler(request)

    @contextmanager
    def _counted(self, key: ApiKey) -> Iterator[None]:
        if (limit := key.rights.concurrent_requests) and self._open[key.digest] >= limit:
            raise _over_limit(f"{limit} requests at once. Try again when one has ended", 1)
        self._open[key.digest] += 1
        try:
            yield
        finally:
            self._open[key.digest] -= 1


async def add_rate_limit_headers(request: web.Request, response: web.StreamResponse) -> None:
    if bucket := request.get(BUCKET):
        response.headers.update(bucket.headers())


def _over_limit(limit: str, retry_seconds: int) -> ApiError:
    message, headers = f"This API key's limit is {limit}.", {"Retry-After": str(retry_seconds)}
    return ApiError(429, message, code="rate_limit_exceeded", headers=headers)
