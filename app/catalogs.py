"""Chooses where the models run: in this process, or as replicas on Ray."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib.util import find_spec

from app.config.resolved import ResolvedConfig
from llm.errors import LoadError
from llm.hardware import collect_garbage_less_often
from pool.cluster.environment import prepare_for_ray
from pool.service import Models


@contextmanager
def open_catalog(resolved: ResolvedConfig) -> Iterator[Models]:
    """Opens the local catalog or Ray's. Imports are late: torch is slow, and Ray is optional."""
    collect_garbage_less_often()
    if not resolved.has_replicas:
        from pool.catalog import Catalog

        yield Catalog()
        return
    if not (find_spec("ray") and find_spec("uvicorn")):
        raise LoadError("replicas need Ray Serve: install hotslot[ray], as in pip install '.[ray]'")
    address = resolved.settings.ray_address
    prepare_for_ray(os.environ, is_local=not address)
    from pool.cluster.connection import Connection
    from pool.cluster.ray_catalog import RayCatalog

    with closing(Connection(address)) as connection:
        yield RayCatalog(connection)
