import pytest
from tokenizers import AddedToken, Tokenizer

from llm.errors import RequestError
from llm.frontend.infill import InfillEncoder
from llm.frontend.request import Infill, SourceFile
from llm.frontend.text.pieces import TooManyTokensError
from llm.frontend.text.vocabulary import Vocabulary
from llm.weights.tokenizer import load_tokenizer
from tests.llm.frontend.text.test_vocabularies import write_sentencepiece
from tests.support.models import GRANITE, SMOL, folder_of

DEEPSEEK = [f"<\uff5cfim▁{part}\uff5c>" for part in ("begin", "hole", "end")]
FILES = (SourceFile("a.py", "A = 1\n"), SourceFile("b.py", "B = 2"))


class Coder:
    def __init__(self, tokenizer, markers=()):
        tokenizer.add_tokens([AddedToken(each, normalized=False) for each in markers])
        self.tokenizer = tokenizer
        self.encoder = InfillEncoder(Vocabulary(tokenizer, tokenizer.get_vocab_size(), frozenset()))

    def tokens(self, prefix="P", suffix="S", limit=1000, **fields):
        return self.encoder.encode(Infill(prefix=prefix, suffix=suffix, **fields), limit).tolist()

    def text(self, *arguments, **fields):
        return self.tokenizer.decode(self.tokens(*arguments, **fields), skip_special_tokens=False)


def tokenizer_of(model):
    return Tokenizer.from_file(str(folder_of(model) / "tokenizer.json"))


@pytest.fixture(scope="module")
def granite():
    return Coder(tokenizer_of(GRANITE))


@pytest.mark.parametrize(
    "layout",
    [
        "<fim_prefix> P <fim_suffix> S <fim_middle>",
        "{} P {} S {}".format(*DEEPSEEK),
        "<|code_prefix|> P <|code_suffix|> S <|code_middle|>",
        "[SUFFIX] S [PREFIX] P",
        "<[fim-suffix]> S <[fim-prefix]> P <[fim-middle]>",
    ],
)
def test_each_family_has_its_own_layout(layout):
    parts = layout.split()
    coder = Coder(tokenizer_of(SMOL), parts[::2])
    assert list(map(coder.tokenizer.id_to_token, coder.tokens())) == parts
    assert set(coder.tokens()[::2]) <= coder.encoder.end_tokens


def test_sentencepiece_gets_its_bos_and_no_space_before_the_suffix(tmp_path):
    tokenizer = load_tokenizer(write_sentencepiece(tmp_path)).backend_tokenizer
    coder = Coder(tokenizer, ["▁<PRE>", "▁<SUF>", "▁<MID>", "▁<EOT>"])
    pieces = map(tokenizer.id_to_token, coder.tokens("the cat", "end"))
    assert "".join(pieces) == "<s>▁<PRE>▁the▁cat▁<SUF>end▁<MID>"
    assert coder.tokens(add_special_tokens=False) == coder.tokens()[1:]
    assert tokenizer.token_to_id("▁<EOT>") in coder.encoder.end_tokens


def test_the_tokens_are_those_of_the_prompt_written_out(granite):
    prefix, suffix = "def f(x):\n    return ", "\n\n  \nprint(f('é'))\n"
    written = f"<|fim_prefix|>{prefix}<|fim_suffix|>{suffix}<|fim_middle|>"
    assert granite.tokens(prefix, suffix) == granite.tokenizer.encode(written).ids


def test_other_files_come_first(granite):
    assert granite.text(files=FILES) == (
        "<|reponame|>project\n<|filename|>a.py\nA = 1\n<|filename|>b.py\nB = 2\n"
        "<|filename|>current\n<|fim_prefix|>P<|fim_suffix|>S<|fim_middle|>"
    )


@pytest.mark.parametrize("marker", ["<|fim_middle|>", "<|end_of_text|>", "<|filename|>"])
def test_a_markers_text_in_the_code_stays_text(granite, marker):
    token = granite.tokenizer.token_to_id(marker)
    typed = {"prefix": marker, "suffix": marker, "files": (SourceFile(marker, marker),)}
    assert granite.tokens(**typed).count(token) == granite.tokens(files=FILES[:1]).count(token)
    assert granite.text(**typed).count(marker) == granite.text(files=FILES[:1]).count(marker) + 4


def test_the_oldest_files_go_first_and_then_the_code_far_from_the_gap(granite):
    limit = len(granite.tokens(files=FILES))
    assert "a.py" in granite.text(limit=limit, files=FILES, truncates=True)
    assert granite.text(limit=limit - 1, files=FILES, truncates=True) == granite.text(
        files=FILES[1:]
    )
    before, after = " old" * 100_000 + " near", " next" + " far" * 100_000
    assert granite.text(before, after, limit=11, files=FILES, truncates=True) == (
        "<|fim_prefix|> old old old old old near<|fim_suffix|> next far<|fim_middle|>"
    )


@pytest.mark.parametrize("field", ["prefix", "suffix", "files"])
def test_tokenizing_stops_past_the_most_tokens(granite, field):
    long = (SourceFile("a.py", "1 " * 100),) * 1000 if field == "files" else "1 " * 100_000
    infill = Infill(**{"prefix": "P", "suffix": "S", field: long})
    with pytest.raises(TooManyTokensError):
        granite.encoder.encode(infill, limit=1000, most=4000)


def test_a_model_without_the_tokens_says_so():
    with pytest.raises(RequestError, match="no fill-in-the-middle tokens"):
        Coder(tokenizer_of(SMOL)).tokens()
