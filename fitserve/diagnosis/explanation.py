"""From a whole log to its last failure and what to do about it.

In fitserve's log, its own lines decide: they name the cause, and tell whether the model loaded again. The text between
them may still show what fitserve cannot tell, such as a kill of the whole server.
"""

from collections.abc import Iterable
from itertools import groupby
from typing import NamedTuple, assert_never

from fitserve.diagnosis.advice import advice
from fitserve.diagnosis.cleaning import cleaned
from fitserve.diagnosis.incidents import Finding, diagnose, examine
from fitserve.diagnosis.own_advice import INHERITED, SERVED_SINCE, Setback, in_own_terms, own_advice, still_down
from fitserve.diagnosis.own_lines import Entry, Kind, OwnLines
from fitserve.diagnosis.plain_errors import settled
from fitserve.fit.causes import Cause, Failure

MOST_MODELS_DOWN = 8


class Explanation(NamedTuple):
    failure: Failure
    advice: str


def explain(chunks: Iterable[str]) -> Explanation:
    """Reads the chunks once, in constant memory. They may be cut anywhere."""
    lines, course = OwnLines(), _Course()
    for is_text, parts in groupby(lines.split(cleaned(chunks)), key=lambda part: isinstance(part, str)):
        if is_text:
            course.note_text(examine(part for part in parts if isinstance(part, str)))
        else:
            for entry in parts:
                assert isinstance(entry, Entry)
                course.note_entry(entry)
    if setback := course.most_telling():
        failure = setback.failure()
        others = [model for model in course.down if model != setback.entry.model]
        return Explanation(failure, own_advice(setback, failure) + still_down(others))
    failure = course.other.failure
    if failure.cause is Cause.NONE and not lines.served:
        failure = diagnose(lines.aside)
    failure = settled(failure)
    if not lines.seen:
        return Explanation(failure, advice(failure))
    if failure.cause is Cause.NONE and course.inherited:
        return Explanation(failure, INHERITED)
    since = f"{SERVED_SINCE} " if course.served_since_other else ""
    return Explanation(failure, since + in_own_terms(advice(failure)) + still_down(course.down))


class _Course:
    """What has gone wrong so far, and what has been made good."""

    def __init__(self) -> None:
        self.last: Setback | None = None
        self.lesser: dict[Kind, Setback] = {}  # each is the answer only if nothing failed
        self.other = Finding(Failure(Cause.NONE), is_stray=True)  # in the text between fitserve's lines
        self.served_since_other = False
        self.down: list[str] = []
        self.inherited = False
        self._previous: Kind | None = None

    def most_telling(self) -> Setback | None:
        if self.last or not self.other.is_stray:
            return self.last
        found = (self.lesser.get(kind) for kind in (Kind.SERVER_ERROR, Kind.TOO_LONG, Kind.LOWERED))
        return next(filter(None, found), None)

    def note_entry(self, entry: Entry) -> None:
        match entry.kind:
            case Kind.SETBACK | Kind.ERROR:
                self.last = Setback(entry)
            case Kind.GAVE_UP:
                self._gave_up(entry)
            case Kind.SERVER_ERROR | Kind.TOO_LONG | Kind.LOWERED:
                self.lesser[entry.kind] = Setback(entry)
            case Kind.LOADED | Kind.READY:
                self._serves(entry.model)
            case Kind.INHERITED:
                self.inherited = True
            case Kind.STOPPING:
                pass
            case _:
                assert_never(entry.kind)
        self._previous = entry.kind

    def note_text(self, finding: Finding) -> None:
        cause, last = finding.failure.cause, self.last
        is_deliberate = cause is Cause.OOM_KILLED and self._previous is Kind.STOPPING
        if cause is Cause.NONE or is_deliberate:
            return
        if last and self._previous is Kind.ERROR and not last.traceback and cause is not Cause.OOM_KILLED:
            last.traceback = finding.failure
            return
        echoes_an_exit = self._previous is Kind.GAVE_UP and cause is Cause.UNKNOWN
        echoes_a_setback = self._previous is Kind.SETBACK and last is not None and cause is last.entry.cause
        if echoes_an_exit or echoes_a_setback or (finding.is_stray and not self.other.is_stray):
            return
        self.other, self.served_since_other = finding, False
        if not finding.is_stray:
            self.last = None

    def _gave_up(self, entry: Entry) -> None:
        last = self.last
        if last and self._previous is Kind.ERROR and entry.model and entry.model == last.entry.model:
            last.entry = last.entry._replace(kind=Kind.GAVE_UP)  # this line only repeats the exception's message
        else:
            self.last = Setback(entry)
        if entry.model and entry.model not in self.down:
            self.down = [*self.down, entry.model][-MOST_MODELS_DOWN:]

    def _serves(self, model: str | None) -> None:
        """With no model, it is the server that is ready."""
        if self.last and self.last.entry.model == model:
            self.last.loaded_since = True
        self.served_since_other = self.other.failure.cause is not Cause.NONE
        if model in self.down:
            self.down.remove(model)
