"""The tokens of inputs and pairs, against those that transformers' tokenizer gives."""

from functools import cache
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from llm.frontend.pooling_jobs import PoolingJobs
from llm.frontend.request import Pair, Pooling, RawPrompt, Request
from llm.frontend.text.vocabulary import Vocabulary
from llm.weights.checkpoint import Checkpoint
from llm.weights.pooling_config import PoolingConfig
from tests.support.pooling import MINILM, MODERNBERT, XLM_ROBERTA

CONTEXT = 40
MODELS = [MINILM, MODERNBERT, pytest.param(XLM_ROBERTA, marks=pytest.mark.slow)]
WORDS = st.sampled_from(["cat ", "Übermäßig ", "猫", "3.14", " \n", "x" * 150 + " "])
TEXTS = st.lists(WORDS, max_size=60).map(lambda words: "".join(["A ", *words]))


@cache
def tokenizers_of(model):
    """Ours, and one of transformers' own, whose settings its calls change."""
    checkpoint = Checkpoint(model)
    ours = checkpoint.tokenizer()
    vocabulary = Vocabulary(ours.backend_tokenizer, len(ours), frozenset())
    return vocabulary, AutoTokenizer.from_pretrained(checkpoint.folder)


def job_for(model, prompt, truncate_to=None, **config):
    task = "score" if isinstance(prompt, Pair) else "embed"
    jobs = PoolingJobs(
        PoolingConfig(task=task, has_activation=False, **config),
        tokenizers_of(model)[0],
        max_model_len=CONTEXT,
        output_width=8,
        has_token_types=True,
    )
    [job] = jobs.prepare(Request(prompts=(prompt,)), Pooling(task=task, truncate_to=truncate_to))
    return job


@pytest.mark.parametrize("model", MODELS)
@settings(max_examples=40)
@given(first=TEXTS, second=TEXTS, limit=st.integers(6, CONTEXT))
def test_texts_and_pairs_are_cut_as_transformers_cuts_them(model, first, second, limit):
    theirs, options = tokenizers_of(model)[1], {"truncation": True, "max_length": limit}
    expected = theirs(first, **options).input_ids
    assert job_for(model, RawPrompt(first), limit).prompt.tolist() == expected
    whole = RawPrompt(tuple(theirs(first).input_ids))
    assert job_for(model, whole, limit).prompt.tolist() == expected

    # Where both texts are very long, an odd token may go to the other one.
    first = first[:100]
    expected = theirs(first, second, return_token_type_ids=True, **options)
    job = job_for(model, Pair(query=first, content=second), limit)
    assert job.prompt.tolist() == expected.input_ids
    assert (job.second_start or len(job.prompt)) == expected.token_type_ids.count(0)


@pytest.mark.parametrize("model", MODELS)
def test_a_separator_typed_in_a_pair_stays_text(model):
    theirs = tokenizers_of(model)[1]
    plain, typed = (
        job_for(model, Pair(query=text, content=text)).prompt.tolist()
        for text in ("a b", f"a {theirs.sep_token} {theirs.cls_token} b")
    )
    for token in (theirs.sep_token_id, theirs.cls_token_id):
        assert typed.count(token) == plain.count(token)
    assert len(typed) > len(plain) + 8


def test_the_models_prefix_and_case_apply():
    job = job_for(MODERNBERT, RawPrompt("Paris"), prefix="Query: ", lowers_case=True)
    assert job.prompt.tolist() == tokenizers_of(MODERNBERT)[1]("query: paris").input_ids


def test_a_huge_text_is_tokenized_only_as_far_as_it_is_used():
    pieces, text = tokenizers_of(MINILM)[0].pieces, " " * 5000 + "cat " * 1_000_000
    with mock.patch.object(pieces, "encode", wraps=pieces.encode) as encode:
        assert len(job_for(MINILM, RawPrompt(text), Pooling.WHOLE_CONTEXT).prompt) == CONTEXT
    assert sum(len(call.args[0]) for call in encode.call_args_list) < 50_000
