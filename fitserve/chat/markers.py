"""Find any of a set of strings in text that may still grow."""

import re
from collections.abc import Iterable

Trie = dict[str, "Trie"]
WHOLE = ""  # the key under which a trie node says that a marker ends there


class Markers:
    """The cost of a search does not depend on how many markers there are."""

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
        node, end = self._trie, start
        for position in range(start, len(text)):
            if text[position] not in node:
                return text[start:end]
            node = node[text[position]]
            if WHOLE in node:
                end = position + 1
        can_grow = len(node) > (WHOLE in node)
        return None if can_grow and not final else text[start:end]

    def find(self, text: str, start: int = 0, *, final: bool) -> tuple[int, str | None]:
        """Where the first marker is, and which. Without one: how far the text is surely free of them, and None."""
        for candidate in self._first_character.finditer(text, start):
            marker = self.match(text, candidate.start(), final=final)
            if marker != "":
                return candidate.start(), marker
        return len(text), None


class MarkerRemover:
    """Passes a stream of text on without the markers in it."""

    def __init__(self, markers: Markers) -> None:
        self._markers = markers
        self._held = ""

    def push(self, text: str, *, final: bool = False) -> str:
        text, kept, position = self._held + text, [], 0
        while True:
            start, marker = self._markers.find(text, position, final=final)
            kept.append(text[position:start])
            if marker is None:
                self._held = text[start:]
                return "".join(kept)
            position = start + len(marker)
