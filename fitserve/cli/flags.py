"""Give the configuration's options to click as flags.

click only collects their text, and a command gets it as one argument, `flags`. `load_config` then parses that, so that
a mistake reads the same whether it is in a flag, a variable or the file.
"""

import os
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import click
from click.shell_completion import CompletionItem

from fitserve.cli.logs import set_up_logging
from fitserve.cli.pasted import unpack_pasted_line
from fitserve.config.llama_server import BY_NAME, OUR_FLAGS
from fitserve.config.llama_translation import (
    Refusal,
    Values,
    bad_values,
    raise_together,
    translate_flags,
    translate_variables,
)
from fitserve.config.load import Flags, load_config
from fitserve.config.options import FOREIGN_NAMES, GROUPS, OPTIONS, Config, Kind, ModelConfig, Option
from fitserve.config.parsers import nearest
from fitserve.models.errors import ModelError
from fitserve.terminal_text import inert

F = TypeVar("F", bound=Callable[..., Any])
Completer = Callable[[click.Context, click.Parameter, str], list[CompletionItem]]

NEGATIVE_NUMBER = re.compile(r"-\d*\.?\d+")
COMPLETION_BY_KIND = {
    Kind.MODEL: "file",
    Kind.PATH: "file",
    Kind.FILE: "file",
    Kind.DIRECTORY: "dir",
    Kind.SWITCH: "file",  # the word after a switch is a MODEL
}

json_flag = click.option("--json", "as_json", is_flag=True, help="print JSON")


class ConfigFlag(click.Option):
    """The flag of one of the configuration's options, or --config."""

    def __init__(self, declarations: Sequence[str], *, key: str, section: str, **attributes: Any) -> None:
        # The prefix keeps it apart from a command's own parameters, such as a node's --port.
        super().__init__([*declarations, f"config_{key}"], **attributes)
        self.key = key
        self.section = section


class Command(click.Command):
    """A command with config flags. It groups them in its help, and suggests the flag that a typo means."""

    allow_extra_args = True  # so that `parse_args` can word the refusal

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        words = self._with_explicit_switches(args, strict=not ctx.resilient_parsing)
        try:
            extra = super().parse_args(ctx, list(words))
        except click.NoSuchOption as error:
            raise self._unknown_flag(ctx, error.option_name, words) from None
        except click.UsageError as error:
            error.ctx = error.ctx or ctx
            raise
        if extra and not ctx.resilient_parsing:
            raise click.ClickException(f"unknown argument {extra[0]}; {self.hint_for_unknown(ctx)}")

        config_flags = [param for param in self.params if isinstance(param, ConfigFlag)]
        if config_flags and not ctx.resilient_parsing:
            values = {param.key: ctx.params.pop(str(param.name)) for param in config_flags}
            ctx.params["flags"] = {
                key: list(value) if isinstance(value, tuple) else value
                for key, value in values.items()
                if value not in (None, ())
            }
        return extra

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        """click does not know the --no- spellings of the switches."""
        items = super().shell_complete(ctx, incomplete)
        if incomplete.startswith("--no"):
            unknown = [flag for flag in self.switches if flag not in self.flags]
            items += [CompletionItem(flag) for flag in unknown if flag.startswith(incomplete)]
        return items

    def hint_for_unknown(self, ctx: click.Context) -> str:
        return f"see `{ctx.command_path} --help`"

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = defaultdict(list, Options=[])
        for param in self.get_params(ctx):
            if isinstance(param, click.Option) and (record := param.get_help_record(ctx)):
                sections[param.section if isinstance(param, ConfigFlag) else "Options"].append(record)
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records)

    @property
    def flags(self) -> dict[str, click.Option]:
        options = [param for param in self.params if isinstance(param, click.Option)]
        return {flag: option for option in options for flag in (*option.opts, *option.secondary_opts)}

    @property
    def switches(self) -> dict[str, str]:
        """Each spelling of a switch, and the same with its value written out."""
        spellings = {}
        for flag, param in self.flags.items():
            if isinstance(param, ConfigFlag) and flag in OUR_FLAGS and OUR_FLAGS[flag].kind is Kind.SWITCH:
                long_flag = OUR_FLAGS[flag].flag
                spellings[flag] = f"{long_flag}=true"
                spellings[f"--no-{long_flag[2:]}"] = f"{long_flag}=false"
        return spellings

    @property
    def flags_with_a_value(self) -> set[str]:
        return {flag for flag, param in self.flags.items() if not param.is_flag} - self.switches.keys()

    def _with_explicit_switches(self, args: list[str], *, strict: bool) -> list[str]:
        """Write `--mtp` as `--mtp=true`. click's optional values would take a MODEL after the switch for its value."""
        switches, flags_with_a_value = self.switches, self.flags_with_a_value
        words: list[str] = []
        rest = iter(args)
        for word in rest:
            if word == "--":
                return [*words, word, *rest]
            words.append(switches.get(word, word))
            if word in flags_with_a_value and (value := next(rest, None)) is not None:
                # click would take a flag for the value, so `--api-key $UNSET --verbose` would set a key to guess.
                if strict and _looks_like_a_flag(value):
                    raise click.ClickException(f"{word} needs a value; write {word}=VALUE if that starts with a dash")
                words.append(value)
        return words

    def _unknown_flag(self, ctx: click.Context, name: str, words: list[str]) -> click.ClickException:
        # Of a flag with one dash, click names only the first letter. The value is left out, as it may be a key.
        typed = (word.partition("=")[0] for word in words if word.startswith(name))
        flag = next((flag for flag in typed if flag not in self.flags), name)

        spellings = {known.lstrip("-"): known for known in (*self.flags, *self.switches) if len(known) > 2}
        for our_name, foreign_names in FOREIGN_NAMES.items():
            if OPTIONS[our_name].flag in self.flags:
                spellings |= {other.replace("_", "-"): OPTIONS[our_name].flag for other in foreign_names}
        guess = nearest(flag.lstrip("-").lower().replace("_", "-"), spellings)
        could_be_a_typo = len(flag) > 2 and flag not in OUR_FLAGS
        hint = f"did you mean {spellings[guess]}?" if guess and could_be_a_typo else self.hint_for_unknown(ctx)
        return click.ClickException(f"unknown argument {flag}; {hint}")


