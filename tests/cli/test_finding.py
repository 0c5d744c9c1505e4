"""Which server a command reaches, and who gets to see a key."""

import subprocess
import sys

import pytest

from fitserve.client import records
from fitserve.client.records import recorded, running_servers
from tests.api.scripted import ScriptedModels, serving
from tests.cli.steering import closed_port, port_of, stranger

KEYS = "--api-key=reader-secret", "--admin-key=admin-secret"
COMMANDS = [["ps"], ["load", "a"], ["unload"], ["limit"], ["limit", "--margin=1GiB"]]


@pytest.fixture(scope="module")
def url():
    with serving(ScriptedModels()) as address:
        yield address


def passing_for_fitserve(otherwise):
    return stranger(
        lambda path: (200, {}, b'{"info": {"title": "fitserve"}}') if path == "/openapi.json" else otherwise
    )


def test_a_server_is_found_on_any_port_for_as_long_as_it_runs(run, url):
    with recorded(run.state, url):
        assert run("ps").startswith(url)
    assert "no server is running" in (line := run.refusal("ps")) and "`fitserve serve`" in line
    assert list((run.state / "servers").iterdir()) == []


def test_the_record_of_a_killed_server_does_not_count(tmp_path):
    script = (
        "import pathlib, sys; from fitserve.client.records import recorded\n"
        "with recorded(pathlib.Path(sys.argv[1]), 'address'): print(flush=True); input()"
    )
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], stdin=-1, stdout=-1) as process:
        process.stdout.readline()
        assert [record.url for record in running_servers(tmp_path)] == ["address"]
        process.kill()
    (path,) = (tmp_path / "servers").iterdir()
    with path.open("rb") as another_reader:
        records._lock(another_reader, alone=False)
        assert running_servers(tmp_path) == []
    assert not path.exists()


def test_a_state_folder_that_cannot_be_written_is_only_a_warning(tmp_path, caplog):
    (file := tmp_path / "file").touch()
    with recorded(file, "address"):
        assert running_servers(file) == []
    assert "need --url" in caplog.text


def test_a_record_from_another_container_is_not_followed(run, url, monkeypatch):
    monkeypatch.setattr(records, "_this_network", iter(["theirs", "ours"]).__next__)
    with recorded(run.state, url):
        assert "no server is running" in run.refusal("ps")


def test_several_servers_are_listed_and_each_way_of_naming_one_works(run, url, tmp_path, monkeypatch):
    (config := tmp_path / "fitserve.toml").write_text(f"port = {port_of(url)}")
    with closed_port() as port, recorded(run.state, url), recorded(run.state, other := f"http://127.0.0.1:{port}"):
        line = run.refusal("unload", "talker")
        assert "2 servers" in line and f"--url {url}" in line and f"--url {other}" in line
        for flag in (f"--url={url}", f"--url={url}/v1/", f"--url={url[7:]}", f"--port={port_of(url)}"):
            assert run("ps", flag).startswith(url)
        monkeypatch.delenv("FITSERVE_PORT")
        assert run("ps", f"--config={config}").startswith(url)


def test_a_named_server_that_is_down_is_not_replaced_by_another(run, url, monkeypatch):
    with closed_port() as port, recorded(run.state, url):
        monkeypatch.setenv("FITSERVE_PORT", str(port))
        line = run.refusal("unload", "talker")
    assert f"no server is running at http://127.0.0.1:{port}" in line and f"--url {url}" in line


def test_an_open_server_on_the_usual_port_needs_no_record(run, url):
    run.make_usual(port_of(url))
    assert run("ps", *KEYS).startswith(url)


@pytest.mark.parametrize("words", COMMANDS, ids=" ".join)
def test_a_guessed_server_gets_no_key_even_if_it_passes_for_fitserve(run, words):
    with passing_for_fitserve((401, {}, b"")) as (address, heard):
        run.make_usual(port_of(address))
        assert f"--url {address}" in run.refusal(*words, *KEYS)
    assert len(heard) == 2 and "secret" not in "".join(heard)


@pytest.mark.parametrize("words", [("chat", "any", "Hi"), ("launch", "claude", "--print")], ids=" ".join)
def test_nor_does_it_get_one_with_the_prompts(run, words):
    with passing_for_fitserve((401, {}, b"")) as (address, heard):
        run.make_usual(port_of(address))
        assert f"--port {port_of(address)}" in run.refusal(*words, "--api-key=secret")
        assert "secret" not in "".join(heard)
        run.refusal(*words, "--api-key=secret", f"--port={port_of(address)}")
        assert "secret" in heard[-1]


@pytest.mark.parametrize("answer", [(200, {}, b'{"status": "ok"}'), (404, {}, b"<html>"), (401, {}, b"")])
def test_a_stranger_gets_no_key_even_if_it_is_named(run, answer):
    with stranger(lambda _: answer) as (address, heard):
        line = run.refusal("load", "a", f"--url={address}", *KEYS)
    assert "is not fitserve" in line and "another --port" in line
    assert heard and "secret" not in "".join(heard)


def test_a_key_does_not_follow_a_redirect(run):
    with (
        stranger(lambda _: (200, {}, b"{}")) as (elsewhere, heard),
        passing_for_fitserve((302, {"Location": elsewhere}, b"")) as (address, _),
    ):
        assert "302" in run.refusal("ps", f"--url={address}", *KEYS)
    assert heard == []


def test_no_proxy_in_the_environment_gets_a_key(run, url, monkeypatch):
    with stranger(lambda _: (200, {}, b"{}")) as (proxy, heard):
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        for name in ("http_proxy", "HTTP_PROXY", "all_proxy"):
            monkeypatch.setenv(name, proxy)
        assert run("ps", f"--url={url}", *KEYS).startswith(url)
    assert heard == []


@pytest.mark.parametrize("body", [b"", b"[]", b'{"models": [{"id": 1}]}'])
def test_a_status_that_cannot_be_read_is_one_line(run, body):
    with passing_for_fitserve((200, {}, body)) as (address, _):
        assert address in run.refusal("ps", f"--url={address}")


@pytest.mark.parametrize(
    "text", ["", "8080", "file:///x", "http://", "a b", "x:port", "x:99999", "u:secret@x", "[::1", "a..b"]
)
def test_a_bad_url_is_refused_before_anything_is_sent(run, text, monkeypatch):
    monkeypatch.delattr("fitserve.client.finding.Client")
    assert (line := run.refusal("ps", f"--url={text}")).startswith("fitserve: --url is not") and "secret" not in line
