"""A dry run predicts a real load."""

import pytest

from tests import rig
from tests.rig.server import serve

MODELS = ["llama3-8b", "gemma4-12b", "qwen3-30b-a3b", "qwen35-9b-1m", "smollm2-135m", "tiny-sliding", "tiny-recurrent"]


@pytest.mark.parametrize("mib", ["24564", "16303,8192"])
@pytest.mark.parametrize("name", MODELS)
def test_each_devices_total_is_within_one_percent(tmp_path, name, mib):
    with serve(rig.model(name), folder=tmp_path, env=rig.gpu_environment(mib, tmp_path, hollow=True)) as server:
        (attempt,) = server.status()["models"][0]["attempts"]
        held = [int(path.read_text()) for path in sorted(tmp_path.glob("SIM*.pid.*"))]
    predicted, actual = (
        {each["device"]: each["weights"] + each["cache"] + each["compute"] for each in attempt[stage]}
        for stage in ("predicted", "actual")
    )
    assert predicted == pytest.approx(actual, rel=0.01)
    assert len(held) == mib.count(",") + 1
    assert held == pytest.approx([predicted[f"SIM{index}"] for index in range(len(held))], rel=0.01), (
        "by the GPU's own count"
    )
