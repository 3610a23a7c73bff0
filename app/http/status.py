"""The routes that say whether the server and its models are well, OVMS's among them."""

import asyncio

from aiohttp import web

from app.http.errors import ApiError, json_response
from app.state import ServerState
from app.wire.reply import Json
from llm.errors import LoadError, UnavailableError
from llm.frontend.request import Task
from pool.adapted_model import AdaptedModel
from pool.service import ModelService
from pool.settings import ANY_NAME

_MAX_JOINED_NAMES = 16


def find_model(state: ServerState, name: str | None) -> tuple[str, ModelService]:
    """Returns the model and its own name. With one model, or with `*`, `name` may be left out."""
    models, own_names = state.catalog.models, state.catalog.own_names
    if name and (base := models.get(state.adapter_bases.get(name, ""))):
        return name, AdaptedModel(base, name)
    if not name and len(models) == 1:
        [name] = models
    # HOTSLOT_SERVED_MODEL_NAME=a,b gives two names, but a client may ask for the whole value.
    parts = [part.strip() for part in (name or "").split(",", _MAX_JOINED_NAMES)]
    asked = parts[0] if name not in own_names and own_names.keys() >= set(parts) else name
    own = name if name in models else own_names.get(asked or ANY_NAME, own_names.get(ANY_NAME))
    if own and own in models:
        return own, models[own]
    served = ", ".join(map(repr, [*own_names, *state.adapter_bases]))
    if not name:
        raise ApiError(400, f"Name one of the served models: {served}.", "model")
    message = f"The model {name[:200]!r} is not served here. Served: {served}."
    raise ApiError(404, message, "model", "model_not_found")


def refuse_other_task(state: ServerState, model: ModelService, task: Task | None) -> None:
    """Refuses a task that the model does not have, and names the served models that have it."""
    if task is None or (own := model.stats().task) == task:
        return
    able = [name for name, each in state.catalog.models.items() if each.stats().task == task]
    advice = f"Use {' or '.join(map(repr, able))}." if able else "No model served here does."
    does = {
        "generate": "generates text",
        "embed": "makes embeddings",
        "score": "scores and reranks",
    }
    message = f"This model {does[own]}, and the request needs one that {does[task]}. {advice}"
    raise ApiError(400, message, "model", "wrong_task")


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

    async def health(self, http: web.Request) -> web.Response:
        return self._health_of(*self._state.catalog.models)

    async def live(self, http: web.Request) -> web.Response:
        """A draining server is still live: a restart would cut its requests off."""
        if self._state.catalog.has_failed:
            refuse_unless_ready(self._state)
        return json_response({"status": "ok"})

    async def model_ready(self, http: web.Request) -> web.Response:
        name, _ = find_model(self._state, http.match_info["name"])
        return self._health_of(self._state.adapter_bases.get(name, name))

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
