"""The Triton kernels for quantized weights in the interpreter, against `Quantized.dequantize`."""

import gguf
import numpy as np
import pytest
import torch

from llm.backends.cuda.device import NvidiaCard
from llm.backends.cuda.kernels.quantized import look_up
from llm.backends.cuda.panels import PANEL, PackedLinear
from llm.backends.cuda.quantize import dense_format, to_blocks
from llm.backends.cuda.weights import PackingStore
from llm.backends.device import Device
from llm.backends.tensors.weights import TensorStore
from llm.cache.specs import RecurrentState
from llm.ops.activation import SILU
from llm.ops.linear import linear
from llm.ops.moe import ExpertsSpec, Routing, experts
from llm.weights.checkpoint import Checkpoint
from llm.weights.quantized import Quantized
from tests.support.cards.forms import FORMS, random_weight, stored_matrix
from tests.support.cards.nvidia import Nvidia
from tests.support.cards.ops import OpRig
from tests.support.cards.workload import prompt
from tests.support.logits import open_runner, our_logits
from tests.support.models import make_small

# A sigmoid's exponential may overflow, and the interpreter's NumPy warns of that.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

QUICK = ["Q2_K", "Q3_K", "Q6_K", "IQ4_XS", "zero_points", "fp8", "nvfp4"]


@pytest.fixture
def context():
    return OpRig([RecurrentState(pieces=1, piece_floats=1)]).kernel_context([], 1)


def both_ways(stack, store=None, **options):
    """The matrix as the kernels read it, and dequantized for the definitions."""
    with torch.random.fork_rng():  # For equal biases.
        packed = stored_matrix(stack, store, **options)
    assert isinstance(packed.data, PackedLinear)
    return packed, stored_matrix(stack, TensorStore(Device(), torch.float32), **options)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5 * float(expected.abs().max()))


def quantized(weights, bits):
    return Quantized(dense_format(bits, torch.float32), to_blocks(weights, bits, torch.float32))


@pytest.mark.parametrize(
    "form", [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in FORMS]
)
def test_every_form_is_looked_up_as_its_file_has_it(form):
    weight, tokens = random_weight(form, PANEL + 3, 256), torch.tensor([66, 0, 63, 0, 17, 64])
    found, expected = look_up(stored_matrix([[weight]]), tokens), weight.dequantize()[tokens]
    # A zero point is multiplied by its scale before it is subtracted, which may round.
    slack = 1e-7 * float(expected.abs().max()) if form == "unsigned_8" else 0
    torch.testing.assert_close(found, expected, rtol=0, atol=slack)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_takes_the_memory_that_its_file_does(form):
    weight = random_weight(form, PANEL, 2048)
    [section] = stored_matrix([[weight]]).data.sections
    assert section.words.nbytes == weight.blocks.nbytes


def test_a_reordered_table_is_looked_up_in_the_inputs_order():
    weight, tokens = random_weight("Q4_0", 5, 96, is_reordered=True), torch.tensor([4, 1])
    assert torch.equal(look_up(stored_matrix([[weight]]), tokens), weight.dequantize()[tokens])


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 20, 257])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_multiplies(context, form, rows):
    packed, dense = both_ways([[random_weight(form, PANEL + 3, 768)]])
    x = torch.randn(rows, 768)
    assert_close(linear(context, x, packed), linear.definition(context, x, dense))


@pytest.mark.parametrize(
    ("rows", "adds"),
    [
        (1, False),
        (3, True),
        (257, True),
        *(pytest.param(rows, False, marks=pytest.mark.slow) for rows in (65, 257)),
    ],
)
def test_parts_may_differ_in_format_and_order(context, rows, adds, monkeypatch):
    # The load and the scratch memory each take several pieces, and the depth ends within a step.
    monkeypatch.setattr("llm.backends.cuda.weights.WEIGHTS_AT_ONCE", 9000)
    monkeypatch.setattr("llm.backends.tensors.weights.WEIGHTS_AT_ONCE", 9000)
    monkeypatch.setattr("llm.backends.cuda.kernels.quantized._SCRATCH_BYTES", 1)
    inputs = 544 if rows == 3 else 288
    parts = [
        random_weight("Q4_0", 40, inputs),
        random_weight("Q4_0", 30, inputs),
        random_weight("Q4_0", 3, inputs, is_reordered=True),
        torch.randn(5, inputs) / 16,
    ]
    packed, dense = both_ways([parts], has_bias=True)
    assert [section.width for section in packed.data.sections] == [70, 3, 5]
    x = torch.randn(rows, inputs + 3)[:, 3:]
    onto, scale = (torch.randn(rows, 78), 0.7) if adds else (None, 1.0)
    expected = linear.definition(context, x, dense, onto, scale)
    assert_close(linear(context, x, packed, onto, scale), expected)


