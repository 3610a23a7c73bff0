"""A grammar that is slow to compile, or to follow, delays nobody else."""

import asyncio
import threading

import pytest

from llm.events import Finished, Text, Token
from llm.grammar.compiler import GrammarCompiler
from llm.grammar.guide import Guide
from llm.request import Constraint, RawPrompt, Request, Sampling
from pool.local_model import LocalModel
from pool.settings import ModelSettings
from tests.support.engine import DEADLINE


@pytest.fixture
async def model(tiny):
    async with LocalModel.load(ModelSettings(model=str(tiny))) as model:
        yield model


async def answer(model, regex=None):
    request = Request(
        prompts=(RawPrompt("Hi"),),
        sampling=Sampling(temperature=0),
        max_tokens=12,
        constraint=regex and Constraint("regex", regex, "guided_regex"),
    )
    events = [event async for batch in model.generate(request) for event in batch]
    assert isinstance(events[-1], Finished)
    pieces = (piece for event in events if isinstance(event, Token) for piece in event.pieces)
    return "".join(piece.text for piece in pieces if isinstance(piece, Text))


@pytest.mark.parametrize(
    ("owner", "method"), [(GrammarCompiler, "_build"), (Guide, "compute_mask")]
)
async def test_others_go_on_meanwhile(model, monkeypatch, owner, method):
    plain, expected = await answer(model), await answer(model, "[0-9]{6}")
    original, entered, may_go_on = getattr(owner, method), threading.Event(), threading.Event()

    def stall(*arguments):
        entered.set()
        assert may_go_on.wait(DEADLINE)
        return original(*arguments)

    monkeypatch.setattr(owner, method, stall)
    monkeypatch.setattr(Guide, "is_slow", True)
    slow = asyncio.create_task(answer(model, "[0-9]{3}[0-9]{3}"))
    await asyncio.to_thread(entered.wait, DEADLINE)
    assert await answer(model) == plain
    assert not slow.done()
    may_go_on.set()
    assert await slow == expected


async def test_a_grammar_is_compiled_once(model, monkeypatch):
    expected = await answer(model, "[a-c]{4}")
    monkeypatch.delattr(GrammarCompiler, "_build")
    assert await answer(model, "[a-c]{4}") == expected
