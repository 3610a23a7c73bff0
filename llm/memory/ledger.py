"""Keeps account of the memory that the models of one process have been promised.

Free memory does not show a model that has yet to load, nor on a CPU a cache page that has yet to be
used. So each model opens an account before it loads, and plans on what the others leave. On a card
it can also count on all that a swap would free (`swaps.py`).
"""

import logging
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import NamedTuple

from llm.backends.device import Device
from llm.cache.pages import PagePool
from llm.device_lock import DEVICE_LOCKS
from llm.hardware import format_size
from llm.runner.capacity import CacheDemand

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Need:
    """A model's bytes on its device, its draft model's included."""

    weights: int
    buffers: int
    cache: CacheDemand
    adapters: int = 0  # Their part of the weights.

    @property
    def least(self) -> int:
        return self.weights + self.buffers + self.cache.least


class Room(NamedTuple):
    """The bytes that a model can count on."""

    for_weights: int  # On a CPU they must fit beside any model that is about to retire.
    in_all: int
    promised: int  # What is free now, but other models will need.
    leaving: int = 0  # On a CPU, what the models that are about to retire hold.
    spare: int = 0  # On a card, the part of `in_all` that running caches would have to give up.

    def holds(self, need: Need) -> bool:
        return need.weights <= self.for_weights and need.least <= self.in_all

    def after_restart(self) -> "Room":
        """What there would be without the models that are about to retire."""
        return self._replace(for_weights=self.for_weights + self.leaving)


@dataclass(frozen=True, kw_only=True)
class LiveCache:
    pool: PagePool
    page_bytes: int
    least_pages: int
    most_pages: int


@dataclass(eq=False, kw_only=True)
class Account:
    model: str
    device: Device
    need: Need
    mapped_bytes: int = 0  # Weights that stay in their files' pages, which count as free memory.
    allowance: float = math.inf  # For its KV cache.
    cache: LiveCache | None = None  # Set once it has loaded.
    is_leaving: bool = False
    kept_bytes: int = 0  # Weights that were on the card before it loaded.
    given_bytes: int = 0  # Weights that stay on the card after it retires.

    def note_loaded(self, cache: LiveCache, more_buffers: int) -> None:
        """`more_buffers` is what the estimate left out, such as the graphs."""
        self.need = replace(self.need, buffers=self.need.buffers + more_buffers)
        self.cache = cache

    def note_left_out(self, nbytes: int) -> None:
        """For weights that were counted, and then could not be loaded."""
        self.need = replace(self.need, weights=self.need.weights - nbytes)

    def note_adapters(self, nbytes: int) -> None:
        weights = self.need.weights - self.need.adapters + nbytes
        self.need = replace(self.need, weights=weights, adapters=nbytes)

    @property
    def touched(self) -> int:
        return self.cache.pool.touched * self.cache.page_bytes if self.cache else 0

    @property
    def cache_bytes(self) -> int:
        """The size that its cache was made with."""
        return self.cache.most_pages * self.cache.page_bytes if self.cache else 0

    @property
    def demand(self) -> CacheDemand:
        """A running cache on a CPU can give up only pages that it has never used."""
        if not (cache := self.cache) or self.is_taken_in_full:
            return self.need.cache
        least = max(cache.least_pages * cache.page_bytes, self.touched)
        return CacheDemand(least=least, context=least, wanted=self.cache_bytes)

    @property
    def is_taken_in_full(self) -> bool:
        """On a card a cache takes all its memory as it is made."""
        return bool(self.cache) and self.device.is_accelerator

    @property
    def promised(self) -> int:
        """What it cannot do without, and free memory does not show yet."""
        if not self.cache:
            return self.need.least - self.kept_bytes
        if self.is_taken_in_full:
            return 0
        return self.mapped_bytes + self.need.buffers + self.demand.least - self.touched

    @property
    def held(self) -> int:
        """What free memory grows by when it retires."""
        if self.is_taken_in_full:
            return self.need.weights - self.given_bytes + self.need.buffers + self.cache_bytes
        return self.need.weights - self.mapped_bytes + self.touched


