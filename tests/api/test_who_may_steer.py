"""Each kind of server, asked by each kind of caller."""

import contextlib
import http.client
import logging
from functools import cache

import httpx
import pytest

from tests.api.scripted import ScriptedModels, serving

API_KEY, ADMIN_KEY = "client-secret", "admin-secret"
ACTIONS = {
    "/models/load": {"model": "talker"},
    "/models/unload": {"model": "talker"},
    "/models/forget": {"model": None},
    "/limits": {"max_vram": "8GiB"},
}
TRAITS = {
    "plain": {},
    "api-key": {"api_keys": (API_KEY,)},
    "admin-key": {"admin_key": ADMIN_KEY},
    "network": {"loopback": False},
    "hosts": {"allowed_hosts": ("llm.example",)},
    "cors": {"cors_origins": ("*",)},
}
FOREIGN_PAGES = [
    {"Origin": "https://other.example"},
    {"Origin": "null"},
    {"Origin": ""},
    {"Origin": "http://127.0.0.1:1"},
    {"Origin": "https://other.example", "Content-Type": "application/x-www-form-urlencoded"},
    {"Origin": "https://other.example", "Content-Type": "text/plain"},
    {"Origin": "https://other.example", "Sec-Fetch-Site": "same-origin"},
    {"Sec-Fetch-Site": "cross-site", "Content-Type": "multipart/form-data"},
    {"Sec-Fetch-Site": "same-site"},
]


def bearer(key):
    return {"Authorization": f"Bearer {key}"} if key else {}


class Server:
    def __init__(self, models, client):
        self.models, self.http = models, client
        self.origin = str(client.base_url).rstrip("/")

    def steer(self, headers):
        """The status that every action gets. A refused one must not have reached the models."""
        self.models.reset()
        (status,) = {self.http.post(path, json=body, headers=headers).status_code for path, body in ACTIONS.items()}
        assert len(self.models.actions) == (len(ACTIONS) if status == 200 else 0)
        return status


@pytest.fixture(scope="module")
def server_with():
    with contextlib.ExitStack() as running:

        @cache
        def start(traits):
            models = ScriptedModels()
            options = {name: value for trait in traits.split() for name, value in TRAITS[trait].items()}
            url = running.enter_context(serving(models, **options))
            return Server(models, running.enter_context(httpx.Client(base_url=url, trust_env=False, verify=False)))

        yield start


@pytest.mark.parametrize(
    ("traits", "shown", "with_no_key", "with_api_key", "with_admin_key"),
    [
        ("plain", "open", 200, 200, 200),  # to this server, neither is a key
        ("cors", "open", 200, 200, 200),
        ("api-key", "off", 403, 403, 403),
        ("network", "off", 403, 403, 403),
        ("hosts", "off", 403, 403, 403),
        ("network api-key", "off", 403, 403, 403),
        ("admin-key", "admin_key", 401, 401, 200),
        ("admin-key api-key", "admin_key", 401, 401, 200),
        ("admin-key hosts", "admin_key", 401, 401, 200),
        ("admin-key network cors", "admin_key", 401, 401, 200),
        ("admin-key network api-key", "admin_key", 401, 401, 200),
    ],
)
def test_who_may_steer(server_with, traits, shown, with_no_key, with_api_key, with_admin_key):
    server, expected = server_with(traits), [with_no_key, with_api_key, with_admin_key]
    own_page = {"Origin": server.origin, "Sec-Fetch-Site": "same-origin"}
    for caller in ({}, own_page):
        assert [server.steer(caller | bearer(key)) for key in (None, API_KEY, ADMIN_KEY)] == expected
    assert server.http.get("/status", headers=bearer(API_KEY)).json()["steering"] == shown


@pytest.mark.parametrize("traits", ["plain", "cors", "admin-key", "admin-key network cors"])
def test_a_foreign_page_never_steers(server_with, traits):
    assert {server_with(traits).steer(page | bearer(ADMIN_KEY)) for page in FOREIGN_PAGES} == {403}


