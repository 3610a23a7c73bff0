import logging
import os
import re
from typing import get_args

import pytest

from app.config.settings import LogLevel
from app.logs import set_up_logs
from tests.support.settings import resolved_config

ORDER = ["DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"]
SPELLINGS = {
    "DEBUG": ["debug", "TRACE", "4", "5"],
    "INFO": ["Info", "3"],
    "WARNING": ["WARNING", "warn", "2"],
    "ERROR": ["error", "1"],
    "CRITICAL": ["CRITICAL", "0"],
}


@pytest.fixture
def own_logging(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(logging.root, "handlers", [])
    levels = {name: logging.getLogger(name).level for name in ("", "app", "pool", "llm")}
    yield
    for name, level in levels.items():
        logging.getLogger(name).setLevel(level)


@pytest.mark.parametrize("least", ORDER)
def test_a_level_hides_what_is_below_it_and_libraries_only_warn(own_logging, capsys, least):
    for spelling in SPELLINGS[least]:
        set_up_logs("text", resolved_config("--log-level", spelling).settings.log_level)
        for name in ORDER:
            logging.getLogger("llm.test").log(getattr(logging, name), "ours")
        logging.getLogger("library").info("ours")
        assert re.findall(r"(\w+) ours", capsys.readouterr().err) == ORDER[ORDER.index(least) :]


def test_every_spelling_is_tested():
    assert {s.lower() for each in SPELLINGS.values() for s in each} == set(get_args(LogLevel))


def test_the_level_comes_from_any_source(tmp_path):
    (file := tmp_path / "config.toml").write_text("log_level = 2")
    assert resolved_config("--config", file).settings.log_level == "2"
    assert resolved_config(HOTSLOT_LOG_LEVEL="ERROR").settings.log_level == "error"
    assert resolved_config("--uvicorn-log-level", "error").settings.log_level == "error"
    assert resolved_config("--log-verbosity", "1").settings.log_level == "1"
