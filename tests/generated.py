"""The parts of the manual and the chart that follow from tables in the code. `make docs` writes them anew."""

import re
import textwrap
from collections import defaultdict
from pathlib import Path

from prometheus_client import CollectorRegistry

from benchmarks.published import comparisons, median_and_worst
from fitserve.api.app import ROUTES
from fitserve.api.dialects.unsupported import ELSEWHERE
from fitserve.api.http.routes import spec_of
from fitserve.api.metrics import SERIES, RequestMetrics
from fitserve.config.llama_server import FLAGS
from fitserve.config.options import GROUPS, OPTIONS, PER_MODEL, Kind
from fitserve.fit.budget import traffic_bounds
from fitserve.fit.cards import CARDS
from fitserve.fit.causes import Cause
from fitserve.fit.settings import PINNABLE
from fitserve.fit.sizes import GiB, MiB
from fitserve.protocol.sampling import SAMPLING_FIELDS
from fitserve.supervisor.model.moves import MOVES
from fitserve.supervisor.states import NAMES, State

ROOT = Path(__file__).parents[1]
SET_BY_THE_CHART = {"model", "host", "port", "state_dir", "termination_log", "drain_seconds", "api_key", "admin_key"}
SET_BY_THE_CHART |= {"ssl_cert_file", "ssl_key_file"}

# Any other remedy is called by its function's name.
REMEDY_WORDS = {
    "correct_budget": "correct the budget",
    "shrink_budget": "take 75% of the predicted memory",
    "cap_ubatch": "halve ubatch (not below 256)",
    "shrink_scratch": "halve ubatch",
    "cap_buffer": "halve that buffer",
    "double_margin": "double the margin",
    "draft_fewer_tokens": "halve `speculation`, or quarter it on a repeat",
    "drop_draft_model": "do without the draft model",
    "drop_head": "do without the head",
    "projector_to_host": "move it to the host",
    "stay_within_card": "plan for what is free now, and double the margin if no other program explains it",
    "all_layers_or_none": "put all layers on the GPUs, or none",
    "unpin_experts": "map the host's experts, if the planner had pinned them",
    "one_slot": "use one slot",
    "drop_risky_options": "drop a quantized cache, `no_host` and nodes",
    "drop_device": "drop the device",
    "drop_lost_device": "drop the device",
    "device_is_gone": "plan without the device, if it is gone",
    "once_more": "try once more unchanged",
    "once_smaller": "try once smaller",
}


def table(heading, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in (heading, ["---"] * len(heading), *rows))


def key_tables():
    def row(option):
        name = f"`{option.name}`" + (f" (`{option.short_flag}`)" if option.short_flag else "")
        return name, "true, false" if option.kind is Kind.SWITCH else option.metavar, option.default, option.help

    heading = "Key", "Value", "Default", "Meaning"
    return "\n\n".join(f"### {title}\n\n{table(heading, map(row, keys))}" for title, keys in GROUPS.items())


def llama_flags():
    def names(flags):
        return [name for flag in flags for name in flag.names.split() if name.startswith("-")]

    honoured = names(flag for flag in FLAGS if flag.option or any(option for option, _ in flag.by_value.values()))
    idle = names(flag for flag in FLAGS if not (flag.option or flag.advice))
    lists = (f"**Honoured:** {quoted(honoured)}.", f"**Accepted, with no effect:** {quoted(idle)}.")
    rows = ((quoted(names([flag])), flag.advice) for flag in FLAGS if flag.advice)
    wrapped = (textwrap.fill(text, 120, break_on_hyphens=False) for text in lists)
    return "\n\n".join([*wrapped, table(("Refused, or with other values", "Instead"), rows)])


def route_table():
    def row(route):
        spec = spec_of(route)
        method = "POST" if "POST" in route.http_methods else "GET"
        path = re.sub(r":\w+}", "}", spec.path)
        also = f" Also at {quoted(spec.other_paths)}." if spec.other_paths else ""
        return f"`{method} {path}`", " ".join(spec.summary.split()) + also, spec.access.value

    return table(("Route", "What it does", "Key"), map(row, ROUTES))


