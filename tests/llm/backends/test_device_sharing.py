"""How long work shares a device with a stream, on a clock of the test's own."""

import pytest

from llm.backends import pieces

TASK_SECONDS = 0.01


class SharedDevice:
    """A clock, and the lock of a device on which a stream takes a step whenever it is free."""

    def __init__(self, step_seconds):
        self.is_shared = step_seconds > 0
        self.now = self._released_at = 0.0
        self._step_seconds = step_seconds

    def perf_counter(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds

    def __enter__(self):
        if self.is_shared:
            steps = (self.now - self._released_at) // self._step_seconds + 1
            self.now = self._released_at + steps * self._step_seconds

    def __exit__(self):
        self._released_at = self.now


@pytest.mark.parametrize(
    ("step_seconds", "share"), [(0, 1), *((each, 0.5) for each in (0.003, 0.012, 0.04, 0.12, 0.7))]
)
def test_the_work_gets_half_of_a_shared_device_and_all_of_a_free_one(
    monkeypatch, step_seconds, share
):
    monkeypatch.setattr(pieces, "time", device := SharedDevice(step_seconds))
    with pieces.Pieces(device, is_wanted=lambda: True) as work:
        for _ in range(2000):
            work.go_on()
            device.sleep(TASK_SECONDS)
    assert 2000 * TASK_SECONDS / device.now == pytest.approx(share, abs=0.06)
