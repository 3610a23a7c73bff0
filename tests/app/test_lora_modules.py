"""The spellings of `lora-modules`."""

import pytest

from llm.errors import LoadError
from tests.support.settings import resolved_config

BOTH = {"sql": "a/sql", "poet": "/b=c"}
AS_IN_VLLM = '{"name": "sql", "path": "a/sql", "base_model_name": "x,y"}'


@pytest.mark.parametrize(
    "flags",
    [
        ["--lora-modules", "sql=a/sql", "poet=/b=c"],
        ["--lora-modules", AS_IN_VLLM, "--lora_modules", " poet = /b=c "],
    ],
)
def test_flags(flags):
    assert resolved_config("m", *flags).models["m"].lora_modules == BOTH


@pytest.mark.parametrize("text", ["sql=a/sql, poet=/b=c,", f'[{AS_IN_VLLM}, "poet=/b=c"]'])
def test_the_variable(text):
    assert resolved_config("m", HOTSLOT_LORA_MODULES=text).models["m"].lora_modules == BOTH


@pytest.mark.parametrize(
    "lines",
    [
        'lora_modules = ["sql=a/sql", {name = "poet", path = "/b=c"}]',
        '[models.m.lora_modules]\nsql = "a/sql"\npoet = "/b=c"',
    ],
)
def test_a_models_table(lines, tmp_path):
    (path := tmp_path / "c.toml").write_text(f"[models.other]\n[models.m]\n{lines}")
    resolved = resolved_config("--config", path)
    assert resolved.models["m"].lora_modules == BOTH
    assert resolved.adapter_bases == {"sql": "m", "poet": "m"}


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        (["a=x", "some/model"], "as NAME=PATH, or if it is MODEL put it first"),
        (["a="], "needs a path"),
        (["*=x"], "a name other than"),
        (["a=x", "a=y"], "'a' is given twice"),
        (["m=x"], "the name 'm', which m has too"),
        (['{"name": "a"}'], "needs a path"),
        (['{"name": "a", "path": "x", "rank": 3}'], "unknown field `rank`"),
        (['{"name": "a"'], "truncated"),
    ],
)
def test_a_bad_entry_is_named(entries, cause):
    with pytest.raises(LoadError, match=cause):
        resolved_config("m", "--lora-modules", *entries)


def test_two_models_cannot_share_an_adapters_name(tmp_path):
    (path := tmp_path / "c.toml").write_text('lora_modules = ["a=x"]\n[models.m]\n[models.n]')
    with pytest.raises(LoadError, match="'a', which an adapter of m has too"):
        resolved_config("--config", path)
