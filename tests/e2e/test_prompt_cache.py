"""The prompt cache across the lives of real servers."""

import signal
from contextlib import suppress

import pytest

from tests.support.dying_writer import WHOLE_FILES
from tests.support.engine import random_prompt
from tests.support.server import DEADLINE, Server, wait_until

pytestmark = pytest.mark.cpu_backend

ANA, BOB = "a-key-of-sixteen-or-more", "another-key-of-sixteen"
BODY = {"prompt": random_prompt(700), "max_tokens": 4, "temperature": 0, "logprobs": 3}


def complete(server, key=None, **fields):
    """Returns how many tokens were cached, and the choices with their logprobs."""
    headers = key and {"X-Api-Key": key}
    reply = server.request("/v1/completions", BODY | fields, headers=headers).json
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"], reply["choices"]


def test_what_was_saved_before_a_kill_during_a_write_serves_its_own_key_only(small, tmp_path):
    environment = {"HOTSLOT_PROMPT_CACHE_DIR": str(tmp_path), "HOTSLOT_API_KEY": f"{ANA},{BOB}"}
    options = {"environment": environment, "headers": {"X-Api-Key": ANA}}
    with Server(small, "--logits-processor", "tests.support.dying_writer:arm", **options) as dying:
        with suppress(OSError):  # The reply races with the kill.
            complete(dying)
        assert dying.process.wait(DEADLINE) == -signal.SIGKILL
    assert len(list(tmp_path.glob("*.tmp"))) == 1
    with Server(small, **options) as server:
        uncached, expected = complete(server, BOB)
        assert uncached == 0
        assert complete(server) == (32 * WHOLE_FILES, expected)
        assert server.metric("prompt_cache_restored_tokens_total") == 32 * WHOLE_FILES
        assert server.metric("prompt_cache_failed_reads_total") == 0
        salted = [(ANA, "a"), (ANA, "b"), (BOB, "a"), (ANA, "a")]
        cached = [complete(server, key, cache_salt=salt)[0] for key, salt in salted]
        assert cached == [0, 0, 0, 672]


@pytest.mark.slow
def test_a_prompt_outlasts_a_reload_and_a_sigterm(small, tmp_path):
    config = tmp_path / "hotslot.toml"
    text = f'prompt_cache_dir = "{tmp_path}/cache"\nprompt_cache_bytes = "1G"\n'
    config.write_text(text)
    with Server(small, "--config", config) as server:
        assert f"up to 1.0 GiB in {tmp_path}/cache" in server.log
        _, expected = complete(server)
        wait_until(lambda: len(list(tmp_path.glob("cache/*.hotslot"))) > 700 // 32)
        config.write_text(text + "max_num_batched_tokens = 64\n")
        assert server.request("/v1/config/reload", b"").status in (200, 201)
        assert complete(server) == (672, expected)
        assert server.metric("prompt_cache_restored_tokens_total") == 672
        wait_until(lambda: not server.metric("models_retiring"))
        server.process.terminate()
        assert server.process.wait(DEADLINE) == 0
        assert "Traceback" not in server.log
    with Server(small, "--config", config) as server:
        assert complete(server) == (672, expected)
