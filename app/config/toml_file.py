"""Reads our own config file: settings, and a `[models.NAME]` table for each of several models."""

import re
import tomllib
from typing import Any

from app.config.config_file import ConfigFile
from app.config.files import ConfigText
from app.config.sources import Values, convert_all, find_option
from llm.errors import LoadError
from pool.settings import ModelSettings


def read_toml(file: ConfigText) -> ConfigFile:
    try:
        table = tomllib.loads(file.text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        is_yaml = file.path.suffix.lower() in (".yaml", ".yml")
        hint = '; hotslot reads no YAML, so write each line as name = "value"' if is_yaml else ""
        raise LoadError(f"{file.path} is not valid TOML: {error}{hint}") from error
    models: dict[str, Values] = {}
    for key in [key for key in table if key.lower() == "models"]:
        tables = table.pop(key)
        if not (isinstance(tables, dict) and tables):
            raise LoadError(f"{file.at(_key(key))}: give each model a table, as [models.NAME]")
        for name, own in tables.items():
            if name in models:
                raise LoadError(f"{file.at(_header(key, name))}: {name!r} is listed twice")
            models[name] = _read_model(file, _header(key, name), name, own)
    return ConfigFile(shared=_convert(file, table), models=models)


def _read_model(file: ConfigText, header: str, name: str, table: Any) -> Values:
    if not (name and isinstance(table, dict)):
        raise LoadError(f"{file.at(header)}: give each model a table, as [models.NAME]")
    if inner := next((key for key, value in table.items() if _is_table(key, value)), None):
        raise LoadError(f'{file.at(header)}: quote a name with a dot: [models."{name}.{inner}"]')
    values = _convert(file, table, header)
    for setting in values.keys() - (set(ModelSettings.__struct_fields__) - {"threads"}):
        where = file.at(header, "(?i)" + _key(setting).replace("_", "[-_]"))
        raise LoadError(f"{where}: {setting} is the whole server's; put it above the first table")
    return {"model": name} | values


def _is_table(key: str, value: Any) -> bool:
    """Whether it is a table that no setting takes."""
    option = find_option(key)
    return isinstance(value, dict) and not (option and option.is_object)


def _convert(file: ConfigText, table: dict[str, Any], *after: str) -> Values:
    return convert_all([(f"{file.at(*after, _key(k))}: {k!r}", k, v) for k, v in table.items()])


def _key(name: str) -> str:
    return rf"^[ \t\[]*[\"']?{re.escape(name)}[\"']?[ \t]*[=\].]"


def _header(key: str, name: str) -> str:
    return rf"^[ \t\[]*({key}[ \t]*\.[ \t]*)?[\"']?{re.escape(name)}[\"']?[ \t]*[=\].]"
