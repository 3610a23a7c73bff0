"""`hotslot serve` with a stand-in hub. The client reads its variables on import, so none forks."""

import shutil

import pytest

from tests.support.hub import REPO, serving_hub
from tests.support.models import edit_json
from tests.support.server import DEADLINE, Server, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture
def hub(tiny, tmp_path):
    with serving_hub(shutil.copytree(tiny, tmp_path / "repo"), tmp_path / "cache") as hub:
        yield hub


def test_the_next_start_removes_what_sigterm_left_of_a_download(hub):
    commit = hub.tags["v1"] = hub.commit()
    edit_json(hub.folder / "config.json", model_type="made_up")
    environment = hub.environment | {"HOTSLOT_REVISION": "v1"}
    hub.may_send_weights.clear()
    stopped = Server(REPO, environment=environment, is_fresh=True)
    try:
        wait_until(lambda: hub.fetched_weights() or stopped.process.poll() is not None)
        stopped.process.terminate()
        assert stopped.process.wait(DEADLINE) == 0, stopped.log
    finally:
        stopped.__exit__()
    assert list(hub.cache.rglob("*.incomplete"))
    hub.may_send_weights.set()
    with Server(REPO, environment=environment, is_fresh=True) as server:
        assert server.chat().status == 200
        assert commit in server.log
    assert not list(hub.cache.rglob("*.incomplete"))
