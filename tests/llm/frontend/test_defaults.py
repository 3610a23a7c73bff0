"""The server's defaults for sampling and for template variables."""

import json

import pytest

from llm.errors import LoadError
from llm.frontend.generation_config import read_generation_config
from llm.frontend.template_variables import check_template_defaults
from llm.frontend.text.prompt import ChatEncoder
from llm.settings import GenerationOverrides
from llm.weights.checkpoint import Checkpoint


@pytest.mark.parametrize(
    ("samples", "overrides", "temperature"),
    [
        (False, {"top_k": 5}, 0),
        (False, {"temperature": 0.3}, 0.3),
        (False, {"do_sample": True}, 0.7),
        (True, {"do_sample": False}, 0),
        (True, {"top_k": 5}, 0.7),
    ],
)
def test_an_override_changes_only_what_it_names(tmp_path, samples, overrides, temperature):
    (tmp_path / "config.json").write_text("{}")
    own = {"do_sample": samples, "temperature": 0.7, "top_p": 0.9, "top_k": 20}
    (tmp_path / "generation_config.json").write_text(json.dumps(own))
    checkpoint = Checkpoint(str(tmp_path))
    defaults, _ = read_generation_config(checkpoint, None, GenerationOverrides(**overrides))
    assert (defaults.temperature, defaults.top_p) == (temperature, 0.9)
    assert defaults.top_k == overrides.get("top_k", 20)


@pytest.mark.parametrize(
    ("variables", "cause"),
    [({"messages": []}, "belongs to the renderer"), ({"level": "high"}, "template refused")],
)
def test_template_defaults_that_would_fail_every_chat_stop_the_start(tokenizer, variables, cause):
    encoder = ChatEncoder(tokenizer, "{{ (level or 0) + 1 }}{{ messages[0].content }}")
    check_template_defaults(encoder, {"level": 2})
    with pytest.raises(LoadError, match=f"default-chat-template-kwargs: .*{cause}"):
        check_template_defaults(encoder, variables)
