"""Starts real servers, measures contenders in turn, and prints tables."""

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field, replace
from http.client import HTTPResponse
from pathlib import Path
from typing import Self

from llm.settings import Quantization

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WIDTHS: dict[str, Quantization] = {"bf16": "none", "int8": "int8", "int4": "int4"}
HOTSLOT = str(Path(sys.executable).with_name("hotslot"))

Figures = dict[str, float]


class Median(float):
    """A median that keeps its samples, in the order of their rounds."""

    samples: tuple[float, ...]

    def __new__(cls, samples: Iterable[float]) -> Self:
        samples = tuple(samples)
        median = super().__new__(cls, statistics.median(samples))
        median.samples = samples
        return median


Medians = dict[str, Median]


@dataclass(frozen=True)
class Server:
    url: str
    pid: int
    ready_s: float
    headers: dict[str, str] = field(default_factory=dict)

    def with_key(self, key: str) -> Self:
        return replace(self, headers={"Authorization": f"Bearer {key}"})

    def open(self, path: str, body: bytes | None = None, method: str | None = None) -> HTTPResponse:
        request = urllib.request.Request(self.url + path, body, self.headers, method=method)
        return urllib.request.urlopen(request)

    def bench(self, workloads: str, *flags: str) -> Figures:
        """The figures of `hotslot bench`, named `workload.figure`."""
        command = [HOTSLOT, "bench", self.url, "--json", "--only", workloads, *flags]
        results = json.loads(output_of(command))
        return {f"{name}.{key}": value for name in results for key, value in results[name].items()}

    def metric(self, name: str, label: str = "") -> float:
        with self.open("/metrics") as response:
            lines = response.read().decode().splitlines()
        [line] = (each for each in lines if re.match(f"hotslot_{name}[{{ ].*{label}", each))
        return float(line.split()[-1])

    def peak_resident_mb(self) -> float:
        return self.memory_mb("VmHWM")

    def memory_mb(self, figure: str) -> float:
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(status.split(f"{figure}:")[1].split()[0]) * 1024 / 1e6


def serving(model: str, *flags: str) -> AbstractContextManager[Server]:
    """Speculation is off unless the flags turn it on: small models repeat themselves."""
    return launched([HOTSLOT, "serve", model, "--port", "0", "--speculation", "off", *flags])


@contextmanager
def launched(command: list[str], url: str = "", **environment: str) -> Iterator[Server]:
    """A server, once it is healthy. Without `url`, its log must give one."""
    with tempfile.NamedTemporaryFile("r") as log:
        started = time.perf_counter()
        process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | environment)
        try:
            while not _is_healthy(url := url or _url_in(Path(log.name).read_text())):
                if process.poll() is not None:
                    sys.exit(Path(log.name).read_text())
                time.sleep(0.02)
            yield Server(url, process.pid, time.perf_counter() - started)
        finally:
            process.terminate()
            process.wait()


def _url_in(log: str) -> str:
    return found[1] if (found := re.search(r" on (http://\S+)", log)) else ""


def _is_healthy(url: str) -> bool:
    with suppress(OSError, ValueError), urllib.request.urlopen(f"{url}/health"):
        return True
    return False


def output_of(command: Iterable[object]) -> str:
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{result.args} failed:\n{result.stderr[-4000:]}")
    return result.stdout


def alternate(contenders: Mapping[str, Callable[[], Figures]], rounds: int) -> dict[str, Medians]:
    """Taking turns spreads a machine's changing mood over all contenders."""
    samples: dict[str, dict[str, list[float]]] = {name: defaultdict(list) for name in contenders}
    for number in range(1, rounds + 1):
        for name, measure in contenders.items():
            started = time.perf_counter()
            figures = measure()
            took = f"{time.perf_counter() - started:.0f} s"
            print(f"Round {number}, {name} ({took}): {json.dumps(figures)}", file=sys.stderr)
            for key, value in figures.items():
                samples[name][key].append(value)
    return {
        name: {key: Median(values) for key, values in figures.items()}
        for name, figures in samples.items()
    }


def markdown(results: Mapping[str, Mapping[str, float]], columns: Mapping[str, str]) -> str:
    """`columns` maps each figure to its heading."""
    lines = [["", *columns.values()], ["---", *["---:"] * len(columns)]]
    for name, figures in results.items():
        lines.append([name, *(_cell(figures[key]) if key in figures else "" for key in columns)])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _cell(value: float) -> str:
    if isinstance(value, Median) and len(value.samples) > 1:
        return f"{_number(value)} ({_number(min(value.samples))} to {_number(max(value.samples))})"
    return _number(value)


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
