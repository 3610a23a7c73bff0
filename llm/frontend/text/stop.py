"""Finds stop strings in text that arrives in pieces."""


class StopMatcher:
    """Holds back text that may begin a stop string, however the text is cut into pieces."""

    def __init__(self) -> None:
        self.reset(())

    def reset(self, stops: tuple[str, ...]) -> None:
        self._stops = stops
        self._held = ""
        self._matched = [0] * len(stops)  # How much of each stop string the text ends with.
        self.stopped: str | None = None  # The string that was found.

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    def feed(self, piece: str) -> str:
        """Returns the text that can no longer be part of a stop string."""
        if not self._stops:
            return piece
        text = self._held + piece
        found = [(at + len(s), at) for s in self._stops if (at := text.find(s)) >= 0]
        if found:
            # The stop string that ends first wins, as if the text came a character at a time.
            end, start = min(found)
            self.stopped, self._held = text[start:end], ""
            return text[:start]
        held = len(self._held)
        starts = [
            start_of_partial(text, stop, held - matched)
            for stop, matched in zip(self._stops, self._matched, strict=True)
        ]
        self._matched = [len(text) - start for start in starts]
        safe = min(starts)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        self._matched = [0] * len(self._stops)
        return held


def start_of_partial(text: str, stop: str, earliest: int = 0) -> int:
    """Returns the start of the longest suffix of `text` that is a prefix of `stop`."""
    at = text.find(stop[0], max(earliest, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
