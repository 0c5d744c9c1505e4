"""`python -m benchmarks.charts` draws the manual's charts, from its tables of measurements and from real plans."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import StringIO
from itertools import takewhile
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fitserve.fit.sizes import MiB
from tests import rig

DOCS = Path(__file__).parents[1] / "docs"
Row = dict[str, str]

BLUE, SKY, ORANGE, GREEN, GREY, PALE, INK = "#0969da", "#8cc4ff", "#d4730c", "#5fc27e", "#8c959f", "#d8dee4", "#1f2328"
# Each chart brings its own white paper, so it reads on a page of any colour.
STYLE = {
    "svg.fonttype": "none",  # text stays text
    "svg.hashsalt": "fitserve",  # the same figures give the same file
    "font.sans-serif": ["Helvetica", "Arial", "Liberation Sans", "DejaVu Sans"],
    "font.size": 11,
    "text.color": INK,
    "axes.edgecolor": GREY,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "figure.constrained_layout.h_pad": 0.1,
    "figure.constrained_layout.w_pad": 0.15,
}

CARD, CARD_MIB = "RTX 3070", 8192
PLANS = ("--context 8192", "--context 65536", "--context 65536 --pin context")


def table(page: str, *columns: str) -> list[Row]:
    """Read the Markdown table that begins with these columns."""
    lines = iter(page.splitlines())
    for line in lines:
        heading = cells(line)
        if tuple(heading[: len(columns)]) == columns:
            _, *rows = takewhile(lambda line: line.startswith("|"), lines)
            return [dict(zip(heading, cells(row), strict=True)) for row in rows]
    raise LookupError(f"the page has no table that begins with the columns {', '.join(columns)}")


def cells(line: str) -> list[str]:
    return [cell.strip() for cell in line.replace("`", "").split("|")[1:-1]]


def number(cell: str) -> float:
    """Read `1,024` or `1.224 s`."""
    return float(cell.split()[0].replace(",", ""))


@contextmanager
def chart(svg: StringIO, title: str, rows: list[Row], height: float) -> Iterator[Axes]:
    """Write what is drawn on the axes to `svg`. Its description holds the rows, for screen readers and the tests."""
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(8.4, height), layout="constrained")
        figure.suptitle(title, x=0.02, ha="left", fontweight="bold")
        yield figure.subplots()
        description = "\n".join("; ".join(f"{name}: {cell}" for name, cell in row.items() if cell) for row in rows)
        figure.savefig(
            svg, format="svg", metadata={"Title": title, "Description": description, "Date": None, "Creator": None}
        )


def speed(svg: StringIO, page: str) -> None:
    rows = table(page, "Workload", "fitserve", "llama-server", "Tuned")
    series = (("fitserve", "fitserve, nothing tuned", BLUE, -0.2), ("Tuned", "llama-server, tuned", GREY, 0.2))
    with chart(svg, "Speed, as a multiple of llama-server's", rows, height=1.4 + 0.42 * len(rows)) as axes:
        for column, label, colour, offset in series:
            multiples = [number(row["llama-server"]) / number(row[column]) for row in rows]
            places = [place + offset for place in range(len(rows))]
            axes.barh(places, multiples, height=0.38, color=colour, label=label)
            for place, multiple in zip(places, multiples, strict=True):  # clear of the line at 1
                axes.text(max(multiple, 1) + 0.05, place, f"{multiple:.2f}", va="center", fontsize=9.5)
        axes.axvline(1, color=INK, linewidth=1, linestyle="--", label="llama-server, as it comes")
        axes.set_yticks(range(len(rows)), [row["Workload"] for row in rows])
        axes.set_ylim(len(rows) - 0.4, -0.6)
        axes.margins(x=0.08)
        axes.set_xticks(range(int(axes.get_xlim()[1]) + 1))
        axes.set_xlabel("Longer is faster. On two CPU cores, or on a simulated GPU.")
        axes.legend(loc="upper right")


def stages(svg: StringIO, page: str) -> None:
    rows = table(page, "Depth", "Allocated", "On demand")
    at_once = next(column for column in rows[0] if column.startswith("llama-server"))
    series = {
        "On demand": {"label": "fitserve, growing on demand", "color": BLUE, "marker": "o", "linewidth": 2.5},
        at_once: {"label": f"{at_once}\n(f16 cache, not run deeper)", "color": ORANGE, "marker": "s", "linewidth": 2},
        "Fixed: llama-server": {
            "label": "llama-server, with the best\nplan for each depth",
            "color": GREY,
            "linestyle": "--",
        },
    }
    with chart(svg, "Decode speed as one conversation grows, on a simulated GPU", rows, height=4.6) as axes:
        for order, (column, style) in enumerate(series.items()):
            measured = [row for row in rows if row[column]]
            depths = [number(row["Depth"]) for row in measured]
            axes.plot(depths, [number(row[column]) for row in measured], zorder=5 - order, **style)
        for row in rows:
            place = number(row["Depth"]), number(row["On demand"])
            axes.annotate(row["On demand"], place, (4, 7), textcoords="offset points", color=BLUE)
        axes.set_xticks(
            [number(row["Depth"]) for row in rows], [f"{row['Depth']}\n({row['Allocated']})" for row in rows]
        )
        axes.set_xlabel("Tokens in the conversation (and the context that fitserve has allocated)")
        axes.set_ylabel("Tokens a second")
        axes.margins(x=0.06, y=0.12)
        axes.set_ylim(bottom=0)
        axes.legend(loc="upper right")


def plan(flags: str) -> dict:
    """Run `fitserve plan --json`, with none of this machine's own settings."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("FITSERVE_")}
    with tempfile.TemporaryDirectory() as state:
        command = [sys.executable, "-m", "fitserve", "plan", rig.model("llama3-8b"), "--assume-gpu", CARD, "--json"]
        environment["FITSERVE_STATE_DIR"] = state
        return json.loads(subprocess.check_output([*command, *flags.split()], env=environment))


