import json
import os
import subprocess
from functools import cache

import pytest

from tests.clients.installs import HERE, install_node_clients, install_python_clients
from tests.support.models import GRANITE
from tests.support.server import Server

API_KEY = "key-of-the-clients"
DEADLINE = 900

# No telemetry, no traces and no downloads. LiteLLM has telemetry only in its proxy.
OFFLINE = {
    "DO_NOT_TRACK": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_MODE": "PRODUCTION",  # Or it would read any .env file above it.
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
}


@pytest.fixture(scope="session")
def server():
    headers = {"Authorization": f"Bearer {API_KEY}"}
    with Server(GRANITE, environment={"HOTSLOT_API_KEY": API_KEY}, headers=headers) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="session")
def python_bin():
    return install_python_clients() / "bin"


@pytest.fixture(scope="session")
def node_prefix():
    return install_node_clients()


@pytest.fixture(scope="session")
def environment(server, tmp_path_factory):
    """Inherits only PATH, so that no client finds a real key, a proxy or its vendor's address."""
    return OFFLINE | {
        "PATH": os.environ["PATH"],
        "HOME": str(tmp_path_factory.mktemp("home")),
        "MODEL": GRANITE,
        "OPENAI_BASE_URL": f"{server.url}/v1",
        "OPENAI_API_KEY": API_KEY,
        "ANTHROPIC_BASE_URL": server.url,
        "ANTHROPIC_API_KEY": API_KEY,
    }


@pytest.fixture(scope="session")
def run(environment):
    """Runs a client's command to a clean end, and returns what it printed."""

    def run(*command, cwd=environment["HOME"]):
        process = subprocess.run(
            command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=DEADLINE
        )
        assert process.returncode == 0, process.stdout + process.stderr
        return process.stdout

    return run


@pytest.fixture(scope="session")
def python_job(run, python_bin):
    """The result of one job of a script. Imports are slow, so a script does all its jobs once."""

    @cache
    def outcomes(script):
        return json.loads(run(python_bin / "python", HERE / "scripts" / script).splitlines()[-1])

    def python_job(script, api, job):
        outcome = outcomes(script)[api][job]
        assert "error" not in outcome, outcome["error"]
        return outcome["result"]

    return python_job
