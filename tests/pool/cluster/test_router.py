from collections import Counter
from types import SimpleNamespace as Stub

from ray.serve._private.common import DeploymentHandleSource, DeploymentID, ReplicaID

from pool.cluster.prefixes import Mark
from pool.cluster.router import PrefixRouter, Route


async def test_a_burst_with_one_prefix_spreads_before_serve_has_counted_it():
    deployment = DeploymentID("replicas")
    router = PrefixRouter(deployment, DeploymentHandleSource.UNKNOWN)
    router.initialize_state()
    replicas = [Stub(replica_id=ReplicaID(name, deployment)) for name in "ab"]
    aggregator = Stub(loads={"a": 0, "b": 0}, slots_per_replica=4)

    def request(number):
        route = Route([Mark(b"prefix", 1.0)], aggregator)
        metadata = Stub(internal_request_id=str(number))
        return Stub(args=[None, route], metadata=metadata, routing_context=Stub())

    router.on_request_routed(request(-1), replicas[0].replica_id, None)
    chosen = [(await router.choose_replicas(replicas, request(n)))[0][0] for n in range(8)]
    names = [each.replica_id.unique_id for each in chosen]
    assert names[:4] == ["a"] * 4
    assert Counter(names) == {"a": 4, "b": 4}