def refused_fields():
    paths_of, fields_of = defaultdict(list), defaultdict(list)
    for spec in map(spec_of, ROUTES):
        if not spec.path.endswith(("/input_tokens", "/apply-template")):  # they follow their generating route
            for field in spec.unsupported.keys() - ELSEWHERE.keys():
                paths_of[field].append(spec.path)
    for field, paths in sorted(paths_of.items()):
        fields_of[tuple(paths)].append(field)
    rows = sorted(fields_of.items(), key=lambda row: (-len(row[0]), row[0]))
    cells = [(quoted(fields), quoted(paths)) for paths, fields in rows]
    return table(("Fields", "Refused at"), [*cells, (quoted(sorted(ELSEWHERE)), "Routes that do not have them")])


def traffic_table():
    def mib(size):
        return f"{size // MiB:,} MiB"

    rows = {
        ("One request and its answer", "413"): lambda bounds: mib(bounds.one_request),
        ("All requests together", "503"): lambda bounds: mib(bounds.requests),
        ("Preparing one: template, tokens, schema, media", "400"): lambda bounds: mib(bounds.slow_intake),
        ("Pixels of a picture", "It is scaled down"): lambda bounds: f"{bounds.pixels / 1e6:.1f} million",
        ("Audio in one request", "400"): lambda bounds: f"{bounds.audio_seconds / 60:g} min",
        ("Unread tokens", "It gives up its slot"): lambda bounds: f"{bounds.unread_tokens:,}",
        ("Connections", "The longest silent is closed"): lambda bounds: f"{bounds.connections:,}",
        ("Room in a plan for all traffic", ""): lambda bounds: mib(bounds.total),
    }
    sizes = {"At least": 0, "1 GiB": GiB, "3 GiB": 3 * GiB, "8 GiB": 8 * GiB, "At most": 1024 * GiB}
    bounds = [traffic_bounds(size) for size in sizes.values()]
    cells = ((what, *map(figure, bounds), over) for (what, over), figure in rows.items())
    return table(("What", *sizes, "Over it"), cells)


def sampling_defaults():
    pairs = ", ".join(f"`{field.name}={field.default:g}`" for field in SAMPLING_FIELDS.values())
    return textwrap.fill(f"{pairs}.", 120)


def cause_table():
    def in_words(group):
        return ", ".join(REMEDY_WORDS.get(remedy.__name__, remedy.__name__.replace("_", " ")) for remedy in group)

    def row(cause):
        what_happened = cause.row.advice.partition(". ")[0].removesuffix(".")
        return f"`{cause}`", what_happened, "; *or else* ".join(map(in_words, cause.row.remedies)) or "none"

    return table(("Cause", "What happened", "Remedy"), map(row, Cause))


def metrics():
    """Each one's name, type, labels after `model`, and meaning."""
    for series in SERIES:
        kind = "counter" if series.name.endswith("_total") else "gauge"
        yield series.name, kind, series.labels, series.meaning
    for metric in vars(RequestMetrics(CollectorRegistry())).values():
        for family in metric.describe() if hasattr(metric, "describe") else ():
            name = family.name.removeprefix("fitserve_") + "_total" * (family.type == "counter")
            yield name, family.type, metric._labelnames[1:], family.documentation


def metric_table():
    rows = ((f"`{name}`", kind, quoted(labels), meaning) for name, kind, labels, meaning in metrics())
    return table(("`fitserve_…`", "Type", "Other labels", "Meaning"), rows)


def state_table():
    def moves(state):
        cells = MOVES[state].items()
        return ", ".join(f"`{event.__name__}` → {to.name.lower()}" for event, to in cells)

    return table(("State", "In `/status`", "Moves"), ((s.name.lower(), f"`{NAMES[s]}`", moves(s)) for s in State))


