"""Logs a summary when a model has loaded, and how to call the server when it is ready."""

import json
import logging
import shlex
from collections.abc import Mapping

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
    _log_table(f"Loaded {name}", replicas | stats.facts | {"Pool": str(stats.pool)})


def describe_server(url: str, models: Mapping[str, Task], needs_key: bool) -> None:
    address = URL(url)
    address = address.with_host(_LOOPBACK.get(address.host or "", address.host or ""))
    name = min(models, key=lambda name: models[name] != "generate")
    route, fields = _EXAMPLES[models[name]]
    body = {"model": name} | fields
    curl = ["curl", shlex.quote(str(address / route))]
    if needs_key:
        curl.append('-H "Authorization: Bearer $OPENAI_API_KEY"')
    curl += ["-d", shlex.quote(json.dumps(body))]
    ways = {"Browser": f"{address}/", "Terminal": f"hotslot chat {shlex.quote(str(address))}"}
    if models[name] != "generate":
        del ways["Terminal"]
    if needs_key:
        ways["Key"] = "the commands read one of yours from OPENAI_API_KEY"
    _log_table(f"Serving {', '.join(models)} on {url}", ways | {"curl": " ".join(curl)})


def _log_table(title: str, rows: dict[str, str]) -> None:
    width = max(map(len, rows))
    lines = (f"  {name:{width}}  {text}" for name, text in rows.items())
    log.info("%s", "\n".join([title, *lines]))
