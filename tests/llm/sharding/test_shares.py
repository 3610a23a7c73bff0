"""What each rank holds, and which numbers of ranks are refused."""

from dataclasses import replace

import pytest
from transformers import AutoConfig

from llm.backends.cpu.memory import Arena
from llm.backends.device import Device
from llm.backends.select import select_backend
from llm.errors import LoadError
from llm.memory.footprint import footprint_of
from llm.models.config import read_config
from llm.ops import collective
from llm.rank import Rank
from llm.settings import EngineSettings
from llm.weights.checkpoint import Checkpoint
from tests.support.gguf_models import make_gguf
from tests.support.kernels import BUILDS
from tests.support.logits import open_runner
from tests.support.memory import MB
from tests.support.models import make_small
from tests.support.packers import SCHEMES, quantize_model
from tests.support.pooling import write_modules
from tests.support.rank_threads import rank_threads

WIDE = {"hidden_size": 256, "intermediate_size": 1024, "vocab_size": 1024, "head_dim": 64}
WIDE |= {"num_attention_heads": 4, "num_key_value_heads": 4}
SHALLOW = {"num_hidden_layers": 4}


def select(model, rank, device=None, **settings):
    """Returns the selection, and the footprint of all ranks as if each had this one's part."""
    settings, checkpoint = EngineSettings(model=str(model), **settings), Checkpoint(str(model))
    selection = select_backend(
        settings, device or Device(), config := read_config(checkpoint), rank
    )
    return selection, footprint_of(settings, selection, config, checkpoint)


def config_only(folder, model_type, **config):
    AutoConfig.for_model(model_type, **config).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("qwen2", {"intermediate_size": 18944}),
        ("gpt_oss", {}),
        ("deepseek_v3", {"first_k_dense_replace": 1}),
        ("qwen3_next", {}),
        ("granitemoehybrid", {}),
        ("lfm2", {}),
    ],
)
def test_at_real_widths_each_rank_holds_near_its_share(tmp_path, model_type, config):
    folder = config_only(tmp_path, model_type, **SHALLOW | config)
    whole = select(folder, None)[1].weights["none"]
    parts = [select(folder, Rank(index, 4))[1] for index in range(4)]
    sizes = [each.weights["none"] for each in parts]
    assert whole <= sum(sizes) / 4 <= sizes[0] < 1.03 * whole
    assert len({(each.layout.page_bytes, each.layout.tables) for each in parts}) == 1


@pytest.mark.parametrize("kind", ["dense", "gguf", "awq"])
def test_the_estimate_is_what_a_rank_packs(tmp_path, monkeypatch, kind):
    if kind == "gguf":
        model = make_gguf(tmp_path / "model.gguf", tensor_type="Q4_0", **WIDE)
    else:
        model = make_small(tmp_path / "dense", **WIDE)
        model = model if kind == "dense" else quantize_model(model, tmp_path, SCHEMES[kind])[0]
    sizes, take = [], Arena.take
    monkeypatch.setattr(Arena, "take", lambda self, size: sizes.append(size) or take(self, size))
    selection, footprint = select(model, Rank(1, 2), threads=1)
    (checkpoint := Checkpoint(str(model))).fetch_weights()
    selection.build(checkpoint)
    assert 0.9 < footprint.weights["none"] / (2 * sum(sizes)) < 1.02
    assert footprint.weights["none"] < 1.02 * select(model, None)[1].weights["none"]


def test_the_budgets_are_for_all_ranks_of_a_machine_and_for_each_card(checkpoint):
    budgets = {"kv_cache_memory_bytes": 8 * MB, "graph_memory_bytes": 4 * MB}
    with rank_threads(4):
        runner = open_runner(checkpoint("biases"), BUILDS[0], 32, enforce_eager=False, **budgets)
    assert runner.capacity.pages == 2 * MB // runner.backend.cache_layout.page_bytes
    assert runner.capacity.graph_bytes == MB
    (card := Device()).kind = "cuda"
    on_card, on_cpu = (
        select(checkpoint("biases"), Rank(0, 4), device, backend="torch")[1]
        for device in (card, Device())
    )
    assert on_cpu.weights["none"] == 4 * on_card.weights["none"]
    assert on_cpu.buffers(1, 32) == 4 * replace(on_card, samples_on_card=False).buffers(1, 32)


def test_one_rank_calls_no_collective(checkpoint):
    def collectives(rank):
        ops = select(checkpoint("olmo3"), rank)[0].decoder.ops
        return {op.name for op in ops if op.definition.__module__ == collective.__name__}

    assert not collectives(Rank(0, 1))
    assert "all_reduce" in collectives(Rank(0, 2))


@pytest.mark.parametrize(
    ("model_type", "config", "size", "fault", "sizes"),
    [
        ("llama", {"num_key_value_heads": 8}, 3, "32 attention heads", "1, 2, 4, 8, 16, 32"),
        (
            "llama",
            {"hidden_size": 576, "num_attention_heads": 12, "num_key_value_heads": 3},
            2,
            "3 key-value heads",
            "1, 3, 6, 12",
        ),
        ("mixtral", {}, 16, "8 experts", "1, 2, 4, 8"),
    ],
)
def test_a_size_that_does_not_divide_is_refused_from_the_config_alone(
    tmp_path, model_type, config, size, fault, sizes
):
    with pytest.raises(LoadError) as refusal:
        select(config_only(tmp_path, model_type, **SHALLOW | config), Rank(0, size))
    assert str(refusal.value) == (
        f"tensor-parallel-size {size} does not divide this model's {fault}; "
        f"the sizes that fit are {sizes}"
    )


def test_the_fallback_and_encoders_are_refused_by_name(tmp_path):
    with pytest.raises(LoadError, match=r"must be 1 on the transformers back end.*'gpt_neox'"):
        select(config_only(tmp_path / "neox", "gpt_neox"), Rank(0, 2))
    write_modules(config_only(tmp_path / "bert", "bert"), {"pooling_mode_mean_tokens": True})
    with pytest.raises(LoadError, match="must be 1 for a model that is served to embed"):
        select(tmp_path / "bert", Rank(0, 2))
