"""What a model that guesses is asked."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from fitserve.protocol.tokens import TokenIds

MOST_GUESSED = 8


class Ask(NamedTuple):
    slot: int
    tokens: TokenIds  # the last is yet to be decoded
    position: int  # of that one
    scope: str | None = ""  # as of a prefix


class Source(Protocol):
    name: str

    def guess(self, asks: Sequence[Ask], count: int) -> list[list[int]] | None:
        """Up to `count` tokens for each. None while it is only catching up."""
