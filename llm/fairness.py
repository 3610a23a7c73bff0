"""Decides who is served next, for the waiting line and for a step's tokens."""

from collections.abc import Mapping, Sequence
from typing import Protocol, TypeVar

# Below this, a prompt delays nobody for long, and requests keep their order.
_LEAST_LONG_TOKENS = 512
_LONG_OVER_SHORT = 4


class Claim(Protocol):
    """A request that waits for something."""

    tenant: str
    priority: int  # A lower number goes first.
    arrival: int

    @property
    def tokens_left(self) -> int: ...


AnyClaim = TypeVar("AnyClaim", bound=Claim)


def is_much_shorter(tokens: int, other_tokens: int) -> bool:
    return other_tokens >= max(_LEAST_LONG_TOKENS, _LONG_OVER_SHORT * tokens)


def rank(claim: Claim) -> tuple[int, int]:
    return claim.priority, claim.arrival


class FairOrder:
    """Tenants take turns by the work that each has had, as in start-time fair queueing.

    A tenant's own claims go by priority and arrival. A much shorter one may pass the first, but
    those that pass get only about as much work as the first does, so it never starves.
    """

    def __init__(self) -> None:
        # Each tenant's next turn, on a clock that counts work. An absent tenant's turn is now.
        self._now = 0.0
        self._turns: dict[str, float] = {}
        self._passing_credit: dict[str, float] = {}
        self._is_passing = False

    def choose(self, claims: Sequence[AnyClaim], held: Mapping[str, int] = {}) -> AnyClaim:
        """The tenant that holds least goes first, whoever's turn it is."""
        by_tenant: dict[str, list[AnyClaim]] = {}
        for claim in claims:
            by_tenant.setdefault(claim.tenant, []).append(claim)
        chosen, self._is_passing = min(
            map(self._choose_within, by_tenant.values()),
            key=lambda each: (held.get(each[0].tenant, 0), self._turn(each[0]), each[0].arrival),
        )
        return chosen

    def charge(self, claim: Claim, work: float) -> None:
        """Records that the claim which was chosen last has been served."""
        tenant, self._now = claim.tenant, self._turn(claim)
        self._turns[tenant] = self._now + work
        credit = self._passing_credit.get(tenant, 0)
        self._passing_credit[tenant] = credit - work if self._is_passing else min(credit, 0) + work

    def refund(self, claim: Claim) -> None:
        """Takes back the turn that its tenant has just had."""
        self._turns.pop(claim.tenant, None)

    def _turn(self, claim: Claim) -> float:
        return max(self._now, self._turns.get(claim.tenant, 0))

    def _choose_within(self, claims: list[AnyClaim]) -> tuple[AnyClaim, bool]:
        """Returns one of a tenant's claims, and whether it passes the first."""
        first = min(claims, key=rank)
        if self._passing_credit.get(first.tenant, 0) < 0:
            return first, False
        peers = (each for each in claims if each.priority == first.priority)
        short = [each for each in peers if is_much_shorter(each.tokens_left, first.tokens_left)]
        return (min(short, key=_size_class), True) if short else (first, False)


def _size_class(claim: Claim) -> tuple[int, int]:
    """Shorter claims come first, but those of about one length keep their order."""
    return (claim.tokens_left * _LONG_OVER_SHORT // _LEAST_LONG_TOKENS).bit_length(), claim.arrival
