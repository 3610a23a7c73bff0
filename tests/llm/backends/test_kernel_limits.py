"""Shapes that would overrun the kernels' fixed buffers are refused before any weight is read."""

import pytest

from llm.backends.cpu.backend import refuse_unfit_shapes
from llm.backends.cpu.library import load_kernels
from llm.errors import LoadError
from llm.models.config import parse_config
from llm.models.registry import describe


def check(model_type, **config):
    decoder = describe(parse_config({"model_type": model_type, "num_hidden_layers": 4} | config))
    refuse_unfit_shapes(decoder, load_kernels(None))


@pytest.mark.parametrize(
    ("model_type", "option", "widest"),
    [
        ("llama", "head_dim", 576),
        ("deepseek_v3", "kv_lora_rank", 512),
        ("deepseek_v3", "qk_nope_head_dim", 576),
        ("qwen3_next", "linear_key_head_dim", 256),
        ("qwen3_next", "linear_value_head_dim", 256),
    ],
)
def test_a_head_that_is_too_wide_is_refused(model_type, option, widest):
    check(model_type, **{option: widest})
    with pytest.raises(LoadError, match="use --backend torch"):
        check(model_type, **{option: widest + 2})


def test_an_odd_width_is_refused():
    with pytest.raises(LoadError, match="even widths"):
        check("llama", intermediate_size=91)
