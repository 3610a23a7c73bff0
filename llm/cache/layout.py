"""Sorts a model's states into groups, and packs each group into pages of one common size.

A group's entry holds all its layers' state for 32 tokens, or one whole recurrent state. It takes
as many pages as it needs. Since all pages are equal, any group can use any free one.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable
from copy import copy
from dataclasses import dataclass
from typing import NamedTuple

from llm.cache.specs import KvState, RecurrentState, State, Window
from llm.step import PAGE_TOKENS, pages_for

_ALIGNMENT = 64
# For a text of a typical length, the page size may need this much more memory than the best one,
# if entries then have fewer pages.
_TOLERATED_WASTE = 1.03
_TYPICAL_TOKENS = 8192
_MOST_PIECES_IN_A_PAGE = 256


class Placement(NamedTuple):
    """Where a state's pieces lie in an entry. Keys and values for 32 tokens are one piece."""

    page: int  # The first one's page in the entry. For keys and values, their page table.
    first: int  # The first one's index in that page.
    per_page: int
    piece_bytes: int

    def locate(self, piece: int = 0) -> tuple[int, int]:
        """The piece's page, counted like `page`, and its offset there in bytes."""
        pages, index = divmod(self.first + piece, self.per_page)
        return self.page + pages, index * self.piece_bytes


@dataclass(frozen=True, kw_only=True)
class GroupLayout:
    is_recurrent: bool
    window: Window | None
    entry_pages: int
    first_table: int  # An attention group has a page table for each page of its entries.
    placements: dict[State, Placement]

    @property
    def is_paged(self) -> bool:
        return not (self.is_recurrent or self.window)

    @property
    def name(self) -> str:
        if self.window:
            return f"{'chunked' if self.window.is_chunked else 'window'}_{self.window.size}"
        return "recurrent" if self.is_recurrent else "paged"

    def most_entries(self, tokens: int, step_tokens: int) -> int:
        """How many entries a sequence of this length holds at once."""
        if self.is_recurrent:
            return 2  # A step reads one state and writes another.
        if self.window:
            # The window need not start where a page does.
            tokens = min(tokens, self.window.size + step_tokens + PAGE_TOKENS)
        return pages_for(tokens)


class _Run(NamedTuple):
    state: State
    pieces: int
    piece_bytes: int


class CacheLayout:
    """`kv_bytes` says how much a back end needs for one layer's keys and values of 32 tokens."""

    def __init__(self, states: Iterable[State], kv_bytes: Callable[[KvState], int]) -> None:
        runs: defaultdict[tuple[bool, Window | None], list[_Run]] = defaultdict(list)
        for state in states:
            if isinstance(state, RecurrentState):
                runs[True, None].append(_Run(state, state.pieces, _aligned(4 * state.piece_floats)))
            else:
                runs[False, state.window].append(_Run(state, 1, _aligned(kv_bytes(state))))
        self.page_bytes = _best_page_bytes(runs)
        self.groups = _pack_groups(runs, self.page_bytes)
        self.placements = {
            state: placement
            for group in self.groups
            for state, placement in group.placements.items()
        }
        self.tables = sum(group.entry_pages for group in self.groups if not group.is_recurrent)
        self.state_pages = sum(group.entry_pages for group in self.groups if group.is_recurrent)

    def together(self, ranks: int) -> "CacheLayout":
        """For counting the memory of ranks that share it: a page is then one page of each."""
        counted = copy(self)
        counted.page_bytes *= ranks
        return counted

    def sequence_pages(self, tokens: int, step_tokens: int) -> int:
        """The most pages that one sequence of this length holds at once."""
        return _sequence_pages(self.groups, tokens, step_tokens)

    def longest_sequence(self, pages: int, step_tokens: int, limit: int) -> int:
        """The longest sequence, up to `limit` tokens, that fits in this many pages."""
        lengths = range(1, limit + 1)
        return bisect_right(lengths, pages, key=lambda n: self.sequence_pages(n, step_tokens))


_Runs = dict[tuple[bool, Window | None], list[_Run]]


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _sequence_pages(groups: list[GroupLayout], tokens: int, step_tokens: int) -> int:
    return sum(group.entry_pages * group.most_entries(tokens, step_tokens) for group in groups)


def _best_page_bytes(runs: _Runs) -> int:
    sizes = {run.piece_bytes for group in runs.values() for run in group}
    if not sizes:  # An encoder has no state, and so needs no page of any size.
        return _ALIGNMENT
    multiples = {size * n for size in sizes for n in range(1, _MOST_PIECES_IN_A_PAGE + 1)}
    needs = {
        size: size * _sequence_pages(_pack_groups(runs, size), _TYPICAL_TOKENS, step_tokens=1)
        for size in multiples
        if size >= max(sizes)
    }
    most_bytes = _TOLERATED_WASTE * min(needs.values())
    tolerated = [size for size in needs if needs[size] <= most_bytes]

    def entry_pages(size: int) -> int:
        return sum(group.entry_pages for group in _pack_groups(runs, size))

    return min(tolerated, key=lambda size: (entry_pages(size), size))


def _pack_groups(runs: _Runs, page_bytes: int) -> list[GroupLayout]:
    groups, tables = [], 0
    for (is_recurrent, window), members in runs.items():
        first_page = 0 if is_recurrent else tables
        page, used, placements = first_page, 0, {}
        for state, pieces, size in sorted(members, key=lambda run: -run.piece_bytes):
            placement = Placement(
                page=page, first=-(-used // size), per_page=page_bytes // size, piece_bytes=size
            )
            page, offset = placement.locate(pieces - 1)
            used = offset + size
            placements[state] = placement
        groups.append(
            GroupLayout(
                is_recurrent=is_recurrent,
                window=window,
                entry_pages=page + 1 - first_page,
                first_table=first_page,
                placements=placements,
            )
        )
        if not is_recurrent:
            tables = page + 1
    return groups
