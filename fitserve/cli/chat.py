"""`fitserve chat`: talk to a model in the terminal."""

import argparse
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.output import create_output

from fitserve.cli.chat_answer import Conversation, Screen
from fitserve.cli.errors import CommandError
from fitserve.cli.local_server import client_of, running_model, started
from fitserve.cli.wiring import configure
from fitserve.client.errors import LaunchError
from fitserve.config import Config
from fitserve.fit.budget import Limits
from fitserve.fit.settings import RequestedSettings
from fitserve.fit.sizes import MiB, mib

MOST_INPUT = 32 * MiB
HELP = "Ctrl-C stops an answer, /clear starts over, and Ctrl-D or /exit leaves."


def run(arguments: argparse.Namespace) -> int:
    config, question = configure(arguments), None if sys.stdin and sys.stdin.isatty() else _piped()
    wanted = config.models[0] if config.models else config.model_defaults
    screen, client = Screen(shows_reasoning=question is None or sys.stderr.isatty()), client_of(config)
    try:
        with ExitStack() as stack:
            if not (model := running_model(client, config)):
                client, model, _, quiet = stack.enter_context(started(arguments, config, "chat"))
                quiet.set()
            elif wanted.requested != RequestedSettings() or config.limits != Limits():
                screen.remark(f"The server at {client.url} keeps its own settings and limits.")
            if model.embedding:
                raise CommandError(f"{model.id} writes no text; name a chat model")
            conversation = Conversation(client, model, arguments.system and _whole(arguments.system), wanted.sampling)
            if question is None:
                _talk(conversation, screen, config)
            else:
                conversation.ask(question, screen)
    except LaunchError as error:
        raise CommandError(str(error)) from error
    return 0


def _piped() -> str:
    data = sys.stdin.buffer.read(MOST_INPUT + 1) if sys.stdin else b""
    if len(data) > MOST_INPUT:
        raise CommandError(f"the input is over {mib(MOST_INPUT)}, which no context holds; send a part of it")
    text = data.decode("utf-8-sig", errors="replace").replace("\r\n", "\n").strip()
    if "\0" in text:
        raise CommandError("the input is not UTF-8 text; convert it first, as with `iconv -f utf-16 -t utf-8`")
    if not text:
        raise CommandError("the input is empty; pipe in a question, or run this in a terminal")
    return text


def _talk(conversation: Conversation, screen: Screen, config: Config) -> None:
    session = PromptSession[str](history=_history(config.state_dir / "chat-history"), output=create_output(sys.stderr))
    screen.remark(f"Talking to {conversation.model.id}. {HELP}")
    while True:
        try:
            line = _whole(session.prompt("\n> ")).strip()
            if line in ("/exit", "/quit", "/bye"):
                return
            if line == "/clear":
                conversation.clear()
                screen.remark("The conversation starts over.")
            elif line in ("/help", "/?"):
                screen.remark(HELP)
            elif line:
                screen.remark(conversation.ask(line, screen))
        except KeyboardInterrupt:
            screen.end_line()
        except EOFError:
            return
        except LaunchError as error:
            screen.remark(f"error: {error}")


def _history(path: Path) -> History:
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o600)
        return FileHistory(path)
    return InMemoryHistory()


def _whole(text: str) -> str:
    """Without the bytes that were not UTF-8, which JSON cannot carry."""
    return text.encode(errors="replace").decode()
