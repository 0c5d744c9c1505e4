"""Keys, Host, Origin and CORS."""

import httpx
import pytest

from tests.api.asking import GENERATING_ROUTES
from tests.api.scripted import ScriptedModels, serving

OPEN = ["/health", "/readyz", "/metrics", "/docs", "/openapi.json"]
GUARDED_POSTS = [*GENERATING_ROUTES, "/v1/messages/count_tokens", "/v1/embeddings", "/tokenize", "/detokenize"]
PREFLIGHT = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,x-stainless-os"}


@pytest.fixture
def stranger(server):
    with httpx.Client(base_url=server.url, trust_env=False) as http:
        yield http


@pytest.fixture(scope="module")
def keyless():
    """A client of a server that has no key and takes itself to be on the network."""
    with (
        serving(ScriptedModels(), loopback=False, allowed_hosts=("llm.example",)) as url,
        httpx.Client(base_url=url, trust_env=False) as http,
    ):
        yield http


def test_only_probes_metrics_and_the_reference_are_open(stranger):
    assert {stranger.get(path).status_code for path in OPEN} == {200}
    refusals = [stranger.get(path) for path in ("/status", "/v1/models", "/v1/models/smollm2-135m")]
    refusals += [stranger.post(path, json={}) for path in GUARDED_POSTS]
    assert {refusal.status_code for refusal in refusals} == {401}
    errors = [refusal.json()["error"] for refusal in refusals]
    assert {error.get("code", error["type"]) for error in errors} == {"invalid_api_key", "authentication_error"}


def test_head_is_answered_as_get_is(stranger):
    assert [stranger.head(path).status_code for path in ("/health", "/readyz", "/status")] == [200, 200, 401]


@pytest.mark.parametrize(
    ("header", "value", "status"),
    [
        ("Authorization", "Bearer {}", 200),
        ("Authorization", "bearer {}", 200),
        ("X-Api-Key", "{}", 200),
        ("Authorization", "Bearer {}x", 401),
        ("Authorization", "Basic {}", 401),
        ("Authorization", "Bearer", 401),
        ("Authorization", "Bearer ключ", 401),
    ],
)
def test_key(server, stranger, header, value, status):
    response = stranger.get("/v1/models", headers={header: value.format(server.client.api_key).encode()})
    assert response.status_code == status
    assert server.client.api_key not in response.text


def test_configured_origin_gets_cors_headers_even_on_errors(stranger):
    origin = {"Origin": "https://app.example"}
    preflight = stranger.options("/v1/chat/completions", headers=origin | PREFLIGHT)
    assert (preflight.status_code, preflight.headers["access-control-allow-origin"]) == (204, origin["Origin"])
    assert "authorization" in preflight.headers["access-control-allow-headers"].lower()
    refusal = stranger.post("/v1/chat/completions", headers=origin, json={})
    assert (refusal.status_code, refusal.headers["access-control-allow-origin"]) == (401, origin["Origin"])


def test_other_origins_get_none(server):
    origin = {"Origin": "https://app.example.evil.test"}
    for response in (
        server.http.options("/v1/completions", headers=origin | PREFLIGHT),
        server.http.post("/v1/completions", headers=origin, json={"prompt": "Hi"}),
    ):
        assert response.is_client_error
        assert "access-control-allow-origin" not in response.headers


@pytest.mark.parametrize(
    ("host", "status"),
    [
        *((host, 200) for host in ("localhost:8080", "LOCALHOST", "llm.localhost", "127.0.0.2:1", "[::1]:8080")),
        *((host, 403) for host in ("evil.test", "localhost.evil.test", "127.0.0.1.evil.test", "[broken")),
    ],
)
def test_host_on_loopback(stage, host, status):
    assert stage.http.get("/v1/models", headers={"Host": host}).status_code == status


@pytest.mark.parametrize("origin", ["https://evil.test", "null", "http://127.0.0.1:1"])
def test_foreign_page_cannot_post(stage, origin):
    body = b'{"model": "talker", "prompt": "Hi"}'
    response = stage.http.post(
        "/v1/completions", content=body, headers={"Origin": origin, "Content-Type": "text/plain"}
    )
    assert (response.status_code, response.json()["error"]["code"]) == (403, "origin_not_allowed")
    assert not stage.models.answers


def test_own_page_passes_and_cors_is_off(stage):
    response = stage.http.get("/status", headers={"Origin": stage.url})
    assert response.status_code == 200
    assert "access-control-allow-origin" not in response.headers


@pytest.mark.parametrize(
    "options", [{"allowed_hosts": ("LLM.example",)}, {"allowed_hosts": ("*.example",)}, {"loopback": False}]
)
def test_further_hosts_and_keys(options):
    with serving(ScriptedModels(), api_keys=("one", "two"), **options) as url:
        headers = {"Host": "llm.example:443", "Authorization": "Bearer two"}
        assert httpx.get(f"{url}/v1/models", headers=headers, trust_env=False).status_code == 200


@pytest.mark.parametrize(
    ("host", "origin", "status"),
    [
        ("any.name:8080", None, 200),
        ("192.0.2.7:8080", "http://192.0.2.7:8080", 200),
        ("localhost:8080", "http://localhost:8080", 200),
        ("llm.example", "https://llm.example", 200),
        ("localhost:8080", "https://evil.test", 403),
        ("192.0.2.7:8080", "null", 403),
        ("evil.test:8080", "http://evil.test:8080", 403),  # its name was pointed at this server
    ],
)
def test_without_a_key_foreign_pages_are_refused_on_every_address(keyless, host, origin, status):
    headers = {"Host": host} | ({"Origin": origin} if origin else {})
    body = {"model": "talker", "prompt": "Hi"}
    assert keyless.post("/v1/completions", json=body, headers=headers).status_code == status
