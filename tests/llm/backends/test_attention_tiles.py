"""How the `cuda` back end cuts a step's attention into tiles, and splits their keys."""

from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from llm.backends.cuda.tiles import MERGE_FIELDS, SMALL_STEP_TOKENS, TILE_FIELDS
from llm.cache.specs import KvState
from llm.ops.attention import AttentionSpec
from llm.step import Chunk
from tests.support.cards.ops import OpRig


def staged(spans, padding=0, heads=32):
    """Gives the short tiles, the long tiles and the merges that a kernel would find."""
    state = KvState(kv_heads=8, key_dim=16, value_dim=16, window=None)
    spec = AttentionSpec(heads=heads, state=state, scale=1)
    rig = OpRig([state], [spec], slots=len(spans), length=max(map(sum, spans)))
    chunks = [Chunk(slot, *span, 1, True) for slot, span in enumerate(spans)]
    batch = rig.kernel_context(chunks, sum(length for _, length in spans) + padding).batch
    lists = [each.view(-1, TILE_FIELDS) for each in (batch.short_tiles, batch.long_tiles)]
    lists.append(batch.merges.view(-1, MERGE_FIELDS))
    return [each[each[:, 1] > 0].tolist() for each in lists]


def test_decoding_rows_keep_short_tiles_beside_a_prompt_and_a_long_one_is_split():
    short, long, merges = staged([(1000, 1)] * 255 + [(32000, 1), (0, 200)])
    assert [count for _, count, *_ in long] == [16] * 12 + [8]
    assert merges == [[255, 15]]
    assert len(short) == 255 + 15


def test_few_streams_are_split_to_fill_the_card():
    assert staged([(8000, 1)])[2] == [[0, 32]]
    assert len(staged([(2047, 1)] * 64)[0]) == 128


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.integers(0, 5000), st.integers(1, 3) | st.integers(1, 99)), min_size=1),
    st.sampled_from([1, 1, 40]),
    st.integers(0, SMALL_STEP_TOKENS),
    st.sampled_from([8, 32, 1024]),
)
def test_every_token_gets_each_share_of_its_keys_once(spans, repeats, padding, heads):
    short, long, merges = staged(spans * repeats, padding, heads)
    positions = [start + at for start, length in spans * repeats for at in range(length)]
    found, splits_of = Counter(), {}
    for first, count, start, _, split, splits in short + long:
        for at in range(count):
            assert positions[first + at] == start + at
            found[first + at, split] += 1
            splits_of[first + at] = splits
    rows = range(len(positions))
    assert found == Counter((row, split) for row in rows for split in range(splits_of[row]))
    assert merges == [[at, tile[5]] for at, tile in enumerate(short) if tile[4] == 0 < tile[5] - 1]
