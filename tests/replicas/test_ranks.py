"""A replica with two ranks on the CPU."""

import pytest

from tests.e2e.test_ranks import EVEN, TWO
from tests.support.cluster import replicas_under
from tests.support.server import Server, has_ended, ranks_under, user, wait_until
from tests.support.small_vocabulary import make_small_checkpoint

pytestmark = pytest.mark.replicas


def test_a_replica_starts_its_ranks_and_is_replaced_when_one_dies(tmp_path):
    folder = make_small_checkpoint(tmp_path, **EVEN)
    with Server(folder, "--replicas", 1, *TWO, is_fresh=True) as server:
        answer = server.chat(messages=user("One")).content
        [replica] = replicas_under(server.process)
        ranks = ranks_under(replica)
        assert len(ranks) == 2
        ranks[1].kill()
        wait_until(lambda: all(has_ended(each.pid) for each in (replica, *ranks)))
        wait_until(lambda: server.chat().status == 200)
        assert server.chat(messages=user("One")).content == answer
        assert len(ranks_under(server.process)) == 2
