"""Tries long grammars and patterns in a process of their own, before the server compiles them.

llguidance's limits leave two gaps. A chain of a few thousand Lark rules overflows its stack, which
ends the process. And a regex such as `a?a?a?...` takes memory quadratic in its length.
"""

import json
import os
import resource
import subprocess
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from llm.frontend.abandonment import stop_if_abandoned

# These are above llguidance's defaults, since agents bring hundreds of tools and wide schemas.
LIMITS = LLParserLimits(
    initial_lexer_fuel=5_000_000,
    max_items_in_row=50_000,
    step_max_items=1_000_000,
    verbose_errors=False,
)
# A grammar or pattern of up to this many characters can do neither harm.
HARMLESS_CHARACTERS = 2048
# The server's threads have more, so that what passes the trial passes there too.
TRIAL_STACK_BYTES = 8 << 20
_MAX_BYTES = 256 << 20
_MAX_SECONDS = 20  # Of processor time.
_POLL_SECONDS = 0.1


def long_patterns(schema: Any) -> Iterator[dict[str, Any]]:
    """Yields a grammar for each pattern in the schema that needs a trial."""
    if isinstance(schema, dict):
        keyed = schema.get("patternProperties")
        for pattern in (schema.get("pattern"), *(keyed if isinstance(keyed, dict) else ())):
            if isinstance(pattern, str) and len(pattern) > HARMLESS_CHARACTERS:
                yield {"json_schema": {"type": "string", "pattern": pattern}}
    if isinstance(schema, dict | list):
        for each in schema.values() if isinstance(schema, dict) else schema:
            yield from long_patterns(each)


def are_harmless(grammars: list[dict[str, Any]], control_tokens: Iterable[str], size: int) -> bool:
    """Whether llguidance compiles or refuses each of the grammars within the trial's limits."""
    given = json.dumps([grammars, list(control_tokens), size]).encode()
    with subprocess.Popen(
        [sys.executable, "-P", __file__],
        stdin=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        start_new_session=True,  # Ctrl-C must not end it while the server finishes requests.
    ) as trial:
        assert trial.stdin
        try:
            trial.stdin.write(given)
            while True:
                with suppress(subprocess.TimeoutExpired):
                    _, errors = trial.communicate(timeout=_POLL_SECONDS)
                    break
                stop_if_abandoned()
        finally:
            trial.kill()
    if trial.returncode > 0:  # Only a signal is the grammar's doing.
        raise RuntimeError(f"A grammar's trial failed: {errors.decode()}")
    return trial.returncode == 0


class _Bytes:
    """Has a token for each byte, and every name and id by which a grammar may ask for another."""

    eos_token_id = 256
    bos_token_id = None

    def __init__(self, control_tokens: list[str], size: int) -> None:
        named = [text.encode() for text in ("<end>", *control_tokens)]
        self.tokens = [*(bytes([byte]) for byte in range(256)), *named]
        self.special_token_ids = list(range(256, len(self.tokens)))
        self.tokens += [b""] * (size - len(self.tokens))

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


def main() -> None:
    grammars, control_tokens, size = json.load(sys.stdin)
    tokenizer = LLTokenizer(TokenizerWrapper(_Bytes(control_tokens, size)))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (_MAX_BYTES, _MAX_BYTES))
    resource.setrlimit(resource.RLIMIT_CPU, (_MAX_SECONDS, _MAX_SECONDS))

    def compile_all() -> None:
        for grammar in grammars:
            text = json.dumps({"grammars": [grammar]})
            LLMatcher(tokenizer, text, log_level=0, limits=LIMITS).compute_bitmask()

    threading.stack_size(TRIAL_STACK_BYTES)
    threading.Thread(target=compile_all).start()


if __name__ == "__main__":
    main()
