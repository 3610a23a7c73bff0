"""What speculation gains, and what it costs: python -m benchmarks.speculation [SERVER FLAGS]

With --draft-model it measures that model on prose, and otherwise n-gram drafts. Other flags go to
both servers. It fails if speculation changes a text.
"""

import argparse
import colorsys
import inspect
import json
import random
import statistics
import sys
import time
import urllib.request
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from benchmarks.harness import Figures, Server, markdown, serving

# SmolLM2 cannot be trusted to copy a file.
NGRAM_MODEL = "ibm-granite/granite-4.0-350m"
PROSE_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

_FILE = inspect.getsource(colorsys.rgb_to_hls) + "\n" + inspect.getsource(colorsys.rgb_to_hsv)
_WORDS = ["red", "blue", "green", "black", "white", "brown", "pink", "gray", "gold", "orange"]
_STORY = "Write a long story about a lighthouse."
# Each round has its own, so that no one text decides the result.
_TOPICS = [
    "the history of the bicycle",
    "why people keep gardens",
    "how rivers shape a landscape",
    "life in a medieval town",
    "what makes a good teacher",
    "how bread is made",
    "the first voyages across the Pacific",
]

Body = dict[str, Any]


class Reply(NamedTuple):
    text: str
    tokens: int
    speed: float  # In tokens a second, after the first.


def _asking(prompt: str, **fields: Any) -> Body:
    return {"messages": [{"role": "user", "content": prompt}], "temperature": 0, "seed": 1} | fields


def ngram_tasks(model: str, rounds: int) -> dict[str, list[Body]]:
    tokenizer = Tokenizer.from_pretrained(model)
    words = [tokenizer.encode(f" {word}", add_special_tokens=False).ids[0] for word in _WORDS]
    file = f"```python\n{_FILE}```\n"
    tasks = {
        "copy": _asking(f"{file}Repeat this file."),
        "edit": _asking(f"{file}Add type hints to each function. Reply with the whole file."),
        "story": _asking(_STORY, temperature=0.8),
        # The reply is random words. Most runs of three are in the prompt, with other sequels.
        "misses": _asking(
            "Go on: " + " ".join(random.Random(0).choices(_WORDS, k=1500)),
            temperature=2,
            logit_bias=dict.fromkeys(words, 100),
        ),
    }
    return {name: [body] * rounds for name, body in tasks.items()}


def prose_tasks(rounds: int) -> dict[str, list[Body]]:
    topics = [_TOPICS[number % len(_TOPICS)] for number in range(rounds)]
    return {
        "essay": [_asking(f"Write an essay about {topic}.") for topic in topics],
        "story": [_asking(_STORY, temperature=0.8, seed=seed) for seed in range(rounds)],
    }


def ask(server: Server, body: Body) -> Reply:
    body = body | {"stream": True, "stream_options": {"include_usage": True}}
    url = f"{server.url}/v1/chat/completions"
    with urllib.request.urlopen(url, json.dumps(body).encode()) as response:
        events = [(time.perf_counter(), line) for line in response if line.startswith(b"data: {")]
    chunks = [json.loads(line.removeprefix(b"data: ")) for _, line in events]
    deltas = (choice["delta"] for chunk in chunks for choice in chunk["choices"])
    tokens, seconds = chunks[-1]["usage"]["completion_tokens"], events[-1][0] - events[1][0]
    text = "".join(delta.get("content") or "" for delta in deltas)
    return Reply(text=text, tokens=tokens, speed=(tokens - 1) / seconds)


def compare(plain: Server, speculating: Server, bodies: list[Body], max_tokens: int) -> Figures:
    """The servers take turns. Speeds and ratios are medians, and counts are means for a round."""

    def counts() -> Figures:
        kinds = ("draft", "accepted")
        return {k: speculating.metric(f"spec_decode_num_{k}_tokens_total") for k in kinds}

    before, rounds = counts(), []
    for number, body in enumerate(bodies, 1):
        off, on = (ask(each, body | {"max_tokens": max_tokens}) for each in (plain, speculating))
        if off.text != on.text:
            sys.exit(f"Speculation changed a text:\n{off.text!r}\n{on.text!r}")
        print(f"Round {number}: {off.speed:.1f} and {on.speed:.1f} tokens/s", file=sys.stderr)
        rounds.append((off, on))
    ratios = [on.speed / off.speed for off, on in rounds]
    return {
        "off": statistics.median(off.speed for off, _ in rounds),
        "on": statistics.median(on.speed for _, on in rounds),
        "ratio": statistics.median(ratios),
        "lowest": min(ratios),
        "highest": max(ratios),
        "tokens": statistics.mean(on.tokens for _, on in rounds),
    } | {kind: (count - before[kind]) / len(rounds) for kind, count in counts().items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", help=f"Default: {NGRAM_MODEL}, or with a draft {PROSE_MODEL}.")
    parser.add_argument("--draft-model")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--max-tokens", type=int, default=200)
    given, flags = parser.parse_known_args()
    model = given.model or (PROSE_MODEL if given.draft_model else NGRAM_MODEL)
    tasks = prose_tasks(given.rounds) if given.draft_model else ngram_tasks(model, given.rounds)
    drafts = ["--draft-model", given.draft_model] if given.draft_model else []
    with (
        serving(model, *flags) as plain,
        serving(model, *flags, "--speculation", "ngram", *drafts) as speculating,
    ):
        results = {
            name: compare(plain, speculating, bodies, given.max_tokens)
            for name, bodies in tasks.items()
        }
    columns = {"off": "Off, tokens/s", "on": "On, tokens/s", "ratio": "Times"}
    columns |= {"lowest": "Lowest", "highest": "Highest", "tokens": "Tokens"}
    print(markdown(results, columns | {"draft": "Drafted", "accepted": "Right"}))
    print("Every text was the same with speculation as without.")


if __name__ == "__main__":
    main()
