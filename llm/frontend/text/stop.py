"""Finds stop strings in text that arrives in pieces."""

from bisect import bisect_left


class StopMatcher:
    """Holds back text that may begin a stop string, however the text is cut into pieces."""

    def __init__(self) -> None:
        self.reset(())

    def reset(self, stops: tuple[str, ...]) -> None:
        self._stops = tuple(sorted(stops))
        self._held = ""
        self.stopped: str | None = None  # The string that was found.

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    def feed(self, piece: str) -> str:
        """Returns the text that can no longer be part of a stop string."""
        if not self._stops:
            return piece
        text = self._held + piece
        for end in range(len(self._held) + 1, len(text) + 1):
            # The stop string that ends first wins, as if the text came a character at a time.
            if text.endswith(self._stops, 0, end):
                found = max((s for s in self._stops if text.endswith(s, 0, end)), key=len)
                self.stopped, self._held = found, ""
                return text[: end - len(found)]
        safe = next((at for at in range(len(text)) if self._begins_stop(text[at:])), len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _begins_stop(self, text: str) -> bool:
        index = bisect_left(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)


def start_of_partial(text: str, stop: str) -> int:
    """Returns the start of the longest suffix of `text` that is a prefix of `stop`."""
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
