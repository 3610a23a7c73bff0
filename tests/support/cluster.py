"""Ray nodes on this machine, and the processes of replicas."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from pool.cluster.environment import prepare_for_ray
from tests.support.server import kill_with_children

LOOPBACK_RAY = {"RAY_AUTH_MODE": "token"}
prepare_for_ray(LOOPBACK_RAY, is_local=True)
# Not `ray start --head`, which sends requests to other hosts even with usage reporting off.
_HEAD = """
import signal, sys
from pool.cluster.connection import start_ray
print(start_ray(int(sys.argv[1])).address_info["gcs_address"], flush=True)
signal.pause()
"""
# `ray start` refuses to add a node while Ray is held to loopback.
_NODE = """
import signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams
cores, address = int(sys.argv[1]), sys.argv[2]
node = Node(RayParams(gcs_address=address, num_cpus=cores, object_store_memory=10**8,
    include_log_monitor=False, dashboard_agent_listen_port=None, node_manager_port=0))
signal.pause()
"""
_DEMANDS = """
import json, sys
from ray.autoscaler.v2.sdk import get_cluster_resource_state
from ray._raylet import GcsClient
state = get_cluster_resource_state(GcsClient(sys.argv[1]))
groups = (each.requests for each in state.pending_gang_resource_requests)
print(json.dumps([dict(request.resources_bundle) for group in groups for request in group]))
"""


def replicas_under(process):
    found = []
    for child in psutil.Process(process.pid).children(recursive=True):
        with suppress(psutil.Error):
            if "ServeReplica" in " ".join(child.cmdline()):
                found.append(child)
    return found


class Cluster:
    def __init__(self, cores):
        self._nodes = []
        self.head = self._start(sys.executable, "-c", _HEAD, cores, stdout=subprocess.PIPE)

    def __enter__(self):
        self.address = self.head.stdout.readline().strip()
        assert self.address
        return self

    def __exit__(self, *_):
        for node in self._nodes[::-1]:
            self.kill(node)
        self.head.stdout.close()

    def add_node(self, cores):
        return self._start(sys.executable, "-c", _NODE, cores, self.address)

    def unmet_demands(self):
        """The resources of the placement groups for which an autoscaler would add nodes."""
        command = [sys.executable, "-c", _DEMANDS, self.address]
        return json.loads(subprocess.check_output(command, env=os.environ | LOOPBACK_RAY))

    def kill(self, node):
        self._nodes.remove(node)
        kill_with_children(node)

    def _start(self, *command, stdout=subprocess.DEVNULL):
        node = subprocess.Popen(
            list(map(str, command)),
            stdout=stdout,
            text=True,
            cwd=Path(__file__).parents[2],
            env=os.environ | LOOPBACK_RAY,
        )
        self._nodes.append(node)
        return node
