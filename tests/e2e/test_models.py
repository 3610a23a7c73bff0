"""Several models from one file, which changes while they serve."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.hooks import GATE_VARIABLE
from tests.support.server import Server, user, wait_until


class Deployed:
    def __init__(self, folder, tiny):
        self.path, self.gate, self.tiny = folder / "hotslot.toml", folder / "gate", tiny

    def write(self, **tables):
        text = 'logits_processor = "tests.support.hooks:faulty"\nsse_keep_alive_seconds = 1\n'
        for name, lines in tables.items():
            text += f'[models.{name}]\nmodel = "{self.tiny}"\n{lines}\n'
        self.path.with_suffix(".new").write_text(text)
        self.path.with_suffix(".new").replace(self.path)

    def apply(self, **tables):
        self.write(**tables)
        return self.server.request("/v1/config/reload", b"")

    def contexts(self):
        return {m["id"]: m["max_model_len"] for m in self.server.request("/v1/models").json["data"]}

    def hold_a_slot(self, threads, model):
        """Until the gate opens."""
        self.gate.unlink(missing_ok=True)
        held = threads.submit(self.server.chat, model=model, messages=user("GATE"), max_tokens=900)
        wait_until(lambda: self.server.metric("slots", state="busy", model_name=model))
        return held


@pytest.fixture(scope="module")
def deployed(tmp_path_factory, tiny):
    deployed = Deployed(tmp_path_factory.mktemp("deployed"), tiny)
    deployed.write(a="", b="max_model_len = 99")
    environment = {GATE_VARIABLE: str(deployed.gate)}
    with Server(None, "--config", deployed.path, environment=environment) as deployed.server:
        yield deployed
        assert "Traceback" not in deployed.server.log


def test_each_model_has_its_own_name_and_pool(deployed):
    server = deployed.server
    assert deployed.contexts() == {"a": 1024, "b": 99}
    assert server.chat(model="b").json["model"] == "b"
    assert [server.metric("prompt_tokens_total", model_name=name) for name in "ab"] == [0, 31]
    assert server.chat().error(400)["param"] == "model"
    assert server.chat(model="c").error(404)


def test_an_edit_is_noticed_and_a_bad_one_changes_nothing(deployed):
    server = deployed.server
    deployed.write(a="", c="")
    wait_until(lambda: deployed.contexts() == {"a": 1024, "c": 1024})
    for bad, cause in [
        ("max_model_len = many", "line 9"),
        ("max_num_seqs = 0", "hotslot.toml:9: 'max_num_seqs' cannot be 0"),
        ("max_model_len = 5000", "d: max-model-len is 5000"),
        ("graph_queue_size = -7", "-7"),
    ]:
        assert cause in deployed.apply(a="max_waiting = 1", d=f"\n{bad}").error(412)["message"]
        assert cause in server.log
        assert deployed.contexts() == {"a": 1024, "c": 1024}
        assert server.chat(model="c").status == 200
    assert "names no model" in deployed.apply().error(412)["message"]
    failed = server.metric("config_reloads_total", outcome="failed")
    server.process.send_signal(signal.SIGHUP)
    wait_until(lambda: server.metric("config_reloads_total", outcome="failed") > failed)


def test_a_running_request_finishes_on_the_old_model_and_a_waiting_one_moves(deployed, stream):
    server = deployed.server
    deployed.apply(a="graph_queue_size = 1")
    with ThreadPoolExecutor() as threads:
        running = deployed.hold_a_slot(threads, "a")
        waiting = threads.submit(server.ask, stream, model="a")
        wait_until(lambda: server.metric("num_requests_waiting"))
        deployed.apply(a="graph_queue_size = 1\nmax_model_len = 999\nmax_waiting = 0")
        assert waiting.result().usage["completion_tokens"] == 8
        assert not running.done()
        assert server.metric("models_retiring") >= 1
        deployed.gate.touch()
        assert running.result().json["choices"][0]["finish_reason"] == "stop"
    wait_until(lambda: not server.metric("models_retiring"))


def test_a_pool_grows_and_shrinks_without_loading_the_weights(deployed):
    server = deployed.server
    deployed.apply(a="graph_queue_size = 1")
    loads = server.log.count("INFO Loading")
    with ThreadPoolExecutor() as threads:
        running = deployed.hold_a_slot(threads, "a")
        waiting = threads.submit(server.chat, model="a")
        wait_until(lambda: server.metric("num_requests_waiting"))
        deployed.apply(a="graph_queue_size = 3")
        assert waiting.result().status == 200
        deployed.apply(a="graph_queue_size = 1\nmax_wait_seconds = 2")
        late, late_stream = (threads.submit(server.chat, stream=s) for s in (False, True))
        assert late.result().error(429)["code"] == "server_overloaded"
        assert late.result().headers["Retry-After"]
        [error] = late_stream.result().payloads
        assert "server_overloaded" in error
        deployed.gate.touch()
        assert running.result().status == 200
    assert server.log.count("INFO Loading") == loads
    assert server.metric("slots", state="free") == 1


def test_a_retired_model_finishes_its_line(deployed):
    server = deployed.server
    deployed.apply(a="graph_queue_size = 1", b="")
    with ThreadPoolExecutor() as threads:
        running = deployed.hold_a_slot(threads, "a")
        waiting = threads.submit(server.chat, model="a")
        wait_until(lambda: server.metric("num_requests_waiting"))
        deployed.apply(b="max_reply_tokens = 2")
        assert server.chat(model="a").error(404)
        deployed.gate.touch()
        assert running.result().status == waiting.result().status == 200
    assert server.chat().json["usage"]["completion_tokens"] == 2


@pytest.mark.cpu_backend
def test_a_model_whose_captures_run_out_of_memory_serves_eagerly(deployed):
    server, long = deployed.server, user("word " * 100)
    deployed.apply(a="", b='logits_processor = "tests.support.hooks:short_of_memory"')
    assert "No graph for 256 tokens, so eager: out of memory" in server.log
    assert (
        server.chat(model="b", messages=long).content
        == server.chat(model="a", messages=long).content
    )
    assert server.metric("steps_total", model_name="b", phase="prefill", path="eager") > 0
    assert server.metric("steps_total", model_name="b", phase="decode", path="replay") > 0
