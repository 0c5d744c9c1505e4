"""Explain a whole log: its last failure, and what to do about it. This is `fitserve explain`.

In fitserve's log, its own lines decide: they name the cause, and tell whether the model loaded again. The text between
them may still show what fitserve cannot tell, such as a kill of the whole server.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple, assert_never

from msgspec.structs import replace

from fitserve.diagnosis.advice import NOT_MEMORY, advice
from fitserve.diagnosis.incidents import Finding, diagnose, examine
from fitserve.diagnosis.own_log import Entry, Kind, OwnLog
from fitserve.diagnosis.rules.not_memory import refine_unknown, without_paths
from fitserve.diagnosis.scan import clean, one_line
from fitserve.fit.causes import Cause, Failure

MOST_MODELS_DOWN = 8
MOST_CHANGES = 16

INHERITED = (
    "The log shows no failure. Some settings stay reduced for failures before it, which `fitserve history` lists. "
    "fitserve tries the better ones again by itself."
)
TOO_LONG = (
    "The server did not fail: it refused a prompt that is longer than the context. Send less, or raise --context. If "
    "`fitserve ps` shows that the context was cut to fit, --min-context gives up other settings instead."
)
LOWERED = (
    "Nothing failed: the named settings need more memory than is free, so fitserve planned with less ({changes}). "
    "To get them, free some memory, or name with --pin those that must stay, so that others give way."
)
SERVED_SINCE = "fitserve has loaded a model since."
NO_ROOM = "A GPU has too little free memory. Close other programs that use it, or leave it out with --devices."
NOTHING_FITS = "Even the smallest settings that fitserve may choose need more memory than it may use."
WHAT_HELPS = "free some memory, or use a smaller model or quantization"

_OTHERS_FLAGS = re.compile(r" \([^()]*llama\.cpp: [^()]*\)")
_NAMED_FIRST = re.compile(r"(\S+) (?:is over its size|has no room for the driver)")
_WHAT_WOULD_HELP = re.compile(r"What would help: (.*)")
# What fitserve refuses to do ends in its fix, after a semicolon. A worker's words may have one too, and no fix.
_QUOTES_A_WORKER = re.compile(
    r"^(?:gave up after |cannot be loaded|the worker|the engine used|\w+_\w+: |\S+\.\w+:\d+: )"
    r"|error loading model|nothing fits: |, and now "
)
_MAY_BE_MEMORY = re.compile(r"memory|alloc", re.IGNORECASE)


class Explanation(NamedTuple):
    failure: Failure
    advice: str


def explain(chunks: Iterable[str]) -> Explanation:
    """The chunks may be cut anywhere, and are read once, in constant memory."""
    own_log = OwnLog()
    timeline = _read_timeline(own_log.split(clean(chunks)))

    if logged := timeline.most_telling():
        failure = logged.failure()
        others = [model for model in timeline.down if model != logged.entry.model]
        return Explanation(failure, _own_advice(logged, failure) + _still_down(others))

    failure = timeline.other.failure
    if failure.cause is Cause.NONE and not own_log.served:
        failure = diagnose(own_log.aside)
    failure = refine_unknown(failure)
    if not own_log.seen:
        return Explanation(failure, advice(failure))
    if failure.cause is Cause.NONE and timeline.inherited:
        return Explanation(failure, INHERITED)
    since = f"{SERVED_SINCE} " if timeline.served_since_other else ""
    return Explanation(failure, since + _without_other_flags(advice(failure)) + _still_down(timeline.down))


def _read_timeline(parts: Iterable[Entry | str]) -> "_Timeline":
    timeline = _Timeline()
    for is_text, run in groupby(parts, key=lambda part: isinstance(part, str)):
        if is_text:
            timeline.note_text(examine(part for part in run if isinstance(part, str)))
        else:
            for entry in run:
                assert isinstance(entry, Entry)
                timeline.note_entry(entry)
    return timeline


@dataclass
class _LoggedFailure:
    """A failure that one of fitserve's own lines tells of."""

    entry: Entry
    traceback: Failure | None = None
    loaded_since: bool = False

    def failure(self) -> Failure:
        """What the line states, and for the rest what its words show."""
        entry = self.entry
        found = examine([entry.words]).failure
        if self.traceback and self.traceback.cause is not Cause.UNKNOWN:
            found = self.traceback
        cause = refine_unknown(Failure(self._cause(found.cause), words=self.evidence)).cause
        named = _NAMED_FIRST.search(entry.words)
        device = entry.device or (named[1] if named else found.device)
        lines = self._with_traceback(one_line(entry.message))
        if cause is Cause.NOT_MEMORY and found.out_of_memory:  # a file's name may read like a lack of memory
            return Failure(cause, words=lines)
        return Failure(cause, device and one_line(device), entry.bytes or found.bytes, lines)

    @property
    def evidence(self) -> str:
        """The words without the model's name, which may say anything."""
        return self._with_traceback(self.entry.words)

    @property
    def is_refusal(self) -> bool:
        """Whether fitserve turned down a file, a flag or an address, as against a worker that failed."""
        entry = self.entry
        if entry.kind is not Kind.GAVE_UP or _QUOTES_A_WORKER.search(entry.words):
            return False
        return entry.model is None or "; " in entry.words

    def _with_traceback(self, line: str) -> str:
        return f"{line}\n{self.traceback.words}" if self.traceback else line

    def _cause(self, in_words: Cause) -> Cause:
        """Weigh the cause that the line states against the one that its words show."""
        stated = self.entry.cause
        words = without_paths(self.entry.words)
        if stated in (Cause.UNKNOWN, Cause.ESTIMATE) and in_words is Cause.NOT_MEMORY:
            return in_words
        if stated and stated is not Cause.NONE:
            return stated
        is_named = in_words not in (Cause.NONE, Cause.UNKNOWN)
        if self.is_refusal:
            return in_words if is_named and _MAY_BE_MEMORY.search(words) else Cause.NOT_MEMORY
        if is_named:
            return in_words
        has_no_remedy = words.startswith("cannot be loaded: ")
        return Cause.NOT_MEMORY if has_no_remedy else Cause.UNKNOWN


