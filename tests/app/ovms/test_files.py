import json
import re
import shutil

import pytest

from llm.errors import LoadError
from llm.hardware import usable_threads
from llm.weights.checkpoint import Checkpoint
from pool.settings import ModelSettings
from pool.sizing import size_pool
from tests.support.settings import resolved_config

GRAPH = """\
input_stream: "HTTP_REQUEST_PAYLOAD:input"
node: {
  name: "LLMExecutor"
  calculator: "HttpLLMCalculator"
  input_stream_info: { tag_index: 'LOOPBACK:0', back_edge: true }
  node_options: {
    [type.googleapis.com / mediapipe.LLMCalculatorOptions]: {
      models_path: "./",
      plugin_config: '{"max_num_seqs": 1}',
      cache_size: 2,
      max_num_seqs:64,
      cache_eviction_config: { start_size: 32, kv_crush_config { budget: 2 } }
      pipeline_type: LM_CB,
      device: "CPU",
      max_tokens_limit: 100
    }
  }
  input_stream_handler {
    input_stream_handler: "SyncSetInputStreamHandler",
    options { [mediapipe.SyncSetInputStreamHandlerOptions.ext] { sync_set { tag_index: "A:0" } } }
  }
}
"""
PYTHON_NODE = """node {
  calculator: "PythonExecutorCalculator"
  node_options { [type.googleapis.com / mediapipe.PythonExecutorCalculatorOptions] { a: "b" } }
}"""
AS_SAVED = {
    "clean": lambda text: text,
    "windows": lambda text: "\ufeff\r\n" + text.replace("\n", "\r\n\r\n"),
    "other quotes": lambda text: text.replace('"./"', "'./'").replace('"CPU"', "'cpu'"),
    "no spaces": lambda text: text.replace(" / ", "/").replace(": {", "{").replace(",\n", "\n"),
}


@pytest.fixture
def write(tmp_path):
    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(text.encode())
        return tmp_path / name

    return write


@pytest.mark.parametrize("saved", AS_SAVED)
def test_a_graphs_options_are_mapped_or_named(write, saved, caplog):
    path = write("smol/graph.pbtxt", AS_SAVED[saved]("# OVMS_GRAPH_QUEUE_SIZE: 3\n" + GRAPH))
    mapped = {"kv_cache_memory_bytes": 2 << 30, "max_num_seqs": 64, "max_reply_tokens": 100}
    expected = ModelSettings(model=str(path.parent), device="cpu", graph_queue_size="3", **mapped)
    assert resolved_config("--config", path).models == {"smol": expected}
    named = re.findall(r":\d+: (\w+) has no meaning", caplog.text)
    assert named == ["plugin_config", "cache_eviction_config", "pipeline_type"]
    assert resolved_config("--config", path, "--max-num-seqs", 5).models["smol"].max_num_seqs == 5


