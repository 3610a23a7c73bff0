"""Decides who is served next, for the waiting line and for a step's tokens."""

from collections.abc import Iterable, Mapping
from typing import Generic, NamedTuple, Protocol, TypeVar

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


class Choice(NamedTuple, Generic[AnyClaim]):
    claim: AnyClaim
    is_passing: bool  # It goes before its tenant's first claim, because it is much shorter.


class FairOrder:
    """Serves the tenant that has had the least work, as in start-time fair queueing.

    A tenant's own claims go by priority and arrival. A much shorter one may pass the first, but
    those that pass get only about as much work as the first does, so it never starves.
    """

    def __init__(self) -> None:
        # Virtual time counts work. A tenant is due again when the work that it last had ends.
        self._virtual_time = 0.0
        self._finish_times: dict[str, float] = {}
        self._passing_credit: dict[str, float] = {}

    def choose(self, claims: Iterable[AnyClaim], held: Mapping[str, int] = {}) -> Choice[AnyClaim]:
        """The tenant that holds least goes first, whichever is due."""
        by_tenant: dict[str, list[AnyClaim]] = {}
        for claim in claims:
            by_tenant.setdefault(claim.tenant, []).append(claim)

        def order(choice: Choice[AnyClaim]) -> tuple[int, float, int]:
            tenant = choice.claim.tenant
            return held.get(tenant, 0), self._start_time(tenant), choice.claim.arrival

        return min(map(self._choose_within, by_tenant.values()), key=order)

    def charge(self, choice: Choice[AnyClaim], work: float) -> None:
        tenant = choice.claim.tenant
        self._virtual_time = self._start_time(tenant)
        self._finish_times[tenant] = self._virtual_time + work
        credit = self._passing_credit.get(tenant, 0)
        self._passing_credit[tenant] = credit - work if choice.is_passing else min(credit, 0) + work

    def refund(self, tenant: str) -> None:
        """Takes back the last charge, for work that was lost."""
        self._finish_times.pop(tenant, None)

    def _start_time(self, tenant: str) -> float:
        return max(self._virtual_time, self._finish_times.get(tenant, 0))

    def _choose_within(self, claims: list[AnyClaim]) -> Choice[AnyClaim]:
        first = min(claims, key=rank)
        if self._passing_credit.get(first.tenant, 0) >= 0:
            peers = (each for each in claims if each.priority == first.priority)
            if short := [x for x in peers if is_much_shorter(x.tokens_left, first.tokens_left)]:
                return Choice(min(short, key=_size_class), is_passing=True)
        return Choice(first, is_passing=False)


def _size_class(claim: Claim) -> tuple[int, int]:
    """Shorter claims come first, but those of about one length keep their order."""
    return (claim.tokens_left * _LONG_OVER_SHORT // _LEAST_LONG_TOKENS).bit_length(), claim.arrival
