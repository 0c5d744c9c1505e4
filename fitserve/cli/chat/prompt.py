"""The prompt of a chat in a terminal: it reads messages, and carries out those that are commands."""

import re
import sys
from pathlib import Path

import click
from prompt_toolkit import PromptSession
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output

from fitserve.cli.chat.conversation import Conversation
from fitserve.cli.chat.screen import Screen
from fitserve.client.errors import ClientError
from fitserve.config.options import SAMPLING
from fitserve.config.parsers import ConfigError, nearest
from fitserve.models.errors import ModelError
from fitserve.protocol.errors import CannotServeError

QUOTES = '"""'
COMMAND = re.compile(r"(/[\w?-]*)(?:\s+(.*))?", re.DOTALL)  # and not a path, such as /etc/hosts
OPENS_QUOTES = re.compile(rf"\s*(?:/system\s+|/set\s+system\s+)?{QUOTES}", re.IGNORECASE)
PARAMETERS = {option.name: option for option in SAMPLING}
HELP = f"""\
/model [NAME]    Go on with another model, or list the server's
/system [TEXT]   Set the system prompt, or show it; none removes it
/set NAME VALUE  Set a sampling parameter, such as temperature; auto unsets it
/set think       Turn reasoning on; nothink turns it off
/clear           Start over
/exit            Leave, as Ctrl-D does
For several lines, put them between {QUOTES} and {QUOTES}, or press Alt-Enter. Ctrl-C stops an answer."""


class Prompt:
    def __init__(self, conversation: Conversation, screen: Screen) -> None:
        self._conversation = conversation
        self._connection = conversation.connection
        self._screen = screen
        self._commands = {
            "/model": self._model,
            "/system": self._system,
            "/set": self._set,
            "/clear": self._clear,
            "/help": self._help,
            "/exit": self._exit,
            # As Ollama calls them:
            "/load": self._model,
            "/list": self._model,
            "/?": self._help,
            "/bye": self._exit,
            "/quit": self._exit,
        }

    def run(self, history_path: Path) -> None:
        session = PromptSession[str](
            history=_open_history(history_path),
            output=create_output(sys.stderr),
            multiline=True,
            key_bindings=_enter_keys(),
            prompt_continuation=". ",
        )
        self._screen.remark(f"Talking to {self._connection.model.id}. /help lists the commands, and Ctrl-D leaves.")
        while True:
            try:
                self.take(session.prompt("\n> "))
            except KeyboardInterrupt:
                self._screen.end_line()
            except EOFError:
                return
            except (ClientError, ConfigError, ModelError, CannotServeError, click.ClickException) as error:
                self._screen.remark(f"error: {error}")

    def take(self, typed: str) -> None:
        """Carry out a command, or send a message."""
        if command := COMMAND.fullmatch(typed.strip()):
            name = command[1].lower()
            if name not in self._commands:
                guess = nearest(name, self._commands)
                hint = f"did you mean {guess}?" if guess else f"see /help, or put it between {QUOTES} to send it"
                raise ClientError(f"unknown command {name[:40]}, so nothing was sent; {hint}")
            self._commands[name](command[2] or "")
        elif message := _unquoted(typed):
            answer = self._conversation.ask(message)
            self._screen.remark(answer.figures(self._conversation.context))

    def _model(self, name: str) -> None:
        if name:
            self._connection.switch(name.strip("\"'"))
            self._screen.remark(f"Talking to {self._connection.model.id}, which sees the conversation so far.")
            return
        self._connection.open()
        names = ", ".join(model.id for model in self._connection.client.listed_models())
        self._screen.remark(f"Talking to {self._connection.model.id}. The server has: {names}.")

    def _system(self, text: str) -> None:
        if text:
            self._conversation.system = None if text.lower() == "none" else _unquoted(text)
        system = self._conversation.system
        self._screen.remark(f"The system prompt is: {system}" if system else "The system prompt is the model's own.")

    def _set(self, text: str) -> None:
        fields = self._conversation.fields
        match text.lower().split():
            case ["system", *_]:
                self._system(text[len("system") :].strip())
            case ["think"] | ["nothink"]:
                thinks = text.lower() == "think"
                fields["chat_template_kwargs"] = fields.get("chat_template_kwargs", {}) | {"enable_thinking": thinks}
                self._screen.remark(f"Reasoning is {'on' if thinks else 'off'}, for a model that has such a switch.")
            case ["parameter", name, value] | [name, value]:
                self._set_parameter(name.replace("-", "_"), value)
            case _:
                raise ClientError("write /set NAME VALUE, as in /set temperature 0.2; see /help")

    def _set_parameter(self, name: str, text: str) -> None:
        if name == "num_ctx":
            raise ClientError("the context is the server's to choose; start it with --context to name one")
        option = PARAMETERS.get("max_tokens" if name == "num_predict" else name)
        if not option:
            raise ClientError(f"unknown parameter {name[:40]}; choose from {', '.join(PARAMETERS)}")
        try:
            value = option.parse(text)
        except ValueError as error:
            raise ClientError(f"{option.name}: {error}") from None
        self._conversation.fields[option.name] = value
        self._screen.remark(f"{option.name} is {'auto' if value is None else value}.")

    def _clear(self, _: str) -> None:
        self._conversation.clear()
        self._screen.remark("The conversation starts over.")

    def _help(self, _: str) -> None:
        self._screen.remark(HELP)

    def _exit(self, _: str) -> None:
        raise EOFError


def _enter_keys() -> KeyBindings:
    """Enter sends, except between triple quotes. Alt-Enter starts a new line."""
    keys = KeyBindings()

    @keys.add("enter")
    def send(event: KeyPressEvent) -> None:
        text = event.current_buffer.text
        if OPENS_QUOTES.match(text) and text.count(QUOTES) % 2:
            event.current_buffer.insert_text("\n")
        else:
            event.current_buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    return keys


def _unquoted(typed: str) -> str:
    text = typed.strip()
    if text.startswith(QUOTES) and text.endswith(QUOTES):
        text = text.removeprefix(QUOTES).removesuffix(QUOTES)
    return text.lstrip("\n").rstrip()


def _open_history(path: Path) -> History:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o600)
    except OSError:
        return InMemoryHistory()
    return FileHistory(path)
