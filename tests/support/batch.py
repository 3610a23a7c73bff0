"""Runs the real `hotslot batch` command on files in one folder."""

import json
import os
import tempfile
from pathlib import Path

from tests.support.forking import ForkedCommand
from tests.support.server import CHAT, DEADLINE, HOTSLOT, chat_body, kill_with_children, user


def chat_line(name, text=None, **fields):
    body = chat_body(messages=user(text or f"Hi {name}"), **fields)
    return {"custom_id": name, "method": "POST", "url": CHAT, "body": body}


def jsonl(lines):
    return b"".join(
        (line if isinstance(line, bytes) else json.dumps(line).encode()) + b"\n" for line in lines
    )


class Batch:
    def __init__(self, folder):
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"
        self._folder = folder
        self._processes = []

    def write(self, lines):
        self.input.write_bytes(jsonl(lines))

    def start(self, *flags, environment=None):
        arguments = [HOTSLOT, "batch", "-i", self.input, "-o", self.output, *flags]
        with tempfile.NamedTemporaryFile(dir=self._folder, suffix=".log", delete=False) as log:
            self._log = Path(log.name)
            process = ForkedCommand(
                list(map(str, arguments)),
                stderr=log,
                cwd=Path(__file__).parents[2],
                env=os.environ | (environment or {}),
            )
        self._processes.append(process)
        return process

    def run(self, *flags, environment=None):
        """Returns the exit code."""
        status = self.start(*flags, environment=environment).wait(DEADLINE)
        assert "Traceback" not in self.log
        return status

    def close(self):
        for process in self._processes:
            kill_with_children(process)

    @property
    def log(self):
        """Of the latest run."""
        return self._log.read_bytes().decode()

    @property
    def count(self):
        return self.output.read_bytes().count(b"\n") if self.output.exists() else 0

    @property
    def results(self):
        return [json.loads(line) for line in self.output.read_bytes().splitlines()]

    @property
    def names(self):
        return sorted(result["custom_id"] for result in self.results)

    @property
    def responses(self):
        return {result["custom_id"]: result["response"] for result in self.results}
