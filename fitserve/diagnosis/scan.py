"""Find the rules' messages in a log of any size, in constant memory.

The log is first cleaned of colours and of quoted text, and then searched in overlapping blocks. A message need not
stand on a line of its own, since logs often arrive joined or wrapped.
"""

import math
import re
from collections import deque
from collections.abc import Iterable, Iterator
from functools import cached_property

from msgspec import Struct

from fitserve.diagnosis.rules.rule import Role, Rule
from fitserve.diagnosis.unknown_errors import unknown_errors

PIECE = 2**18  # a line of twice this is cut, and the rest of its quotation is read as log
QUOTING_KEYS = ("prompt", "content", "input", "arguments", "description", "example_format")
ESCAPE_SPELLINGS = ("\x1b", r"\u001b", r"\x1b", "#033")

# The closing quote has as many backslashes as the opening one, however often the line was wrapped in JSON.
_STRING = r"""(\\{0,3}["'])[^\n]*?(?:(?<!\\)\1(?!\w)|$)"""
# Each is searched for apart, since a pattern that starts with plain text is many times faster.
_REPLACEMENTS = [
    *((re.compile(re.escape(escape) + r"\[[\d;]{0,40}[A-Za-z]"), "") for escape in ESCAPE_SPELLINGS),
    *((re.compile(rf"""{key}\\{{0,3}}["']?[:=] ?{_STRING}""", re.MULTILINE), f"{key}: …") for key in QUOTING_KEYS),
    (re.compile(rf"""text\\{{0,3}}", ?\\{{0,3}}"text\\{{0,3}}": ?{_STRING}""", re.MULTILINE), "text: …"),
    (re.compile(r"- kv +\d+: +\S{1,200} +str += [^\n]{0,40}"), "metadata: …"),  # the engine prints 40 characters
]


def clean(chunks: Iterable[str]) -> Iterator[str]:
    """Take out a log's colours, and the prompts, answers and metadata that it quotes, which may say anything."""
    for piece in _whole_lines(chunks):
        text = piece
        for pattern, replacement in _REPLACEMENTS:
            text = pattern.sub(replacement, text)
        yield text


def one_line(text: str) -> str:
    """The text in one line, with nothing that a terminal would obey."""
    if not text.isprintable():
        text = "".join(char if char.isprintable() else " " for char in text)
    return " ".join(text.split())


def _whole_lines(chunks: Iterable[str]) -> Iterator[str]:
    """Regroup the chunks into pieces of about `PIECE` characters that end with a line."""
    parts: list[str] = []
    length = 0
    for chunk in chunks:
        for start in range(0, len(chunk), PIECE):
            part = chunk[start : start + PIECE]
            length += len(part)
            if length < PIECE or ("\n" not in part and length < 2 * PIECE):
                parts.append(part)
                continue
            end = part.rfind("\n") + 1 or len(part)
            yield "".join([*parts, part[:end]])
            parts = [part[end:]]
            length = len(part) - end
    yield "".join(parts)


BLOCK = 2**18
OVERLAP = 2**11  # more than any rule's match, or any excerpt
REPEATS = 32  # of one message in one block, only the last few can matter
BEFORE, AFTER = 160, 200  # of a long line, what is quoted around a message

# Words that many rules share: one search that misses spares a search for each of those rules.
CUES = b"fail error alloc memory kill buffer load encod graph rpc exit sig cache model start unk xid gpu".split()

_COLONS_TO_BREAKS = bytes.maketrans(b":", b"\n")
_LITERAL = re.compile(r"[^\\()\[\]{}.?*+|]*(?![?*{])")


class Message(Struct, frozen=True):
    """One match of a rule."""

    rule: Rule
    captured: dict[str, str]
    text: bytes  # the block that holds it
    start: int
    end: int
    offset: int  # of the block in the log

    def excerpt(self) -> tuple[str, int]:
        """The line that holds the message, made printable and short, and where in the log that ends."""
        first = max(self.start - BEFORE, 0)
        first = max(first, self.text.rfind(b"\n", first, self.start) + 1)
        last = min(self.end, self.start + AFTER) + AFTER
        if (newline := self.text.find(b"\n", self.start, last)) >= 0:
            last = newline
        line = self.text[first:last].decode(errors="ignore")
        return one_line(line), self.offset + last


