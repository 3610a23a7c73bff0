"""The flags of `hotslot bench`, and its run from first request to report."""

import argparse
import asyncio
import json
import os
import random
from typing import Any

import aiohttp
import msgspec
from tqdm import tqdm

from app.bench.client import BenchError, Client, check_status
from app.bench.report import Figures, summarize, table
from app.bench.workloads import WORKLOADS
from llm.errors import first_line

__all__ = ["BenchError", "add_flags", "run"]

_SILENCE_LIMIT_SECONDS = 600


def add_flags(parser: argparse.ArgumentParser) -> None:
    workloads = "; ".join(f"{name}: {w.description}" for name, w in WORKLOADS.items())
    add = parser.add_argument
    add("url", nargs="?", default="http://127.0.0.1:8000", help="Default: %(default)s.")
    add("--model", help="Default: the first that the server lists.")
    add("--only", type=_names, default=list(WORKLOADS), help=f"Comma-separated. {workloads}.")
    add("--temperature", type=float, default=0, help="Default: 0.")
    add("--seed", type=int, help="Fixes the prompts. Default: new ones, which no cache holds.")
    add("--extra", type=_object, default='{"ignore_eos": true}', help="Default: %(default)s.")
    add("--api-key", default=os.environ.get("OPENAI_API_KEY"), help="Default: OPENAI_API_KEY.")
    add("--json", action="store_true", help="Print JSON instead of a table.")


def run(flags: argparse.Namespace) -> None:
    try:
        results = asyncio.run(_measure(flags))
    except (aiohttp.ClientError, TimeoutError) as error:
        raise BenchError(f"cannot reach {flags.url}: {first_line(error)}") from error
    except (msgspec.DecodeError, LookupError, TypeError) as error:
        raise BenchError(f"{flags.url} does not answer in OpenAI's format: {error!r}") from error
    print(json.dumps(results) if flags.json else table(results))


async def _measure(flags: argparse.Namespace) -> dict[str, Figures]:
    async with aiohttp.ClientSession(
        headers={"Authorization": f"Bearer {flags.api_key}"} if flags.api_key else None,
        timeout=aiohttp.ClientTimeout(sock_connect=10, sock_read=_SILENCE_LIMIT_SECONDS),
        connector=aiohttp.TCPConnector(force_close=True),  # Some servers close after a stream.
    ) as http:
        url = api_root(flags.url)
        model = flags.model or await _first_model(http, url)
        fields = {"model": model, "temperature": flags.temperature} | flags.extra
        client = Client(http, url, fields, random.Random(flags.seed))
        await client.ask(20, 8)  # Warms the server up.
        results = {}
        total = sum(WORKLOADS[name].replies for name in flags.only)
        with tqdm(total=total, unit="request", leave=False) as progress:
            client.on_reply = progress.update
            for name in flags.only:
                progress.set_description(name)
                own, replies = await WORKLOADS[name].run(client)
                results[name] = {k: round(v, 3) for k, v in (own | summarize(replies)).items()}
        return results


def api_root(url: str) -> str:
    """A bare address gets /v1; any other path is taken as the API's root."""
    url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/chat/completions")
    return url if url.count("/") > 2 else f"{url}/v1"


async def _first_model(http: aiohttp.ClientSession, url: str) -> str:
    async with http.get(f"{url}/models") as response:
        await check_status(response)
        return str(msgspec.json.decode(await response.read())["data"][0]["id"])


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
