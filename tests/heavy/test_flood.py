"""No traffic within the limits takes a default server past its container's limit."""

import pytest

from tests.rig import flood

pytestmark = pytest.mark.timeout(900)


@pytest.mark.parametrize("limit_mib", [1024, 3072])
def test_the_costliest_requests_all_at_once_kill_nothing(tmp_path, limit_mib):
    with flood.contained(tmp_path, limit_mib) as (server, container):
        photo = flood.about(flood.photo(6000, 4000, grain=24))
        assert server.http.post(flood.CHAT, json=photo).status_code == 200
        statuses = flood.all_at_once(server)
        assert server.http.post(flood.CHAT, json=photo).status_code == 200
        assert (container.kills, server.metric("worker_restarts_total")) == (0, 0)
    assert statuses[200] and not statuses[500]
    assert limit_mib / 2 < container.peak / flood.MIB < limit_mib
