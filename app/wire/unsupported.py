"""Request fields that would change the answer and that are not built. They are refused."""

from typing import Any

import msgspec
from msgspec import Raw

from app.wire.decoding import decode_body, decode_value
from llm.errors import RequestError
from llm.frontend.value_count import count_values

# Each field, with the values (beside null) that ask for nothing and so are accepted.
_Fields = dict[str, tuple[Any, ...]]
_MOST_NEUTRAL_VALUES = 64  # A field with more is refused without being built.

_EVERYWHERE: _Fields = {
    # vLLM's
    "allowed_token_ids": (),
    "bad_words": ([],),
    "best_of": (1,),
    "guided_whitespace_pattern": (),
    "include_stop_str_in_output": (False,),
    "length_penalty": (1,),
    "logits_processors": (),
    "logprob_token_ids": ([],),
    "lora_request": (),
    "repetition_detection": (),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "structural_tag": (),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    "watermarking": (False,),
    # llama.cpp's. A sampler's other fields, such as dry_base, do nothing while it is off.
    "adaptive_target": (-1,),
    "dry_multiplier": (0,),
    "dynatemp_range": (0,),
    "grammar_lazy": (False,),
    "lora": ([],),
    "min_keep": (0, 1),
    "mirostat": (0,),
    "mirostat_mode": (0,),
    "n_cmpl": (1,),
    "n_probs": (0,),
    "post_sampling_probs": (False,),
    "tfs_z": (1,),
    "top_n_sigma": (-1, 0),
    "typ_p": (1,),
    "typical_p": (1,),
    "xtc_probability": (0,),
    # SGLang's and transformers'
    "ebnf": (),
    "lora_path": ("",),
    "regex": (),
    "max_new_tokens": (),
    "no_repeat_ngram_size": (0,),
    # Text Generation Inference's
    "adapter_id": ("",),
}
# llama.cpp's too. Editors send them to /infill, which honours them.
INFILL_ONLY: _Fields = {"n_indent": (0,), "samplers": ([], ""), "t_max_predict_ms": (-1, 0)}
_ANTHROPIC_ONLY: _Fields = {
    "output_config": ({},),
    "output_format": (),
    "stop_sequences": ([],),
    "system": ("", []),
}
_THINKING: _Fields = {"thinking": ()}
_RESPONSES_ONLY: _Fields = {
    "instructions": ("",),
    "max_output_tokens": (),
    "previous_response_id": (),
    "text": ({},),
}
_IN_ANY_CHAT: _Fields = {"add_special_tokens": (False,)}
_IN_CHAT: _Fields = {
    "audio": (),
    "echo": (False,),
    "include_reasoning": (True,),
    "modalities": (["text"],),
    "moderation": (),
    "prompt_logprobs": (),
    "reasoning_format": ("auto", "deepseek", "parsed"),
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
    "grammar": ("",),
    "json_schema": (),
    "documents": ([],),
    "functions": ([],),
    "function_call": ("none", "auto"),
}
_IN_MESSAGES: _Fields = {
    "compaction": (),
    "container": (),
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
        self._body = msgspec.defstruct("Unsupported", [(name, Raw, Raw()) for name in fields])

    def refuse(self, data: bytes) -> None:
        body = decode_body(data, self._body)
        for name, neutral in self._fields.items():
            if (raw := getattr(body, name)) and not _is_one_of(raw, (None, *neutral)):
                raise refusal(name, neutral)


def _is_one_of(raw: Raw, values: tuple[Any, ...]) -> bool:
    is_short = count_values(raw, _MOST_NEUTRAL_VALUES) <= _MOST_NEUTRAL_VALUES
    return is_short and decode_value(raw, object) in values


def refusal(name: str, neutral: tuple[Any, ...]) -> RequestError:
    allowed = "".join(f" or set it to {msgspec.json.encode(each).decode()}" for each in neutral)
    message = f"{name} is not supported: leave it out{allowed}."
    return RequestError(message, name, "unsupported_parameter")


_CONVERSING = _EVERYWHERE | INFILL_ONLY | _IN_ANY_CHAT | _IN_CHAT
CHAT = Unsupported(_CONVERSING | _ANTHROPIC_ONLY | _RESPONSES_ONLY)
MESSAGES = Unsupported(_CONVERSING | _CHAT_ONLY | _RESPONSES_ONLY | _IN_MESSAGES)
TOKENIZE_CHAT = Unsupported(_IN_ANY_CHAT | _IN_TOKENIZE)
TOKENIZE_TEXT = Unsupported(_IN_TOKENIZE)
# These two formats add fields of their own.
NOT_IN_RESPONSES = _CONVERSING | _ANTHROPIC_ONLY | _THINKING | _CHAT_ONLY
NOT_IN_COMPLETIONS = _EVERYWHERE | _ANTHROPIC_ONLY | _THINKING | _RESPONSES_ONLY