def test_a_page_that_cors_admits_reads_the_limits_but_its_preflight_wins_it_nothing(server_with):
    server, page = server_with("cors"), {"Origin": "https://other.example"}
    server.models.reset()
    for path in ACTIONS:
        server.http.options(path, headers=page | {"Access-Control-Request-Method": "POST"})
    assert server.models.actions == []
    assert server.steer(page) == 403
    assert server.http.get("/limits", headers=page).status_code == 200


@pytest.mark.parametrize(
    ("traits", "status"), [("plain", 403), ("cors", 403), ("network", 403), ("admin-key network cors", 401)]
)
def test_a_page_that_points_its_own_domain_at_the_server_does_not_steer(server_with, traits, status):
    rebound = {"Host": "other.example", "Origin": "http://other.example", "Sec-Fetch-Site": "same-origin"}
    assert server_with(traits).steer(rebound) == status


@pytest.mark.parametrize("header", ["Forwarded", "Via", "X-Forwarded-For", "X-Forwarded-Host", "X-Real-IP"])
def test_what_a_proxy_passed_on_is_not_local(server_with, header):
    proxied, plain = {header: "127.0.0.1"}, server_with("plain")
    assert plain.steer(proxied) == 403
    assert plain.http.get("/status", headers=proxied).json()["steering"] == "off"
    assert server_with("admin-key").steer(proxied | bearer(ADMIN_KEY)) == 200


def test_the_own_page_steers_through_a_proxy_that_keeps_the_host(server_with):
    page = {"Host": "llm.example", "Origin": "https://llm.example", "X-Forwarded-Proto": "https"}
    assert server_with("admin-key hosts").steer(page | bearer(ADMIN_KEY)) == 200


@pytest.mark.parametrize(
    "sent", [f"Bearer {ADMIN_KEY}x", f"Bearer {ADMIN_KEY[:-1]}", f"Basic {ADMIN_KEY}", "Bearer", "Bearer ключ"]
)
def test_only_the_whole_admin_key_steers(server_with, sent):
    assert server_with("admin-key").steer({"Authorization": sent.encode()}) == 401


def test_no_spelling_or_method_gets_an_api_key_past_the_check(server_with):
    server = server_with("admin-key api-key")
    server.models.reset()
    spellings = ["/models/unload/", "//models/unload", "/models//unload", "/models/%75nload", "/models%2Funload"]
    spellings += ["/models/unload?x=/health", "/health/../models/unload", "/v1/models/unload", "/MODELS/UNLOAD"]
    asked = [("POST", path) for path in spellings] + [(method, "/models/unload") for method in ("GET", "PUT", "HEAD")]
    for method, path in asked:
        # httpx would tidy the paths.
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.http.base_url.port)) as link:
            link.request(method, path, b'{"model": "talker"}', bearer(API_KEY))
            assert link.getresponse().status in (401, 404, 405), path
    assert server.models.actions == []


def test_the_admin_key_reads_the_status_and_the_limits_and_is_no_api_key(server_with):
    client, paths = server_with("admin-key api-key").http, ("/status", "/limits", "/v1/models")
    read = {
        key: [client.get(path, headers=bearer(key)).status_code for path in paths] for key in (None, API_KEY, ADMIN_KEY)
    }
    assert read == {None: [401, 401, 401], API_KEY: [200, 200, 200], ADMIN_KEY: [200, 200, 401]}
    is_admin = [client.get("/status", headers=bearer(key)).json()["is_admin"] for key in (API_KEY, ADMIN_KEY)]
    assert is_admin == [False, True]
    assert client.post("/tokenize", json={"content": "Hi"}, headers=bearer(ADMIN_KEY)).status_code == 401


def test_the_log_says_who_steered_and_what_was_refused_but_shows_no_key(server_with, caplog):
    server = server_with("admin-key api-key")
    with caplog.at_level(logging.INFO, "fitserve"):
        server.steer(bearer(API_KEY))
        server.steer(bearer(ADMIN_KEY))
    fields = [record.fields for record in caplog.records]
    assert [(line["event"], line["status"], line.get("by")) for line in fields] == [
        *[("request", 401, None)] * len(ACTIONS),
        *[("steering", 200, "admin key")] * len(ACTIONS),
    ]
    assert "secret" not in caplog.text + str(fields) + server.http.get("/metrics").text
