"""A stand-in for the Hugging Face hub on loopback, for the real client to talk to."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants

REPO = "someone/model"
_ROUTE = re.compile(rf"(?:/api/models)?/{REPO}/(revision|tree|resolve)/([^/]+)/?(.*)")


def _hash(data):
    return hashlib.sha1(data).hexdigest()


class Hub(ThreadingHTTPServer):
    """Serves one repository, whose `main` is whatever `folder` holds at the time."""

    def __init__(self, folder, cache):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.cache = folder, cache
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.environment = {"HF_ENDPOINT": self.url, "HF_HUB_CACHE": str(cache)}
        self.commits, self.tags = {}, {}
        self.requests, self.downloads = [], []
        self.refusals = {}  # From a pattern for the path to a status and its headers.
        self.may_send_weights = threading.Event()  # Until it is set, they stop half way.
        self.may_send_weights.set()

    def commit(self):
        paths = sorted(path for path in self.folder.rglob("*") if path.is_file())
        files = {path.relative_to(self.folder).as_posix(): path.read_bytes() for path in paths}
        commit = _hash(repr({name: _hash(data) for name, data in files.items()}).encode())
        self.commits[commit] = files
        return commit

    def fetched_weights(self):
        return set(filter(_is_weights, self.downloads))


def _is_weights(name):
    return name.endswith((".safetensors", ".gguf"))


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append(path)
        for pattern, (status, headers) in hub.refusals.items():
            if re.search(pattern, path):
                return self._reply(status, headers)
        if not (route := _ROUTE.fullmatch(path)):
            return self._reply(401, {"X-Error-Code": "RepoNotFound"})
        kind, revision, name = map(unquote, route.groups())
        commit = hub.commit() if revision == "main" else hub.tags.get(revision, revision)
        if (files := hub.commits.get(commit)) is None:
            return self._reply(404, {"X-Error-Code": "RevisionNotFound"})
        if kind == "revision":
            info = {"id": REPO, "sha": commit, "siblings": [{"rfilename": n} for n in files]}
            return self._reply(200, {}, json.dumps(info).encode())
        if kind == "tree":
            tree = [
                {"type": "file", "path": each, "size": len(data), "oid": _hash(data)}
                for each, data in files.items()
            ]
            return self._reply(200, {}, json.dumps(tree).encode())
        if name not in files:
            return self._reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if first := re.fullmatch(r"bytes=0-(\d+)", self.headers.get("Range", "")):
            return self._reply(206, {}, files[name][: int(first[1]) + 1])
        if self.command == "GET":
            hub.downloads.append(name)
        headers = {"X-Repo-Commit": commit, "ETag": f'"{_hash(files[name])}"'}
        return self._reply(200, headers, files[name])

    def do_HEAD(self):
        self.do_GET()

    def _reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):
                self.wfile.write(body[: len(body) // 2])
                if body and _is_weights(self.path):
                    self.server.may_send_weights.wait()
                self.wfile.write(body[len(body) // 2 :])

    def log_message(self, *_):
        pass


@contextmanager
def serving_hub(folder, cache):
    """Points this process's client at the stand-in. Give other processes its `environment`."""
    with Hub(folder, cache) as hub, pytest.MonkeyPatch.context() as patch:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        patch.setattr(constants, "ENDPOINT", hub.url)
        patch.setattr(constants, "HF_HUB_CACHE", str(cache))
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr("transformers.utils.hub._hf_api", None)  # It would keep its first endpoint.
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.may_send_weights.set()
            hub.shutdown()


def go_offline():
    """As HF_HUB_OFFLINE=1 does, until the stand-in is closed."""
    constants.HF_HUB_OFFLINE = True
