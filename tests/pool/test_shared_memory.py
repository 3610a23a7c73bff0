"""Several models in one process, which plan on one ledger."""

import shutil

import pytest

from llm.errors import LoadError
from llm.frontend.events import Finished
from llm.frontend.request import RawPrompt, Request
from pool.catalog import Catalog
from pool.settings import ModelSettings
from tests.pool.test_catalog import until
from tests.support.memory import MB, set_free_memory
from tests.support.models import make_small

FREE = 40 * MB


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its default cache would be larger than the machine."""
    return make_small(tmp_path_factory.mktemp("long"), max_position_embeddings=4096, head_dim=64)


@pytest.fixture
async def catalog(monkeypatch):
    set_free_memory(monkeypatch, FREE)
    yield (catalog := Catalog())
    await catalog.close()


def model(folder, **settings):
    sizes = {"max_num_seqs": 64, "max_num_batched_tokens": 64}
    return ModelSettings(model=str(folder), device="cpu", **sizes | settings)


def caches(catalog):
    cores = {name: each.local._model.engine.core for name, each in catalog.models.items()}
    return {
        n: x.cache.pool.size * x.runner.traits.cache_layout.page_bytes for n, x in cores.items()
    }


async def answers(catalog, name, tokens):
    request = Request(prompts=(RawPrompt(tuple([7] * tokens)),), max_tokens=2)
    batches = [events async for events in catalog.models[name].generate(request)]
    return isinstance(batches[-1][-1], Finished)


async def test_three_default_caches_share_the_memory_evenly(catalog, folder):
    await catalog.apply(dict.fromkeys("abc", model(folder)))
    assert len(set(caches(catalog).values())) == 1
    assert 0.7 * FREE < sum(caches(catalog).values()) < 0.875 * FREE
    assert {each.stats().max_model_len for each in catalog.models.values()} == {4096}


async def test_the_first_default_cache_leaves_room_for_the_last_models_own(catalog, folder):
    await catalog.apply({"a": model(folder), "b": model(folder, kv_cache_memory_bytes=32 * MB)})
    assert caches(catalog)["b"] == 32 * MB
    assert 2 * MB < caches(catalog)["a"] < 4 * MB


async def test_caches_that_fit_only_one_at_a_time_are_refused_before_any_load(
    catalog, folder, monkeypatch
):
    monkeypatch.delattr("pool.pending_model.load_model")
    with pytest.raises(LoadError, match=r"^c: .* other models will need; it would fit with --kv-c"):
        await catalog.apply(dict.fromkeys("abc", model(folder, kv_cache_memory_bytes=15 * MB)))


async def test_a_running_cache_makes_room_and_gets_it_back(catalog, folder, tmp_path):
    await catalog.apply(alone := {"a": model(folder)})
    whole = caches(catalog)
    (shutil.copytree(folder, tmp_path / "cut") / "model.safetensors").write_bytes(b"cut")
    with pytest.raises(LoadError, match="cannot read"):
        await catalog.apply(alone | {"b": model(tmp_path / "cut", kv_cache_memory_bytes=34 * MB)})
    assert caches(catalog) == whole
    await catalog.apply(alone | {"b": model(folder, kv_cache_memory_bytes=34 * MB)})
    assert caches(catalog)["a"] < 4 * MB < whole["a"]
    assert await answers(catalog, "a", tokens=4090)
    await catalog.apply(alone)
    await until(lambda: caches(catalog) == whole)


async def test_a_reload_gets_as_large_a_cache_as_the_old_model_had(catalog, folder, monkeypatch):
    await catalog.apply({"a": model(folder)})
    old = caches(catalog)["a"]
    # As if requests had filled it.
    pool = catalog.models["a"].local._model.engine.core.cache.pool
    pool.release(pool.allocate(pool.size))
    set_free_memory(monkeypatch, FREE - old)
    await catalog.apply({"a": model(folder, max_model_len=4000)})
    assert caches(catalog)["a"] == pytest.approx(old, rel=0.02)


async def test_new_weights_must_fit_beside_the_old_ones(catalog, folder, monkeypatch):
    await catalog.apply({"a": model(folder)})
    set_free_memory(monkeypatch, MB / 10)
    with pytest.raises(LoadError, match=r"cannot hold the weights: .*a restart would also free"):
        await catalog.apply({"a": model(folder, max_model_len=4000)})
    assert await answers(catalog, "a", tokens=5)


async def test_a_context_that_was_asked_for_may_take_more_than_the_default_share(
    catalog, folder, monkeypatch
):
    set_free_memory(monkeypatch, 3.2 * MB)
    await catalog.apply({"a": model(folder, max_model_len=4096)})
    assert caches(catalog)["a"] == 2 * MB
