"""Ray nodes on this machine, and the processes of replicas."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from pool.cluster.environment import prepare_for_ray

LOOPBACK_RAY = {}
prepare_for_ray(LOOPBACK_RAY, is_local=True)
# Not `ray start --head`, which sends requests to other hosts even with usage reporting off.
_HEAD = """
import signal, sys
from pool.cluster.connection import start_ray
print(start_ray(int(sys.argv[1])).address_info["gcs_address"], flush=True)
signal.pause()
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
        flags = ["--address", self.address, "--num-cpus", cores, "--object-store-memory", 10**8]
        return self._start(Path(sys.executable).with_name("ray"), "start", "--block", *flags)

    def kill(self, node):
        """All its processes at once, as in a power cut."""
        self._nodes.remove(node)
        for process in [*psutil.Process(node.pid).children(recursive=True), node]:
            with suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGKILL)
        node.wait()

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
