"""Parsing, help, suggestions, shell completion, and what each command imports."""

import os
import subprocess
import sys

import pytest

from fitserve.cli.main import COMMANDS
from tests.cli.support import fitserve, parse
from tests.models.files import write_gguf


@pytest.mark.parametrize(
    ("words", "flags"),
    [
        ("-ngl -1 -ub 64 -c=512 m", {"gpu_layers": "-1", "ubatch": "64", "context": "512"}),
        ("-fa m.gguf", {"flash_attn": "on"}),
        ("--mtp m --no-host --no-repack -v", {"mtp": "true", "no_host": "true", "repack": "false", "verbose": "true"}),
        ("m --mtp --mtp=auto --no-host=false", {"mtp": "auto", "no_host": "false"}),
        ("m --id=--mtp --aliases a --aliases b", {"id": "--mtp", "aliases": ["a", "b"]}),
        ("m --mirostat 2", {"mirostat": "2"}),  # which the help leaves out
    ],
)
def test_flags_in_each_spelling_leave_the_model_alone(words, flags):
    parameters = parse("plan", *words.split())
    assert parameters["flags"] == flags and parameters["models"] in (("m",), ("m.gguf",))


def test_the_agent_gets_its_words_untouched():
    parameters = parse("launch", "codex", "-c", "8k", "--", "-c", "x=1", "--help", "--", "-nkvo")
    assert (parameters["flags"], parameters["model"]) == ({"context": "8k"}, None)
    assert parameters["agent_arguments"] == ["-c", "x=1", "--help", "--", "-nkvo"]


def test_a_system_prompt_is_not_read_as_flags():
    assert parse("chat", "--system", "-c4096 is a flag")["flags"]["system"] == "-c4096 is a flag"


@pytest.mark.parametrize(
    ("words", "says"),
    [
        ("sevre", "unknown command 'sevre'; did you mean serve?"),
        ("xyzzy", "see `fitserve --help`"),
        ("--verison", "--version"),
        ("serve --contxt=4096", "did you mean --context?"),
        ("serve --num-ctx 4096", "did you mean --context?"),
        ("serve -ngll 3", "unknown argument -ngll; did you mean"),
        ("serve --apikey=secret", "did you mean --api-key?"),
        ("plan m --jsno", "did you mean --json?"),
        ("pull m --port 1", "unknown argument --port; see `fitserve pull --help`"),
        ("show m", "`fitserve plan MODEL`"),
        ("pull m n", "unknown argument n"),
        ("launch claude -p hello", "after --"),
        ("launch", "AGENT"),
        ("node --port=x", "--port"),
        ("serve --port", "--port"),
        ("serve --api-key --verbose", "--api-key needs a value"),
    ],
)
def test_a_mistake_is_one_line_with_a_suggestion(words, says):
    (line,) = fitserve(*words.split(), status=1).stderr.splitlines()
    assert says in line and "secret" not in line


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(command):
    assert fitserve(command, "-h").stdout.startswith(f"Usage: fitserve {command} ")
    assert f"\n  {command} " in fitserve(status=2).stdout


def test_help_shows_what_matters_to_the_command():
    plan, chat = (fitserve(command, "--help").stdout for command in ("plan", "chat"))
    assert "--kv-type" in plan and "--mirostat" not in plan and "--idle-unload" not in plan
    assert "--temperature" in chat and "--cors-origins" not in chat


def completions(line):
    words = line.split(" ")
    env = {"_FITSERVE_COMPLETE": "bash_complete", "COMP_WORDS": line, "COMP_CWORD": str(len(words) - 1)}
    return fitserve(env=env).stdout.split()


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("fitserve ch", ["plain,chat", "plain,check"]),
        ("fitserve serve -ngl -1 --mtp --kv-t", ["plain,--kv-type"]),
        ("fitserve serve --ctx-size 1 --config ", ["file,"]),
        ("fitserve serve --no-mt", ["plain,--no-mtp"]),
        ("fitserve serve --load-mode dir", ["plain,direct-io"]),
        ("fitserve serve --mtp ", ["file,"]),
        ("fitserve devices --engine ", ["dir,"]),
        ("fitserve launch c", ["plain,claude", "plain,codex"]),
        ("fitserve plan ./m", ["file,./m"]),
        ("fitserve plan m-", ["plain,m-Q4_0"]),
    ],
)
def test_the_shell_completes_commands_flags_and_models(line, offered, home):
    write_gguf(home / ".lmstudio" / "models" / "org" / "m" / "m-Q4_0.gguf")
    assert completions(line) == offered


def test_each_command_imports_only_what_it_needs():
    script = "import sys\nfor name in sys.argv[1:]: __import__(f'fitserve.cli.{name}'); print(*sys.modules)"

    def imported_after_each(*names):
        result = subprocess.run([sys.executable, "-c", script, *names], capture_output=True, text=True, check=True)
        return [set(line.split()) for line in result.stdout.splitlines()]

    main, _, planning = imported_after_each("main", "commands.plan", "commands.models")
    assert not main & {"litestar", "psutil", "asyncio", "rich", "httpx"}
    assert not planning & {"fitserve.supervisor.fleet", "litestar"}
    serve, http = imported_after_each("commands.serve", "http_server")
    assert not serve & {"litestar", "rich", "httpx"}
    assert not http & {"llama_cpp", "numpy", "huggingface_hub"}


def test_a_closed_pipe_ends_a_command_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer) as closed:
        command = [sys.executable, "-m", "fitserve", "explain"]
        result = subprocess.run(command, input=b"error: x", stdout=closed, stderr=subprocess.PIPE)
    assert (result.returncode, result.stderr) == (141, b"")
