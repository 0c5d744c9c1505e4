"""Take out of a log its colours, and the prompts, answers and metadata that it quotes, which may say anything."""

import re
from collections.abc import Iterable, Iterator

PIECE = 2**18  # a line of twice this is cut, and the rest of its quotation is read as log
KEYS = ("prompt", "content", "input", "arguments", "description", "example_format")
ESCAPES = ("\x1b", r"\u001b", r"\x1b", "#033")

# The closing quote has as many backslashes as the opening one, however often the line was wrapped in JSON.
_STRING = r"""(\\{0,3}["'])[^\n]*?(?:(?<!\\)\1(?!\w)|$)"""
# Each is searched for apart, since a pattern that starts with plain text is many times faster.
_REPLACEMENTS = [
    *((re.compile(re.escape(escape) + r"\[[\d;]{0,40}[A-Za-z]"), "") for escape in ESCAPES),
    *((re.compile(rf"""{key}\\{{0,3}}["']?[:=] ?{_STRING}""", re.MULTILINE), f"{key}: …") for key in KEYS),
    (re.compile(rf"""text\\{{0,3}}", ?\\{{0,3}}"text\\{{0,3}}": ?{_STRING}""", re.MULTILINE), "text: …"),
    (re.compile(r"- kv +\d+: +\S{1,200} +str += [^\n]{0,40}"), "metadata: …"),  # the engine prints 40 characters
]


def cleaned(chunks: Iterable[str]) -> Iterator[str]:
    for piece in _whole_lines(chunks):
        text = piece
        for pattern, replacement in _REPLACEMENTS:
            text = pattern.sub(replacement, text)
        yield text


def one_line(text: str) -> str:
    """In one line, with nothing that a terminal would obey."""
    return " ".join("".join(char if char.isprintable() else " " for char in text).split())


def _whole_lines(chunks: Iterable[str]) -> Iterator[str]:
    parts: list[str] = []
    length = 0
    for chunk in chunks:
        for start in range(0, len(chunk), PIECE):
            parts.append(part := chunk[start : start + PIECE])
            length += len(part)
            if length >= PIECE and ((end := part.rfind("\n") + 1) or length >= 2 * PIECE):
                parts[-1], rest = (part[:end], part[end:]) if end else (part, "")
                yield "".join(parts)
                parts, length = [rest], len(rest)
    yield "".join(parts)
