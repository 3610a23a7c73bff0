from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llm.backends.cpu.backend import CpuBackend
from llm.runner.graphs.buckets import ALL_LOGITS, Bucket
from llm.runner.graphs.policy import NewTokensPolicy, RaggedPolicy, StaticPolicy, StepLimits
from llm.step import Chunk, StepPlan
from tests.support.engine import Harness, job, random_prompt


def limits(step=2048, decode=64, capture=2048, context=16384, pages=8192):
    return StepLimits(
        step_tokens=step,
        decode_tokens=decode,
        capture_tokens=capture,
        max_model_len=context,
        pages=pages,
    )


def batches(policy, chunks):
    return policy.batches(StepPlan(list(chunks), []))


def replayed_tokens(policy, *chunks):
    [batch] = batches(policy, chunks)
    return None if batch.bypasses else batch.bucket.tokens


@pytest.mark.parametrize(
    ("is_prompt", "rows", "query", "context_pages", "replays"),
    [
        (True, 1, 2048, 0, True),
        (True, 1, 1024, 8, True),
        (True, 1, 1024, 9, False),
        (True, 1, 128, 16, False),
        (True, 2, 512, 8, True),
        (False, 64, 1, 4096, True),
    ],
)
def test_the_rule_of_vllm_gaudi(is_prompt, rows, query, context_pages, replays):
    policy = RaggedPolicy(limits(), page_tokens=128)
    start = context_pages // rows * 128
    chunks = [Chunk(row, start, query, 1, is_prompt) for row in range(rows)]
    assert replayed_tokens(policy, *chunks) == (rows * query if replays else None)
    static = StaticPolicy(limits())
    assert {batch.bypasses for batch in batches(static, chunks)} == {not replays}


def test_padding_counts_and_the_context_of_decoding_rows_does_not():
    policy = RaggedPolicy(limits(decode=8, capture=256))
    assert replayed_tokens(policy, Chunk(0, 128, 128, True, True)) == 128
    assert replayed_tokens(policy, Chunk(0, 129, 65, True, True)) is None
    mixed = Chunk(0, 5000, 1, True, False), Chunk(1, 128, 127, True, True)
    assert replayed_tokens(policy, *mixed) == 128


@pytest.mark.parametrize(
    ("chunks", "replayed"),
    [
        ([Chunk(0, 2048, 20, 1, True)], 32),
        ([Chunk(0, 16000, 512, 1, True)], 512),
        ([Chunk(0, 0, 513, 1, True)], None),
        ([Chunk(0, 9, 1, 1, False), Chunk(1, 0, 512, 1, True)], None),
        ([Chunk(row, 9000, 1, 1, False) for row in range(600)], 768),
    ],
)
def test_the_rule_of_lightllm_counts_padded_new_tokens_only(chunks, replayed):
    assert replayed_tokens(NewTokensPolicy(limits(decode=600, capture=512)), *chunks) == replayed


@pytest.mark.parametrize(
    ("streams", "prompt_tokens", "logits"),
    [(0, 500, 16), (15, 400, 16), (16, 400, 64), (255, 9, 256), (256, 9, ALL_LOGITS)],
)
def test_a_prompts_graph_has_few_more_logits_than_it_needs(streams, prompt_tokens, logits):
    chunks = [Chunk(row, 9, 1, 1, False) for row in range(streams)]
    chunks.append(Chunk(streams, 0, prompt_tokens, 1, True))
    [batch] = batches(NewTokensPolicy(limits(decode=257)), chunks)
    assert batch.bucket.logits == logits


def test_static_shapes_give_each_prompt_a_batch_and_each_drafted_token_a_row():
    policy = StaticPolicy(limits(decode=12, capture=512, context=4096, pages=128))
    decoding = [Chunk(0, 31, 3, 3, False), Chunk(1, 4000, 1, 1, False)]
    found = batches(policy, [*decoding, Chunk(2, 0, 130, 1, True), Chunk(3, 257, 9, 1, True)])
    assert [(each.bucket, each.first_logit, each.bypasses) for each in found] == [
        (Bucket(4, 8), 0, False),
        (Bucket(1, 128), 3, False),
        (Bucket(192, 0, True), 4, False),
        (Bucket(32, 16, True), 5, True),
    ]


