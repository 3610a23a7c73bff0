"""Validates each finished answer whose grammar only approximated its schema."""

import json
import os
import signal
import subprocess
import sys
from collections import defaultdict
from collections.abc import AsyncIterator
from functools import partial
from queue import Empty, LifoQueue
from typing import Any

from llm.errors import GenerationError
from llm.frontend.events import CallStart, Event, Failed, Finished, Text, Token
from llm.frontend.grammar.compiler import Grammar
from llm.frontend.request import Constraint, Request
from pool.fair_threads import FairThreads

MAX_SECONDS = 5.0  # Of processor time, for one answer.

# Each thread waits for one validator's process. A process starts when none is idle, and exits
# with the server, when its input closes.
_threads = FairThreads("validator", most_a_lane=4)
_idle: LifoQueue["subprocess.Popen[bytes]"] = LifoQueue()


def validated(
    batches: AsyncIterator[list[Event]], request: Request, grammar: Grammar | None
) -> AsyncIterator[list[Event]]:
    """Passes the events on, but fails the request where an invalid answer would have finished."""
    if request.constraint and grammar and grammar.is_approximate:
        return _until_invalid(batches, request.constraint, request.tenant)
    return batches


async def _until_invalid(
    batches: AsyncIterator[list[Event]], constraint: Constraint, tenant: str
) -> AsyncIterator[list[Event]]:
    texts: defaultdict[int, list[str]] = defaultdict(list)
    calling = set()
    async for events in batches:
        for index, event in enumerate(events):
            if isinstance(event, Token):
                texts[event.choice] += (p.text for p in event.pieces if isinstance(p, Text))
                if any(isinstance(piece, CallStart) for piece in event.pieces):
                    calling.add(event.choice)
            elif isinstance(event, Finished):
                answer = "".join(texts.pop(event.choice, ()))
                is_cut = event.reason == "length" or event.stop is not None
                if is_cut or event.choice in calling:
                    continue
                if failed := await _failure(constraint, answer, tenant):
                    yield [*events[:index], failed]
                    return
        yield events


async def _failure(constraint: Constraint, answer: str, tenant: str) -> Failed | None:
    find = partial(_find_fault, constraint.value, answer)
    if fault := await _threads.run(tenant, len(answer), find):
        message = f"The model's answer did not pass its schema: {fault}"
        return Failed(message, code="invalid_answer", param=constraint.param)
    return None


def _find_fault(schema: dict[str, Any], answer: str) -> str | None:
    process = _idle_or_new_process()
    assert process.stdin
    assert process.stdout
    try:
        process.stdin.write(json.dumps([schema, answer, MAX_SECONDS]).encode() + b"\n")
        process.stdin.flush()
        verdict = process.stdout.readline()
    except BrokenPipeError:
        verdict = b""
    if verdict:
        _idle.put(process)
        fault: str | None = json.loads(verdict)
        return fault
    process.communicate()
    if process.returncode == -signal.SIGPROF:
        return f"validating it took over {MAX_SECONDS:g} seconds. Simplify the schema's patterns."
    raise GenerationError("The process that validates answers has failed.")


def _idle_or_new_process() -> "subprocess.Popen[bytes]":
    try:
        while (process := _idle.get_nowait()).poll() is not None:
            process.communicate()
    except Empty:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "llm.frontend.grammar.validator"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,  # Ctrl-C must not end it while the server finishes requests.
        )
    return process
