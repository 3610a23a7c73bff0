"""A prompt restored from disk gives the bits of a computed one, whatever happens on the way."""

import os
import queue
import random
import shutil
import threading
from contextlib import contextmanager
from functools import cache

import pytest

from llm.backends import prompt_cache
from llm.cache import disk
from llm.cache.files import CacheFolder
from llm.errors import LoadError
from llm.frontend.events import ends_choice
from tests.support.engine import DEADLINE, Harness, job, random_prompt
from tests.support.families import VARIANTS
from tests.support.kernels import BUILDS
from tests.support.models import edit_json, make_small
from tests.support.server import wait_until

PROMPT = random_prompt(300)
JOB = job(PROMPT)
# Between them, these have every kind of state.
FAMILIES = {
    "biases": {"paged"},
    "deepseek_v3": {"paged"},
    "gpt_oss": {"paged", "window"},
    "llama4_scout": {"paged", "chunked"},
    "qwen3_5_moe": {"paged", "recurrent"},
    "nemotron_3": {"paged", "recurrent"},
}


def slow(name):
    return pytest.param(name, marks=pytest.mark.slow)


@cache
def checkpoint(name, parent):
    config = VARIANTS[name] | {"max_position_embeddings": 2048}
    return make_small(parent / f"disk_{name}", **config)


def serve(model, folder=None, **settings):
    settings = {"enforce_eager": True, "threads": 1, "slots": 4} | settings
    return Harness(model, prompt_cache_dir=folder and str(folder), **settings)


def run(model, folder, *jobs, **settings):
    """Serves the jobs one by one, from a start to a stop."""
    with serve(model, folder, **settings) as harness:
        return [harness.run(each)[0] for each in jobs]


def cached_tokens(model, folder, a_job=JOB, **settings):
    return run(model, folder, a_job, **settings)[0].usage.cached_tokens


def entry_files(folder):
    """The oldest first, and without the digests of weights."""
    paths = (path for path in folder.iterdir() if path.stat().st_size > 1000)
    return sorted(paths, key=lambda path: path.stat().st_mtime_ns)


@pytest.fixture
def model(request, tmp_path_factory):
    return checkpoint(getattr(request, "param", "biases"), tmp_path_factory.getbasetemp())


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def computed(model, folder):
    """JOB's result, which leaves its prompt in the folder."""
    return run(model, folder, JOB)[0]


@contextmanager
def held_up(method, after=0):
    """Makes the folder's calls wait, but for the first few. Yields a wait for one to do so."""
    original, reached, gate = getattr(CacheFolder, method), threading.Event(), threading.Event()
    calls = []

    def slow(*arguments):
        assert threading.current_thread().name != "engine"
        calls.append(arguments)
        if len(calls) > after:
            reached.set()
            gate.wait(DEADLINE)
        return original(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CacheFolder, method, slow)
        try:
            yield lambda: reached.wait(DEADLINE)
        finally:
            gate.set()


def submit(harness, slot, a_job):
    """Returns a function that waits for the job's result."""
    ends = queue.SimpleQueue()
    harness._results.pop(slot, None)

    def observe(events):
        if ends_choice(events):
            harness._results[slot].events += events
            ends.put(harness._results[slot])

    harness.engine.submit(harness.contexts[slot], a_job, observe)
    return lambda: ends.get(timeout=DEADLINE)


@pytest.mark.parametrize(
    ("model", "kinds"), FAMILIES.items(), ids=list(FAMILIES), indirect=["model"]
)
def test_every_kind_of_state_resumes_after_a_restart_with_the_same_bits(model, kinds, folder):
    document = random_prompt(1100)
    [first] = run(model, folder, job(document, 70))
    jobs = [
        job(document[:1050] + random_prompt(40, seed=1)),
        job(document),
        job([*document, *first.tokens, *random_prompt(9, seed=2)]),
    ]
    expected = run(model, None, *jobs)
    with serve(model, folder, threads=2, max_num_batched_tokens=50) as harness:
        results = [harness.run(each)[0] for each in jobs]
        stats = harness.engine.stats()
    assert {group.split("_")[0] for group in stats.cache_bytes} == kinds
    assert [result.usage.cached_tokens for result in results] == [1024, 1088, 1152]
    assert all(a.same_as(b) for a, b in zip(results, expected, strict=True))
    assert stats.prompt_cache_restored_tokens == 1152
    assert stats.pages_used == 0


