"""Reloads on a stand-in card whose memory is finite, and too small for two models."""

import asyncio
import os
import re
import shutil
import threading
from contextlib import contextmanager
from functools import partial

import pytest
from aiohttp.test_utils import TestClient, TestServer

from app.cli.commands import build_parser
from app.config.live import LiveConfig
from app.config.resolved import resolve_config
from app.http.connections import Connections
from app.http.routes import build_app
from app.state import ServerState
from llm.backends.tensors import backend as tensors
from llm.backends.tensors.sampler import Sampler
from llm.engine.loop import Engine
from llm.errors import LoadError, OverloadedError, UnavailableError
from llm.frontend.events import Finished, Token
from llm.frontend.request import RawPrompt, Request, Sampling
from llm.runner.graphs.dispatcher import GraphDispatcher
from llm.runner.model_runner import ModelRunner
from pool.catalog import Catalog
from pool.pending_model import PendingModel
from pool.settings import ModelSettings
from tests.pool.test_catalog import until
from tests.support.adapters import make_adapter
from tests.support.cards.gaudi import Gaudi
from tests.support.cards.nvidia import Nvidia
from tests.support.engine import DEADLINE
from tests.support.memory import MB
from tests.support.small_vocabulary import make_small_checkpoint

# One layer of 7 MiB. Its default cache would take 32 MiB.
SHAPE = {"num_hidden_layers": 1, "hidden_size": 256, "intermediate_size": 4096, "head_dim": 128}
SHAPE |= {"vocab_size": 32}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 4, "max_position_embeddings": 4096}
# As Llama 8B on 24 GB, the weights do not fit twice. As on 80 GB, they do, but not the cache.
SMALL_CARD, LARGE_CARD, HUGE_CARD = 12 * MB, 40 * MB, 200 * MB


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    def turn(model):
        model.lm_head.weight.neg_()

    def spoil(model):
        model.model.layers[0].self_attn.k_proj.weight[3, 5] = float("nan")

    edits = {"first": None, "second": turn, "damaged": spoil}
    make = partial(make_small_checkpoint, **SHAPE)
    return {name: make(tmp_path_factory.mktemp(name), edit=each) for name, each in edits.items()}


class Server:
    def __init__(self, folders, monkeypatch):
        self.catalog, self.folders, self.monkeypatch = Catalog(), dict(folders), monkeypatch
        self.reads = 0
        read_weights = tensors.read_weights

        def counted(*arguments):
            self.reads += 1
            read_weights(*arguments)

        monkeypatch.setattr(tensors, "read_weights", counted)
        # Warming every shape up would take seconds for each load.
        monkeypatch.setattr(GraphDispatcher, "_run_shapes", lambda *_: None)
        monkeypatch.setattr(Sampler, "_warm_up", lambda *_: None)

    async def start(self, memory, **models):
        self.card = Gaudi(memory, is_lazy=True).install(self.monkeypatch)
        self.card.workspace = memory  # It never grows, so sizes can be compared exactly.
        await self.apply(**models or {"a": self.model()})
        return self.sizes()

    def model(self, name="first", **settings):
        usual = {"enforce_eager": True, "max_num_seqs": 8, "max_num_batched_tokens": 4}
        return ModelSettings(model=str(self.folders[name]), device="hpu", **usual | settings)

    async def apply(self, **models):
        await self.catalog.apply(models)

    def reload(self, **models):
        return asyncio.create_task(self.apply(**models))

    def sizes(self):
        stats = {name: each.stats() for name, each in self.catalog.models.items()}
        return {name: (each.engine.pages, each.max_model_len) for name, each in stats.items()}

    def ask(self, name="a", tokens=3):
        async def answer():
            request = Request(
                prompts=(RawPrompt((5, 6, 7)),),
                max_tokens=tokens,
                sampling=Sampling(temperature=0),
                ignore_eos=True,
                logprobs=0,
            )
            events = [x async for some in self.catalog.models[name].generate(request) for x in some]
            assert isinstance(events[-1], Finished)
            return [each.logprobs[0].chosen.token for each in events if isinstance(each, Token)]

        return asyncio.create_task(answer())

    def waiting(self, name="a"):
        return self.catalog.models[name].stats().waiting_for_slot

    @property
    def is_swapping(self):
        return bool(self.catalog._standbys())

    @contextmanager
    def stalling(self, owner, method):
        """Calls of the method wait until the block ends. The event is set at the first."""
        entered, go_on, original = threading.Event(), threading.Event(), getattr(owner, method)

        def stalled(*arguments, **options):
            entered.set()
            go_on.wait(DEADLINE)
            return original(*arguments, **options)

        with self.monkeypatch.context() as patch:
            patch.setattr(owner, method, stalled)
            try:
                yield entered
            finally:
                go_on.set()

    @contextmanager
    def running_a_request(self, name="a"):
        """As far as a drain can tell. A stalled step would hold the device from the reload."""
        local = self.catalog.models[name].local
        local.open_requests += 1
        yield
        local.open_requests -= 1


