"""The task plans on many threads: how busy they keep them, and that they change no bit."""

import pytest
import torch

from benchmarks.task_plans.probe import longest_work
from benchmarks.task_plans.steps import MODELS, STEPS, THREADS, step_loads, those_that_matter
from llm.backends.cpu.library import supported_instruction_sets
from llm.cache.specs import KvState, Window
from llm.ops.attention import AttentionSpec, attention
from llm.ops.linear import linear
from tests.support.kernels import BUILDS
from tests.support.ops import Kernels, randn, random_matrix, whole_texts

PLANNED = [each for each in ("amx", "avx512_bf16", "avx2") if each in supported_instruction_sets()]
TARGET = 0.9

# Where decoding's attention misses the target, with what it does reach. A task smaller than a span
# would take a sum in another order, or read the same keys again.
FEW_SPANS = {
    ("1 stream at 1k", 96): 0.33,
    ("1 stream at 1k", 192): 0.16,
    ("1 stream at 32k", 192): 0.88,
    ("16 streams at 0.5k to 4k", 192): 0.89,
}


@pytest.mark.parametrize("build", PLANNED)
@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("model", MODELS)
def test_ops_that_matter_keep_the_threads_busy_but_for_the_known_misses(model, step, build):
    for threads in THREADS:
        loads = those_that_matter(step_loads(build, 4, model, STEPS[step], threads))
        assert {"qkv", "output", "gate, up", "down"} <= loads.keys()
        for op, load in loads.items():
            least = FEW_SPANS.get((step, threads), TARGET) if op == "attention" else TARGET
            assert load.busy >= least, (op, threads)
            assert load.weight_reads <= (4 if STEPS[step][0].length > 64 else 1), (op, threads)


@pytest.mark.parametrize("build", PLANNED[:1])
def test_the_tasks_add_up_to_the_models_multiplications(build):
    loads = step_loads(build, 16, "8B", STEPS["2,048 tokens from 0"], 192)
    assert loads["qkv"].work == 32 * 2048 * 4096 * 6144
    assert loads["down"].work == (31 * 2048 + 1) * 14336 * 4096
    assert loads["attention"].work == 32 * 32 * 256 * sum(range(2049))


@pytest.mark.parametrize(
    ("threads", "sizes", "longest"),
    [
        (4, (5,), 5),
        (96, (1,) * 128, 2),
        (2, (4, 4, 1, 1), 6),  # The second thread takes the first one's last task.
        (2, (1, 1, 1, 9), 10),
    ],
)
def test_the_simulated_pool_deals_and_steals(threads, sizes, longest):
    assert longest_work("portable", threads, sizes) == longest


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize("bits", [16, 4])
def test_blocks_of_rows_chosen_for_many_threads_change_no_bit(build, bits):
    matrix, x = random_matrix(64, 700), randn(530, 700)
    one, many = (Kernels(build, bits=bits, threads=n).run(linear, x, matrix) for n in (1, 24))
    assert torch.equal(one, many)


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize(("window", "kv_bits"), [(None, 16), (Window(45), 8)])
def test_a_prompt_cut_into_shares_changes_no_bit(build, window, kv_bits):
    state = KvState(kv_heads=2, key_dim=14, value_dim=14, window=window)
    spec, cuts = (
        AttentionSpec(heads=6, state=state, scale=0.3),
        ((301, 43, 1), (1, 130, 1), (2, 1, 1)),
    )
    lengths = list(map(sum, cuts))
    args = (attention, spec, *(randn(sum(lengths), 14 * heads) for heads in (6, 2, 2)))
    whole = Kernels(build, spec, kv_bits=kv_bits).run(*args, chunks=whole_texts(lengths))
    for threads in 1, 3, 40:
        kernels = Kernels(build, spec, kv_bits=kv_bits, threads=threads)
        assert torch.equal(kernels.run_in_steps(*args, cuts=cuts), whole)
