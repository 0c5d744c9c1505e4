"""Name the cause of a failure from the messages in an engine's log.

One failure leaves several messages: the driver's, the allocator's, the one that says what the memory was for, and the
wrapper's echo. They are gathered into an incident. Of a log with several runs, the last incident is the answer, even
if a later run went well; only a failure that its own run worked around is forgotten. Errors that no rule knows
are the answer only where there is no incident, so that noise after a crash does not hide its cause, or where the last
run ends in a plain one, such as a port in use.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, assert_never

from fitserve.diagnosis.rules import RULES, WORKER_RULES
from fitserve.diagnosis.rules.not_memory import NETWORK, is_plainly_not_memory, plain_error_in
from fitserve.diagnosis.rules.rule import Role
from fitserve.diagnosis.scan import Message, Scanner, clean
from fitserve.fit.causes import Cause, Failure
from fitserve.fit.sizes import MiB

MAX_LINES = 6
MAX_ERRORS = 3
BACKEND_PREFIXES = {"hip": "ROCm", "musa": "MUSA", "aclrt": "CANN"}

# In each pair the second is a consequence of the first, or its echo.
CONSEQUENCES = {
    (Cause.PINNED_HOST, Cause.RUNTIME_OOM),
    (Cause.RUNTIME_OOM, Cause.DEVICE_LOST),
    (Cause.PROJECTOR, Cause.GRAPH_REALLOC),
    (Cause.COMPUTE, Cause.GRAPH_REALLOC),
    (Cause.RECURRENT_STATE, Cause.KV_CACHE),
    (Cause.RPC, Cause.WEIGHTS),
}
FAILURE_ROLES = (Role.ALLOCATION_FAILED, Role.NAMES_CAUSE, Role.REQUEST_FAILED, Role.RUN_FAILED)

_ANY_LOG = Scanner(RULES, finds_unknown_errors=True)
_WORKER_LOG = Scanner(WORKER_RULES, finds_unknown_errors=False)


class Finding(NamedTuple):
    failure: Failure
    is_weak: bool  # only an error that no rule knows, or a hint


def diagnose(chunks: Iterable[str]) -> Failure:
    """Why a server failed, by any rule. The chunks may be cut anywhere, and are read once, in constant memory."""
    return examine(clean(chunks)).failure


def examine(cleaned_text: Iterable[str]) -> Finding:
    """Like `diagnose`, for text that is already clean, and with how much the answer weighs."""
    return _IncidentReader().conclude(_ANY_LOG.messages(cleaned_text))


def diagnose_worker(chunks: Iterable[str]) -> Failure:
    """Why a worker of our own failed. Its calls and its exit say whether it did, so unknown errors do not count."""
    return _IncidentReader().conclude(_WORKER_LOG.messages(clean(chunks))).failure


def _size(message: Message) -> int | None:
    """The size in bytes that a message states."""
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
    """What the messages about one failure have said so far."""

    named_cause: Cause | None = None
    fallback_cause: Cause | None = None  # set once the run is known to have failed, and used if nothing says more
    allocation_failed: bool = False
    over_limit: bool = False  # the buffer was larger than the device allows
    stage: Cause | None = None  # which buffer was being allocated
    size: int | None = None
    device: str | None = None
    implied_device: str | None = None
    lines: list[str] = field(default_factory=list)
    quoted_until: int = 0  # where in the log the last of `lines` ends
    only_a_request: bool = False  # the server went on
    errors: dict[str, Role] = field(default_factory=dict)  # the latest lines that no rule knows, from before it failed

    @property
    def fatal(self) -> bool:
        return bool(self.named_cause or self.fallback_cause)

    def is_about(self, size: int) -> bool:
        """Whether this is the size of its allocation, which some messages round."""
        return self.size is not None and abs(self.size - size) < MiB // 100

    def cause(self) -> Cause:
        if self.over_limit and self.named_cause is not Cause.NOT_MEMORY:
            return Cause.BUFFER_LIMIT
        cause = self.named_cause
        if cause is None and self.allocation_failed:
            cause = self.stage
        in_pinned_memory = (self.device or "").lower().endswith("_host")  # as in CUDA_Host
        if in_pinned_memory and cause in (None, Cause.WEIGHTS):
            return Cause.PINNED_HOST
        if cause is None and self.allocation_failed:
            return self.fallback_cause if self.fallback_cause is Cause.WEIGHTS else Cause.RUNTIME_OOM
        return cause or self.fallback_cause or Cause.NONE

    def words(self) -> str:
        """The lines to quote. Where no cause is named, the errors before the failure are the best clue."""
        if self.cause() not in (Cause.NONE, Cause.UNKNOWN):
            return "\n".join(self.lines)
        errors = [line for line in self.errors if line not in self.lines]
        return "\n".join([*errors, *self.lines][:MAX_LINES])

    def is_plain_error(self) -> bool:
        """Whether this is only an error that is not about memory."""
        if self.cause() is not Cause.NONE or not self.errors:
            return False
        # A failed connection does not count, since it follows many a crash.
        return is_plainly_not_memory(self.words()) and plain_error_in(self.words()) is not NETWORK

    def note(self, message: Message, backend: str) -> None:
        """Take the size, the device and the line from a message."""
        size = _size(message)
        captured = message.captured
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


class _IncidentReader:
    """Goes through a log's messages, and gathers them into incidents."""

    def __init__(self) -> None:
        self.last: Failure | None = None
        self.last_error: Failure | None = None
        self.last_hint: Failure | None = None
        self.incident = _Incident()
        self.stage: Cause | None = None  # which buffer the run allocates next
        self.backend = "CUDA"  # ROCm and MUSA builds use CUDA's messages
        self.warned = False  # a harmless allocation has failed, and the driver may say so too
        self.stopping = False  # the server is being stopped on purpose

    def conclude(self, messages: Iterable[Message]) -> Finding:
        for message in messages:
            self.read(message)
        ends_in_a_plain_error = self.incident.is_plain_error()
        self.close_incident()
        if self.last and not ends_in_a_plain_error:
            return Finding(self.last, is_weak=False)
        return Finding(self.last_error or self.last_hint or Failure(Cause.NONE), is_weak=True)

    def close_incident(self) -> None:
        incident, self.incident = self.incident, _Incident()
        cause = incident.cause()
        if cause is not Cause.NONE:
            device = incident.device or incident.implied_device
            self.last = Failure(cause, device, incident.size, incident.words())
        elif incident.errors:
            self.last_error = Failure(Cause.UNKNOWN, words=incident.words())

    def read(self, message: Message) -> None:
        rule = message.rule
        if self.incident.only_a_request and rule.role in FAILURE_ROLES:
            self.close_incident()
        match rule.role:
            case Role.ALLOCATION_FAILED:
                self.on_failed_allocation(message)
            case Role.NAMES_CAUSE:
                self.on_named_cause(message)
            case Role.REQUEST_FAILED:
                self.on_failed_request(message)
            case Role.RUN_FAILED:
                self.on_failed_run(message)
            case Role.ERROR | Role.MINOR_ERROR:
                self.on_error(message)
            case Role.HINT:
                self.last_hint = Failure(rule.cause or Cause.UNKNOWN, words=message.excerpt()[0])
            case Role.DETAIL:
                self.on_detail(message)
            case Role.BACKEND:
                self.backend = rule.device or self.backend
            case Role.PROGRESS | Role.STARTED:
                self.on_progress(message)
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

    def on_progress(self, message: Message) -> None:
        if message.rule.role is Role.PROGRESS and not self.incident.fatal:
            # The run got past its failed allocations and its minor errors.
            lasting = [line for line, role in self.incident.errors.items() if role is Role.ERROR]
            self.incident = _Incident(errors=dict.fromkeys(lasting, Role.ERROR))
        self.close_incident()
        self.stage = message.rule.stage
        self.warned = False
        self.stopping = False

    def on_failed_allocation(self, message: Message) -> None:
        """One of another size starts a new incident. One without a size only adds to what is known."""
        size = _size(message)
        if size is None and self.warned:
            return
        self.warned = False
        if size is not None and self.incident.fatal and not self.incident.is_about(size):
            # A wrapper may announce the failure before the engine's lines about it arrive.
            announced = self.incident.size is None and self.incident.named_cause is None
            if not announced:
                self.close_incident()
        incident = self.incident
        if size is None and incident.named_cause:
            return
        incident.allocation_failed = True
        incident.over_limit |= message.rule.cause is Cause.BUFFER_LIMIT
        if size is not None:
            # A projector has a workspace of its own.
            stated = message.rule.stage if self.stage is not Cause.PROJECTOR else None
            incident.stage = stated or incident.stage or self.stage
        incident.note(message, self.backend)

    def on_named_cause(self, message: Message) -> None:
        """Another cause starts a new incident, unless it follows from the first."""
        cause = message.rule.cause
        earlier = self.incident.named_cause
        if earlier and earlier is not cause:
            if (earlier, cause) in CONSEQUENCES:
                return
            self.close_incident()
        self.incident.named_cause = cause
        self.incident.note(message, self.backend)

    def on_failed_request(self, message: Message) -> None:
        """This is an incident that the server survives, unless it only echoes a failure just before."""
        is_echo = self.incident.fatal or self.incident.allocation_failed
        if message.rule.cause is Cause.UNKNOWN:
            self.on_failed_run(message)
            self.incident.only_a_request = not is_echo
            return
        if self.incident.allocation_failed:
            self.close_incident()
        self.on_named_cause(message)
        self.incident.only_a_request = True

    def on_failed_run(self, message: Message) -> None:
        rule = message.rule
        incident = self.incident
        self.warned = False
        is_explained = self.stopping or incident.named_cause or incident.allocation_failed
        if rule.cause is Cause.OOM_KILLED and is_explained:
            return
        if rule.stage is Cause.COMPUTE:
            # Creating a context allocates the KV cache too, and the run may have got no further.
            stage = Cause.KV_CACHE if self.stage is Cause.KV_CACHE else Cause.COMPUTE
            incident.stage = incident.stage or stage
        elif rule.stage and not incident.fatal:
            incident.stage = rule.stage
        if incident.fallback_cause in (None, Cause.UNKNOWN):
            incident.fallback_cause = rule.cause
        if not incident.named_cause:
            incident.note(message, self.backend)

    def on_error(self, message: Message) -> None:
        """Keep the last few errors before a failure, and those after one that nothing explains."""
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

    def on_detail(self, message: Message) -> None:
        incident = self.incident
        if not incident.fatal:
            return
        if message.rule.cause and incident.named_cause is Cause.RUNTIME_OOM:
            incident.named_cause = message.rule.cause
        incident.note(message, self.backend)
