import pytest

from tests.support.models import make_small


@pytest.fixture(scope="package")
def small(tmp_path_factory):
    return make_small(tmp_path_factory.mktemp("small"), initializer_range=0.08)
