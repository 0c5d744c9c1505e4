"""From an engine's log to why it failed.

One failure leaves several messages: the driver's, the allocator's, the one that says what the memory was for, and the
wrapper's echo. They are gathered into an incident. Of a log with several runs, the last incident is the answer, even
if a later run went well; only a failure that its own run worked around is forgotten. Errors that no rule knows
are the answer only where there is no incident, so that noise after a crash does not hide its cause, or where the last
run ends in a plain one, such as a port in use.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, assert_never

from fitserve.diagnosis.cleaning import cleaned
from fitserve.diagnosis.plain_errors import NETWORK, is_plainly_not_memory, plain_error_in
from fitserve.diagnosis.rules import RULES, WORKER_RULES
from fitserve.diagnosis.rules.rule import Role
from fitserve.diagnosis.scan import Message, Scanner
from fitserve.fit.causes import Cause, Failure
from fitserve.fit.sizes import MiB

MAX_LINES = 6
MAX_ERRORS = 3
BACKEND_PREFIXES = {"hip": "ROCm", "musa": "MUSA", "aclrt": "CANN"}

# In each pair the second is a consequence of the first, or its echo.
AFTERMATHS = {
    (Cause.PINNED_HOST, Cause.RUNTIME_OOM),
    (Cause.RUNTIME_OOM, Cause.DEVICE_LOST),
    (Cause.PROJECTOR, Cause.GRAPH_REALLOC),
    (Cause.COMPUTE, Cause.GRAPH_REALLOC),
    (Cause.RECURRENT_STATE, Cause.KV_CACHE),
    (Cause.RPC, Cause.WEIGHTS),
}


_ANY_LOG = Scanner(RULES, finds_stray_errors=True)
_WORKER_LOG = Scanner(WORKER_RULES, finds_stray_errors=False)


class Finding(NamedTuple):
    failure: Failure
    is_stray: bool  # only an error that no rule knows, or a hint


def diagnose(chunks: Iterable[str]) -> Failure:
    """Reads the chunks once, in constant memory. They may be cut anywhere."""
    return examine(cleaned(chunks)).failure


def examine(cleaned_text: Iterable[str]) -> Finding:
    return _Reader().conclude(_ANY_LOG.messages(cleaned_text))


def diagnose_worker(chunks: Iterable[str]) -> Failure:
    """For a worker of our own. Its calls and its exit say whether it failed, so a stray error must not."""
    return _Reader().conclude(_WORKER_LOG.messages(cleaned(chunks))).failure


def _size(message: Message) -> int | None:
    captured = message.captured
    if "bytes" in captured:
        return int(captured["bytes"])
    if "mib" in captured:
        return int(captured["mib"].replace(",", "")) * MiB
    if "size" not in captured:
        return None
    # The engine writes MB for MiB, and a comma for the point in some locales.
    unit: int = 1024 ** " kmgt".index(captured["unit"].lower())
    return round(float(captured["size"].replace(",", ".")) * unit)


@dataclass
class _Incident:
    verdict: Cause | None = None
    guess: Cause | None = None  # set once the run is known to have failed
    short: bool = False  # an allocation failed
    over_limit: bool = False
    stage: Cause | None = None
    size: int | None = None
    device: str | None = None
    implied_device: str | None = None
    lines: list[str] = field(default_factory=list)
    quoted_until: int = 0
    survived: bool = False  # only a request failed
    errors: dict[str, Role] = field(default_factory=dict)  # the latest lines that no rule knows, from before it failed

    @property
    def fatal(self) -> bool:
        return bool(self.verdict or self.guess)

    def is_about(self, size: int) -> bool:
        return self.size is not None and abs(self.size - size) < MiB // 100

    def cause(self) -> Cause:
        if self.over_limit and self.verdict is not Cause.NOT_MEMORY:
            return Cause.BUFFER_LIMIT
        cause = self.verdict or (self.stage if self.short else None)
        if cause in (None, Cause.WEIGHTS) and (self.device or "").lower().endswith("_host"):
            return Cause.PINNED_HOST
        if cause is None and self.short:
            return self.guess if self.guess is Cause.WEIGHTS else Cause.RUNTIME_OOM
        return cause or self.guess or Cause.NONE

    def words(self) -> str:
        errors = [line for line in self.errors if line not in self.lines]
        explained = self.cause() not in (Cause.NONE, Cause.UNKNOWN)
        return "\n".join(self.lines if explained else [*errors, *self.lines][:MAX_LINES])

    def is_plain_error(self) -> bool:
        """A failed connection does not count, since it follows many a crash."""
        if self.cause() is not Cause.NONE or not self.errors:
            return False
        return is_plainly_not_memory(self.words()) and plain_error_in(self.words()) is not NETWORK

    def note(self, message: Message, backend: str) -> None:
        size, captured = _size(message), message.captured
        if size is not None:
            if self.size is not None and not self.is_about(size):
                self.device = self.implied_device = None
            if "bytes" in captured or not self.is_about(size):
                self.size = size
        if "device" in captured:
            self.device = "".join(filter(str.isprintable, captured["device"]))
        elif "index" in captured:
            prefix = BACKEND_PREFIXES.get(captured.get("backend", "").lower(), backend)
            self.implied_device = prefix + captured["index"]
        self.implied_device = self.implied_device or message.rule.device
        if len(self.lines) < MAX_LINES and message.offset + message.start >= self.quoted_until:
            line, self.quoted_until = message.excerpt()
            if line not in self.lines:
                self.lines.append(line)


class _Reader:
    def __init__(self) -> None:
        self.last: Failure | None = None
        self.last_error: Failure | None = None
        self.last_hint: Failure | None = None
        self.incident = _Incident()
        self.stage: Cause | None = None
        self.backend = "CUDA"  # ROCm and MUSA builds use CUDA's messages
        self.warned = False
        self.stopping = False

    def conclude(self, messages: Iterable[Message]) -> Finding:
        for message in messages:
            self.read(message)
        ends_in_a_plain_error = self.incident.is_plain_error()
        self.close_incident()
        if self.last and not ends_in_a_plain_error:
            return Finding(self.last, is_stray=False)
        return Finding(self.last_error or self.last_hint or Failure(Cause.NONE), is_stray=True)

    def close_incident(self) -> None:
        incident, self.incident = self.incident, _Incident()
        if (cause := incident.cause()) is not Cause.NONE:
            device = incident.device or incident.implied_device
            self.last = Failure(cause, device, incident.size, incident.words())
        elif incident.errors:
            self.last_error = Failure(Cause.UNKNOWN, words=incident.words())

    def read(self, message: Message) -> None:
        rule = message.rule
        if self.incident.survived and rule.role in (Role.SHORTAGE, Role.VERDICT, Role.REFUSAL, Role.GAVE_UP):
            self.close_incident()
        match rule.role:
            case Role.SHORTAGE:
                self.shortage(message)
            case Role.VERDICT:
                self.verdict(message)
            case Role.REFUSAL:
                self.refusal(message)
            case Role.GAVE_UP:
                self.gave_up(message)
            case Role.ERROR | Role.COMPLAINT:
                self.error(message)
            case Role.HINT:
                self.last_hint = Failure(rule.cause or Cause.UNKNOWN, words=message.excerpt()[0])
            case Role.DETAIL:
                self.detail(message)
            case Role.BACKEND:
                self.backend = rule.device or self.backend
            case Role.PROGRESS | Role.STARTED:
                if rule.role is Role.PROGRESS and not self.incident.fatal:
                    lasting = [line for line, role in self.incident.errors.items() if role is Role.ERROR]
                    self.incident = _Incident(errors=dict.fromkeys(lasting, Role.ERROR))
                self.close_incident()
                self.stage, self.warned, self.stopping = rule.stage, False, False
            case Role.RECOVERED:
                self.incident = _Incident()
            case Role.WARNING:
                self.warned = True
            case Role.STOPPING:
                self.stopping = True
            case Role.IGNORED:
                pass
            case _:
                assert_never(rule.role)

    def shortage(self, message: Message) -> None:
        size = _size(message)
        if size is None and self.warned:
            return
        self.warned = False
        if size is not None and self.incident.fatal and not self.incident.is_about(size):
            # A wrapper may announce the failure before the engine's lines about it arrive.
            announced = self.incident.size is None and self.incident.verdict is None
            if not announced:
                self.close_incident()
        incident = self.incident
        if size is None and incident.verdict:
            return
        incident.short = True
        incident.over_limit |= message.rule.cause is Cause.BUFFER_LIMIT
        if size is not None:
            # A projector has a workspace of its own.
            stated = message.rule.stage if self.stage is not Cause.PROJECTOR else None
            incident.stage = stated or incident.stage or self.stage
        incident.note(message, self.backend)

    def verdict(self, message: Message) -> None:
        cause, earlier = message.rule.cause, self.incident.verdict
        if earlier and earlier is not cause:
            if (earlier, cause) in AFTERMATHS:
                return
            self.close_incident()
        self.incident.verdict = cause
        self.incident.note(message, self.backend)

    def refusal(self, message: Message) -> None:
        is_echo = self.incident.fatal or self.incident.short
        if message.rule.cause is Cause.UNKNOWN:
            self.gave_up(message)
            self.incident.survived = not is_echo
            return
        if self.incident.short:
            self.close_incident()
        self.verdict(message)
        self.incident.survived = True

    def gave_up(self, message: Message) -> None:
        rule, incident = message.rule, self.incident
        self.warned = False
        if rule.cause is Cause.OOM_KILLED and (self.stopping or incident.verdict or incident.short):
            return
        if rule.stage is Cause.COMPUTE:  # creating a context allocates the cache too
            incident.stage = incident.stage or (self.stage if self.stage is Cause.KV_CACHE else rule.stage)
        elif rule.stage and not incident.fatal:
            incident.stage = rule.stage
        if incident.guess in (None, Cause.UNKNOWN):
            incident.guess = rule.cause
        if not incident.verdict:
            incident.note(message, self.backend)

    def error(self, message: Message) -> None:
        incident = self.incident
        if self.stopping:
            return
        if not incident.fatal:
            line = message.excerpt()[0]
            if incident.errors.get(line) is not Role.ERROR:
                incident.errors[line] = message.rule.role
            incident.errors = dict(list(incident.errors.items())[-MAX_ERRORS:])
        elif incident.cause() is Cause.UNKNOWN:
            incident.note(message, self.backend)

    def detail(self, message: Message) -> None:
        incident = self.incident
        if not incident.fatal:
            return
        if message.rule.cause and incident.verdict is Cause.RUNTIME_OOM:
            incident.verdict = message.rule.cause
        incident.note(message, self.backend)
