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
    # SGLang's and transformers'
    "ebnf": (),
    "regex": (),
    "max_new_tokens": (),
    "no_repeat_ngram_size": (0,),
}
_ANTHROPIC_ONLY: _Fields = {
    "output_config": ({},),
    "output_format": (),
    "stop_sequences": ([],),
    "system": ("", []),
    "thinking": (),
}
_RESPONSES_ONLY: _Fields = {
    "instructions": ("",),
    "max_output_tokens": (),
    "previous_response_id": (),
    "text": ({},),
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
# Of chat completions. Someone who moves from there may leave them in.
_CHAT_ONLY: _Fields = {
    "n": (1,),
    "logprobs": (False,),
    "max_completion_tokens": (),
    "reasoning_effort": (),
    "continue_final_message": (False,),
    "add_generation_prompt": (True,),
}
_IN_MESSAGES: _Fields = {
    "compaction": (),
    "container": (),
    "context_management": (
        *({}, {"edits": []}),
        {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    ),
    "mcp_servers": ([],),
    "parallel_tool_calls": (True,),
    "stop": ([],),
    "thread": (),
    "top_logprobs": (0,),
}
_IN_TOKENIZE: _Fields = {"return_token_strs": (False,)}


class Unsupported:
    def __init__(self, fields: _Fields) -> None:
        self._fields = fields
        self._body = msgspec.defstruct("Unsupported", [(name, Any, None) for name in fields])

    def refuse(self, data: bytes) -> None:
        body = decode_body(data, self._body)
        for name, neutral in self._fields.items():
            if (value := getattr(body, name)) is not None and value not in neutral:
                raise refusal(name, neutral)


def refusal(name: str, neutral: tuple[Any, ...]) -> RequestError:
    allowed = "".join(f" or set it to {msgspec.json.encode(each).decode()}" for each in neutral)
    message = f"{name} is not supported: leave it out{allowed}."
    return RequestError(message, name, "unsupported_parameter")


_CONVERSING = _EVERYWHERE | _IN_ANY_CHAT | _IN_CHAT
CHAT = Unsupported(_CONVERSING | _ANTHROPIC_ONLY | _RESPONSES_ONLY)
MESSAGES = Unsupported(_CONVERSING | _CHAT_ONLY | _RESPONSES_ONLY | _IN_MESSAGES)
TOKENIZE_CHAT = Unsupported(_IN_ANY_CHAT | _IN_TOKENIZE)
TOKENIZE_TEXT = Unsupported(_IN_TOKENIZE)
# These two formats add fields of their own.
NOT_IN_RESPONSES = _CONVERSING | _ANTHROPIC_ONLY | _CHAT_ONLY
NOT_IN_COMPLETIONS = _EVERYWHERE | _ANTHROPIC_ONLY | _RESPONSES_ONLY
