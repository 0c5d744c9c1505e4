"""`fitserve explain`: name the cause in a log, and say which setting to change."""

import argparse
import codecs
import json
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from fitserve.cli.errors import CommandError
from fitserve.decoding import encoding_of
from fitserve.diagnosis.explanation import Explanation, explain
from fitserve.fit.causes import Cause
from fitserve.fit.sizes import MiB, mib

# Read as text these hold no failure, which would be a wrong answer.
NOT_LOGS = {
    b"GGUF\x02\0": "a model; pass the log of the server that failed to load it",
    b"GGUF\x03\0": "a model; pass the log of the server that failed to load it",
    b"\x1f\x8b\x08": "compressed; pipe it through zcat",
    b"\x28\xb5\x2f\xfd": "compressed; pipe it through zstdcat",
    b"\xfd7zXZ\0": "compressed; pipe it through xzcat",
    b"PK\x03\x04": "a zip archive; unpack it first",
    b"LPKSHHRH": "a systemd journal; pipe `journalctl --file` of it",
}


def run(arguments: argparse.Namespace) -> int:
    failure, advice = explanation = read_log(arguments.file)
    if arguments.json:
        fields = {"cause": failure.cause, "device": failure.device, "bytes": failure.bytes, "advice": advice}
        says_little = failure.cause in (Cause.UNKNOWN, Cause.NOT_MEMORY)
        lines = {"lines": failure.words.splitlines()} if says_little else {}
        print(json.dumps({**fields, **lines}))
    else:
        encoding = sys.stdout.encoding or "utf-8"
        print(report(explanation).encode(encoding, "replace").decode(encoding))
    return 0


def read_log(file: str | None) -> Explanation:
    try:
        if file is not None and file != "-":
            with Path(file).expanduser().open("rb") as stream:
                return explain(text_of(stream, file))
        if sys.stdin is None or (file is None and sys.stdin.isatty()):
            raise CommandError("explain needs a log: name a file, or pipe one in")
        return explain(text_of(sys.stdin.buffer, "the input"))
    except OSError as error:
        reason = error.strerror or error
        raise CommandError(f"cannot read {file or 'the input'}: {reason}; name a log file, or pipe one in") from error


def text_of(stream: BinaryIO, name: str) -> Iterator[str]:
    data = stream.read(MiB)
    if not data:
        raise CommandError(f"{name} is empty; servers log to stderr, so save or pipe that with 2>&1")
    for magic, what in NOT_LOGS.items():
        if data.startswith(magic):
            raise CommandError(f"{name} is {what}")
    decoder = codecs.getincrementaldecoder(encoding_of(data))(errors="replace")
    while data:
        # Dropping zeros also recovers UTF-16 that a Windows shell appended to a UTF-8 log.
        yield decoder.decode(data).replace("\0", "")
        data = stream.read(MiB)


def report(explanation: Explanation) -> str:
    failure, advice = explanation
    rows = [f"cause   {failure.cause}"]
    if failure.device:
        rows.append(f"device  {failure.device}")
    if failure.bytes is not None:
        rows.append(f"size    {mib(failure.bytes)}")
    rows.append(
        textwrap.fill(advice, 100, initial_indent="advice  ", subsequent_indent=" " * 8, break_on_hyphens=False)
    )
    if failure.words:
        rows += ["", textwrap.indent(failure.words, "> ")]
    return "\n".join(rows)