def prediction_errors():
    def row(title, fitted):
        rows = [found for found in comparisons() if found.fitted == fitted]
        errors = [found.decode_error for found in rows], [found.prefill_error for found in rows]
        return title, str(len(rows)), *("{:.0%}, {:+.0%}".format(*median_and_worst(part)) for part in errors)

    heading = "Rows", "Count", "Decode: median error, worst", "Prefill: median error, worst"
    return table(heading, [row("Fitted", True), row("Kept out of the fit", False)])


def published_speeds():
    def pair(published, predicted, error):
        return f"{published:,.0f} / {predicted:,.0f} ({error:+.0%})" if published else ""

    def row(found):
        model = found.model + (f", after {found.depth:,} tokens" if found.depth else "")
        decode = pair(found.decode, found.predicted_decode, found.decode_error)
        prefill = pair(found.prefill, found.predicted_prefill, found.prefill_error)
        return found.card, model, decode, prefill, "yes" if found.fitted else "no", found.source

    heading = "Card", "Model", "Decode: published / predicted", "Prefill: published / predicted", "Fitted", "Source"
    return table(heading, map(row, comparisons()))


def card_table():
    def row(kind):
        cards = (f"{c.name} ({'/'.join(map(str, c.sizes))}, {c.gbps})" for c in CARDS if c.kind is kind)
        shares = f"{kind.bandwidth_share:.0%}", f"{kind.layer_seconds * 1e6:.0f} µs", f"{kind.flops_share:.0%}"
        return kind.name, *shares, ", ".join(cards)

    heading = "Kind", "Of its bandwidth", "A layer", "Of its FLOPS", "Names (GB, GB/s)"
    return table(heading, map(row, dict.fromkeys(card.kind for card in CARDS)))


def quoted(names, mark="`"):
    return ", ".join(f"{mark}{name}{mark}" for name in names)


def in_page(name):
    return rf"(<!-- generated: {name} -->\n).*?(\n<!-- end -->)"


def in_schema(name, keys):
    listed = textwrap.fill(quoted(sorted(keys - SET_BY_THE_CHART), '"'), 112)
    return rf'("{name}": {{\n +"enum": \[\n).*?(\n +\])', textwrap.indent(listed, " " * 8)


def current_texts():
    parts = [
        ("docs/configuration.md", in_page("keys"), key_tables()),
        ("docs/configuration.md", in_page("pinnable"), textwrap.fill(f"{quoted(PINNABLE)}.", 120)),
        ("docs/llama-server.md", in_page("llama-flags"), llama_flags()),
        ("docs/api.md", in_page("routes"), route_table()),
        ("docs/api.md", in_page("sampling"), sampling_defaults()),
        ("docs/api.md", in_page("refused"), refused_fields()),
        ("docs/api.md", in_page("traffic"), traffic_table()),
        ("docs/fitting.md", in_page("causes"), cause_table()),
        ("docs/cards.md", in_page("errors"), prediction_errors()),
        ("docs/cards.md", in_page("published"), published_speeds()),
        ("docs/cards.md", in_page("cards"), card_table()),
        ("docs/operating.md", in_page("metrics"), metric_table()),
        ("docs/architecture.md", in_page("states"), state_table()),
        ("charts/fitserve/values.schema.json", *in_schema("modelKey", set(PER_MODEL))),
        ("charts/fitserve/values.schema.json", *in_schema("serverKey", {"models", *OPTIONS} - PER_MODEL)),
    ]
    texts = {}
    for name, pattern, part in parts:
        text = texts.get(ROOT / name) or (ROOT / name).read_text()
        found = re.search(pattern, text, re.DOTALL)
        texts[ROOT / name] = text[: found.end(1)] + part + text[found.start(2) :]
    return texts


if __name__ == "__main__":
    for path, text in current_texts().items():
        path.write_text(text)
