"""Tokens to text that is safe to send."""

import codecs
from collections.abc import Sequence
from functools import lru_cache

from fitserve.chat.markers import Markers
from fitserve.request_parts import Token


@lru_cache(maxsize=1)
def _markers_of(stops: tuple[str, ...]) -> Markers:
    """Shared by the choices of a request, since long stop strings make a trie of megabytes."""
    return Markers(stops)


class TextStream:
    """Releases whole characters only, and nothing that may be the start of a stop string."""

    def __init__(self, stops: Sequence[str], *, keep_control: bool) -> None:
        self.stopped: str | None = None  # by this stop string
        self._stops = [stop for stop in stops if stop]
        self._markers = _markers_of(tuple(self._stops))
        self._keep_control = keep_control
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._held = ""

    def push(self, token: Token) -> str:
        if self.stopped:
            return ""
        if token.control and not self._keep_control:
            if (text := token.piece.decode(errors="replace")) not in self._stops:
                return ""
            rest = self.flush()
            self.stopped = self.stopped or text
            return rest
        text = self._decode(token.piece)
        return self._release(text) if self._stops else text

    def flush(self) -> str:
        """What was held back, once no more tokens will come."""
        if self.stopped:
            return ""
        text = self._release(self._decode(b"", True)) + self._held
        self._held = ""
        return text

    def _release(self, new: str) -> str:
        text = self._held + new
        safe, _ = self._markers.find(text, final=False)
        if safe < len(text) and (found := [(at, stop) for stop in self._stops if (at := text.find(stop, safe)) >= 0]):
            (end, self.stopped), self._held = min(found), ""
            return text[:end]
        self._held = text[safe:]
        return text[:safe]
