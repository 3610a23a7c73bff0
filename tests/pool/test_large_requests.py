"""A request with many prompts or choices costs about its own size, and stops with its client."""

import asyncio
import json
import threading
import tracemalloc
from contextlib import aclosing
from pkgutil import resolve_name

import msgspec
import pytest
import pytest_asyncio
from msgspec.structs import replace

from llm.errors import RequestError
from llm.frontend import job_factory
from llm.frontend.events import Echo, Event, Finished
from llm.frontend.job_factory import MAX_REPEATED_TOKENS
from llm.frontend.request import (
    MAX_GRAMMAR_BYTES,
    Chat,
    Constraint,
    Message,
    RawPrompt,
    Request,
    Sampling,
    Tool,
    ToolCall,
)
from llm.frontend.text import pieces
from llm.frontend.text.prompt import MAX_TEMPLATE_VALUES
from pool.local_model import LocalModel
from pool.preparation import Preparation
from pool.settings import ModelSettings
from tests.support.engine import DEADLINE
from tests.support.models import SMOL_VOCAB
from tests.support.tokenizer_kinds import runs

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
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


def said(text, **fields):
    return Chat((Message("user", text),), **fields)


@pytest.fixture
def tokenized(monkeypatch):
    """Notes the length of each window of a long text."""
    lengths, build = [], pieces._Window.__init__

    def noting(window, joint, text, *arguments):
        lengths.append(len(text))
        build(window, joint, text, *arguments)

    monkeypatch.setattr(pieces._Window, "__init__", noting)
    return lengths


@pytest.mark.parametrize("prompt", [RawPrompt, said, lambda text: said(f"<|im_end|>{text}")])
async def test_tokenizing_stops_a_few_contexts_into_a_long_prompt(model, tokenized, prompt):
    context = model.stats().max_model_len
    with pytest.raises(RequestError, match=f"resulted in at least {4 * context} tokens") as refusal:
        await events_of(model, Request(prompts=(prompt("1 " * 40 * context),)))
    assert refusal.value.code == "context_length_exceeded"
    assert 0 < sum(tokenized) < 4 * context + 2 * pieces.PIECE_CHARACTERS


async def test_a_prompt_of_a_few_contexts_is_counted_exactly(model, tokenizer):
    text = " extraordinarily" * 3 * model.stats().max_model_len
    assert len(text) > pieces.PIECE_CHARACTERS
    with pytest.raises(RequestError, match=f"resulted in {len(tokenizer.encode(text))} tokens"):
        await events_of(model, Request(prompts=(RawPrompt(text),)))


async def test_a_long_text_is_tokenized_and_detokenized_whole(model, tokenizer):
    text = runs(0, 3000, 400, (" ", "\n", "word", " 漢字", "🦙", "12", "<|im_end|>"))
    assert len(text) > 4 * pieces.PIECE_CHARACTERS
    _, echo, _ = await events_of(model, Request(prompts=(RawPrompt(text),), max_tokens=0))
    assert echo.tokens.tolist() == tokenizer.encode(text)
    ids = RawPrompt(tuple(echo.tokens))
    _, echo, _ = await events_of(model, Request(prompts=(ids,), max_tokens=0, echo=True))
    assert echo.text == text


async def test_echoed_ids_cannot_stand_for_endless_text(model, tokenizer, monkeypatch):
    monkeypatch.setattr(job_factory, "MAX_DECODED_CHARACTERS", 1000)
    prompt = RawPrompt(tuple(tokenizer.encode(" word" * 100)))
    await events_of(model, Request(prompts=(prompt,) * 2, max_tokens=0, echo=True))
    with pytest.raises(RequestError, match="may stand for 1000 characters"):
        await events_of(model, Request(prompts=(prompt,) * 3, max_tokens=0, echo=True))


async def test_a_template_is_never_given_too_many_values(model):
    third = [0] * (MAX_TEMPLATE_VALUES // 3)
    call = Message("assistant", "", tool_calls=(ToolCall("1", "f", json.dumps({"a": third})),))
    chat = Chat((call,), template_variables={"unread": third})
    await events_of(model, Request(prompts=(chat,), max_tokens=0))
    tool = Tool("f", parameters={"description": "a" * MAX_GRAMMAR_BYTES, "enum": third})
    for too_many in (replace(chat, messages=(call, call)), replace(chat, tools=(tool,))):
        with pytest.raises(RequestError, match=f"may hold {MAX_TEMPLATE_VALUES} JSON values"):
            await events_of(model, Request(prompts=(too_many,), max_tokens=0))


QUADRATIC = "{% for a in messages %}{% for b in messages %}{{ b.content }}{% endfor %}{% endfor %}"


@pytest.mark.parametrize(
    ("prompts", "step"),
    [
        ((RawPrompt("a"),) * 100, "llm.frontend.text.pieces.PieceEncoder._ids"),
        ((RawPrompt("a " * 100_000),), "llm.frontend.text.pieces._Window.__init__"),
        ((said("<|im_end|>a" * 100),), "llm.frontend.text.pieces.PieceEncoder._ids"),
        ((RawPrompt((100,) * 100_000),), "llm.frontend.text.bulk_decode._is_safe_cut"),
        (
            (Chat((Message("user", "a"),) * 100, template=QUADRATIC),),
            "jinja2.sandbox.ImmutableSandboxedEnvironment.getattr",
        ),
    ],
    ids=["prompts", "pieces", "typed tokens", "ids", "template"],
)
async def test_work_stops_when_the_client_leaves(model, monkeypatch, prompts, step):
    entered, left, calls, take = threading.Event(), threading.Event(), [], resolve_name(step)
    is_armed = False

    def held(*arguments):
        if is_armed:
            calls.append(arguments)
            entered.set()
            assert left.wait(DEADLINE)
        return take(*arguments)

    monkeypatch.setattr(step, held)
    preparation = Preparation(model._model.jobs)
    request = Request(prompts=prompts, max_tokens=0, echo=True)
    await preparation.choices_of(request)  # Learns the template.
    is_armed = True
    client = asyncio.create_task(preparation.choices_of(request))
    assert await asyncio.to_thread(entered.wait, DEADLINE)
    client.cancel()
    await asyncio.wait([client])
    left.set()
    await asyncio.to_thread(preparation._tokenizers._lanes[0]._threads.shutdown)
    assert len(calls) == 1


@pytest.mark.parametrize("fields", [{"max_tokens": 0}, {"max_tokens": 1, "echo": True}], ids=str)
async def test_n_cannot_multiply_echoed_prompts_without_bound(model, fields):
    prompt = RawPrompt((100,) * 512)
    too_many = (prompt,) * (MAX_REPEATED_TOKENS // 1024 + 1)
    with pytest.raises(RequestError, match="lower n"):
        await events_of(model, Request(prompts=too_many, n=3, **fields))
    events = await events_of(model, Request(prompts=(prompt,), n=3, **fields))
    assert sum(isinstance(event, Echo) for event in events) == 3


async def test_an_echo_crosses_msgpack_at_four_bytes_a_token(model):
    ids = tuple(range(40_000))
    _, echo, _ = await events_of(model, Request(prompts=(RawPrompt(ids),), max_tokens=0))
    frame = msgspec.msgpack.encode([echo])
    assert len(frame) < 4 * len(ids) + 100
    assert tuple(msgspec.msgpack.decode(frame, type=list[Event])[0].tokens) == ids
