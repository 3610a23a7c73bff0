"""The time to the first token for one image, against transformers: python -m benchmarks.images

Each contender gets the same JPEG files, and decodes, resizes and encodes each anew.
"""

import argparse
import base64
import io
import json
import statistics
import sys
import time
import urllib.request
from collections.abc import Callable
from functools import partial

import numpy as np
from PIL import Image

from benchmarks.harness import Figures, alternate, markdown, output_of, serving
from llm.backends.cpu.topology import default_threads

SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "What is in this image?"
SIZE = (1024, 768)
TIMED_IMAGES = 2  # After one that warms up.
DTYPES = ("bfloat16", "float32")


def photo(seed: int) -> bytes:
    coarse = np.random.default_rng(seed).integers(0, 256, (48, 64, 3), np.uint8)
    Image.fromarray(coarse).resize(SIZE, Image.Resampling.BICUBIC).save(
        file := io.BytesIO(), "JPEG"
    )
    return file.getvalue()


def timed(first_token: Callable[[bytes], int]) -> Figures:
    """`first_token` returns the number of the prompt's tokens."""
    seconds = []
    for file in [photo(seed) for seed in range(1 + TIMED_IMAGES)]:
        started = time.perf_counter()
        tokens = first_token(file)
        seconds.append(time.perf_counter() - started)
    return {"seconds": statistics.mean(seconds[1:]), "tokens": tokens}


def with_hotslot(model: str) -> Figures:
    with serving(model) as server:

        def first_token(file: bytes) -> int:
            url = f"data:image/jpeg;base64,{base64.b64encode(file).decode()}"
            image = {"type": "image_url", "image_url": {"url": url}}
            content = [image, {"type": "text", "text": QUESTION}]
            body = {"messages": [{"role": "user", "content": content}], "max_tokens": 1}
            address = f"{server.url}/v1/chat/completions"
            with urllib.request.urlopen(address, json.dumps(body).encode()) as response:
                return json.load(response)["usage"]["prompt_tokens"]

        return timed(first_token)


def with_transformers(model: str, dtype: str) -> Figures:
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor

    torch.set_num_threads(default_threads())
    processor = AutoProcessor.from_pretrained(model)
    network = AutoModelForImageTextToText.from_pretrained(model, dtype=dtype)

    def first_token(file: bytes) -> int:
        image = {"type": "image", "image": Image.open(io.BytesIO(file))}
        inputs = processor.apply_chat_template(
            [{"role": "user", "content": [image, {"type": "text", "text": QUESTION}]}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        network.generate(**inputs.to(network.dtype), max_new_tokens=1, do_sample=False)
        return inputs["input_ids"].shape[1]

    return timed(first_token)


def in_own_process(model: str, dtype: str) -> Figures:
    command = [sys.executable, "-m", "benchmarks.images", model, "--only-transformers", dtype]
    return json.loads(output_of(command))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=SMOL_VLM)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only-transformers", choices=DTYPES, help="Prints one round as JSON.")
    given = parser.parse_args()
    if given.only_transformers:
        print(json.dumps(with_transformers(given.model, given.only_transformers)))
        return
    peers = {f"transformers, {each}": partial(in_own_process, given.model, each) for each in DTYPES}
    results = alternate({"hotslot": partial(with_hotslot, given.model)} | peers, given.rounds)
    print(markdown(results, {"seconds": "First token, s", "tokens": "Prompt tokens"}))
    ratio = min(results[name]["seconds"] for name in peers) / results["hotslot"]["seconds"]
    print(f"hotslot's first token comes {ratio:.2f} times as soon as transformers' best.")


if __name__ == "__main__":
    main()
