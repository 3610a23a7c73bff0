"""Turns many token ids into text, in pieces that give what one call for all of them would."""

from collections.abc import Iterator

from tokenizers import Tokenizer

from llm.frontend.abandonment import stop_if_abandoned
from llm.frontend.text.detokenizer import BYTE_TOKEN
from llm.step import Tokens

_PIECE_TOKENS = 1 << 14
# A piece is decoded after this many tokens of the one before, which hold any whole character.
_CONTEXT_TOKENS = 8
_CUTS_TRIED = 16


def decoded_pieces(
    tokenizer: Tokenizer, tokens: Tokens, piece: int = _PIECE_TOKENS
) -> Iterator[str]:
    """Yields the text of the tokens, special ones included."""
    start = 0
    while start < len(tokens):
        end = _next_cut(tokenizer, tokens, start, piece)
        first = max(0, start - _CONTEXT_TOKENS)
        # The batch call releases the GIL.
        context, text = tokenizer.decode_batch(
            [tokens[first:start].tolist(), tokens[first:end].tolist()], skip_special_tokens=False
        )
        yield text[len(context) :]
        start = end


def _next_cut(tokenizer: Tokenizer, tokens: Tokens, start: int, piece: int) -> int:
    for wanted in range(start + piece, len(tokens), piece):
        stop_if_abandoned()
        for cut in range(wanted, min(wanted + _CUTS_TRIED, len(tokens))):
            if _is_safe_cut(tokenizer, tokens, cut):
                return cut
    return len(tokens)


def _is_safe_cut(tokenizer: Tokenizer, tokens: Tokens, cut: int) -> bool:
    """Whether the tokens after the cut leave the text before it as it is."""
    around = tokens[max(0, cut - _CONTEXT_TOKENS) : cut + _CONTEXT_TOKENS].tolist()
    before = around[: min(cut, _CONTEXT_TOKENS)]
    names = [tokenizer.id_to_token(token) or "" for token in around]
    # An id without a token is skipped, and one bad byte spoils a whole run of byte tokens.
    if "" in names or all(map(BYTE_TOKEN.fullmatch, names[len(before) - 1 : len(before) + 1])):
        return False
    short, long = tokenizer.decode_batch([before, around], skip_special_tokens=False)
    return bool(long.startswith(short))
