"""Find fitserve's own lines in a log, as text or JSON, whatever docker, the journal or kubectl put around them."""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from typing import NamedTuple

from fitserve.fit.causes import Cause

KEPT_ASIDE = 200
LONGEST_MESSAGE = 2000
PREFIX_REACH = 40  # how far before `fitserve: ` a wrapper's prefix is looked for
HOUR = 2  # digits


class Kind(Enum):
    RETRYING = auto()  # a load or a worker failed, and fitserve goes on trying
    GAVE_UP = auto()  # on a model, or on starting at all
    ERROR = auto()  # it stopped nothing, or the next line says what
    SERVER_ERROR = auto()  # a request got a 5xx, whose cause usually has a line of its own
    TOO_LONG = auto()  # a client's prompt
    LOWERED = auto()  # a named setting, before any load
    INHERITED = auto()  # limits from the failures of an earlier run
    LOADED = auto()
    READY = auto()
    STOPPING = auto()


class Entry(NamedTuple):
    """One of fitserve's lines that matters to an explanation."""

    kind: Kind
    message: str = ""
    model: str | None = None
    words: str = ""  # the part of the message that says what failed
    changes: str = ""
    cause: Cause | None = None  # these three only where the line states them
    device: str | None = None
    bytes: int | None = None


# Each starts with plain text, which is what makes the search fast, so a time is matched from after its hour. A time
# after a date is the journal's or another program's.
_TIME = r":\d\d:\d\d (?<!\d\d[/-]\d\d[ T].{9})(?<! [ \d]\d .{9})(?<! \d .{9})"
_LEVEL = r"(?P<level>warning|error): "
_NEWS = r"/\S{0,80} \d{3} [^\n]{0,200} tokens in \(|ready at http|[^\n]{1,200}: loaded in [\d.]+ s: context "
_SURELY_OURS = re.compile(rf"{_TIME}(?:{_NEWS}|warning: [^\n]{{1,200}}: fallback \()")
_ANY_TEXT = re.compile(rf"{_TIME}(?:{_LEVEL})?")
_TROUBLE = re.compile(rf"{_TIME}(?:{_LEVEL}|(?=/\S{{0,80}} [45]\d\d ))")  # until the log is known to be fitserve's
_JSON = re.compile(
    r'level(?P<escapes>\\{0,7})": ?\\*"(?P<level>[a-z]+)\\*", ?\\*"event\\*": ?\\*"\w+\\*", ?\\*"message'
)
_COMMAND = re.compile(r"fitserve: (?!\d\d:\d\d:\d\d |\{)")
# The name is also a tag in syslog, and a word in systemd's own lines.
_BEFORE_A_COMMAND = re.compile(r'(?:^|\n|"|[\]:] |\| +|\dZ |[+-]\d\d:\d\d |std\w{3} F )\Z')

_STRING = r'([^"\\]*+(?:\\.[^"\\]*+)*+)'
_REST_OF_STRING = re.compile(_STRING)
_FIELDS = {name: re.compile(rf'"{name}": ?"{_STRING}') for name in ("event", "message", "error", "device", "exception")}
_BYTES = re.compile(r'"bytes": ?(\d{1,20})')
_ESCAPE = re.compile(r"\\(u[\da-fA-F]{4}|.)")
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t"}

_REQUEST = re.compile(r"/\S* (?P<status>\d{3})\b")
_WHY = re.compile(r", request \w+; (?P<code>\w+): (?P<reason>.*)")
_UNAVAILABLE = re.compile(r"The model .{1,200}? is not available: (?!it was unloaded)(?P<words>.*)")
_MODEL = r"(?P<model>.{1,200}?): "
_CAUSE = rf"(?P<cause>{'|'.join(Cause)})"
_CHANGE = r"(?P<changes>\w+ \S+(?: MiB)? -> \S+(?: MiB)?)"
_CHANGES = r"(?P<changes>(?:\w+ [^;]{1,200}|layers on each GPU [^;]{1,200}) -> [^;\[]*)"


def _forms(*rows: tuple[Kind, str]) -> list[tuple[Kind, re.Pattern[str]]]:
    return [(kind, re.compile(pattern)) for kind, pattern in rows]


