import codecs
import json
import tracemalloc
from contextlib import closing

import pytest

from app.cli.batch import lines
from app.cli.batch.backlog import Backlog
from app.cli.batch.output import Output, Result
from app.cli.commands import build_parser
from app.config.live import LiveConfig
from app.config.resolved import resolve_config
from app.http.connections import Connections
from app.http.routes import build_app
from app.state import ServerState
from llm.errors import LoadError
from pool.catalog import Catalog
from tests.support.batch import chat_line, jsonl

LINES = [chat_line("a", "Grüße\u2028you"), chat_line(7)]
CLEAN = jsonl(LINES)


@pytest.fixture
def read(tmp_path):
    def read(data, model=None):
        (tmp_path / "in").write_bytes(data)
        return list(lines.read_lines(tmp_path / "in", model))

    return read


@pytest.mark.parametrize(
    "data",
    [
        codecs.BOM_UTF8 + CLEAN,
        b"".join(codecs.BOM_UTF8 + jsonl([line]) for line in LINES),
        CLEAN.replace(b"\n", b"\r\n"),
        CLEAN.replace(b"\n", b"\r"),
        b"\n" + CLEAN.replace(b"\n", b" \n\t\n"),
        CLEAN.strip(),
        jsonl(json.dumps(line, ensure_ascii=False).encode() for line in LINES),
        CLEAN.replace(b'"POST"', b'"post"'),
        CLEAN.replace(b'"method": "POST", ', b""),
        CLEAN.replace(b'"/v1', b'"v1'),
        CLEAN.replace(b'"max_', b'"stream": true, "stream_options": {}, "max_'),
    ],
    ids=range(11),
)
def test_every_way_to_save_a_file_gives_the_same_requests(read, data):
    found = read(data)
    assert [(line.custom_id, line.path, json.loads(line.body)) for line in found] == [
        (line["custom_id"], line["url"], line["body"]) for line in LINES
    ]
    assert [line.id for line in found] == [line.id for line in read(CLEAN)]


@pytest.mark.parametrize(
    ("line", "custom_id", "cause"),
    [
        (b'{"custom_id": "a", ', None, "not valid JSON: Input data was truncated"),
        (b'{"custom_id": "caf\xe9"}', None, "not UTF-8"),
        (b"[" * 100_000, None, "nested too deeply"),
        ([chat_line("a")], None, "Expected `object`"),
        ({"url": "/v1/completions", "body": {}}, None, "custom_id"),
        (chat_line(""), None, "custom_id"),
        (chat_line(2**70), None, "custom_id"),
        ({"custom_id": "a", "body": {}}, "a", "url"),
        (chat_line("a") | {"body": "{}"}, "a", "body"),
        (chat_line("a") | {"method": "DELETE"}, "a", "must be POST"),
    ],
    ids=range(10),
)
def test_a_bad_line_names_its_cause_and_spoils_no_other(read, line, custom_id, cause):
    bad, good = read(jsonl([b"", line, chat_line("b")]))
    assert (bad.number, bad.custom_id, good.custom_id, good.fault) == (2, custom_id, "b", None)
    assert cause in bad.fault


@pytest.mark.parametrize(
    "url",
    [
        "http://other.invalid/v1/completions",
        "//other.invalid/v1/completions",
        "@other.invalid/v1/completions",
        ":1/v1/completions",
        "/v1/completions/../config/reload",
        "/v1/%63onfig/reload",
        "/v1/Config/reload/",
        "/v1/completions?a=b",
        "/v1/completions\r\nHost: other",
        "/" + "a" * 9000,
        "",
    ],
    ids=range(11),
)
def test_a_url_is_only_a_plain_path(read, url):
    [line] = read(jsonl([chat_line("a") | {"url": url}]))
    assert line.fault.startswith("url ")


def test_a_line_reaches_the_routes_that_take_a_body_for_a_model_and_no_others(read):
    flags = build_parser().parse_args(["serve"])
    state = ServerState(Catalog(), LiveConfig(lambda files: resolve_config(flags, {}, files)))
    routes = build_app(state, Connections(lambda: 60)).router.routes()
    posts = {r.resource.canonical: r.handler.__qualname__ for r in routes if r.method == "POST"}
    found = read(jsonl(chat_line(path) | {"url": path} for path in posts))
    refused = {line.custom_id for line in found if line.fault}
    assert refused == {path for path, handler in posts.items() if "with_body" not in handler}
    assert "/v1/config/reload" in refused


def test_a_line_past_the_limit_stops_the_reading(read, monkeypatch):
    monkeypatch.setattr(lines, "MAX_LINE_CHARACTERS", 1000)
    with pytest.raises(LoadError, match="in:3 is over 1000 characters"):
        read(CLEAN + jsonl([chat_line("long", "x" * 1000)]))


def test_a_resumed_batch_keeps_neither_lines_nor_names_in_memory(tmp_path):
    count = 5000
    (tmp_path / "in").write_bytes(jsonl(map(chat_line, range(count))))
    with closing(Output(tmp_path / "out")) as output:
        for line in lines.read_lines(tmp_path / "in", None):
            output.append(Result(id=line.id, custom_id=line.custom_id))
    tracemalloc.start()
    backlog = Backlog(lines.read_lines(tmp_path / "in", None))
    with closing(Output(tmp_path / "out")) as output:
        output.resume(backlog, retries_failed=False)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (len(backlog), output.failed) == (0, count)
    assert peak < 20 * count


def test_an_output_cut_at_any_byte_resumes_with_its_whole_lines(tmp_path, read):
    found, path = read(CLEAN), tmp_path / "out"
    with closing(Output(path)) as output:
        for line in found:
            output.append(Result(id=line.id, custom_id=line.custom_id))
    whole = path.read_bytes()
    for size in range(len(whole) + 1):
        path.write_bytes(whole[:size])
        backlog = Backlog(found)
        with closing(Output(path)) as output:
            output.resume(backlog, retries_failed=False)
            assert len(backlog) == 2 - whole[: size + 1].count(b"\n")
            for line in backlog.lines(are_bad=False):
                output.append(Result(id=line.id, custom_id=line.custom_id))
        assert path.read_bytes() == whole