@pytest.mark.parametrize("model", ["biases", slow("qwen3_5_moe")], indirect=True)
def test_an_evicted_prompt_comes_back_from_disk(model, folder, computed):
    layout = serve(model).backend.cache_layout
    size = layout.sequence_pages(352, 352) * layout.page_bytes
    other = job(random_prompt(340, seed=1))
    for path, hit in [(None, 0), (folder, 288)]:
        *_, again = run(model, path, JOB, other, JOB, kv_cache_memory_bytes=size, max_model_len=352)
        assert again.usage.cached_tokens == hit
        assert again.same_as(computed)


@pytest.mark.parametrize("model", ["biases", slow("qwen3_5_moe")], indirect=True)
def test_damage_costs_only_what_depends_on_it_and_heals(model, folder, computed):
    for damaged, expected in [(1, 256), (None, 0)]:
        for path in entry_files(folder)[:damaged]:
            content = path.read_bytes()
            path.write_bytes(content[:48] + b"\xff" * (len(content) - 48))  # These are NaNs.
        [result] = run(model, folder, JOB)
        assert result.usage.cached_tokens == expected
        assert result.same_as(computed)
    assert cached_tokens(model, folder) == 288


def test_a_scope_finds_only_its_own_prompts_and_no_file_shows_it(model, folder):
    scopes = ["a" * 64, "b" * 64, ""]
    jobs = [job(PROMPT, cache_scope=scope) for scope in scopes]
    run(model, folder, jobs[0])
    results = run(model, folder, *reversed(jobs))
    assert [result.usage.cached_tokens for result in results] == [0, 0, 288]
    stored = b"".join(path.name.encode() + path.read_bytes() for path in folder.iterdir())
    assert scopes[0].encode() not in stored
    assert bytes.fromhex(scopes[0]) not in stored


def test_only_what_changes_the_bits_misses(model, folder, computed, monkeypatch):
    assert cached_tokens(model, folder, quantization="int8") == 0
    for build in BUILDS[1:][-1:]:
        assert cached_tokens(model, folder, build=build) == 0
    [drafted] = run(model, folder, JOB, draft_model=str(model))
    assert drafted.usage.cached_tokens == 288
    assert drafted.same_as(computed)
    monkeypatch.setattr(prompt_cache, "code_digest", lambda: b"another build")
    assert cached_tokens(model, folder) == 0


@pytest.mark.parametrize("file", ["ops/rope.py", "cpu/_kernels_avx2.abi3.so"])
def test_a_build_is_named_by_its_python_and_its_kernels(tmp_path, file):
    (path := tmp_path / file).parent.mkdir()
    digests = set()
    for content in (b"old", b"new", b"old"):
        path.write_bytes(content)
        digests.add(prompt_cache.code_digest.__wrapped__(tmp_path))
    assert len(digests) == 2


def test_weights_count_by_their_content_which_is_hashed_once(model, folder, computed, caplog):
    caplog.set_level("INFO")
    copy = shutil.copytree(model, folder.parent / "copy")
    for hashes in (1, 1):
        assert cached_tokens(copy, folder) == 288
        assert caplog.text.count("Hashing") == hashes
    weights = copy / "model.safetensors"
    before, content = weights.stat(), weights.read_bytes()
    with weights.open("r+b") as file:
        file.write(content[:-2] + bytes([content[-2] ^ 1]))
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert cached_tokens(copy, folder) == 0
    edit_json(copy / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 777.0})
    assert cached_tokens(copy, folder) == 0


def test_weights_that_change_while_they_load_are_refused(model, folder, monkeypatch):
    copy = shutil.copytree(model, folder.parent / "copy")
    monkeypatch.setattr(
        "llm.runner.graphs.dispatcher.GraphDispatcher.warm_up",
        lambda _: (copy / "model.safetensors").touch(),
    )
    with pytest.raises(LoadError, match="changed while it was loading"):
        serve(copy, folder)


