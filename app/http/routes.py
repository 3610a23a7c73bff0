"""The HTTP API: every route, and what each request passes through."""

from aiohttp import web
from prometheus_client.aiohttp import make_aiohttp_handler

from app.http.access import Access
from app.http.connections import Connections
from app.http.errors import json_errors
from app.http.generation import Generation
from app.http.metrics import Metrics
from app.http.page import Page
from app.http.record import Journal, add_request_id
from app.http.responses import Responses
from app.http.status import Status
from app.state import ServerState
from app.wire.responses.store import ResponseStore

# The only routes that need no key.
OPEN_ROUTES = {"/health", "/v2/health/ready", "/v2/health/live", "/", "/page/{name}"}


def build_app(state: ServerState, connections: Connections) -> web.Application:
    metrics, status, access = Metrics(state), Status(state), Access(state, OPEN_ROUTES)
    store = ResponseStore(lambda: state.settings.response_store_bytes)
    generation, page = Generation(state, metrics), Page()
    responses = Responses(generation, store)
    journal = Journal({*OPEN_ROUTES, "/metrics"}, metrics.count)
    app = web.Application(
        middlewares=[connections.track, journal.keep, json_errors, access.check],
        client_max_size=state.settings.max_body_bytes,
    )
    app.on_response_prepare.extend([add_request_id, access.add_cors_headers])
    for version in ("/v1", "/v3"):  # OVMS serves the same API under /v3.
        app.router.add_post(f"{version}/chat/completions", generation.with_body(generation.chat))
        app.router.add_post(f"{version}/completions", generation.with_body(generation.complete))
        app.router.add_routes(responses.routes(f"{version}/responses"))
        app.router.add_get(f"{version}/models", status.models)
        app.router.add_get(f"{version}/models/{{name:.+}}", status.model)
    app.router.add_post("/v1/messages", generation.with_body(generation.message))
    app.router.add_post("/v1/messages/count_tokens", generation.with_body(generation.count_tokens))
    for version in ("", "/v1", "/v3"):
        app.router.add_post(f"{version}/tokenize", generation.with_body(generation.tokenize))
        app.router.add_post(f"{version}/detokenize", generation.with_body(generation.detokenize))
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
