"""The real `hotslot serve` command, on a real port."""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import anthropic
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.support.forking import ForkedCommand
from tests.support.protocol import read_stream, read_whole
from tests.support.shapes import check_reply

HOTSLOT = str(Path(sys.executable).with_name("hotslot"))
DEADLINE = 300
# With this variable, every server runs on Ray, where the metrics trail the replicas.
ON_REPLICAS = "HOTSLOT_REPLICAS" in os.environ
REPORT_LAG = 2.5 * ON_REPLICAS
CHAT = "/v1/chat/completions"


def wait_until(condition):
    deadline = time.monotonic() + DEADLINE
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result


def kill_with_children(process):
    """Kills a process and all that it started at once, as a power cut would."""
    if process.poll() is None:
        for each in [process, *psutil.Process(process.pid).children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                each.kill()
    process.wait()


def run_health_check(port):
    """Runs the images' health check behind a dead proxy. Returns its exit code and its message."""
    with socket.socket() as proxy:
        proxy.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        variables = {"HOTSLOT_PORT": str(port), "http_proxy": url, "https_proxy": url}
        command = [sys.executable, "-P", "-m", "app.health_check"]
        ran = subprocess.run(command, env=variables, capture_output=True, timeout=DEADLINE)
    return ran.returncode, ran.stderr.decode()


def has_ended(pid):
    """A container may have nobody who reaps an orphan."""
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def ranks_under(process):
    """In the order of their ranks."""
    found = {}
    for child in psutil.Process(process.pid).children(recursive=True):
        with suppress(psutil.Error):
            if "llm.ranks" in (command := " ".join(child.cmdline())):
                found[command] = child
    return [found[command] for command in sorted(found)]


def user(text):
    return [{"role": "user", "content": text}]


def chat_body(**fields):
    return {"messages": user("Hi"), "max_tokens": 8, "temperature": 0} | fields


def text_of(chunks):
    return "".join(c["delta"].get("content", "") for chunk in chunks for c in chunk["choices"])


class Reply(NamedTuple):
    status: int
    headers: object
    text: str

    @property
    def json(self):
        return json.loads(self.text)

    @property
    def payloads(self):
        frames = self.text.split("\n\n")
        assert frames.pop() == ""
        return [frame.removeprefix("data: ") for frame in frames if not frame.startswith(":")]

    @property
    def chunks(self):
        *payloads, last = self.payloads
        assert last == "[DONE]"
        return [json.loads(payload) for payload in payloads]

    @property
    def content(self):
        assert self.status == 200, self.text
        return self.json["choices"][0]["message"]["content"]

    def error(self, status):
        """Checks the shape that every error has."""
        assert self.status == status, self.text
        assert self.headers["Content-Type"].startswith("application/json")
        error = self.json["error"]
        assert set(error) == {"message", "type", "param", "code"}
        assert error["code"] is None or isinstance(error["code"], str)
        assert error["message"]
        assert "Traceback" not in self.text
        return error


def _check_sdk_reply(response):
    response.read()
    request, content_type = response.request, response.headers["Content-Type"]
    check_reply(request.method, request.url.path, response.status_code, content_type, response.text)


class Server:
    """Every reply to `request`, `client` and `anthropic` is validated with the SDKs' types.

    With `is_fresh` it starts the installed script in a new interpreter, which takes seconds
    longer than a fork. That is for tests of what happens before or as torch is imported.
    """

    def __init__(
        self, model, *flags, environment=None, headers=None, tls=None, folder=None, is_fresh=False
    ):
        self.name, self._headers, self._tls = str(model), headers or {}, tls
        self._log = tempfile.NamedTemporaryFile("r")  # noqa: SIM115
        start = subprocess.Popen if is_fresh or ON_REPLICAS else ForkedCommand
        self.process = start(
            [HOTSLOT, "serve", *[self.name] * bool(model), "--port", "0", *map(str, flags)],
            stderr=self._log,
            cwd=folder or Path(__file__).parents[2],
            env=os.environ | (environment or {}),
        )

    def __enter__(self):
        def announced():
            assert self.process.poll() is None, self.log
            return re.search(r" on (https?://[\d.]*:(\d+))", self.log)

        try:
            self.url, self.port = wait_until(announced).groups()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        kill_with_children(self.process)
        self._log.close()

    @cached_property
    def client(self):
        http = openai.DefaultHttpxClient(event_hooks={"response": [_check_sdk_reply]})
        url = f"{self.url}/v1"
        return openai.OpenAI(base_url=url, api_key="none", max_retries=0, http_client=http)

    @cached_property
    def anthropic(self):
        http = anthropic.DefaultHttpxClient(event_hooks={"response": [_check_sdk_reply]})
        return anthropic.Anthropic(
            base_url=self.url, api_key="none", max_retries=0, http_client=http
        )

    @property
    def log(self):
        return Path(self._log.name).read_text()

    @property
    def engine_log(self):
        if not (found := re.search(r'logs are in ([^\s"]+)', self.log)):
            return self.log
        return "".join(path.read_text() for path in Path(found[1]).glob("worker-*.err"))

    def request(self, path, body=None, method=None, headers=None):
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        headers = self._headers | (headers or {})
        request = urllib.request.Request(self.url + path, data, headers, method=method)
        try:
            response = urllib.request.urlopen(request, timeout=DEADLINE, context=self._tls)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            reply = Reply(response.status, response.headers, response.read().decode())
        content_type = reply.headers["Content-Type"]
        check_reply(request.get_method(), path, reply.status, content_type, reply.text)
        return reply

    def chat(self, **fields):
        return self.request(CHAT, chat_body(**fields))

    def ask(self, stream, **fields):
        reply = self.chat(stream=stream, stream_options={"include_usage": True}, **fields)
        assert reply.status == 200, reply.text
        return read_stream(reply.chunks) if stream else read_whole(reply.json)

    def both_ways(self, **fields):
        """Returns the only choice, after checking that it is the same whole and streamed."""
        whole, streamed = (self.ask(stream, **fields) for stream in (False, True))
        for answer in (whole, streamed):
            del answer.usage["prompt_tokens_details"]
        assert streamed == whole
        return whole.only

    def prompt_tokens(self, messages, **fields):
        fields |= {"messages": messages, "max_tokens": 1}
        [count] = {self.ask(stream, **fields).usage["prompt_tokens"] for stream in (False, True)}
        return count

    def connect(self, is_whole=True, headers=None, **fields):
        """Sends a request and returns its socket, for a client that may leave."""
        body = json.dumps(chat_body(**fields)).encode()
        connection = socket.create_connection(("127.0.0.1", int(self.port)), timeout=DEADLINE)
        framing = {"Host": "test", "Content-Length": len(body) + (not is_whole)}
        headers = framing | self._headers | (headers or {})
        lines = [f"POST {CHAT} HTTP/1.1", *(f"{k}: {v}" for k, v in headers.items()), "", ""]
        connection.sendall("\r\n".join(lines).encode() + body)
        return connection

    def metric(self, name, **labels):
        return self.scrape()(name, **labels)

    def scrape(self):
        """Returns a function like `metric`, whose values are all of one moment."""
        time.sleep(REPORT_LAG)
        families = list(text_string_to_metric_families(self.request("/metrics").text))

        def metric(name, **labels):
            values = [
                sample.value
                for family in families
                for sample in family.samples
                if sample.name == f"hotslot_{name}" and labels.items() <= sample.labels.items()
            ]
            assert values, f"no metric {name}"
            return sum(values)

        return metric

    def is_idle(self):
        gauges = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
        return not any(map(self.metric, gauges)) and not self.metric("slots", state="busy")
