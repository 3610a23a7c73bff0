"""Shares a limited room between tenants."""

from collections import Counter


def has_room(held: Counter[str], tenant: str, limit: int) -> bool:
    """Whether a tenant may take more. `held` has an entry for each tenant that holds any.

    A lone tenant may fill the room. In a full room each still gets its equal share, so the total
    stays above the limit until those that hold more have let go.
    """
    return held.total() < limit or held[tenant] < limit / len(held.keys() | {tenant})
