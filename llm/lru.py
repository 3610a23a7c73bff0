"""A cache that is limited in bytes."""

import threading
from collections import OrderedDict
from typing import Generic, TypeVar

Value = TypeVar("Value")


class LruCache(Generic[Value]):
    """Drops the values that were used longest ago, but never the newest. Any thread may call it."""

    def __init__(self, most_bytes: int) -> None:
        self._room = most_bytes
        self._entries: OrderedDict[bytes, tuple[Value, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: bytes) -> Value | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def put(self, key: bytes, value: Value, nbytes: int) -> None:
        with self._lock:
            if key not in self._entries:
                self._entries[key] = value, nbytes
                self._room -= nbytes
            while self._room < 0 and len(self._entries) > 1:
                _, (_, freed) = self._entries.popitem(last=False)
                self._room += freed
