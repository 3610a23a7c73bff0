import re
from pathlib import Path

import pytest

from pool.cluster import ray_internals

_PRIVATE = re.compile(r"\bray(\.\w+)*\.(_|experimental)|[(, ]_[a-z]\w*=|\)\._[a-z]|unittest")


def test_no_other_module_uses_rays_private_parts():
    modules = Path(ray_internals.__file__).parent.glob("*.py")
    users = [path.name for path in modules if _PRIVATE.search(path.read_text())]
    assert users == ["ray_internals.py"]


def test_a_ray_that_starts_its_api_server_in_another_way_is_refused(monkeypatch):
    monkeypatch.delattr(ray_internals.Node, "start_api_server")
    with pytest.raises(AttributeError, match="start_api_server"):
        ray_internals.leave_out_api_server()
