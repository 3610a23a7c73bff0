"""Works out the names under which each model is served."""

from collections.abc import Mapping

from app.config.config_file import ConfigFile
from app.config.sources import NAMES, Values
from llm.errors import LoadError
from pool.settings import ANY_NAME, ModelSettings


def with_trailing_model(flags: Values, config_file: ConfigFile, environment: Values) -> Values:
    """In `--served-model-name NAME MODEL`, argparse takes the model for one more name."""
    names = flags.get(NAMES, ())
    if len(names) < 2 or names[-1] == ANY_NAME or "model" in flags or config_file.models:
        return flags
    if len(names) > 2 and "model" in config_file.shared | environment:
        return flags
    return flags | {NAMES: names[:-1], "model": names[-1]}


def with_table_name(name: str, table: Values) -> Values:
    """A model whose table lists names still answers to the table's name."""
    return table | {NAMES: (*table[NAMES], name)} if NAMES in table else table


def own_name(listed_as: str, model: ModelSettings) -> str:
    first = next(iter(model.served_model_name), ANY_NAME)
    return listed_as if first == ANY_NAME else first


def refuse_shared_names(listed: Mapping[str, ModelSettings], path: str | None) -> None:
    holders: dict[str, str] = {}
    for listed_as, model in listed.items():
        for name in (own_name(listed_as, model), *model.served_model_name):
            if (other := holders.setdefault(name, listed_as)) != listed_as:
                raise LoadError(f"{path}: the name {name!r} is given to {other} and {listed_as}")
    for listed_as, model in listed.items():
        for name in model.lora_modules or ():
            if name in holders:
                raise LoadError(
                    f"lora-modules has the name {name!r}, which {holders[name]} has too"
                )
            holders[name] = f"an adapter of {listed_as}"
