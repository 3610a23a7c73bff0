"""Frontends that join a Ray cluster."""

import json
import re
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from functools import partial
from threading import Event

import pytest

from tests.support.cluster import LOOPBACK_RAY, Cluster, replicas_under
from tests.support.server import HOTSLOT, Server, text_of, user, wait_until

SLOW = {"messages": user("SLOW"), "ignore_eos": True, "max_tokens": 20}
# A frontend imports no torch, so it would gain nothing from a fork.
FreshServer = partial(Server, is_fresh=True)


def frontend(cluster, model, *flags):
    hook = ["--logits-processor", "tests.support.hooks:faulty", "--max-num-seqs", 4]
    return FreshServer(
        model, "--ray-address", cluster.address, *hook, *flags, environment=LOOPBACK_RAY
    )


def serving(server):
    return server.metric("replicas")


@pytest.mark.replicas
def test_a_node_dies_under_load(tiny):
    texts, stop = [], Event()

    def keep_asking(stream):
        while not stop.wait(0.1):
            reply = server.chat(**SLOW, stream=stream)
            texts.append(text_of(reply.chunks) if stream else reply.content)

    with Cluster(cores=1) as cluster:
        doomed = cluster.add_node(cores=1)
        with frontend(cluster, tiny, "--replicas", 2) as server, ThreadPoolExecutor(7) as threads:
            try:
                wait_until(lambda: serving(server) == 2)
                clients = [threads.submit(keep_asking, n % 2 == 0) for n in range(7)]
                wait_until(lambda: server.metric("slots", state="busy") > 4)
                assert replicas_under(doomed)
                cluster.kill(doomed)
                wait_until(lambda: serving(server) == 1)
                assert server.request("/health").status == 200
                successor = cluster.add_node(cores=1)
                wait_until(lambda: serving(server) == 2 and replicas_under(successor))
                wait_until(lambda: server.metric("slots", state="busy") > 4)
            finally:
                stop.set()
            assert [client.result() for client in clients] == [None] * 7
    assert len(texts) >= 7
    assert len(set(texts)) == 1


@pytest.mark.replicas
def test_frontends_share_one_deployment_which_outlives_them_and_their_mistakes(tiny):
    with Cluster(cores=1) as cluster:
        with frontend(cluster, tiny) as first:
            replicas, answer = replicas_under(cluster.head), first.chat().content
            with frontend(cluster, tiny) as second:
                assert second.chat().content == answer
                assert first.chat().content == answer
                wait_until(lambda: second.metric("generation_tokens_total") == 3 * 8)
                abandoned = second.connect(**SLOW | {"max_tokens": 900}, stream=True)
                wait_until(lambda: first.metric("slots", state="busy"))
            abandoned.close()
            wait_until(first.is_idle)
            assert first.metric("generation_tokens_total") < 900
        with frontend(cluster, tiny) as third:
            assert third.chat().content == answer
            assert replicas_under(cluster.head) == replicas
            with pytest.raises(AssertionError, match="max-model-len is 5000"):
                frontend(cluster, tiny, "--max-model-len", 5000).__enter__()
            assert third.chat().content == answer


@pytest.mark.replicas
def test_a_frontend_that_never_gets_to_serve_leaves_the_replicas_as_they_were(tiny):
    with Cluster(cores=1) as cluster, frontend(cluster, tiny) as server:
        [replica], models = replicas_under(cluster.head), server.request("/v1/models").json
        with pytest.raises(AssertionError, match=r"no node can hold .* threads 16"):
            frontend(cluster, tiny, "--threads", 16).__enter__()
        assert replicas_under(cluster.head) == [replica]
        with ExitStack() as stack:
            stopped = stack.push(frontend(cluster, tiny, "--max-model-len", 500))
            wait_until(lambda: replica not in replicas_under(cluster.head))
            stopped.process.terminate()
            assert stopped.process.wait() == 0
        wait_until(lambda: serving(server) == 0)
        wait_until(lambda: serving(server) == 1 and server.request("/v1/models").json == models)


@pytest.mark.replicas
def test_a_frontend_starts_on_what_a_lost_node_has_left(tiny):
    with Cluster(cores=1) as cluster:
        node = cluster.add_node(cores=1)
        with frontend(cluster, tiny, "--replicas", 2) as first:
            cluster.kill(node)
            wait_until(lambda: "are missing" in first.log)
        with frontend(cluster, tiny, "--replicas", 2) as second:
            assert second.chat().status == 200