@pytest.mark.parametrize(
    ("tokens", "is_reordered"), [(1, True), pytest.param(18, False, marks=pytest.mark.slow)]
)
def test_experts_replay_from_a_graph(context, tokens, is_reordered, monkeypatch):
    def stacks(forms, outputs, inputs, **options):
        stack = [[random_weight(x, outputs, inputs, is_reordered) for x in forms] for _ in range(8)]
        return both_ways(stack, PackingStore(NvidiaCard(), torch.float32), has_bias=True, **options)

    card = Nvidia().install(monkeypatch)
    monkeypatch.setattr("llm.backends.cuda.weights.WEIGHTS_AT_ONCE", 30000)
    ups, downs = (
        stacks(["MXFP4", "Q5_1"], 32, 96 if tokens == 1 else 544, is_gated=True),
        stacks(["Q8_0"], 70, 32),
    )
    packed, dense = (
        ExpertsSpec(up=up, down=down, activation=SILU, weighs_inputs=is_reordered)
        for up, down in zip(ups, downs, strict=True)
    )
    x = torch.zeros(tokens, packed.up.inputs)
    routing = Routing(torch.zeros(tokens, 2, dtype=torch.long), torch.rand(tokens, 2))
    arguments = card.holding(x), Routing(*map(card.holding, routing))
    with card.capture() as graph:
        found = experts(context, *arguments, packed)
    x.normal_()
    routing.experts[:, 0], routing.experts[:, 1] = 7, torch.arange(tokens) % 2 + 2
    graph.replay()
    assert_close(found.cpu(), experts.definition(context, x, routing, dense))


def test_precise_matrices_and_experts_of_different_formats_are_dequantized():
    store = PackingStore(Device(), torch.float32, 4)
    first, second = random_weight("Q4_0", 3, 32), random_weight("Q8_0", 3, 32)
    precise = stored_matrix([[first]], store, role="precise")
    assert torch.equal(precise.data.weight, first.dequantize())
    assert not store.dequantized
    uneven = stored_matrix([[first], [second]], store)
    assert torch.equal(uneven.data.weight, torch.cat([first.dequantize(), second.dequantize()]))
    assert (store.kept, store.dequantized) == (set(), {"Q4_0", "Q8_0"})


@pytest.mark.parametrize(
    ("form", "role", "kept"),
    [
        (None, "plain", "int4"),
        (None, "vocabulary", "int8"),
        ("F16", "plain", "int4"),
        ("fp8", "plain", "int4"),
        ("Q8_0", "plain", "Q8_0"),
    ],
)
def test_only_floats_are_quantized_at_load(form, role, kept):
    store = PackingStore(Device(), torch.float32, 4)
    weight = random_weight(form or "F16", 3, 256)
    table = stored_matrix([[weight if form else weight.dequantize()]], store, role=role)
    assert store.kept == {kept}
    expected = weight if kept == form else quantized(weight.dequantize(), int(kept[-1]))
    assert torch.equal(look_up(table, torch.arange(3)), expected.dequantize())


@pytest.mark.parametrize(("bits", "theirs"), [(8, "Q8_0"), (4, "Q4_0")])
def test_quantizing_loses_less_than_llama_cpp_in_as_many_bytes(bits, theirs):
    weights = torch.distributions.StudentT(5).sample((64, 512)).bfloat16() / 64
    weights[0] = 0
    kind = gguf.GGMLQuantizationType[theirs]
    ours, blocks = quantized(weights, bits), gguf.quantize(weights.float().numpy(), kind)
    their_error = (torch.from_numpy(gguf.dequantize(blocks, kind)) - weights).norm()
    assert (ours.dequantize() - weights).norm() < their_error
    assert ours.blocks.nbytes == blocks.nbytes
    assert not ours.dequantize()[0].any()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "head_dim": 16}
    config = {"num_local_experts": 2, "num_hidden_layers": 1, "tie_word_embeddings": True}
    return make_small(tmp_path_factory.mktemp("model"), "mixtral", **shape, **config)


def store_quantized(monkeypatch):
    """Checkpoints then read as if their files held what `--quantization int4` makes."""
    read = Checkpoint.read

    def read_quantized(self, name):
        weight = read(self, name)
        if weight.ndim == 1 or name.endswith("gate.weight"):
            return weight
        return quantized(weight, 8 if "embed" in name or "lm_head" in name else 4)

    monkeypatch.setattr(Checkpoint, "read", read_quantized)


def test_a_model_gives_the_logits_of_its_dequantized_weights(model, monkeypatch):
    tokens, ends = prompt(3), [2, 3]
    found = our_logits(model, "cuda", tokens, ends, quantization="int4")
    store_quantized(monkeypatch)
    np.testing.assert_allclose(found, our_logits(model, torch.float32, tokens, ends), atol=1e-4)


@pytest.mark.parametrize(
    ("backend", "description"),
    [
        ("cuda", "cuda, float32, int4 and int8 weights, in Triton's interpreter"),
        ("hpu", "hpu, float32, weights dequantized from int4 and int8"),
    ],
)
def test_a_back_end_says_how_it_holds_the_weights(model, backend, description, monkeypatch, caplog):
    store_quantized(monkeypatch)
    assert open_runner(model, backend, 32).backend.description == description
    said = "int4 and int8 weights quantized: dequantized, they take 0.1 MiB" in caplog.text
    assert said == (backend == "hpu")
