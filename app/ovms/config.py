"""Reads OVMS's `config.json`, and the graph of each model that it lists."""

import json
import logging
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import msgspec

from app.config.config_file import ConfigFile
from app.config.files import ConfigFiles, ConfigText
from app.ovms.graph import read_graph
from llm.errors import LoadError
from llm.settings import Name

log = logging.getLogger(__name__)


class _Entry(msgspec.Struct):
    name: Name
    base_path: Name | None = None
    graph_path: Name = "graph.pbtxt"


class _ModelEntry(msgspec.Struct):
    config: _Entry


class _Config(msgspec.Struct):
    mediapipe_config_list: list[_Entry] = []
    model_config_list: list[_ModelEntry] = []


_KNOWN = {name for kind in (_Entry, _ModelEntry, _Config) for name in kind.__struct_fields__}


def read_ovms_config(
    file: ConfigText, files: ConfigFiles, environment: Mapping[str, str]
) -> ConfigFile:
    config, config_file = _parse(file), ConfigFile()
    entries = [*config.mediapipe_config_list, *(each.config for each in config.model_config_list)]
    if not entries:
        raise LoadError(f"{file.at()}: no model is in a mediapipe_config_list or model_config_list")
    for entry in entries:
        named = rf'(?i)"name"\s*:\s*"{re.escape(entry.name)}"'
        if entry.name in config_file.models:
            raise LoadError(f"{file.at(named, named)}: {entry.name!r} is listed twice")
        path = file.path.parent / (entry.base_path or entry.name) / entry.graph_path
        try:
            graph = files.read(path)
        except LoadError as error:
            raise LoadError(
                f"{file.at(named)}: {entry.name!r} needs a local graph: {error}"
            ) from error
        found = read_graph(graph, entry.name, environment)
        config_file.models.update(found.models)
        config_file.ovms_slots.update(found.ovms_slots)
    return config_file


def _parse(file: ConfigText) -> _Config:
    unused: dict[str, None] = {}
    try:
        data = json.loads(file.text, object_pairs_hook=partial(_object, file, unused))
        config = msgspec.convert(data, _Config)
    except json.JSONDecodeError as error:
        raise LoadError(f"{file.at_line(error.lineno)}: not valid JSON: {error.msg}") from error
    except msgspec.ValidationError as error:
        raise LoadError(f"{file.at(*_path_of(error))}: {error}") from error
    except RecursionError:
        raise LoadError(f"{file.path}: not valid JSON: it is nested too deeply") from None
    if unused:
        log.warning("%s: these keys have no meaning here: %s", file.path, ", ".join(unused))
    return config


def _object(file: ConfigText, unused: dict[str, None], pairs: list[tuple[str, Any]]) -> Any:
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key.lower() in members:
            quoted = f'(?i)"{re.escape(key)}"'
            raise LoadError(f"{file.at(quoted, quoted)}: {key!r} is given twice in one object")
        members[key.lower()] = value
    unused.update(dict.fromkeys(key for key in members if key not in _KNOWN))
    return members


def _path_of(error: msgspec.ValidationError) -> list[str]:
    """Returns patterns that lead to the bad value. List entries are counted by their "name"s."""
    patterns = []
    for key, index in re.findall(r"\.(\w+)|\[(\d+)\]", str(error).partition(" - at ")[2]):
        patterns += [f'(?i)"{key}"'] if key else [r'(?i)"name"'] * int(index) + [r"\{"]
    return patterns
