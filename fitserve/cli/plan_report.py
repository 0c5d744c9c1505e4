"""What `fitserve plan` prints for people."""

from collections import Counter
from collections.abc import Sequence

from fitserve.cli.output import MAIN_SETTINGS, Line, describe_change, memory_table, section, show, styled, table
from fitserve.fit.cards import CARDS, AssumedCard
from fitserve.fit.planner.reasons import shown
from fitserve.fit.planner.speed import USUAL_PROMPT_TOKENS, rate, with_cost
from fitserve.fit.sizes import GiB, mib
from fitserve.planning.preview import Preview
from fitserve.planning.quantizations import QuantizationTable, describe_placement
from fitserve.planning.together import Previews

BUSY = "These are rough and were not stored, since the machine was busy. Plan again when it is idle."


def show_plan(planned: Preview, file: str | None = None) -> None:
    document = planned.document
    show(styled(document.summary, "bold"), "")
    if file:
        show(file, "")
    show(*memory_table(document.memory))
    show_section("Settings", _settings_table(planned))
    show_section("Speed", _speed_lines(planned))
    show_section("As a conversation grows", _stages_table(planned))
    show_section("Given up", given_up(planned))
    show_section("Warnings", document.warnings)


def show_plans(plans: Previews) -> None:
    """Show an overview of several models, and then each one's plan."""
    rows = []
    for model in plans.document.models:
        if planned := plans.by_model.get(model.model):
            settings, speed = planned.plan.settings, planned.document.speed
            rows.append(
                [
                    model.model,
                    "at start" if model.load == "start" else "on demand",
                    f"{planned.plan.promised_context:,}",
                    describe_placement(settings, planned.speedometer.shape.layers),
                    rate(speed.generation) if speed and not speed.disturbed else "",
                ]
            )
    show(styled(plans.document.summary, "bold"))
    if rows:
        show("", *table(["model", "loads", "context", "placement", "tokens a second"], rows))
    for model in plans.document.models:
        show("")
        if model.problem:
            show(f"{model.model}: {' '.join(model.problem.split())}")
        else:
            show_plan(plans.by_model[model.model])


def show_section(title: str, lines: Sequence[Line]) -> None:
    if lines:
        show("", *section(title, lines))


def given_up(planned: Preview) -> list[str]:
    plan, speedometer = planned.plan, planned.speedometer
    return [with_cost(describe_change(change), speedometer.cost_of(change, plan.settings)) for change in plan.changes]


def show_quantizations(quantizations: QuantizationTable) -> None:
    rows = []
    for row in quantizations.rows:
        fit = [f"{row.settings.context:,}", row.settings.kv_type, row.placement] if row.settings else ["", "", "none"]
        speed = rate(row.speed.generation) if row.speed and not row.speed.disturbed else ""
        rows.append(["*" if row.take else "", row.name, mib(row.size) if row.size else "", *fit, speed])
    header = ["", "name", "download", "context", "cache", "placement", "tokens a second"]
    problems = [f"{row.name}: {row.problem}" for row in quantizations.rows if row.problem]
    show_section("Quantizations", [*table(header, rows), *problems])


def assumptions(gpus: Sequence[AssumedCard]) -> list[str]:
    """Say what --assume-gpu was taken to mean."""
    counts = Counter(map(_describe_assumed, gpus))
    described = " and ".join(f"{count} x {card}" if count > 1 else card for card, count in counts.items())
    lines = [f"This is an approximation, for {described} that nothing else uses."]
    if not any(gpu.ram for gpu in gpus):
        lines[0] += " The CPU and the RAM are this machine's."
    for name, size in dict.fromkeys((gpu.card.name, (gpu.ram or gpu.size) // GiB) for gpu in gpus if gpu.card):
        others = sorted(other for card in CARDS if card.name == name for other in card.sizes if other != size)
        if others:
            sizes = " or ".join(map(str, others))
            lines.append(f'{name} also comes with {sizes} GB; name the size, as in "{name} {others[-1]}GB".')
    if not all(gpu.throughput for gpu in gpus):
        lines.append('For the speed, name the card, as in "RTX 3090", or add its bandwidth, as in 24GB@936GB/s.')
    return lines


def _describe_assumed(gpu: AssumedCard) -> str:
    name = gpu.card.name if gpu.card else "GeForce"
    speed = f" at {gpu.bandwidth / 1e9:,.0f} GB/s" if gpu.bandwidth else ""
    return f"{name} ({(gpu.ram or gpu.size) / GiB:.3g} GB{speed})"


def _settings_table(planned: Preview) -> list[Line]:
    settings, shape = planned.plan.settings, planned.speedometer.shape
    applies = {
        "cpu_moe_layers": bool(shape.experts),
        "cpu_ffn_layers": bool(settings.cpu_ffn_layers),
        "moe_cache": bool(shape.experts),
        "swa_full": shape.sliding,
        "projector_on_gpu": shape.has_projector,
        "draft": shape.has_draft,
        "mtp": shape.has_head,
    }
    names = [*MAIN_SETTINGS, *(name for name in applies if applies[name]), *planned.requested.named]
    values = {name: shown(name, getattr(settings, name)) for name in names}
    values["gpu_layers"] += f" of {shape.layers}"
    if shape.head_kind != "mtp":
        values["mtp"] += f" ({shape.head_kind})"
    if settings.gpu_layers and len(planned.plan.budget.devices) > 1:
        shares = [f"{layers} on {name}" for name, layers in zip(settings.devices, settings.layer_split, strict=True)]
        values["gpu_layers"] += f" ({', '.join(shares)})"
    return table(None, list(values.items()))


def _stages_table(planned: Preview) -> list[Line]:
    rows = []
    for stage in planned.document.stages:
        settings, speed = stage.settings, stage.speed
        placement = describe_placement(settings, planned.speedometer.shape.layers)
        rows.append([f"{settings.context:,}", settings.kv_type, placement, rate(speed.full_context) if speed else ""])
    return table(["up to", "cache", "placement", "tokens a second there"], rows) if rows else []


def _speed_lines(planned: Preview) -> list[str]:
    speed = planned.document.speed
    if not speed:
        return []
    lines = [f"{rate(speed.generation)} tokens a second, and {rate(speed.full_context)} at a full context"]
    if speed.without_guesses < speed.generation:
        lines.append(f"{rate(speed.without_guesses)} without the head")
    if speed.prefill:
        seconds = USUAL_PROMPT_TOKENS / speed.prefill
        lines.append(f"a prompt of {USUAL_PROMPT_TOKENS:,} tokens takes {rate(seconds)} s")
    return [BUSY, *lines] if speed.disturbed else lines
