"""All that the server sees of a model: plain data through two calls."""

from collections.abc import AsyncGenerator, Mapping
from typing import Protocol

from msgspec import Struct

from llm.engine.stats import EngineStats
from llm.frontend.events import Event
from llm.frontend.request import Request, Task
from pool.settings import ModelSettings
from pool.sizing import PoolSize


class Stats(Struct, frozen=True, kw_only=True):
    engine: EngineStats
    facts: dict[str, str]
    max_model_len: int
    task: Task = "generate"
    pool: PoolSize
    slots_free: int
    slots_busy: int
    slots_built: int
    waiting_for_slot: int
    replicas: int | None = None  # How many serve now. None for a local model.
    min_replicas: int = 0
    reads_images: bool = False


class ModelService(Protocol):
    def generate(self, request: Request) -> AsyncGenerator[list[Event], None]:
        """The request's events. Closing the generator cancels it.

        A refusal is raised before the first event: `RequestError`, `OverloadedError` or
        `UnavailableError`.
        """

    def stats(self) -> Stats: ...


class ServedModel(ModelService, Protocol):
    @property
    def source(self) -> object:
        """Changes when it, or an adapter of it, has been loaded again."""


class Models(Protocol):
    """The served models by name."""

    is_draining: bool
    own_names: dict[str, str]  # By each name that a model answers to, `*` included.

    @property
    def models(self) -> Mapping[str, ServedModel]: ...

    @property
    def has_failed(self) -> bool: ...

    @property
    def has_hung(self) -> bool: ...

    @property
    def retiring(self) -> int: ...

    @property
    def open_requests(self) -> int: ...

    async def apply(self, wanted: Mapping[str, ModelSettings]) -> bool: ...

    async def free_memory(self) -> None: ...

    async def close(self) -> None: ...
