import pytest

from tests.support.hooks import script
from tests.support.models import GRANITE, SMOL, make_checkpoint
from tests.support.server import Server
from tests.support.templates import QWEN, make_marked_checkpoint


@pytest.fixture(scope="session")
def smol():
    with Server(SMOL, "--max-body-bytes", "4M") as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="session")
def granite():
    with Server(GRANITE) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def stream(request):
    return request.param


@pytest.fixture(scope="session")
def tiny_server(tmp_path_factory):
    """Serves random weights, for tests in which the answer's meaning does not matter."""
    folder = make_checkpoint(tmp_path_factory.mktemp("fast"), max_position_embeddings=4096)
    with Server(folder) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="session")
def scripted(tmp_path_factory):
    """Serves a model that says the words which `script` has put into a message."""
    folder = tmp_path_factory.mktemp("marked")
    tokenizer = make_marked_checkpoint(folder)
    flags = ["--graph-queue-size", 0, "--trust-request-chat-template", "--chat-template", QWEN]
    with Server(folder, *flags, "--logits-processor", "tests.support.hooks:scripted") as server:
        server.tokenizer = tokenizer
        server.script = lambda words: script(tokenizer.encode(words))
        yield server
