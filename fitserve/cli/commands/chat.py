"""`fitserve chat` and `run`: talk to a model in the terminal."""

import json
import sys
from contextlib import closing
from typing import Any

import click

from fitserve.cli.chat.connection import Connection
from fitserve.cli.chat.conversation import Conversation
from fitserve.cli.chat.prompt import Prompt
from fitserve.cli.chat.screen import Screen
from fitserve.cli.flags import ModelCommand, config_flags, configure, model_argument
from fitserve.config.load import Flags
from fitserve.config.options import OPTIONS, ModelConfig
from fitserve.fit.sizes import MiB, mib

MAX_INPUT_BYTES = 32 * MiB
SHOWN_FLAGS = (
    *("system", "chat_template_kwargs", "context", "gpu_layers", "kv_type", "max_vram"),
    *("temperature", "top_k", "top_p", "min_p", "repeat_penalty", "seed", "max_tokens", "reasoning_budget"),
    *("state_dir", "host", "port", "api_key"),
)


class ChatCommand(ModelCommand):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """As in Ollama, a bare --think takes no value from the words after it."""
        return super().parse_args(ctx, ["--think=true" if word == "--think" else word for word in args])


@click.command(cls=ChatCommand, epilog="The other flags of `fitserve serve` work too.")
@model_argument
@click.argument("words", nargs=-1, metavar="[QUESTION]...")
@click.option(
    "--think",
    type=click.Choice(["true", "false", "low", "medium", "high"]),
    help="whether, or how much, to reason; write --think=VALUE",
)
@click.option("--hidethinking", is_flag=True, help="do not show the reasoning")
@click.option("--format", "answer_format", type=click.Choice(["json"]), help="answer with a JSON object")
@config_flags(OPTIONS.values(), SHOWN_FLAGS)
def chat_command(
    model: str | None,
    words: tuple[str, ...],
    think: str | None,
    hidethinking: bool,
    answer_format: str | None,
    flags: Flags,
) -> None:
    """Talk to a model in the terminal. QUESTION and piped input are one question, which gets a plain answer.

    It downloads MODEL if need be. It uses the running server if that has MODEL, and otherwise starts one. MODEL is a
    GGUF path, org/repo[:QUANT], or a name from `fitserve list`. The default is the running server's.
    """
    config = configure(flags, model)
    question = _question(words)
    wanted = config.models[0] if config.models else config.model_defaults
    screen = Screen(shows_reasoning=not hidethinking and (question is None or sys.stderr.isatty()))

    system = wanted.system if "system" in flags else None  # a configured one is for the server to apply
    flags = {name: value for name, value in flags.items() if name != "system"}
    with closing(Connection(flags, model, config, screen)) as connection:
        connection.open()
        conversation = Conversation(connection, screen, system, _request_fields(wanted, think, answer_format))
        if question is None:
            Prompt(conversation, screen).run(config.state_dir / "chat-history")
        else:
            conversation.ask(question)


def _request_fields(wanted: ModelConfig, think: str | None, answer_format: str | None) -> dict[str, Any]:
    variables = dict(wanted.template_kwargs)
    if think:
        variables["enable_thinking"] = think != "false"
    if think not in (None, "true", "false"):
        variables["reasoning_effort"] = think
    response_format = {"type": "json_object"} if answer_format else None
    return {**wanted.sampling, "chat_template_kwargs": variables, "response_format": response_format}


def _question(words: tuple[str, ...]) -> str | None:
    """Piped input, and then the words of the command line. None means that a person is there to ask."""
    in_terminal = bool(sys.stdin) and sys.stdin.isatty()
    parts = ["" if in_terminal else _read_piped_text(), " ".join(words).strip()]
    if not any(parts) and not in_terminal:
        raise click.ClickException("the input is empty; pipe in a question, or run this in a terminal")
    return "\n\n".join(part for part in parts if part) or None


def _read_piped_text() -> str:
    data = sys.stdin.buffer.read(MAX_INPUT_BYTES + 1) if sys.stdin else b""
    if len(data) > MAX_INPUT_BYTES:
        raise click.ClickException(
            f"the input is over {mib(MAX_INPUT_BYTES)}, which no context holds; send a part of it"
        )
    text = data.decode(json.detect_encoding(data), errors="replace").replace("\r\n", "\n").strip()
    if "\0" in text:
        raise click.ClickException("the input is not text; pipe in a question")
    return text