@pytest.fixture
async def server(folders, monkeypatch):
    yield (server := Server(folders, monkeypatch))
    await server.catalog.close()


@pytest.mark.parametrize("memory", [SMALL_CARD, LARGE_CARD])
async def test_a_change_of_settings_keeps_the_weights_and_the_whole_cache(server, memory):
    sizes, answer = await server.start(memory), await server.ask()
    facts = server.catalog.models["a"].stats().facts
    await server.apply(a=server.model(max_reply_tokens=99))
    assert (server.sizes(), await server.ask(), server.reads) == (sizes, answer, 1)
    assert server.catalog.models["a"].stats().facts["Back end"] == facts["Back end"]
    assert not server.card.failed_allocations


async def test_kept_experts_are_captured_again_with_graphs(server, tmp_path):
    server.folders["experts"] = make_small_checkpoint(
        tmp_path, model_type="mixtral", num_hidden_layers=1, vocab_size=32
    )
    sizes = {"max_num_seqs": 1, "max_model_len": 8, "max_num_batched_tokens": 1}
    sizes["kv_cache_memory_bytes"] = 7 * MB
    model = partial(server.model, "experts", enforce_eager=False, **sizes)
    await server.start(SMALL_CARD, a=model())
    answer, graphs, in_use = await server.ask(), len(server.card.graphs), server.card.in_use
    await server.apply(a=model(max_reply_tokens=99))
    assert (await server.ask(), server.reads) == (answer, 1)
    assert (len(server.card.graphs), server.card.in_use) == (graphs, in_use)
    assert graphs


async def test_where_both_fit_nothing_waits_and_the_weights_are_held_once(server):
    sizes = await server.start(HUGE_CARD)
    cache, before = server.catalog.models["a"].local.account.cache_bytes, server.card.in_use
    with server.running_a_request():
        await server.apply(renamed=server.model())
        assert server.card.in_use - before < cache + MB
        assert (server.sizes(), server.reads) == ({"renamed": sizes["a"]}, 1)
    await until(lambda: not server.catalog.retiring)
    assert server.card.in_use < before + MB


async def test_running_requests_end_on_the_old_model_and_waiting_ones_get_the_new(server):
    sizes = await server.start(SMALL_CARD, a=server.model(graph_queue_size=1))
    old = await server.ask()
    with server.stalling(Engine, "_step"):
        running = server.ask()
        await until(lambda: server.catalog.models["a"].stats().slots_busy)
        waited = server.ask()
        await until(lambda: server.waiting() == 1)
        reload = server.reload(a=server.model("second"))
        await until(lambda: server.is_swapping)
        later = server.ask()
        await until(lambda: server.waiting() == 2)
        assert server.catalog.open_requests == 3
    await reload
    assert await running == old != await waited == await later == await server.ask()
    assert server.sizes() == sizes
    assert not server.card.failed_allocations


async def test_the_lines_limits_hold_during_a_swap(server):
    limits = {"max_waiting": 1, "max_wait_seconds": 1}
    await server.start(SMALL_CARD, a=server.model(**limits))
    with server.stalling(PendingModel, "load") as entered:
        reload = server.reload(a=server.model(max_reply_tokens=99, **limits))
        await until(entered.is_set)
        first, second = server.ask(), server.ask()
        with pytest.raises(OverloadedError, match="line is full"):
            await second
        with pytest.raises(OverloadedError, match="no slot came in time"):
            await first
        left = server.ask()
        await asyncio.sleep(0)
        assert server.waiting() == 1
        left.cancel()
        await until(lambda: not server.catalog.open_requests)
    await reload


async def test_what_can_be_refused_never_touches_the_old_model(server, tmp_path):
    await server.start(SMALL_CARD)
    old = server.catalog.models["a"].local
    server.folders["cut"] = shutil.copytree(server.folders["second"], tmp_path / "cut")
    os.truncate(tmp_path / "cut/model.safetensors", MB)
    for changes, cause in [
        ({"name": "cut"}, "cannot read"),
        ({"chat_template": "{% if %}"}, "template"),
        ({"kv_cache_memory_bytes": 6 * MB}, "cannot hold the weights .* and kv-cache-memory"),
        ({"enforce_eager": False, "graph_memory_bytes": 6 * MB}, "graph-memory-bytes is 6.0 MiB"),
        ({"logits_processor": "builtins:len"}, "factory failed"),
    ]:
        with server.running_a_request(), pytest.raises(LoadError, match=cause):
            await server.apply(a=server.model(**changes))
        assert server.catalog.models["a"].local is old
    assert await server.ask()


