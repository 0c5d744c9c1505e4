"""Each real agent, through `fitserve launch`."""

import json

import pytest

from tests.heavy.agents.desk import FINISHED, READS, TASK, UNATTENDED, call, reading
from tests.rig.certificates import write_pair
from tests.rig.server import free_port

pytestmark = pytest.mark.timeout(900)  # the first test on a machine installs the agents


def requests_in(log):
    events = [json.loads(line) for line in log.splitlines() if line.startswith("{")]
    return [event for event in events if event["event"] == "request" and event["route"].startswith("/v1")]


@pytest.mark.parametrize("agent", UNATTENDED)
def test_it_calls_a_tool_sends_the_result_and_finishes_on_a_server_of_its_own(desk, agent):
    notes = desk.project / "notes.txt"
    notes.write_text("The key is under the mat.\n")
    desk.script(reading(agent, notes), FINISHED)
    own = desk.home / ".codex/config.toml"
    before = own.read_text()

    flags = f"--port={free_port()}", "--log-format=json", f"--state-dir={desk.folder}"
    result = desk.launch(agent, *desk.model, *flags, "--", *UNATTENDED[agent])

    assert FINISHED in result.stdout
    first, second = desk.prompts("turn")
    result_shown = second.rpartition("<tool_response>")[2]
    assert ("image" if agent == "codex" else "under the mat") in result_shown
    assert "x-anthropic-billing-header" not in first
    last = requests_in((desk.folder / f"launch-{agent}.log").read_text())[-1]
    assert last["prompt_tokens"] - last["cached_tokens"] < 400
    assert own.read_text() == before


@pytest.mark.parametrize("agent", UNATTENDED)
def test_it_reaches_a_server_whose_certificate_is_from_a_private_authority(desk, agent):
    cert, key = write_pair(desk.folder, "127.0.0.1")
    desk.script(FINISHED)
    flags = f"--ssl-cert-file={cert}", f"--ssl-key-file={key}", f"--port={free_port()}", f"--state-dir={desk.folder}"
    result = desk.launch(agent, *desk.model, *flags, "--", *UNATTENDED[agent])
    assert "ready at https://" in result.stderr
    assert FINISHED in result.stdout


@pytest.mark.parametrize("agent", READS)
def test_it_compacts_after_an_overflow_and_goes_on(desk, agent):
    """It was told of a longer context than the server now has, as after a fallback."""
    files = [desk.project / f"{index}.txt" for index in range(5)]
    for path in files:
        path.write_text(("Something important happened yesterday, and it is in the notes. " * 14 + "\n") * 48)
    desk.script(*(reading(agent, path) for path in files), FINISHED)
    flags = f"--port={(port := free_port())}", "--context=262144", "--print"
    script = desk.launch(agent, *desk.model, *flags, "--", *UNATTENDED[agent]).stdout
    with desk.server("--context=40960") as server:
        result = desk.run("/bin/sh", "-c", script.replace(f":{port}", f":{server.port}"))
        errors = [request["error"] for request in requests_in(server.log())]
    assert "context_length_exceeded" in errors
    assert desk.prompts("summary")
    assert FINISHED in result.stdout


def test_codex_takes_a_patch_through_its_custom_tool(desk):
    patch = '*** Begin Patch\n*** Add File: a.txt\n+say "hi"\n*** End Patch\n'
    desk.script(call("apply_patch", input=patch), FINISHED)
    with desk.server("--id=gpt-5.5") as server:  # it offers that tool only to a model that it knows
        assert FINISHED in desk.launch("codex", f"--port={server.port}", "--", *UNATTENDED["codex"]).stdout
    first, second = desk.prompts("turn")
    assert "It must match this lark grammar" in first
    assert f"<parameter=input>\n{patch}\n</parameter>" in second.partition(TASK)[2]
    assert not (desk.project / "a.txt").exists(), "its sandbox is still read-only"
