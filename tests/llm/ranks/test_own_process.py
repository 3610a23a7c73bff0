"""Every kind of model gives the same bits from a process of its own, as a card's runner has."""

import pytest

from llm.backends.device import Device
from llm.frontend.events import Finished, Token
from llm.frontend.request import Pooling, RawPrompt, Request, Sampling
from llm.ranks.device import RankDevices
from llm.ranks.processes import Place
from pool.local_model import LocalModel
from pool.settings import ModelSettings
from tests.support.gguf_models import make_gguf
from tests.support.models import SMOL, SMOL_VOCAB
from tests.support.pooling import make_pooling_model
from tests.support.small_vocabulary import make_small_checkpoint

pytestmark = pytest.mark.slow

PROMPTS = (RawPrompt("One, two, one, two, one"),)
GENERATE = Request(
    prompts=PROMPTS, max_tokens=6, sampling=Sampling(temperature=1, seed=1), logprobs=2
)
EMBED = Request(prompts=PROMPTS, pooling=Pooling(task="embed"))


def make_encoder(folder):
    make_pooling_model(folder, mode="mean", vocab_size=SMOL_VOCAB)
    return folder


KINDS = {
    "on the hub": (lambda _: SMOL, {"quantization": "int8"}, GENERATE),
    "GGUF": (lambda folder: make_gguf(folder / "tiny-Q8_0.gguf"), {}, GENERATE),
    "fallback": (make_small_checkpoint, {"backend": "transformers"}, GENERATE),
    "encoder": (make_encoder, {"backend": "torch"}, EMBED),
}


@pytest.fixture(scope="module")
def devices():
    yield (devices := RankDevices("cpu", [Place({})]))
    devices.processes.stop()


@pytest.mark.parametrize("kind", KINDS)
async def test_a_model_answers_as_in_the_servers_process(devices, kind, tmp_path, monkeypatch):
    make, changes, request = KINDS[kind]
    settings = ModelSettings(model=str(make(tmp_path)), max_num_seqs=2, **changes)

    async def answer(device):
        monkeypatch.setattr("pool.pending_model.open_device", lambda _: device)
        async with LocalModel.load(settings) as model:
            events = [each async for some in model.generate(request) for each in some]
            assert ("Ranks" in model.stats().facts) == (device is devices)
        assert isinstance(events[-1], Finished)
        return events[-1].pooled or [each for each in events if isinstance(each, Token)]

    expected = await answer(Device())
    assert expected
    assert await answer(devices) == expected