async def test_a_swap_that_fails_brings_the_old_model_back(server):
    sizes, answer = await server.start(SMALL_CARD), await server.ask()
    with server.stalling(PendingModel, "load") as entered:
        reload = server.reload(a=server.model("damaged"))
        await until(entered.is_set)
        waited = server.ask()
    with pytest.raises(LoadError, match="not finite"):
        await reload
    assert await waited == answer
    assert server.sizes() == sizes
    assert not await server.catalog.apply({"a": server.model()})
    assert (server.catalog.has_failed, server.card.failed_allocations) == (False, 0)


async def test_kept_weights_come_back_with_their_old_template(server, tmp_path, monkeypatch):
    (template := tmp_path / "chat.jinja").write_text("old {{ messages }}")
    sizes = await server.start(SMALL_CARD, a=server.model(chat_template=str(template)))
    encoder, build = server.catalog.models["a"].local.origin.frontend.encoder, ModelRunner.__init__

    def fail_once(*_):
        monkeypatch.setattr(ModelRunner, "__init__", build)
        raise RuntimeError("a fault of the card")

    monkeypatch.setattr(ModelRunner, "__init__", fail_once)
    template.write_text("new {{ messages }}")
    with pytest.raises(RuntimeError, match="a fault"):
        await server.apply(a=server.model(chat_template=str(template), max_reply_tokens=99))
    assert server.catalog.models["a"].local.origin.frontend.encoder is encoder
    assert server.sizes() == sizes
    assert (bool(await server.ask()), server.reads, server.card.failed_allocations) == (True, 1, 0)


async def test_a_model_that_cannot_be_brought_back_fails_the_server(server, monkeypatch):
    await server.start(SMALL_CARD)
    with server.stalling(PendingModel, "load") as entered:
        reload = server.reload(a=server.model("second"))
        await until(entered.is_set)
        waited = server.ask()
        server.card.memory = MB  # Another program has taken the card.
    with pytest.raises(LoadError, match="cannot hold"):
        await reload
    with pytest.raises(UnavailableError):
        await waited
    assert server.catalog.has_failed


async def test_weights_that_were_overwritten_are_tried_beside_the_old_ones(server, tmp_path):
    def overwrite(name):
        shutil.copyfile(server.folders[name] / "model.safetensors", tmp_path / "model.safetensors")

    server.folders["own"] = shutil.copytree(server.folders["first"], tmp_path, dirs_exist_ok=True)
    model = server.model("own", kv_cache_memory_bytes=20 * MB)
    sizes, answer = await server.start(LARGE_CARD, a=model), await server.ask()
    overwrite("damaged")
    with pytest.raises(LoadError, match="not finite"):
        await server.apply(a=model)
    await server.catalog.free_memory()
    overwrite("second")
    server.card.memory -= 10 * MB
    with pytest.raises(LoadError, match="could not be brought back"):
        await server.apply(a=model)
    assert await server.ask() == answer
    server.card.memory, server.reads = LARGE_CARD, 0
    await server.apply(a=model)
    assert (server.sizes(), server.reads) == (sizes, 1)
    assert await server.ask() != answer


async def test_a_drain_that_takes_too_long_gives_the_reload_up(server):
    await server.start(SMALL_CARD)
    with server.running_a_request():
        reload = server.reload(a=server.model("second", max_wait_seconds=1))
        await until(lambda: server.is_swapping)
        waited = server.ask()
        with pytest.raises(LoadError, match="did not end within max-wait-seconds"):
            await reload
        assert await waited == await server.ask()
    assert server.reads == 1


async def test_a_cache_makes_room_for_another_model_and_grows_again(server):
    alone, other = await server.start(LARGE_CARD), server.model("second")
    await server.apply(a=server.model(), b=other)
    shared = server.sizes()
    assert shared["b"][0] > 0.7 * shared["a"][0] > 0.25 * alone["a"][0]
    assert (await server.ask("a") != await server.ask("b"), server.reads) == (True, 2)

    untouched = server.catalog.models["a"].local
    await server.apply(a=server.model(), b=server.model("second", max_reply_tokens=99))
    assert server.catalog.models["a"].local is untouched
    assert server.sizes()["b"][0] > 0.9 * shared["b"][0]
    del untouched

    with server.running_a_request("b"):
        reload = server.reload(a=server.model())
        await until(lambda: server.is_swapping)
        with pytest.raises(UnavailableError, match="being removed"):
            await server.ask("b")
    await reload
    assert server.sizes() == alone
    assert (server.reads, server.card.failed_allocations) == (2, 0)