# By level. The first that matches counts.
_FORMS = {
    "info": _forms(
        (Kind.READY, r"ready at http"),
        (Kind.STOPPING, r"stopping$"),
        (Kind.LOADED, rf"{_MODEL}loaded in [\d.]+ s: context "),
        (Kind.GAVE_UP, rf"{_MODEL}unloaded, since under the new limits (?P<words>.*)"),
    ),
    "warning": _forms(
        (Kind.LOWERED, rf"{_MODEL}fallback \((?P<cause>estimate)\): {_CHANGE} \("),
        (Kind.RETRYING, rf"{_MODEL}fallback \({_CAUSE}\): {_CHANGE} \("),
        (Kind.RETRYING, rf"{_MODEL}fallback \({_CAUSE}\): (?P<words>.*); (?:{_CHANGES}|trying the same)"),
        (Kind.RETRYING, rf"{_MODEL}fallback \({_CAUSE}\): (?P<words>.*)"),  # cut short, as by a pager
        (Kind.RETRYING, rf"{_MODEL}(?P<words>.*); (?:restarting with the same|going back to what worked)"),
        (Kind.ERROR, rf"the engine failed \({_CAUSE}\): (?P<words>.*); restarting it"),  # a node's
        (Kind.INHERITED, rf"{_MODEL}keeping what earlier failures taught: (?P<changes>.*)"),
    ),
    "error": _forms(
        (Kind.ERROR, r"(?P<words>Request \S+ met a bug in fitserve)"),
        (Kind.ERROR, rf"(?P<words>{_MODEL}unexpected error while \w+)$"),
        (Kind.GAVE_UP, rf"{_MODEL}cannot be loaded \({_CAUSE}\): (?P<words>.*)"),
        # A model's name may have spaces, but "cannot read FILE: " and "FILE is truncated: " name none.
        (Kind.GAVE_UP, r"(?P<model>[^\s/]\S*|(?!cannot )(?:(?! is )[^/:]){1,80}): (?P<words>.*)"),
        (Kind.GAVE_UP, r"(?P<words>.*; .*)"),  # a cause and its fix
    ),
}


class OwnLog:
    def __init__(self) -> None:
        self.seen = False  # a line that only fitserve writes
        self.served = False  # a model has loaded, or a request was answered
        # Its other lines, and the engine's under --verbose, in which trial allocations fail by design.
        self.aside: deque[str] = deque(maxlen=KEPT_ASIDE)

    def split(self, pieces: Iterable[str]) -> Iterator[Entry | str]:
        """fitserve's entries, and the text between them. Each piece is of whole lines."""
        for piece in pieces:
            emitted = 0  # up to here the piece has been passed on
            done = 0  # the end of the last record, whoever wrote it
            self.seen = self.seen or bool(_SURELY_OURS.search(piece))
            for start in _starts(piece, _ANY_TEXT if self.seen else _TROUBLE):
                if start.start() < done:
                    continue
                line_start = max(done, piece.rfind("\n", done, start.start()) + 1)
                done = _end_of(start)
                found = self._read(start, piece[start.end() : done])
                if found is None:
                    continue
                if line_start > emitted:
                    yield piece[emitted:line_start]
                yield from found
                emitted = done
            if emitted < len(piece):
                yield piece[emitted:]

    def _read(self, start: re.Match[str], rest: str) -> list[Entry | str] | None:
        """What a record says, or None if it is another program's."""
        if start.re is _JSON:
            return self._read_json(start, rest)
        if _is_quoted(start):
            rest = _string(_REST_OF_STRING, rest)
        message = rest[:LONGEST_MESSAGE].strip()
        if start.re is _COMMAND:
            is_echo = message.endswith("for the reason above")
            return [] if is_echo else [Entry(Kind.GAVE_UP, message, words=message)]
        level = start["level"] or "info"
        entry = self._read_message(level, message)
        if entry is None and level == "error":
            return [Entry(Kind.ERROR, message, words=message)] if self.seen else None
        return [entry] if entry else []

    def _read_json(self, start: re.Match[str], rest: str) -> list[Entry | str]:
        self.seen = True
        record = start[0] + rest
        for _ in range(len(start["escapes"]).bit_length()):  # each wrapping in JSON doubles the backslashes
            record = _unescaped(record)
        fields = {name: _string(pattern, record) for name, pattern in _FIELDS.items()}
        message = fields["message"][:LONGEST_MESSAGE]
        entry = self._read_message(start["level"], message, fields["error"])
        if entry is None and start["level"] in ("error", "critical"):
            entry = Entry(Kind.GAVE_UP if fields["event"] == "failed" else Kind.ERROR, message, words=message)
        if entry is None:
            return []
        size = _BYTES.search(record)
        entry = entry._replace(device=fields["device"] or None, bytes=int(size[1]) if size else None)
        traceback = fields["exception"]
        return [entry, f"{traceback}\n"] if traceback else [entry]

    def _read_message(self, level: str, message: str, error_code: str = "") -> Entry | None:
        if level == "info" and (request := _REQUEST.match(message)):
            self.seen = self.served = True
            return _failed_request(int(request["status"]), message, error_code)
        for kind, form in _FORMS.get(level, ()):
            if found := form.match(message):
                self.seen = True
                self.served |= kind in (Kind.LOADED, Kind.READY)
                parts = found.groupdict()
                cause = Cause[parts["cause"].upper()] if "cause" in parts else None
                changes = (parts.get("changes") or "").strip()
                return Entry(kind, message, parts.get("model"), parts.get("words", ""), changes, cause)
        if not self.served:
            self.aside.append(f"warning: {message}\n" if level == "warning" else f"{message}\n")
        return None


