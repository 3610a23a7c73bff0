"""Holds the lines that have no result yet. They lie on disk, so a batch of any size fits."""

import sqlite3
from collections.abc import Iterable, Iterator

import msgspec

from app.cli.batch.lines import CustomId, Line, bad_line


class Backlog:
    def __init__(self, lines: Iterable[Line]) -> None:
        # A database without a name is a temporary file that goes with the process, even on a kill.
        self._database = sqlite3.connect("")
        self._database.execute(
            "CREATE TABLE lines (number INTEGER PRIMARY KEY, key UNIQUE, id, is_bad, line)"
        )
        for line in lines:
            if not self._add(line):
                # The result has no custom_id, so that it cannot be taken for the first line's.
                fault = f"An earlier line has the custom_id {line.custom_id!r:.200} too"
                self._add(bad_line(line.number, None, fault))

    def __len__(self) -> int:
        count: int = self._database.execute("SELECT count(*) FROM lines").fetchone()[0]
        return count

    def remove(self, line_id: str, custom_id: CustomId | None) -> bool:
        """Returns whether there was such a line."""
        statement = "DELETE FROM lines WHERE key = ? AND id = ?"
        return bool(self._database.execute(statement, (_key(line_id, custom_id), line_id)).rowcount)

    def lines(self, *, are_bad: bool) -> Iterator[Line]:
        statement = "SELECT line FROM lines WHERE is_bad = ? ORDER BY number"
        for (line,) in self._database.execute(statement, (are_bad,)):
            yield msgspec.msgpack.decode(line, type=Line)

    def _add(self, line: Line) -> bool:
        key, is_bad = _key(line.id, line.custom_id), line.fault is not None
        row = (line.number, key, line.id, is_bad, msgspec.msgpack.encode(line))
        statement = "INSERT OR IGNORE INTO lines VALUES (?, ?, ?, ?, ?)"
        return bool(self._database.execute(statement, row).rowcount)


def _key(line_id: str, custom_id: CustomId | None) -> str:
    return line_id if custom_id is None else repr(custom_id)
