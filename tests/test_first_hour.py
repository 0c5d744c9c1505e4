"""Follow docs/first-hour.md: run each command that it prints after `$`, and compare the output with the page's."""

import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests import rig
from tests.generated import ROOT
from tests.rig.server import serve, wait_until

PAGE = (ROOT / "docs/first-hour.md").read_text()
STEP = re.compile(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ |```).*\n)*)", re.MULTILINE)
ADDRESS = "http://127.0.0.1:8080"
# What depends on the clock, on the machine, or on the memory that Python itself takes under the limit.
VARYING = re.compile(
    r"\d\d:\d\d:\d\d|(?<=loaded in )[\d.]+|\d+(?= usable)|usable cores?|\d\d,\d{3}(?= MiB)|\b(?:28,?416|49,152)\b"
)


def pattern_of(shown):
    """`...` stands for any lines, or for any text within a line."""

    def literal(text):
        fixed = (re.escape(part) for part in VARYING.split(text))
        return r"[\w:,. ]+?".join(fixed)

    lines = (" ".join(line.split()) for line in shown.splitlines())
    parts = (r"(?:.*\n)*?" if line == "..." else ".*".join(map(literal, line.split("..."))) + "\n" for line in lines)
    return re.compile("^" + "".join(parts), re.MULTILINE)


def shows(output, shown):
    return pattern_of(shown).search("".join(f"{' '.join(line.split())}\n" for line in output.splitlines()))


def follow(folder, env):
    """Yield each command, the output that the page shows, and the real one. A server runs until the next starts."""
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    environment = {name: value for name, value in os.environ.items() if not name.startswith("FITSERVE_")}
    environment |= env | {"PATH": path, "FITSERVE_STATE_DIR": str(folder / "state"), "no_proxy": "127.0.0.1"}
    server = None
    with ExitStack() as running:
        for command, shown in STEP.findall(PAGE):
            if command.startswith("fitserve serve"):
                running.close()
                server = running.enter_context(serve(*shlex.split(command)[2:], folder=folder, env=env))
                environment["FITSERVE_PORT"] = str(server.port)
                wait_until(lambda server=server: "ready at" in server.log())
                output = server.log()
            else:
                typed = command.replace(ADDRESS, server.url) if server else command
                output = subprocess.check_output(["bash", "-c", typed], env=environment, text=True)
            yield command, shown, output.replace(server.url, ADDRESS) if server else output


def test_only_the_figures_that_vary_may_differ_from_the_page():
    shown = "01:21:40 context 65,536 -> 28,416 ...\n...\nready\n"
    assert shows("first\n09:00:00 context  65,536 -> 9,984 (why)\nmore\nready\n", shown)
    assert not shows("09:00:00 context 32,768 -> 9,984 (why)\nready\n", shown)
    assert not shows("09:00:00 context 65,536 -> 9,984 (why)\nready, degraded\n", shown)


@pytest.mark.slow
def test_without_a_gpu_every_command_prints_what_the_page_shows(tmp_path):
    commands = []
    for command, shown, output in follow(tmp_path, {}):
        assert shows(output, shown), f"$ {command}\n{output}"
        commands.append(command)
    assert len(commands) == PAGE.count("\n$ ") > 0


@pytest.mark.slow
def test_with_a_card_the_same_commands_tell_the_same_story(tmp_path):
    card = rig.gpu_environment("8192", tmp_path, hollow=False)
    transcript = "\n".join(output for _, _, output in follow(tmp_path, card))
    story = (
        "engine SIM0 ...",
        "gpu_layers 31 of 31",
        '..."content":"The capital of France is Paris."...',
        "...fallback (estimate): context 65,536 -> ... (to stay within max_vram...",
        "SmolLM2-135M-Instruct: ready, degraded",
        "fitserve_degraded{...} 1.0",
        "SmolLM2-135M-Instruct: ready\ncontext 65,536, ubatch 512, gpu_layers 31, kv_type f16, ...",
    )
    assert shows(transcript, "\n...\n".join(story)), transcript
