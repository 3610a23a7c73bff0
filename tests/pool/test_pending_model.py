from unittest import mock

import pytest

from llm.errors import LoadError
from llm.memory.ledger import Ledger
from pool import pending_model
from pool.settings import ModelSettings


def test_a_size_that_does_not_divide_is_refused_before_any_rank_starts(tiny):
    settings = ModelSettings(model=str(tiny), tensor_parallel_size=61)
    with (
        mock.patch.object(pending_model, "open_device", side_effect=AssertionError),
        pytest.raises(LoadError, match="the sizes that fit are"),
    ):
        pending_model.PendingModel(settings, Ledger())
