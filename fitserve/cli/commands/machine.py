"""`fitserve devices`, `check` and `node`: look at this machine's devices, test them, or offer them to another."""

import asyncio
import logging
import platform
import socket
from contextlib import aclosing
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import click
from msgspec import structs
from rich.text import Text

from fitserve.check.report import Finding, Report, without_paths
from fitserve.check.run import findings
from fitserve.cli.flags import Command, ModelCommand, config_flag, config_flags, configure, json_flag, model_argument
from fitserve.cli.listening import address_of, first_of, is_loopback, listen, on_stop_signal
from fitserve.cli.output import print_json, printable, show, table
from fitserve.config.load import Flags
from fitserve.config.options import WITHOUT_A_SERVER, Config
from fitserve.fit.memory import Device
from fitserve.fit.plan import no_room
from fitserve.fit.sizes import mib
from fitserve.hardware.devices import read_gpus
from fitserve.hardware.host import read_host, usable_cores
from fitserve.hardware.unused_gpus import unused_gpu_advice
from fitserve.models.resolve import check_local
from fitserve.nodes.client import NodeError, ask_node
from fitserve.nodes.server import NodeServer
from fitserve.planning.discovery import DEFAULT_MODEL
from fitserve.planning.locator import Locator
from fitserve.planning.spec import Policy
from fitserve.protocol.messages import Started, Survey, Surveyed
from fitserve.worker.gpus import worker_on_cards
from fitserve.worker.process import RefusedError, WorkerFailedError

logger = logging.getLogger("fitserve")

SHOWN_FOR_CHECK = ("context", "gpu_layers", "kv_type", "devices", "max_vram", "max_ram", "margin", "engine", "verbose")
FILL_NOTICES = {
    None: "This fills each GPU's memory for a few seconds, unless other programs are using it. Ctrl-C stops it.",
    True: "This fills each GPU's memory for a few seconds, so other programs on it may fail. Ctrl-C stops it.",
    False: "This loads a model, and fills no GPU.",
}
VERDICT_COLOURS = {"ok": "green", "failed": "bold red"}


@click.command(cls=Command)
@json_flag
@config_flag("rpc")
@config_flag("engine")
def devices_command(as_json: bool, flags: Flags) -> None:
    """Show the devices that the engine and NVML see, and the host's limit."""
    engine, devices = asyncio.run(_survey(configure(flags)))
    host, gpus, cores = read_host(), read_gpus(), usable_cores()
    advice = unused_gpu_advice(engine.backends, engine.failed, devices)
    if as_json:
        print_json(
            {
                "engine": engine.engine,
                "backends": engine.backends,
                "devices": devices,
                "nvml": gpus,
                "host": host,
                "cores": cores,
                "advice": "\n".join(advice) or None,
            }
        )
        return

    rows = [["engine", device.name, mib(device.total), mib(device.free), _device_notes(device)] for device in devices]
    for gpu in gpus:
        sizes = ["" if size is None else mib(size) for size in (gpu.total, gpu.free)]
        rows.append(["NVML", gpu.name, *sizes, gpu.pci_id or ""])
    limit = "limited by its container" if host.limited else "no container limit"
    rows.append(["system", "CPU", mib(host.total), mib(host.free), f"{cores} usable cores, {limit}"])
    show(f"engine {engine.engine} with {', '.join(engine.backends)}", "")
    show(*table(["seen by", "device", "total", "free", ""], rows))
    if advice:
        show("", *advice)
    elif not gpus:
        show("", "NVML is absent or sees no GPU.")


async def _survey(config: Config) -> tuple[Started, list[Device]]:
    try:
        async with worker_on_cards(Policy.of(config).start_worker) as (worker, cards):
            usable_nodes = []
            for endpoint in config.nodes:
                try:
                    await ask_node(endpoint, cards.engine.engine_source, ours=False)
                    usable_nodes.append(endpoint)
                except NodeError as error:
                    logger.warning("cannot use the node %s: %s", endpoint, error)
            surveyed = await worker.call(Survey(nodes=tuple(usable_nodes)), Surveyed)
            return cards.engine, cards.complete(surveyed.devices)
    except (RefusedError, WorkerFailedError) as error:
        raise click.ClickException(str(error)) from error


