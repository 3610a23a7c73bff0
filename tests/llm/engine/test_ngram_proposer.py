import numpy as np

from llm.engine.proposers.ngram import NgramDrafter


def propose(drafter, tokens, most=20):
    return drafter.propose(np.array(tokens, np.int32), most)


def test_the_longest_and_then_the_latest_match_wins():
    long, short = [1, 2, 3, 4, 5, 6], [4, 5, 6]
    assert propose(NgramDrafter(), [*long, 7, 8, 9, *short, 0, *long]) == [7, 8, 9]
    assert propose(NgramDrafter(), [*short, 7, *short, 8, 9, *short], most=2) == [8, 9]
    assert propose(NgramDrafter(), [5, 5, 5, 5]) == [5, 5, 5]


def test_no_match_is_no_draft():
    assert propose(NgramDrafter(), [1]) == propose(NgramDrafter(), [1, 2, 3, 9, 2, 3]) == []
    # These hold the bytes of the last three tokens, but across the tokens' edges.
    assert propose(NgramDrafter(), [1 << 8, 2 << 8, 3 << 8, 0, 9, 1, 2, 3]) == []


def test_drafts_grow_while_they_hit_and_back_off_while_they_miss():
    drafter, text = NgramDrafter(), [*range(50), *range(6)]
    drafter.observe(accepted=3)
    assert propose(drafter, text) == list(range(6, 13))
    attempts = 0
    for _ in range(200):
        if propose(drafter, text):
            attempts += 1
            drafter.observe(accepted=0)
    assert attempts < 12
