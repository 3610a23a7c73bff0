"""Front doors that join a Ray cluster."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest

from tests.support.cluster import LOOPBACK_RAY, Cluster, replicas_under
from tests.support.server import HOTSLOT, Server, text_of, user, wait_until

SLOW = {"messages": user("SLOW"), "ignore_eos": True, "max_tokens": 20}


def front_door(cluster, model, *flags):
    hook = ["--logits-processor", "tests.support.hooks:faulty", "--max-num-seqs", 4]
    return Server(model, "--ray-address", cluster.address, *hook, *flags, environment=LOOPBACK_RAY)


def serving(server):
    return server.metric("replicas")


def test_a_node_dies_under_load(tiny):
    texts, stop = [], Event()

    def keep_asking(stream):
        while not stop.wait(0.1):
            reply = server.chat(**SLOW, stream=stream)
            texts.append(text_of(reply.chunks) if stream else reply.content)

    with Cluster(cores=1) as cluster:
        doomed = cluster.add_node(cores=1)
        with front_door(cluster, tiny, "--replicas", 2) as server, ThreadPoolExecutor(7) as threads:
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
def test_front_doors_share_one_deployment_which_outlives_them_and_their_mistakes(tiny):
    with Cluster(cores=1) as cluster:
        with front_door(cluster, tiny) as first:
            replicas, answer = replicas_under(cluster.head), first.chat().content
            with front_door(cluster, tiny) as second:
                assert second.chat().content == answer
                assert first.chat().content == answer
                wait_until(lambda: second.metric("generation_tokens_total") == 3 * 8)
                abandoned = second.connect(**SLOW | {"max_tokens": 900}, stream=True)
                wait_until(lambda: first.metric("slots", state="busy"))
            abandoned.close()
            wait_until(first.is_idle)
            assert first.metric("generation_tokens_total") < 900
        with front_door(cluster, tiny) as third:
            assert third.chat().content == answer
            assert replicas_under(cluster.head) == replicas
            with pytest.raises(AssertionError, match="max-model-len is 5000"):
                front_door(cluster, tiny, "--max-model-len", 5000).__enter__()
            assert third.chat().content == answer


@pytest.mark.replicas
def test_without_a_replica_health_fails_and_requests_are_refused_in_time(tiny):
    with Cluster(cores=0) as cluster:
        node = cluster.add_node(cores=1)
        with front_door(cluster, tiny, "--max-wait-seconds", 2) as server:
            cluster.kill(node)
            wait_until(lambda: server.request("/health").status == 503)
            assert server.request("/health").error(503)["code"] == "no_replica"
            assert server.chat().error(429)["code"] == "server_overloaded"
            cluster.add_node(cores=1)
            wait_until(lambda: server.request("/health").status == 200)
            assert server.chat().status == 200


@pytest.mark.replicas
def test_load_adds_a_replica(tiny):
    flags = ["--max-replicas", 2, "--target-ongoing-requests", 1]
    with Cluster(cores=2) as cluster, front_door(cluster, tiny, *flags) as server:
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
    server = Server(tiny, "--replicas", 1)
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
