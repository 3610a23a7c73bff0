"""Sends the largest bodies one at a time, and measures what each costs the server and others."""

import json
import random
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path

import psutil

from benchmarks.endurance.body_cases import CONTEXT, STORED_ID, Case
from benchmarks.endurance.client import slowest_health
from benchmarks.harness import Server

MODEL = "ibm-granite/granite-4.0-350m"
# The cache is small, so that the warm-up touches all of it.
FLAGS = ("--max-model-len", str(CONTEXT), "--kv-cache-memory-bytes", "160M")
# The stream that runs beside each case names no model.
POOLING_CONFIG = f"""
[models.chat]
model = "{MODEL}"
served_model_name = ["chat", "*"]
max_model_len = {CONTEXT}
kv_cache_memory_bytes = "160M"

[models.embed]
model = "sentence-transformers/all-MiniLM-L6-v2"

[models.rerank]
model = "cross-encoder/ms-marco-MiniLM-L6-v2"
"""
MOST_DELAY_S = 0.25
MOST_CPU_AFTER_S = 1.0
HEADING = (
    "| Case | Status | Body, MB | Growth, MB | Allowed, MB | Resident before, MB | /health, s "
    f"| Stream, s | CPU afterwards, s | Took, s | Faults |\n{'| --- ' * 11}|"
)


@dataclass(frozen=True, kw_only=True)
class Result:
    case: Case
    status: int
    body_mb: float
    reply_mb: float
    resident_mb: float  # Before it. Memory that earlier cases left behind can hide growth.
    growth_mb: float
    health_s: float
    stream_s: float
    cpu_after_s: float
    took_s: float

    @property
    def allowed_mb(self) -> float:
        return 10 * self.body_mb + 100 + self.reply_mb

    @property
    def faults(self) -> list[str]:
        checks = {
            "status": self.status == self.case.status,
            "memory": self.growth_mb <= self.allowed_mb,
            "delay": max(self.health_s, self.stream_s) <= MOST_DELAY_S,
            "went on": self.cpu_after_s <= MOST_CPU_AFTER_S,
        }
        return [name for name, holds in checks.items() if not holds]

    def row(self) -> str:
        sizes = (self.body_mb, self.growth_mb, self.allowed_mb, self.resident_mb)
        times = (self.health_s, self.stream_s, self.cpu_after_s, self.took_s)
        figures = [*(f"{mb:.0f}" for mb in sizes), *(f"{seconds:.2f}" for seconds in times)]
        cells = [self.case.name, str(self.status), *figures, ", ".join(self.faults)]
        return f"| {' | '.join(cells)} |"


def bodies(server: Server, cases: Iterable[Case]) -> Iterator[Result]:
    warm_up(server)
    for case in cases:
        yield _measure(server, case)


def send(server: Server, case: Case, body: bytes | None, stored_id: str = "") -> tuple[int, int]:
    """Returns the status and the size of the reply. Deletes the responses that were stored."""
    if stored_id:
        body = body and body.replace(STORED_ID.encode(), stored_id.encode())
    with closing(HTTPConnection(server.url.removeprefix("http://"), timeout=600)) as connection:
        path, headers = case.path.replace(STORED_ID, stored_id), server.headers | case.headers
        with suppress(ConnectionError):  # The refusal may come before all is sent.
            connection.request("POST" if body else "GET", path, body, headers)
        with connection.getresponse() as response:
            if case.leaves:
                next((line for line in response if line.startswith(b"data:")), None)
                return response.status, 0
            nbytes = sum(map(len, iter(lambda: response.read(1 << 20), b"")))
    for request_id in filter(None, [response.headers["X-Request-Id"], stored_id]):
        with suppress(urllib.error.HTTPError):
            server.open(f"/v1/responses/resp_{request_id}", method="DELETE").close()
    return response.status, nbytes


def stored_id_of(server: Server, case: Case) -> str:
    """Creates the response that a case refers to, if it has one."""
    if not case.stored:
        return ""
    with server.open("/v1/responses", case.stored()) as response:
        return json.load(response)["id"].removeprefix("resp_")


def _measure(server: Server, case: Case) -> Result:
    body, stored_id = case.body() if case.body else None, stored_id_of(server, case)
    is_streaming, is_over = threading.Event(), threading.Event()
    with ThreadPoolExecutor() as threads:
        try:
            stream = threads.submit(_longest_gap, server.url, is_streaming, is_over)
            stream.add_done_callback(lambda _: is_streaming.set())
            is_streaming.wait()
            health = threads.submit(slowest_health, server.url, is_over)
            for process in _processes(server):
                Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # Resets VmHWM.
            before, started = _memory_mb(server, "VmRSS"), time.perf_counter()
            status, reply_bytes = send(server, case, body, stored_id)
            took = time.perf_counter() - started
            time.sleep(0.1)  # Freeing what the request held can delay others too.
        finally:
            is_over.set()
    return Result(
        case=case,
        status=status,
        body_mb=len(body or b"") / 1e6,
        reply_mb=reply_bytes / 1e6,
        resident_mb=before,
        cpu_after_s=_cpu_until_idle(server),
        growth_mb=_memory_mb(server, "VmHWM") - before,
        health_s=health.result(),
        stream_s=stream.result(),
        took_s=took,
    )


def warm_up(server: Server) -> None:
    """Fills the KV cache, and has the server build what it builds on first use."""
    prompts = [random.Random(seed).choices(range(100, 16000), k=CONTEXT - 32) for seed in (1, 2)]
    fields = {"max_tokens": 1, "logprobs": 1, "guided_regex": "a+"}
    body = json.dumps({"prompt": prompts} | fields).encode()
    server.open("/v1/completions", body).close()


def _longest_gap(url: str, is_streaming: threading.Event, is_over: threading.Event) -> float:
    # With logprobs every token has a chunk, even one without text.
    fields = {"prompt": "Once", "max_tokens": 1000, "ignore_eos": True, "logprobs": 0}
    body, longest = json.dumps(fields | {"stream": True}).encode(), 0.0
    while not is_over.is_set():
        with urllib.request.urlopen(f"{url}/v1/completions", body) as response:
            last = time.perf_counter()
            for _ in response:
                is_streaming.set()
                now = time.perf_counter()
                longest, last = max(longest, now - last), now
                if is_over.is_set():
                    break
    return longest


def _processes(server: Server) -> list[psutil.Process]:
    process = psutil.Process(server.pid)
    return [process, *process.children(recursive=True)]


def _total(server: Server, figure: Callable[[psutil.Process], float]) -> float:
    total = 0.0
    for process in _processes(server):
        with suppress(psutil.NoSuchProcess, OSError, IndexError):  # It has ended.
            total += figure(process)
    return total


def _memory_mb(server: Server, field: str) -> float:
    return _total(server, lambda process: Server("", process.pid, 0).memory_mb(field))


def _cpu_until_idle(server: Server, patience_s: float = 30) -> float:
    def used() -> float:
        return _total(server, lambda process: sum(process.cpu_times()[:2]))

    first = latest = used()
    deadline = time.monotonic() + patience_s
    while time.monotonic() < deadline:
        time.sleep(0.2)
        before, latest = latest, used()
        if latest - before < 0.025:
            break
    return latest - first
