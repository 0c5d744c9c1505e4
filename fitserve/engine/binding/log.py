"""Keep the engine's recent log, to name the cause when a call fails."""

import os
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from fitserve.diagnosis.incidents import diagnose_worker
from fitserve.engine.binding.library import EngineError, llama
from fitserve.fit.causes import Cause, Failure
from fitserve.protocol.messages import FAILURE_MARK, LOG_MARK
from fitserve.worker.visible_gpus import EVERY_CARD, in_usual_names

INFO, WARNING, ERROR, CONTINUED = 2, 3, 4, 5
STDERR = 2
WITHOUT_VOCABULARY = b" dummy tokens\n"  # ends the warning for weights that skip their vocabulary, as ours do


class EngineLog:
    """The engine's log callback. Warnings and errors also go to stderr, where the front finds them after an abort."""

    def __init__(self) -> None:
        self.shown_from = WARNING
        self.view = EVERY_CARD
        self.has_errors = False  # since it was last set to False
        self._level = INFO
        self._recent: deque[tuple[int, bytes]] = deque(maxlen=200)
        self.callback = llama.llama_log_callback(self._record)

    def install(self) -> None:
        llama.llama_log_set(self.callback, None)

    def _record(self, level: int, text: bytes, _: object) -> None:
        if level == WARNING and text.endswith(WITHOUT_VOCABULARY):
            return
        if level != CONTINUED:
            self._level = level
        if self._level == ERROR:
            self.has_errors = True
        if self._level >= INFO:
            self._recent.append((self._level, text))
        if self._level >= self.shown_from:
            _write(text)

    def forget(self) -> None:
        """Drop the log so far, here and in the front, since it has no bearing on a later failure."""
        self._recent.clear()
        _write(LOG_MARK + b"\n")

    def mark_failure(self) -> None:
        """Tell the front that all lines about the failure that follows are out."""
        _write(FAILURE_MARK + b"\n")

    @contextmanager
    def quiet(self) -> Iterator[None]:
        """Start a fresh log, of which only errors reach stderr."""
        shown_from = self.shown_from
        self.shown_from = ERROR
        self._recent.clear()
        try:
            yield
        finally:
            self.shown_from = shown_from

    def text(self) -> str:
        return b"".join(text for _, text in list(self._recent)).decode(errors="replace")

    def errors(self) -> str:
        """The logged errors in one line for a message of ours, with devices under their usual names."""
        return _in_one_line(in_usual_names(self._errors(), self.view))

    def _errors(self) -> str:
        return b"".join(text for level, text in self._recent if level >= ERROR).decode(errors="replace")

    def error(self, what: str, otherwise: Cause = Cause.UNKNOWN) -> EngineError:
        """Make the exception for a failed call, with the cause that the log shows, or else `otherwise`."""
        failure = diagnose_worker([self.text()])
        if failure.cause in (Cause.NONE, Cause.UNKNOWN):
            failure = Failure(otherwise, words=_in_one_line(self._errors()) or what)  # the front renames these
        return EngineError(failure)

    def raise_if_failed(self) -> None:
        """Raise a failure that no call has returned. Metal only logs a failed step, and refuses the next."""
        if not self.has_errors:
            return
        self.has_errors = False
        failure = diagnose_worker([self.text()])
        if failure.cause is not Cause.NONE:
            raise EngineError(failure)


def _in_one_line(text: str) -> str:
    return " ".join(text.split())[:600]


def _write(text: bytes) -> None:
    with suppress(OSError):  # the front is gone, and this process is about to follow
        os.write(STDERR, text)


engine_log = EngineLog()
