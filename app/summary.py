"""Logs a summary when a model has loaded, and how to call the server when it is ready."""

import json
import logging
import shlex
from collections.abc import Iterator, Mapping

from yarl import URL

from llm.frontend.request import Task
from pool.service import Stats

log = logging.getLogger(__name__)

_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_EXAMPLES: dict[Task, tuple[str, dict[str, object]]] = {
    "generate": ("v1/chat/completions", {"messages": [{"role": "user", "content": "Hello!"}]}),
    "embed": ("v1/embeddings", {"input": "Hello!"}),
    "score": ("v1/rerank", {"query": "What barks?", "documents": ["Cats purr.", "Dogs bark."]}),
}


def describe_model(name: str, stats: Stats) -> None:
    replicas = {"Replicas": f"{stats.replicas}, each as below"} if stats.replicas else {}
    rows = replicas | stats.facts | {"Pool": str(stats.pool)}
    _log_table(f"Loaded {name}", list(rows.items()))


def describe_server(url: str, models: Mapping[str, Stats], needs_key: bool) -> None:
    address = URL(url)
    address = address.with_host(_LOOPBACK.get(address.host or "", address.host or ""))
    name = min(models, key=lambda name: models[name].task != "generate")
    route, fields = _EXAMPLES[models[name].task]
    body = {"model": name} | fields
    curl = ["curl", shlex.quote(str(address / route))]
    if needs_key:
        curl.append('-H "Authorization: Bearer $OPENAI_API_KEY"')
    curl += ["-d", shlex.quote(json.dumps(body))]
    ways = {
        "API": str(address / "v1"),
        "Browser": f"{address}/",
        "Terminal": f"hotslot chat {shlex.quote(str(address))}",
    }
    if models[name].task != "generate":
        del ways["Terminal"]
    if needs_key:
        ways["Key"] = "the commands read one of yours from OPENAI_API_KEY"
    rows = [*_model_rows(models), *ways.items(), ("curl", " ".join(curl))]
    _log_table(f"Serving {', '.join(models)} on {url}", rows)


def _model_rows(models: Mapping[str, Stats]) -> Iterator[tuple[str, str]]:
    """Local models share a process, so the figure of the last to load covers them all."""
    for number, (name, stats) in enumerate(models.items(), 1):
        context, slots = stats.max_model_len, stats.pool.slots
        yield "Model", f"{name}, with a context of {context:,} tokens and {slots} slots"
        if (memory := stats.facts.get("Memory")) and (stats.replicas or number == len(models)):
            yield "Memory", f"for each replica, {memory}" if stats.replicas else memory


def _log_table(title: str, rows: list[tuple[str, str]]) -> None:
    width = max(len(name) for name, _ in rows)
    lines = (f"  {name:{width}}  {text}" for name, text in rows)
    log.info("%s", "\n".join([title, *lines]))
