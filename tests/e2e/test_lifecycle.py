"""How a server ends: on a signal, or with its engine."""

import http.client
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from app.config.settings import Settings
from tests.support.hooks import GATE_VARIABLE
from tests.support.server import DEADLINE, Server, user, wait_until

FAULTY = "--logits-processor", "tests.support.hooks:faulty"


def last_error(reply):
    return reply.payloads[-1].startswith('{"error"')


@pytest.mark.parametrize("fault", ["HANG", "DIE"])
def test_an_engine_that_hangs_or_dies_fails_its_requests_and_the_process(small, fault):
    flags = "--max-step-seconds", 2 if fault == "HANG" else 300, "--graph-queue-size", 2
    with Server(small, *FAULTY, *flags) as server, ThreadPoolExecutor() as threads:
        slow = {"messages": user("SLOW"), "max_tokens": 900, "ignore_eos": True}
        bystander = threads.submit(server.chat, stream=True, **slow)
        wait_until(lambda: server.metric("generation_tokens_total"))
        # Its body never ends, so the server drains for as long as the test needs.
        lingering = server.connect(is_whole=False)
        assert server.chat(messages=user(fault)).error(503)
        assert server.request("/health").error(503)
        assert server.chat().error(503)["code"] == "engine_stopped"
        assert last_error(bystander.result())
        lingering.close()
        assert server.process.wait(DEADLINE) == 1
        assert server.log.splitlines()[-1].startswith("hotslot: an engine died or hung")


def test_sigterm_lets_requests_finish_and_cuts_those_that_outlast_the_grace(small, tmp_path):
    gate = tmp_path / "gate"
    flags = "--shutdown-grace-seconds", DEADLINE, "--graph-queue-size", 2
    with (
        Server(small, *FAULTY, *flags, environment={GATE_VARIABLE: str(gate)}) as server,
        ThreadPoolExecutor() as threads,
    ):
        slow = {"messages": user("SLOW"), "max_tokens": 900, "ignore_eos": True}
        endless = threads.submit(server.chat, stream=True, **slow)
        gated = threads.submit(server.chat, stream=True, messages=user("GATE"), max_tokens=900)
        wait_until(lambda: server.metric("num_requests_running") == 2)
        waiting = threads.submit(server.chat, max_tokens=1)
        wait_until(lambda: server.metric("num_requests_waiting"))
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: server.request("/health").status == 503)
        assert server.request("/v2/health/live").status == 200
        assert server.chat().error(503)["code"] == "shutting_down"
        gate.touch()
        assert gated.result().chunks[-1]["choices"][0]["finish_reason"] == "stop"
        assert waiting.result().status == 200
        assert not endless.done()
        server.process.send_signal(signal.SIGTERM)  # Ends the grace, as its running out would.
        assert last_error(endless.result())
        assert server.process.wait(DEADLINE) == 0
        assert "Traceback" not in server.log


def test_a_request_gets_a_503_when_the_grace_runs_out(small):
    with Server(small, *FAULTY, "--shutdown-grace-seconds", 1) as server, ThreadPoolExecutor() as t:
        endless = t.submit(server.chat, messages=user("SLOW"), max_tokens=900, ignore_eos=True)
        wait_until(lambda: server.metric("num_requests_running"))
        server.process.send_signal(signal.SIGTERM)
        assert endless.result().error(503)
        assert server.process.wait(DEADLINE) == 0


def test_idle_connections_outlast_a_proxys_and_the_client_timeout(small):
    assert Settings().keep_alive_seconds > 95
    flags = "--keep-alive-seconds", 6, "--client-timeout-seconds", 1
    with Server(small, *flags) as server:
        connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=DEADLINE)
        for pause in (2, 0):
            asked = time.monotonic()
            connection.request("GET", "/health")
            connection.getresponse().read()
            time.sleep(pause)
        assert connection.sock.recv(1) == b""
        assert time.monotonic() - asked > 6
        connection.close()
