"""The `fitserve` command. It imports only the module of the command that runs, so that each starts quickly."""

import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NamedTuple, NoReturn

import click
from click.shell_completion import CompletionItem

from fitserve.client.errors import ClientError
from fitserve.config.parsers import ConfigError, nearest
from fitserve.models.errors import ModelError
from fitserve.protocol.errors import CannotServeError
from fitserve.terminal_text import inert


class Entry(NamedTuple):
    module: str  # in fitserve.cli.commands, where the command is the function NAME_command
    summary: str
    same_as: str = ""  # the command of which it is another name


COMMANDS = {
    "serve": Entry("serve", "Serve models"),
    "chat": Entry("chat", "Talk to a model in the terminal"),
    "run": Entry("chat", "The same as chat", same_as="chat"),
    "launch": Entry("launch", "Run a coding agent on a model"),
    "ps": Entry("steering", "Show a running server's models and their memory"),
    "load": Entry("steering", "Load one of a running server's models"),
    "unload": Entry("steering", "Free a model's memory until its next request"),
    "stop": Entry("steering", "Unload the named models, or all that are loaded"),
    "limit": Entry("steering", "Show or change a running server's limits on memory"),
    "reload": Entry("steering", "Have a running server read its configuration again"),
    "plan": Entry("plan", "Show what would be chosen, and why, without loading anything"),
    "compare": Entry("plan", "Show what grew since a saved plan, or in another engine build"),
    "devices": Entry("machine", "Show what the engine and NVML see, and the host's limit"),
    "check": Entry("machine", "Test fitserve on this machine's devices"),
    "node": Entry("machine", "Offer this machine's devices to a server elsewhere"),
    "explain": Entry("explain", "Name the cause in a log of fitserve, llama.cpp, Ollama or LocalAI"),
    "history": Entry("history", "Show the load attempts in the ledger, or forget a model"),
    "pull": Entry("models", "Download, import or update a model"),
    "list": Entry("models", "List the models on this machine"),
    "ls": Entry("models", "The same as list", same_as="list"),
    "rm": Entry("models", "Remove a model that was downloaded or imported"),
}
# What to do instead of the commands that only Ollama has.
OLLAMA_COMMANDS = {
    "start": "run `fitserve serve --library`",
    "show": "`fitserve plan MODEL` shows what a model would get, and `fitserve ps` what it has",
    "create": "add a [[models]] entry with `system` to the --config file, then `fitserve reload`",
    "cp": "give the model `aliases` in the --config file, then `fitserve reload`",
    "push": "upload the file with `hf upload`",
}
NEED_UNIX = ("serve", "chat", "run", "launch", "check", "node")
USE_WSL = "the server does not run on native Windows; run fitserve in WSL 2, which `wsl --install` sets up"

# The message of each of these names a cause and a fix, and is shown without a traceback.
USER_ERRORS = (ConfigError, ClientError, ModelError, CannotServeError)


class LazyGroup(click.Group):
    """Lists the commands from the table above, and imports one only when it is asked for."""

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        if sys.platform == "win32" and cmd_name in NEED_UNIX:
            raise click.ClickException(USE_WSL)
        entry = COMMANDS[cmd_name]
        module = import_module(f"fitserve.cli.commands.{entry.module}")
        command: click.Command = getattr(module, f"{entry.same_as or cmd_name}_command")
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in COMMANDS and not ctx.resilient_parsing:
            guess = nearest(args[0].lower(), COMMANDS)
            hint = f"did you mean {guess}?" if guess else "see `fitserve --help`"
            raise click.ClickException(f"unknown command {args[0]!r}; {OLLAMA_COMMANDS.get(args[0], hint)}")
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, entry.summary) for name, entry in COMMANDS.items()])

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        names = [name for name in COMMANDS if name.startswith(incomplete)]
        commands = [CompletionItem(name, help=COMMANDS[name].summary) for name in names]
        return commands + super().shell_complete(ctx, incomplete)

    def invoke(self, ctx: click.Context) -> Any:
        """Run the command. After Ctrl-C or a closed pipe, end with the status that shells expect, and not click's 1."""
        try:
            status = super().invoke(ctx)
            sys.stdout.flush()
        except KeyboardInterrupt:
            return 130
        except BrokenPipeError:  # piped into `head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        return status


def _print_version(ctx: click.Context, _param: click.Parameter, wanted: bool) -> None:
    if wanted and not ctx.resilient_parsing:
        from importlib.metadata import version

        print(f"fitserve {version('fitserve')}, llama-cpp-python {version('llama-cpp-python')}")
        ctx.exit()


@click.group(cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.option("--version", is_flag=True, expose_value=False, callback=_print_version, help="Print the version.")
def cli() -> None:
    """An OpenAI-compatible server for GGUF models that fits them to your memory."""


def main(args: Sequence[str] | None = None) -> NoReturn:
    """Run a command line, and exit with the status that its command returns. A mistake is one line and status 1."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a name or an answer may hold what the terminal's encoding lacks
    try:
        sys.exit(cli.main(args, prog_name="fitserve", standalone_mode=False, windows_expand_args=False) or 0)
    except click.exceptions.NoArgsIsHelpError as error:
        print(error.format_message())
        sys.exit(2)
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "fitserve"
        _fail(f"{error.format_message()} See `{command} --help`.")
    except click.ClickException as error:
        _fail(error.format_message())
    except USER_ERRORS as error:
        _fail(str(error))


def _fail(message: str) -> NoReturn:
    print(f"fitserve: {inert(message)}", file=sys.stderr)
    sys.exit(1)
