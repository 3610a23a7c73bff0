import random
import tracemalloc

from llm.frontend.request import Chat, Image, Message, RawPrompt, Request
from pool.cluster import prefixes
from pool.cluster.prefixes import PrefixTable, marks_of


def chat(*texts, scope=""):
    messages = tuple(Message("user", text) for text in texts)
    return marks_of(Request(prompts=(Chat(messages),), cache_scope=scope))


def test_the_replica_with_the_longest_prefix_comes_first():
    table = PrefixTable()
    table.note(chat("system", "first"), "a")
    table.note(chat("system", "other"), "b")
    assert list(table.holders(chat("system", "first", "second"))) == [("a",), ("b", "a")]


def test_images_are_told_apart_without_copying_their_files():
    def showing(file):
        images = (Image(url="https://example.com/a.png", file=file),) * 20
        return marks_of(Request(prompts=(Chat((Message("user", "", images=images),)),)))

    first, second = (random.Random(seed).randbytes(1 << 20) for seed in (0, 1))
    tracemalloc.start()
    marks = showing(first)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < len(first)
    assert showing(first) == marks != showing(second)


def test_keys_share_no_prefix():
    table = PrefixTable()
    table.note(chat("same", scope="one"), "a")
    assert not list(table.holders(chat("same", scope="another")))


def test_a_small_share_of_a_prompt_does_not_count():
    table = PrefixTable()
    table.note(chat("system"), "a")
    assert not list(table.holders(chat("system", "long " * 500)))


def test_a_long_document_is_found_under_another_question_with_few_marks():
    def asking(question):
        return marks_of(Request(prompts=(RawPrompt("word " * 200_000 + question),)))

    table = PrefixTable()
    table.note(asking("Why?"), "a")
    assert len(asking("Why?")) < 50
    assert next(table.holders(asking("How?"))) == ("a",)
    assert next(table.holders(asking("Then? " * 50_000))) == ("a",)


def test_the_table_forgets_its_oldest_prefixes(monkeypatch):
    monkeypatch.setattr(prefixes, "_MOST_MARKS", 2)
    table = PrefixTable()
    for text in ("one", "two", "one", "three"):
        table.note(chat(text), "a")
    assert [any(table.holders(chat(text))) for text in ("one", "two", "three")] == [1, 0, 1]


def test_only_the_first_megabytes_of_a_prompt_are_read():
    first, second = (
        marks_of(Request(prompts=(RawPrompt("word " * 1_000_000 + end),))) for end in "ab"
    )
    assert first == second
    assert first[-1].share == 1
