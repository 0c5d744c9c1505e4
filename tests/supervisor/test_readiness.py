"""Whether the server can answer, when the download of a model fails and later succeeds."""

import pytest

from fitserve.supervisor import fleet
from tests.supervisor.stage import Stage, on_a_loop, until


@pytest.mark.parametrize(
    ("models", "is_ready", "state"),
    [
        ({"late": {"load": "demand", "downloads": True}}, False, "unloaded"),
        ({"late": {"load": "demand", "downloads": True}, "other": {}}, True, "unloaded"),
        ({"late": {"load": "start", "downloads": True}, "other": {"load": "demand"}}, True, "ready"),
    ],
)
@on_a_loop
async def test_a_model_is_unserved_until_its_download_is_tried_again(tmp_path, monkeypatch, models, is_ready, state):
    monkeypatch.setattr(fleet, "RETRY_A_DOWNLOAD_AFTER", 0.01)
    stage = Stage(tmp_path, models)
    (tmp_path / "late").unlink()
    async with stage:
        await stage.fleet.started.wait()
        assert (stage.fleet.ready, stage.fleet.unserved()) == (is_ready, ["late"])
        (tmp_path / "late").write_text("1")
        await until(lambda: not stage.fleet.unserved() and stage.status("late").state == state)
        assert stage.fleet.ready
