import subprocess
import sysconfig
from pathlib import Path

import pytest

from tests.heavy.converted import embedding_model
from tests.heavy.support import MAY_BUILD_MODELS, ONE_THREAD
from tests.rig import gpu_environment, model
from tests.rig.server import serve

pytestmark = MAY_BUILD_MODELS

SCHEMATHESIS = Path(sysconfig.get_path("scripts"), "schemathesis")
OPTIONS = ("--checks=not_a_server_error", "--seed=1", "--max-examples=15", "--generation-database=none", "--no-color")
OPTIONS += ("--request-timeout=60",)  # one request may ask for 128 answers
SUBJECTS = {
    "chat": (lambda: model("smollm2-135m"), "."),
    "embedding": (embedding_model, "embeddings|tokenize"),
}


@pytest.mark.parametrize("subject", SUBJECTS)
def test_no_generated_request_causes_a_server_error(subject, tmp_path):
    file, paths = SUBJECTS[subject]
    env = gpu_environment("4096", tmp_path / "gpu", hollow=True)  # it computes nothing
    with serve(file(), "--context=128", "--max-tokens=8", ONE_THREAD, folder=tmp_path, env=env) as server:
        command = [SCHEMATHESIS, "run", f"{server.url}/openapi.json", f"--include-path-regex={paths}", *OPTIONS]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=840)
        assert result.returncode == 0, result.stdout + result.stderr + server.log()[-4000:]
        assert server.metric("prompt_tokens_total") > 0  # some requests were good enough to reach the engine
        assert server.status()["models"][0]["worker_restarts"] == 0
