import json
from pathlib import Path

import pytest

from benchmarks.peers.ik_llama import IkLlama
from benchmarks.workloads import CHAT, LONG, SOLO

RATES = {"f16": [1000], "q8_0": [500]}
STREAM_RATES = {"f16": [80, 95, 200], "q8_0": [100, 100, 100]}
SECONDS = {"f16": 16, "q8_0": 8}


def output(self, program, cache, *flags):
    if program == "llama-batched-bench":
        return (
            "|    PP |     TG |    B |   N_KV |   T_PP s | S_PP t/s |      T s |    S t/s |\n"
            f"|   230 |    127 |   16 |   5712 |    3.000 |  1226.67 | {SECONDS[cache]:8.3f} |"
            "   714.00 |\n"
        )
    rates = (STREAM_RATES if "-gp" in flags else RATES)[cache]
    return f"Repacked 211 tensors\n{json.dumps([{'samples_ts': rates}])[:-2]}\n}}]"


@pytest.fixture
def peer(monkeypatch):
    monkeypatch.setattr(IkLlama, "_run", output)
    return IkLlama(Path("bin"), Path("model.gguf"))


def test_each_workload_takes_the_better_cache(peer):
    figures = peer.measure()
    assert (figures[SOLO], figures[CHAT], figures[LONG]) == (100, 16 * 128 / 8, 4)


def test_only_a_cache_that_was_far_behind_is_left_out_later(peer):
    assert peer.measure().keys() - peer.measure().keys() == {f"{CHAT} f16", f"{LONG} q8_0"}