def _failed_request(status: int, message: str, error_code: str) -> Entry | None:
    """Read a request's line. The reason for a 4xx may quote the client, so only its code counts."""
    why = _WHY.search(message)
    code, reason = (why["code"], why["reason"]) if why else (error_code, "")
    if code == "context_length_exceeded":
        return Entry(Kind.TOO_LONG, message, cause=Cause.CONTEXT_EXCEEDED)
    if status == 503 and (unavailable := _UNAVAILABLE.match(reason)):
        return Entry(Kind.SERVER_ERROR, message, words=unavailable["words"])
    return Entry(Kind.SERVER_ERROR, message, words=reason) if status == 500 else None


def _starts(piece: str, text: re.Pattern[str]) -> list[re.Match[str]]:
    """Where records begin: as text, as JSON, or as a command's error."""
    commands = (
        found
        for found in _COMMAND.finditer(piece)
        if _BEFORE_A_COMMAND.search(piece, max(0, found.start() - PREFIX_REACH), found.start())
    )
    return sorted([*text.finditer(piece), *_JSON.finditer(piece), *commands], key=re.Match.start)


def _end_of(start: re.Match[str]) -> int:
    """A record ends with its line or, where lines were joined, at the next record."""
    piece = start.string
    line_end = piece.find("\n", start.end()) + 1 or len(piece)
    if start.re is _JSON:
        for found in _JSON.finditer(piece, start.end(), line_end):
            if found["escapes"] == start["escapes"]:  # otherwise this record quotes it
                return found.start()
        return line_end
    request = _REQUEST.match(piece, start.end(), line_end)
    may_quote_a_record = start.re is _COMMAND or (request and request["status"] != "200")
    search_from = start.end()
    if _is_quoted(start) and (string := _REST_OF_STRING.match(piece, start.end(), line_end)):
        search_from = string.end()
    elif may_quote_a_record:
        return line_end
    following = _ANY_TEXT.search(piece, search_from, line_end)
    return following.start() - HOUR if following else line_end


def _is_quoted(start: re.Match[str]) -> bool:
    """Whether a text record is a string in a wrapper's JSON."""
    opening = start.start() if start.re is _COMMAND else start.start() - HOUR
    return opening > 0 and start.string[opening - 1] == '"'


def _string(pattern: re.Pattern[str], text: str) -> str:
    found = pattern.search(text)
    return _unescaped(found[1]) if found else ""


def _unescaped(text: str) -> str:
    """Undo JSON's escapes. Unlike a JSON parser, this takes a string that was cut short."""

    def character(escape: re.Match[str]) -> str:
        code = escape[1]
        return chr(int(code[1:], 16)) if len(code) > 1 else _CONTROLS.get(code, code)

    return _ESCAPE.sub(character, text)
