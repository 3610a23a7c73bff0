"""Writes replies and notes to stdout."""

import os
import sys

from app.cli.api_client import Delta, without_controls


class Screen:
    def __init__(self) -> None:
        is_plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
        self._can_dim = sys.stdout.isatty() and not is_plain
        self._is_mid_line = False
        self._is_mid_thought = False

    def show(self, delta: Delta) -> None:
        if delta.thought:
            self._write(delta.thought, is_dim=True)
            self._is_mid_thought = True
        if delta.content and self._is_mid_thought:
            self.end_reply()
            print()  # Without colour, only this sets the answer apart.
        self.show_answer(delta)

    def show_answer(self, delta: Delta) -> None:
        self._write(delta.content or "")

    def end_reply(self) -> None:
        self._is_mid_thought = False
        if self._is_mid_line:
            self._write("\n")

    def note(self, text: str) -> None:
        self.end_reply()
        self._write(text, is_dim=True)
        self._write("\n")

    def _write(self, text: str, is_dim: bool = False) -> None:
        if text := without_controls(text):
            self._is_mid_line = not text.endswith("\n")
            sys.stdout.write(f"\x1b[2m{text}\x1b[0m" if is_dim and self._can_dim else text)
            sys.stdout.flush()
