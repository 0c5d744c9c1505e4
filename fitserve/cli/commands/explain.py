"""`fitserve explain`: name the cause in a log, and say which setting to change."""

import codecs
import json
import re
import sys
import textwrap
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import click

from fitserve.cli.flags import Command, complete_file, json_flag
from fitserve.diagnosis.explanation import Explanation, explain
from fitserve.fit.causes import Cause
from fitserve.fit.sizes import MiB, mib

# The control characters that no log is written with. A tenth of compressed data, or of a model's header, is such.
BINARY = re.compile(r"[\x01-\x06\x0e-\x1a\x1c-\x1f]")
MAX_BINARY_SHARE = 0.03


@click.command(cls=Command)
@click.argument("file", required=False, shell_complete=complete_file)
@json_flag
def explain_command(file: str | None, as_json: bool) -> None:
    """Name the cause in a log of fitserve, llama.cpp, Ollama or LocalAI, and say what to do.

    Without FILE, it reads standard input.
    """
    failure, advice = explanation = _explain_file(file)
    if not as_json:
        print(_report(explanation))
        return
    fields: dict[str, object] = {
        "cause": failure.cause,
        "device": failure.device,
        "bytes": failure.bytes,
        "advice": advice,
    }
    if failure.cause in (Cause.UNKNOWN, Cause.NOT_MEMORY):
        fields["lines"] = failure.words.splitlines()
    print(json.dumps(fields))


def _explain_file(file: str | None) -> Explanation:
    try:
        if file is not None and file != "-":
            with Path(file).expanduser().open("rb") as stream:
                return explain(_read_log(stream, file))
        if sys.stdin is None or (file is None and sys.stdin.isatty()):
            raise click.ClickException("explain needs a log: name a file, or pipe one in")
        return explain(_read_log(sys.stdin.buffer, "the input"))
    except OSError as error:
        problem = f"cannot read {file or 'the input'}: {error.strerror or error}"
        raise click.ClickException(f"{problem}; name a log file, or pipe one in") from error


def _read_log(stream: BinaryIO, name: str) -> Iterator[str]:
    """Yield the log's text a MiB at a time, so that any size takes the same memory."""
    blocks = iter(lambda: stream.read(MiB), b"")
    # logrotate's copytruncate leaves zeros where the rotated part was.
    first = next(filter(None, (block.lstrip(b"\0") for block in blocks)), None)
    if first is None:
        raise click.ClickException(f"{name} is empty; servers log to stderr, so save or pipe that with 2>&1")

    decoded = codecs.iterdecode(chain([first], blocks), json.detect_encoding(first), errors="replace")
    # Dropping zeros recovers UTF-16 that a Windows shell appended to a UTF-8 log. A log that was copied from a web
    # page may have no-break spaces.
    pieces = (piece.replace("\0", "").replace("\xa0", " ") for piece in decoded)
    start = next(pieces, "")
    sample = start[:4096]
    if len(BINARY.findall(sample)) > MAX_BINARY_SHARE * len(sample):  # "no failure" would be a wrong answer
        raise click.ClickException(
            f"{name} is not text; unpack a compressed log first, as with zcat, "
            "and for a model pass the log of the server that failed to load it"
        )
    yield start
    yield from pieces


def _report(explanation: Explanation) -> str:
    failure, advice = explanation
    lines = [f"cause   {failure.cause}"]
    if failure.device:
        lines.append(f"device  {failure.device}")
    if failure.bytes is not None:
        lines.append(f"size    {mib(failure.bytes)}")
    lines += textwrap.wrap(advice, 100, initial_indent="advice  ", subsequent_indent=" " * 8, break_on_hyphens=False)
    if failure.words:
        lines += ["", textwrap.indent(failure.words, "> ")]
    return "\n".join(lines)
