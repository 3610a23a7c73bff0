"""Raises the load on one frontend, over canned replicas, until it falls behind."""

import json
import random
import socket
import time
from contextlib import suppress
from functools import partial

import psutil
from yarl import URL

from app.cli.bench.words import WORDS
from benchmarks.harness import Figures, Server, alternate, markdown
from benchmarks.replicas.variants import serving_with

REPLY_TOKENS, STREAM_TOKENS_A_SECOND = 128, 25
# Batches, and the streams in each.
LOADS = [(16, 16), (24, 16), (32, 16), (48, 16), (64, 16), (2, 256), (4, 256), (64, 4), (64, 1)]
_WARM_UP_SECONDS, _SECONDS = 8, 10


class _Client:
    """Reads ten times a second and parses nothing, to leave the cores to the server."""

    def __init__(self, url: URL, batch: int) -> None:
        self._socket = socket.create_connection((url.host, url.port))
        self._batch = batch
        self._ask(random.randint(1, REPLY_TOKENS))  # So that replies do not end together.

    def read_tokens(self) -> int:
        with suppress(BlockingIOError):
            data = self._socket.recv(1 << 20, socket.MSG_DONTWAIT)
            if not data or b'"error"' in data:
                raise RuntimeError(f"a stream failed: {data!r}")
            if data.endswith(b"\r\n0\r\n\r\n"):
                self._ask(REPLY_TOKENS)
            return data.count(b'" word"')
        return 0

    def close(self) -> None:
        self._socket.close()

    def _ask(self, tokens: int) -> None:
        messages = [{"role": "user", "content": " ".join(random.choices(WORDS, k=190))}]
        fields = {"messages": messages, "max_tokens": tokens, "seed": self._batch, "stream": True}
        body = json.dumps(fields)
        head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}"
        self._socket.sendall(f"{head}\r\n\r\n{body}".encode())


def _read_for(clients: list[_Client], seconds: float) -> float:
    """Tokens a second."""
    started, tokens = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - started) < seconds:
        time.sleep(0.1)
        tokens += sum(client.read_tokens() for client in clients)
    return tokens / elapsed


def _measure(server: Server, batches: int, rows: int) -> Figures:
    frontend = psutil.Process(server.pid)
    clients = [_Client(URL(server.url), n % batches) for n in range(batches * rows)]
    _read_for(clients, _WARM_UP_SECONDS)
    frontend.cpu_percent(), psutil.cpu_percent()
    speed = _read_for(clients, _SECONDS)
    figures = {"frontend": frontend.cpu_percent(), "machine": psutil.cpu_percent()}
    for client in clients:
        client.close()
    time.sleep(3)
    cost = 1e4 * figures["frontend"] / speed
    offered = len(clients) * STREAM_TOKENS_A_SECOND
    return figures | {"offered": offered, "speed": speed, "cost": cost}


def frontend(rounds: int) -> str:
    flags = "--replicas", "1", "--max-num-seqs", "2048"
    with serving_with("replica", "benchmarks.replicas.canned:CannedReplica", *flags) as server:
        loads = {f"{n} of {rows}": partial(_measure, server, n, rows) for n, rows in LOADS}
        results = alternate(loads, rounds)
    columns = {
        "offered": "Offered, tokens/s",
        "speed": "Delivered",
        "frontend": "Frontend, % of a core",
        "machine": "Machine, % busy",
        "cost": "Frontend, µs a token",
    }
    return markdown(results, columns)
