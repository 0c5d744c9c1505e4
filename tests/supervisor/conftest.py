import asyncio

import pytest

from fitserve.fit.memory import Host
from fitserve.fit.recovery import retry
from fitserve.fit.sizes import GiB
from fitserve.planning import source, surveyor
from fitserve.supervisor import fleet
from tests.supervisor.warm_stubs import fork_stub


@pytest.fixture(autouse=True)
def short_waits_and_a_roomy_host(monkeypatch, caplog):
    monkeypatch.setattr(retry, "LONGEST_PAUSE", 0.01)
    monkeypatch.setattr(fleet, "RETRY_A_FAILED_MODEL_AFTER", 0)
    monkeypatch.setattr(source, "SETTLE_SECONDS", 0.05)
    monkeypatch.setattr(surveyor, "read_host", lambda **_: Host(total=64 * GiB, free=60 * GiB))
    monkeypatch.setattr(asyncio, "create_subprocess_exec", fork_stub)
    caplog.set_level("INFO", "fitserve")
    yield
    assert not [record for record in caplog.get_records("call") if record.exc_info], "a bug was logged"
