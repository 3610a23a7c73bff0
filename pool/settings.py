"""The settings of one served model: its engine's, and its graph queue's."""

from collections.abc import Mapping
from typing import Annotated

from llm.settings import Count, EngineSettings, Name, Positive, about

ANY_NAME = "*"


class ModelSettings(EngineSettings, frozen=True, kw_only=True):
    served_model_name: Annotated[
        tuple[Name, ...],
        about(
            "The model's names in the API. The first is its own, and `*` matches any name. "
            "Default: MODEL as given."
        ),
    ] = ()
    graph_queue_size: Annotated[
        int | str | None,
        about(
            "Slots in the graph queue: a number, AUTO (`max-num-seqs`), or 0 or -1 for a fresh "
            "context for each request. Default: AUTO, or off if OVMS_GRAPH_QUEUE_OFF=1 or the "
            "logits processor is not reusable."
        ),
    ] = None
    max_waiting: Annotated[Count, about("Most requests that may wait for a slot.")] = 1024
    max_wait_seconds: Annotated[
        Count, about("A request that gets no slot in this time is refused. 0 is no limit.")
    ] = 300
    max_step_seconds: Annotated[
        Positive, about("An engine whose step makes no progress for this long counts as hung.")
    ] = 300
    trust_request_chat_template: Annotated[
        bool, about("Let a request bring its own `chat_template`. Needs the graph queue off.")
    ] = False
    replicas: Annotated[
        Positive | None,
        about(
            "Runs this many copies of the model on Ray Serve, each with `threads` cores or its "
            "cards. Default: none, or 1 with `max-replicas` or `ray-address`.",
            "min-replicas",
        ),
    ] = None
    max_replicas: Annotated[
        Positive | None, about("Lets Ray Serve add replicas under load, up to this many.")
    ] = None
    target_ongoing_requests: Annotated[
        Positive | None,
        about(
            "Requests a replica that autoscaling aims for. Default: three quarters of its slots."
        ),
    ] = None
    spare_wait_seconds: Annotated[
        Count,
        about(
            "How long a reload waits for a cluster that grows to make room for a spare replica, "
            "before it stops an old one instead."
        ),
    ] = 0

    @property
    def replica_range(self) -> tuple[int, int]:
        return self.replicas or 1, self.max_replicas or self.replicas or 1


def own_names(models: Mapping[str, ModelSettings]) -> dict[str, str]:
    """Maps every name that a model answers to onto the model's own."""
    return {alias: own for own, each in models.items() for alias in (own, *each.served_model_name)}
