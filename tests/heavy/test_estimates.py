"""A dry run predicts a real load."""

import pytest

from tests import rig
from tests.rig.server import serve
from tests.serving.support import complete, in_workers

MODELS = ["llama3-8b", "gemma4-12b", "qwen3-30b-a3b", "qwen35-9b-1m", "smollm2-135m", "tiny-sliding", "tiny-recurrent"]
MODELS += ["qwen35-9b-head"]


@pytest.mark.parametrize("mib", ["24564", "16303,8192"])
@pytest.mark.parametrize("name", MODELS)
def test_each_devices_total_is_within_one_percent(tmp_path, name, mib):
    env = rig.gpu_environment(mib, tmp_path, hollow=True)
    with serve(rig.model(name), "--pin=devices", folder=tmp_path, env=env) as server:
        (attempt,) = server.status()["models"][0]["attempts"]
        held = [int(path.read_text()) for path in sorted(tmp_path.glob("SIM*.pid.*"))]
    predicted, actual = (
        {usage["device"]: usage["weights"] + usage["cache"] + usage["compute"] for usage in attempt[stage]}
        for stage in ("predicted", "actual")
    )
    assert predicted == pytest.approx(actual, rel=0.01)
    assert len(held) == mib.count(",") + 1
    assert held == pytest.approx([predicted[f"SIM{index}"] for index in range(len(held))], rel=0.01), (
        "by the GPU's own count"
    )


def test_an_engine_whose_sizes_cannot_be_read_is_fitted_by_real_loads(tmp_path):
    env = rig.gpu_environment("10000", tmp_path, hollow=True)
    env |= in_workers(tmp_path, "from fitserve.engine.binding import cpp_maps; cpp_maps.LAYOUT = None")
    with serve(rig.model("gemma4-12b"), folder=tmp_path, env=env) as server:
        assert complete(server).usage.completion_tokens == 4
        assert server.metric("gpu_layers", stage="effective") == 49
        assert "estimates are rough" in server.log()


def test_the_expert_cache_takes_what_was_predicted(tmp_path):
    env = rig.gpu_environment("12288", tmp_path, hollow=True)
    flags = "--cpu-moe-layers=24", "-ub=32", "-c=4096", "--load-mode=mmap"  # pinned, they would take 8 GiB of RAM
    with serve(rig.model("qwen3-30b-a3b"), *flags, folder=tmp_path, env=env) as server:
        assert server.status()["models"][0]["effective"]["moe_cache"] > 2**30
        predicted, actual = (
            server.metric("memory_bytes", device="SIM0", stage=stage) for stage in ("predicted", "actual")
        )
        assert predicted == pytest.approx(actual, rel=0.01)
        assert actual > 11500 * 2**20
