"""The real HTTP server under TLS, and the commands that reach it."""

import contextlib
import datetime
import socket
import ssl
import threading
from types import SimpleNamespace

import httpx
import pytest
import uvloop
from cryptography.hazmat.primitives import serialization
from msgspec.structs import replace

from fitserve.api import limits
from fitserve.api.http.certificate import Certificate
from fitserve.cli import http_server
from fitserve.client.records import recorded
from fitserve.config.options import Config
from tests import rig
from tests.api.scripted import FOREVER, ScriptedModels
from tests.cli.support import fitserve
from tests.rig.certificates import AUTHORITY, write_pair
from tests.rig.server import serve, wait_until


@pytest.fixture
def secure(tmp_path, monkeypatch):
    monkeypatch.setattr(http_server, "TICKS_A_SECOND", 1)
    models = ScriptedModels()
    models.traffic_bounds = replace(models.traffic_bounds, connections=40)
    cert, key = write_pair(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        reloader = SimpleNamespace(reload=None)
        server = http_server.HttpServer(models, Config(), listener, reloader, Certificate(cert, key))
        thread = threading.Thread(target=lambda: uvloop.run(server.serve([listener.dup()])), daemon=True)
        thread.start()
        connections = server.server_state.connections
        url = f"https://127.0.0.1:{port}"
        yield SimpleNamespace(url=url, port=port, cert=cert, key=key, models=models, connections=connections)
        wait_until(lambda: not connections)
        server.should_exit = True
        thread.join(10)


def connect(port):
    return socket.create_connection(("127.0.0.1", port), timeout=20)


def shake_hands(port, name="llm.example.com"):
    context = ssl.create_default_context(cadata=AUTHORITY.cert_pem.bytes().decode())
    return context.wrap_socket(connect(port), server_hostname=name)


def is_closed(link):
    with contextlib.suppress(ConnectionError):
        return link.recv(100) == b""
    return True


@pytest.mark.parametrize("words", [(), ("--port={}",), ("--url=localhost:{}",), ("--url=https://127.0.0.1:{}",)])
def test_commands_trust_the_certificate_of_a_server_on_record(run, secure, words):
    with recorded(run.state, secure.url, secure.cert):
        assert f"{secure.url}: serving" in run("ps", *(word.format(secure.port) for word in words))


def test_chat_and_limit_reach_a_server_on_record(run, secure):
    with recorded(run.state, secure.url, secure.cert):
        assert run("chat", "talker", "Hi").strip() == "Hello"
        run("limit", "--max-vram=1GiB")
    assert secure.models.limits.max_vram


def test_a_server_that_is_not_on_record_must_be_trusted_some_other_way(run, secure, tmp_path, monkeypatch):
    assert "--ssl-cert-file" in run.refusal("ps", "--url", secure.url)
    assert "speaks only https" in run.refusal("ps", "--port", secure.port)
    assert "talker" in run("ps", "--port", secure.port, "--ssl-cert-file", secure.cert)

    AUTHORITY.cert_pem.write_to_path(authority := tmp_path / "ca.crt")
    monkeypatch.setenv("SSL_CERT_FILE", str(authority))
    assert "mismatch" in run.refusal("ps", "--url", secure.url)
    write_pair(tmp_path, "127.0.0.1")
    assert "talker" in run("ps", "--url", secure.url)


def test_no_other_certificate_passes_for_the_named_one(run, secure, tmp_path):
    sibling, _ = write_pair(tmp_path / "other")
    AUTHORITY.cert_pem.write_to_path(authority := tmp_path / "ca.crt")
    for named in (sibling, authority):
        assert "is not trusted" in run.refusal("ps", "--url", secure.url, "--ssl-cert-file", named)
    assert "is not trusted" in run.refusal("chat", "--port", secure.port, "--ssl-cert-file", sibling, "talker", "Hi")
    assert "no PEM certificate" in run.refusal("ps", "--url", secure.url, "--ssl-cert-file", secure.key)

    write_pair(tmp_path, not_after=datetime.datetime(2020, 1, 1))
    assert "expired" in run.refusal("ps", "--url", secure.url, "--ssl-cert-file", secure.cert)


def test_a_renewal_needs_no_restart_and_half_of_one_changes_nothing(secure, tmp_path, caplog):
    new_cert, new_key = write_pair(tmp_path / "new", "new.example.com")
    new_cert.replace(secure.cert)
    shake_hands(secure.port).close()
    assert "keeping the earlier certificate" in caplog.text
    new_key.replace(secure.key)
    shake_hands(secure.port, "new.example.com").close()


def test_connections_that_never_shake_hands_make_way_and_time_out(secure, monkeypatch, caplog):
    with contextlib.ExitStack() as links:
        oldest, *_, newest = [links.enter_context(connect(secure.port)) for _ in range(60)]
        assert is_closed(oldest)
        with shake_hands(secure.port) as link:
            link.sendall(b"GET /health HTTP/1.1\r\n\r\n")
            assert link.recv(12) == b"HTTP/1.1 200"
        monkeypatch.setattr(limits, "SENDING_SECONDS", 0.2)
        assert is_closed(newest)
    with pytest.raises(httpx.TransportError):
        httpx.get(f"http://127.0.0.1:{secure.port}/health", trust_env=False)
    assert not caplog.text


@pytest.mark.parametrize("steps", [["x" * limits.MIB] * 100 + [FOREVER], [FOREVER]], ids=["stops reading", "leaves"])
def test_the_request_of_a_client_that_is_gone_ends(secure, monkeypatch, steps):
    monkeypatch.setattr(limits, "UNREAD_SECONDS", 0.2)
    secure.models.steps = steps
    body = b'{"model": "talker", "prompt": "Hi", "stream": true, "max_tokens": null}'
    with shake_hands(secure.port) as link:
        link.sendall(b"POST /v1/completions HTTP/1.1\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
        assert secure.models.started.wait(20)
        if steps == [FOREVER]:
            link.close()
        assert secure.models.lease_ended.wait(20)


@pytest.mark.parametrize(
    ("cert", "key", "problem"),
    [
        ("tls.crt", None, "needs both"),
        (None, "tls.key", "needs both"),
        ("tls.crt", "missing", "--ssl-key-file: cannot read"),
        ("other", "tls.key", "--ssl-cert-file: cannot read"),
        ("tls.key", "tls.crt", "as PEM text"),
        ("tls.crt", "other/tls.key", "is not the key of"),
        ("tls.crt", "locked.key", "has a password"),
    ],
)
def test_unusable_files_stop_the_start(tmp_path, cert, key, problem):
    write_pair(tmp_path / "other")
    private = serialization.load_pem_private_key(write_pair(tmp_path)[1].read_bytes(), None)
    pem, pkcs8 = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    locked = private.private_bytes(pem, pkcs8, serialization.BestAvailableEncryption(b"password"))
    (tmp_path / "locked.key").write_bytes(locked)
    flags = [f"--ssl-{kind}-file={tmp_path / name}" for kind, name in (("cert", cert), ("key", key)) if name]
    assert problem in fitserve("serve", "none.gguf", f"--state-dir={tmp_path}", *flags, status=1).stderr


@pytest.mark.slow
def test_a_real_server_is_reached_over_tls_and_a_reload_renames_a_key(tmp_path):
    cert, key = write_pair(tmp_path, "127.0.0.1")
    (keys := tmp_path / "keys").write_text("ann: secret\n")
    flags = f"--ssl-cert-file={cert}", f"--ssl-key-file={key}", f"--api-key-file={keys}", "--admin-key=admin"
    env = {"FITSERVE_STATE_DIR": str(tmp_path / "state"), "FITSERVE_ADMIN_KEY": "admin"}
    with serve(
        rig.model("smollm2-135m"), "--context=512", "--threads=1", *flags, folder=tmp_path, wait=False
    ) as server:
        wait_until(lambda: f"ready at https://127.0.0.1:{server.port}" in server.log(), 60)
        for name in ("ann", "bo"):
            keys.write_text(f"{name}: secret\n")
            fitserve("reload", env=env)
            assert fitserve("chat", "--max-tokens=2", f"--api-key-file={keys}", "any", "Hi", env=env).stdout
            wait_until(lambda: f", key {name}\n" in server.log())  # noqa: B023
        with shake_hands(server.port, "127.0.0.1") as idle:
            idle.sendall(b"GET /health HTTP/1.1\r\n\r\n")
            assert idle.recv(12) == b"HTTP/1.1 200"
            server.process.terminate()
            assert server.process.wait(30) == 0
        assert "secret" not in server.log()
        assert "error" not in server.log()
