"""The command line. Each command's module is imported only when it runs, so that --help is instant."""

import argparse
import os
import sys
from importlib import import_module
from typing import NoReturn

from fitserve.cli.errors import CommandError
from fitserve.client.errors import LaunchError
from fitserve.config import ConfigError, add_flags
from fitserve.config.flags import destination
from fitserve.config.keys import LIMITS, nearest_key
from fitserve.config.llama_words import translate_variables, translate_words
from fitserve.models.errors import ModelError
from fitserve.terminal_text import inert

MODEL_HELP = "a GGUF path, org/repo[:QUANT], or a name from `fitserve list`"
TAKE_ONE_MODEL = ("chat", "launch", "plan", "compare", "pull")
TAKE_SETTINGS = (*TAKE_ONE_MODEL, "serve", "check")
OWN_FLAGS_WITH_VALUES = ("--system", "--config", "--against", "--threshold", "--assume-gpu")
NEED_UNIX = ("serve", "chat", "launch", "check", "node")
USE_WSL = "the server does not run on native Windows; run fitserve in WSL 2, which `wsl --install` sets up"


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fitserve",
        description="An OpenAI-compatible server for GGUF models that fits them to your memory.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="store_true", help="print the version")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")

    def command(name: str, summary: str, *, json: bool = False) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        sub.set_defaults(models=[], config=None)
        if json:
            sub.add_argument("--json", action="store_true", help="print JSON")
        return sub

    def key(sub: argparse._ActionsContainer, name: str, metavar: str, help: str, action: str = "store") -> None:
        sub.add_argument(
            f"--{name.replace('_', '-')}", dest=destination(name), metavar=metavar, help=help, action=action
        )

    def finds_a_server(sub: argparse.ArgumentParser) -> None:
        group = sub.add_argument_group("the server")
        group.add_argument("--url", help="its address (default: the one that runs on this machine)")
        key(group, "host", "HOST", "its host, instead of --url")
        key(group, "port", "PORT", "its port, instead of --url")
        key(group, "admin_key", "KEY", "the key that may steer it; or set FITSERVE_ADMIN_KEY")
        key(group, "api_key", "KEY", "a key that may read its status; or set FITSERVE_API_KEY", "append")
        key(group, "api_key_file", "FILE", "file with such a key")
        key(group, "state_dir", "DIR", "where it keeps its ledger and its address")
        group.add_argument("--config", metavar="FILE", help="TOML file that holds any of these but --url")

    serve = command("serve", "serve models")
    serve.add_argument("models", nargs="*", metavar="MODEL", help=f"{MODEL_HELP} (default: a small chat model)")
    add_flags(serve, server=True)

    chat = command("chat", "talk to a model in the terminal; piped input gets a plain answer")
    chat.add_argument("model", nargs="?", metavar="MODEL", help=f"{MODEL_HELP} (default: the running server's)")
    chat.add_argument("--system", metavar="TEXT", help="the system prompt")
    add_flags(chat, server=True)

    launch = command("launch", "run a coding agent on a model; words after -- go to the agent")
    launch.add_argument("agent", metavar="AGENT", help="claude, codex, opencode or pi")
    launch.add_argument("model", nargs="?", metavar="MODEL", help=f"{MODEL_HELP} (default: the running server's)")
    launch.add_argument("--print", action="store_true", help="show the agent's settings instead of running it")
    add_flags(launch, server=True)

    ps = command("ps", "show a running server's models, their memory and what they gave up", json=True)
    load = command("load", "load one of a running server's models, and wait until it serves", json=True)
    unload = command("unload", "let a model finish its answers, and free its memory until its next request", json=True)
    for sub in (load, unload):
        sub.add_argument("name", nargs="?", metavar="NAME", help="a name from `fitserve ps` (default: the only one)")
    limit = command("limit", "show a running server's limits on memory, or change them until it restarts", json=True)
    for each in LIMITS:
        # Not the keys' own destinations: a limit in a variable or a file is for a start, and must not be sent.
        limit.add_argument(
            each.flag, metavar=each.metavar, help=f"{each.help}, or none for {each.default}".replace("%", "%%")
        )
    for sub in (ps, load, unload, limit):
        finds_a_server(sub)

    plan = command("plan", "show what would be chosen, and why, without loading anything", json=True)
    plan.add_argument("--llama-args", action="store_true", help="print the same fit as llama-server flags")
    compare = command("compare", "show what grew since a saved plan, or in another build of the engine", json=True)
    compare.add_argument("--against", metavar="PLAN.json", help="the output of `plan --json`; or give --engine")
    compare.add_argument(
        "--threshold", default="2%", metavar="SIZE", help="growth of a device's total that fails (2%%)"
    )
    devices = command("devices", "show what the engine and NVML see, and the host's limit", json=True)
    for sub in (plan, compare):
        sub.add_argument("model", nargs="?", metavar="MODEL", help=MODEL_HELP)
        sub.add_argument(
            "--assume-gpu", metavar="SIZE[@GB/s],...", help="pretend to have these GPUs, such as 24GiB or 24GiB@936GB/s"
        )
        add_flags(sub, server=False)
    for sub in (plan, compare, devices):
        key(sub, "rpc", "HOST:PORT,...", "nodes whose devices may be used", "append")

    check = command("check", "test fitserve on this machine's devices, and print a report", json=True)
    check.add_argument("model", nargs="?", metavar="MODEL", help=f"{MODEL_HELP} (default: a small chat model)")
    check.add_argument(
        "--fill",
        action=argparse.BooleanOptionalAction,
        help="fill the GPUs for a few seconds even if other programs use them, or never (default: if none does)",
    )
    add_flags(check, server=False)

    explain = command("explain", "name the cause in a log of fitserve, llama.cpp, Ollama or LocalAI", json=True)
    explain.add_argument("file", nargs="?", metavar="FILE", help="the log (default: standard input)")

    history = command("history", "show the attempts that the ledger remembers", json=True)
    history.add_argument("model", nargs="?", metavar="MODEL", help="only this model")
    history.add_argument(
        "--forget", metavar="MODEL", help="forget all that was learnt about a model, in running servers too"
    )
    finds_a_server(history)

    pull = command("pull", "download, import or update a model, and print its path")
    pull.add_argument("model", nargs="?", metavar="MODEL", help="org/repo[:QUANT], or org/repo:auto for what fits")
    add_flags(pull, server=False)

    command("list", "list the models on this machine, with Ollama's and LM Studio's", json=True)

    remove = command("rm", "remove a model that was downloaded or imported")
    remove.add_argument("model", metavar="MODEL", help="a name from `fitserve list`")
    remove.add_argument("-y", "--yes", action="store_true", help="do not ask first")
    remove.add_argument("--force", action="store_true", help="remove it even if a running server uses it")
    key(remove, "state_dir", "DIR", "where running servers are on record")

    node = command("node", "offer this machine's devices to a server elsewhere")
    node.add_argument("--host", default="127.0.0.1", help="address to listen on (default: 127.0.0.1)")
    node.add_argument("--port", type=int, default=50052, help="port to listen on (default: 50052)")
    key(node, "devices", "NAME,...", "devices to offer (default: every GPU, or else the CPU)", "append")
    key(node, "threads", "N", "threads for a CPU")
    key(node, "max_vram", "SIZE", "the most to offer of each GPU")
    key(node, "max_ram", "SIZE", "the most to offer of RAM")
    node.add_argument("--verbose", dest=destination("verbose"), action="store_const", const="true", help="engine log")
    for sub in (devices, node):
        key(sub, "engine", "DIR", "folder with another build of the engine")
    return parser


