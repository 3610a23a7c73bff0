"""What LoRA adapters cost in `chat`, with 16 clients on 8 of them: python -m benchmarks.adapters"""

import argparse
import asyncio
import json
import random
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import count, cycle
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from app.cli.api_client import Reply, api_root, connect
from app.cli.bench.client import Client
from app.cli.bench.report import summarize
from app.cli.bench.workloads import WORKLOADS
from benchmarks.harness import SMOL, WIDTHS, Figures, Median, Server, alternate, markdown, serving
from benchmarks.workloads import flags_for
from llm.models.config import read_config
from llm.models.registry import describe
from llm.weights.checkpoint import Checkpoint
from llm.weights.lora.updates import adaptable
from llm.weights.model_name import ADAPTER_CONFIG, ADAPTER_WEIGHTS

ADAPTERS, RANK = 8, 16
BASELINE, SPEED = "A server without adapters", "output_tok_s"


def write_adapter(model: str, folder: Path, seed: int) -> Path:
    """Adapts every linear layer but the output matrix, weakly enough that replies stay text."""
    weights, tensors = describe(read_config(Checkpoint(model))).weights, {}
    normal = partial(torch.randn, generator=torch.Generator().manual_seed(seed))
    for matrix in adaptable(weights):
        for part in matrix.layouts[0] if matrix is not weights.head else ():
            outputs, inputs = part.shape
            module = f"base_model.model.model.{part.name.removesuffix('.weight')}"
            tensors[f"{module}.lora_A.weight"] = normal(RANK, inputs) * inputs**-0.5
            tensors[f"{module}.lora_B.weight"] = normal(outputs, RANK) * 0.002
    folder.mkdir()
    save_file(tensors, folder / ADAPTER_WEIGHTS)
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": 2 * RANK}
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config))
    return folder


@dataclass
class ClientsOnModels(Client):
    """Each of a workload's clients is a task, and keeps the model that it is first given."""

    model_of: defaultdict[object, str] = field(default_factory=defaultdict)

    async def ask(self, *arguments: Any, **options: Any) -> Reply:
        fields = self.fields | {"model": self.model_of[asyncio.current_task()]}
        return await Client(self.http, self.url, fields, self.rng).ask(*arguments, **options)


def chat(server: Server, models: list[str], seeds: Iterator[int]) -> Figures:
    async def measure() -> Figures:
        url, fields = api_root(server.url), {"temperature": 0, "ignore_eos": True}
        async with connect(url, None) as http:
            model_of: defaultdict[object, str] = defaultdict(cycle(models).__next__)
            rng = random.Random(next(seeds))
            client = ClientsOnModels(http, url, fields, rng, model_of=model_of)
            await client.ask(20, 8)  # Warms the server up.
            _, replies = await WORKLOADS["chat"].run(client)
        return summarize(replies)

    return asyncio.run(measure())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--weights", choices=WIDTHS, default="bf16")
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    names = [f"adapter-{number}" for number in range(ADAPTERS)]
    serve = partial(serving, flags.model, *flags_for(flags.weights))
    with tempfile.TemporaryDirectory() as folder:
        modules = [
            f"{name}={write_adapter(flags.model, Path(folder, name), seed)}"
            for seed, name in enumerate(names)
        ]
        with serve() as plain, serve("--lora-modules", *modules) as adapted:
            # In each round, all contenders get the same new prompts.
            contenders = {
                BASELINE: partial(chat, plain, [flags.model], count()),
                "The base model, beside adapters": partial(chat, adapted, [flags.model], count()),
                f"{ADAPTERS} adapters of rank {RANK}": partial(chat, adapted, names, count()),
            }
            results = alternate(contenders, flags.rounds)
    for figures in results.values():
        rounds = zip(figures[SPEED].samples, results[BASELINE][SPEED].samples, strict=True)
        figures["share"] = Median(100 * own / baseline for own, baseline in rounds)
    print(markdown(results, {SPEED: "`chat`, tokens/s", "share": "% of the first row"}))


if __name__ == "__main__":
    main()
