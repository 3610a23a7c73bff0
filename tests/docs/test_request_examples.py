"""The manual's `curl` commands and Python programs work against a real server.

An example gets the model that it names, or else the default one, on a server with no flags.
"""

import shutil
import socket
from contextlib import ExitStack
from functools import cache

import pytest

from tests.support.examples import running_examples
from tests.support.manual import PAGES, write_page
from tests.support.models import GRANITE, SMOL
from tests.support.pooling import MINILM, RERANKER
from tests.support.server import Server
from tests.support.vision import SMOL_VLM

pytestmark = pytest.mark.skipif(not shutil.which("curl"), reason="the examples need curl")


def model_of(example):
    """Only a request's model counts, and that is in quotes."""
    others = (SMOL, SMOL_VLM, MINILM, RERANKER)
    return next((model for model in others if f'"{model}"' in example.text), GRANITE)


def examples_by_page_and_model():
    for page in PAGES:
        runnable = [e for e in page.examples if e.is_run and e.language in ("sh", "python")]
        for model in dict.fromkeys(map(model_of, runnable)):
            yield pytest.param(
                model,
                [example for example in runnable if model_of(example) == model],
                id=f"{page}-{model.partition('/')[2]}",
                marks=() if model == GRANITE else pytest.mark.slow,
            )


@pytest.fixture(scope="module")
def server_for():
    with ExitStack() as servers:
        yield cache(lambda model: servers.enter_context(Server(model)))


@pytest.mark.parametrize(("model", "examples"), list(examples_by_page_and_model()))
def test_the_examples_on_a_page_work(model, examples, server_for, tmp_path):
    with running_examples(server_for(model), tmp_path) as runner:
        for example in examples:
            runner.check(example)


@pytest.fixture
def check_page(server_for, tmp_path):
    def check(text):
        with running_examples(server_for(GRANITE), tmp_path) as runner:
            runner.check(write_page(tmp_path, text).examples[0])

    return check


def curl(path):
    return f"```sh\ncurl http://127.0.0.1:8000{path}\n```\n"


def python(program):
    return f"```python\nfrom openai import OpenAI\n{program}\n```\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (curl("/v1/gone"), r"got \[404\]"),
        (curl("/v1/chat/completions -d '{'"), r"got \[400\]"),
        ("<!-- status: 400 -->\n" + curl("/health"), r"got \[200\]"),
        ("<!-- status: 400 -->\n" + curl("/v1/gone"), r"got \[404\]"),
        (curl("/health") + '```json\n{"status": "ok", "mood": ...}\n```', "has: {'mood'}"),
        (curl("/metrics | grep no_such_metric"), "exits with 1"),
        ("```sh\npip --version\n```", "pip: command not found"),
        (python("assert 'no' in 'this program'"), "^$"),
    ],
    ids=["route", "body", "no-refusal", "other-refusal", "key", "exit", "program", "python"],
)
def test_a_wrong_example_fails(text, message, check_page):
    with pytest.raises(AssertionError, match=message):
        check_page(text)


@pytest.mark.parametrize(
    "example",
    [
        "```sh\ncurl URL || true\n```",
        python("OpenAI(base_url='URL', api_key='none', max_retries=0).models.list()"),
    ],
    ids=["sh", "python"],
)
@pytest.mark.parametrize("scheme", ["http", "https"])
def test_an_example_reaches_no_other_address(example, scheme, check_page):
    with socket.create_server(("127.0.0.1", 0)) as other:
        other.setblocking(False)
        with pytest.raises(AssertionError, match="asks another host"):
            check_page(example.replace("URL", f"{scheme}://127.0.0.1:{other.getsockname()[1]}"))
        with pytest.raises(BlockingIOError):
            other.accept()