def memory_row(flags: str) -> Row:
    planned = plan(flags)
    gpu, host = planned["memory"]
    sizes = {
        "driver": gpu["driver"],
        "weights": gpu["weights"],
        "KV cache": gpu["cache"],
        "workspace": gpu["compute"],
        "unused": gpu["budget"] - gpu["weights"] - gpu["cache"] - gpu["compute"],
        "margin": CARD_MIB * MiB - gpu["budget"] - gpu["driver"],
        "weights in RAM": host["weights"],
    }
    title = "{}: {context:,} tokens allocated, at {kv_type}".format(flags, **planned["settings"])
    return {"plan": title} | {
        part: f"{-(-size // MiB):,}" for part, size in sizes.items()
    }  # rounded up, as `plan` does


def memory(svg: StringIO, _page: str) -> None:
    rows = [memory_row(flags) for flags in PLANS]
    colours = {
        "driver": GREY,
        "weights": SKY,
        "KV cache": GREEN,
        "workspace": "#f5b45b",
        "unused": "#f6f8fa",
        "margin": PALE,
        "weights in RAM": "#c8a8f5",
    }
    with chart(svg, f"What takes memory: an 8B model on an 8 GiB {CARD}, in MiB", rows, height=3.9) as axes:
        starts = [0.0] * len(rows)
        for part, colour in colours.items():
            if part == "weights in RAM":
                starts = [CARD_MIB + 200.0] * len(rows)
            sizes = [number(row[part]) for row in rows]
            bars = axes.barh(range(len(rows)), sizes, 0.5, starts, color=colour, label=part)
            labels = [row[part] if number(row[part]) >= 250 else "" for row in rows]  # a narrower bar has no room
            axes.bar_label(bars, labels, label_type="center", fontsize=9)
            starts = [start + size for start, size in zip(starts, sizes, strict=True)]
        for place, row in enumerate(rows):
            axes.text(0, place - 0.33, row["plan"])
        axes.axvline(CARD_MIB + 100, color=INK, linewidth=1, linestyle="--")
        axes.text(CARD_MIB, -0.65, "GPU", ha="right", fontweight="bold")
        axes.text(CARD_MIB + 200, -0.65, "CPU", fontweight="bold")
        axes.set_ylim(len(rows) - 0.65, -0.85)
        axes.set_axis_off()
        axes.figure.legend(loc="outside lower left", ncols=len(colours), handlelength=1, columnspacing=1.2, fontsize=10)


CHARTS: dict[str, Callable[[StringIO, str], None]] = {"speed": speed, "stages": stages, "memory": memory}


def drawn(name: str, page: str) -> str:
    """Return a chart as SVG. `page` is the text of docs/performance.md."""
    svg = StringIO()
    CHARTS[name](svg, page)
    return svg.getvalue()


if __name__ == "__main__":
    if unknown := [name for name in sys.argv[1:] if name not in CHARTS]:
        sys.exit(f"there is no chart {unknown[0]!r}; choose from: {', '.join(CHARTS)}")
    for name in sys.argv[1:] or CHARTS:
        (DOCS / "pictures" / f"{name}.svg").write_text(drawn(name, (DOCS / "performance.md").read_text()))
