"""Takes other servers' flags out of a command line, and works out the settings that they give."""

import difflib
import logging
import math
import re
from collections import deque
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import msgspec

from app.cli.other_servers.rules import Alias, Refused, Rule, Unneeded
from app.cli.other_servers.table import HF_FILE, KV_UNIFIED, RULES
from app.config.sources import NAMES, Entry, canonical, convert_all, find_option
from llm.errors import LoadError

log = logging.getLogger(__name__)

# A long word with one dash is no flag. It may be a key, which no message must show.
_FLAG = re.compile(r"(--[\w.-]+|-[A-Za-z][\w.-]{0,7})(?:=(.*))?", re.DOTALL)
# After a switch, these are meant as its value, and must not be taken for MODEL.
_TRUTH_VALUES = {"true", "false", "on", "off", "yes", "no", "0", "1"}


def _spelling(flag: str) -> str:
    """Letter case matters only in short flags, where llama.cpp has both `-c` and `-C`."""
    return canonical(flag) if flag.startswith("--") else flag


def _rules_by_flag() -> dict[str, list[Rule]]:
    by_flag: dict[str, list[Rule]] = {}
    for rules in RULES.values():
        for rule in rules:
            for flag in rule.flags:
                by_flag.setdefault(_spelling(flag), []).append(rule)
    return by_flag


_RULES_BY_FLAG = _rules_by_flag()


@dataclass
class Translation:
    arguments: list[str] = field(default_factory=list)  # Those that are left for argparse.
    settings: dict[str, Entry] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)  # Each is a reason not to start.
    ignored: dict[str, list[str]] = field(default_factory=dict)  # Flags, by the reason.
    caveats: list[str] = field(default_factory=list)

    def log_notes(self) -> None:
        if self.ignored:
            notes = (f"{', '.join(flags)}: {reason}" for reason, flags in self.ignored.items())
            log.info("Ignoring flags that hotslot does not need. %s", " ".join(notes))
        for caveat in self.caveats:
            log.warning("%s", caveat)


def translate(arguments: list[str], own_flags: Collection[str]) -> Translation:
    """Goes on after a problem, so that one message can list them all."""
    result, words = Translation(), deque(arguments)
    while words and words[0] != "--":
        word = words.popleft()
        if not (found := _FLAG.fullmatch(word)):
            result.arguments.append(word)
            continue
        flag, value = _spelling(found[1]), found[2]
        # vLLM sets one key of an object with a dot, as in --limit-mm-per-prompt.image 2.
        rules = _RULES_BY_FLAG.get(flag) or _refusals_of(flag.partition(".")[0])
        following = words[0] if words and not _FLAG.fullmatch(words[0]) else None
        if value is None and following is not None and _takes(rules, following):
            rule, value = _rule_for(rules, following), following
            if rule or flag not in own_flags:
                words.popleft()
        else:
            rule = _rule_for(rules, value)
        if rule:
            _apply(result, rule, flag, value)
            # What follows is MODEL. Left in place, it would join a list such as --api-key's.
            if words and not words[0].startswith("-"):
                result.arguments.insert(0, words.popleft())
        elif flag in own_flags or (not rules and _has_attached_value(flag, own_flags)):
            result.arguments.append(word)
        else:
            result.problems.append(_misuse(flag, rules) if rules else _unknown(flag, own_flags))
    result.arguments += words
    _join_repository_and_file(result)
    _check_values(result)
    _share_out_context(result)
    return result


def _refusals_of(flag: str) -> list[Rule]:
    return [rule for rule in _RULES_BY_FLAG.get(flag, ()) if not isinstance(rule, Alias)]


def _takes(rules: list[Rule], word: str) -> bool:
    """Whether the word after a flag is the flag's value."""
    is_truth_value = word.lower() in _TRUTH_VALUES
    return any(is_truth_value or rule.needs_value or rule.covers(word) for rule in rules)


def _rule_for(rules: list[Rule], value: str | None) -> Rule | None:
    return next((rule for rule in rules if rule.covers(value)), None)


def _has_attached_value(flag: str, own_flags: Collection[str]) -> bool:
    """As in `hotslot batch -iFILE`."""
    return flag[:2] in own_flags and flag[:2] != "-h"


def _misuse(flag: str, rules: list[Rule]) -> str:
    if any(rule.value.isupper() for rule in rules):
        return f"{flag} needs a value."
    values = [value for rule in rules for value in rule.listed_values]
    return f"{flag} takes {'one of ' + ', '.join(values) if values else 'no value'}."


