from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llm.cache.layout import CacheLayout
from llm.cache.specs import KvState, RecurrentState, Window
from llm.step import PAGE_TOKENS


def bf16_bytes(state):
    return PAGE_TOKENS * state.kv_heads * (state.key_dim + state.value_dim) * 2


def attention(count, heads, dim, window=None):
    shape = {"kv_heads": heads, "key_dim": dim, "value_dim": dim}
    return [KvState(**shape, window=window and Window(window)) for _ in range(count)]


def recurrent(count, heads, head_floats, channels):
    shapes = [(heads, head_floats), (3, channels)] * count
    return [RecurrentState(pieces=pieces, piece_floats=floats) for pieces, floats in shapes]


counts, sizes = st.integers(1, 6), st.integers(1, 40)
layers = st.builds(attention, counts, counts, sizes, st.sampled_from([None, 40, 99])) | st.builds(
    recurrent, counts, counts, sizes, sizes
)


@settings(max_examples=25)
@given(st.lists(layers, min_size=1, max_size=4))
def test_no_two_pieces_overlap_and_none_leaves_its_page(kinds):
    layout = CacheLayout([state for kind in kinds for state in kind], bf16_bytes)
    tables = []
    for group in layout.groups:
        pages, spans = range(group.first_table, group.first_table + group.entry_pages), []
        tables += [] if group.is_recurrent else pages
        for state, placement in group.placements.items():
            size = 4 * state.piece_floats if group.is_recurrent else bf16_bytes(state)
            for page, offset in map(placement.locate, range(getattr(state, "pieces", 1))):
                assert page in pages
                assert offset % 64 == 0
                assert offset + size <= layout.page_bytes
                spans.append(((page, offset), (page, offset + size)))
        assert all(end <= start for (_, end), (start, _) in pairwise(sorted(spans)))
    assert tables == list(range(layout.tables))


def test_equal_layers_share_one_page_without_waste():
    layout = CacheLayout(states := attention(30, 3, 64), bf16_bytes)
    assert (layout.tables, layout.page_bytes) == (1, sum(map(bf16_bytes, states)))


@pytest.mark.parametrize(
    "states",
    [
        attention(25, 8, 256, window=1024) + attention(5, 2, 512),
        attention(6, 2, 256) + recurrent(18, 16, 128 * 128, 6144),
        attention(6, 2, 128) + recurrent(23, 64, 64 * 128, 6144),
    ],
    ids=["gemma_4_26b", "qwen_3.5_0.8b", "nemotron_3_nano"],
)
@pytest.mark.parametrize("tokens", [2048, 131072])
def test_real_hybrids_waste_little(states, tokens):
    layout, needed = CacheLayout(states, bf16_bytes), 0
    for group in layout.groups:
        for state in group.placements:
            size = (
                4 * state.pieces * state.piece_floats if group.is_recurrent else bf16_bytes(state)
            )
            needed += size * group.most_entries(tokens, 1)
    assert layout.sequence_pages(tokens, 1) * layout.page_bytes <= 1.2 * needed
