"""Learns how a template marks reasoning and the text of an answer."""

import re

from llm.frontend.request import Message
from llm.frontend.syntax.formats import AnswerFormat, ReasoningFormat
from llm.frontend.syntax.markup import MARKER, TAG, common_prefix, through_first_tag
from llm.frontend.syntax.probes import NAMES, NUMBER_KEY, TEXT, THOUGHT, Prober, calling

_ABOUT_THINKING = re.compile("think|thought|reasoning|inner", re.IGNORECASE)
# How the marker that closes a span differs from the one that opens it.
_PAIRS = (
    *(("<", "</"), ("[", "[/"), ("◁", "◁/"), ("prefix", "suffix")),
    *(("START", "END"), ("BEGIN", "END"), ("start", "end"), ("begin", "end")),
)


def learn_reasoning(prober: Prober) -> ReasoningFormat | None:
    """Many templates show reasoning only beside a call, and some never: they only mention it."""
    messages = (
        Message("assistant", TEXT, reasoning=THOUGHT),
        calling({NUMBER_KEY: 1}, thought=THOUGHT),
    )
    rendered = (_rendered_reasoning(prober, message) for message in messages)
    return next(filter(None, rendered), None) or _mentioned_reasoning(prober.source)


def learn_answer(prober: Prober, reasoning: ReasoningFormat | None) -> AnswerFormat:
    before, found, after = prober.reply(Message("assistant", TEXT)).partition(TEXT)
    opener = without_thought(before, reasoning).lstrip() if found else ""
    if not opener and (asked := re.search(r"(<(response|answer)>)(</\2>)", prober.source)):
        return AnswerFormat(("", asked[1]), asked[3])
    return AnswerFormat((opener,), after.strip() if opener and MARKER.match(after.lstrip()) else "")


def without_thought(reply: str, reasoning: ReasoningFormat | None) -> str:
    """Drops the empty reasoning with which some templates begin every reply."""
    before, found, after = reply.partition(reasoning.closer) if reasoning else (reply, "", "")
    is_empty = found and reasoning and reasoning.opener.endswith(before.strip())
    return after if is_empty else reply


def _rendered_reasoning(prober: Prober, message: Message) -> ReasoningFormat | None:
    before, _, after = prober.after_question(message).partition(THOUGHT)
    between, *following = re.split(f"{TEXT}|{NAMES[0]}", after)
    if not following or not between.strip():
        return None
    prompt = prober.after_question(is_prompt=True)
    header = prompt.removeprefix(common_prefix(prompt, prober.after_question())).strip()
    reopens_turn = bool(header) and header in between.lstrip()[1:]
    closer = "".join(between.partition(header)[:2]) if reopens_turn else through_first_tag(between)
    closer = closer.strip()
    shared = common_prefix(prompt, before)
    opener = before.removeprefix(shared).strip()
    if not opener:  # The prompt has opened the reasoning, and may have closed it too.
        extra = prompt.removeprefix(shared).partition(closer)[0].strip()
        last_tag = max((found.start() for found in TAG.finditer(shared)), default=0)
        opener = extra or shared[last_tag:].strip()
    return ReasoningFormat(opener, closer, reopens_turn) if opener else None


def _mentioned_reasoning(source: str) -> ReasoningFormat | None:
    markers = [each for each in MARKER.findall(source) if _ABOUT_THINKING.search(each)]
    for marker in markers:
        for opening, closing in _PAIRS:
            opener = marker.replace(closing, opening, 1)
            closer = opener.replace(opening, closing, 1)
            # A slash pairs plain tags. Any other pair must be there in full.
            is_plain = "/" in closing and re.fullmatch(r".(think|THINK).", opener)
            if opener != closer and (is_plain or {opener, closer} <= set(markers)):
                return ReasoningFormat(opener, closer)
    return None
