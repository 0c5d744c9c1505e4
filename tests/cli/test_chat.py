"""`fitserve chat`, through a pseudo-terminal and through pipes."""

import io
import json
import re
import socket
import sys

import msgspec
import pexpect
import pytest

from fitserve.cli.chat.screen import Screen
from fitserve.client.http import Client
from fitserve.client.records import recorded, running_servers
from tests import rig
from tests.api.scripted import ScriptedModels, model_status, serving
from tests.cli.steering import stranger
from tests.cli.support import fitserve
from tests.rig.server import free_port
from tests.rig.terminal import say, terminal, wait_for_prompt
from tests.serving.support import real

FRANCE = "What is the capital of France? One word."
UP, BACKSPACE = "\x1b[A", "\x7f"


def chat(server, folder, *flags):
    words = "-m", "fitserve", "chat", f"--port={server.port}", f"--state-dir={folder}", *flags
    return terminal(sys.executable, *words)


def test_piped_input_gets_a_plain_answer_from_a_server_that_then_ends(tmp_path):
    flags = f"--state-dir={tmp_path}", f"--port={(port := free_port())}", "--temperature=0", "-t=1", "-c=512"
    result = fitserve("chat", rig.model("smollm2-135m"), *flags, typed=f"{FRANCE}\r\n".encode("utf-16"))
    assert "Paris" in result.stdout and "tokens" not in result.stdout and result.stdout.endswith("\n")
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))
    assert "is empty" in fitserve("chat", *flags, status=1).stderr


def test_a_talk_with_editing_history_and_a_context_that_fills(tmp_path):
    with real(tmp_path, "-c=256") as server, chat(server, tmp_path, "--temperature=0") as child:
        wait_for_prompt(child)
        first = say(child, f"{FRANCE}xx{BACKSPACE * 2}")
        assert "Paris" in first and re.search(r"tokens a second, \d+ of 256 tokens of context", first)
        say(child, "/clear")
        assert "Paris" in say(child, UP * 2)
        assert "The context is full" in say(child, "Say yes. " + "a " * 200)
        assert "maximum context length is 256" in say(child, "a " * 300)
        child.sendeof()
        child.expect(pexpect.EOF)
        assert child.wait() == 0
    history = tmp_path / "chat-history"
    assert FRANCE in history.read_text() and history.stat().st_mode & 0o077 == 0


@pytest.fixture
def scripted(tmp_path):
    """A server on record in the state folder, on a port that nobody names."""
    models = ScriptedModels()
    models.statuses[-1] = model_status("sizer", embedding=True)
    with serving(models) as url, recorded(tmp_path, url):
        yield models


def test_commands_change_the_conversation_and_never_reach_the_model(tmp_path, scripted):
    with terminal(sys.executable, "-m", "fitserve", "run", "talker", f"--state-dir={tmp_path}") as child:
        wait_for_prompt(child)
        assert "/system" in say(child, "/help") and "org/seer" in say(child, "/model")
        assert "did you mean /model?" in say(child, "/modle x") and "unknown command" in say(child, "/save")
        assert "temperature:" in say(child, "/set temperature hot")
        assert "error" in say(child, "/model nobody") and "writes no text" in say(child, "/model sizer")
        for command in ('/set system """Be\rbrief."""', "/set parameter num_predict 9", "/model org/seer"):
            assert "error" not in say(child, command)
        assert scripted.answers == []

        say(child, '"""one\r  two\r/exit\r"""')
        say(child, "/etc/hosts\x1b\ris a file")
        turns = "system\nBe\nbrief.", "user\none\n  two\n/exit", "assistant\nHello", "user\n/etc/hosts\nis a file"
        assert scripted.prompt_text.startswith("".join(f"<|im_start|>{turn}<|im_end|>\n" for turn in turns))
        assert scripted.answers[-1].max_tokens == 9

        say(child, "/system none")
        say(child, "Hi")
        assert scripted.prompt_text.startswith("<|im_start|>user")


def test_run_takes_a_question_after_what_is_piped_in(tmp_path, scripted):
    words = "run", "chatty", f"--state-dir={tmp_path}", "--think", "Sum", "it up"
    assert fitserve(*words, typed="A diff.\n").stdout == "Hello\n"
    assert scripted.prompt_text.startswith("<|im_start|>user\nA diff.\n\nSum it up<|im_end|>")
    fitserve(*words, "--think=low", "--format=json")
    assert "[effort low]" in scripted.prompt_text and scripted.answers[-1].sampling.grammar


def test_stop_unloads_the_named_models_or_all(tmp_path, scripted):
    fitserve("stop", "chatty", f"--state-dir={tmp_path}")
    fitserve("stop", f"--state-dir={tmp_path}")
    assert [name for _, name in scripted.actions] == ["talker", "org/seer", "sizer"]
    assert "No model is loaded" in fitserve("stop", f"--state-dir={tmp_path}").stdout


@pytest.mark.slow
def test_a_chat_with_a_server_of_its_own_survives_a_bad_name_and_changes_models(tmp_path):
    (other := tmp_path / "other.gguf").write_bytes(rig.model("smollm2-135m").read_bytes())
    flags = f"--state-dir={tmp_path}", f"--port={free_port()}", "--temperature=0", "-t=1", "-c=512"
    with terminal(sys.executable, "-m", "fitserve", "run", rig.model("smollm2-135m"), *flags) as child:
        wait_for_prompt(child)
        assert "does not exist" in say(child, "/model ./missing.gguf")
        assert "Talking to other" in say(child, f"/model {other}")
        assert "Paris" in say(child, FRANCE)
        assert [record.temporary for record in running_servers(tmp_path)] == [True]


def test_a_line_separator_in_an_answer_does_not_break_the_stream():
    chunk = {"choices": [{"delta": {"content": "a\u2028b\x85c"}}]}
    events = f"data: {json.dumps(chunk, ensure_ascii=False)}\n\ndata: [DONE]\n\n".encode()
    with stranger(lambda _: (200, {}, events)) as (url, _):
        (received,) = Client(url, None).chat({"model": "m"})
    assert received.choices[0].delta.content == "a\u2028b\x85c"


@pytest.mark.parametrize("state", ["unloaded", "loading", "refitting", "recovering", "unloading"])
def test_a_model_that_is_not_ready_is_waited_for(state):
    states = [state]

    def answer(path):
        if path == "/tokenize":
            states.append("ready")
        status = {"phase": "serving", "limits": {}, "models": [model_status("m", state=states[-1])]}
        return 200, {}, msgspec.json.encode(status)

    with stranger(answer) as (url, _):
        assert Client(url, None).ready_model("m").state == "ready"


def test_reasoning_is_apart_and_no_escape_code_gets_through(monkeypatch):
    for name in ("stdout", "stderr"):
        monkeypatch.setattr(sys, name, io.StringIO())
    screen = Screen(shows_reasoning=True)
    screen.reasoning("\nhm\x1b")
    screen.reasoning("[2J")
    screen.answer("a\tb\r\n\x1b]52;c;x\x07\x9b1m\x08")
    screen.end_line()
    assert (sys.stderr.getvalue(), sys.stdout.getvalue()) == ("Thinking: hm␛[2J\n\n", "a\tb\n␛]52;c;x␇�1m␈\n")
