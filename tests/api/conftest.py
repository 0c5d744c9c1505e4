import warnings

import httpx
import openai
import pytest

from tests.api.scripted import ScriptedModels, serving
from tests.rig import model
from tests.rig.server import serve

KEY = "sk-test-4f9d2c"


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    """The real command with the real small model. Its `http` and `client` send the key."""
    flags = ["--threads=1", "--context=2048", "--parallel=4", "--max-queue=8"]
    flags += [f"--api-key={KEY}", "--cors-origins=https://app.example"]
    with serve(model("smollm2-135m"), *flags, folder=tmp_path_factory.mktemp("api")) as running:
        running.http.headers["Authorization"] = f"Bearer {KEY}"
        running.client.api_key = KEY
        yield running


@pytest.fixture
def client(server):
    return server.client


class Stage:
    """The real app in front of scripted models."""

    def __init__(self, models, url, http):
        self.models, self.url, self.http = models, url, http
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key="-", max_retries=0, _strict_response_validation=True)


@pytest.fixture(scope="package")
def shared_stage():
    models = ScriptedModels()
    with serving(models) as url, httpx.Client(base_url=url, trust_env=False, timeout=30) as http:
        yield Stage(models, url, http)


@pytest.fixture
def stage(shared_stage):
    shared_stage.models.reset()
    return shared_stage


@pytest.fixture(autouse=True)
def allow_legacy_completions():
    warnings.filterwarnings("ignore", "deprecated$", DeprecationWarning)  # the client's whole word on that route
