import logging
import re
import shutil
import sys

from llm import progress
from llm.weights.hub import current_snapshot
from tests.support.hub import REPO, serving_hub


def test_a_download_logs_lines_and_draws_no_bar(tiny, tmp_path, monkeypatch, caplog, capfd):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
    caplog.set_level(logging.INFO, progress.__name__)
    with serving_hub(shutil.copytree(tiny, tmp_path / "repo"), tmp_path / "cache"):
        snapshot = current_snapshot(REPO, "main")
        snapshot.fetch(snapshot.names)
    assert re.search(r"Progress: Download.*, (\d+) of \1 MB", caplog.text)
    assert capfd.readouterr().err == ""


def test_a_quick_task_with_a_delay_says_nothing(caplog, capsys):
    caplog.set_level(logging.INFO, progress.__name__)
    assert list(progress.with_progress([1, 2], "Warming up", "shape", delay=1)) == [1, 2]
    assert (caplog.text, capsys.readouterr().err) == ("", "")


def test_a_terminal_gets_a_bar(monkeypatch, capsys):
    monkeypatch.delenv("TQDM_DISABLE", raising=False)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert list(progress.with_progress([1, 2], "Loading", "matrix")) == [1, 2]
    assert "Loading: 100%|" in capsys.readouterr().err
