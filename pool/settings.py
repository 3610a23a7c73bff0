"""The settings of one served model: its engine's, and its graph queue's."""

from collections.abc import Mapping
from typing import Annotated

from llm.settings import Count, EngineSettings, Name, Positive, about

ANY_NAME = "*"


class ModelSettings(EngineSettings, frozen=True, kw_only=True):
    served_model_name: Annotated[
        tuple[Name, ...],
        about(
            "The names that clients may send as `model`. Replies use the first, and `*` accepts "
            "any name. Default: MODEL as you typed it."
        ),
    ] = ()
    graph_queue_size: Annotated[
        int | str | None,
        about(
            "The number of slots, which are built at the start and each run one request at a time. "
            "AUTO is `--max-num-seqs`. 0 or -1 turns the graph queue off. Default: AUTO, or off if "
            "OVMS_GRAPH_QUEUE_OFF=1 or the logits processor is not reusable."
        ),
    ] = None
    max_waiting: Annotated[
        Count, about("The most requests that may wait for a slot. Any more get a 429.")
    ] = 1024
    max_wait_seconds: Annotated[
        Count, about("A request that waits this long for a slot is refused. 0 sets no limit.")
    ] = 300
    max_step_seconds: Annotated[
        Positive, about("An engine whose step makes no progress for this long counts as hung.")
    ] = 300
    trust_request_chat_template: Annotated[
        bool,
        about("Lets a request bring its own `chat_template`. It needs `--graph-queue-size 0`."),
    ] = False
    replicas: Annotated[
        Positive | None,
        about(
            "Runs this many copies of the model on Ray Serve. Each has `--threads` cores, or its "
            "own cards. Default: none, or 1 with `--max-replicas` or `--ray-address`.",
            "min-replicas",
        ),
    ] = None
    max_replicas: Annotated[
        Positive | None, about("Lets Ray Serve add replicas under load, up to this many.")
    ] = None
    target_ongoing_requests: Annotated[
        Positive | None,
        about(
            "The number of requests for each replica that autoscaling aims for. Default: three "
            "quarters of a replica's slots."
        ),
    ] = None
    spare_wait_seconds: Annotated[
        Count,
        about(
            "How long a reload waits for a growing cluster to make room for a spare replica. After "
            "that, it stops an old replica to make room."
        ),
    ] = 0

    @property
    def replica_range(self) -> tuple[int, int]:
        return self.replicas or 1, self.max_replicas or self.replicas or 1


def own_names(models: Mapping[str, ModelSettings]) -> dict[str, str]:
    """Maps every name that a model answers to onto the model's own."""
    return {alias: own for own, each in models.items() for alias in (own, *each.served_model_name)}