def parse(words: list[str]) -> argparse.Namespace:
    parser = build_parser()
    if words and words[0] in TAKE_SETTINGS:
        words, for_the_hub = translate_words(words, OWN_FLAGS_WITH_VALUES)
        os.environ.update({**translate_variables(os.environ)[0].environment, **for_the_hub})
    end = words.index("--") if words[:1] == ["launch"] and "--" in words else len(words)
    arguments, unknown = parser.parse_known_args(words[:end])
    arguments.passed_on = words[end + 1 :]
    if arguments.command in TAKE_ONE_MODEL:
        if not arguments.model and unknown and not unknown[0].startswith("-"):
            arguments.model = unknown.pop(0)  # it came after a flag
        arguments.models = [] if arguments.model is None else [arguments.model]
    if arguments.command == "serve" and not any(word.startswith("-") for word in unknown):
        arguments.models += unknown  # models that came after a flag
    elif unknown:
        flag = next((word for word in unknown if word.startswith("-")), unknown[0]).partition("=")[0]
        nearest = nearest_key(flag.lstrip("-")) if flag.startswith("-") else None
        guess = nearest.flag if nearest else flag
        hint = f"did you mean {guess}?" if guess != flag else f"see `fitserve {arguments.command or ''} --help`"
        if arguments.command == "launch" and guess == flag:
            hint = "put the agent's own arguments after --"
        raise CommandError(f"unknown argument {flag}; {hint}")
    if not arguments.command and not arguments.version:
        parser.print_help()
        sys.exit(2)
    return arguments


def main() -> NoReturn:
    try:
        arguments = parse(sys.argv[1:])
        if sys.platform == "win32" and arguments.command in NEED_UNIX:
            raise CommandError(USE_WSL)
        status = import_module(f"fitserve.cli.{arguments.command or 'version'}").run(arguments)
        sys.stdout.flush()
    except (CommandError, ConfigError, LaunchError, ModelError) as error:
        print(f"fitserve: {inert(str(error))}", file=sys.stderr)
        status = 1
    except KeyboardInterrupt:
        status = 130
    except BrokenPipeError:  # piped into `head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 141
    sys.exit(status)
