"""What cannot fit is refused before it is fetched, and the advice works."""

import re
import shutil

import pytest
from transformers import AutoConfig

from llm.backends.device import Device
from llm.backends.find_device import find_device
from llm.errors import LoadError
from llm.hardware import free_memory
from llm.loading import load_model
from llm.runner_loading import RunnerLoader
from llm.settings import EngineSettings
from tests.support.cards.nvidia import Nvidia
from tests.support.gguf_models import make_gguf
from tests.support.hub import REPO, serving_hub
from tests.support.memory import MB, set_free_memory
from tests.support.models import copy_tokenizer, make_small
from tests.support.packers import SCHEMES, quantize_model

GB = 1 << 30
LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
LLAMA_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
WIDE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "num_attention_heads": 4}


@pytest.fixture
def hub(tmp_path):
    (tmp_path / "repo").mkdir()
    with serving_hub(tmp_path / "repo", tmp_path / "cache") as hub:
        yield hub


def publish(hub, shape, model_type="llama"):
    """A large model's config, beside weights that must not be fetched."""
    sizes = {"num_attention_heads": shape["hidden_size"] // 128, "num_key_value_heads": 8}
    sizes |= {"vocab_size": 128256, "max_position_embeddings": 131072}
    AutoConfig.for_model(model_type, **shape, **sizes).save_pretrained(hub.folder)
    copy_tokenizer(hub.folder)
    (hub.folder / "model.safetensors").write_bytes(b"never read")


def refusal(hub, model=REPO, **settings):
    settings = EngineSettings(model=model, **{"device": "cpu"} | settings)
    with pytest.raises(LoadError) as raised:
        load_model(settings, find_device(settings), slot_count=8)
    assert not hub.fetched_weights()
    return str(raised.value)


def advised(message):
    """The settings of each option in the message."""
    options = message.partition("it would fit with ")[2].split(", or with ")
    flags = [re.findall(r"--([a-z-]+) (\w+)", option) for option in options]
    return [{k.replace("-", "_"): int(v) if v.isdigit() else v for k, v in x} for x in flags]


def test_weights_that_nothing_makes_fit(hub, monkeypatch):
    publish(hub, LLAMA_70B)
    set_free_memory(monkeypatch, 24 * GB)
    assert re.fullmatch(
        r"the device cpu cannot hold the weights: they need 131\.\d GiB, but only 24\.0 GiB are "
        r"free; no setting would make it fit: the weights take 3\d\.\d GiB even in int4",
        refusal(hub),
    )


@pytest.mark.parametrize(
    ("free", "settings", "changed"),
    [
        (12, {}, [{"quantization"}]),
        (24, {"max_model_len": 131072}, [{"max_model_len"}]),
        (24, {"kv_cache_memory_bytes": 10 * GB}, [{"kv_cache_memory_bytes"}, {"quantization"}]),
        (18, {"max_num_batched_tokens": 65536}, [{"max_num_batched_tokens"}, {"quantization"}]),
    ],
)
def test_each_advice_is_then_accepted(hub, monkeypatch, free, settings, changed):
    publish(hub, LLAMA_8B)
    set_free_memory(monkeypatch, free * GB)
    options = advised(refusal(hub, **settings))
    assert [set(each) for each in options[: len(changed)]] == changed
    for option in options:
        loader = RunnerLoader(EngineSettings(model=REPO, **settings | option), Device())
        assert free / 2 * GB < loader.reserve(8).account.need.least < free * GB


def test_a_cache_too_small_for_the_context_that_was_asked_for(hub):
    publish(hub, LLAMA_8B)
    message = refusal(hub, kv_cache_memory_bytes=GB, max_model_len=10_000)
    assert "holds 8192 tokens, but a context of 10000 needs" in message


def test_a_draft_models_weights_count(hub, monkeypatch):
    publish(hub, LLAMA_8B)
    set_free_memory(monkeypatch, 20 * GB)
    assert RunnerLoader(EngineSettings(model=REPO), Device()).reserve(8)
    assert "weights of both models: they need 22." in refusal(hub, draft_model=REPO)


def test_the_fallback_is_offered_no_quantization(hub, monkeypatch):
    publish(hub, LLAMA_8B, "cohere")
    set_free_memory(monkeypatch, 12 * GB)
    assert re.search(r"need 14\.0 GiB.*no setting would make it fit: .* GiB$", refusal(hub))


def test_a_cgroups_limit_is_the_machines(hub, monkeypatch, tmp_path):
    publish(hub, LLAMA_8B)
    for name, text in {"proc/self/cgroup": "0::/", "sys/fs/cgroup/memory.max": GB // 2}.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(str(text))
    monkeypatch.setattr("llm.backends.device.free_memory", lambda: free_memory(tmp_path))
    assert "only 512.0 MiB are free" in refusal(hub)


def test_a_card_and_its_host_must_both_have_room(hub, monkeypatch):
    publish(hub, LLAMA_8B)
    card = Nvidia().install(monkeypatch)
    card.mem_get_info = lambda: (12 * GB, 12 * GB)
    set_free_memory(monkeypatch, 4 * GB)
    message = refusal(hub, device="cuda")
    assert re.search(r"cuda cannot hold .* 12\.0 GiB are free.* --quantization int8 \(8\.", message)
    # The native back end converts a piece at a time, and the fallback the whole model.
    card.mem_get_info = lambda: (80 * GB, 80 * GB)
    settings = EngineSettings(model=REPO, device="cuda")
    assert RunnerLoader(settings, find_device(settings)).reserve(8)
    message = refusal(hub, device="cuda", backend="transformers", dtype="float32")
    assert "29.9 GiB of the machine's own memory, but only 4.0 GiB" in message


def test_a_gguf_file_is_judged_by_its_listed_size(hub, monkeypatch):
    for quant, size in {"Q2_K": 1, "Q4_K_M": 2, "Q8_0-00001-of-00002": 2}.items():
        (hub.folder / f"m-{quant}.gguf").write_bytes(bytes(size * MB))
    shutil.copy(hub.folder / "m-Q4_K_M.gguf", hub.folder / "m-Q8_0-00002-of-00002.gguf")
    set_free_memory(monkeypatch, 3 * MB)
    message = refusal(hub, f"{REPO}:Q8_0")
    assert re.search(f"needs 4.0 MiB, but only 3.0 MiB .* {REPO}:Q4_K_M would fit", message)
    assert "no file of" in refusal(hub, backend="torch")


def test_a_gguf_file_of_floats_fits_once_it_is_quantized(hub, monkeypatch, tmp_path):
    file = make_gguf(tmp_path / "m-F32.gguf", tensor_type="F32", **WIDE, vocab_size=1000)
    shutil.copy(file, hub.folder)
    set_free_memory(monkeypatch, file.stat().st_size * 0.45)
    assert "cannot hold the weights" in refusal(hub)
    settings = EngineSettings(model=REPO, quantization="int4", max_num_batched_tokens=16)
    assert RunnerLoader(settings, Device()).load(1).capacity.pages


def test_quantized_safetensors_are_judged_by_their_listed_size(hub, monkeypatch, tmp_path):
    folder, _ = quantize_model(make_small(tmp_path / "dense", **WIDE), tmp_path, SCHEMES["awq"])
    shutil.copytree(folder, hub.folder, dirs_exist_ok=True)
    size = (hub.folder / "model.safetensors").stat().st_size
    set_free_memory(monkeypatch, 0.9 * size)
    assert "cannot hold the weights:" in refusal(hub)
    set_free_memory(monkeypatch, 1.5 * size)
    assert RunnerLoader(EngineSettings(model=REPO, max_num_batched_tokens=1), Device()).load(1)