class ModelCommand(Command):
    """A command that takes a model's options, and so llama-server's flags too."""

    ignored_options: Collection[str] = ()  # they are taken, and their values are not even checked

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if ctx.resilient_parsing:  # a line that is being completed may end in the middle of a flag
            return super().parse_args(ctx, args)
        words, translation = translate_flags(args, self.flags_with_a_value)
        ctx.meta["variables"] = ctx.meta.get("variables", {}) | translation.variables
        refusals = [refusal.message for refusal in translation.refusals if self.is_stopped_by(refusal)]
        mistakes = list(self._mistakes_in(ctx, words))
        if refusals or len(mistakes) > 1:  # a lone mistake is met in its usual place
            raise_together([*refusals, *mistakes])

        extra = super().parse_args(ctx, words)
        for name in self.ignored_options:
            ctx.params["flags"].pop(name, None)
        return extra

    def is_stopped_by(self, refusal: Refusal) -> bool:
        return True

    def invoke(self, ctx: click.Context) -> Any:
        os.environ.update(ctx.meta["variables"])
        os.environ.update(translate_variables(os.environ).variables | ctx.meta["variables"])
        return super().invoke(ctx)

    def _mistakes_in(self, ctx: click.Context, args: list[str]) -> Iterator[str]:
        """Each unknown flag and each bad value."""
        flags, take_a_value = self.flags, self.flags_with_a_value
        values: Values = defaultdict(list)
        rest = iter(self._with_explicit_switches(args, strict=True))
        for word in rest:
            name, has_value, value = word.partition("=")
            if word == "--":
                break
            if name in take_a_value and not has_value:
                value = next(rest, "")
            if isinstance(flag := flags.get(name), ConfigFlag):
                if flag.key in OPTIONS and flag.key not in self.ignored_options:
                    values[flag.key].append(value)
            elif not flag and _looks_like_a_flag(name) and name not in ctx.help_option_names:
                yield self._unknown_flag(ctx, name, [name]).message
        for name, problem in bad_values(values):
            yield f"{OPTIONS[name].flag}: {problem}"


