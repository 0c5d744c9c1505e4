"""What a check finds, in a form that is safe to paste into a bug report."""

import re
from typing import Literal

from msgspec import Struct

from fitserve.fit.settings import Settings

Verdict = Literal["ok", "failed", "skipped"]

# From its start to a colon or the end, since paths hold spaces, and user names.
PATH = re.compile(r"""(?<![\w.])(?:~|\.{1,2}|[A-Za-z]:)?[/\\][^:\n]*""")


class Finding(Struct, frozen=True):
    check: str
    verdict: Verdict
    detail: str
    device: str | None = None
    figures: dict[str, float] = {}  # sizes in bytes


class DeviceFacts(Struct, frozen=True):
    name: str
    description: str
    total: int
    unified: bool


class Report(Struct, kw_only=True):
    fitserve: str
    system: str
    nvml: bool
    engine: str = ""
    backends: tuple[str, ...] = ()
    devices: list[DeviceFacts] = []
    architecture: str = ""  # of the model, whose name may be a path
    settings: Settings | None = None
    findings: list[Finding] = []


def verdict_on(passed: bool) -> Verdict:
    return "ok" if passed else "failed"


def without_paths(text: str, names: list[str]) -> str:
    """`names` are the user's own words, such as a model's relative path."""
    for name in sorted(filter(None, names), key=len, reverse=True):
        text = re.sub(rf"(?<![\w-]){re.escape(name)}(?![\w-])", "<name>", text)
    return PATH.sub("<path>", text)
