"""Remarks in the key file, and what a reload does with a bad line."""

from functools import partial
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import make_mocked_request

from app.cli.commands import build_parser
from app.config.keys import find_key
from app.config.live import LiveConfig
from app.config.resolved import resolve_config
from app.config.rights import Rights
from app.http.access import Access
from app.http.errors import ApiError
from app.http.record import RECORD
from llm.errors import LoadError

ANA, BOB, EVE = (letter * 20 for letter in "abe")


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "keys"
    path.write_text(f"ana {ANA}\nbob {BOB}\n")
    return path


@pytest.fixture
def live(file):
    flags = build_parser().parse_args(["serve", "--api-key-file", str(file)])
    return LiveConfig(partial(resolve_config, flags, {}))


def working(live):
    return [key for key in (ANA, BOB, EVE) if find_key(live.keys, key)]


@pytest.mark.parametrize("remark", [b" # CI", b"\t#CI, two words\r", b" #", b" # Jos\xe9"])
def test_a_key_is_revoked_while_another_line_has_a_remark(file, live, remark):
    file.write_bytes(f"#ana {ANA}\nbob {BOB}".encode() + remark + b"\n")
    live.read_again()
    assert working(live) == [BOB]


def test_a_hash_inside_a_key_is_part_of_it(file, live):
    file.write_text(f"ana {ANA}#1#\n")
    live.read_again()
    assert find_key(live.keys, f"{ANA}#1#")
    assert working(live) == []


@pytest.mark.parametrize(
    "bad",
    ["oops", f"// ana {ANA}", f"ana {ANA} revoked", f"{ANA} # ana", f"x '{ANA}'", f"x {BOB}"],
)
def test_no_bad_line_keeps_a_removed_key_alive(file, live, bad):
    file.write_text(f"bob {BOB}\n{bad}\neve {EVE}\n")
    with pytest.raises(LoadError, match=":2: ") as raised:
        live.read_again()
    assert working(live) == [BOB, EVE]
    assert ANA not in str(raised.value)


def test_a_key_has_every_right_unless_its_line_says_otherwise(file, live):
    options = "Concurrent_Requests=4\ttokens-per-minute=1.5k reload=NO metrics=true # Her laptop"
    file.write_text(f"ana {ANA} {options}\r\nbob {BOB}\r\n")
    live.read_again()
    assert [key.rights for key in live.keys] == [
        Rights(concurrent_requests=4, tokens_per_minute=1500, reload=False, metrics=True),
        Rights(concurrent_requests=None, tokens_per_minute=None, reload=True, metrics=True),
    ]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (f"ana {ANA} tpm=5", "concurrent-requests, tokens-per-minute, reload, metrics"),
        (f"ana {ANA} reload = no", "NAME=VALUE"),
        (f"ana {ANA} {EVE}=", "NAME=VALUE"),
        (f"ana {ANA} reload=no reload=yes", "twice"),
        (f"ana {ANA} reload={EVE}", "yes or no"),
        (f"ana {ANA} concurrent-requests=0", "1 or more"),
        (f"ana {ANA} tokens-per-minute=null", "1 or more"),
        (f"ana {ANA} tokens-per-minute=", "1 or more"),
        ("ana tokens-per-minute=20000", "a key of 16"),
    ],
)
def test_a_key_with_a_bad_option_stops_working_and_no_key_is_shown(file, live, line, cause):
    file.write_text(f"bob {BOB}\n{line}\n")
    with pytest.raises(LoadError, match=f":2: .*{cause}") as raised:
        live.read_again()
    assert [key.name for key in live.keys] == ["bob"]
    assert ANA not in str(raised.value)
    assert EVE not in str(raised.value)


@pytest.mark.parametrize(
    ("data", "cause"), [(b"oops", "give a name"), (f"bob {BOB}".encode("utf-16"), "not UTF-8")]
)
async def test_with_no_good_line_left_nobody_gets_in(file, live, data, cause):
    file.write_bytes(data)
    with pytest.raises(LoadError, match=cause):
        live.read_again()

    async def handler(_):
        return web.Response()

    async def call(headers):
        request = make_mocked_request("GET", "/v1/models", headers)
        request[RECORD] = SimpleNamespace(route="/v1/models")
        return await Access(SimpleNamespace(config=live), set()).check(request, handler)

    for headers in ({}, {"X-Api-Key": ANA}):
        with pytest.raises(ApiError, match="valid API key"):
            await call(headers)
    file.write_text(f"bob {BOB}")
    live.read_again()
    assert (await call({"X-Api-Key": BOB})).status == 200
