"""Request fields that would change the answer and that are not built. They are refused."""

from typing import Any

import msgspec

from app.wire.decoding import decode_body
from llm.errors import RequestError

# Each field, with the values (beside null) that ask for nothing and so are accepted.
_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    # OpenAI's
    "audio": (),
    "frequency_penalty": (0,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "logprobs": (False,),
    "modalities": (["text"],),
    "moderation": (),
    "n": (1,),
    "presence_penalty": (0,),
    "reasoning_effort": ("none",),
    "response_format": ({"type": "text"},),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "top_logprobs": (0,),
    "verbosity": ("medium",),
    "web_search_options": (),
    # vLLM's
    "add_generation_prompt": (True,),
    "add_special_tokens": (False,),
    "allowed_token_ids": (),
    "bad_words": ([],),
    "best_of": (1,),
    "continue_final_message": (False,),
    "documents": ([],),
    "echo": (False,),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "include_stop_str_in_output": (False,),
    "length_penalty": (1,),
    "logits_processors": (),
    "min_tokens": (0,),
    "prompt_logprobs": (),
    "repetition_penalty": (1,),
    "skip_special_tokens": (True,),
    "stop_token_ids": ([],),
    "structured_outputs": (),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    # llama.cpp's
    "grammar": ("",),
    "json_schema": (),
    "mirostat": (0,),
    "repeat_penalty": (1,),
    "typical_p": (1,),
}

_Unsupported = msgspec.defstruct("Unsupported", [(name, Any, None) for name in _NEUTRAL_VALUES])


def refuse_unsupported(data: bytes) -> None:
    body = decode_body(data, _Unsupported)
    for name, neutral in _NEUTRAL_VALUES.items():
        if (value := getattr(body, name)) is not None and value not in neutral:
            allowed = "".join(f" or set it to {msgspec.json.encode(v).decode()}" for v in neutral)
            message = f"{name} is not supported: leave it out{allowed}."
            raise RequestError(message, name, "unsupported_parameter")
