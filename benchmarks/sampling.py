"""What sampling and a JSON schema cost in `chat`: python -m benchmarks.sampling"""

import json
from functools import partial

from benchmarks.harness import SMOL, alternate, markdown, serving

ROUNDS = 15  # The differences are smaller than the noise of one round.

_SCENE = {
    "place": {"type": "string"},
    "day": {"type": "integer"},
    "mood": {"enum": ["calm", "tense", "joyful"]},
    "text": {"type": "string"},
}
# So many scenes that every reply runs to its token limit, as the others do.
_SCENES = {
    "type": "array",
    "minItems": 30,
    "items": {"type": "object", "properties": _SCENE, "required": list(_SCENE)},
}
_STORY = {"type": "object", "properties": {"scenes": _SCENES}, "required": ["scenes"]}

FIELDS = {
    "Greedy": {},
    "Temperature 0.8, `top_p` 0.9": {"temperature": 0.8, "top_p": 0.9},
    "A JSON schema on every request": {
        "response_format": {"type": "json_schema", "json_schema": {"schema": _STORY}}
    },
}


def main() -> None:
    with serving(SMOL) as server:
        contenders = {
            name: partial(server.bench, "chat", "--extra", json.dumps({"ignore_eos": True} | each))
            for name, each in FIELDS.items()
        }
        results = alternate(contenders, ROUNDS)
    for figures in results.values():
        figures["share"] = (
            100 * figures["chat.output_tok_s"] / results["Greedy"]["chat.output_tok_s"]
        )
    columns = {
        "chat.output_tokens": "Tokens",
        "chat.output_tok_s": "Tokens/s",
        "share": "% of greedy",
    }
    print(markdown(results, columns))


if __name__ == "__main__":
    main()
