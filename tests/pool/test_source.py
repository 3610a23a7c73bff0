import os
import shutil

from pool.settings import ModelSettings
from pool.source import source_of
from tests.support.adapters import make_adapter


def test_an_adapter_that_is_served_as_a_model_changes_with_its_base(tiny, tmp_path):
    base = shutil.copytree(tiny, tmp_path / "base")
    settings = ModelSettings(model=str(make_adapter(base, tmp_path / "adapter")))
    before = source_of(settings)
    assert source_of(settings) == before
    os.utime(base / "model.safetensors", (1, 1))
    assert source_of(settings).base != before.base
