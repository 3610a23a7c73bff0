import json
import os
import subprocess
import sys

import pytest

from pool.cluster.environment import prepare_for_ray
from tests.support.server import DEADLINE

# Ray calls these back in order, on one thread.
TWO_FAILING_CALLBACKS = """
import concurrent.futures, functools, threading, ray
from app.logs import set_up_logs
from pool.cluster.connection import Connection

class CancelledJustTooLate(concurrent.futures.Future):
    def done(self):
        return not self.cancel()

set_up_logs("json")
connection, called = Connection(None), threading.Event()
ray.get(result := ray.remote(lambda: 1).remote())
result._on_completed(
    functools.partial(ray._raylet._set_future_helper, py_future=CancelledJustTooLate())
)
result._on_completed(lambda _: 1 / 0)
result._on_completed(lambda _: called.set())
called.wait()
connection.close()
"""


@pytest.mark.replicas
def test_rays_faults_are_logged_in_our_format_and_a_late_result_is_none():
    prepare_for_ray(environment := dict(os.environ), is_local=True)
    command = [sys.executable, "-c", TWO_FAILING_CALLBACKS]
    ran = subprocess.run(command, env=environment, capture_output=True, timeout=DEADLINE)
    assert ran.returncode == 0, ran.stderr
    lines = map(json.loads, ran.stderr.splitlines())
    [fault] = [line for line in lines if line["level"] == "ERROR"]
    assert "ZeroDivisionError" in fault["traceback"]
