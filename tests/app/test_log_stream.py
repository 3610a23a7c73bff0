import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from app.log_stream import LogStream


@pytest.mark.parametrize("is_blocking", [True, False])
def test_draining_waits_for_a_backlog_many_times_the_pipes_size(is_blocking):
    reading, writing = os.pipe()
    os.set_blocking(writing, is_blocking)
    stream, lines = LogStream(writing), [f"{number:999}\n" for number in range(900)]
    stream.writelines(lines)
    with os.fdopen(reading) as pipe, ThreadPoolExecutor() as threads:
        received = threads.submit(pipe.readlines)
        stream.drain()
        os.close(writing)
        assert received.result() == lines
    assert stream.dropped_lines == 0


def test_lines_that_a_file_refuses_are_counted_and_reported_once_it_takes_one(tmp_path, caplog):
    (path := tmp_path / "log").touch()
    with path.open() as read_only, path.open("w") as writable:
        stream = LogStream(read_only.fileno())
        stream.writelines(["a\n", "b\n"])
        assert (stream.dropped_lines, caplog.messages) == (2, [])
        os.dup2(writable.fileno(), read_only.fileno())
        stream.writelines(["c\n", "d\n"])
    assert path.read_text() == "c\nd\n"
    assert caplog.messages == ["Dropped 2 log lines that could not be written"]
