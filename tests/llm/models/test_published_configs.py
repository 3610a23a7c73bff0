"""What becomes of published config.json files. `MODEL_CONFIGS` names a folder of them."""

import json
import os
import re
from collections import Counter
from pathlib import Path

import pytest

from llm.backends.device import Device
from llm.errors import LoadError
from llm.runner_loading import RunnerLoader
from llm.settings import EngineSettings

FOLDER = os.environ.get("MODEL_CONFIGS")
INDEXER, UNKNOWN = "sparse attention with an indexer", "does not know the architecture"
# Every other type must run on hotslot's own blocks.
FALLBACK = {"cohere2", "mimo_v2_flash", "minimax_m2", "step3p7"}
REFUSED = {
    **dict.fromkeys(["deepseek_v32", "deepseek_v4", "deepseek_ref"], INDEXER),
    **dict.fromkeys(["glm_moe_dsa", "minimax_m3"], INDEXER),
    **dict.fromkeys(["kimi_k2", "kimi_k3", "mimo", "nemotron-nas"], UNKNOWN),
}


def without_quantization(config):
    return {
        key: without_quantization(value) if key == "text_config" else value
        for key, value in config.items()
        if key not in ("quantization_config", "quantization")
    }


def outcome(config, folder):
    """The folder has no weights, so all of this is known before a download."""
    (folder / "config.json").write_text(json.dumps(config))
    try:
        loader = RunnerLoader(EngineSettings(model=str(folder)), Device())
    except LoadError as error:
        return "refused", str(error)
    return ("native" if loader.decoder else "fallback"), ""


def expected(config):
    """The kind of outcome, and a pattern for every reason that is true."""
    reasons = ["MLX"] if "quantization" in config else []
    if config["model_type"] in FALLBACK and config != without_quantization(config):
        reasons.append("quantized")
    if config["model_type"] in REFUSED:
        reasons.append(REFUSED[config["model_type"]])
    if reasons:
        return "refused", INDEXER if INDEXER in reasons else "|".join(reasons)
    return ("fallback" if config["model_type"] in FALLBACK else "native"), ""


@pytest.mark.skipif(not FOLDER, reason="MODEL_CONFIGS names no folder of config.json files")
@pytest.mark.parametrize("change", [dict, without_quantization], ids=["as_published", "original"])
def test_each_runs_or_is_refused_for_its_true_reason(change, tmp_path):
    counts = Counter()
    for path in sorted(Path(FOLDER).glob("*.json")):
        config = change(json.loads(path.read_text()))
        (kind, message), (right_kind, cause) = outcome(config, tmp_path), expected(config)
        assert kind == right_kind, (path.name, message)
        assert re.search(cause, message), path.name
        counts[kind] += 1
    print(dict(counts))
    assert counts, f"{FOLDER} has no .json files"