def test_the_budget_keeps_the_start_of_a_prompt_and_what_was_used_last(model, folder, computed):
    size = entry_files(folder)[0].stat().st_size
    assert cached_tokens(model, folder, prompt_cache_bytes=20 * size + 999) == 288
    second, third = (job(random_prompt(300, seed)) for seed in (1, 2))
    # Only memory serves JOB the second time, and that counts as a use too.
    run(model, folder, JOB, second, JOB, third, prompt_cache_bytes=20 * size + 999)
    assert len(entry_files(folder)) == 20
    results = run(model, folder, JOB, second, third)
    assert [result.usage.cached_tokens for result in results] == [288, 64, 288]
    long = job(random_prompt(1500, seed=3))
    run(model, folder, long, prompt_cache_bytes=20 * size + 999)
    assert cached_tokens(model, folder, long) == 640


def test_a_short_text_is_not_saved(model, folder):
    run(model, folder, job(PROMPT[:200]))
    assert not entry_files(folder)


def test_others_run_during_a_restore_and_one_prefix_is_read_once(model, folder, computed):
    with serve(model, folder) as harness:
        with held_up("read", after=3) as reached:
            restored = [submit(harness, slot, JOB) for slot in (0, 1)]
            assert reached()
            for length in (20, 400):
                other = submit(harness, 2, job(random_prompt(length, seed=1)))()
                assert len(other.tokens) == 8
            assert harness.engine.stats().waiting == 2
        for result in [wait() for wait in restored]:
            assert result.usage.cached_tokens == 288
            assert result.same_as(computed)
        read = harness.engine.stats().prompt_cache_read_bytes
    assert read // entry_files(folder)[0].stat().st_size == 9


@pytest.mark.parametrize(("readers", "done"), [(1, 3), (4, 0)])
def test_a_client_may_leave_during_a_restore(model, folder, computed, readers, done, monkeypatch):
    monkeypatch.setattr(disk, "_READERS", readers)
    with serve(model, folder) as harness:
        stats, entry_pages = harness.engine.stats, harness.backend.cache_layout.tables
        with held_up("read", after=done) as reached:
            submit(harness, 0, JOB)
            assert reached()
            harness.engine.withdraw(harness.contexts[0])
            wait_until(lambda: 0 < stats().pages_used <= readers * entry_pages)  # Being read.
            assert submit(harness, 0, job(PROMPT[:200]))().usage.cached_tokens == 32 * done
        wait_until(lambda: stats().pages_used == 0)
        assert harness.run(JOB)[0].same_as(computed)


def test_a_running_request_takes_a_restores_pages_and_is_not_preempted(model, folder, computed):
    layout = serve(model).backend.cache_layout
    size = layout.sequence_pages(352, 352) * layout.page_bytes
    with serve(model, folder, kv_cache_memory_bytes=size, max_model_len=352) as harness:
        with held_up("read", after=3) as reached:
            restored = submit(harness, 0, JOB)
            assert reached()
            # Each of the four readers may still hold one of the eleven entries.
            assert len(submit(harness, 1, job([7], 220))().tokens) == 220
        assert restored().same_as(computed)
        stats = harness.engine.stats()
    assert (stats.preemptions, stats.prefix_cache_hits, stats.pages_used) == (0, 288, 0)


@pytest.mark.parametrize("model", ["biases", slow("gpt_oss"), slow("qwen3_5_moe")], indirect=True)
def test_preempted_requests_keep_their_bits(model, folder):
    jobs = [job(random_prompt(260, seed), 120) for seed in range(3)]
    with serve(model) as harness:
        expected, layout = harness.run(*jobs), harness.backend.cache_layout
    # Two can start together, but they cannot both finish.
    size = 2 * layout.sequence_pages(288, 32) * layout.page_bytes
    sizes = {"kv_cache_memory_bytes": size, "max_model_len": 384, "max_num_batched_tokens": 32}
    for _ in ("saving", "restoring"):
        with serve(model, folder, **sizes) as harness:
            assert all(a.same_as(b) for a, b in zip(harness.run(*jobs), expected, strict=True))
            stats = harness.engine.stats()
        assert stats.preemptions > 0
        assert stats.pages_used == 0
    assert stats.prompt_cache_restored_tokens > 0


