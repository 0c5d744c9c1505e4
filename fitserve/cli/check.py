"""`fitserve check`: try this machine's devices, and give a verdict on each assumption."""

import argparse
import asyncio
import dataclasses
import logging
import platform
import sys
from contextlib import aclosing
from importlib.metadata import version
from pathlib import Path

from msgspec.structs import replace

from fitserve.check.report import Finding, Report, without_paths
from fitserve.check.run import findings
from fitserve.cli.locator import Locator
from fitserve.cli.tables import print_json, printable
from fitserve.cli.wiring import DEFAULT_MODEL, configure, policy_of
from fitserve.config import Config
from fitserve.config.flags import destination
from fitserve.hardware.devices import read_gpus
from fitserve.models.resolve import check_local

NOTICES = {
    None: "This fills each GPU's memory for a few seconds, unless other programs are using it. Ctrl-C stops it.",
    True: "This fills each GPU's memory for a few seconds, so other programs on it may fail. Ctrl-C stops it.",
    False: "This loads a model, and fills no GPU.",
}


def run(arguments: argparse.Namespace) -> int:
    config = configure(arguments)
    name = arguments.model or getattr(arguments, destination("model")) or DEFAULT_MODEL
    check_local(name)
    if not config.verbose:  # the faults are on purpose
        logging.getLogger("fitserve").setLevel(logging.CRITICAL)
    print(NOTICES[arguments.fill], file=sys.stderr, flush=True)
    system = f"{platform.system()} {platform.machine()}{' under WSL' * ('microsoft' in platform.release().lower())}"
    report = Report(fitserve=version("fitserve"), system=system, nvml=bool(read_gpus()))
    asyncio.run(_check(config, name, report, arguments))
    if arguments.json:
        print_json(report)
    return int(any(each.verdict == "failed" for each in report.findings))


async def _check(config: Config, name: str, report: Report, arguments: argparse.Namespace) -> None:
    model = replace(config.model_config(name), load="start", idle_unload=None)
    policy = dataclasses.replace(policy_of(config), nodes=(), speeds_folder=None, comeback=False, grow_context=False)
    spec = Locator(model, policy).spec
    private = [name, spec.id, model.draft or "", model.projector or "", str(config.engine or ""), Path.home().name]
    async with aclosing(findings(spec, policy, report, fill=arguments.fill)) as found:
        async for finding in found:
            print(_line(finding), file=sys.stderr if arguments.json else sys.stdout, flush=True)
            report.findings.append(replace(finding, detail=without_paths(finding.detail, private)))


def _line(finding: Finding) -> str:
    detail = printable(finding.detail)
    verdict = "FAILED" if finding.verdict == "failed" else finding.verdict
    return f"{verdict:8}{finding.check:10}{f'{finding.device}: ' if finding.device else ''}{detail}"
