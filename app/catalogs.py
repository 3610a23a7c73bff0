"""Chooses where the models run: in this process, or as replicas on Ray."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib.util import find_spec

from app.config.deployment import Deployment
from llm.errors import LoadError
from pool.cluster.environment import prepare_for_ray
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
    prepare_for_ray(os.environ, is_local=not address)
    from pool.cluster.connection import Connection
    from pool.cluster.fleet import Fleet

    with closing(Connection(address)) as connection:
        yield Fleet(connection)
