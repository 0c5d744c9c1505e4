"""What a request notes for its trace. The spans are made from that once it has ended."""

from collections.abc import Sequence

from msgspec import Struct

from fitserve.protocol.status import StageStart

Attribute = str | bool | int | float | list[str]


class TraceNotes(Struct, kw_only=True):
    """It holds no text of the request or of its answer."""

    headers: dict[str, str]  # the caller's context is read from these, and nothing else
    started: float  # on the monotonic clock
    attributes: dict[str, Attribute | None] = {}
    finish_reasons: list[str] = []
    timelines: list[Sequence[StageStart]] = []  # one for each answer
