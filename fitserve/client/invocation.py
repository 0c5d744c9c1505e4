"""What an agent is told about the server, and how it is then started."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from msgspec import Struct

PROVIDER = "fitserve"
KEY_VARIABLE = "AGENT_FITSERVE_KEY"  # not FITSERVE_..., which fitserve would take for a mistyped key

Environment = Mapping[str, str]
Settings = dict[str, Any]  # an agent's own, as its JSON or TOML has them


class Endpoint(Struct, frozen=True):
    url: str
    model: str
    context: int
    sees_pictures: bool

    @property
    def host(self) -> str:
        return urlsplit(self.url).hostname or ""

    @property
    def longest_answer(self) -> int:
        """Agents keep this much of the context free, so their usual 32,000 would leave a small one nothing."""
        return min(32_000, self.context // 8)

    @property
    def inputs(self) -> list[str]:
        return ["text", "image"] if self.sees_pictures else ["text"]


class Invocation(NamedTuple):
    arguments: list[str]  # the user's own included
    variables: Mapping[str, str | None]  # None removes one


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
