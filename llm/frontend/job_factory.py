"""Turns a request into jobs, or refuses it before it takes a slot."""

import random
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np

from llm.errors import RequestError
from llm.frontend.abandonment import stop_if_abandoned
from llm.frontend.generation_config import GenerationDefaults
from llm.frontend.grammar.compiler import Compilation, GrammarCompiler, GrammarSource
from llm.frontend.images.messages import with_marks, with_notes
from llm.frontend.images.prompt import PromptImages
from llm.frontend.images.reader import ImageReader
from llm.frontend.infill import InfillEncoder
from llm.frontend.job import Job, LogitBias
from llm.frontend.pooling_jobs import PoolingJobs
from llm.frontend.request import MAX_CHARACTERS, Chat, Infill, Prompt, RawPrompt, Request, Task
from llm.frontend.syntax.formats import ReplySyntax
from llm.frontend.template_variables import with_template_variables
from llm.frontend.text.bulk_decode import decoded_pieces
from llm.frontend.text.pieces import TokenIds, TooManyTokensError, UnbrokenTextError
from llm.frontend.text.prompt import ChatEncoder
from llm.frontend.text.reply_syntax import reply_syntax
from llm.frontend.text.template import ChatTemplate
from llm.frontend.text.vocabulary import Vocabulary
from llm.frontend.truncation import encode_truncated, prompt_limit
from llm.media import Media
from llm.step import BANNED_LOGIT, Adapter

# Below this, dividing by the temperature loses the logits' precision.
_GREEDY_BELOW = 1e-5
# Each choice gets its own copy of an echoed prompt. These bound the copies beyond the first.
MAX_REPEATED_TOKENS = 1 << 20
MAX_REPEATED_CHARACTERS = 8 << 20
# A token can stand for hundreds of characters. This bounds the text of a request's echoed ids.
MAX_DECODED_CHARACTERS = 32 << 20
# A prompt of up to this many contexts is counted to its end, so that a client learns what to cut.
_COUNTED_CONTEXTS = 4
# To count its tokens, an image is resized. Some models enlarge even a tiny one to megapixels.
_COUNTED_IMAGE_TOKENS = 1 << 16
_IDS_AT_A_TIME = 1 << 16


@dataclass(frozen=True)
class PendingJob:
    """One prompt's job, whose grammar may not be compiled yet."""

    job: Job
    grammar: Compilation | None


