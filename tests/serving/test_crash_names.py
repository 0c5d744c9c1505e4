import pytest

from tests.serving.support import hollow

pytestmark = pytest.mark.slow


def test_an_abort_in_cudas_words_names_the_device_as_status_does(tmp_path):
    with hollow(tmp_path, "llama3-8b", knobs={"pool_kib": 4096}) as server:
        (model,) = server.status()["models"]
        assert [attempt["failure"]["device"] for attempt in model["attempts"] if attempt["failure"]] == ["SIM0"]
        assert "ran out of memory on SIM0" in server.log()
        assert "CUDA0" not in server.log()
