"""Cuts a batch's attention into tiles, which its kernel reads as data.

A tile is a run of one chunk's tokens. Short tiles serve decoding rows, and every chunk of a small
step. Their time goes to reading keys, so those with many are split: the tile is listed once for
each share of its keys, and the shares are merged afterwards. Long tiles serve prompts.
"""

from typing import NamedTuple

import numpy as np

from llm.backends.tensors.layout import Indices, TokenLayout, runs

# A step of up to this many tokens has only short tiles.
SMALL_STEP_TOKENS = 64
# A tile's first row in the batch, its count of tokens, its first position, where its chunk's pages
# start in `pages`, which share of the keys it takes, and how many shares there are.
TILE_FIELDS = 6
# A merge's first tile, and how many shares there are.
MERGE_FIELDS = 2
MOST_SPLITS = 32
# Splitting adds at most this many tiles. With a program for each KV head, they fill any card.
_ADDED_TILES = 128
_FEWEST_KEYS_IN_A_SHARE = 128


class Tiling(NamedTuple):
    """The most tokens in a tile of each kind. Without long tiles, `long_tokens` is 0."""

    short_tokens: int
    long_tokens: int

    def sizes(self, tokens: int, slots: int, max_model_len: int) -> dict[str, int]:
        """The most integers that each list can have, in a batch of so many tokens."""
        # Each chunk starts a new tile.
        if self.long_tokens:
            short, long = min(tokens, slots), tokens // self.long_tokens + min(tokens // 2, slots)
        else:
            short, long = min(tokens, tokens // self.short_tokens + slots), 0
        most_splits = min(MOST_SPLITS, -(-max_model_len // _FEWEST_KEYS_IN_A_SHARE))
        return {
            "short_tiles": TILE_FIELDS * (short + min(_ADDED_TILES, short * (most_splits - 1))),
            "long_tiles": TILE_FIELDS * min(tokens, long),
            "merges": MERGE_FIELDS * min(_ADDED_TILES, short),
        }

    def lists(self, layout: TokenLayout, chunk_pages: Indices) -> dict[str, Indices]:
        chunks = np.array([layout.firsts, layout.lengths, layout.starts, chunk_pages]).T
        is_long = layout.lengths > self.short_tokens
        if not (self.long_tokens and is_long.any()):
            return _split(_cut(chunks, self.short_tokens))
        long_tiles = _cut(chunks[is_long], self.long_tokens)
        return _split(_cut(chunks[~is_long], self.short_tokens)) | {
            "long_tiles": long_tiles.ravel()
        }


def _cut(chunks: Indices, tile_tokens: int) -> Indices:
    """Gives [tile, field], each tile with all its keys."""
    counts = -(-chunks[:, 1] // tile_tokens)
    firsts, lengths, starts, pages = chunks.repeat(counts, axis=0).T
    skipped = runs(np.zeros_like(counts), counts) * tile_tokens
    lengths = np.minimum(lengths - skipped, tile_tokens)
    split, splits = np.zeros_like(pages), np.ones_like(pages)
    return np.array([firsts + skipped, lengths, starts + skipped, pages, split, splits]).T


def _split(tiles: Indices) -> dict[str, Indices]:
    """Makes all shares about equally long, so one long context cannot hold up a full batch."""
    keys = tiles[:, 2] + tiles[:, 1]
    share = max(_FEWEST_KEYS_IN_A_SHARE, -(-int(keys.sum()) // _ADDED_TILES))
    splits = np.minimum(-(-keys // share), MOST_SPLITS)
    shares = tiles.repeat(splits, axis=0)
    shares[:, 4], shares[:, 5] = runs(np.zeros_like(splits), splits), splits.repeat(splits)
    merges = np.array([splits.cumsum() - splits, splits]).T[splits > 1]
    return {"short_tiles": shares.ravel(), "merges": merges.ravel()}
