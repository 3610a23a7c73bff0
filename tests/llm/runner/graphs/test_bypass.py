from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llm.backends.cpu.backend import CpuBackend
from llm.runner.graphs.buckets import Bucket, BucketSizes
from llm.runner.graphs.policy import RaggedPolicy, StaticPolicy
from llm.step import Chunk
from tests.support.engine import Harness, job, random_prompt


def replayed_tokens(policy, *chunks):
    [part] = policy.passes(list(chunks))
    return None if part.bypasses else part.bucket.tokens


@pytest.mark.parametrize(
    ("is_prompt", "rows", "query", "context_blocks", "replays"),
    [
        (True, 1, 2048, 0, True),
        (True, 1, 1024, 8, True),
        (True, 1, 1024, 9, False),
        (True, 1, 128, 16, False),
        (True, 2, 512, 8, True),
        (False, 64, 1, 4096, True),
    ],
)
def test_the_rule_of_vllm_gaudi(is_prompt, rows, query, context_blocks, replays):
    policy = RaggedPolicy(BucketSizes(1, 2048), 64, max_capture_tokens=2048, block_tokens=128)
    start = context_blocks // rows * 128
    chunks = [Chunk(row, start, query, 1, is_prompt) for row in range(rows)]
    assert replayed_tokens(policy, *chunks) == (rows * query if replays else None)
    static = StaticPolicy(2048, 64, 2048, max_model_len=16384, max_blocks=8192)
    assert {part.bypasses for part in static.passes(chunks)} == {not replays}


def test_padding_counts_and_the_context_of_decoding_rows_does_not():
    policy = RaggedPolicy(BucketSizes(1, 2048), max_decode_tokens=8, max_capture_tokens=256)
    assert replayed_tokens(policy, Chunk(0, 128, 128, True, True)) == 128
    assert replayed_tokens(policy, Chunk(0, 129, 65, True, True)) is None
    mixed = Chunk(0, 5000, 1, True, False), Chunk(1, 128, 127, True, True)
    assert replayed_tokens(policy, *mixed) == 128


def test_static_shapes_give_each_prompt_a_pass_and_each_drafted_token_a_row():
    policy = StaticPolicy(2048, 12, 512, max_model_len=4096, max_blocks=128)
    decoding = [Chunk(0, 31, 3, 3, False), Chunk(1, 4000, 1, 1, False)]
    passes = policy.passes([*decoding, Chunk(2, 0, 130, 1, True), Chunk(3, 257, 9, 1, True)])
    assert [part[1:] for part in passes] == [
        (Bucket(4, 8), 0, False),
        (Bucket(1, 128), 3, False),
        (Bucket(192, 0, True), 4, False),
        (Bucket(32, 16, True), 5, True),
    ]


@given(st.integers(1, 5000), st.integers(1, 300), st.integers(0, 9000), st.data())
def test_warm_up_covers_every_bucket_that_is_chosen(budget, rows, limit, data):
    length, blocks = data.draw(st.integers(2, 9000)), data.draw(st.integers(1, 900))
    starts = data.draw(st.lists(st.integers(0, length - 1), min_size=1, max_size=min(rows, budget)))
    decoding = [Chunk(row, start, 1, 1, False) for row, start in enumerate(starts)]
    prompt = [Chunk(0, starts[0], data.draw(st.integers(1, min(budget, length - starts[0]))), 1, 1)]
    policies = [
        RaggedPolicy(BucketSizes(1, budget, has_half_steps=True), rows, limit),
        StaticPolicy(budget, rows, limit, length, blocks),
    ]
    for policy, chunks in product(policies, [decoding, prompt]):
        for part in policy.passes(chunks):
            assert part.bucket in policy.buckets()
            assert part.bucket.tokens >= sum(chunk.length for chunk in part.chunks)
            assert part.bypasses or policy.may_replay(part.bucket)
            if chunks is decoding:
                assert not part.bypasses
            else:
                assert part.bypasses or part.bucket.tokens <= limit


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
        team, counts = harness.backend._team, []
        run_ops = team._run_ops
        monkeypatch.setattr(team, "_run_ops", lambda *a: (counts.append(a[2]), run_ops(*a)))
        monkeypatch.setattr("llm.backends.cpu.backend.forward", None)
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
