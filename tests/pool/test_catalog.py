import asyncio
import threading
import weakref

import pytest
from msgspec.structs import replace

from llm.errors import LoadError
from llm.frontend.request import RawPrompt, Request
from pool.catalog import Catalog
from pool.settings import ModelSettings
from tests.support.engine import DEADLINE


def models(folder, **settings):
    return {"a": ModelSettings(model=str(folder), device="cpu", **settings)}


async def ask(catalog):
    request = Request(prompts=(RawPrompt("Hi"),), max_tokens=2)
    return [events async for events in catalog.models["a"].generate(request)]


async def until(condition):
    async with asyncio.timeout(DEADLINE):
        while not condition():
            await asyncio.sleep(0.02)


def backend_of(catalog):
    return catalog.models["a"].local._model.engine.core.backend


async def test_a_retired_models_weights_are_freed(tiny):
    catalog = Catalog()
    await catalog.apply(models(tiny))
    await ask(catalog)
    weights = weakref.ref(backend_of(catalog)._decoder.embedding.data)
    assert not await catalog.apply(models(tiny))
    assert await catalog.apply(models(tiny, max_model_len=99))
    await until(lambda: not catalog.retiring)
    assert weights() is None
    await catalog.close()


async def test_a_hang_in_a_retired_model_whose_client_has_left_is_still_a_failure(tiny):
    catalog, entered, release = Catalog(), threading.Event(), threading.Event()
    await catalog.apply(models(tiny))
    local = catalog.models["a"].local
    backend_of(catalog).sample = lambda *_: (entered.set(), release.wait(DEADLINE))
    asking = asyncio.create_task(ask(catalog))
    try:
        await until(entered.is_set)
        await catalog.apply({})
        asking.cancel()
        # Only now is the limit short, so that a busy machine cannot trip it too early.
        local.settings = replace(local.settings, max_step_seconds=1)
        await until(lambda: not catalog.retiring)
        assert catalog.has_failed
    finally:
        release.set()
    with pytest.raises(LoadError, match="shutting down"):
        await catalog.apply({})
