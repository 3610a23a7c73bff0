"""Follows a reply's tokens through the real prompt, grammar and parser, without a model."""

import json
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import pairwise

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from llm.frontend.events import CallArguments, CallStart, Reasoning, Text
from llm.frontend.generation_config import GenerationDefaults
from llm.frontend.grammar.guide import Guide
from llm.frontend.job_factory import JobFactory
from llm.frontend.request import Chat, Message, Request, ToolCall
from llm.frontend.text.prompt import ChatEncoder
from llm.frontend.text.reply_parser import ReplyParser
from llm.frontend.text.reply_writer import ReplyWriter
from llm.frontend.text.template_messages import template_messages, tool_definition
from llm.frontend.text.vocabulary import Vocabulary
from tests.support.templates import SHAPES, add_markers

QUESTION = Message("user", "What is there?")
_GREEDY = GenerationDefaults(temperature=0, top_p=1, top_k=0, min_p=0, repetition_penalty=1)


class MaskedError(AssertionError):
    """The grammar does not admit a token."""


@dataclass
class Meaning:
    reasoning: str = ""
    text: str = ""
    calls: list = field(default_factory=list)  # Each one's name, and its arguments as JSON text.

    def add(self, pieces):
        for piece in pieces:
            match piece:
                case Reasoning(part):
                    self.reasoning += part
                case Text(part):
                    self.text += part
                case CallStart(_, name):
                    self.calls.append((name, ""))
                case CallArguments(index, part):
                    self.calls[index] = (self.calls[index][0], self.calls[index][1] + part)
        return self

    @property
    def parsed_calls(self):
        return [(name, json.loads(arguments)) for name, arguments in self.calls]


def parse(job, text, cuts=()):
    parser, meaning = ReplyParser(), Meaning()
    parser.reset(replace(job.syntax, tokens=()), job.grammar and job.grammar.parameter_kinds)
    for start, end in pairwise([0, *sorted(cuts), None]):
        meaning.add(parser.feed(text[start:end]))
    return meaning.add(parser.flush())


def answering(*calls, text="", thought=None):
    """An assistant's message with these names and arguments as its calls."""
    made = (
        ToolCall(f"call{index:05}", name, json.dumps(arguments, ensure_ascii=False))
        for index, (name, arguments) in enumerate(calls)
    )
    return Message("assistant", text, tool_calls=tuple(made), reasoning=thought)


class Frontend:
    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        self.end = tokenizer.eos_token_id
        backend = tokenizer.backend_tokenizer
        self.vocabulary = Vocabulary(backend, backend.get_vocab_size(), frozenset({self.end}))
        self.encoder = ChatEncoder(tokenizer)
        self.jobs = JobFactory(self.encoder, self.vocabulary, _GREEDY, 1 << 20)

    def job(self, template, tools=(), messages=(QUESTION,), variables=(), **fields):
        chat = Chat(tuple(messages), tuple(tools), "new_reply", dict(variables), template)
        [pending] = self.jobs.prepare(Request(prompts=(chat,), **fields))
        grammar = pending.grammar and pending.grammar.result()
        if isinstance(grammar, Exception):
            raise grammar
        return replace(pending.job, grammar=grammar)

    def written(self, template, tools, message):
        """What the template puts after the prompt for this message, up to the end token."""
        learnt = self.encoder.template_for(Chat((), tuple(tools), template=template))
        prompt, whole = (
            self.tokenizer.apply_chat_template(
                template_messages(messages, learnt.style),
                tools=list(map(tool_definition, tools)) or None,
                chat_template=learnt.source,
                add_generation_prompt=len(messages) == 1,
                tokenize=False,
            )
            for messages in ([QUESTION], [QUESTION, message])
        )
        assert whole.startswith(prompt)
        return whole.removeprefix(prompt).partition(self.tokenizer.eos_token)[0]

    def follow(self, template, reply, tools=(), **fields):
        """Returns what the reply means. Raises `MaskedError` unless the grammar admits it all."""
        tokens = self.vocabulary.encode(reply) if isinstance(reply, str) else reply
        script = iter([*tokens, self.end])

        def scripted(mask):
            token = next(script)
            if mask and not mask[token // 8] & 1 << token % 8:
                rest = self.tokenizer.decode([token, *script])
                raise MaskedError(f"{rest!r} in {self.tokenizer.decode(tokens)!r}")
            return token

        return self.generate(self.job(template, tools, **fields), scripted)

    def generate(self, job, choose):
        """Asks `choose` for each token, given the mask, until the reply is whole."""
        writer, guide, meaning = (
            ReplyWriter(self.vocabulary),
            job.grammar and Guide(job.grammar),
            Meaning(),
        )
        writer.reset(job)
        while (token := choose(guide and guide.mask)) != self.end:
            meaning.add(writer.feed(token))
            if guide and guide.consume(token, writer.parser):
                break
            if guide:
                guide.compute_mask()
                guide.check()
        assert writer.parser.has_whole_calls == bool(meaning.calls)
        return meaning.add(writer.flush())


@cache
def frontend(has_markers=True):
    """With a small vocabulary, in which the markers are either tokens or plain text."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    # Tokens that are learnt from the templates span the joints of their markup, as real ones do.
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=600, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(SHAPES.values(), trainer)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<|im_start|>", eos_token="<|im_end|>"
    )
    return Frontend(add_markers(tokenizer) if has_markers else tokenizer)
