"""Short versions of `benchmarks.endurance`."""

import pytest

from benchmarks.endurance.answers import answers
from benchmarks.endurance.body_cases import CONTEXT, cases
from benchmarks.endurance.burst import burst
from benchmarks.endurance.client import KEYS, write_keys
from benchmarks.endurance.reloads import reloads, write_config
from benchmarks.endurance.soak import soak
from benchmarks.endurance.team_soak import TeamSoak, write_team_config
from benchmarks.harness import HOTSLOT, launched, serving
from benchmarks.harness import Server as Measured
from tests.support.models import make_checkpoint
from tests.support.server import Server

pytestmark = pytest.mark.cpu_backend


async def test_a_burst_and_a_soak_on_a_full_cache_leak_no_slot_block_or_memory(tiny):
    flags = "--max-waiting", "64", "--max-num-seqs", "32", "--kv-cache-memory-bytes", "512K"
    with serving(str(tiny), *flags, "--max-model-len", "512") as server:
        verdicts, _ = await burst(server, 500)
        assert set(verdicts) == {"whole", "refused"}
        soaked = await soak(server, seconds=3, cache_tokens=4000)
        assert server.metric("num_preemptions_total") > 0
    assert {"whole"} < set(soaked.verdicts) <= {"whole", "bad request", "left"}
    assert soaked.held == 0
    assert soaked.resident_mb[1] < 1.05 * soaked.resident_mb[0]


async def test_reloads_lose_no_request_and_leave_no_memory(small, tmp_path):
    write_config(config := tmp_path / "hotslot.toml", str(small))
    with launched([HOTSLOT, "serve", "--config", str(config), "--port", "0"]) as server:
        verdicts, (before, after) = await reloads(server, config, str(small), rounds=3, clients=20)
    assert set(verdicts) == {"whole"}
    assert after < 1.1 * before


async def test_answers_are_the_same_when_keys_share_the_steps(small, tmp_path):
    flags = "--api-key-file", str(write_keys(tmp_path)), "--max-num-batched-tokens", "600"
    with Server(small, "--speculation", "off", *flags) as forked:
        server = Measured(forked.url, forked.process.pid, ready_s=0)
        lengths = [900, 10, 700, 33, 1, 640, 64, 300]
        assert await answers(server, lengths, spread_seconds=0.01) == {"same": len(lengths)}


async def test_four_keys_with_large_bodies_and_reloads_lose_nothing(tmp_path):
    model = str(make_checkpoint(tmp_path / "model", max_position_embeddings=CONTEXT))
    large = [case for case in cases() if case.path == "/detokenize"]
    write_team_config(config := tmp_path / "hotslot.toml", model)
    with launched([HOTSLOT, "serve", "--config", str(config), "--port", "0"]) as server:
        trial = TeamSoak(server.with_key(KEYS["light"]), config, model, reload_seconds=1)
        verdicts, (settled, _, at_end), held = await trial.run(large, settling_seconds=1, seconds=1)
    assert set(verdicts["heavy"]) == set(verdicts["light"]) == {"whole"}
    assert set(verdicts["mixed"]) <= {"whole", "bad request", "left"}
    assert set(verdicts["large"]) == set(verdicts["reloads"]) == {"as expected"}
    assert held == 0
    assert at_end < 1.1 * settled
