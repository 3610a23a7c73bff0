"""`--replicas 2` on a Ray of the server's own."""

import json
import select
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from threading import Event

import psutil
import pytest

from tests.support.cluster import replicas_under
from tests.support.server import Server, text_of, user, wait_until

HOOK = ["--logits-processor", "tests.support.hooks:faulty", "--max-num-seqs", 4]
SLOW = {"messages": user("SLOW"), "ignore_eos": True, "temperature": 1, "seed": 5}


@pytest.fixture(scope="module")
def proxy():
    """Gets whatever would go to another host by HTTP."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    path = tmp_path_factory.mktemp("replicas") / "hotslot.toml"
    path.write_text("replicas = 2\n")
    return path


@pytest.fixture(scope="module")
def server(small, config, proxy):
    url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
    environment = {"http_proxy": url, "https_proxy": url, "no_proxy": "127.0.0.1"}
    flags = ["--config", config, "--log-format", "json", *HOOK]
    with Server(small, *flags, environment=environment, is_fresh=True) as server:
        yield server
        assert all(json.loads(line)["level"] for line in server.log.splitlines())
        children = psutil.Process(server.process.pid).children(recursive=True)
        server.process.terminate()
        assert server.process.wait() == 0
    wait_until(lambda: not any(map(is_alive, children)))


@pytest.fixture(scope="module")
def single(small):
    with Server(small, *HOOK) as server:
        yield server


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def serving(server):
    return server.metric("replicas")


def test_ray_asks_no_other_host_anything_and_opens_no_dashboard(server, proxy):
    assert server.chat().status == 200
    assert not select.select([proxy], [], [], 0)[0]
    children = psutil.Process(server.process.pid).children(recursive=True)
    assert not any("dashboard/dashboard.py" in " ".join(each.cmdline()) for each in children)


def test_the_frontend_holds_no_torch(server):
    assert not any("libtorch" in m.path for m in psutil.Process(server.process.pid).memory_maps())


@pytest.mark.parametrize(
    "fields",
    [
        {"logprobs": True, "top_logprobs": 3},
        {"n": 3, "temperature": 1, "seed": 7},
        {"response_format": {"type": "json_object"}, "logit_bias": {"50": 3}},
    ],
    ids=["logprobs", "seeded", "constrained"],
)
def test_answers_equal_a_single_processs(server, single, fields):
    for stream in (False, True):
        answers = [each.ask(stream, **fields) for each in (server, single)]
        for answer in answers:
            del answer.usage["prompt_tokens_details"]
        assert answers[0] == answers[1]


def test_refusals_equal_a_single_processs(server, single):
    for fields in ({"n": 5}, {"messages": user("many " * 2000), "stream": True}):
        assert server.chat(**fields).error(400) == single.chat(**fields).error(400)


def test_a_body_that_is_too_deep_to_send_is_refused(server):
    deep = json.loads('{"a":' * 600 + "1" + "}" * 600)
    assert "nested" in server.chat(chat_template_kwargs=deep).error(400)["message"]


def test_a_conversation_stays_with_its_cache(server):
    for topic in range(6):
        messages = user(f"Topic {topic}. " * 40)
        first = server.ask(False, messages=messages).usage["prompt_tokens"]
        messages += [{"role": "assistant", "content": "Yes."}, *user("Go on.")]
        usage = server.ask(False, messages=messages).usage
        assert usage["prompt_tokens_details"]["cached_tokens"] > first - 32


def test_load_spreads_and_clients_that_leave_free_their_slots(server):
    def holding(requests):
        metric = server.scrape()
        held = metric("slots", state="busy") + metric("num_requests_waiting")
        return metric("replicas") == 2 and held == requests and metric

    # None of these can end before the deadline, unless its client leaves.
    endless = SLOW | {"messages": user("CRAWL"), "max_tokens": 900}
    with ExitStack() as clients:
        for n in range(1, 11):
            clients.enter_context(server.connect(**endless, stream=n % 2 == 0))
            if n >= 4:  # From here on one replica may be full, so its load must be known.
                metric = wait_until(lambda n=n: holding(n))
        assert metric("slots", state="busy") == 8
    wait_until(lambda: holding(0) and server.is_idle())


@pytest.mark.slow
def test_a_burst_reaches_both_replicas(server):
    endless = SLOW | {"messages": user("CRAWL"), "max_tokens": 900}
    with ExitStack() as clients:
        for n in range(10):
            clients.enter_context(server.connect(**endless, stream=n % 2 == 0))
        # Mostly 8: in a burst, a request may be counted twice for a moment.
        wait_until(lambda: server.metric("slots", state="busy") >= 6)
    wait_until(server.is_idle)


def test_replies_outlive_their_replica_and_it_is_replaced(server, single):
    fields = SLOW | {"max_tokens": 24}
    with ThreadPoolExecutor(8) as threads:
        expected = threads.submit(single.chat, **fields)
        replies = [threads.submit(server.chat, **fields, stream=n % 2 == 0) for n in range(8)]
        wait_until(lambda: server.metric("slots", state="busy") > 4)
        counted = server.metric("generation_tokens_total")
        replicas_under(server.process)[0].kill()
        texts = {text_of(r.result().chunks) for r in replies[::2]}
        texts |= {r.result().content for r in replies[1::2]}
    assert texts == {expected.result().content}
    wait_until(lambda: serving(server) == 2 == len(replicas_under(server.process)))
    assert server.metric("generation_tokens_total") > counted


@pytest.mark.replicas
def test_a_reload_replaces_the_replicas_and_drops_no_request(server, config):
    old, stop = set(replicas_under(server.process)), Event()

    def keep_asking():
        statuses = set()
        while not stop.wait(0.2):
            statuses.add(server.chat(**SLOW).status)
        return statuses

    with ThreadPoolExecutor() as threads:
        asking = [threads.submit(keep_asking) for _ in range(2)]
        try:
            config.write_text("replicas = 2\nmax_model_len = 500\n")
            reloaded = server.request("/v1/config/reload", b"")
            wait_until(lambda: not any(map(is_alive, old)))
        finally:
            stop.set()
        assert [each.result() for each in asking] == [{200}, {200}]
    assert reloaded.status in (200, 201)
    assert server.request("/v1/models").json["data"][0]["max_model_len"] == 500


def test_an_alias_is_added_without_replacing_a_replica(server, config):
    old, text = set(replicas_under(server.process)), config.read_text()
    config.write_text(f"{text}served_model_name = ['*', 'other']\n")
    assert server.request("/v1/config/reload", b"").status in (200, 201)
    assert server.chat(model="any").json["model"] == server.name
    assert set(replicas_under(server.process)) == old
    config.write_text(text)
    wait_until(lambda: server.chat(model="any").status == 404)


@pytest.mark.replicas
def test_a_frozen_replica_holds_up_no_request_for_good_and_is_replaced(server):
    frozen = replicas_under(server.process)[0]
    with ThreadPoolExecutor(16) as threads:
        replies = [threads.submit(server.chat, **SLOW, max_tokens=24) for _ in range(8)]
        wait_until(lambda: server.metric("slots", state="busy") > 4)
        frozen.suspend()
        replies += [threads.submit(server.chat, **SLOW, max_tokens=24) for _ in range(4)]
        wait_until(lambda: serving(server) < 2)
        assert server.request("/health").status == 200
        assert len({reply.result().content for reply in replies}) == 1
    wait_until(lambda: not is_alive(frozen) and serving(server) == 2)


@pytest.mark.replicas
def test_a_reload_that_cannot_load_changes_nothing(server, config):
    good = config.read_text()
    # Each follows at once, while Serve's status still has the last one's cause.
    too_long = [(f"replicas = 2\nmax_model_len = {n}", f"is {n}") for n in (5000, 6000)]
    for text, cause in [*too_long, ("port = 0", "restart")]:
        config.write_text(text)
        assert cause in server.request("/v1/config/reload", b"").error(412)["message"]
        assert server.chat().status == 200
    config.write_text(good)
    wait_until(lambda: serving(server) == 2 == len(replicas_under(server.process)))


@pytest.mark.replicas
def test_a_request_that_kills_every_engine_gets_an_error_and_capacity_returns(server):
    old = set(replicas_under(server.process))
    assert server.chat(messages=user("DIE")).status in (500, 503)
    assert "Traceback" in server.engine_log
    wait_until(lambda: serving(server) == 2 and set(replicas_under(server.process)) != old)
    assert server.chat().status == 200
