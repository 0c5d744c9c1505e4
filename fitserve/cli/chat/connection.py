"""The model that a chat talks to, on a running server or on one of its own."""

import os
from contextlib import ExitStack

from fitserve.cli.chat.screen import Screen
from fitserve.cli.local_server import fetch_model, own_server, running_model
from fitserve.client.errors import ClientError
from fitserve.client.finding import client_for_prompts
from fitserve.client.http import Client
from fitserve.config.load import Flags, load_config
from fitserve.config.options import Config
from fitserve.fit.budget import Limits
from fitserve.fit.settings import RequestedSettings
from fitserve.protocol.status import ModelStatus

# These were given for the first model's files, and would be wrong for another's.
FLAGS_OF_ONE_MODEL = (
    "model",
    "id",
    "aliases",
    "revision",
    "projector",
    "draft",
    "lora",
    "chat_template",
    "chat_template_file",
)


class Connection:
    client: Client
    model: ModelStatus

    def __init__(self, flags: Flags, model_name: str | None, config: Config, screen: Screen) -> None:
        self._screen = screen
        self._choice = flags, model_name, config
        self._own_server: ExitStack | None = None
        self._is_open = False

    def open(self) -> None:
        """Load the model, unless that is done. After a switch that failed, this goes back to the earlier one."""
        if not self._is_open:
            self._connect(*self._choice)

    def switch(self, model_name: str) -> None:
        flags = {name: value for name, value in self._choice[0].items() if name not in FLAGS_OF_ONE_MODEL}
        self._connect(flags, model_name, load_config(flags, os.environ, [model_name]))

    def close(self) -> None:
        if self._own_server:
            self._is_open = False
            self._own_server.close()
            self._own_server = None

    def _connect(self, flags: Flags, model_name: str | None, config: Config) -> None:
        if not self._use_running_server(flags, config, quiet=True):
            fetch_model(config)  # first, so that a mistyped name costs nothing
            if not self._use_running_server(flags, config, quiet=False):  # one with a library has the model now
                self._start_server(flags, model_name, config)
        self._choice = flags, model_name, config

    def _use_running_server(self, flags: Flags, config: Config, *, quiet: bool) -> bool:
        clients = [self.client] if self._own_server else []
        for client in (*clients, client_for_prompts(flags, config)):
            if not (model := running_model(client, config, quiet=quiet or client in clients)):
                continue
            _check_writes_text(model)
            if client not in clients:
                self.close()
                wanted = config.models[0] if config.models else config.model_defaults
                if wanted.requested != RequestedSettings() or config.limits != Limits():
                    self._screen.remark(f"The server at {client.url} keeps its own settings and limits.")
            self.client, self.model, self._is_open = client, model, True
            return True
        return False

    def _start_server(self, flags: Flags, model_name: str | None, config: Config) -> None:
        self.close()  # its memory is for the new model
        with ExitStack() as stack:
            server = stack.enter_context(own_server(flags, model_name, config, log_name="chat"))
            server.quiet.set()
            _check_writes_text(server.model)
            self._own_server = stack.pop_all()
        self.client, self.model, self._is_open = server.client, server.model, True


def _check_writes_text(model: ModelStatus) -> None:
    if model.embedding:
        raise ClientError(f"{model.id} writes no text; name a chat model")
