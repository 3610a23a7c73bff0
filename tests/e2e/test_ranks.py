"""`--tensor-parallel-size`, with a real process for each rank."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from app.cli.check import check
from llm.errors import LoadError
from llm.settings import EngineSettings
from pool.local_model import LocalModel
from pool.settings import ModelSettings
from tests.support.adapters import make_adapter
from tests.support.engine import random_prompt
from tests.support.families import REAL_SHAPES
from tests.support.hooks import script
from tests.support.models import make_checkpoint
from tests.support.server import DEADLINE, Server, has_ended, ranks_under, user, wait_until
from tests.support.small_vocabulary import make_small_checkpoint
from tests.support.vision import data_url, make_vision_checkpoint, picture

pytestmark = pytest.mark.cpu_backend

TWO = "--tensor-parallel-size", 2
# Two key heads, which four ranks must copy.
EVEN = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "initializer_range": 0.08,
}
# Each repeats itself, so that n-grams draft.
PROMPTS = [random_prompt(length, length) * 3 for length in (2, 25, 100)]
ENDLESS = {"max_tokens": 900, "ignore_eos": True}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return make_small_checkpoint(tmp_path_factory.mktemp("even"), **EVEN)


@contextmanager
def served(model, *flags, **options):
    with Server(model, "--max-num-seqs", 4, *flags, **options) as server:
        yield server
        assert "Traceback" not in server.log


def complete(server, prompt, **fields):
    body = {"prompt": prompt, "max_tokens": 12, "temperature": 0, "logprobs": 2} | fields
    reply = server.request("/v1/completions", body | {"ignore_eos": True})
    assert reply.status == 200, reply.text
    return reply.json["choices"][0]


def scores(server, **fields):
    """Of given tokens, so that rounding cannot send two servers down different ways."""
    choice = complete(server, PROMPTS[1], echo=True, max_tokens=0, **fields)
    return choice["logprobs"]["token_logprobs"][1:]


def close_to(expected, within=0.06):
    return pytest.approx(expected, abs=within)


def assert_the_same_answer_under_any_load(server):
    fields = {"temperature": 0.8, "seed": 3, "top_p": 0.9, "frequency_penalty": 0.5}
    asks = [(prompt, each) for prompt in PROMPTS for each in ({}, fields)]
    alone = [complete(server, prompt, **each) for prompt, each in asks]
    with ThreadPoolExecutor(6) as threads:
        assert list(threads.map(lambda ask: complete(server, ask[0], **ask[1]), asks)) == alone


def test_two_ranks_serve_as_one_does_until_one_is_killed(small):
    files = set(Path("/dev/shm").iterdir())
    flags = ["--max-num-seqs", 4, "--logits-processor", "tests.support.hooks:faulty"]
    flags += ["--max-num-batched-tokens", 128, "--max-graph-capture-tokens", 64]
    with Server(small, *TWO, *flags) as server, ThreadPoolExecutor() as threads:
        with served(small) as one:
            assert scores(server) == close_to(scores(one))
            assert not ranks_under(one.process)
        assert_the_same_answer_under_any_load(server)
        for path in ("replay", "bypass"):
            assert server.metric("steps_total", path=path)
        assert "2 ranks" in server.log

        ranks = ranks_under(server.process)
        assert len(ranks) == 2
        assert not any(rank.net_connections() for rank in ranks)
        tokens = server.metric("generation_tokens_total")
        stream = threads.submit(server.chat, stream=True, messages=user("SLOW"), **ENDLESS)
        wait_until(lambda: server.metric("generation_tokens_total") > tokens)
        lingering = server.connect(is_whole=False)  # The server drains for as long as it stays.
        ranks[1].kill()
        assert json.loads(stream.result().payloads[-1])["error"]["code"] == "engine_stopped"
        assert server.request("/health").error(503)
        assert all(has_ended(rank.pid) for rank in ranks)
        lingering.close()
        assert server.process.wait(DEADLINE) == 1
        assert "rank 1 of 2 was ended by signal 9" in server.log
    assert not any("hotslot" in path.name for path in set(Path("/dev/shm").iterdir()) - files)


@pytest.mark.parametrize("setting", ["draft_model", "prompt_cache_dir"])
def test_what_needs_a_single_rank_is_refused_by_name(small, setting):
    settings = ModelSettings(model=str(small), tensor_parallel_size=2, **{setting: str(small)})
    with pytest.raises(LoadError, match=f"^{setting.replace('_', '-')} .* tensor-parallel-size"):
        LocalModel.load(settings)


@pytest.mark.slow
def test_a_rank_that_dies_while_idle_turns_health_red(small):
    with Server(small, *TWO) as server, server.connect(is_whole=False):
        ranks_under(server.process)[0].kill()
        wait_until(lambda: server.request("/health").status == 503)
        assert not ranks_under(server.process)


@pytest.mark.slow
def test_a_rank_that_hangs_is_noticed_and_ends_with_the_server(small):
    with Server(small, *TWO, "--max-step-seconds", 2) as server:
        ranks = ranks_under(server.process)
        ranks[1].suspend()
        assert server.chat().error(503)
        assert server.process.wait(DEADLINE) == 1
        wait_until(lambda: all(has_ended(rank.pid) for rank in ranks))


@pytest.mark.slow
def test_requests_finish_when_every_process_gets_sigterm(small):
    hook = "--logits-processor", "tests.support.hooks:faulty"
    with served(small, *TWO, *hook) as server, ThreadPoolExecutor() as threads:
        reply = threads.submit(server.chat, messages=user("SLOW"), max_tokens=20, ignore_eos=True)
        wait_until(lambda: server.metric("generation_tokens_total"))
        ranks = ranks_under(server.process)
        for process in (*ranks, server.process):
            process.send_signal(signal.SIGTERM)
        assert reply.result().json["usage"]["completion_tokens"] == 20
        assert server.process.wait(DEADLINE) == 0
        wait_until(lambda: all(has_ended(rank.pid) for rank in ranks))


@pytest.mark.slow
def test_a_ranks_load_error_is_one_message(tmp_path):
    folder = make_small_checkpoint(tmp_path, **EVEN)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"intermediate_size": 512}))
    server = Server(folder, *TWO)
    assert server.process.wait(DEADLINE) == 1
    assert server.log.splitlines()[-1].startswith("hotslot: ")
    assert server.log.count("mlp.") == 1
    assert "Traceback" not in server.log


@pytest.mark.slow
def test_four_ranks_draft_obey_the_hook_and_go_on_when_a_client_leaves(small):
    hook = "--logits-processor", "tests.support.hooks:scripted"
    with served(small, "--tensor-parallel-size", 4, *hook) as server, served(small) as one:
        assert scores(server) == close_to(scores(one))
        reply = server.chat(messages=user(script([500, 501] * 10)), max_tokens=30, logprobs=True)
        assert len({x["token"] for x in reply.json["choices"][0]["logprobs"]["content"][:20]}) == 2
        assert server.metric("spec_decode_num_accepted_tokens_total")
        expected = complete(server, PROMPTS[0])
        for words in range(100, 400, 30):
            server.connect(messages=user("a b " * words), **ENDLESS | {"max_tokens": 99}).close()
        wait_until(server.is_idle)
        assert complete(server, PROMPTS[0]) == expected


@pytest.mark.slow
def test_torch_runs_over_gloo_on_loopback(small):
    flags = "--backend", "torch", "--dtype", "float32"
    with served(small, *TWO, *flags) as server, served(small, *flags) as one:
        assert scores(server) == close_to(scores(one), 1e-3)
        assert complete(server, PROMPTS[2])["text"] == complete(one, PROMPTS[2])["text"]
        sockets = [each for x in ranks_under(server.process) for each in x.net_connections()]
        assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}


@pytest.mark.slow
def test_ranks_that_run_ahead_each_draw_the_same_tokens(small):
    """The `cuda` back end's kernels, in Triton's interpreter."""
    flags = "--backend", "cuda", "--dtype", "float32", "--max-num-batched-tokens", 16
    fields = {"max_tokens": 5, "temperature": 1, "seed": 1, "presence_penalty": 1}
    with served(small, *TWO, *flags) as server, served(small, *flags) as one:
        found, expected = (complete(each, PROMPTS[0], **fields) for each in (server, one))
        assert found["text"] == expected["text"]
        logprobs = expected["logprobs"]["token_logprobs"]
        assert found["logprobs"]["token_logprobs"] == close_to(logprobs, 1e-3)


@pytest.mark.slow
def test_recurrent_layers_and_experts(tmp_path):
    folder = make_checkpoint(tmp_path, **REAL_SHAPES["granite_4_mamba"])
    with served(folder, *TWO) as server, served(folder) as one:
        assert scores(server) == close_to(scores(one), 0.15)
        assert_the_same_answer_under_any_load(server)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl"])
def test_the_first_ranks_tower_feeds_every_rank(tmp_path, family):
    folder = make_vision_checkpoint(tmp_path, family, num_attention_heads=4)

    def first_logprob(server, seed):
        image = {"type": "image_url", "image_url": {"url": data_url(picture(seed=seed))}}
        reply = server.chat(
            messages=user([image, {"type": "text", "text": "What?"}]), logprobs=True
        )
        return reply.json["choices"][0]["logprobs"]["content"][0]["logprob"]

    with served(folder, *TWO) as server, served(folder) as one:
        found, expected = ([first_logprob(x, seed) for seed in range(3)] for x in (server, one))
        assert found == close_to(expected)
        assert len(set(found)) == 3


@pytest.mark.slow
def test_reloads_change_adapters_models_and_the_number_of_ranks(small, tmp_path):
    first, second = (make_adapter(small, tmp_path / str(seed), seed) for seed in range(2))

    def write(adapter, text):
        (tmp_path / "new").write_text(f'{text}\n[lora_modules]\ntuned = "{adapter}"\n')
        return (tmp_path / "new").replace(tmp_path / "hotslot.toml")

    def reload(adapter, text="tensor_parallel_size = 2"):
        write(adapter, text)
        return server.request("/v1/config/reload", b"").status

    with served(small, "--lora-modules", f"first={first}", f"second={second}") as one:
        base, expected = scores(one), [scores(one, model=name) for name in ("first", "second")]
    assert expected[0] != close_to(expected[1])
    with served(small, "--config", write(first, "tensor_parallel_size = 2")) as server:
        ranks = ranks_under(server.process)
        assert scores(server) == close_to(base)
        assert scores(server, model="tuned") == close_to(expected[0])
        assert reload(second) < 300
        assert scores(server, model="tuned") == close_to(expected[1])
        assert server.log.count("Loading the adapters") == 1

        assert reload(first, "tensor_parallel_size = 3") >= 400
        assert reload(first, "tensor_parallel_size = 2\nmax_model_len = 500") < 300
        assert scores(server, model="tuned") == close_to(expected[0])
        wait_until(lambda: ranks_under(server.process) == ranks)

        assert reload(first, "") < 300
        assert scores(server, model="tuned") == expected[0]
        wait_until(lambda: not ranks_under(server.process))


@pytest.mark.slow
def test_the_check_passes(small, capsys):
    assert check(EngineSettings(model=str(small), device="cpu", tensor_parallel_size=2))
    assert "2 ranks" in capsys.readouterr().out
    wait_until(lambda: not ranks_under(psutil.Process()))
