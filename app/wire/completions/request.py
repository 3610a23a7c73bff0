"""Decodes the body of POST /v1/completions."""

from app.wire import unsupported
from app.wire.decoding import decode_body
from app.wire.generation_body import GenerationBody, LogprobCount, TokenLimit
from app.wire.token_ids import MAX_PROMPTS, Prompts, prompt_contents
from llm.errors import RequestError
from llm.frontend.request import MAX_CHARACTERS, Infill, Prompt, RawPrompt, Request

DEFAULT_MAX_TOKENS = 16
MAX_CHOICES = MAX_PROMPTS
_UNSUPPORTED = unsupported.Unsupported(
    unsupported.NOT_IN_COMPLETIONS
    | unsupported.INFILL_ONLY
    | {"max_completion_tokens": (), "prompt_embeds": ()}
)


class CompletionBody(GenerationBody, kw_only=True):
    prompt: Prompts
    max_tokens: TokenLimit | None = None
    suffix: str | None = None
    echo: bool | None = None
    logprobs: LogprobCount | None = None
    prompt_logprobs: LogprobCount | None = None
    add_special_tokens: bool | None = None

    def to_request(self) -> Request:
        contents = prompt_contents(self.prompt, "prompt")
        if len(contents) * (self.n or 1) > MAX_CHOICES:
            raise RequestError(f"Prompts times n may be at most {MAX_CHOICES}.", "prompt")
        if len(contents) * len(self.suffix or "") > MAX_CHARACTERS:
            message = f"Each prompt repeats the suffix, up to {MAX_CHARACTERS} characters in all."
            raise RequestError(message, "suffix")
        counts = (self.prompt_logprobs, self.logprobs if self.echo else None)
        scored = max((count for count in counts if count is not None), default=None)
        return self._request(
            DEFAULT_MAX_TOKENS if self.max_tokens is None else self.max_tokens,
            prompts=tuple(map(self._prompt, contents)),
            echo=bool(self.echo) or scored is not None,
            logprobs=self.logprobs,
            prompt_logprobs=scored,
        )

    def _prompt(self, content: str | tuple[int, ...]) -> Prompt:
        adds_special = self.add_special_tokens is not False
        if not self.suffix:
            return RawPrompt(content, adds_special)
        if not isinstance(content, str):
            raise RequestError("With a suffix, the prompt must be text, not token ids.", "suffix")
        if self.echo or self.prompt_logprobs is not None:
            raise RequestError("suffix cannot be used with echo or prompt_logprobs.", "suffix")
        return Infill(prefix=content, suffix=self.suffix, add_special_tokens=adds_special)


def decode_completion(data: bytes) -> CompletionBody:
    body = decode_body(data, CompletionBody)
    _UNSUPPORTED.refuse(data)
    return body
