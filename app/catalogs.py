"""Chooses where the models run: in this process, or as replicas on Ray."""

import os
import secrets
from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib.util import find_spec

from app.config.deployment import Deployment
from llm.errors import LoadError
from pool.service import Models


@contextmanager
def open_catalog(deployment: Deployment) -> Iterator[Models]:
    """The imports wait until here: torch takes seconds, and Ray may not be installed."""
    if not deployment.has_replicas:
        from pool.catalog import Catalog

        yield Catalog()
        return
    if not (find_spec("ray") and find_spec("uvicorn")):
        raise LoadError("replicas need Ray Serve: install hotslot[ray], as in pip install '.[ray]'")
    address = deployment.settings.ray_address
    os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_SERVE_LOG_TO_STDERR": "0"}
    if not address:
        # Despite its name, this keeps Ray on loopback on any system.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        # Otherwise Ray would write one to the home folder.
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex())
        # Ray would start an idle Python process for each core.
        os.environ |= {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}
    from pool.cluster.connection import Connection
    from pool.cluster.fleet import Fleet

    with closing(Connection(address, deployment.models.values())) as connection:
        yield Fleet(connection)