class JobFactory:
    def __init__(
        self,
        encoder: ChatEncoder,
        vocabulary: Vocabulary,
        defaults: GenerationDefaults,
        max_model_len: int,
        max_reply_tokens: int | None = None,
        template_defaults: dict[str, Any] | None = None,
        *,
        pooling: PoolingJobs | None = None,
        images: ImageReader | None = None,
        why_text_only: str = "",
    ) -> None:
        self.task: Task = pooling.task if pooling else "generate"
        self._pooling = pooling
        self._images = images
        self._why_text_only = why_text_only
        self.encoder = encoder
        self.vocabulary = vocabulary
        self.adapters: dict[str, Adapter] = {}  # By name. A reload replaces it as a whole.
        self.max_model_len = max_model_len
        self._max_reply_tokens = min(
            max_reply_tokens or max_model_len, defaults.max_new_tokens or max_model_len
        )
        self._defaults = defaults
        self._template_defaults = template_defaults or {}
        self._infill = InfillEncoder(vocabulary)
        self.grammars = GrammarCompiler(vocabulary)
        self._longest_token = max(map(len, vocabulary.tokenizer.get_vocab()))

    def prepare(self, request: Request) -> list[PendingJob]:
        """Makes a job for each prompt. It is slow, so call it on a worker thread."""
        if request.task not in (self.task, None):  # A reload can give a name another task.
            raise RequestError(f"This model cannot {request.task}.", "model", "wrong_task")
        if self._pooling and request.pooling:
            return [
                PendingJob(job, None) for job in self._pooling.prepare(request, request.pooling)
            ]
        self.vocabulary.check(request.sampling.logit_bias, "logit_bias")
        self.vocabulary.check(request.stop_tokens, "stop_token_ids")
        if request.logprobs is not None or request.prompt_logprobs is not None:
            self.vocabulary.trie()
        request = with_template_variables(request, self._template_defaults)
        shared = self._sampling(request) | {"adapter": self._adapter(request.adapter)}
        seeds = random.Random(request.fallback_seed)
        pending, last_source, grammar = [], None, None
        for prompt in request.prompts:
            stop_if_abandoned()
            job, source = self._job(request, prompt, {"seed": seeds.getrandbits(64)} | shared)
            if source != last_source:
                last_source, grammar = source, self.grammars.compile(source) if source else None
            pending.append(PendingJob(job, grammar))
        if request.echo:
            pending = self._with_echoes(pending, request.prompts)
        _refuse_huge_echo([each.job for each in pending], request.n)
        return pending

    def _adapter(self, name: str) -> Adapter | None:
        adapter = self.adapters.get(name)
        if name and not adapter:  # A reload has removed it since the request came.
            raise RequestError(f"The adapter {name!r} is not served.", "model", "model_not_found")
        return adapter

    def _sampling(self, request: Request) -> dict[str, Any]:
        """Returns the job's fields that are the same for every prompt. All jobs share them."""
        asked = msgspec.structs.asdict(request.sampling)
        fields = msgspec.structs.asdict(self._defaults)
        del fields["max_new_tokens"]
        fields |= {name: value for name, value in asked.items() if value is not None}
        if fields["temperature"] < _GREEDY_BELOW or fields["top_p"] == 0 or fields["top_k"] == 1:
            fields["temperature"] = 0
        if not 0 < fields["top_k"] < self.vocabulary.size:
            fields["top_k"] = self.vocabulary.size
        if request.ignore_eos and _has_grammar(request):  # A grammar stops at an end token.
            banned = dict.fromkeys(self.vocabulary.end_tokens, BANNED_LOGIT)
            fields["logit_bias"] = fields["logit_bias"] | banned
        fields["logit_bias"] = LogitBias(fields["logit_bias"])
        model_ends = frozenset() if request.ignore_eos else self._end_tokens(request)
        # Special tokens decode to no text, so a stop string that names one becomes a stop token.
        special = self.vocabulary.special_tokens
        stops = {*request.stop_tokens, *(special[s] for s in request.stop if s in special)}
        return fields | {"end_tokens": model_ends | {t for t in stops if t < self.vocabulary.size}}

    def _end_tokens(self, request: Request) -> frozenset[int]:
        if any(isinstance(prompt, Infill) for prompt in request.prompts):
            return self.vocabulary.end_tokens | self._infill.end_tokens
        return self.vocabulary.end_tokens

    def _job(
        self, request: Request, prompt: Prompt, shared: dict[str, Any]
    ) -> tuple[Job, GrammarSource | None]:
        needs_model = request.max_tokens != 0 or request.prompt_logprobs is not None
        syntax, source, media = ReplySyntax(), None, None
        if isinstance(prompt, Chat):
            template = self.encoder.template_for(prompt)
            tokens, media = self._chat_tokens(prompt, template, request, needs_model)
            syntax = reply_syntax(request, prompt, template, tokens, self.vocabulary)
            if prompt.tools:
                forbidden = None if syntax.calls else template.calls
                source = GrammarSource(syntax, request.constraint, forbidden)
        elif isinstance(prompt, Infill):
            with self._bounded(prompt, needs_model and not prompt.truncates) as most:
                tokens = self._infill.encode(prompt, self._prompt_limit(request), most)
        else:
            with self._bounded(prompt, needs_model) as most:
                tokens = self._raw_tokens(prompt, most)
        if request.constraint and not source:
            source = GrammarSource(syntax, request.constraint)
        if needs_model:
            self._check_tokens(tokens, request.max_tokens != 0, prompt.param)
        room = min(self.max_model_len - len(tokens), self._max_reply_tokens) if needs_model else 0
        job = Job(
            prompt=np.frombuffer(tokens, np.int32),
            max_tokens=room if request.max_tokens is None else min(request.max_tokens, room),
            media=media,
            min_tokens=request.min_tokens,
            cache_scope=request.cache_scope,
            tenant=request.tenant,
            priority=request.priority,
            stop=request.stop,
            shows_special_tokens=request.shows_special_tokens,
            continues_text=not isinstance(prompt, Chat) or prompt.ending == "continue",
            syntax=syntax,
            reasoning_budget=request.reasoning_budget if syntax.reasoning else None,
            logprobs=request.logprobs,
            prompt_logprobs=request.prompt_logprobs,
            **shared,
        )
        return job, source if needs_model else None

    def _chat_tokens(
        self, chat: Chat, template: ChatTemplate, request: Request, needs_model: bool
    ) -> tuple[TokenIds, Media | None]:
        must_fit = needs_model or chat.truncates
        counted = max(_COUNTED_CONTEXTS * self.max_model_len, _COUNTED_IMAGE_TOKENS)

        def check_image_tokens(count: int) -> None:
            if count >= (self.max_model_len if must_fit else counted):
                raise self._too_long(f"at least {count}", chat.param)

        images = None
        if chat.images and self._images:
            images = PromptImages(self._images, chat, request, check_image_tokens)
            chat = with_marks(chat)
        elif chat.images:
            chat = with_notes(chat, self._why_text_only)

        def encode(kept: Chat) -> TokenIds:
            with self._bounded(kept, must_fit) as most:
                return self.encoder.encode(kept, template, most, images)

        if chat.truncates:
            tokens = encode_truncated(chat, encode, self._prompt_limit(request))
        else:
            tokens = encode(chat)
        return tokens, images.media(tokens) if images else None

    def _prompt_limit(self, request: Request) -> int:
        reply_tokens = min(request.max_tokens or self.max_model_len, self._max_reply_tokens)
        return prompt_limit(self.max_model_len, reply_tokens)

    def _raw_tokens(self, prompt: RawPrompt, most: int | None) -> TokenIds:
        if isinstance(content := prompt.content, str):
            return self.vocabulary.pieces.encode(content, most, prompt.add_special_tokens)
        self.vocabulary.check(content, prompt.param)
        tokens = array("i")
        for start in range(0, len(content), _IDS_AT_A_TIME):  # One call would hold the GIL.
            tokens.extend(content[start : start + _IDS_AT_A_TIME])
        return tokens

    def _with_echoes(
        self, pending: list[PendingJob], prompts: tuple[Prompt, ...]
    ) -> list[PendingJob]:
        echoing, decoded = [], 0
        for each, prompt in zip(pending, prompts, strict=True):
            if isinstance(prompt, RawPrompt) and isinstance(prompt.content, str):
                pieces = [prompt.content]
            else:
                pieces = []
                for piece in decoded_pieces(self.vocabulary.tokenizer, each.job.prompt):
                    if (decoded := decoded + len(piece)) > MAX_DECODED_CHARACTERS:
                        message = f"Token ids may stand for {MAX_DECODED_CHARACTERS} characters."
                        raise RequestError(message, prompt.param)
                    pieces.append(piece)
            echoing.append(replace(each, job=replace(each.job, echo="".join(pieces))))
        return echoing

    @contextmanager
    def _bounded(self, prompt: Prompt, must_fit: bool) -> Iterator[int | None]:
        """Yields the most tokens that are worth counting, and refuses a prompt that has more."""
        self._refuse_huge(prompt, must_fit)
        most = _COUNTED_CONTEXTS * self.max_model_len
        try:
            yield most if must_fit else None
        except TooManyTokensError:
            raise self._too_long(f"at least {most}", prompt.param) from None
        except UnbrokenTextError as error:
            raise error.refusal(prompt.param) from None

    def _refuse_huge(self, prompt: Prompt, needs_model: bool) -> None:
        """Refuses a prompt by its length alone, before it is rendered."""
        characters = len(
            prompt.content if isinstance(prompt, RawPrompt) else msgspec.json.encode(prompt)
        )
        if needs_model and (fewest := characters // self._longest_token) >= self.max_model_len:
            raise self._too_long(f"at least {fewest}", prompt.param)
        if characters > MAX_CHARACTERS:
            message = f"A prompt may have {MAX_CHARACTERS} characters."
            raise RequestError(message, prompt.param, "context_length_exceeded")

    def _check_tokens(self, tokens: TokenIds, has_reply: bool, param: str) -> None:
        if not tokens:
            raise RequestError("The prompt is empty.", param)
        longest = self.max_model_len - 1 if has_reply else self.max_model_len
        if len(tokens) > longest:
            raise self._too_long(str(len(tokens)), param)
        if (highest := int(np.asarray(tokens).max())) >= self.vocabulary.size:
            token = self.vocabulary.tokenizer.id_to_token(highest)
            raise RequestError(f"The model has no embedding for the token {token}.", param)

    def _too_long(self, count: str, param: str) -> RequestError:
        return RequestError(
            f"This model's maximum context length is {self.max_model_len} tokens, including the "
            f"reply. However, your {param} resulted in {count} tokens.",
            param,
            "context_length_exceeded",
        )


def _refuse_huge_echo(jobs: list[Job], n: int) -> None:
    echoed = [job for job in jobs if job.echo is not None or not job.needs_model]
    tokens = (n - 1) * sum(len(job.prompt) for job in echoed)
    characters = (n - 1) * sum(len(job.echo or "") for job in echoed)
    if tokens > MAX_REPEATED_TOKENS or characters > MAX_REPEATED_CHARACTERS:
        raise RequestError(
            f"Each of the n choices would repeat its prompt. The repeats may total "
            f"{MAX_REPEATED_TOKENS} tokens and {MAX_REPEATED_CHARACTERS} characters; lower n.",
            "n",
        )


def _has_grammar(request: Request) -> bool:
    has_tools = any(isinstance(prompt, Chat) and prompt.tools for prompt in request.prompts)
    return has_tools or request.constraint is not None
