"""Find the rules' messages in a log of any size. They need no lines, as logs often arrive joined or wrapped."""

import math
import re
from collections import deque
from collections.abc import Iterable, Iterator
from functools import cached_property

from msgspec import Struct

from fitserve.diagnosis.cleaning import one_line
from fitserve.diagnosis.rules.rule import Role, Rule
from fitserve.diagnosis.stray_errors import stray_errors

BLOCK = 2**18
OVERLAP = 2**11  # more than any rule's match, or any excerpt
REPEATS = 32  # of one message in one block, only the last few can matter
BEFORE, AFTER = 160, 200  # of a long line, what is quoted around a message

# Words that many rules share: one search that misses spares a search for each of those rules.
CUES = b"fail error alloc memory kill buffer load encod graph rpc exit sig cache model start unk xid gpu".split()

_COLONS_TO_BREAKS = bytes.maketrans(b":", b"\n")
_LITERAL = re.compile(r"[^\\()\[\]{}.?*+|]*(?![?*{])")


class Message(Struct, frozen=True):
    rule: Rule
    captured: dict[str, str]
    text: bytes  # the block that holds it
    start: int
    end: int
    offset: int  # of the block in the log

    def excerpt(self) -> tuple[str, int]:
        """The line that holds the message, one_line and bounded, and where in the log that ends."""
        first = max(self.start - BEFORE, 0)
        first = max(first, self.text.rfind(b"\n", first, self.start) + 1)
        last = min(self.end, self.start + AFTER) + AFTER
        if (newline := self.text.find(b"\n", self.start, last)) >= 0:
            last = newline
        line = self.text[first:last].decode(errors="ignore")
        return one_line(line), self.offset + last


class _Search(Struct, frozen=True):
    rank: int
    rule: Rule
    pattern: re.Pattern[bytes]
    phrase: bytes  # every match holds it


def _phrases(text: bytes) -> bytes:
    """Each distinct phrase once, without digits. Logs repeat themselves, so this is quick to search."""
    return b"\n".join(set(text.translate(_COLONS_TO_BREAKS, b"0123456789").split(b"\n")))


class Scanner:
    def __init__(self, rules: Iterable[Rule], *, finds_stray_errors: bool) -> None:
        self._rules, self._finds_stray_errors = rules, finds_stray_errors

    def messages(self, cleaned: Iterable[str]) -> Iterator[Message]:
        covered = 0
        for number, (text, first, last) in enumerate(_blocks(cleaned)):
            offset = number * BLOCK
            for _, rule, match in sorted(self._matches(text, first, last), key=lambda each: (each[2].start(), each[0])):
                if offset + match.start() >= covered:
                    covered = offset + match.end()
                    spans = ((name, match.span(name)) for name in match.re.groupindex)
                    captured = {name: text[a:b].decode(errors="ignore") for name, (a, b) in spans if a >= 0}
                    yield Message(rule, captured, text, match.start(), match.end(), offset)

    def _matches(self, text: bytes, first: int, last: int) -> Iterator[tuple[float, Rule, re.Match[bytes]]]:
        """Each with its rank."""
        lowered = text.lower()
        phrases = _phrases(lowered)
        for search in self._worth_making(phrases):
            for match in _latest(search.pattern, text if search.rule.cased else lowered, first, last):
                yield search.rank, search.rule, match
        if self._finds_stray_errors:
            for role, match in stray_errors(text, lowered, phrases, range(first, last), self._roles_in):
                yield math.inf, Rule(role, match.re.pattern.decode()), match

    def _roles_in(self, lowered: bytes) -> set[Role]:
        return {search.rule.role for search in self._worth_making(_phrases(lowered)) if search.pattern.search(lowered)}

    def _worth_making(self, phrases: bytes) -> Iterator[_Search]:
        for cue, searches in self._searches.items():
            if cue in phrases:
                yield from (search for search in searches if search.phrase in phrases)

    @cached_property
    def _searches(self) -> dict[bytes, list[_Search]]:
        by_cue: dict[bytes, list[_Search]] = {}
        for rank, rule in enumerate(self._rules):
            literal = _LITERAL.findall(rule.pattern)[0].lower().encode()
            phrase = max(sorted(_phrases(literal).split(b"\n")), key=len)
            cue = next((cue for cue in CUES if cue in phrase), phrase)
            by_cue.setdefault(cue, []).append(_Search(rank, rule, re.compile(rule.pattern.encode()), phrase))
        return by_cue


def _blocks(chunks: Iterable[str]) -> Iterator[tuple[bytes, int, int]]:
    """Overlapping blocks, each with the range in which its own matches start."""
    pending, first = bytearray(), 0
    for chunk in chunks:
        for start in range(0, len(chunk), BLOCK):
            pending += chunk[start : start + BLOCK].encode(errors="replace")
            while len(pending) >= BLOCK + 2 * OVERLAP:
                yield bytes(pending[: BLOCK + 2 * OVERLAP]), first, BLOCK + OVERLAP
                del pending[:BLOCK]
                first = OVERLAP
    yield bytes(pending), first, len(pending)


def _latest(pattern: re.Pattern[bytes], text: bytes, first: int, last: int) -> list[re.Match[bytes]]:
    return [match for match in deque(pattern.finditer(text, first), REPEATS) if match.start() < last]
