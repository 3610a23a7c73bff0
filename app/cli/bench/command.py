"""The flags of `hotslot bench`, and its run from first request to report."""

import argparse
import json
import random
from typing import Any

import msgspec
from tqdm import tqdm

from app.cli.api_client import add_server_flags, api_root, connect, first_model
from app.cli.bench.client import Client
from app.cli.bench.report import Figures, summarize, table
from app.cli.bench.workloads import WORKLOADS
from app.cli.interruptible import run_interruptibly


def add_flags(parser: argparse.ArgumentParser) -> None:
    workloads = "; ".join(f"{name}: {w.description}" for name, w in WORKLOADS.items())
    add_server_flags(parser)
    add = parser.add_argument
    add("--only", type=_names, default=list(WORKLOADS), help=f"Comma-separated. {workloads}.")
    add("--temperature", type=float, default=0, help="Default: 0.")
    add("--seed", type=int, help="Fixes the prompts. Default: new ones, which no cache holds.")
    add("--extra", type=_object, default='{"ignore_eos": true}', help="Default: %(default)s.")
    add("--json", action="store_true", help="Print JSON instead of a table.")


def run(flags: argparse.Namespace) -> None:
    results = run_interruptibly(_measure(flags))
    print(json.dumps(results) if flags.json else table(results))


async def _measure(flags: argparse.Namespace) -> dict[str, Figures]:
    url = api_root(flags.url)
    async with connect(url, flags.api_key) as http:
        model = flags.model or await first_model(http, url)
        fields = {"model": model, "temperature": flags.temperature} | flags.extra
        client = Client(http, url, fields, random.Random(flags.seed))
        await client.ask(20, 8)  # Warms the server up.
        results = {}
        total = sum(WORKLOADS[name].replies for name in flags.only)
        with tqdm(total=total, unit="request", leave=False, disable=None) as progress:
            client.on_reply = progress.update
            for name in flags.only:
                progress.set_description(name)
                own, replies = await WORKLOADS[name].run(client)
                results[name] = {k: round(v, 3) for k, v in (own | summarize(replies)).items()}
        return results


def _names(text: str) -> list[str]:
    names = list(dict.fromkeys(name.strip().lower() for name in text.split(",")))
    if unknown := [name for name in names if name not in WORKLOADS]:
        raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(WORKLOADS)}")
    return names


def _object(text: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except msgspec.DecodeError as error:
        raise argparse.ArgumentTypeError(f"not a JSON object: {error}") from error