def _unknown(flag: str, own_flags: Collection[str]) -> str:
    if (whole := flag.partition(".")[0]) != flag and whole in own_flags:
        return f"{flag} is not a flag. Give {whole} one whole JSON object."
    usable = [
        name
        for name, rules in _RULES_BY_FLAG.items()
        if not all(isinstance(rule, Refused) for rule in rules)
    ]
    # The opposite of a flag is spelt much like it.
    is_negative = flag.startswith("--no-")
    known = [name for name in (*own_flags, *usable) if name.startswith("--no-") == is_negative]
    close = [name for name in known if name.lstrip("-") == flag.lstrip("-")]
    if len(flag) > len("-ngl"):  # Among short flags, a near miss is another flag altogether.
        close += difflib.get_close_matches(flag, known, n=1, cutoff=0.8)
        close += [name for name in known if name.startswith(flag)]
    hint = f"Did you mean {close[0]}?" if close else "Leave it out, or see --help."
    return f"{flag} is not a flag of hotslot. {hint}"


def _apply(result: Translation, rule: Rule, flag: str, value: str | None) -> None:
    # Only a listed value is shown, since any other may be a secret.
    typed = f"{flag} {value}" if value and rule.needs_value and rule.listed_values else flag
    if isinstance(rule, Refused):
        result.problems.append(f"{typed} is not supported. {rule.advice}")
    elif isinstance(rule, Unneeded):
        result.ignored.setdefault(rule.reason, []).append(typed)
        # It may ask for the default again, as the second flag of `-ngl 0 -ngl 99` does.
        result.settings = {k: entry for k, entry in result.settings.items() if entry.origin != flag}
    elif isinstance(rule, Alias):
        _set(result, rule, flag, rule.to or value or "")
        if rule.caveat:
            result.caveats.append(f"{typed}: {rule.caveat}")


def _set(result: Translation, alias: Alias, flag: str, text: str) -> None:
    option, earlier = find_option(alias.setting), result.settings.get(alias.setting)
    value: Any = text.split(",") if alias.setting == NAMES else text
    if option and option.is_object:
        value = {alias.key: _as_json(text)} if alias.key else _as_json(text)
        if earlier and isinstance(earlier.value, dict) and isinstance(value, dict):
            flag, value = f"{earlier.origin} with {flag}", earlier.value | value
            earlier = None
    # A flag that is repeated replaces its earlier value, as hotslot's own do.
    if earlier and earlier.origin != flag and earlier.value != value:
        result.problems.append(
            f"{earlier.origin} and {flag} both stand for --{canonical(alias.setting)}, with "
            "different values. Leave one out."
        )
    result.settings[alias.setting] = Entry(flag, alias.setting, value)


def _as_json(text: str) -> Any:
    """Text that is neither a number nor JSON stays text, for the setting to refuse."""
    with suppress(msgspec.DecodeError, RecursionError):
        return msgspec.json.decode(text)
    with suppress(ValueError):
        if math.isfinite(number := float(text)):  # JSON has no `.5`.
            return number
    return text


def _join_repository_and_file(result: Translation) -> None:
    if not (file := result.settings.pop(HF_FILE, None)):
        return
    if repository := result.settings.get("model"):
        name = f"{repository.value.partition(':')[0]}:{file.value}"
        result.settings["model"] = repository._replace(value=name)
    else:
        result.problems.append(f"{file.origin} needs -hf, which names the repository.")


def _check_values(result: Translation) -> None:
    for entry in result.settings.values():
        try:
            if entry.name != KV_UNIFIED:
                convert_all([entry])
        except LoadError as error:
            result.problems.append(f"{error}.")


def _share_out_context(result: Translation) -> None:
    """llama-server divides `-c` among its `-np` slots, unless their cache is unified."""
    is_unified = result.settings.pop(KV_UNIFIED, None)
    context, slots = (result.settings.get(name) for name in ("max_model_len", "max_num_seqs"))
    if result.problems or is_unified or not (context and slots):
        return
    values = convert_all([context, slots])
    total, count = values["max_model_len"], values["max_num_seqs"] or 1
    if context.origin in ("-c", "--ctx-size") and total and count > 1:
        result.settings["max_model_len"] = context._replace(value=total // count)
        result.caveats.append(
            f"{context.origin} {total} is divided among {count} slots, as llama-server does, so a "
            f"request has {total // count} tokens. --max-model-len sets one request's context."
        )
