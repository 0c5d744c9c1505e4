"""`fitserve launch`: run a coding agent on a local model."""

import asyncio
import logging
import os
import shlex
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import click
from msgspec import structs

from fitserve.cli.flags import ModelCommand, config_flags, configure, model_argument
from fitserve.cli.local_server import flags_as_words, own_server, running_model
from fitserve.client.agents.base import Endpoint
from fitserve.client.agents.command import AGENTS, AgentCommand
from fitserve.client.errors import ClientError
from fitserve.client.finding import client_for_prompts, configured_url
from fitserve.client.http import Client
from fitserve.config.load import Flags
from fitserve.config.options import OPTIONS, Config
from fitserve.fit.attempt import Change
from fitserve.fit.ladder import ROOMY_CONTEXT
from fitserve.planning.discovery import DEFAULT_MODEL
from fitserve.planning.preview import dry_locator, open_session, plan_first_start
from fitserve.planning.spec import Policy
from fitserve.protocol.messages import GENERIC_TOOLS
from fitserve.protocol.status import ModelStatus

logger = logging.getLogger("fitserve")

ROOM_FOR_AN_AGENT = f"--soft-min-context={ROOMY_CONTEXT}"
SHOWN_FLAGS = (
    *("chat_template_file", "context", "gpu_layers", "kv_type", "max_vram", "max_ram"),
    *("state_dir", "host", "port", "api_key"),
)


class LaunchCommand(ModelCommand):
    """Keeps the words after -- for the agent."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        extra = super().parse_args(ctx, args[:end])
        ctx.params["agent_arguments"] = args[end + 1 :]
        return extra

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- ARGS]"]

    def hint_for_unknown(self, ctx: click.Context) -> str:
        return "put the agent's own arguments after --"


def _complete_agent(_ctx: click.Context, _param: click.Parameter, incomplete: str) -> list[str]:
    return [name for name in AGENTS if name.startswith(incomplete)]


@click.command(cls=LaunchCommand, epilog="The other flags of `fitserve serve` work too.")
@click.argument("agent", shell_complete=_complete_agent)
@model_argument
@click.option("--print", "print_only", is_flag=True, help="show the agent's settings instead of running it")
@config_flags(OPTIONS.values(), SHOWN_FLAGS)
def launch_command(agent: str, model: str | None, print_only: bool, flags: Flags, agent_arguments: list[str]) -> int:
    """Run a coding agent on a model: claude, codex, opencode or pi. The words after -- go to the agent.

    It uses the running server if that has MODEL, and otherwise starts one. MODEL is a GGUF path, org/repo[:QUANT], or
    a name from `fitserve list`. The default is the running server's.
    """
    agent = agent.lower()
    if agent not in AGENTS:
        raise click.ClickException(f"there is no agent {agent!r}; choose from: {', '.join(AGENTS)}")
    if not print_only and not shutil.which(agent):
        raise click.ClickException(f"{agent} is not installed; install it with: npm install -g {AGENTS[agent].package}")

    config = configure(flags, model)
    client = client_for_prompts(flags, config)
    if status := running_model(client, config):
        endpoint = _served_endpoint(client, status, fitted_for_agent=False)
    elif print_only:
        endpoint = asyncio.run(_planned_endpoint(config))
        serve_words = [ROOM_FOR_AN_AGENT, *flags_as_words(flags), *([model] if model else [])]
        logger.info("these settings need a server: fitserve serve %s", shlex.join(serve_words))
    else:
        return _run_on_own_server(agent, agent_arguments, flags, model, config)

    command = AgentCommand(agent, endpoint, client.key if status else config.client_key, agent_arguments, os.environ)
    if print_only:
        print(command.as_script())
        return 0
    return command.run()


def _run_on_own_server(agent: str, arguments: list[str], flags: Flags, model: str | None, config: Config) -> int:
    with own_server(flags, model, config, log_name=f"launch-{agent}", extra_flags=[ROOM_FOR_AN_AGENT]) as server:
        endpoint = _served_endpoint(server.client, server.model, fitted_for_agent=True)
        command = AgentCommand(agent, endpoint, server.client.key, arguments, os.environ)
        logger.info("starting %s; the server's log goes on in %s", agent, server.log)
        server.quiet.set()
        exit_status = command.run()
        with suppress(ClientError):
            context = server.client.model_status(server.model.id).reachable_context
            if context and context < endpoint.context:
                logger.warning("the context shrank while %s ran; %s says why", agent, server.log)
        return exit_status


def _served_endpoint(client: Client, model: ModelStatus, *, fitted_for_agent: bool) -> Endpoint:
    """Describe a loaded model to an agent, and warn of what would make the agent work poorly."""
    if model.embedding or not model.reachable_context:
        raise click.ClickException(f"{model.id} writes no text; name a chat model")
    endpoint = Endpoint(client.url, model.id, model.reachable_context, model.sees_pictures, client.cert_file)
    _warn_of_short_context(endpoint, model.trained_context, model.changes, fitted_for_agent=fitted_for_agent)
    if model.tool_format == GENERIC_TOOLS:
        logger.warning(
            "%s gets tools in a generic format that it was not trained on, so the agent may work poorly; "
            "choose a model whose chat template has tools, or name one with --chat-template-file",
            model.id,
        )
    return endpoint


async def _planned_endpoint(config: Config) -> Endpoint:
    """Describe the model as a server would load it for an agent."""
    model = config.models[0] if config.models else config.model_config(DEFAULT_MODEL)
    requested = structs.replace(model.requested, soft_min_context=model.requested.soft_min_context or ROOMY_CONTEXT)
    with dry_locator(replace(model, requested=requested), Policy.of(config)) as locator:
        async with open_session(locator) as session:
            plan, _ = await plan_first_start(session)
    if session.shape.embedding:
        raise click.ClickException(f"{locator.spec.id} writes no text; name a chat model")
    url = configured_url(config)
    endpoint = Endpoint(url, locator.spec.id, plan.promised_context, session.shape.sees_pictures, config.ssl_cert_file)
    _warn_of_short_context(endpoint, session.shape.trained_context, plan.changes, fitted_for_agent=True)
    return endpoint


def _warn_of_short_context(
    endpoint: Endpoint, trained_context: int | None, changes: Sequence[Change], *, fitted_for_agent: bool
) -> None:
    if endpoint.context >= ROOMY_CONTEXT:
        return
    lowered = next((change for change in changes if change.setting == "context"), None)
    if trained_context and endpoint.context >= trained_context:
        why = "it was trained for no more; choose another model"
    elif lowered and fitted_for_agent:
        why = f"it was lowered ({lowered.reason}); free some memory, or choose a smaller model"
    elif lowered:
        why = f"it was lowered ({lowered.reason}); restart the server with {ROOM_FOR_AN_AGENT}"
    else:
        why = "its settings ask for no more; raise --context"
    has, needed = f"{endpoint.context:,}", f"{ROOMY_CONTEXT:,}"
    logger.warning("%s has a context of %s tokens, and agents need %s: %s", endpoint.model, has, needed, why)
