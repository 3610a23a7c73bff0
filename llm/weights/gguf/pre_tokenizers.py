"""How each byte-level vocabulary splits text. A GGUF file holds only a name for that."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]  # Each splits the pieces that the one before it left.
    nfc: bool = False
    ignore_merges: bool = False  # A piece that is a token is taken whole, as tiktoken does.
    add_bos: bool = False  # Unless the file says.


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_SYMBOLS_AND_SLASHES = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DEEPSEEK_CJK = r"[\x{4e00}-\x{9fa5}\x{800}-\x{4e00}\x{ac00}-\x{d7ff}]+"
# DeepSeek's first vocabulary has most of the letters that have a case.
_DEEPSEEK_LETTERS = (
    r"\p{Lu}\p{Ll}\p{Lt}&&[^"
    r"\x{560}-\x{588}\x{10c7}-\x{10ff}\x{1c80}-\x{1c88}\x{2d00}-\x{2d2d}\x{a790}-\x{ab68}"
    r"\x{10570}-\x{105bc}\x{16e40}-\x{1df1e}]"
)


def _words(digits: str, letter: str = r"\p{L}", symbols: str = _SYMBOLS) -> tuple[str]:
    return (f"{_CONTRACTION}|{_LEAD}{letter}+|{digits}|{symbols}|{_SPACES}",)


def _cased_words(digits: str, end: str = "", symbols: str = _SYMBOLS_AND_SLASHES) -> str:
    """These also split a word before a capital."""
    upper, lower = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    words = f"{_LEAD}{upper}*{lower}+{end}|{_LEAD}{upper}+{lower}*{end}"
    return f"{words}|{digits}|{symbols}|{_SPACES}"


_LLAMA3 = PreTokenizer(_words(_DIGITS), ignore_merges=True, add_bos=True)
_TEKKEN = PreTokenizer((_cased_words(_DIGIT),), ignore_merges=True, add_bos=True)
# Kimi's words leave out Chinese characters, which have runs of their own.
_KIMI = r"\p{Han}+|" + _cased_words(_DIGITS, f"{_CONTRACTION}?", _SYMBOLS).replace(
    r"\p{M}]", r"\p{M}&&[^\p{Han}]]"
)
_GROUPS = {
    "gpt-2 phi-2 gigachat a.x-4.0 mellum exaone4 trillion granite-docling": PreTokenizer((_GPT2,)),
    "olmo mpt": PreTokenizer((_GPT2,), nfc=True),
    "smollm starcoder refact codeshell minerva-7b mellum2": PreTokenizer((_DIGIT, _GPT2)),
    "command-r exaone": PreTokenizer((_DIGIT, _GPT2), nfc=True),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2": _LLAMA3,
    "smaug-bpe glm4 glm5": replace(_LLAMA3, add_bos=False),
    "dbrx chatglm-bpe": PreTokenizer(_words(_DIGITS)),
    "qwen2 deepseek-r1-qwen megrez": PreTokenizer(_words(_DIGIT), nfc=True),
    "stablelm2 hunyuan solar-open kormo grok-2": PreTokenizer(_words(_DIGIT)),
    "qwen35": PreTokenizer(
        _words(_DIGIT, r"[\p{L}\p{M}]", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"), nfc=True
    ),
    "seed-coder": PreTokenizer(_words(_DIGIT, symbols=r" ?[^\s\p{L}\p{N}\r\n]+"), nfc=True),
    "tekken pixtral": _TEKKEN,
    "tekken-num3": replace(
        _TEKKEN, patterns=(_cased_words(r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}"),)
    ),
    "gpt-4o llama4": PreTokenizer((_cased_words(_DIGITS, f"{_CONTRACTION}?"),), ignore_merges=True),
    "kimi-k2": PreTokenizer((_KIMI,), ignore_merges=True),
    "deepseek-llm": PreTokenizer(
        (
            r"[\r\n]",
            rf"\s?[{_DEEPSEEK_LETTERS}]+",
            r"\s?[!-/:-~\x{ff01}-\x{ff0f}\x{ff1a}-\x{ff5e}\x{2018}-\x{201f}\x{3000}-\x{3002}]+",
            r"\s+$",
            _DEEPSEEK_CJK,
            _DIGIT,
        )
    ),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_CJK, _DIGIT)),
    "deepseek-v3 hunyuan-dense joyai-llm": PreTokenizer(
        (
            _DIGITS,
            r"[\x{4e00}-\x{9fa5}\x{3040}-\x{30ff}]+",
            r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
            r"| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
        )
    ),
}
# By the value of tokenizer.ggml.pre.
PRE_TOKENIZERS = {name: each for names, each in _GROUPS.items() for name in names.split()}
