import pytest

from tests.support.models import SMOL
from tests.support.schemas import an_object, as_format
from tests.support.server import Server, user

LINE = "The quick brown fox jumps over the lazy dog near the old mill."
REPEAT = {"messages": user(f"Repeat three times: {LINE}\n{LINE}"), "max_tokens": 50}


@pytest.fixture(scope="module")
def plain():
    with Server(SMOL, "--speculation", "off") as server:
        yield server
        assert server.metric("spec_decode_num_draft_tokens_total") == 0


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"temperature": 0.7, "seed": 1, "n": 3},
        {"logprobs": True, "top_logprobs": 2, "presence_penalty": 0.1},
        {"stop": "lazy dog"},
        {"response_format": as_format(an_object(first={"const": LINE}, second={"const": LINE}))},
    ],
    ids=["greedy", "sampled", "logprobs", "stop", "schema"],
)
@pytest.mark.cpu_backend
def test_speculation_changes_no_answer(smol, plain, stream, fields):
    accepted = smol.metric("spec_decode_num_accepted_tokens_total")
    assert (
        smol.ask(stream, **REPEAT, **fields).choices
        == plain.ask(stream, **REPEAT, **fields).choices
    )
    assert smol.metric("spec_decode_num_accepted_tokens_total") > accepted


@pytest.mark.slow
@pytest.mark.cpu_backend
def test_a_draft_model_changes_no_answer(plain):
    story = {"messages": user("Tell a story about a lighthouse."), "max_tokens": 40}
    schema = as_format(an_object(title={"type": "string"}, year={"type": "integer"}))
    with Server(SMOL, "--draft-model", SMOL, "--draft-quantization", "int4") as drafting:
        for fields in (
            {"response_format": schema},
            {"temperature": 0.7, "seed": 1, "n": 3},
            {"logprobs": True, "top_logprobs": 2, "repetition_penalty": 1.1},
        ):
            answers = [server.ask(True, **story, **fields).choices for server in (drafting, plain)]
            assert answers[0] == answers[1]
        assert drafting.metric("spec_decode_num_accepted_tokens_total") > 10
