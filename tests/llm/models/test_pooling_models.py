"""Embedders and cross-encoders of every family, against transformers and against themselves."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from llm.errors import GenerationError, LoadError
from llm.frontend.request import Pair
from tests.support.engine import Harness, random_prompt
from tests.support.models import edit_json
from tests.support.pooling import (
    Pooler,
    by_transformers,
    cosines,
    make_pooling_model,
    write_modules,
)

MODERN = {"local_attention": 24, "num_hidden_layers": 3, "bos_token_id": 0, "eos_token_id": 2}
MODERN |= {"cls_token_id": 0, "sep_token_id": 2}
BIASES = dict.fromkeys(["norm_bias", "attention_bias", "mlp_bias", "classifier_bias"], True)
QWEN = {"num_key_value_heads": 1, "head_dim": 14}
# A model type, a pooling mode or None for a cross-encoder, and a config.
VARIANTS = {
    "bert": ("bert", "mean", {}),
    "bert max": ("bert", "max", {"hidden_act": "gelu_pytorch_tanh"}),
    "bert classifier": ("bert", None, {}),
    "roberta": ("roberta", "lasttoken", {}),
    "camembert": ("camembert", "mean", {}),
    "xlm-roberta": ("xlm-roberta", "cls", {"type_vocab_size": 1}),
    "xlm-roberta classifier": ("xlm-roberta", None, {"type_vocab_size": 1}),
    "mpnet": ("mpnet", "mean", {}),
    "mpnet classifier": ("mpnet", None, {}),
    "modernbert": ("modernbert", "cls", MODERN),
    "modernbert classifier": ("modernbert", None, MODERN | BIASES | {"classifier_pooling": "mean"}),
    "qwen3": ("qwen3", "lasttoken", QWEN),
}
LENGTHS = (1, 400, 33, 7, 270, 33)


def inputs_for(pooler):
    if pooler.model.jobs.task == "score":
        pairs = (Pair(query="a b c", content="d e f g " * (n // 5)) for n in LENGTHS)
        return pooler.jobs(*pairs, has_activation=False)
    # The padding token has a position of its own in some families.
    return pooler.jobs(*(tuple([5, 6, 1, *random_prompt(n, n)][:n]) for n in LENGTHS))


def make(folder, name):
    model_type, mode, config = VARIANTS[name]
    if not mode:  # The letters of its pairs have ids above a thousand.
        config = config | {"vocab_size": 1100}
    return make_pooling_model(folder, model_type, mode, **config), mode


@pytest.mark.parametrize("name", VARIANTS)
def test_results_are_those_of_transformers_in_any_batch(name, tmp_path):
    model, mode = make(tmp_path, name)
    exact = Pooler(tmp_path, backend="torch", dtype="float32")
    jobs = inputs_for(exact)
    expected = [by_transformers(model, mode, job.prompt, job.second_start) for job in jobs]
    np.testing.assert_allclose(exact.pool(*jobs), expected, atol=2e-4)

    together = Pooler(tmp_path, threads=2).pool(*jobs)
    if mode:
        assert cosines(together, expected).min() > 0.9995
    else:
        np.testing.assert_allclose(together, expected, atol=0.05)
    # With this budget, an encoder's long inputs are steps of their own, and a decoder's are cut.
    alone = Pooler(tmp_path, threads=1, max_num_batched_tokens=64)
    assert np.array_equal(np.concatenate([alone.pool(job) for job in jobs]), together)
    assert np.array_equal(alone.pool(*jobs[::-1])[::-1], together)


def test_only_a_model_with_token_types_gets_them(tmp_path):
    starts = {}
    for name in ("bert classifier", "xlm-roberta classifier"):
        make(tmp_path / name, name)
        starts[name] = inputs_for(Pooler(tmp_path / name))[0].second_start
    assert starts == {"bert classifier": 5, "xlm-roberta classifier": None}


def test_a_step_packs_whole_inputs_up_to_its_budget(tmp_path):
    make(tmp_path, "bert")
    pooler, steps = Pooler(tmp_path, max_num_batched_tokens=100), []
    runner = pooler.engine.core.runner
    execute = runner.execute
    runner.execute = lambda plan: steps.append([c.length for c in plan.chunks]) or execute(plan)
    # Equal inputs too: there is no cache through which one could wait for the other.
    pooler.pool(*pooler.jobs(*(tuple(random_prompt(n)) for n in (40, 40, 20, 30, 300, 10, 10))))
    assert steps == [[40, 40, 20], [30], [300], [10, 10]]
    assert pooler.steps("prefill") == {"replay": 3, "eager": 0, "bypass": 1}
    assert pooler.engine.stats().prompt_tokens == 450


def test_a_decoder_reuses_a_shared_instruction(tmp_path):
    make(tmp_path, "qwen3")
    pooler = Pooler(tmp_path)
    [job] = pooler.jobs(tuple(random_prompt(100)))
    assert np.array_equal(pooler.pool(job), pooler.pool(job))
    assert pooler.engine.stats().prefix_cache_hits == 96


def test_a_decoder_that_embeds_can_be_made_to_generate(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "both")
    write_modules(folder, {"pooling_mode": "lasttoken"})
    assert Harness(folder).model.jobs.task == "embed"
    assert Harness(folder, runner="generate").model.jobs.task == "generate"


def test_quantized_embeddings_are_close_and_the_same_in_any_batch(tmp_path):
    model, mode = make(tmp_path, "bert")
    pooler = Pooler(tmp_path, quantization="int8")
    together = pooler.pool(*(jobs := inputs_for(pooler)))
    assert cosines(together, [by_transformers(model, mode, j.prompt) for j in jobs]).min() > 0.999
    assert np.array_equal(np.concatenate([pooler.pool(job) for job in jobs]), together)


def test_settings_for_generation_are_passed_over(tmp_path, tiny):
    make(tmp_path, "bert")
    shared = {"draft_model": str(tiny), "prompt_cache_dir": str(tmp_path / "prompts")}
    pooler = Pooler(tmp_path, kv_cache_memory_bytes=1 << 20, kv_cache_dtype="int8", **shared)
    assert pooler.pool(*pooler.jobs((5, 6))).shape == (1, 70)
    assert pooler.engine.stats().pages == 0


def test_a_result_that_is_not_finite_is_an_error(tmp_path):
    make(tmp_path, "bert")
    tensors = load_file(path := tmp_path / "model.safetensors")
    tensors["embeddings.word_embeddings.weight"][9] = torch.inf
    save_file(tensors, path)
    pooler = Pooler(tmp_path)
    with pytest.raises(GenerationError, match="not finite"):
        pooler.pool(*pooler.jobs((5, 9)))
    assert np.isfinite(pooler.pool(*pooler.jobs((5, 6)))).all()


@pytest.mark.parametrize(
    ("name", "changes", "settings", "cause"),
    [
        ("bert", {"position_embedding_type": "alibi"}, {}, "position_embedding_type = 'alibi'"),
        ("bert", {"hidden_act": "mish"}, {}, "cannot embed with the activation 'mish'"),
        ("bert", {"model_type": "distilbert"}, {}, "the architecture 'distilbert'"),
        ("bert", {"num_attention_heads": 4}, {}, "4 heads cannot share 70"),
        ("bert", {"num_attention_heads": 10}, {}, "even width"),
        ("bert", {"num_hidden_layers": 1}, {}, "hold encoder.layer.1."),
        ("bert", {}, {"backend": "hpu"}, "hpu back end can only generate"),
        ("mpnet", {}, {"max_model_len": 401}, "limit is 400"),
        ("bert classifier", {"architectures": ["BertModel"]}, {}, "neither embed nor score"),
        ("bert classifier", {"id2label": {"0": "a", "1": "b"}}, {}, "has 2 labels"),
        ("bert classifier", {"model_type": "qwen3"}, {}, "a classifier on a decoder"),
    ],
)
def test_what_is_not_built_is_refused_by_name(name, changes, settings, cause, tmp_path):
    make(tmp_path, name)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(LoadError, match=cause):
        Pooler(tmp_path, **settings)