@pytest.mark.parametrize("spelling", ["# OVMS_GRAPH_QUEUE_SIZE: ", "#ovms_graph_queue_max_size:"])
@pytest.mark.parametrize(
    ("value", "is_off", "has_hook", "ours", "theirs"),
    [
        ("auto", False, False, 64, usable_threads()),
        ("1", True, True, 1, 0),
        ("999", False, False, 64, min(999, usable_threads())),
        ("0", False, False, 0, 0),
        ("-1", False, False, 0, 0),
        (None, True, False, 0, 0),
        (None, False, True, 0, 0),
        (None, False, False, 64, 0),
    ],
)
def test_the_four_sizing_rules(write, spelling, value, is_off, has_hook, ours, theirs):
    environment = {"OVMS_GRAPH_QUEUE_OFF": "1"} if is_off else {}
    path = write("m/graph.pbtxt", GRAPH + (spelling + value if value else ""))
    found = resolved_config("--config", path, **environment)
    size = size_pool(found.models["m"].graph_queue_size, 64, environment, has_hook)
    assert (size.slots * size.pooled, found.ovms_slots["m"]) == (ours, theirs)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (GRAPH + PYTHON_NODE, ":24: hotslot cannot run PythonExecutorCalculator"),
        (GRAPH + GRAPH, ":26: a graph must have exactly one node"),
        (GRAPH + "# OVMS_GRAPH_QUEUE_SIZE: lots", ":23: .*'LOTS'"),
        ("# OVMS_GRAPH_QUEUE_SIZE: 1\n# OVMS_GRAPH_QUEUE_MAX_SIZE: 2\n" + GRAPH, ":2: .*already"),
        (GRAPH.replace("cache_size: 2", "cache_size: two"), ":10: not a valid graph"),
        (GRAPH.replace("cache_size: 2", "max_num_seqs: 2"), ":11: .*multiple"),
        (GRAPH.replace("cache_size", "Cache_Size"), ":10: write Cache_Size in lower case"),
        (GRAPH.replace("seqs:64", "seqs: 0"), ":11: max_num_seqs cannot be 0"),
        (GRAPH.replace("plugin_config", "generation_config_path"), ":9: .*change the answers"),
        (GRAPH.replace('"./"', '"absent"'), ":8: .*absent is not a folder"),
        (GRAPH.replace("models_path", "path"), ":4: .*models_path"),
        (GRAPH.replace("LLMCalculatorOptions", "Other"), ":7: not a valid graph"),
        (GRAPH.replace("  name:", "  max_tokens_limit: 5 name:"), ":3: max_tokens_limit belongs"),
        (GRAPH.replace("LM_CB", '"hermes3'), ":13: .*plain quotes"),
        (GRAPH[:200], ":\\d+: not a valid graph"),
        ("node {" * 9999, "nested too deeply|not a valid graph"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_bad_graph_names_its_line_and_cause(write, text, cause):
    with pytest.raises(LoadError, match=rf"graph\.pbtxt.*({cause})"):
        resolved_config("--config", write("graph.pbtxt", text))


@pytest.mark.parametrize("line", ["OVMS_GRAPH_QUEUE_SIZE: 1", "# OVMS_GRAPH_QUEUE_MAXSIZE: 1"])
def test_a_near_miss_of_the_directive_or_an_option_is_pointed_out(write, line, caplog):
    resolved_config(
        "--config", write("graph.pbtxt", GRAPH.replace("tokens_limit", "token_limit") + line)
    )
    assert ":23: not a directive" in caplog.text
    assert ":15: max_token_limit has no meaning here; did you mean max_tokens_limit" in caplog.text


@pytest.mark.parametrize("saved", ["clean", "windows"])
def test_config_json_lists_graphs_in_three_ways(write, saved, tmp_path, caplog):
    for name in ("a/graph.pbtxt", "there/other.pbtxt", "c/graph.pbtxt"):
        write(name, GRAPH)
    graphs = [{"name": "a"}, {"Name": "b", "base_path": "there", "graph_path": "other.pbtxt"}]
    models = [{"config": {"name": "org/c", "base_path": str(tmp_path / "c"), "nireq": 4}}]
    text = json.dumps({"mediapipe_config_list": graphs, "model_config_list": models}, indent=1)
    found = resolved_config("--config", write("config.json", AS_SAVED[saved](text))).models
    folders = {"a": "a", "b": "there", "org/c": "c"}
    assert {n: m.model for n, m in found.items()} == {
        n: str(tmp_path / f) for n, f in folders.items()
    }
    assert "no meaning here: nireq" in caplog.text


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ('{"name": "a"},\n{"name": "a"}', ":3: 'a' is listed twice"),
        ('{"name": "a"},\n{"name": "resnet"}', ":3: 'resnet' needs a local graph"),
        ('{"name": "a"},\n{"name": 7}', ":3: Expected `str`"),
        ('{"name": "a",\n"name": "b"}', ":3: 'name' is given twice"),
        ('{"name": "a\\u0000"}', ":1: .*cannot be a file's name"),
        ("{'name': 'a'}", ":2: not valid JSON"),
        ("", ":1: no model"),
    ],
)
def test_a_bad_config_json_names_its_line_and_cause(write, entries, cause):
    write("a/graph.pbtxt", GRAPH)
    path = write("config.json", f'{{"mediapipe_config_list": [\n{entries}]}}')
    with pytest.raises(LoadError, match=rf"config\.json{cause}"):
        resolved_config("--config", path)


def test_a_folder_of_openvino_ir_is_refused(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "ir")
    (folder / "openvino_model.xml").touch()
    Checkpoint(str(folder)).fetch_weights()
    (folder / "model.safetensors").unlink()
    with pytest.raises(LoadError, match="only OpenVINO IR"):
        Checkpoint(str(folder))