@pytest.mark.replicas
def test_the_frontend_says_why_a_replica_cannot_return(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    with FreshServer(folder, "--replicas", 1) as server:
        (folder / "config.json").unlink()
        replicas_under(server.process)[0].kill()
        wait_until(lambda: re.search("are missing: .*config.json", server.log))


@pytest.mark.replicas
def test_replicas_get_the_frontends_relative_paths_and_its_switch_for_the_pool(tiny):
    place = {"environment": LOOPBACK_RAY | {"OVMS_GRAPH_QUEUE_OFF": "1"}, "folder": tiny}
    with (
        Cluster(cores=1) as cluster,
        FreshServer(".", "--ray-address", cluster.address, **place) as server,
    ):
        assert server.chat().status == 200
        assert "fresh contexts" in server.log


@pytest.mark.parametrize(("port", "cause"), [(":{}", "refused"), ("", "HOST:PORT")])
def test_an_address_without_a_head_ends_the_start(tiny, port, cause):
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        address = "127.0.0.1" + port.format(unanswered.getsockname()[1])
        with pytest.raises(AssertionError, match=f"cannot join Ray at {address}: .*{cause}"):
            FreshServer(tiny, "--ray-address", address).__enter__()


@pytest.mark.replicas
def test_without_a_replica_health_fails_and_requests_are_refused_in_time(tiny):
    with Cluster(cores=0) as cluster:
        node = cluster.add_node(cores=1)
        with frontend(cluster, tiny, "--max-wait-seconds", 2) as server:
            cluster.kill(node)
            wait_until(lambda: server.request("/health").status == 503)
            assert server.request("/health").error(503)["code"] == "no_replica"
            assert server.chat().error(429)["code"] == "server_overloaded"
            assert "LOADING" in server.request("/v1/config").text
            wait_until(lambda: "are missing" in server.log)
            cluster.add_node(cores=1)
            wait_until(lambda: server.request("/health").status == 200)
            assert server.chat().status == 200


@pytest.mark.replicas
def test_a_reload_of_several_models_serves_no_new_setting_until_all_have_loaded(tiny, tmp_path):
    def reload(a, b):
        tables = (f"[models.{name}]\nmax_model_len = {n}" for name, n in (("a", a), ("b", b)))
        config.write_text("".join(f"{table}\nmodel = '{tiny}'\n" for table in tables))

    def ask_past_100_tokens():
        return server.chat(model="a", messages=user("many " * 110)).status

    config = tmp_path / "hotslot.toml"
    reload(a=900, b=900)
    with (
        FreshServer(None, "--config", config, "--replicas", 1, "--enforce-eager") as server,
        ThreadPoolExecutor() as threads,
    ):
        old = set(replicas_under(server.process))
        reload(a=100, b=5000)
        reloading = threads.submit(server.request, "/v1/config/reload", b"")
        while wait([reloading], timeout=0.2).not_done:
            assert ask_past_100_tokens() == 200
        assert "b: max-model-len is 5000" in reloading.result().error(412)["message"]
        wait_until(lambda: set(replicas_under(server.process)) == old)
        assert ask_past_100_tokens() == 200

        reload(a=100, b=200)
        assert server.request("/v1/config/reload", b"").status in (200, 201)
        assert ask_past_100_tokens() == 400
        assert [m["max_model_len"] for m in server.request("/v1/models").json["data"]] == [100, 200]


@pytest.mark.replicas
def test_a_reload_uses_a_spare_node_if_one_comes_in_time(tiny, tmp_path):
    def reload(length, seconds):
        config.write_text(f"max_model_len = {length}\nspare_wait_seconds = {seconds}")
        return server.request("/v1/config/reload", b"").status

    (config := tmp_path / "hotslot.toml").write_text("threads = 1")
    with (
        Cluster(cores=1) as cluster,
        frontend(cluster, tiny, "--config", config, "--threads", 1, "--enforce-eager") as server,
        ThreadPoolExecutor() as threads,
    ):
        assert reload(500, seconds=1) in (200, 201)
        assert "No room came" in server.log

        [old], reloading = replicas_under(cluster.head), threads.submit(reload, 400, seconds=300)
        wait_until(lambda: cluster.unmet_demands() == [{"CPU": 1}])
        spare = cluster.add_node(cores=1)  # As an autoscaler would.
        wait_until(lambda: replicas_under(spare))
        assert replicas_under(cluster.head) == [old]
        assert reloading.result() in (200, 201)
        assert server.request("/v1/models").json["data"][0]["max_model_len"] == 400


@pytest.mark.replicas
def test_load_adds_a_replica(tiny):
    flags = ["--max-replicas", 2, "--target-ongoing-requests", 1]
    with Cluster(cores=2) as cluster, frontend(cluster, tiny, *flags) as server:
        assert serving(server) == 1
        clients = [server.connect(**SLOW | {"max_tokens": 900}) for _ in range(4)]
        wait_until(lambda: serving(server) == 2)
        for client in clients:
            client.close()


@pytest.mark.replicas
def test_a_model_that_cannot_load_ends_the_start_with_its_cause(tiny):
    flags = ["--port", "0", "--replicas", "1", "--max-model-len", "5000", "--log-format", "json"]
    run = subprocess.run([HOTSLOT, "serve", tiny, *flags], capture_output=True, text=True)
    *log, last = run.stderr.splitlines()
    assert run.returncode == 1
    assert "max-model-len is 5000" in last
    assert all(map(json.loads, log))


@pytest.mark.replicas
def test_sigterm_while_the_replicas_load_is_no_crash(tiny):
    server = FreshServer(tiny, "--replicas", 1)
    wait_until(lambda: "Loading" in server.log)
    server.process.terminate()
    assert server.process.wait() == 0
    assert "SIGTERM" not in server.log
    server.__exit__()


def test_without_ray_the_flag_says_what_to_install():
    code = "import sys; sys.modules['ray'] = None; from app.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", code, "serve", "--port", "0", "--replicas", "2"]
    run = subprocess.run(command, capture_output=True, text=True)
    [line] = run.stderr.splitlines()
    assert run.returncode == 1
    assert "hotslot[ray]" in line
