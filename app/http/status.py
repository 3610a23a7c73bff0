"""The routes that say what is served and whether it is well, OVMS's among them."""

import asyncio
import time

from aiohttp import web

from app.http.errors import ApiError, json_response
from app.state import ServerState
from app.wire.reply import Json
from llm.errors import LoadError, UnavailableError
from pool.service import ModelService


def find_model(state: ServerState, name: str | None) -> tuple[str, ModelService]:
    """With one model, the name may be left out."""
    models = state.catalog.models
    if not name and len(models) == 1:
        [name] = models
    if name and name in models:
        return name, models[name]
    served = ", ".join(map(repr, models))
    if not name:
        raise ApiError(400, f"Name one of the served models: {served}.", "model")
    message = f"The model {name[:200]!r} is not served here. Served: {served}."
    raise ApiError(404, message, "model", "model_not_found")


def refuse_unless_ready(state: ServerState) -> None:
    if state.catalog.has_failed:
        raise UnavailableError("The engine has failed.")
    if state.catalog.is_draining:
        raise ApiError(503, "The server is shutting down.", code="shutting_down")


def _versions_of(model: ModelService) -> Json:
    state = "LOADING" if model.stats().replicas == 0 else "AVAILABLE"
    status = {"error_code": "OK", "error_message": "OK"}
    return {"model_version_status": [{"version": "1", "state": state, "status": status}]}


class Status:
    def __init__(self, state: ServerState) -> None:
        self._state = state
        self._created = int(time.time())

    async def health(self, http: web.Request) -> web.Response:
        return self._health_of(*self._state.catalog.models)

    async def live(self, http: web.Request) -> web.Response:
        """A draining server is still live: a restart would cut its requests off."""
        if self._state.catalog.has_failed:
            refuse_unless_ready(self._state)
        return json_response({"status": "ok"})

    async def model_ready(self, http: web.Request) -> web.Response:
        return self._health_of(find_model(self._state, http.match_info["name"])[0])

    async def models(self, http: web.Request) -> web.Response:
        data = list(map(self._description, self._state.catalog.models))
        return json_response({"object": "list", "data": data})

    async def model(self, http: web.Request) -> web.Response:
        return json_response(self._description(http.match_info["name"]))

    async def config(self, http: web.Request) -> web.Response:
        return self._config_status(200)

    async def reload(self, http: web.Request) -> web.Response:
        refuse_unless_ready(self._state)
        # A client that leaves must not stop the reload half way.
        outcome = await asyncio.shield(self._state.reload())
        if isinstance(outcome, LoadError):
            raise ApiError(412, f"The configuration is not applied: {outcome}")
        return self._config_status(201 if outcome else 200)

    def _health_of(self, *names: str) -> web.Response:
        refuse_unless_ready(self._state)
        if any(self._state.catalog.models[name].stats().replicas == 0 for name in names):
            raise ApiError(503, "A model has no replica at the moment.", code="no_replica")
        return json_response({"status": "ok"})

    def _config_status(self, status: int) -> web.Response:
        models = self._state.catalog.models
        return json_response({name: _versions_of(each) for name, each in models.items()}, status)

    def _description(self, name: str) -> Json:
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "hotslot",
            "max_model_len": find_model(self._state, name)[1].stats().max_model_len,
        }
