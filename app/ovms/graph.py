"""Turns a `graph.pbtxt` into one model's settings."""

import difflib
import logging
import os
import re
from collections.abc import Mapping
from typing import Any

from app.config.config_file import ConfigFile
from app.config.files import ConfigText
from app.config.sources import Values, convert_all
from app.ovms import graph_text
from app.ovms.graph_text import LLM_CALCULATOR, OPTION_FIELDS, OPTIONS
from llm.errors import LoadError
from llm.hardware import usable_threads
from pool.sizing import read_size

log = logging.getLogger(__name__)

# A comment, so protobuf does not see it.
_DIRECTIVE = re.compile(r"\s*#\s*OVMS_GRAPH_QUEUE_(?:MAX_)?SIZE\b\s*[:=]?(.*)", re.IGNORECASE)
_FORM = "a whole line: # OVMS_GRAPH_QUEUE_MAX_SIZE: v"
_SETTINGS = {"models_path": "model", "cache_size": "kv_cache_memory_bytes"}
_SETTINGS |= {"max_tokens_limit": "max_reply_tokens"}


def read_graph(file: ConfigText, name: str, environment: Mapping[str, str]) -> ConfigFile:
    _refuse_other_nodes(file)
    blocks, lines = graph_text.option_values(file), dict(graph_text.option_lines(file))
    for option, line in lines.items():
        if option not in OPTION_FIELDS and option.lower() in OPTION_FIELDS:
            raise LoadError(f"{file.at_line(line)}: write {option} in lower case")
        if option == "generation_config_path":
            raise LoadError(
                f"{file.at_line(line)}: {option} is not supported, and would change the answers; "
                "put that file in the model's folder, as generation_config.json"
            )
    if len(blocks) != 1 or "models_path" not in blocks[0]:
        raise LoadError(f"{file.at(LLM_CALCULATOR)}: it needs one {OPTIONS}, with a models_path")
    options = _mapped(file, blocks[0], lines)
    for option in (each for each in lines if each not in options and each != "cache_size"):
        close = difflib.get_close_matches(option, OPTION_FIELDS.keys() - {option}, 1, cutoff=0.9)
        subject = f"device {blocks[0]['device']}" if option == "device" else option
        hint = f"; did you mean {close[0]}?" if close else ""
        log.warning("%s: %s has no meaning here%s", file.at_line(lines[option]), subject, hint)
    values = convert_all(
        [(f"{file.at_line(lines[o])}: {o}", _SETTINGS.get(o, o), v) for o, v in options.items()]
    )
    if size := _queue_directive(file):
        values["graph_queue_size"] = size
    return ConfigFile(models={name: values}, ovms_slots={name: _ovms_slots(size, environment)})


def _refuse_other_nodes(file: ConfigText) -> None:
    calculators = graph_text.calculators(file)
    if other := next((each for each in calculators if each != LLM_CALCULATOR), None):
        where = file.at(rf"calculator\s*:\s*.{re.escape(other)}")
        raise LoadError(f"{where}: hotslot cannot run {other}, only {LLM_CALCULATOR}")
    if calculators != [LLM_CALCULATOR]:
        where = file.at(LLM_CALCULATOR, LLM_CALCULATOR)
        raise LoadError(f"{where}: a graph must have exactly one node, of {LLM_CALCULATOR}")


def _mapped(file: ConfigText, given: dict[str, Any], lines: dict[str, int]) -> Values:
    options, folder = dict(given), file.path.parent / given["models_path"]
    # Path's own methods raise where they may not look.
    is_gguf = folder.suffix.lower() == ".gguf" and os.path.isfile(folder)  # noqa: PTH113
    if not (is_gguf or os.path.isdir(folder)):  # noqa: PTH112
        where = file.at_line(lines["models_path"])
        raise LoadError(f"{where}: {folder} is not a folder or a GGUF file")
    options["models_path"] = str(folder)
    if gigabytes := options.pop("cache_size", 0):
        options["cache_size"] = gigabytes << 30
    # OpenVINO's GPU and NPU are Intel's, which have no back end here.
    if options.get("device", "").upper() not in ("CPU", "AUTO"):
        options.pop("device", None)
    return options


def _queue_directive(file: ConfigText) -> str | None:
    size = None
    for line, text in enumerate(file.text.split("\n"), 1):
        if not (found := _DIRECTIVE.match(text)):
            if "OVMS_GRAPH_QUEUE" in text.upper():
                log.warning("%s: not a directive, which is %s", file.at_line(line), _FORM)
            continue
        value = found[1].strip().strip("\"'").upper()
        if size not in (None, value):
            raise LoadError(f"{file.at_line(line)}: the queue's size was already set to {size}")
        try:
            read_size(size := value)
        except LoadError as error:
            raise LoadError(f"{file.at_line(line)}: {error}") from error
    return size


def _ovms_slots(size: str | None, environment: Mapping[str, str]) -> int:
    if size is None or environment.get("OVMS_GRAPH_QUEUE_OFF") == "1":
        return 0
    return usable_threads() if size == "AUTO" else max(0, min(int(size), usable_threads()))
