"""A request with many prompts or choices costs about its own size, and stops with its client."""

import asyncio
import threading
import tracemalloc
from contextlib import aclosing

import pytest

from llm.errors import RequestError
from llm.frontend.events import Echo, Finished
from llm.frontend.job_factory import MAX_REPEATED_TOKENS
from llm.frontend.request import Constraint, RawPrompt, Request, Sampling
from llm.frontend.text.vocabulary import Vocabulary
from pool.local_model import LocalModel
from pool.settings import ModelSettings
from tests.support.engine import DEADLINE
from tests.support.models import SMOL_VOCAB


@pytest.fixture
async def model(tiny):
    async with LocalModel.load(ModelSettings(model=str(tiny), max_num_seqs=3)) as model:
        yield model


async def events_of(model, request):
    return [event async for batch in model.generate(request) for event in batch]


async def test_prompts_and_choices_share_one_copy_of_each_large_field(model):
    def request(prompts):
        return Request(
            prompts=(RawPrompt("a"),) * prompts,
            n=2,
            max_tokens=1,
            sampling=Sampling(logit_bias=dict.fromkeys(range(SMOL_VOCAB), 1.0)),
            constraint=Constraint("choice", [f"word {n}" for n in range(1000)], "guided_choice"),
            stop=tuple(f"{n:01000}" for n in range(64)),
            stop_tokens=tuple(range(1000, 2024)),
            ignore_eos=True,
        )

    async def peak_until_started(request):
        tracemalloc.start()
        try:
            async with aclosing(model.generate(request)) as batches:
                await anext(batches)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert isinstance((await events_of(model, request(1)))[-1], Finished)
    few, many = [await peak_until_started(request(prompts)) for prompts in (32, 288)]
    assert (many - few) / 256 < 16_000  # One copy of the bias takes 2,600,000 bytes.


async def test_tokenizing_stops_when_the_client_leaves(model, monkeypatch):
    entered, left, encoded, encode = threading.Event(), threading.Event(), [], Vocabulary.encode

    def held(vocabulary, text, *arguments):
        encoded.append(text)
        entered.set()
        assert left.wait(DEADLINE)
        return encode(vocabulary, text, *arguments)

    monkeypatch.setattr(Vocabulary, "encode", held)
    client = asyncio.create_task(events_of(model, Request(prompts=(RawPrompt("a"),) * 100)))
    assert await asyncio.to_thread(entered.wait, DEADLINE)
    client.cancel()
    await asyncio.wait([client])
    left.set()
    await asyncio.to_thread(model._preparation._tokenizers._small._threads.shutdown)
    assert encoded == ["a"]


@pytest.mark.parametrize("fields", [{"max_tokens": 0}, {"max_tokens": 1, "echo": True}], ids=str)
async def test_n_cannot_multiply_echoed_prompts_without_bound(model, fields):
    prompt = RawPrompt((100,) * 512)
    too_many = (prompt,) * (MAX_REPEATED_TOKENS // 1024 + 1)
    with pytest.raises(RequestError, match="lower n"):
        await events_of(model, Request(prompts=too_many, n=3, **fields))
    events = await events_of(model, Request(prompts=(prompt,), n=3, **fields))
    assert sum(isinstance(event, Echo) for event in events) == 3
