"""Photos as cameras and web sites save them, in a container that the automatic plan fills."""

import pytest

from tests import rig
from tests.rig.flood import CHAT, about, photo
from tests.rig.server import serve
from tests.rig.small_models import write_projector

pytestmark = pytest.mark.slow


def test_large_photos_are_answered_in_a_container_of_one_gib(tmp_path):
    container, projector = rig.Container(tmp_path / "cgroup", 1024), write_projector(tmp_path / "eyes.gguf")
    with serve(rig.model("thin"), f"--projector={projector}", "-t=1", folder=tmp_path, container=container) as server:
        assert 184 <= server.status()["models"][0]["devices"][0]["traffic"] // 2**20 <= 468
        photos = photo(6000, 4000), photo(4000, 3000, progressive=True), photo(2400, 1600, "WEBP", method=0)
        assert [server.http.post(CHAT, json=about(picture)).status_code for picture in photos] == [200] * 3

        refusal = server.http.post(CHAT, json=about(photos[0][:5000]))
        assert refusal.status_code == 400 and "damaged" in refusal.json()["error"]["message"]
        assert (container.kills, server.metric("worker_restarts_total")) == (0, 0)
