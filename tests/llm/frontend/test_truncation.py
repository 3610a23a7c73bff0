from itertools import pairwise

import pytest

from llm.errors import RequestError
from llm.frontend.generation_config import GenerationDefaults
from llm.frontend.images.messages import MARK, with_marks
from llm.frontend.job_factory import JobFactory
from llm.frontend.request import Chat, Image, Message, Request, ToolCall
from llm.frontend.text.prompt import ChatEncoder
from llm.frontend.text.vocabulary import Vocabulary
from llm.frontend.truncation import encode_truncated
from llm.weights.tokenizer import load_tokenizer
from tests.support.models import SMOL, SMOL_VOCAB, folder_of

CONTEXT = 2048
OPENING = (Message("system", "Be brief."), Message("developer", "Be kind."))


@pytest.fixture(scope="module")
def jobs():
    renderer = load_tokenizer(folder_of(SMOL))
    vocabulary = Vocabulary(renderer.backend_tokenizer, SMOL_VOCAB, frozenset({2}))
    defaults = GenerationDefaults(temperature=1, top_p=1, top_k=0, min_p=0, repetition_penalty=1)
    return JobFactory(ChatEncoder(renderer), vocabulary, defaults, CONTEXT)


def history(turns):
    pairs = (
        (Message("user", f"Question {i}?"), Message("assistant", f"Answer {i}."))
        for i in range(turns)
    )
    return (*OPENING, *(message for pair in pairs for message in pair), Message("user", "Last?"))


def job_of(jobs, messages, truncates=True, **fields):
    [pending] = jobs.prepare(Request(prompts=(Chat(messages, truncates=truncates),), **fields))
    return pending.job


def text_of(jobs, job):
    return jobs.vocabulary.tokenizer.decode(job.prompt.tolist(), skip_special_tokens=False)


def kept_of(messages, limit):
    """Counts a token for each character, and gives it the number of its message."""
    numbers = {id(message): number for number, message in enumerate(messages)}

    def encode(chat):
        return [numbers[id(message)] for message in chat.messages for _ in message.content]

    return sorted(set(encode_truncated(Chat(messages), encode, limit)))


@pytest.mark.parametrize("image_tokens", [256, 1024, 4096])
def test_short_turns_with_images_keep_half_of_a_large_context(image_tokens):
    turn = (Message("user", "This?", images=(Image(url=""),)), Message("assistant", "A cat."))

    def encode(chat):
        return range(sum(8 + image_tokens * len(MARK.findall(x.content)) for x in chat.messages))

    chat, limit = with_marks(Chat(turn * 300)), 60_000
    assert limit / 2 - image_tokens < len(encode_truncated(chat, encode, limit)) <= limit


def test_a_chat_that_fits_is_unchanged(jobs):
    truncated, plain = (job_of(jobs, history(60), truncates) for truncates in (True, False))
    assert truncated.prompt.tolist() == plain.prompt.tolist()


def test_the_oldest_whole_turns_go_and_the_reply_has_room(jobs):
    with pytest.raises(RequestError, match="maximum context length"):
        job_of(jobs, history(300), truncates=False)
    job = job_of(jobs, history(300))
    text = text_of(jobs, job)
    assert "Be brief." in text
    assert "Be kind.<|im_end|>\n<|im_start|>user\nQuestion 2" in text
    assert "Answer 299.<|im_end|>\n<|im_start|>user\nLast?" in text
    assert CONTEXT // 4 <= job.max_tokens < CONTEXT // 2


def test_a_short_reply_leaves_more_of_the_history(jobs):
    job = job_of(jobs, history(300), max_tokens=10)
    assert job.max_tokens == 10
    assert len(job.prompt) > CONTEXT * 3 // 4


def test_counting_tokens_truncates_as_generating_does(jobs):
    counted, generated = job_of(jobs, history(300), max_tokens=0), job_of(jobs, history(300))
    assert counted.prompt.tolist() == generated.prompt.tolist()


def test_most_requests_of_a_growing_chat_extend_the_one_before(jobs):
    texts = [text_of(jobs, job_of(jobs, history(turns))) for turns in range(300, 330)]
    extending = sum(new.startswith(old.partition("Last?")[0]) for old, new in pairwise(texts))
    assert extending >= 22


def test_thousands_of_turns_take_a_few_small_renders():
    sizes = []

    def encode(chat):
        sizes.append(len(chat.messages))
        return [0] * 10 * len(chat.messages)

    assert 1500 < len(encode_truncated(Chat(history(20_000)), encode, 2000)) <= 2000
    assert len(sizes) <= 7
    assert max(sizes) < 1000


@pytest.mark.parametrize("words", [3000, 3_000_000])
def test_one_huge_turn_goes_if_it_is_old_and_is_refused_if_it_is_the_newest(jobs, words):
    huge, small = Message("user", "word " * words), Message("user", "Hi")
    assert text_of(jobs, job_of(jobs, (huge, small))) == text_of(jobs, job_of(jobs, (small,)))
    with pytest.raises(RequestError) as refusal:
        job_of(jobs, (small, huge))
    assert refusal.value.code == "context_length_exceeded"


def test_the_newest_turn_may_take_the_room_of_the_reply(jobs):
    job = job_of(jobs, (*history(3), Message("user", "word " * 1900)))
    assert "Last?" not in text_of(jobs, job)
    assert 0 < job.max_tokens < CONTEXT // 4


@pytest.mark.parametrize("result_id", ["a", None])
def test_a_call_is_never_parted_from_its_result(result_id):
    text = "x" * 100
    messages = (
        Message("user", text),
        Message("assistant", text, tool_calls=(ToolCall("a", "f", "{}"),)),
        Message("user", text),
        Message("tool", text, tool_call_id=result_id),
        Message("user", text),
    )
    assert kept_of(messages, 499) == [4]


def test_instructions_in_mid_conversation_stay_with_the_turn_that_follows():
    roles = ("system", "user", "assistant", "developer", "user")
    assert kept_of(tuple(Message(role, "x" * 100) for role in roles), 499) == [0, 3, 4]
