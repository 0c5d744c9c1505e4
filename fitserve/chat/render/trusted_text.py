"""Strings that remember which of their characters are trusted, because the template and not the client wrote them.

Only trusted characters may become control tokens, which is what stops their injection. Searching the request for tokens
would miss those that a template assembles by trimming, replacing or joining, and escaping them would change what the
template sees.

Such a string carries a mask: a copy of itself in which every untrusted character is blanked out. Operations apply
to both. One that is not tracked here returns a plain `str`, so a gap can lose trust but never grant it.
"""

import re
from collections.abc import Callable, Iterable
from typing import Any, SupportsIndex

from fitserve.protocol.tokens import Text

BLANK = "\0"
TRUSTED_RUN = re.compile(f"[^{BLANK}]+")


def trusted(text: str) -> "TrackedText":
    return with_mask(text, text)


def with_mask(text: str, mask: str) -> "TrackedText":
    """A mask of another length is dropped, which leaves the whole text untrusted."""
    result = TrackedText(text)
    if len(mask) == len(text):
        result._mask = mask
    return result


def mask_of(text: str) -> str:
    return getattr(text, "_mask", None) or BLANK * len(text)


def concat(pieces: Iterable[str]) -> "TrackedText":
    """Like `"".join`, but every character keeps its trust."""
    pieces = list(pieces)
    return with_mask("".join(pieces), "".join(map(mask_of, pieces)))


def split_by_trust(text: str) -> list[Text]:
    plain = str.__str__(text)
    pieces = []
    position = 0
    for run in TRUSTED_RUN.finditer(mask_of(text)):
        if plain.startswith(run[0], run.start()):  # a run counts only where the text and the mask agree
            pieces += [Text(plain[position : run.start()], trusted=False), Text(run[0], trusted=True)]
            position = run.end()
    pieces.append(Text(plain[position:], trusted=False))
    return [piece for piece in pieces if piece.text]


def mask_of_argument(value: object) -> object:
    """The mask of a value that is formatted into a string. Integers stay, since templates number their markers."""
    return value if isinstance(value, int) else mask_of(str(value))


def with_formatted_mask(text: str, format_mask: Callable[[], str]) -> str:
    """Give formatted text the mask that comes of formatting the masks alike, if they can be."""
    try:
        return with_mask(text, format_mask())
    except (TypeError, ValueError, LookupError, AttributeError):
        return text


def _on_text_and_mask(method: Callable[..., str]) -> Callable[..., str]:
    def apply(self: "TrackedText", *arguments: Any) -> "TrackedText":
        return with_mask(method(self, *arguments), method(mask_of(self), *arguments))

    return apply


class TrackedText(str):
    _mask: str

    __getitem__ = _on_text_and_mask(str.__getitem__)
    __mul__ = __rmul__ = _on_text_and_mask(str.__mul__)
    upper = _on_text_and_mask(str.upper)
    lower = _on_text_and_mask(str.lower)
    title = _on_text_and_mask(str.title)
    capitalize = _on_text_and_mask(str.capitalize)

    def __str__(self) -> str:
        return self

    def __add__(self, other: str) -> str:
        return concat((self, other)) if isinstance(other, str) else NotImplemented

    def __radd__(self, other: str) -> str:
        return concat((other, self)) if isinstance(other, str) else NotImplemented

    def __mod__(self, values: Any) -> str:
        arguments = values if isinstance(values, tuple) else (values,)
        text = str.__mod__(self, values)
        return with_formatted_mask(text, lambda: mask_of(self) % tuple(map(mask_of_argument, arguments)))

    def join(self, pieces: Iterable[str], /) -> str:
        pieces = list(pieces)
        return with_mask(str.join(self, pieces), mask_of(self).join(map(mask_of, pieces)))

    def lstrip(self, characters: str | None = None, /) -> str:
        return self[len(self) - len(str.lstrip(self, characters)) :]

    def rstrip(self, characters: str | None = None, /) -> str:
        return self[: len(str.rstrip(self, characters))]

    def strip(self, characters: str | None = None, /) -> str:
        return self.lstrip(characters).rstrip(characters)

    def split(self, sep: str | None = None, maxsplit: SupportsIndex = -1) -> list[str]:
        return self._as_slices(str.split(self, sep, maxsplit), sep)

    def rsplit(self, sep: str | None = None, maxsplit: SupportsIndex = -1) -> list[str]:
        return self._as_slices(str.rsplit(self, sep, maxsplit), sep)

    def replace(self, old: str, new: str, /, count: SupportsIndex = -1) -> str:
        if not old:
            return str.replace(self, old, new, count)
        return concat([new]).join(self.split(old, count))

    def _as_slices(self, pieces: list[str], separator: str | None) -> list[str]:
        """The pieces of a split as slices of this string, which keep their trust."""
        slices = []
        start = 0
        for piece in pieces:
            start = self.index(piece, start)
            slices.append(self[start : start + len(piece)])
            start += len(piece) + len(separator or "")
        return slices
