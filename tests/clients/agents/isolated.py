"""Runs a server and a coding agent in a network namespace that has only loopback.

The agents call their vendors for updates, model lists and telemetry. In here they reach nothing.
"""

import json
import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

from tests.clients.agents.cued import REPLIES_VARIABLE
from tests.clients.installs import ROOT
from tests.support.server import DEADLINE, HOTSLOT, kill_with_children, wait_until

URL = "http://127.0.0.1:8000"
API_KEY = "dummy-key"


class IsolatedServer:
    """Serves `model`, which says the `replies` on their cues. `folder` gets its log."""

    def __init__(self, model, folder, replies, *flags):
        self._log = folder / "server.log"
        serve = [HOTSLOT, "serve", model, "--port", "8000", "--log-format", "json", *flags]
        serve += ["--max-num-seqs", "4", "--max-graph-capture-tokens", "32"]  # For a quick start.
        serve += ["--logits-processor", "tests.clients.agents.cued:cued"]
        isolate = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        variables = {REPLIES_VARIABLE: json.dumps(replies), "HOTSLOT_API_KEY": API_KEY}
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                isolate + serve, cwd=ROOT, env=os.environ | variables, stderr=log
            )

    def __enter__(self):
        def is_serving():
            assert self._process.poll() is None, self.log
            return f" on {URL}" in self.log

        try:
            wait_until(is_serving)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        kill_with_children(self._process)

    @property
    def log(self):
        return self._log.read_text()

    @property
    def requests(self):
        """The log's record of each request that has ended."""
        lines = (json.loads(line) for line in self.log.splitlines() if line.startswith("{"))
        return [line for line in lines if line["message"] == "Request"]

    def run(self, command, home, project, variables):
        """Runs an agent beside the server. It inherits only PATH, and leaves no process behind."""
        devices = Path(f"/proc/{self._process.pid}/net/dev").read_text().splitlines()[2:]
        assert [line.partition(":")[0].strip() for line in devices] == ["lo"]
        enter = ["nsenter", f"--target={self._process.pid}", "--user", "--net"]
        with subprocess.Popen(
            [*enter, "--preserve-credentials", *command],
            cwd=project,
            env={"PATH": os.environ["PATH"], "HOME": str(home)} | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        ) as agent:
            try:
                stdout, stderr = agent.communicate(timeout=DEADLINE)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(agent.pid, signal.SIGKILL)
        return subprocess.CompletedProcess(command, agent.returncode, stdout, stderr)
