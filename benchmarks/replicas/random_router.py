"""The router to beat."""

import random

from ray.serve.request_router import RunningReplica

from pool.cluster.router import PrefixRouter, Route


class RandomRouter(PrefixRouter):
    def _choose(self, route: Route, replicas: dict[str, RunningReplica]) -> str:
        return random.choice(list(replicas))