class _Timeline:
    """What has gone wrong so far, and what has been made good."""

    def __init__(self) -> None:
        self.last: _LoggedFailure | None = None
        self.lesser: dict[Kind, _LoggedFailure] = {}  # each is the answer only if nothing failed
        self.other = Finding(Failure(Cause.NONE), is_weak=True)  # in the text between fitserve's lines
        self.served_since_other = False
        self.down: list[str] = []  # the models that fitserve gave up on, and has not loaded since
        self.inherited = False
        self._previous: Kind | None = None

    def most_telling(self) -> _LoggedFailure | None:
        """The own line to explain. None if there is none, or if other text shows a later failure."""
        if self.last or not self.other.is_weak:
            return self.last
        for kind in (Kind.SERVER_ERROR, Kind.TOO_LONG, Kind.LOWERED):
            if kind in self.lesser:
                return self.lesser[kind]
        return None

    def note_entry(self, entry: Entry) -> None:
        match entry.kind:
            case Kind.RETRYING | Kind.ERROR:
                self.last = _LoggedFailure(entry)
            case Kind.GAVE_UP:
                self._gave_up(entry)
            case Kind.SERVER_ERROR | Kind.TOO_LONG:
                self.lesser[entry.kind] = _LoggedFailure(entry)
            case Kind.LOWERED:
                self._lowered(entry)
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
        """Take in what the text between two of fitserve's lines shows."""
        cause = finding.failure.cause
        last = self.last
        is_deliberate = cause is Cause.OOM_KILLED and self._previous is Kind.STOPPING
        if cause is Cause.NONE or is_deliberate:
            return
        if last and self._previous is Kind.ERROR and not last.traceback and cause is not Cause.OOM_KILLED:
            last.traceback = finding.failure
            return
        echoes_an_exit = self._previous is Kind.GAVE_UP and cause is Cause.UNKNOWN
        echoes_a_retry = self._previous is Kind.RETRYING and last is not None and cause is last.entry.cause
        is_outweighed = finding.is_weak and not self.other.is_weak
        if echoes_an_exit or echoes_a_retry or is_outweighed:
            return
        self.other = finding
        self.served_since_other = False
        if not finding.is_weak:
            self.last = None

    def _lowered(self, entry: Entry) -> None:
        """Gather the settings that one plan lowered, each of which has a line of its own."""
        before = self.lesser.get(Kind.LOWERED)
        if before and self._previous is Kind.LOWERED and before.entry.model == entry.model:
            changes = dict.fromkeys([*before.entry.changes.split(", "), entry.changes])
            entry = before.entry._replace(changes=", ".join(list(changes)[:MOST_CHANGES]))
        self.lesser[Kind.LOWERED] = _LoggedFailure(entry)

    def _gave_up(self, entry: Entry) -> None:
        last = self.last
        if last and self._previous is Kind.ERROR and entry.model and entry.model == last.entry.model:
            last.entry = last.entry._replace(kind=Kind.GAVE_UP)  # this line only repeats the exception's message
        else:
            self.last = _LoggedFailure(entry)
        if entry.model and entry.model not in self.down:
            self.down = [*self.down, entry.model][-MOST_MODELS_DOWN:]

    def _serves(self, model: str | None) -> None:
        """Note that a model has loaded or, with None, that the server is ready."""
        if self.last and self.last.entry.model == model:
            self.last.loaded_since = True
        self.served_since_other = self.other.failure.cause is not Cause.NONE
        if model in self.down:
            self.down.remove(model)


