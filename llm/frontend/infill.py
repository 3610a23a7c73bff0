"""Fill-in-the-middle: lays out the code around a gap with the model's own marker tokens."""

from array import array
from dataclasses import dataclass
from itertools import chain

from llm.errors import RequestError
from llm.frontend.request import Infill, SourceFile
from llm.frontend.text.pieces import PieceEncoder, TokenIds, TooManyTokensError
from llm.frontend.text.vocabulary import Vocabulary, without_added_tokens


@dataclass(frozen=True, kw_only=True)
class _Markers:
    prefix: str
    suffix: str
    middle: str | None  # Without it, the reply follows the prefix directly.
    is_suffix_first: bool = False


_FAMILIES = (
    # Qwen, Granite 4 and CodeGemma.
    _Markers(prefix="<|fim_prefix|>", suffix="<|fim_suffix|>", middle="<|fim_middle|>"),
    # StarCoder and Granite 3.
    _Markers(prefix="<fim_prefix>", suffix="<fim_suffix>", middle="<fim_middle>"),
    # SantaCoder.
    _Markers(prefix="<fim-prefix>", suffix="<fim-suffix>", middle="<fim-middle>"),
    # DeepSeek, whose bars are full-width.
    _Markers(
        prefix="<\uff5cfim▁begin\uff5c>",
        suffix="<\uff5cfim▁hole\uff5c>",
        middle="<\uff5cfim▁end\uff5c>",
    ),
    # CodeLlama.
    _Markers(prefix="▁<PRE>", suffix="▁<SUF>", middle="▁<MID>"),
    # GLM.
    _Markers(prefix="<|code_prefix|>", suffix="<|code_suffix|>", middle="<|code_middle|>"),
    # Codestral.
    _Markers(prefix="[PREFIX]", suffix="[SUFFIX]", middle=None, is_suffix_first=True),
    # Seed-Coder.
    _Markers(
        prefix="<[fim-prefix]>",
        suffix="<[fim-suffix]>",
        middle="<[fim-middle]>",
        is_suffix_first=True,
    ),
)
_REPOSITORY = ("<|repo_name|>", "<|reponame|>", "<repo_name>", "<reponame>")
_FILE = ("<|file_sep|>", "<|file_separator|>", "<file_sep>", "<|filename|>", "<filename>")
# A chat model's own end tokens often lack the one that ended the middle in its training.
_ENDS = (
    *("<|endoftext|>", "<|end_of_text|>", "<eos>", "▁<EOT>", "<[end▁of▁sentence]>"),
    *("<\uff5cend▁of▁sentence\uff5c>", "<|fim_pad|>", "<fim_pad>", "<fim-pad>"),
)
# Code has far fewer, so text beyond this cannot fit and is not worth tokenizing.
_MOST_CHARACTERS_A_TOKEN = 32
# No token joins this character to the text after it.
_ANCHOR = "☺"


class InfillEncoder:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._text = _TextEncoder(vocabulary)
        self._markers = next((each for each in _FAMILIES if self._has(each)), None)
        self._repository = self._tokens(*_REPOSITORY)[:1]
        self._file = self._tokens(*_FILE)[:1]
        own = chain(*((each.prefix, each.suffix, each.middle) for each in _FAMILIES))
        self.end_tokens = frozenset(self._tokens(*own, *_REPOSITORY, *_FILE, *_ENDS))

    def encode(self, infill: Infill, limit: int, most: int | None = None) -> TokenIds:
        """Encodes the prompt. If it `truncates`, it is cut to `limit` tokens.

        Otherwise it raises `TooManyTokensError` once it has over `most` and more text to go.
        """
        if not (markers := self._markers):
            raise RequestError(
                "This model has no fill-in-the-middle tokens, so it cannot use the text after "
                "the gap. Use a model that was trained on code with them.",
                infill.param,
                "unsupported_parameter",
            )
        start = self._vocabulary.pieces.start_tokens if infill.add_special_tokens else array("i")
        if infill.truncates:
            room = max(0, limit - len(start) - 3)
            prefix, suffix = self._around_gap(infill, room)
            files = self._files(infill.files, room=room - len(prefix) - len(suffix))
        else:
            prefix = self._text.opening(infill.prefix, most)
            suffix = self._text.following(infill.suffix, most)
            files = self._files(infill.files, most=most)
        prefix = self._tokens(markers.prefix) + prefix
        suffix = self._tokens(markers.suffix) + suffix
        code = suffix + prefix if markers.is_suffix_first else prefix + suffix
        return start + files + code + self._tokens(markers.middle)

    def _around_gap(self, infill: Infill, room: int) -> tuple[TokenIds, TokenIds]:
        """Keeps what is nearest to the gap. If both sides are long, the suffix gets a quarter."""
        characters = room * _MOST_CHARACTERS_A_TOKEN
        prefix = self._text.opening(infill.prefix[max(0, len(infill.prefix) - characters) :])
        suffix = self._text.following(infill.suffix[:characters])
        suffix = suffix[: max(room // 4, room - len(prefix))]
        return prefix[max(0, len(prefix) + len(suffix) - room) :], suffix

    def _files(
        self, files: tuple[SourceFile, ...], room: int | None = None, most: int | None = None
    ) -> TokenIds:
        """Lays out the last files that fit, as in a repository that ends with the edited file."""
        head = self._repository and self._repository + self._text.following("project\n")
        tail = self._file and self._file + self._text.following("current\n")
        kept, size = [], len(head) + len(tail)
        for file in reversed(files):
            text = "\n".join([file.name, file.text.removesuffix("\n"), ""])
            if room is not None and len(text) > room * _MOST_CHARACTERS_A_TOKEN:
                break
            if most is not None and size > most:
                raise TooManyTokensError
            tokens = self._file + self._text.following(text, most)
            size += len(tokens)
            if room is not None and size > room:
                break
            kept.append(tokens)
        laid_out = array("i")
        for tokens in (head, *reversed(kept), tail) if kept else ():
            laid_out += tokens
        return laid_out

    def _has(self, markers: _Markers) -> bool:
        return len(self._tokens(markers.prefix, markers.suffix)) == 2 and (
            markers.middle is None or bool(self._tokens(markers.middle))
        )

    def _tokens(self, *spellings: str | None) -> TokenIds:
        """Returns the tokens of those spellings that the model has."""
        found = map(self._vocabulary.tokenizer.token_to_id, filter(None, spellings))
        size = self._vocabulary.size
        return array("i", (token for token in found if token is not None and token < size))


class _TextEncoder:
    """Encodes code as text, even where it spells a marker."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        tokenizer, added = vocabulary.tokenizer, vocabulary.added_tokens
        # Some vocabularies add runs of whitespace, which are ordinary text.
        self._control = {token for text, token in added.items() if text.strip(" ▁\t\r\n")}
        self._without_added = PieceEncoder(without_added_tokens(tokenizer))
        # SentencePiece puts a space before a text, which would shift the code after a marker.
        adds_space = tokenizer.encode("a", add_special_tokens=False).tokens != ["a"]
        self._anchor = _ANCHOR if adds_space else ""
        self._anchor_length = len(self.opening(self._anchor))

    def opening(self, text: str, most: int | None = None) -> TokenIds:
        """Encodes the start of a document."""
        tokens = self._vocabulary.pieces.encode(text, most)
        if any(token in self._control for token in tokens):
            del tokens
            return self._without_added.encode(text, most)
        return tokens

    def following(self, text: str, most: int | None = None) -> TokenIds:
        """Encodes text from the middle of a document."""
        tokens = self.opening(self._anchor + text, most and most + self._anchor_length)
        return tokens[self._anchor_length :]
