import pytest

from pool.cluster.connection import _portable
from pool.settings import ModelSettings


@pytest.mark.parametrize(
    ("given", "sent"),
    [("prompts", "{here}/prompts"), ("/var/prompts", "/var/prompts"), ("~/prompts", "~/prompts")],
)
def test_a_relative_prompt_cache_is_in_the_frontends_folder(given, sent, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = _portable(ModelSettings(prompt_cache_dir=given))
    assert settings.prompt_cache_dir == sent.format(here=tmp_path)


@pytest.mark.parametrize(
    ("given", "sent"),
    [("m.gguf", "{here}/m.gguf"), ("all:Q8_0", "{here}/all:Q8_0"), ("a/b:Q8_0", "a/b:Q8_0")],
)
def test_a_relative_gguf_model_is_in_the_frontends_folder(given, sent, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.gguf").touch()
    (tmp_path / "all").mkdir()
    settings = _portable(ModelSettings(model=given, draft_model=given))
    assert settings.model == settings.draft_model == sent.format(here=tmp_path)
