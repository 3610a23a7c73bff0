import json
from array import array

import pytest
from hypothesis import given
from hypothesis import strategies as st

from app.http import sse
from app.wire import encoding
from app.wire.encoding import Numbers, as_pieces, encode, encoded, fragments

TEXT = st.text('"\\ \n\u2028\x85é🦙')
NUMBERS = st.lists(st.integers(0, 2**31 - 1)).map(lambda ids: Numbers(memoryview(array("i", ids))))
VALUES = st.recursive(
    st.none() | st.floats(allow_nan=False) | TEXT | TEXT.map(encoded) | NUMBERS,
    lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner),
    max_leaves=12,
)


@given(VALUES, st.integers(1, 9))
def test_a_frame_has_the_same_bytes_whole_and_in_pieces(value, size):
    chunks = [{"type": "a", "value": value}, {"value": value}, "[DONE]"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(encoding, "PIECE_BYTES", size)
        patch.setattr(encoding, "_NUMBERS_A_PIECE", size)
        joined = b"".join(as_pieces(sse.frames(chunks, is_long=True)))
    assert joined == b"".join(sse.frames(chunks))
    named, plain = encode(chunks[0]), encode(chunks[1])
    assert joined == b"event: a\ndata: %b\n\ndata: %b\n\ndata: [DONE]\n\n" % (named, plain)
    assert len(joined.decode().splitlines()) == 7


def test_no_piece_of_a_large_reply_is_large():
    text, ids = "a" * 3_000_000, array("i", range(500_000))
    reply = {"text": text, "raw": encoded(text), "ids": Numbers(memoryview(ids)), "many": [1] * 9}
    pieces = as_pieces(fragments(reply))
    assert max(map(len, pieces)) < 2 * encoding.PIECE_BYTES
    assert json.loads(b"".join(pieces)) == json.loads(encode(reply))
