"""What one of fitserve's own lines means, and what is left to do after what fitserve did by itself."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from fitserve.diagnosis.advice import NOT_MEMORY, advice
from fitserve.diagnosis.cleaning import one_line
from fitserve.diagnosis.incidents import examine
from fitserve.diagnosis.own_lines import Entry, Kind
from fitserve.diagnosis.plain_errors import settled, without_paths
from fitserve.fit.causes import Cause, Failure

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


@dataclass
class Setback:
    entry: Entry
    traceback: Failure | None = None
    loaded_since: bool = False

    def failure(self) -> Failure:
        """What the line states, and for the rest what its words show."""
        entry, found = self.entry, examine([self.entry.words]).failure
        if self.traceback and self.traceback.cause is not Cause.UNKNOWN:
            found = self.traceback
        cause = settled(Failure(self._cause(found.cause), words=self.evidence)).cause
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
        stated, words = self.entry.cause, without_paths(self.entry.words)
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


def own_advice(setback: Setback, failure: Failure) -> str:
    entry = setback.entry
    if entry.kind is Kind.TOO_LONG:
        return TOO_LONG
    if entry.kind is Kind.LOWERED:
        return LOWERED.format(changes=one_line(entry.changes))
    return f"{_outcome(setback)} {_remedy(setback, failure)}".strip()


def in_own_terms(text: str) -> str:
    """Without the flags of llama.cpp and Ollama."""
    return _OTHERS_FLAGS.sub("", text)


def still_down(models: Sequence[str]) -> str:
    if not models:
        return ""
    return f" Earlier in the log fitserve gave up on {one_line(', '.join(models))}, with no load since."


def _outcome(setback: Setback) -> str:
    entry = setback.entry
    model = one_line(entry.model or "")
    if entry.kind is Kind.SETBACK and setback.loaded_since:
        settings = f"with {one_line(entry.changes)}" if entry.changes else "with the same settings as before"
        return f"fitserve recovered by itself: {model} loaded {settings}. Act only if that will not do, or this recurs."
    if entry.kind is Kind.SETBACK:
        return f"fitserve was trying again when the log ends, and {model} had not loaded yet."
    if entry.kind is Kind.GAVE_UP and setback.loaded_since:
        return f"This is over: {f'{model} has loaded' if model else 'the server has started'} since."
    if entry.kind is Kind.GAVE_UP and model:
        return f"fitserve gave up on {model}."
    return ""


def _remedy(setback: Setback, failure: Failure) -> str:
    words = setback.evidence
    usual = in_own_terms(advice(replace(failure, words=words)))
    what_happened = f"{usual.partition('. ')[0]}."
    if "nothing fits: " in words:
        # The usual advice names settings that fitserve has already taken as low as it may.
        helps = _WHAT_WOULD_HELP.search(words)
        remedy = f"{NOTHING_FITS} What would help: {one_line(helps[1]) if helps else WHAT_HELPS}."
        return remedy if failure.cause is Cause.ESTIMATE else f"{what_happened} {remedy}"
    if failure.cause is Cause.ESTIMATE:
        return NO_ROOM
    if failure.cause is Cause.NOT_MEMORY and setback.is_refusal:
        stop = "" if words.endswith(("?", ".")) else "."
        return f"{NOT_MEMORY} fitserve says: {one_line(words)}{stop}"
    return usual