class Ledger:
    """Accounts are opened on one thread at a time. Any thread may close one."""

    def __init__(self) -> None:
        self._accounts: list[Account] = []

    def room(self, device: Device, asker: Account | None = None) -> Room:
        """What is left if every other model's default cache is as small as it can be."""
        free = _free_memory(device)
        others = [each for each in self._staying(device) if each is not asker]
        promised = sum(each.promised for each in others)
        leaving = sum(each.held for each in self.leaving(device))
        # On a CPU the new cache fills only as the old model's requests end and its memory returns.
        in_all = free - promised + leaving
        if device.is_accelerator:
            spare = sum(max(0, each.cache_bytes - each.need.cache.least) for each in others)
            in_all += spare
            return Room(for_weights=in_all, in_all=in_all, promised=promised, spare=spare)
        for_weights = free - sum(x.mapped_bytes if x.cache else x.need.weights for x in others)
        return Room(
            for_weights=min(for_weights, in_all), in_all=in_all, promised=promised, leaving=leaving
        )

    def unused(self, card: Device) -> int:
        """What can be taken now, while every model that has loaded goes on running."""
        return _free_memory(card) - sum(x.need.buffers for x in self._on(card) if x.cache)

    def leaving(self, device: Device) -> list[Account]:
        return [each for each in self._on(device) if each.is_leaving]

    def open(self, account: Account) -> None:
        """The other models' default caches make room for it."""
        self._accounts.append(account)
        self.fit_caches(account.device)

    def fit_caches(self, device: Device) -> None:
        for each, allowance in self.allowances(device).items():
            _set_allowance(each, allowance)

    def close(self, account: Account) -> None:
        self._accounts.remove(account)

    def regrow_caches(self) -> None:
        """Gives the memory of closed accounts to the caches that had made room."""
        for account in list(self._accounts):
            if account.cache and account.cache.pool.size < account.cache.most_pages:
                allowance = self.allowances(account.device).get(account, 0)
                _set_allowance(account, max(allowance, account.allowance))

    @contextmanager
    def replacing(self, leaving: Iterable[Account]) -> Iterator[None]:
        """For loads that succeed or fail together. If they fail, all is as it was."""
        before = {x: (x.allowance, x.is_leaving, x.given_bytes) for x in self._accounts}
        for account in leaving:
            account.is_leaving = True
        try:
            yield
        except BaseException:
            self._accounts = [each for each in self._accounts if each in before]
            for account in self._accounts:
                allowance, account.is_leaving, account.given_bytes = before[account]
                _set_allowance(account, max(allowance, account.allowance))
            raise

    @contextmanager
    def offering(self, card: Device, nbytes: int) -> Iterator[None]:
        """Counts weights that a retired model has left as room, for the model that keeps them."""
        need = Need(weights=nbytes, buffers=0, cache=CacheDemand(least=0, context=0, wanted=0))
        self._accounts.append(left := Account(model="", device=card, need=need, is_leaving=True))
        try:
            yield
        finally:
            self.close(left)

    def allowances(self, device: Device) -> dict[Account, float]:
        """The share of each default cache, among the models that stay."""
        demands = {each: each.demand for each in self._staying(device)}
        demands = {each: x for each, x in demands.items() if x.least < x.wanted}
        left = self.room(device).in_all + sum(each.least for each in demands.values())
        # Together they get as much as if each took the device's share of what the last one left.
        share = 1 - (1 - device.cache_share) ** len(demands)
        return dict(zip(demands, _share_out(share * left, list(demands.values())), strict=True))

    def _on(self, device: Device) -> list[Account]:
        return [each for each in list(self._accounts) if each.device.kind == device.kind]

    def _staying(self, device: Device) -> list[Account]:
        return [each for each in self._on(device) if not each.is_leaving]


def _free_memory(device: Device) -> int:
    with DEVICE_LOCKS[device.kind] if device.is_accelerator else nullcontext():
        return device.free_memory()


def _share_out(total: float, demands: list[CacheDemand]) -> list[float]:
    """Each gets its least. The rest goes evenly to whole contexts, and then to what is wanted."""
    shares = [float(each.least) for each in demands]
    for goals in ([each.context for each in demands], [each.wanted for each in demands]):
        order = sorted(range(len(demands)), key=lambda index: goals[index] - shares[index])
        for served, index in enumerate(order):
            even_part = max(0, total - sum(shares)) / (len(order) - served)
            shares[index] = min(goals[index], shares[index] + even_part)
    return shares


def _set_allowance(account: Account, allowance: float) -> None:
    if account.is_taken_in_full:
        return
    account.allowance = allowance
    if not (cache := account.cache):
        return
    pool = cache.pool
    pages = int(min(allowance / cache.page_bytes, cache.most_pages))
    pages = max(pages, cache.least_pages)
    if pages == pool.size:
        return
    # A step counts the pages before it takes them, so none may vanish while one runs.
    with DEVICE_LOCKS[account.device.kind] if pages < pool.size else nullcontext():
        pool.size = max(pages, pool.touched)
    size = format_size(pool.size * cache.page_bytes)
    log.info("The KV cache of %s may now take %s", account.model, size)
