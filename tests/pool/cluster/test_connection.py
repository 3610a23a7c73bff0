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