class PastingCommand(ModelCommand):
    """A command that takes a whole llama-server command too, with the program's name and the variables before it."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if not ctx.resilient_parsing:
            their_flags = [name for name, flag in BY_NAME.items() if flag.takes_value]
            take_a_value = {*self.flags_with_a_value, *their_flags}
            args, ctx.meta["variables"] = unpack_pasted_line(args, take_a_value)
        return super().parse_args(ctx, args)


class PlanningCommand(PastingCommand):
    """A command that only plans, and so passes over the flags that change no plan."""

    ignored_options = (
        *("host", "port", "cors_origins"),
        *("api_key", "api_key_file", "admin_key", "ssl_cert_file", "ssl_key_file"),
    )

    def is_stopped_by(self, refusal: Refusal) -> bool:
        if not refusal.changes_plan:
            print(f"warning: for `fitserve serve`, {inert(refusal.message)}", file=sys.stderr)
        return refusal.changes_plan


def _looks_like_a_flag(word: str) -> bool:
    return word.startswith("-") and word != "-" and " " not in word and not NEGATIVE_NUMBER.fullmatch(word)


def config_flag(
    name: str, help: str | None = None, *, section: str = "Options", hidden: bool = False
) -> Callable[[F], F]:
    """Give a command the flag of one option, with other help if it means something else to that command."""
    option = OPTIONS[name]
    return click.option(
        *([option.short_flag] if option.short_flag else []),
        option.flag,
        cls=ConfigFlag,
        key=name,
        section=section,
        metavar=option.metavar,
        multiple=option.kind is Kind.LIST,
        help=help or _help_of(option),
        hidden=hidden,
        shell_complete=_value_completion(option),
    )


def config_file_flag(help: str) -> Callable[[F], F]:
    return click.option(
        "--config",
        cls=ConfigFlag,
        key="config",
        section="Options",
        metavar="FILE",
        help=help,
        shell_complete=complete_file,
    )


def config_flags(accepted: Iterable[Option], shown: Collection[str] | None = None) -> Callable[[F], F]:
    """Give a command --config and the flags of these options. Its help lists those that are `shown`, or else all."""
    names = {option.name for option in accepted}
    decorators: list[Callable[[F], F]] = [config_file_flag("TOML file of keys; flags and FITSERVE_ variables beat it")]
    for section, options in GROUPS.items():
        for option in options:
            if option.name in names:
                hidden = shown is not None and option.name not in shown
                decorators.append(config_flag(option.name, section=section, hidden=hidden))
    return stacked(*decorators)


def stacked(*decorators: Callable[[F], F]) -> Callable[[F], F]:
    """Combine decorators, as if they were written above a function in this order."""

    def apply(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


def _help_of(option: Option) -> str:
    if option.kind is Kind.SWITCH and option.default == "true":
        return f"{option.help}; --no-{option.flag[2:]} turns it off"
    if option.default in ("auto", "none", "false"):
        return option.help
    return f"{option.help} (default: {option.default})"


def _value_completion(option: Option) -> Completer | None:
    def complete_choice(_ctx: click.Context, _param: click.Parameter, incomplete: str) -> list[CompletionItem]:
        return [CompletionItem(choice) for choice in option.choices if choice.startswith(incomplete)]

    return complete_choice if option.choices else _path_completion(COMPLETION_BY_KIND.get(option.kind))


def _path_completion(kind: str | None) -> Completer | None:
    """Let the shell itself complete a "file" or a "dir"."""
    if kind is None:
        return None
    return lambda _ctx, _param, incomplete: [CompletionItem(incomplete, type=kind)]


complete_file = _path_completion("file")


def complete_model(_ctx: click.Context, _param: click.Parameter, incomplete: str) -> list[CompletionItem]:
    """Complete a name that `fitserve list` shows, or else a file."""
    from fitserve.models.hub.downloaded import downloaded
    from fitserve.models.local.stores import installed

    names: list[str] = []
    if incomplete:
        with suppress(ModelError, OSError):
            names += [found.name for found in installed()]
            names += [download.name for download in downloaded()]
    matches = [CompletionItem(name) for name in names if name.startswith(incomplete) and name.isprintable()]
    return matches or [CompletionItem(incomplete, type="file")]


model_argument = click.argument("model", required=False, shell_complete=complete_model)

# For the commands that call a running server.
server_flags = stacked(
    click.option("--url", metavar="URL", help="the server's address (default: the one that runs on this machine)"),
    config_flag("host", "its host, instead of --url"),
    config_flag("port", "its port, instead of --url"),
    config_flag("admin_key", "the key that may steer it; or set FITSERVE_ADMIN_KEY"),
    config_flag("api_key", "a key that may read its status; or set FITSERVE_API_KEY"),
    config_flag("api_key_file", "file with such a key"),
    config_flag("ssl_cert_file", "the certificate that it must show, if the system does not trust that"),
    config_flag("state_dir", "where it keeps its ledger and its address"),
    config_file_flag("TOML file that holds any of these but --url"),
)


def configure(flags: Flags, *model_names: str | None) -> Config:
    """Load the configuration, and set up logging as it says."""
    config = load_config(flags, os.environ, [name for name in model_names if name is not None])
    set_up_logging(config)
    return config


def named_model(config: Config) -> ModelConfig:
    """Return the model of a command that needs one."""
    if not config.models:
        raise click.ClickException("name a model: a GGUF path, org/repo[:QUANT], or a name from `fitserve list`")
    return config.models[0]
