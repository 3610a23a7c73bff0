"""Llama 8B on real cards' memory, by the planner's arithmetic."""

import pytest
from transformers import AutoConfig

from llm.backends.device import Device
from llm.backends.select import select_backend
from llm.cache.pages import PagePool
from llm.errors import LoadError
from llm.memory.footprint import footprint_of
from llm.memory.kept_weights import WEIGHT_SETTINGS
from llm.memory.ledger import Ledger
from llm.memory.swaps import needs_swap
from llm.runner_loading import RunnerLoader
from llm.settings import EngineSettings
from llm.step import PAGE_TOKENS
from tests.llm.memory.test_refusal import GB, LLAMA_8B


class Card(Device):
    """It only counts bytes."""

    kind = "cuda"
    cache_share = 0.8

    def __init__(self, free):
        self.free = self.total = free

    def free_memory(self):
        return int(self.free)

    def total_memory(self):
        return int(self.total)


class Llama:
    def __init__(self, folder, card, ledger, **settings):
        settings = EngineSettings(model=str(folder), backend="torch", **settings)
        loader = RunnerLoader(settings, card, ledger=ledger)
        self.card, self.reservation = card, loader.reserve(256)
        self.account = self.reservation.account
        selection = select_backend(settings, card, loader.config)
        self.layout = footprint_of(settings, selection, loader.config, loader.checkpoint).layout

    def load(self):
        """Returns the tokens of its cache and of its context. Its graphs fill their budget."""
        self.card.free -= self.account.need.weights - self.account.kept_bytes
        capacity = self.reservation.plan(self.layout, graphs_hold_memory=True, draft_layout=None)
        self.runner_bytes = capacity.pages * self.layout.page_bytes + capacity.graph_bytes
        self.card.free -= self.runner_bytes
        pool = PagePool(capacity.pages)
        self.reservation.note_loaded(pool, self.layout, capacity, capacity.graph_bytes)
        return capacity.pages * PAGE_TOKENS, capacity.max_model_len

    def unload(self):
        self.card.free += self.runner_bytes + self.account.need.weights - self.account.given_bytes


@pytest.fixture
def folder(tmp_path):
    sizes = {"num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": 131072}
    AutoConfig.for_model("llama", **LLAMA_8B, **sizes).save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize("fraction", [0.25, 0.5, 0.9])
def test_gpu_memory_utilization_bounds_what_a_model_takes(folder, fraction):
    card, ledger = Card(80 * GB), Ledger()
    (llama := Llama(folder, card, ledger, gpu_memory_utilization=fraction)).load()
    taken = card.total - card.free
    assert 0.8 * fraction * card.total < taken < fraction * card.total
    assert ledger.allowances(card)[llama.account] == pytest.approx(llama.account.cache_bytes, 0.01)


def test_too_low_a_gpu_memory_utilization_is_refused_unless_the_cache_has_a_size(folder):
    with pytest.raises(LoadError, match=r"0\.1 allows 8\.0 GiB, but .* need at least 15"):
        Llama(folder, Card(80 * GB), Ledger(), gpu_memory_utilization=0.1)
    sizes = {"gpu_memory_utilization": 0.1, "kv_cache_memory_bytes": GB}
    assert Llama(folder, Card(80 * GB), Ledger(), **sizes).load()[0] == 8192


def test_the_graphs_must_fit_within_gpu_memory_utilization_too(folder):
    with pytest.raises(LoadError, match=r"gpu-memory-utilization .* graphs and KV cache"):
        Llama(folder, Card(80 * GB), Ledger(), gpu_memory_utilization=0.255, max_model_len=40_000)


@pytest.mark.parametrize("keeps_weights", [False, True])
@pytest.mark.parametrize(
    ("memory", "tokens", "context"), [(78.6 * GB, 375_000, 131_072), (22 * GB, 41_500, 41_500)]
)
def test_a_reload_gives_llama_8b_the_cache_of_a_first_start(
    folder, memory, tokens, context, keeps_weights
):
    card, ledger = Card(memory), Ledger()
    first = (old := Llama(folder, card, ledger)).load()
    assert first == pytest.approx((tokens, context), rel=0.01)
    for _ in range(2):
        with ledger.replacing([old.account]):
            new = Llama(folder, card, ledger)
            if keeps_weights:
                new.reservation.note_kept(old.account)
            assert needs_swap(ledger, card, [new.reservation])
            old.unload()
            ledger.close(old.account)
            assert new.load() == first
        old = new


def test_every_setting_is_known_to_change_the_weights_or_not():
    """A new setting that changes them, and is not in `WEIGHT_SETTINGS`, would be ignored."""
    in_the_key_already = "model revision device"
    loaded_apart = "language_model_only lora_modules draft_model draft_quantization"
    others = """
        gpu_memory_utilization
        speculation kv_cache_dtype instruction_set threads max_model_len max_reply_tokens
        max_num_seqs max_num_batched_tokens kv_cache_memory_bytes prompt_cache_dir
        prompt_cache_bytes max_graph_capture_tokens graph_memory_bytes enforce_eager chat_template
        default_chat_template_kwargs override_generation_config logits_processor
    """
    known = {*WEIGHT_SETTINGS, *f"{in_the_key_already} {loaded_apart} {others}".split()}
    assert set(EngineSettings.__struct_fields__) == known