async def test_a_failed_swap_brings_back_all_of_its_models(server):
    models = {"a": server.model(), "b": server.model("second")}
    sizes = await server.start(LARGE_CARD, **models)
    with pytest.raises(LoadError, match=r"^c: .*not finite"):
        await server.apply(
            a=server.model(), c=server.model("damaged", kv_cache_memory_bytes=20 * MB)
        )
    assert server.sizes() == sizes
    assert await server.ask("a") != await server.ask("b")
    assert not await server.catalog.apply(models)


async def test_a_model_that_fits_is_added_and_removed_without_a_swap(server):
    await server.start(HUGE_CARD)
    first = server.catalog.models["a"].local
    await server.apply(a=server.model(), b=server.model("second"))
    assert len(set(server.sizes().values())) == 1
    await server.apply(a=server.model())
    assert server.catalog.models["a"].local is first


async def test_a_load_waits_for_a_model_that_was_removed_earlier(server):
    sizes = await server.start(SMALL_CARD)
    with server.running_a_request():
        await server.apply()
        reload = server.reload(b=server.model("second"))
        await asyncio.sleep(0.3)
        assert server.reads == 1
    await reload
    assert server.sizes() == {"b": sizes["a"]}


async def test_a_shutdown_during_the_drain_leaves_the_old_model_to_finish(server):
    await server.start(SMALL_CARD)
    with server.running_a_request():
        reload = server.reload(a=server.model("second"))
        await until(lambda: server.is_swapping)
        waited = server.ask()
        server.catalog.is_draining = True
        with pytest.raises(LoadError, match="shutting down"):
            await reload
    assert (bool(await waited), server.reads) == (True, 1)


@pytest.mark.parametrize("grace_ends", [False, True])
async def test_a_shutdown_during_the_load_serves_the_line_or_refuses_it(server, grace_ends):
    await server.start(SMALL_CARD)
    with server.stalling(PendingModel, "load") as entered:
        reload = server.reload(a=server.model(max_reply_tokens=99))
        await until(entered.is_set)
        waited, server.catalog.is_draining = server.ask(), True
        await until(lambda: server.catalog.open_requests == 1)
        if grace_ends:
            await server.catalog.close()
            with pytest.raises(UnavailableError, match="shutting down"):
                await waited
    if grace_ends:
        with pytest.raises(LoadError, match="shutting down"):
            await reload
    else:
        assert await waited
        await reload


async def test_clients_see_only_a_pause(server, tmp_path):
    def write(name):
        (tmp_path / "a.toml").write_text(
            f'device = "hpu"\nenforce_eager = true\nmax_num_seqs = 8\nmax_num_batched_tokens = 4\n'
            f'[models.a]\nmodel = "{server.folders[name]}"'
        )

    async def complete():
        body = {"prompt": [5, 6], "max_tokens": 3, "ignore_eos": True, "stream": True}
        reply = await client.post("/v1/completions", json=body)
        return reply.status, '"finish_reason":"length"' in await reply.text()

    write("first")
    sizes = await server.start(SMALL_CARD)
    flags = build_parser().parse_args(["serve", "--config", str(tmp_path / "a.toml")])
    state = ServerState(server.catalog, LiveConfig(partial(resolve_config, flags, {})))
    async with TestClient(TestServer(build_app(state, Connections(lambda: DEADLINE)))) as client:
        assert await complete() == (200, True)
        write("second")
        with server.stalling(PendingModel, "load") as entered:
            reload = asyncio.ensure_future(client.post("/v1/config/reload"))
            await until(entered.is_set)
            replies = asyncio.gather(*(complete() for _ in range(12)))
            await until(lambda: server.waiting() == 12)
            for path in ("/health", "/v1/models", "/metrics"):
                assert (await client.get(path)).status == 200
        assert (await reload).ok
        assert await replies == [(200, True)] * 12
    assert server.sizes() == sizes


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
async def test_quantized_weights_on_cuda_are_kept_as_adapters_come_and_go(server, tmp_path):
    shape = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "head_dim": 32}
    base = make_small_checkpoint(tmp_path / "base", num_hidden_layers=1, vocab_size=32, **shape)
    adapter = {"tuned": str(make_adapter(base, tmp_path / "adapter", strength=3))}
    Nvidia().install(server.monkeypatch)
    sizes = {"max_num_seqs": 1, "max_num_batched_tokens": 4, "max_model_len": 32}
    model = partial(ModelSettings, model=str(base), dtype="float32", quantization="int8", **sizes)
    answers = []
    for adapters in (None, adapter, None):
        await server.apply(a=model(lora_modules=adapters, device="cuda"))
        await until(lambda: not server.catalog.retiring)
        assert re.match(
            "cuda, float32, .* weights", server.catalog.models["a"].stats().facts["Back end"]
        )
        answers.append(await server.ask())
    assert (answers, server.reads) == ([answers[0]] * 3, 1)
