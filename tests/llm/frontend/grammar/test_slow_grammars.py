"""A grammar that is slow to compile, or to follow, delays nobody else."""

import asyncio
import itertools
import threading

import pytest

from llm.frontend.events import Finished, Text, Token
from llm.frontend.grammar.compiler import GrammarCompiler
from llm.frontend.grammar.guide import Guide
from llm.frontend.request import Constraint, RawPrompt, Request, Sampling
from pool.fair_threads import THREADS_A_LANE
from pool.local_model import LocalModel
from pool.settings import ModelSettings
from tests.support.engine import DEADLINE


@pytest.fixture
async def model(tiny):
    async with LocalModel.load(ModelSettings(model=str(tiny))) as model:
        yield model


class Gate:
    """Holds a method up until it is opened."""

    def __init__(self, monkeypatch, owner, method, on_thread=""):
        self._entered, self.open = threading.Event(), threading.Event()
        original = getattr(owner, method)

        def held(*arguments):
            if threading.current_thread().name.startswith(on_thread):
                self._entered.set()
                assert self.open.wait(DEADLINE)
            return original(*arguments)

        monkeypatch.setattr(owner, method, held)

    async def entered(self):
        assert await asyncio.to_thread(self._entered.wait, DEADLINE)


async def answer(model, regex=None, tenant=""):
    request = Request(
        prompts=(RawPrompt("Hi"),),
        sampling=Sampling(temperature=0),
        max_tokens=12,
        tenant=tenant,
        constraint=regex and Constraint("regex", regex, "guided_regex"),
    )
    events = [event async for batch in model.generate(request) for event in batch]
    assert isinstance(events[-1], Finished)
    pieces = (piece for event in events if isinstance(event, Token) for piece in event.pieces)
    return "".join(piece.text for piece in pieces if isinstance(piece, Text))


async def test_a_slow_compile_delays_no_plain_or_cached_request(model, monkeypatch):
    plain, expected = await answer(model), await answer(model, "[0-9]{6}")
    gate = Gate(monkeypatch, GrammarCompiler, "_matcher")
    regexes = [f"[0-9]{{6}}|x{{{count}}}\\x00" for count in range(900, 908)]
    slow = [asyncio.create_task(answer(model, regex)) for regex in regexes]
    await gate.entered()
    assert (await answer(model), await answer(model, "[0-9]{6}")) == (plain, expected)
    assert not any(task.done() for task in slow)
    gate.open.set()
    assert all(await asyncio.gather(*slow))


async def test_slow_grammars_delay_no_other_key_and_end_with_their_clients(model, monkeypatch):
    begun, release, compile_grammar = [], threading.Event(), GrammarCompiler._compile
    entered = threading.Semaphore(0)

    def held(compiler, source, precision):
        if "x" in source.constraint.value:
            begun.append(source.constraint.value)
            entered.release()
            assert release.wait(DEADLINE)
        return compile_grammar(compiler, source, precision)

    monkeypatch.setattr(GrammarCompiler, "_compile", held)
    slow = [asyncio.create_task(answer(model, f"x{{{count}}}", "heavy")) for count in range(1, 9)]
    for _ in range(THREADS_A_LANE):
        assert await asyncio.to_thread(entered.acquire, timeout=DEADLINE)
    assert await answer(model, "y{3}", "light") == "yyy"
    for task in slow:
        task.cancel()
    await asyncio.wait(slow)
    release.set()
    assert await answer(model, "z{3}", "heavy") == "zzz"
    assert len(begun) == THREADS_A_LANE
    assert await answer(model, begun[0], "light") == "x" * int(begun[0][2])


async def test_the_trie_is_built_at_load_and_a_reload_takes_the_same(model, tiny, monkeypatch):
    monkeypatch.setattr("llm.frontend.text.vocabulary.LLTokenizer", None)
    async with LocalModel.load(ModelSettings(model=str(tiny))) as reloaded:
        assert await answer(reloaded, "y{3}") == await answer(model, "y{3}") == "yyy"


@pytest.mark.parametrize("leaves", [False, True])
async def test_slow_masks_move_off_the_engines_thread(model, monkeypatch, leaves):
    plain, expected = await answer(model), await answer(model, "[0-9]{6}")
    monkeypatch.setattr("llm.frontend.grammar.guide.time.thread_time", itertools.count().__next__)
    gate = Gate(monkeypatch, Guide, "compute_mask", on_thread="masks")
    slow = asyncio.create_task(answer(model, "[0-9]{6}"))
    await gate.entered()
    if leaves:
        slow.cancel()
    assert await answer(model) == plain
    assert slow.done() == leaves
    gate.open.set()
    assert await (answer(model, "[0-9]{6}") if leaves else slow) == expected
    assert model.stats().slots_busy == 0
