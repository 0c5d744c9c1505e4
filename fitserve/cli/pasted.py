"""Take a whole llama-server command as it is pasted from a guide or a script, in quotes or not."""

import os
import re
import shlex
from collections.abc import Collection, Sequence

import click

PROGRAM = re.compile(r"(?:.*[/\\])?llama-server(?:\.exe)?")
ASSIGNMENT = re.compile(r"([A-Z_][A-Z0-9_]*)=(.*)", re.DOTALL)
WHOLE_LINE = re.compile(r"\s*--?[\w-]+\s+\S|.*llama-server(?:\.exe)?[\"']?\s", re.DOTALL)
LINE_BREAK_OR_COMMENT = re.compile(r"[\\^`][ \t]*\r?\n|^[ \t]*#.*", re.MULTILINE)  # as sh, cmd and PowerShell write
END_OF_COMMAND = re.compile(r"\d?>|[&|;]")
BEFORE_THE_PROGRAM = ("$", "env", "exec", "nohup", "sudo")


def unpack_pasted_line(args: Sequence[str], take_a_value: Collection[str]) -> tuple[list[str], dict[str, str]]:
    """Return the arguments without llama-server's own name, and the variables that stood before that."""
    words: list[str] = []
    for arg in args:
        is_value = bool(words) and words[-1] in take_a_value
        is_whole_line = not is_value and WHOLE_LINE.match(arg) and not os.path.lexists(arg)
        words += _split(arg) if is_whole_line else [arg]

    for index, word in enumerate(words):
        if PROGRAM.fullmatch(word) and not (index and words[index - 1] in take_a_value):
            start = index
            while start and (words[start - 1] in BEFORE_THE_PROGRAM or ASSIGNMENT.fullmatch(words[start - 1])):
                start -= 1
            assignments = filter(None, map(ASSIGNMENT.fullmatch, words[start:index]))
            return words[:start] + words[index + 1 :], {match[1]: match[2] for match in assignments}
    return words, {}


def _split(line: str) -> list[str]:
    try:
        words = shlex.split(LINE_BREAK_OR_COMMENT.sub(" ", line))
    except ValueError as error:
        raise click.ClickException(f"cannot read the pasted command ({error}); paste all of it") from None
    end = next((index for index, word in enumerate(words) if END_OF_COMMAND.match(word)), len(words))
    return [os.path.expandvars(word) for word in words[:end]]
