"""A model's names, and the settings that are JSON objects."""

import pytest

from llm.errors import LoadError
from llm.settings import EngineSettings, GenerationOverrides
from pool.settings import own_names
from tests.support.settings import resolved_config

DEFAULT = EngineSettings().model


def served(*arguments, **environment):
    """Returns each name with the own name and the weights that it leads to."""
    models = resolved_config(*arguments, **environment).models
    return {name: (own, models[own].model) for name, own in own_names(models).items()}


@pytest.fixture
def config(tmp_path):
    def write(text):
        (tmp_path / "hotslot.toml").write_text(text)
        return "--config", tmp_path / "hotslot.toml"

    return write


@pytest.mark.parametrize(
    ("arguments", "names", "model"),
    [
        ("org/m --served-model-name a b *", ["a", "b", "*"], "org/m"),
        ("--served-model-name a b --model org/m", ["a", "b"], "org/m"),
        ("--served-model-name a org/m", ["a"], "org/m"),
        ("--served-model-name a org/m --port 1", ["a"], "org/m"),
        ("--served-model-name a b org/m", ["a", "b"], "org/m"),
        ("--served-model-name a,b", ["a,b"], DEFAULT),
        ("--served-model-name a --served-model-name b", ["b"], DEFAULT),
        ("--served-model-name a *", ["a", "*"], DEFAULT),
        ("org/m --served-model-name *", ["org/m", "*"], "org/m"),
    ],
)
def test_names_on_the_command_line(arguments, names, model):
    assert served(*arguments.split()) == dict.fromkeys(names, (names[0], model))


def test_names_in_a_variable_and_in_a_file(config):
    both = dict.fromkeys("ab", ("a", DEFAULT))
    assert served(HOTSLOT_SERVED_MODEL_NAME="a, b") == both
    assert served(*config("served_model_name = ['a', 'b']")) == both
    assert served(*config("served_model_name = 'a, b'")) == {"a, b": ("a, b", DEFAULT)}


def test_names_beside_a_model_that_is_given_elsewhere(config):
    flag = "--served-model-name"
    assert served(*config("model = 'old'"), flag, "a", "new") == {"a": ("a", "new")}
    assert served(flag, *"abc", HOTSLOT_MODEL="m") == dict.fromkeys("abc", ("a", "m"))
    assert served(*config("[models.m]"), flag, *"ab") == dict.fromkeys("ab", ("a", "m"))


def test_each_table_may_list_names(config):
    text = "[models.a]\nserved_model_name = ['x', '*']\n[models.b]\nserved_model_name = ['b', 'y']"
    assert served(*config(text)) == (
        dict.fromkeys("x*a", ("x", "a")) | dict.fromkeys("by", ("b", "b"))
    )


@pytest.mark.parametrize("names", ["'b'", "['a', 'b']", "'*'"])
def test_two_models_cannot_share_a_name(config, names):
    text = f"[models.a]\nserved_model_name = {names}\n[models.b]\nserved_model_name = '*'"
    with pytest.raises(LoadError, match="is given to a and b"):
        served(*config(text))


def test_an_object_may_be_json_or_a_table(config):
    def overrides(*arguments, **environment):
        [model] = resolved_config(*arguments, **environment).models.values()
        return model.override_generation_config

    text = '{"temperature": 1, "top_k": 20}'
    assert {
        overrides("--override-generation-config", text),
        overrides(HOTSLOT_OVERRIDE_GENERATION_CONFIG=f" {text}\n"),
        overrides(*config(f"override_generation_config = '{text}'")),
        overrides(*config("[override-generation-config]\ntemperature = 1\ntop_k = '20'")),
        overrides(*config("[models.a]\noverride_generation_config = {temperature=1, top_k=20}")),
        overrides(*config("[models.a.override_generation_config]\ntemperature = 1\ntop_k = 20")),
    } == {GenerationOverrides(temperature=1, top_k=20)}


@pytest.mark.parametrize(
    ("flag", "value", "cause"),
    [
        ("--override-generation-config", '{"temp": 1}', "`temp`; the fields are do_sample, temp"),
        ("--override-generation-config", '{"top_p": 2}', "top_p must be a number from 0 to 1"),
        ("--default-chat-template-kwargs", "{a: False}", "malformed.*single quotes"),
        ("--default-chat-template-kwargs", "[]", "give an object such as"),
    ],
)
def test_a_bad_object_names_its_flag_and_the_cause(flag, value, cause):
    with pytest.raises(LoadError, match=f"{flag} cannot be .*{cause}"):
        resolved_config(flag, value)
