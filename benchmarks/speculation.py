"""What speculation gains, and what it costs: python -m benchmarks.speculation [SERVER FLAGS]"""

import colorsys
import inspect
import json
import random
import sys
import time
import urllib.request
from functools import partial
from typing import Any

from tokenizers import Tokenizer

from benchmarks.harness import Figures, Server, alternate, markdown, serving

# SmolLM2 cannot be trusted to copy a file.
MODEL = "ibm-granite/granite-4.0-350m"
ROUNDS = 7

_FILE = inspect.getsource(colorsys.rgb_to_hls) + "\n" + inspect.getsource(colorsys.rgb_to_hsv)
_WORDS = ["red", "blue", "green", "black", "white", "brown", "pink", "gray", "gold", "orange"]
_TOKENIZER = Tokenizer.from_pretrained(MODEL)


def _token_of(text: str) -> int:
    [token] = _TOKENIZER.encode(text, add_special_tokens=False).ids
    return int(token)


TASKS = {
    "copy": (f"```python\n{_FILE}```\nRepeat this file.", {}),
    "edit": (
        f"```python\n{_FILE}```\nAdd type hints to each function. Reply with the whole file.",
        {},
    ),
    "story": ("Write a long story about a lighthouse.", {"temperature": 0.8}),
    # The reply is random words of ten. Most runs of three are in the prompt, with other sequels.
    "misses": (
        "Go on: " + " ".join(random.Random(0).choices(_WORDS, k=1500)),
        {"temperature": 2, "logit_bias": {_token_of(f" {word}"): 100 for word in _WORDS}},
    ),
}


def decode_speed(server: Server, task: str) -> Figures:
    prompt, fields = TASKS[task]
    body: dict[str, Any] = {"messages": [{"role": "user", "content": prompt}], "max_tokens": 200}
    body |= {"temperature": 0, "seed": 1, "stream": True, "stream_options": {"include_usage": True}}
    url = f"{server.url}/v1/chat/completions"
    with urllib.request.urlopen(url, json.dumps(body | fields).encode()) as response:
        events = [(time.perf_counter(), line) for line in response if line.startswith(b"data: {")]
    (first, _), (last, usage) = events[1], events[-1]
    return {"speed": (json.loads(usage[6:])["usage"]["completion_tokens"] - 1) / (last - first)}


def compare(plain: Server, speculating: Server, task: str) -> Figures:
    def counts() -> Figures:
        kinds = ("draft", "accepted")
        return {k: speculating.metric(f"spec_decode_num_{k}_tokens_total") for k in kinds}

    before, servers = counts(), {"off": plain, "ngram": speculating}
    found = alternate({n: partial(decode_speed, s, task) for n, s in servers.items()}, ROUNDS)
    off, ngram = (found[name]["speed"] for name in servers)
    drafts = {kind: (count - before[kind]) / ROUNDS for kind, count in counts().items()}
    return {"off": off, "ngram": ngram, "ratio": ngram / off, **drafts}


def main() -> None:
    serve = partial(serving, MODEL, *sys.argv[1:])
    with serve() as plain, serve("--speculation", "ngram") as speculating:
        results = {task: compare(plain, speculating, task) for task in TASKS}
    columns = {"off": "Off, tokens/s", "ngram": "`ngram`, tokens/s", "ratio": "Times"}
    print(markdown(results, columns | {"draft": "Tokens drafted", "accepted": "Right"}))


if __name__ == "__main__":
    main()
