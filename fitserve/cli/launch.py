"""`fitserve launch`: a coding agent on a local model."""

import argparse
import asyncio
import logging
import os
import shlex
import shutil
from contextlib import suppress

from msgspec.structs import replace

from fitserve.cli.errors import CommandError
from fitserve.cli.local_server import client_of, running_model, started
from fitserve.cli.wiring import DEFAULT_MODEL, configure, dry_locator, opened_model
from fitserve.client.agents import AGENTS
from fitserve.client.client import Change, Client, Effective, ModelFacts
from fitserve.client.command import AgentCommand
from fitserve.client.errors import LaunchError
from fitserve.client.invocation import Endpoint
from fitserve.config import Config
from fitserve.config.flags import flags_given
from fitserve.fit.ladder import ROOMY_CONTEXT
from fitserve.fit.learned_limits import LearnedLimits
from fitserve.protocol.messages import GENERIC_TOOLS

logger = logging.getLogger("fitserve")

FOR_AN_AGENT = f"--soft-min-context={ROOMY_CONTEXT}"


def run(arguments: argparse.Namespace) -> int:
    name = arguments.agent = arguments.agent.lower()
    if name not in AGENTS:
        raise CommandError(f"there is no agent {name!r}; choose from: {', '.join(AGENTS)}")
    if not (arguments.print or shutil.which(name)):
        raise CommandError(f"{name} is not installed; install it with: npm install -g {AGENTS[name].package}")
    config = configure(arguments)
    client = client_of(config)
    try:
        if model := running_model(client, config):
            command = _command(arguments, client, model, can_refit=True)
        elif arguments.print:
            flags = shlex.join([FOR_AN_AGENT, *flags_given(arguments), *arguments.models])
            command = _command(arguments, client, asyncio.run(_planned(config)))
            logger.info("these settings need a server: fitserve serve %s", flags)
        else:
            return _run_on_own_server(arguments, config)
        if arguments.print:
            print(command.as_script())
        return 0 if arguments.print else command.run()
    except LaunchError as error:
        raise CommandError(str(error)) from error


def _run_on_own_server(arguments: argparse.Namespace, config: Config) -> int:
    with started(arguments, config, f"launch-{arguments.agent}", [FOR_AN_AGENT]) as (client, model, log, quiet):
        command = _command(arguments, client, model)
        logger.info("starting %s; the server's log goes on in %s", arguments.agent, log)
        quiet.set()
        status = command.run()
        with suppress(LaunchError):
            if any(each.id == model.id and each.effective != model.effective for each in client.models()):
                logger.warning("the context changed while %s ran; %s says why", arguments.agent, log)
        return status


async def _planned(config: Config) -> ModelFacts:
    wanted = config.models[0] if config.models else config.model_config(DEFAULT_MODEL)
    requested = replace(wanted.requested, soft_min_context=wanted.requested.soft_min_context or ROOMY_CONTEXT)
    with dry_locator(replace(config, models=(replace(wanted, requested=requested),)), None) as locator:
        async with opened_model(locator) as model:
            plan = await model.plan(requested, model.budget(await model.survey(), LearnedLimits()), LearnedLimits())
    changes, shape = [Change(each.setting, each.reason) for each in plan.changes], model.shape
    facts = shape.embedding, shape.has_projector, shape.trained_context
    return ModelFacts(model.spec.id, "unloaded", Effective(plan.settings.context), changes, *facts)


def _command(
    arguments: argparse.Namespace, client: Client, model: ModelFacts, *, can_refit: bool = False
) -> AgentCommand:
    if model.embedding or not model.effective:
        raise CommandError(f"{model.id} writes no text; name a chat model")
    if (context := model.effective.context) < ROOMY_CONTEXT:
        why = _why_short(model, context, can_refit)
        logger.warning(
            "%s has a context of %s tokens, and agents need %s: %s", model.id, f"{context:,}", f"{ROOMY_CONTEXT:,}", why
        )
    if model.state != "unloaded" and client.tool_format(model.id) == GENERIC_TOOLS:
        logger.warning(
            "%s gets tools in a generic format that it was not trained on, so the agent may work poorly; "
            "choose a model whose chat template has tools, or name one with --chat-template-file",
            model.id,
        )
    endpoint = Endpoint(client.url, model.id, context, model.sees_pictures)
    return AgentCommand(arguments.agent, endpoint, client.key, arguments.passed_on, os.environ)


def _why_short(model: ModelFacts, context: int, can_refit: bool) -> str:
    if model.trained_context and context >= model.trained_context:
        return "it was trained for no more; choose another model"
    if reason := next((each.reason for each in model.changes if each.setting == "context"), None):
        fix = f"restart the server with {FOR_AN_AGENT}" if can_refit else "free some memory, or choose a smaller model"
        return f"it was lowered ({reason}); {fix}"
    return "its settings ask for no more; raise --context"
