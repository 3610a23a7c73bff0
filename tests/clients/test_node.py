import json
import shutil

import pytest

from tests.clients.installs import HERE

pytestmark = pytest.mark.clients


@pytest.fixture(scope="module")
def job(run, node_prefix):
    # Node looks for packages beside the script.
    script = shutil.copy(HERE / "scripts/with_node.mjs", node_prefix)
    return lambda name: json.loads(run("node", script, name))


@pytest.mark.parametrize("name", ["chatStream", "responsesStream"])
def test_the_stream_helper_assembles_the_reply(job, name):
    result = job(name)
    assert "Paris" in result["text"]
    assert "".join(result["pieces"]) == result["text"]
    assert 1 < len(result["pieces"]) <= result["tokens"]


@pytest.mark.parametrize("name", ["chatTool", "responsesTool"])
def test_a_tool_is_called_and_its_answer_used(job, name):
    result = job(name)
    assert result["calls"] == [["get_weather", {"city": "Paris"}]]
    assert "17" in result["text"]