def _own_advice(logged: _LoggedFailure, failure: Failure) -> str:
    entry = logged.entry
    if entry.kind is Kind.TOO_LONG:
        return TOO_LONG
    if entry.kind is Kind.LOWERED:
        return LOWERED.format(changes=one_line(entry.changes))
    return f"{_outcome(logged)} {_remedy(logged, failure)}".strip()


def _without_other_flags(text: str) -> str:
    """Take the flags of llama.cpp and Ollama out of a piece of advice."""
    return _OTHERS_FLAGS.sub("", text)


def _still_down(models: Sequence[str]) -> str:
    if not models:
        return ""
    return f" Earlier in the log fitserve gave up on {one_line(', '.join(models))}, with no load since."


def _outcome(logged: _LoggedFailure) -> str:
    """What fitserve did about the failure by itself."""
    entry = logged.entry
    model = one_line(entry.model or "")
    if entry.kind is Kind.RETRYING and logged.loaded_since:
        settings = f"with {one_line(entry.changes)}" if entry.changes else "with the same settings as before"
        return f"fitserve recovered by itself: {model} loaded {settings}. Act only if that will not do, or this recurs."
    if entry.kind is Kind.RETRYING:
        return f"fitserve was trying again when the log ends, and {model} had not loaded yet."
    if entry.kind is Kind.GAVE_UP and logged.loaded_since:
        recovery = f"{model} has loaded" if model else "the server has started"
        return f"This is over: {recovery} since."
    if entry.kind is Kind.GAVE_UP and model:
        return f"fitserve gave up on {model}."
    return ""


def _remedy(logged: _LoggedFailure, failure: Failure) -> str:
    """What is left for the user to do."""
    words = logged.evidence
    usual = _without_other_flags(advice(replace(failure, words=words)))
    what_happened = f"{usual.partition('. ')[0]}."
    if "nothing fits: " in words:
        # The usual advice names settings that fitserve has already taken as low as it may.
        helps = _WHAT_WOULD_HELP.search(words)
        remedy = f"{NOTHING_FITS} What would help: {one_line(helps[1]) if helps else WHAT_HELPS}."
        return remedy if failure.cause is Cause.ESTIMATE else f"{what_happened} {remedy}"
    if failure.cause is Cause.ESTIMATE:
        return NO_ROOM
    if failure.cause is Cause.NOT_MEMORY and logged.is_refusal:
        stop = "" if words.endswith(("?", ".")) else "."
        return f"{NOT_MEMORY} fitserve says: {one_line(words)}{stop}"
    return usual
