import pytest

from benchmarks.workloads import CHAT, LONG, PROMPT_TOKENS, SOLO, best_possible
from llm.backends.cpu.limits import Limits
from llm.check.roofline import Roofline
from llm.check.speed import speed_limit
from llm.models.config import parse_config
from llm.models.registry import describe

MACHINE = Limits(bytes_read=32e9, bf16_operations=425e9, int8_operations=835e9)
SMOL_SHAPE = {
    "num_hidden_layers": 30,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "head_dim": 64,
    "vocab_size": 49152,
    "tie_word_embeddings": True,
}


def roofline(model_type="llama", bits=16, kv_bits=16, limits=MACHINE, **config):
    decoder = describe(parse_config({"model_type": model_type} | SMOL_SHAPE | config))
    return Roofline(decoder, limits, bits, kv_bits)


@pytest.mark.parametrize(
    ("bits", "rates"), [(16, (119, 600, 1210)), (8, (235, 1050, 1740)), (4, (360, 1170, 1740))]
)
def test_the_limits_agree_with_a_rough_calculation_for_smollm2(bits, rates):
    best = best_possible(roofline(bits=bits))
    found = (best[SOLO], best[CHAT], PROMPT_TOKENS[LONG] / best[LONG])
    assert found == pytest.approx(rates, rel=0.05)


def test_the_check_has_the_same_limits():
    model = roofline(bits=4, kv_bits=8)
    best, limit = best_possible(model), speed_limit(model.decoder, 4, 4000, MACHINE, kv_bits=8)
    assert limit == pytest.approx((best[SOLO], 4000 / best[LONG]))


def test_quantized_weights_have_scales_and_the_output_matrix_keeps_8_bits():
    head = 576 * 49152
    others = roofline().weight_bytes(1) / 2 - head
    # A row of the head has three scales. AMX has half as many for 4 bits as the other builds.
    scales = roofline(bits=4).weight_bytes(1) - others / 2 - head * (576 + 3 * 2) / 576
    assert others * 2 / 128 <= scales <= others * 2 / 64


@pytest.mark.parametrize(("rows", "experts"), [(1, 2), (2, 3.5), (16, 7.92), (1000, 8)])
def test_a_step_reads_each_expert_that_any_row_uses_once(rows, experts):
    model = roofline("mixtral", num_local_experts=8, num_experts_per_tok=2)
    one_expert_of_each_layer = 30 * 3 * 576 * 1536 * 2
    more = (model.weight_bytes(rows) - model.weight_bytes(1)) / one_expert_of_each_layer
    assert 2 + more == pytest.approx(experts, abs=0.01)


def test_the_int8_cache_is_read_with_its_scales():
    heads_and_tokens, hundredth = 30 * 3 * 100, range(99, 100)
    assert roofline().state_bytes(hundredth) == heads_and_tokens * 2 * 64 * 2
    assert roofline(kv_bits=8).state_bytes(hundredth) == heads_and_tokens * (64 + 2 + 64 + 4)


def test_the_int8_cache_speeds_up_only_the_product_with_the_keys():
    saved = roofline().prompt_seconds(1000) - roofline(kv_bits=8).prompt_seconds(1000)
    operations = 2 * 30 * 9 * 64 * 1000 * 1001 / 2
    assert saved == pytest.approx(operations / 425e9 - operations / 835e9)


def test_a_window_bounds_what_is_read():
    windowed = roofline("mistral", sliding_window=128)
    assert windowed.state_bytes(range(500, 600)) == roofline().state_bytes(range(127, 128))


def test_recurrent_state_is_read_at_any_position():
    heads = {"linear_num_key_heads": 4, "linear_num_value_heads": 4}
    model = roofline("qwen3_5_text", num_hidden_layers=4, **heads)
    matrices = 3 * 4 * 128 * 128 * 4
    assert matrices < model.state_bytes(range(1)) < 1.2 * matrices


def test_many_rows_are_bound_by_arithmetic_and_few_by_reads():
    faster_reads = Limits(2 * MACHINE.bytes_read, MACHINE.bf16_operations, MACHINE.int8_operations)

    def gain(rows):
        slow, fast = roofline(), roofline(limits=faster_reads)
        return slow.decode_seconds(rows, range(10)) / fast.decode_seconds(rows, range(10))

    assert (gain(1), gain(64)) == pytest.approx((2, 1))
