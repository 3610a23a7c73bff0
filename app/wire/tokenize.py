"""Decodes the bodies of POST /tokenize and /detokenize into requests that only echo a prompt."""

import msgspec
from msgspec import Raw, Struct

from app.wire import unsupported
from app.wire.chat.request import ChatBody
from app.wire.decoding import decode_body
from app.wire.token_ids import TokenIds
from llm.errors import RequestError
from llm.frontend.request import RawPrompt, Request


class _TokenizeBody(Struct):
    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool | None = None
    messages: list[Raw] | None = None


class _DetokenizeBody(Struct):
    tokens: TokenIds
    model: str | None = None


def decode_tokenize(data: bytes) -> tuple[str | None, Request]:
    """The model's name, and the request."""
    body = decode_body(data, _TokenizeBody)
    if (body.prompt is None) == (body.messages is None):
        raise RequestError("Give either prompt or messages.", "prompt")
    if body.prompt is None:
        unsupported.TOKENIZE_CHAT.refuse(data)
        chat = decode_body(data, ChatBody).to_request()
        return body.model, msgspec.structs.replace(chat, n=1, max_tokens=0)
    unsupported.TOKENIZE_TEXT.refuse(data)
    prompt = RawPrompt(body.prompt, body.add_special_tokens is not False)
    return body.model, Request(prompts=(prompt,), max_tokens=0)


def decode_detokenize(data: bytes) -> tuple[str | None, Request]:
    body = decode_body(data, _DetokenizeBody)
    prompt = RawPrompt(body.tokens, param="tokens")
    return body.model, Request(prompts=(prompt,), max_tokens=0, echo=True)
