"""Tables, bars and JSON for the terminal.

Names and messages come from files, servers and users, so they stay text: rich reads no markup or emoji codes in them,
and control characters are escaped. No line is wrapped, and only a terminal gets colour.
"""

import os
import re
import sys
from collections.abc import Iterable, Sequence
from typing import TextIO

import click
import msgspec
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fitserve.fit.attempt import Change
from fitserve.fit.memory import HOST
from fitserve.fit.planner.reasons import transition
from fitserve.fit.sizes import mib
from fitserve.planning.document import DeviceMemory

Line = str | Text

UNLIMITED_WIDTH = 1_000_000
BAR_WIDTH = 30
BAR_PARTS = (("#", "weights", "blue"), ("=", "cache", "green"), ("+", "workspace", "yellow"))
MAIN_SETTINGS = ("context", "ubatch", "gpu_layers", "kv_type", "parallel", "speculation", "prompt_cache")
NUMBER = re.compile(r"[-+]?\d[\d,.]*( MiB| s)?")
CONTROLS_THAT_JSON_ALLOWS = re.compile(r"[\x7f-\x9f]")


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # rich would exit with status 1 by itself


def console(stream: TextIO) -> Console:
    is_styled = stream.isatty() and not os.environ.get("NO_COLOR")
    return _Console(
        file=stream,
        force_terminal=is_styled,
        color_system="auto" if is_styled else None,
        soft_wrap=True,
        markup=False,
        emoji=False,
        highlight=False,
    )


def show(*lines: Line, err: bool = False) -> None:
    """Print each argument as one line, on stdout or with `err` on stderr."""
    if lines:
        console(sys.stderr if err else sys.stdout).print(Text("\n").join(map(styled, lines)))


def styled(line: Line, style: str = "") -> Text:
    return line if isinstance(line, Text) else Text(printable(line), style)


def printable(text: str) -> str:
    return text if text.isprintable() else ascii(text)


def indented(lines: Iterable[Line]) -> list[Line]:
    return [Text("  ") + styled(line) for line in lines]


def section(title: str, lines: Sequence[Line]) -> list[Line]:
    """Put indented lines under a title. Without lines there is no title either."""
    return [styled(title, "bold"), *indented(lines)] if lines else []


def table(header: Sequence[Line] | None, rows: Sequence[Sequence[Line]]) -> list[Line]:
    """Lay out a table as lines, with the columns that hold numbers aligned to the right."""
    grid = Table(box=None, padding=(0, 2, 0, 0), show_header=header is not None)
    for index, title in enumerate(header or [""] * len(rows[0])):
        cells = [str(row[index]) for row in rows if row[index]]
        holds_numbers = all(NUMBER.fullmatch(cell) for cell in cells)
        grid.add_column(styled(title), justify="right" if holds_numbers else "left", no_wrap=True)
    for row in rows:
        grid.add_row(*map(styled, row))

    lines: list[Line] = []
    for segments in Console(width=UNLIMITED_WIDTH).render_lines(grid, pad=False):
        line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        line.rstrip()
        lines.append(line)
    return lines


def print_json(value: object) -> None:
    text = msgspec.json.format(msgspec.json.encode(value)).decode()
    escaped = CONTROLS_THAT_JSON_ALLOWS.sub(lambda match: f"\\u{ord(match[0]):04x}", text)
    click.echo(escaped.encode())  # JSON is UTF-8, whatever the locale


def memory_table(memory: Sequence[DeviceMemory]) -> list[Line]:
    """Show what a model takes on each device, with a bar against its budget, and notes on what else is set aside."""
    legend = Text("  ").join(Text(f"{mark} {name}", colour) for mark, name, colour in BAR_PARTS)
    rows: list[list[Line]] = []
    notes = []
    for row in memory:
        device = printable(row.device)
        rows.append([device, mib(row.budget), mib(row.weights), mib(row.cache), mib(row.compute), _bar(row)])
        if row.driver:
            notes.append(f"{device} also gives {mib(row.driver)} to the driver's context.")
        if row.scratch and row.device != HOST:
            notes.append(f"{device} also gives up to {mib(row.scratch)} to attention.")
        if row.traffic:
            notes.append(
                f"{HOST} also gives up to {mib(row.traffic)} to requests and connections, besides the prompt cache."
            )
    return [*table(["device", "budget", "weights", "cache", "workspace", legend], rows), *notes]


def _bar(memory: DeviceMemory) -> Text:
    full = max(memory.budget, memory.usage.total, 1)
    bar = Text()
    used = 0
    for (mark, _, colour), size in zip(BAR_PARTS, (memory.weights, memory.cache, memory.compute), strict=True):
        used += size
        bar.append(mark * (round(BAR_WIDTH * used / full) - len(bar)), colour)
    bar.append("." * (BAR_WIDTH - len(bar)), "dim")
    return Text.assemble("[", bar, "]")


def describe_change(change: Change) -> str:
    return f"{transition(change.setting, change.requested, change.effective)}: {change.reason}"