@given(st.integers(1, 5000), st.integers(1, 300), st.integers(0, 9000), st.data())
def test_warm_up_covers_every_bucket_that_is_chosen(budget, rows, limit, data):
    length, pages = data.draw(st.integers(2, 9000)), data.draw(st.integers(1, 900))
    starts = data.draw(st.lists(st.integers(0, length - 1), min_size=1, max_size=min(rows, budget)))
    decoding = [Chunk(row, start, 1, 1, False) for row, start in enumerate(starts)]
    prompt = [Chunk(0, starts[0], data.draw(st.integers(1, min(budget, length - starts[0]))), 1, 1)]
    policies = [
        RaggedPolicy(limits(budget, rows, limit)),
        NewTokensPolicy(limits(budget, rows, limit)),
        StaticPolicy(limits(budget, rows, limit, length, pages)),
    ]
    for policy, chunks in product(policies, [decoding, prompt]):
        for batch in batches(policy, chunks):
            assert batch.bucket in policy.buckets()
            assert batch.bucket.tokens >= sum(chunk.length for chunk in batch.chunks)
            assert batch.bucket.logits >= sum(chunk.logits for chunk in batch.chunks)
            assert batch.bypasses or policy.may_replay(batch.bucket)
            if chunks is decoding:
                assert not batch.bypasses
            else:
                assert batch.bypasses or batch.bucket.tokens <= limit


def test_a_short_chunk_on_a_long_cached_context_bypasses(tiny):
    prompt = random_prompt(256)
    with Harness(tiny, max_graph_capture_tokens=256) as harness:
        graph_bytes = harness.engine.stats().graph_bytes
        harness.run(job(prompt))
        assert harness.steps("prefill") == {"replay": 1, "bypass": 0, "eager": 0}
        [result] = harness.run(job([*prompt, 7, 8, 9]))
        assert result.usage.cached_tokens == 256
        assert harness.steps("prefill") == {"replay": 1, "bypass": 1, "eager": 0}
        harness.run(job([7, 8, 9]))
        assert harness.steps("prefill") == {"replay": 2, "bypass": 1, "eager": 0}
        assert harness.steps("decode") == {"replay": 21, "bypass": 0, "eager": 0}
        assert harness.engine.stats().graph_bytes == graph_bytes
    with Harness(tiny) as unlimited:
        assert unlimited.engine.stats().graph_bytes > 4 * graph_bytes


def test_a_replay_is_one_call_and_runs_no_decoder_code(tiny, monkeypatch):
    with Harness(tiny) as harness:
        pool, counts = harness.backend._pool, []
        run_calls = pool._run_calls
        monkeypatch.setattr(pool, "_run_calls", lambda *a: (counts.append(a[2]), run_calls(*a)))
        monkeypatch.setattr("llm.layers.decoder.Decoder.forward", None)
        harness.run(job([5, 6], max_tokens=3))
    graph, sampler = counts[0], 1
    assert graph > 10
    assert counts == [graph, sampler] * 3


def test_a_failed_capture_runs_eagerly(tiny, monkeypatch, caplog):
    capture = CpuBackend.capture

    def capture_small(self, bucket):
        if bucket.tokens == 64:
            raise MemoryError("no room")
        return capture(self, bucket)

    monkeypatch.setattr(CpuBackend, "capture", capture_small)
    with Harness(tiny) as harness:
        [result] = harness.run(job(random_prompt(60)))
        assert harness.steps("prefill") == {"replay": 0, "bypass": 0, "eager": 1}
        assert harness.steps("decode")["replay"] == len(result.tokens) - 1
    assert "No graph for 64 tokens" in caplog.text
