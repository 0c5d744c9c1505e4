"""Turn tokens into text that is safe to stream, and find stop strings in it."""

import codecs
from collections.abc import Collection, Sequence
from functools import lru_cache
from itertools import compress

from fitserve.chat.parse.markers import Markers
from fitserve.protocol.tokens import Token


@lru_cache(maxsize=2)
def _markers_of(stops: tuple[str, ...]) -> Markers:
    """The choices of a request share one trie, since long stop strings make it megabytes large."""
    return Markers(stops)


class TextStream:
    """Releases whole characters only, and nothing that may be the start of a stop string.

    Without `keep_control`, control tokens are left out of the text, but `control_stops` still see them.
    """

    def __init__(self, stops: Sequence[str], *, keep_control: bool, control_stops: Sequence[str] = ()) -> None:
        stops = [stop for stop in stops if stop]
        self._keep_control = keep_control
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._visible = _StopFinder(tuple(stops))
        self._with_control = _StopFinder(tuple(control_stops)) if control_stops and not keep_control else None
        self._shown: list[bool] = []  # whether to show each character that `_with_control` holds back

    @property
    def stopped(self) -> str | None:
        """The stop string that ended the text, if one has."""
        return self._visible.stopped or (self._with_control.stopped if self._with_control else None)

    def push(self, token: Token) -> str:
        if self.stopped:
            return ""
        is_hidden = token.control and not self._keep_control
        if not self._with_control:
            return "" if is_hidden else self._visible.push(self._decode(token.piece))
        text = token.piece.decode(errors="replace") if is_hidden else self._decode(token.piece)
        self._shown += [not is_hidden] * len(text)
        released = self._visible.push(self._without_control(self._with_control.push(text)))
        if self._with_control.stopped:
            released += self._visible.flush()
        return released

    def flush(self) -> str:
        """Release what was held back, once no more tokens will come."""
        if self.stopped:
            return ""
        held = self._without_control(self._with_control.flush()) if self._with_control else ""
        return self._visible.push(held + self._decode(b"", True)) + self._visible.flush()

    def _without_control(self, text: str) -> str:
        shown, self._shown = self._shown[: len(text)], self._shown[len(text) :]
        return "".join(compress(text, shown))


class _StopFinder:
    """Passes text on up to the first stop string, and holds back what may be the start of one."""

    def __init__(self, stops: tuple[str, ...]) -> None:
        self.stopped: str | None = None
        self._stops = stops
        self._markers = _markers_of(stops)
        self._held = ""

    def push(self, new: str) -> str:
        if not self._stops:
            return new
        text = self._held + new
        safe, _ = self._markers.find(text, final=False)
        if safe < len(text):
            found = [(position, stop) for stop in self._stops if (position := text.find(stop, safe)) >= 0]
            if found:
                end, self.stopped = min(found)
                self._held = ""
                return text[:end]
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def stops_with_control(stops: Sequence[str], control_tokens: Collection[str]) -> list[str]:
    """The stop strings that hold a whole control token. Any other, such as "start", must not match a part of one."""
    if not stops:
        return []
    together = "\0".join(stops)
    present = [token for token in control_tokens if token in together]
    return [stop for stop in stops if any(token in stop for token in present)]