def test_an_entry_that_is_evicted_while_it_is_written_is_not_saved(model, folder):
    layout = serve(model).backend.cache_layout
    size = layout.sequence_pages(352, 352) * layout.page_bytes
    other = job(random_prompt(340, seed=1))
    harness = serve(model, folder, kv_cache_memory_bytes=size, max_model_len=352)
    with harness, held_up("write") as reached:
        [expected] = harness.run(JOB)
        assert reached()
        harness.run(other)
    again, other_again = run(model, folder, JOB, other)
    assert (again.usage.cached_tokens, other_again.usage.cached_tokens) == (0, 320)
    assert again.same_as(expected)


@pytest.mark.parametrize("method", ["has", "read"])
def test_a_disk_that_hangs_stops_neither_requests_nor_the_shutdown(
    model, folder, computed, method, monkeypatch
):
    monkeypatch.setattr(disk, "STALL_SECONDS", 0.05)
    monkeypatch.setattr(disk, "_FLUSH_SECONDS", 0.05)
    monkeypatch.setattr("llm.engine.loop._DISK_POLL_SECONDS", 0.01)
    harness = serve(model, folder)
    with held_up(method), held_up("touch"), harness:
        [result] = harness.run(JOB)
    assert result.usage.cached_tokens == 0
    assert result.same_as(computed)


def test_a_stop_saves_the_requests_that_it_cuts_short_and_ends_the_threads(model, folder):
    before = set(threading.enumerate())
    with serve(model, folder, speculation="off") as harness:
        # The engine's own thread delivers, so it stops right after this token.
        def stop_at_the_hundredth(_):
            if harness.engine.stats().generation_tokens == 100:
                harness.engine._refuse_new_work()

        long = job(PROMPT, 600, temperature=1, seed=1)
        harness.engine.submit(harness.contexts[0], long, stop_at_the_hundredth)
        wait_until(lambda: harness.engine.stats().generation_tokens >= 100)
    wait_until(lambda: set(threading.enumerate()) <= before)
    assert cached_tokens(model, folder, job(PROMPT + harness._results[0].tokens[:100])) == 384


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"backend": "torch"}, "prompt-cache-dir applies to the cpu back end only"),
        ({"prompt_cache_bytes": 5000}, r"prompt-cache-bytes is 5000, but .* needs more than \d+"),
        ({"folder": None, "prompt_cache_bytes": 2**30}, "needs prompt-cache-dir"),
        ({"folder": "~no-such-user/cache"}, "no such user"),
    ],
)
def test_settings_that_cannot_work_are_refused(model, folder, settings, message):
    with pytest.raises(LoadError, match=message):
        serve(model, **{"folder": folder} | settings)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["biases", "llama4_scout", "qwen3_5_moe"], indirect=True)
def test_two_cramped_engines_share_a_folder_while_clients_come_and_go(model, folder):
    draw = random.Random(0)
    stems = [random_prompt(330, seed) for seed in range(4)]
    jobs = [
        job(draw.choice(stems)[: draw.randint(250, 330)] + random_prompt(n, n), draw.randint(1, 90))
        for n in range(12)
    ]
    expected, layout = run(model, None, *jobs), serve(model).backend.cache_layout
    size = layout.sequence_pages(448, 64) * layout.page_bytes
    sizes = {"kv_cache_memory_bytes": 2 * size, "prompt_cache_bytes": 4 * size}
    sizes |= {"max_model_len": 448, "max_num_batched_tokens": 64}
    with serve(model, folder, **sizes) as one, serve(model, folder, **sizes) as other:
        for _ in range(40):
            waits = []
            for harness in (one, other):
                submit(harness, 3, draw.choice(jobs))
                for slot, index in enumerate(draw.choices(range(len(jobs)), k=3)):
                    waits.append((submit(harness, slot, jobs[index]), expected[index]))
                harness.engine.withdraw(harness.contexts[3])
            assert all(wait().same_as(result) for wait, result in waits)
        for stats in (one.engine.stats, other.engine.stats):
            wait_until(lambda stats=stats: stats().pages_used == 0)
            assert stats().prompt_cache_restored_tokens > 0
            assert stats().prompt_cache_evictions > 0
            assert stats().prompt_cache_failed_reads == 0
