"""Request fields that would change the answer and that are not built. They are refused."""

from typing import Any

import msgspec

from app.wire.decoding import decode_body
from llm.errors import RequestError

# Each field, with the values (beside null) that ask for nothing and so are accepted.
_Fields = dict[str, tuple[Any, ...]]

_EVERYWHERE: _Fields = {
    # vLLM's
    "allowed_token_ids": (),
    "bad_words": ([],),
    "best_of": (1,),
    "guided_whitespace_pattern": (),
    "include_stop_str_in_output": (False,),
    "length_penalty": (1,),
    "logits_processors": (),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "skip_special_tokens": (True,),
    "structural_tag": (),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    # llama.cpp's
    "grammar": ("",),
    "json_schema": (),
    "mirostat": (0,),
    "repeat_penalty": (1,),
    "typical_p": (1,),
    "n_predict": (),
    # SGLang's, transformers' and Anthropic's
    "ebnf": (),
    "regex": (),
    "max_new_tokens": (),
    "no_repeat_ngram_size": (0,),
    "stop_sequences": ([],),
}
_IN_ANY_CHAT: _Fields = {"add_special_tokens": (False,), "documents": ([],), "functions": ([],)}
_IN_CHAT: _Fields = {
    "audio": (),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "include_reasoning": (True,),
    "modalities": (["text"],),
    "moderation": (),
    "prompt_logprobs": (),
    "verbosity": ("medium",),
    "web_search_options": (),
}
_IN_COMPLETIONS: _Fields = {"max_completion_tokens": (), "prompt_embeds": (), "suffix": ("",)}
_IN_TOKENIZE: _Fields = {"return_token_strs": (False,)}


class Unsupported:
    def __init__(self, fields: _Fields) -> None:
        self._fields = fields
        self._body = msgspec.defstruct("Unsupported", [(name, Any, None) for name in fields])

    def refuse(self, data: bytes) -> None:
        body = decode_body(data, self._body)
        for name, neutral in self._fields.items():
            if (value := getattr(body, name)) is not None and value not in neutral:
                values = (msgspec.json.encode(each).decode() for each in neutral)
                allowed = "".join(f" or set it to {each}" for each in values)
                message = f"{name} is not supported: leave it out{allowed}."
                raise RequestError(message, name, "unsupported_parameter")


CHAT = Unsupported(_EVERYWHERE | _IN_ANY_CHAT | _IN_CHAT)
COMPLETIONS = Unsupported(_EVERYWHERE | _IN_COMPLETIONS)
TOKENIZE_CHAT = Unsupported(_IN_ANY_CHAT | _IN_TOKENIZE)
TOKENIZE_TEXT = Unsupported(_IN_TOKENIZE)
