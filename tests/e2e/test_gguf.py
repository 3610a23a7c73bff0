"""GGUF files through the real commands."""

import json
import subprocess

import pytest

from tests.support.gguf_models import convert, make_gguf, write_model
from tests.support.server import DEADLINE, HOTSLOT, Server, user


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return make_gguf(tmp_path_factory.mktemp("gguf") / "tiny-Q8_0.gguf")


def test_a_gguf_file_is_served_under_the_name_that_was_typed(file, tokenizer):
    name = f"{file.parent}:q8_0"
    with Server(name, "--max-num-seqs", 2) as server:
        assert server.client.models.retrieve(name).id == name
        assert file.name in server.log
        expected = tokenizer.apply_chat_template(user("Hi"), add_generation_prompt=True)
        assert server.prompt_tokens(user("Hi")) == len(expected["input_ids"])
        assert server.both_ways(model=name, ignore_eos=True) != server.both_ways(
            messages=user("Bye"), ignore_eos=True
        )


@pytest.mark.slow
def test_exported_splits_answer_as_the_whole_file_does_and_may_draft_for_it(file, tmp_path):
    splits = tmp_path / "splits"
    splits.mkdir()
    write_model(splits / file.name, *convert(file.with_suffix("")), "Q8_0", split_max_tensors=12)
    last = sorted(splits.iterdir())[-1]
    export = [HOTSLOT, "export", last, "--output", tmp_path / "export"]
    subprocess.run(export, check=True, timeout=DEADLINE)
    config = tmp_path / "export/config.json"
    assert json.loads(config.read_text())["mediapipe_config_list"][0]["name"] == "tiny-Q8_0"
    with Server(None, "--config", config) as split, Server(file, "--draft-model", last) as whole:
        assert "-00001-of-00002.gguf" in split.log
        assert split.chat().content == whole.chat().content
