"""Strings that remember which of their characters the template wrote.

Only those characters may become control tokens. Searching the request for tokens would miss the ones that a
template assembles by trimming, replacing or joining, and escaping them would change what the template sees.
An operation that is not traced here returns a plain `str`, so a gap can lose trust but never grant it.
"""

import re
from collections.abc import Callable, Iterable
from typing import Any, SupportsIndex

from fitserve.protocol.tokens import Text

FOREIGN = "\0"
OWN_RUN = re.compile(f"[^{FOREIGN}]+")


def shadow_of(text: str) -> str:
    """The text with every character that is not the template's own blanked out."""
    return getattr(text, "_shadow", None) or FOREIGN * len(text)


def traced(text: str, shadow: str) -> "Traced":
    result = Traced(text)
    if len(shadow) == len(text):
        result._shadow = shadow
    return result


def own(text: str) -> "Traced":
    return traced(text, text)


def concat(pieces: Iterable[str]) -> "Traced":
    pieces = list(pieces)
    return traced("".join(pieces), "".join(map(shadow_of, pieces)))


def to_texts(text: str) -> list[Text]:
    plain, texts, position = str.__str__(text), [], 0
    for run in OWN_RUN.finditer(shadow_of(text)):
        if plain.startswith(run[0], run.start()):
            texts += [Text(plain[position : run.start()], trusted=False), Text(run[0], trusted=True)]
            position = run.end()
    texts.append(Text(plain[position:], trusted=False))
    return [piece for piece in texts if piece.text]


def _on_text_and_shadow(method: Callable[..., str]) -> Callable[..., str]:
    def apply(self: "Traced", *arguments: Any) -> "Traced":
        return traced(method(self, *arguments), method(shadow_of(self), *arguments))

    return apply


class Traced(str):
    _shadow: str

    __getitem__ = _on_text_and_shadow(str.__getitem__)
    __mul__ = __rmul__ = _on_text_and_shadow(str.__mul__)
    upper = _on_text_and_shadow(str.upper)
    lower = _on_text_and_shadow(str.lower)
    title = _on_text_and_shadow(str.title)
    capitalize = _on_text_and_shadow(str.capitalize)

    def __str__(self) -> str:
        return self

    def __add__(self, other: str) -> str:
        return concat((self, other)) if isinstance(other, str) else NotImplemented

    def __radd__(self, other: str) -> str:
        return concat((other, self)) if isinstance(other, str) else NotImplemented

    def __mod__(self, values: Any) -> str:
        listed = values if isinstance(values, tuple) else (values,)
        return retrace(str.__mod__(self, values), lambda: shadow_of(self) % tuple(map(shadow_of_value, listed)))

    def join(self, pieces: Iterable[str], /) -> str:
        pieces = list(pieces)
        return traced(str.join(self, pieces), shadow_of(self).join(map(shadow_of, pieces)))

    def lstrip(self, characters: str | None = None, /) -> str:
        return self[len(self) - len(str.lstrip(self, characters)) :]

    def rstrip(self, characters: str | None = None, /) -> str:
        return self[: len(str.rstrip(self, characters))]

    def strip(self, characters: str | None = None, /) -> str:
        return self.lstrip(characters).rstrip(characters)

    def split(self, sep: str | None = None, maxsplit: SupportsIndex = -1) -> list[str]:
        return self._locate(str.split(self, sep, maxsplit), sep)

    def rsplit(self, sep: str | None = None, maxsplit: SupportsIndex = -1) -> list[str]:
        return self._locate(str.rsplit(self, sep, maxsplit), sep)

    def replace(self, old: str, new: str, /, count: SupportsIndex = -1) -> str:
        return Traced.join(concat([new]), self.split(old, count)) if old else str.replace(self, old, new, count)

    def _locate(self, pieces: list[str], separator: str | None) -> list[str]:
        located, start = [], 0
        for piece in pieces:
            start = self.index(piece, start)
            located.append(self[start : start + len(piece)])
            start += len(piece) + len(separator or "")
        return located


def shadow_of_value(value: object) -> object:
    """Whole numbers stay, since templates number their markers by a loop's index."""
    return value if isinstance(value, int) else shadow_of(str(value))


def retrace(text: str, format_shadow: Callable[[], str]) -> str:
    """Trace formatted text by formatting the shadows in the same way."""
    try:
        return traced(text, format_shadow())
    except (TypeError, ValueError, LookupError, AttributeError):
        return text
