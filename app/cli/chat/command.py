"""The flags of `hotslot chat`, and its two ways to run: at a terminal, and in a pipe."""

import argparse
import io
import math
import re
import sys
from contextlib import suppress
from typing import cast

from app.cli.api_client import RemoteError, Reply, add_server_flags, api_root, connect, first_model
from app.cli.chat.conversation import Conversation
from app.cli.chat.screen import Screen
from app.cli.interruptible import run_interruptibly

_HELP = "Ctrl-C stops a reply, /clear forgets the conversation, Ctrl-D or /quit leaves."
_AT_THE_LIMIT = "stopped at the token limit"


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_server_flags(parser)
    add = parser.add_argument
    add("--system", metavar="TEXT", help="The system prompt. Default: none.")
    add("--temperature", type=number, help="Default: the server's.")
    add("--max-tokens", type=int, metavar="N", help="For each reply. Default: the server's.")
    parser.description = f"{_HELP} Piped input is one message, and only its answer is printed."


def number(text: str) -> float:
    """Parses a finite number, since JSON has no NaN or infinity."""
    if not math.isfinite(value := float(text)):
        raise ValueError(text)
    return value


def run(flags: argparse.Namespace) -> None:
    for stream in (sys.stdin, sys.stdout):  # One odd character must not end the conversation.
        cast(io.TextIOWrapper, stream).reconfigure(errors="replace")
    root = api_root(flags.url)
    model = flags.model or run_interruptibly(_default_model(root, flags.api_key))
    given = {"model": model, "temperature": flags.temperature, "max_tokens": flags.max_tokens}
    fields = {name: value for name, value in given.items() if value is not None}
    conversation, screen = Conversation(root, flags.api_key, fields, flags.system), Screen()
    with suppress(BrokenPipeError):  # As after `| head`: the reader has all that it wants.
        if sys.stdin.isatty():
            screen.note(f"{model} at {root}\n{_HELP}")
            _talk(conversation, screen)
        else:
            _answer_once(conversation, screen)


async def _default_model(root: str, api_key: str | None) -> str:
    async with connect(root, api_key) as http:
        return await first_model(http, root)


def _answer_once(conversation: Conversation, screen: Screen) -> None:
    if not (text := sys.stdin.read().rstrip()):
        raise RemoteError("stdin holds no message to send")
    try:
        reply = conversation.ask(text, screen.show_answer)
    finally:
        screen.end_reply()
    if reply.finish_reason == "length":
        print(f"hotslot: the reply {_AT_THE_LIMIT}", file=sys.stderr)


def _talk(conversation: Conversation, screen: Screen) -> None:
    import readline  # Gives input() editing and history. A Python built without it can still serve.

    readline.parse_and_bind("set enable-bracketed-paste on")  # Pasted lines are one message.
    while True:
        try:
            print()
            text = input("> ").rstrip()
            if text == "/quit":
                return
            if text == "/clear":
                conversation.turns.clear()
                screen.note("The conversation is forgotten.")
            elif re.fullmatch(r"/[\w?]*", text):
                screen.note(_HELP)
            elif text:
                screen.note(_summary(conversation.ask(text, screen.show)))
        except RemoteError as error:
            screen.end_reply()
            is_full = error.code == "context_length_exceeded" and conversation.turns
            print(f"hotslot: {error}{' /clear makes room.' if is_full else ''}", file=sys.stderr)
        except KeyboardInterrupt:
            screen.end_reply()
        except EOFError:
            print()
            return


def _summary(reply: Reply) -> str:
    parts = []
    if count := reply.output_tokens:
        parts.append("1 token" if count == 1 else f"{count} tokens")
    if count > 1 and len(reply.arrivals) > 1:
        parts.append(f"{reply.decode_tok_s:.1f} tokens/s")
    if reply.arrivals:
        parts.append(f"first in {reply.first_token_s:.2f} s")
    if reply.finish_reason == "length":
        parts.append(_AT_THE_LIMIT)
    return f"[{', '.join(parts) or 'no reply'}]"
