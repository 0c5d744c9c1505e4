"""The form of a rule.

A pattern is written in lower case and starts with plain text, which is what makes the search fast. It may capture
`bytes` (exact), `size` and `unit` (rounded), `mib` (with commas between thousands), `device` (a name), `index` (a
CUDA-like device) or `backend`. Where two matches overlap, the one that starts first counts, then the one
listed first.
"""

from enum import Enum, auto

from msgspec import Struct

from fitserve.fit.causes import Cause


class Role(Enum):
    """What a message means for the run that logged it."""

    ALLOCATION_FAILED = auto()  # later messages say what it was for, unless `stage` does, and whether it is fatal
    NAMES_CAUSE = auto()  # the run failed, for this cause
    REQUEST_FAILED = auto()  # the server goes on, so a crash after it is another failure
    RUN_FAILED = auto()  # `cause` holds only if nothing says more
    ERROR = auto()  # something went wrong; it is the answer only if the log shows no failure
    MINOR_ERROR = auto()  # like ERROR, but forgotten if its run gets further
    HINT = auto()  # names the cause only if the log shows no failure and no error
    DETAIL = auto()  # says where the failure just before happened
    BACKEND = auto()  # says what a device index belongs to
    PROGRESS = auto()  # the run got this far; `stage` is what it allocates next
    STARTED = auto()  # another run begins
    RECOVERED = auto()  # the engine works around the failure just before
    WARNING = auto()  # harmless, and so is the driver's error that may follow it
    STOPPING = auto()  # a kill that follows is deliberate
    IGNORED = auto()  # looks like another rule's message


class Rule(Struct, frozen=True):
    role: Role
    pattern: str
    cause: Cause | None = None
    stage: Cause | None = None  # which buffer was being allocated
    device: str | None = None  # implied by the wording; for BACKEND, the prefix of its devices
    cased: bool = False  # the pattern is matched as written, capitals included


def rules(
    role: Role, *patterns: str, cause: Cause | None = None, stage: Cause | None = None, device: str | None = None
) -> tuple[Rule, ...]:
    return tuple(Rule(role, pattern, cause, stage, device) for pattern in patterns)


def cause_rules(cause: Cause, *patterns: str, device: str | None = None) -> tuple[Rule, ...]:
    return rules(Role.NAMES_CAUSE, *patterns, cause=cause, device=device)


BYTES = r"(?P<bytes>\d{1,20})"
SIZE = r" {0,12}(?P<size>\d{1,15}(?:[.,]\d{1,6})?) ?(?P<unit>[kmgt])i?b"
DEVICE = r"(?P<device>[a-z][\w.-]{0,40}(?:\[[^\s]{1,100}\]|\([^\s]{0,100}\))?)"
