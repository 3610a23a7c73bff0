import asyncio
import copy
import gc
import shutil
import threading
import weakref

import pytest
from msgspec.structs import replace

from llm.errors import LoadError
from llm.frontend.events import Finished
from llm.frontend.request import RawPrompt, Request
from llm.memory.ledger import Ledger
from pool.catalog import Catalog
from pool.local_model import LocalModel
from pool.pending_model import PendingModel
from pool.settings import ModelSettings
from tests.support.engine import DEADLINE
from tests.support.families import VARIANTS
from tests.support.models import edit_json, make_small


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
    return catalog.models["a"].local._model.builder.backend


async def test_a_retired_models_weights_are_freed(small):
    catalog = Catalog()
    await catalog.apply(models(small))
    await ask(catalog)
    weights = weakref.ref(backend_of(catalog)._decoder.embedding.data)
    assert not await catalog.apply(models(small))
    assert await catalog.apply(models(small, max_model_len=99))
    await until(lambda: not catalog.retiring)
    assert weights() is None
    await catalog.close()


async def test_a_hang_in_a_retired_model_whose_client_has_left_is_still_a_failure(small):
    catalog, entered, release = Catalog(), threading.Event(), threading.Event()
    await catalog.apply(models(small))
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


@pytest.fixture(scope="module")
def damaged(tmp_path_factory):
    def spoil(model):
        model.model.layers[1].self_attn.k_proj.weight[3, 5] = float("nan")

    return make_small(tmp_path_factory.mktemp("damaged"), edit=spoil)


async def test_a_model_that_fails_its_trial_does_not_replace_the_old_one(small, damaged):
    catalog = Catalog()
    await catalog.apply(models(small))
    with pytest.raises(LoadError, match="a trial generation gave logits that are not finite"):
        await catalog.apply(models(damaged))
    assert isinstance((await ask(catalog))[-1][-1], Finished)
    await catalog.close()


async def test_at_the_first_start_a_failed_trial_is_a_warning(damaged, caplog):
    catalog = Catalog()
    await catalog.apply(models(damaged))
    assert "Requests to a are likely to fail: a trial generation" in caplog.text
    await catalog.close()


@pytest.mark.parametrize("backend", ["cpu", "hpu", "torch"])
def test_a_replicas_load_is_refused_by_its_trial(damaged, backend):
    with pytest.raises(LoadError, match="not finite"):
        LocalModel.load(models(damaged, backend=backend)["a"])


@pytest.mark.parametrize("variant", ["nemotron_3", "gpt_oss"])
def test_the_trial_leaves_no_trace(variant, tmp_path):
    folder = make_small(tmp_path / "model", **VARIANTS[variant])
    settings = models(folder, prompt_cache_dir=str(tmp_path / "prompts"))["a"]
    local = LocalModel(PendingModel(settings, Ledger()))
    before, files = copy.deepcopy(local.stats()), sorted(tmp_path.rglob("*"))
    local.try_generating()
    assert (local.stats(), sorted(tmp_path.rglob("*"))) == (before, files)
    assert not local._model.engine.core.cache.pool.touched


async def test_a_reload_parses_the_tokenizer_again_only_if_a_file_has_changed(small, tmp_path):
    catalog, folder = Catalog(), shutil.copytree(small, tmp_path / "model")

    async def tokenizer(**settings):
        await catalog.apply(models(folder, **settings))
        return catalog.models["a"].local._model.jobs.vocabulary.tokenizer

    first = await tokenizer()
    assert await tokenizer(max_model_len=99) is first
    edit_json(folder / "tokenizer_config.json", eos_token="<|endoftext|>")
    assert await tokenizer(max_model_len=99) is not first
    await catalog.close()


async def test_models_that_retire_together_are_all_freed(small):
    catalog, gate = Catalog(), threading.Event()
    await catalog.apply(dict.fromkeys("ab", models(small)["a"]))
    locals_ = [each.local for each in catalog.models.values()]
    first, second = map(weakref.ref, locals_)
    # The first one's collection lasts until the second is garbage too, as a large model's would.
    weakref.finalize(locals_[0], gate.wait, DEADLINE)
    for each in locals_:
        each.cycle = each
    locals_[1].open_requests = 1
    del locals_, each
    gc.disable()
    try:
        await catalog.apply({})
        await until(lambda: first() is None)
        second().open_requests = 0
        await until(lambda: not catalog._ledger._accounts)
        await asyncio.sleep(0.2)
        gate.set()
        await until(lambda: not catalog.retiring)
        assert second() is None
    finally:
        gate.set()
        gc.enable()
