"""The HTTP API: every route, and what each request passes through."""

from collections.abc import Awaitable, Callable
from functools import partial

from aiohttp import web
from prometheus_client.aiohttp import make_aiohttp_handler

from app.http.access import RESERVED_ROUTES, Access
from app.http.connections import Connections
from app.http.errors import json_errors
from app.http.generation import Generation
from app.http.infill import infill
from app.http.metrics import Metrics
from app.http.model_list import ModelList
from app.http.origins import Origins
from app.http.page import Page
from app.http.pooling import answer_pooled
from app.http.quotas import Quotas, add_rate_limit_headers
from app.http.record import Journal, Trace, add_request_id
from app.http.responses import Responses
from app.http.status import Status
from app.state import ServerState
from app.wire.pooling.embeddings import EmbeddingsBody
from app.wire.pooling.rerank import RerankBody
from app.wire.pooling.score import ScoreBody
from app.wire.responses.store import ResponseStore

# The only routes that need no key.
OPEN_ROUTES = {"/health", "/v2/health/ready", "/v2/health/live", "/api/hello", "/", "/page/{name}"}


def build_app(
    state: ServerState, connections: Connections, trace: Trace | None = None
) -> web.Application:
    metrics, status, access = Metrics(state), Status(state), Access(state, OPEN_ROUTES)
    store = ResponseStore(lambda: state.settings.response_store_bytes)
    generation, page = Generation(state, metrics), Page()
    responses, models = Responses(generation, store), ModelList(state)
    journal = Journal({*OPEN_ROUTES, "/metrics"}, metrics.count, trace)
    origins, quotas = Origins(state), Quotas(exempt=set(RESERVED_ROUTES))
    guards = [origins.check, access.check, quotas.enforce]
    app = web.Application(
        middlewares=[connections.track, journal.keep, json_errors, *guards],
        client_max_size=state.settings.max_body_bytes,
    )
    app.on_response_prepare.extend(
        [add_request_id, origins.add_cors_headers, add_rate_limit_headers]
    )
    posts: dict[str, Callable[[web.Request, bytes], Awaitable[web.StreamResponse]]] = {
        "chat/completions": generation.chat,
        "completions": generation.complete,
        "infill": partial(infill, generation),
        "embeddings": partial(answer_pooled, generation, EmbeddingsBody),
        "rerank": partial(answer_pooled, generation, RerankBody),
        "score": partial(answer_pooled, generation, ScoreBody),
        "messages": generation.message,
        "messages/count_tokens": generation.count_tokens,
        "tokenize": generation.tokenize,
        "detokenize": generation.detokenize,
    }
    # A client's base URL may lack the version, and OVMS serves the same API under /v3.
    for version in ("", "/v1", "/v3"):
        for path, handler in posts.items():
            app.router.add_post(f"{version}/{path}", generation.with_body(handler))
        app.router.add_routes(responses.routes(f"{version}/responses"))
        app.router.add_get(f"{version}/models", models.all)
        app.router.add_get(f"{version}/models/", models.all)
        app.router.add_get(f"{version}/models/{{name:.+}}", models.one)
    app.router.add_post("/v2/rerank", generation.with_body(posts["rerank"]))  # Cohere's path.
    app.router.add_get("/api/hello", status.live)  # Anthropic's agents probe a server with it.
    app.router.add_get("/", page.file)
    app.router.add_get("/page/{name}", page.file)
    app.router.add_get("/health", status.health)
    app.router.add_get("/metrics", make_aiohttp_handler(metrics.registry))
    app.router.add_get("/v2/health/ready", status.health)
    app.router.add_get("/v2/health/live", status.live)
    app.router.add_get("/v2/models/{name:.+}/versions/1/ready", status.model_ready)
    app.router.add_get("/v2/models/{name:.+}/ready", status.model_ready)
    app.router.add_get("/v1/config", status.config)
    app.router.add_post("/v1/config/reload", status.reload)
    return app
