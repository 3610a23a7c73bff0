"""The task's five items are model-written, and easy enough that a miss is the server's fault."""

import json

import pytest

from tests.clients.installs import HERE
from tests.support.models import GRANITE, folder_of

pytestmark = pytest.mark.clients

TASKS = HERE / "lm_eval_tasks"


@pytest.fixture
def evaluate(run, python_bin, tmp_path):
    def evaluate(task, model, model_args, *flags):
        command = [python_bin / "lm-eval", "run", "--include_path", TASKS, "--tasks", task]
        command += ["--model", model, "--model_args", f"model={GRANITE},{model_args}"]
        run(*command, "--output_path", tmp_path, *flags, cwd=TASKS)
        [path] = tmp_path.rglob("results_*.json")
        report = json.loads(path.read_text())
        assert report["n-samples"][task]["effective"] == 5
        return report["results"][task]

    return evaluate


def test_generation_through_chat_completions(evaluate, server):
    args = f"base_url={server.url}/v1/chat/completions,num_concurrent=4"
    scores = evaluate("capitals_written", "local-chat-completions", args, "--apply_chat_template")
    assert scores["exact_match,last_word"] == 1


def test_multiple_choice_through_prompt_logprobs(evaluate, server):
    args = f"base_url={server.url}/v1/completions,tokenizer={folder_of(GRANITE)}"
    scores = evaluate("capitals_chosen", "local-completions", args, "--batch_size", "4")
    assert scores["acc,none"] == 1
