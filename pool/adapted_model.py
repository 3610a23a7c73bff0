"""A served model under the name of one of its LoRA adapters."""

from collections.abc import AsyncGenerator

from msgspec.structs import replace

from llm.frontend.events import Event
from llm.frontend.request import Request
from pool.service import ModelService, Stats


class AdaptedModel:
    def __init__(self, base: ModelService, adapter: str) -> None:
        self._base = base
        self._adapter = adapter

    def generate(self, request: Request) -> AsyncGenerator[list[Event], None]:
        return self._base.generate(replace(request, adapter=self._adapter))

    def stats(self) -> Stats:
        return self._base.stats()
