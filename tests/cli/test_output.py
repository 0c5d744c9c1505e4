"""What reaches a terminal, and what reaches a pipe."""

import io
import sys

import pytest

from fitserve.cli.output import memory_table, show, table
from fitserve.planning.document import DeviceMemory

NAME = "[bold red]a[/] :smile: [link=http://x]" + " long" * 60


class Terminal(io.StringIO):
    def isatty(self):
        return True


def shown(monkeypatch, stream, **environ):
    for name, value in ({"TERM": "xterm", "COLUMNS": "40", "NO_COLOR": ""} | environ).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(sys, "stdout", stream)
    show(NAME, *memory_table([DeviceMemory(NAME, weights=2**20, cache=0, compute=0, budget=2**21)]))
    return stream.getvalue()


@pytest.mark.parametrize(("stream", "environ"), [(io.StringIO, {"FORCE_COLOR": "1"}), (Terminal, {"NO_COLOR": "1"})])
def test_a_pipe_gets_plain_whole_lines(monkeypatch, stream, environ):
    name, _header, row = shown(monkeypatch, stream(), **environ).splitlines()
    assert name == NAME
    assert row == f"{NAME}   2 MiB    1 MiB  0 MiB      0 MiB  [{'#' * 15}{'.' * 15}]"


def test_a_terminal_gets_colour_but_none_from_a_name(monkeypatch):
    name, _header, row = shown(monkeypatch, Terminal()).splitlines()
    assert name == NAME and row.startswith(NAME) and f"\x1b[34m{'#' * 15}" in row


def test_columns_line_up_after_wide_characters():
    assert list(map(str, table(["name", "size"], [["模型", "1"], ["abcde", "1,000"]]))) == [
        "name    size",
        "模型       1",
        "abcde  1,000",
    ]
