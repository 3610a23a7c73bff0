"""Runs the manual's `sh` and `python` examples against a test's server.

The examples talk to a relay, which passes their requests on and keeps the replies. It is their
proxy too, so a request for any other address ends there, and fails the example.
"""

import contextlib
import http.client
import io
import os
import re
import shutil
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

from tests.support.server import DEADLINE

# A shell example finds no other programs, so it cannot install, clone or delete anything.
PROGRAMS = ("awk", "base64", "cat", "chmod", "curl", "grep", "head", "jq", "openssl", "tail")
_ADDRESS = re.compile(r"(127\.0\.0\.1|localhost):8000")
# A shown reply is cut short with `...`, so it is not parsed. Keys inside strings are escaped.
_JSON_KEY = re.compile(r'"([^"\\\s]+)"\s*:')


class _Relay(ThreadingHTTPServer):
    def __init__(self, server_port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address, self.target_port = f"127.0.0.1:{self.server_port}", server_port
        self.statuses, self.bodies, self.refused = [], [], []


class _Handler(BaseHTTPRequestHandler):
    def _pass_on(self):
        relay, url = self.server, urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.command == "CONNECT" or url.netloc not in ("", relay.address):
            relay.refused.append(self.path)
            return self.send_error(403)
        target = http.client.HTTPConnection("127.0.0.1", relay.target_port, timeout=DEADLINE)
        with contextlib.closing(target):
            path = url._replace(scheme="", netloc="").geturl()
            target.request(self.command, path, body, dict(self.headers))
            reply = target.getresponse()
            data = reply.read()
        relay.statuses.append(reply.status)
        relay.bodies.append(data.decode(errors="replace"))
        self.send_response_only(reply.status)
        for name, value in reply.getheaders():
            if name.lower() not in ("transfer-encoding", "connection"):
                self.send_header(name, value)
        self.end_headers()
        return self.wfile.write(data)

    do_CONNECT = do_DELETE = do_GET = do_HEAD = do_POST = _pass_on

    def log_message(self, *_):
        pass


class ExampleRunner:
    """One reader of one page: files and Python's variables last from example to example."""

    def __init__(self, relay, folder):
        self._relay, self._folder, self._globals = relay, folder, {"__name__": "__main__"}
        url = f"http://{relay.address}"
        self._proxies = {"http_proxy": url, "https_proxy": url, "all_proxy": url}
        self._bin = folder / ".venv/bin"
        self._bin.mkdir(parents=True)
        for name in PROGRAMS:
            if path := shutil.which(name):
                (self._bin / name).symlink_to(path)
        # Its command lines are only parsed, in tests/docs/test_settings_examples.py.
        (self._bin / "hotslot").write_text("#!/bin/sh\n")
        (self._bin / "hotslot").chmod(0o700)

    def check(self, example):
        relay = self._relay
        relay.statuses, relay.bodies, relay.refused = [], [], []
        run = {"sh": self._run_shell, "python": self._run_python}[example.language]
        try:
            output = run(_ADDRESS.sub(relay.address, example.text), example.place)
        finally:
            assert not relay.refused, f"{example.place} asks another host: {relay.refused}"
        refusals = {status for status in relay.statuses if status >= 300}
        expected = {example.status} if (example.status or 0) >= 300 else set()
        assert refusals == expected, f"{example.place} got {relay.statuses}: {relay.bodies}"
        if example.shown_reply and relay.bodies:
            real = _JSON_KEY.findall("".join([*relay.bodies, output]))
            invented = set(_JSON_KEY.findall(example.shown_reply)) - set(real)
            assert not invented, f"{example.place} shows keys that no reply has: {invented}"

    def _run_shell(self, script, place):
        ran = subprocess.run(
            [shutil.which("bash"), "-ec", script],
            cwd=self._folder,
            env={"PATH": str(self._bin), "HOME": str(self._folder)} | self._proxies,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=DEADLINE,
        )
        assert ran.returncode == 0, f"{place} exits with {ran.returncode}: {ran.stderr}"
        return ran.stdout

    def _run_python(self, program, place):
        """Runs it in this process, since importing an SDK takes longer than most examples."""
        with (
            pytest.MonkeyPatch.context() as patch,
            contextlib.redirect_stdout(io.StringIO()) as out,
        ):
            patch.chdir(self._folder)
            for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
                patch.delenv(name)
            for name, url in self._proxies.items():
                patch.setenv(name, url)
            exec(compile(program, place, "exec"), self._globals)
        return out.getvalue()


@contextlib.contextmanager
def running_examples(server, folder):
    with _Relay(int(server.port)) as relay:
        threading.Thread(target=relay.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield ExampleRunner(relay, folder)
        finally:
            relay.shutdown()
