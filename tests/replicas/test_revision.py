import shutil

import psutil
import pytest

from tests.support.adapters import make_adapter
from tests.support.cluster import replicas_under
from tests.support.hub import REPO, serving_hub
from tests.support.models import edit_json
from tests.support.server import Server


@pytest.mark.slow
def test_a_replica_that_starts_after_a_push_gets_the_same_commit(tiny, tmp_path):
    with (
        serving_hub(shutil.copytree(tiny, tmp_path / "repo"), tmp_path / "cache") as hub,
        Server(REPO, "--replicas", 1, environment=hub.environment, is_fresh=True) as server,
    ):
        answer = server.chat().content
        assert hub.commit() in server.log
        edit_json(hub.folder / "config.json", model_type="made_up")
        [replica] = replicas_under(server.process)
        replica.kill()
        psutil.wait_procs([replica])
        assert server.chat().content == answer
        assert sum(path.endswith("/revision/main") for path in hub.requests) == 1


@pytest.mark.slow
def test_a_replica_that_starts_after_a_push_gets_the_same_adapter(tiny, tmp_path):
    flags = ["--replicas", 1, "--lora-modules", f"tuned={REPO}"]
    with (
        serving_hub(make_adapter(tiny, tmp_path / "repo"), tmp_path / "cache") as hub,
        Server(tiny, *flags, environment=hub.environment, is_fresh=True) as server,
    ):
        answer = server.chat(model="tuned").content
        assert answer != server.chat().content
        make_adapter(tiny, hub.folder, seed=1)
        [replica] = replicas_under(server.process)
        replica.kill()
        psutil.wait_procs([replica])
        assert server.chat(model="tuned").content == answer
        assert sum(path.endswith("/revision/main") for path in hub.requests) == 1