class _Search(Struct, frozen=True):
    rank: int  # the rule's place in the table
    rule: Rule
    pattern: re.Pattern[bytes]
    phrase: bytes  # every match holds it


def _phrases(text: bytes) -> bytes:
    """Each distinct phrase once, without digits. Logs repeat themselves, so this is quick to search."""
    return b"\n".join(set(text.translate(_COLONS_TO_BREAKS, b"0123456789").split(b"\n")))


class Scanner:
    def __init__(self, rules: Iterable[Rule], *, finds_unknown_errors: bool) -> None:
        self._rules = rules
        self._finds_unknown_errors = finds_unknown_errors

    def messages(self, clean_text: Iterable[str]) -> Iterator[Message]:
        """The messages in the log's order. Of two that overlap, only the first counts."""
        covered = 0
        for number, (text, first, last) in enumerate(_blocks(clean_text)):
            offset = number * BLOCK
            matches = self._matches(text, first, last)
            for _, rule, match in sorted(matches, key=lambda ranked: (ranked[2].start(), ranked[0])):
                if offset + match.start() >= covered:
                    covered = offset + match.end()
                    yield Message(rule, _captured(match, text), text, match.start(), match.end(), offset)

    def _matches(self, text: bytes, first: int, last: int) -> Iterator[tuple[float, Rule, re.Match[bytes]]]:
        """All matches in a block, each after its rank."""
        lowered = text.lower()
        phrases = _phrases(lowered)
        for search in self._candidate_searches(phrases):
            for match in _last_matches(search.pattern, text if search.rule.cased else lowered, first, last):
                yield search.rank, search.rule, match
        if self._finds_unknown_errors:
            for role, match in unknown_errors(text, lowered, phrases, range(first, last), self._roles_in):
                yield math.inf, Rule(role, match.re.pattern.decode()), match

    def _roles_in(self, lowered: bytes) -> set[Role]:
        searches = self._candidate_searches(_phrases(lowered))
        return {search.rule.role for search in searches if search.pattern.search(lowered)}

    def _candidate_searches(self, phrases: bytes) -> Iterator[_Search]:
        """The searches whose plain text occurs at all. The rest need not run."""
        for cue, searches in self._searches_by_cue.items():
            if cue in phrases:
                yield from (search for search in searches if search.phrase in phrases)

    @cached_property
    def _searches_by_cue(self) -> dict[bytes, list[_Search]]:
        by_cue: dict[bytes, list[_Search]] = {}
        for rank, rule in enumerate(self._rules):
            literal = _LITERAL.findall(rule.pattern)[0].lower().encode()
            phrase = max(sorted(_phrases(literal).split(b"\n")), key=len)
            cue = next((cue for cue in CUES if cue in phrase), phrase)
            by_cue.setdefault(cue, []).append(_Search(rank, rule, re.compile(rule.pattern.encode()), phrase))
        return by_cue


def _captured(match: re.Match[bytes], text: bytes) -> dict[str, str]:
    """The named groups, taken from `text` since the match was made on a copy in lower case."""
    spans = {name: match.span(name) for name in match.re.groupindex}
    return {name: text[start:end].decode(errors="ignore") for name, (start, end) in spans.items() if start >= 0}


def _blocks(chunks: Iterable[str]) -> Iterator[tuple[bytes, int, int]]:
    """Overlapping blocks, each with the range in which its own matches start."""
    pending = bytearray()
    first = 0
    for chunk in chunks:
        for start in range(0, len(chunk), BLOCK):
            pending += chunk[start : start + BLOCK].encode(errors="replace")
            while len(pending) >= BLOCK + 2 * OVERLAP:
                yield bytes(pending[: BLOCK + 2 * OVERLAP]), first, BLOCK + OVERLAP
                del pending[:BLOCK]
                first = OVERLAP
    yield bytes(pending), first, len(pending)


def _last_matches(pattern: re.Pattern[bytes], text: bytes, first: int, last: int) -> list[re.Match[bytes]]:
    return [match for match in deque(pattern.finditer(text, first), REPEATS) if match.start() < last]
