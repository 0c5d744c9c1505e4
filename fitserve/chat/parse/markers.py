"""Find any of a set of strings in text that may still grow."""

import re
from collections.abc import Iterable

Trie = dict[str, "Trie"]
WHOLE = ""  # the key under which a trie node says that a marker ends there


class Markers:
    """A set of strings in a trie, so that a search costs the same however many there are."""

    def __init__(self, markers: Iterable[str] = ()) -> None:
        self._trie: Trie = {}
        self.add(markers)

    def add(self, markers: Iterable[str]) -> None:
        for marker in filter(None, markers):
            node = self._trie
            for character in marker:
                node = node.setdefault(character, {})
            node[WHOLE] = {}
        self._first_character = re.compile("|".join(map(re.escape, self._trie)) or "(?!)")

    def match(self, text: str, start: int, *, final: bool) -> str | None:
        """The longest marker at `start`, "" if there is none, or None if only more text can tell."""
        node = self._trie
        end = start
        for position in range(start, len(text)):
            if text[position] not in node:
                return text[start:end]
            node = node[text[position]]
            if WHOLE in node:
                end = position + 1
        can_grow = any(key != WHOLE for key in node)
        return None if can_grow and not final else text[start:end]

    def find(self, text: str, start: int = 0, *, final: bool) -> tuple[int, str | None]:
        """The position of the first marker, and that marker.

        If there is none yet, the position up to which the text is surely free of markers, and None.
        """
        for candidate in self._first_character.finditer(text, start):
            marker = self.match(text, candidate.start(), final=final)
            if marker != "":
                return candidate.start(), marker
        return len(text), None


class MarkerRemover:
    """Passes a stream of text on without the markers in it."""

    def __init__(self, markers: Markers) -> None:
        self._markers = markers
        self._held = ""  # what may be the start of a marker

    def push(self, text: str, *, final: bool = False) -> str:
        text = self._held + text
        kept = []
        position = 0
        while True:
            start, marker = self._markers.find(text, position, final=final)
            kept.append(text[position:start])
            if marker is None:
                self._held = text[start:]
                return "".join(kept)
            position = start + len(marker)
