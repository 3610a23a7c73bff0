"""The turns so far, and the request that adds one."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from app.cli.api_client import Delta, Reply, connect, stream_chat
from app.cli.interruptible import run_interruptibly


@dataclass
class Conversation:
    root: str
    api_key: str | None
    fields: dict[str, Any]  # Sent with every request.
    system: str | None
    turns: list[dict[str, str]] = field(default_factory=list)

    def ask(self, text: str, show: Callable[[Delta], None]) -> Reply:
        """A turn that fails is forgotten. One that Ctrl-C stops is kept as far as it came."""
        question = {"role": "user", "content": text}
        opening = [{"role": "system", "content": self.system}] if self.system else []
        body = self.fields | {"messages": [*opening, *self.turns, question]}
        reply = Reply()
        pieces: list[str] = []

        def on_text(delta: Delta) -> None:
            pieces.append(delta.content or "")
            show(delta)

        async def stream() -> None:
            async with connect(self.root, self.api_key) as http:
                await stream_chat(http, self.root, body, reply, on_text)

        def remember() -> None:
            if answer := "".join(pieces):  # Some chat templates refuse an empty turn.
                self.turns += [question, {"role": "assistant", "content": answer}]

        try:
            run_interruptibly(stream())
        except KeyboardInterrupt:
            remember()
            raise
        remember()
        return reply
