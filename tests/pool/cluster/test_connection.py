import signal
import sys

import pytest
import ray

from llm.errors import LoadError
from pool.cluster.connection import Connection, _keeping_sigterm, _portable, resources_of
from pool.settings import ModelSettings


@pytest.mark.parametrize(
    ("given", "sent"),
    [("prompts", "{here}/prompts"), ("/var/prompts", "/var/prompts"), ("~/prompts", "~/prompts")],
)
def test_a_relative_prompt_cache_is_in_the_frontends_folder(given, sent, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = _portable(ModelSettings(prompt_cache_dir=given))
    assert settings.prompt_cache_dir == sent.format(here=tmp_path)


@pytest.mark.parametrize(
    ("given", "sent"),
    [("m.gguf", "{here}/m.gguf"), ("all:Q8_0", "{here}/all:Q8_0"), ("a/b:Q8_0", "a/b:Q8_0")],
)
def test_a_relative_gguf_model_is_in_the_frontends_folder(given, sent, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.gguf").touch()
    (tmp_path / "all").mkdir()
    settings = _portable(ModelSettings(model=given, draft_model=given))
    assert settings.model == settings.draft_model == sent.format(here=tmp_path)


def cluster_of(monkeypatch, *nodes, is_local=False):
    """A stand-in for nodes with cards."""
    table = [{"NodeID": str(n), "Resources": each, "Alive": True} for n, each in enumerate(nodes)]
    total = {name: sum(each.get(name, 0) for each in nodes) for name in ("CPU", "GPU", "HPU")}
    monkeypatch.setattr(ray, "nodes", lambda: table)
    monkeypatch.setattr(ray, "cluster_resources", lambda: total)
    connection = Connection.__new__(Connection)
    connection.is_local = is_local
    return connection


@pytest.mark.parametrize(
    ("card", "options"),
    [("GPU", {"num_gpus": 4, "resources": {}}), ("HPU", {"num_gpus": 0, "resources": {"HPU": 4}})],
)
def test_a_replica_takes_a_card_for_each_rank_on_one_node(card, options, monkeypatch):
    connection = cluster_of(monkeypatch, *({"CPU": 16, card: n} for n in (2, 3, 4)))
    placed = connection.placed(ModelSettings(tensor_parallel_size=4), 1)
    assert resources_of(placed) == {"num_cpus": 4} | options
    assert connection.node_for(placed) == "2"
    assert not connection.could_hold(connection.placed(ModelSettings(tensor_parallel_size=8), 1))


def test_a_local_ray_with_too_few_cards_for_the_ranks_is_refused(monkeypatch):
    connection = cluster_of(monkeypatch, {"CPU": 16, "GPU": 6}, is_local=True)
    connection.placed(ModelSettings(tensor_parallel_size=2, replicas=3), 3)
    with pytest.raises(LoadError, match="needs 4 GPUs, and Ray finds 6 for 2"):
        connection.placed(ModelSettings(tensor_parallel_size=4, replicas=2), 2)


def test_a_replica_on_a_cpu_gets_a_core_for_each_rank(monkeypatch):
    placed = cluster_of(monkeypatch, {"CPU": 4}).placed(ModelSettings(tensor_parallel_size=2), 4)
    assert resources_of(placed) == {"num_cpus": 2, "num_gpus": 0, "resources": {}}


def test_a_sigterm_that_ray_catches_as_it_starts_reaches_our_handler():
    def start_as_ray_does():
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(number))
        signal.raise_signal(signal.SIGTERM)

    before = signal.signal(signal.SIGTERM, ours := lambda *_: sys.exit(0))
    try:
        with pytest.raises(SystemExit, match=r"^0$"), _keeping_sigterm():
            start_as_ray_does()
        assert signal.getsignal(signal.SIGTERM) is ours
    finally:
        signal.signal(signal.SIGTERM, before)
