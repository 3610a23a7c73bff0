"""Decides what a reload must do on a card, where a KV cache cannot change its size in place.

A reload plans as a restart would. Where that plan does not fit beside the models that run, these
leave the card first, which is a swap.
"""

from collections.abc import Sequence

from llm.backends.device import Device
from llm.memory.ledger import Account, Ledger
from llm.memory.reservation import Reservation

# A model that could stay is stopped only for a cache this many times as large as it has,
_WORTH_GROWING = 1.25
# or so that a new model gets more than this part of its share.
_TOO_SMALL_A_SHARE = 0.5


def caches_to_resize(ledger: Ledger, card: Device, new: Sequence[Reservation]) -> list[Account]:
    """The models that would stay, but must make room for the new ones or can have much more."""
    must_shrink = any(_lacks_room(ledger, each) for each in new)
    return [
        account
        for account, allowance in ledger.allowances(card).items()
        if account.cache
        and ((must_shrink and allowance < account.cache_bytes) or _can_grow(account, allowance))
    ]


def needs_swap(ledger: Ledger, card: Device, new: Sequence[Reservation]) -> bool:
    """Whether the new models get their whole caches only once the old ones have left."""
    if not (new and ledger.leaving(card)):
        return False
    needed = 0.0
    for each in new:
        need, foreseen = each.account.need, each.foresee()
        needed += need.weights - each.account.kept_bytes + need.buffers + foreseen.graphs
        # What a default cache leaves free is for the steps, whose need is only estimated.
        needed += foreseen.cache / card.cache_share
    return needed > ledger.unused(card)


def _lacks_room(ledger: Ledger, new: Reservation) -> bool:
    """Whether it fares badly if the other caches keep their sizes."""
    account = new.account
    room, demand = ledger.room(account.device, account), account.need.cache
    if account.promised + new.stated_graph_bytes > room.in_all - room.spare:
        return True
    cache, share = new.foresee().cache, min(account.allowance, demand.wanted)
    return cache < _TOO_SMALL_A_SHARE * share or cache < demand.context <= share


def _can_grow(account: Account, allowance: float) -> bool:
    """`account.allowance` is still the one that its cache was made with."""
    regains_context = account.allowance < account.need.cache.context <= allowance
    return regains_context or allowance > _WORTH_GROWING * account.allowance
