from types import SimpleNamespace

import pytest

from pool.cluster import registry as module
from pool.cluster.registry import HOLD_SECONDS, Registry


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1000.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(module, "time", clock)
    return clock


def test_only_the_held_version_waits_and_only_until_its_release(clock):
    registry = Registry()
    registry.hold("a", "new")
    assert not registry.must_wait("a", "old")
    assert not registry.must_wait("b", "new")
    assert not registry.is_waiting("a", "new")
    assert registry.must_wait("a", "new")
    assert registry.is_waiting("a", "new")
    registry.release("a", "new")
    assert not registry.must_wait("a", "new")


def test_a_frontend_or_a_replica_that_falls_silent_is_forgotten(clock):
    registry = Registry()
    registry.hold("a", "new")
    assert registry.must_wait("a", "new")
    clock.now += HOLD_SECONDS - 1
    assert not registry.is_waiting("a", "new")
    assert registry.must_wait("a", "new")
    clock.now += 2
    assert not registry.must_wait("a", "new")
