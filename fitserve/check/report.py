"""What a check finds, in a form that is safe to paste into a bug report."""

import re
from typing import Literal

from msgspec import Struct

from fitserve.fit.memory import Device
from fitserve.fit.settings import Settings

Verdict = Literal["ok", "failed", "skipped"]

# A path is taken to run to a colon or the end of the line, since it may hold spaces.
PATH = re.compile(r"""(?<![\w.])(?:~|\.{1,2}|[A-Za-z]:)?[/\\][^:\n]*""")


class Finding(Struct, frozen=True):
    """The result of one check."""

    check: str
    verdict: Verdict
    detail: str
    device: str | None = None
    figures: dict[str, float] = {}  # sizes in bytes


class DeviceFacts(Struct, frozen=True):
    """The part of a `Device` that says nothing about its owner's machine or network."""

    name: str
    description: str
    total: int
    unified: bool

    @classmethod
    def of(cls, device: Device) -> "DeviceFacts":
        return cls(device.name, device.description, device.total, device.unified)


class Report(Struct, kw_only=True):
    """What `fitserve check --json` prints."""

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
    """Hide all paths in a text, and the `names` that the user chose, such as a model's."""
    for name in sorted(filter(None, names), key=len, reverse=True):
        text = re.sub(rf"(?<![\w-]){re.escape(name)}(?![\w-])", "<name>", text)
    return PATH.sub("<path>", text)