def _device_notes(device: Device) -> str:
    notes = [device.description, device.pci_id]
    if device.unified:
        notes.append("shares the host's memory")
    if device.untouched:
        notes.append(no_room(device))
    elif device.driver:
        notes.append(f"each process pays {mib(device.driver)}")
    return ", ".join(note for note in notes if note)


@click.command(cls=ModelCommand, epilog="The other settings of `fitserve serve` work too.")
@model_argument
@click.option(
    "--fill/--no-fill",
    default=None,
    help="fill the GPUs for a few seconds even if other programs use them, or never (default: if none does)",
)
@json_flag
@config_flags(WITHOUT_A_SERVER, SHOWN_FOR_CHECK)
def check_command(model: str | None, fill: bool | None, as_json: bool, flags: Flags) -> int:
    """Test fitserve on this machine's devices, and print a report. The exit status is 1 if a check fails.

    MODEL is a GGUF path, org/repo[:QUANT], or a name from `fitserve list`. The default is a small chat model.
    """
    config = configure(flags)
    name = model or str(flags.get("model") or DEFAULT_MODEL)
    check_local(name)
    if not config.verbose:  # the faults are on purpose
        logger.setLevel(logging.CRITICAL)
    show(FILL_NOTICES[fill], err=True)

    system = f"{platform.system()} {platform.machine()}"
    if "microsoft" in platform.release().lower():
        system += " under WSL"
    report = Report(fitserve=version("fitserve"), system=system, nvml=bool(read_gpus()))
    asyncio.run(_run_checks(config, name, report, fill=fill, as_json=as_json))
    if as_json:
        print_json(report)
    return 1 if any(finding.verdict == "failed" for finding in report.findings) else 0


async def _run_checks(config: Config, name: str, report: Report, *, fill: bool | None, as_json: bool) -> None:
    """Show each finding as it comes, and add it to the report without anything private."""
    model = replace(config.model_config(name), load="start", idle_unload=None)
    policy = replace(Policy.of(config), nodes=(), speeds_folder=None, comeback=False, grow_context=False)
    spec = Locator(model, policy).spec
    private = [name, spec.id, model.draft or "", model.projector or "", str(config.engine or ""), Path.home().name]
    async with aclosing(findings(spec, policy, report, fill=fill)) as found:
        async for finding in found:
            show(_finding_line(finding), err=as_json)
            report.findings.append(structs.replace(finding, detail=without_paths(finding.detail, private)))


def _finding_line(finding: Finding) -> Text:
    verdict = "FAILED" if finding.verdict == "failed" else finding.verdict
    device = f"{printable(finding.device)}: " if finding.device else ""
    colour = VERDICT_COLOURS.get(finding.verdict, "yellow")
    return Text.assemble((f"{verdict:8}", colour), f"{finding.check:10}{device}{printable(finding.detail)}")


@click.command(cls=Command)
@click.option("--host", default="127.0.0.1", metavar="HOST", help="address to listen on (default: 127.0.0.1)")
@click.option("--port", type=int, default=50052, metavar="PORT", help="port to listen on (default: 50052)")
@config_flag("devices", "devices to offer (default: every GPU, or else the CPU)")
@config_flag("threads", "threads for a CPU")
@config_flag("max_vram", "the most to offer of each GPU")
@config_flag("max_ram", "the most to offer of RAM")
@config_flag("engine")
@config_flag("verbose")
def node_command(host: str, port: int, flags: Flags) -> None:
    """Offer this machine's devices to a server elsewhere, which names it with --rpc."""
    import uvloop  # Windows has none, and `devices` runs there

    config = configure(flags)
    with listen(host, port) as listener:
        if not is_loopback(listener):
            logger.warning(
                "RPC has no authentication or encryption: anyone who can reach %s can use this machine's memory "
                "and may be able to run code on it; keep it on a network that you trust",
                address_of(listener),
            )
        uvloop.run(_offer_devices(config, listener))


async def _offer_devices(config: Config, listener: socket.socket) -> None:
    stopping = asyncio.Event()
    on_stop_signal(stopping.set)
    command = Policy.of(config).worker_command
    node = NodeServer(config.model_defaults.requested, config.limits, verbose=config.verbose, command=command)
    try:
        await first_of(node.serve(listener, address_of(listener)), stopping.wait())
    except (RefusedError, WorkerFailedError) as error:
        raise click.ClickException(str(error)) from error
    finally:
        await node.stop()
