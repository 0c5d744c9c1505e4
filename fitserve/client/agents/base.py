"""What the agents share: what they are told, and reading their settings to find what a launch cannot override."""

import getpass
import json
import plistlib
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, NoReturn
from urllib.parse import urlsplit
from xml.parsers.expat import ExpatError

from msgspec import Struct

from fitserve.client.errors import ClientError

Environment = Mapping[str, str]
AgentSettings = dict[str, Any]  # as its JSON or TOML has them

PROVIDER = "fitserve"
KEY_VARIABLE = "AGENT_FITSERVE_KEY"  # not FITSERVE_..., which fitserve would take for a mistyped key
MANAGED_PREFERENCES = Path("/Library/Managed Preferences")  # where macOS keeps an organization's profiles
PARSERS: dict[str, Callable[[bytes], object]] = {
    ".toml": lambda content: tomllib.loads(content.decode()),
    ".plist": plistlib.loads,
}


class Endpoint(Struct, frozen=True):
    """What an agent is told about the server and the model."""

    url: str
    model: str
    context: int
    sees_pictures: bool
    cert_file: Path | None = None  # if the server shows one that the system may not trust

    @property
    def host(self) -> str:
        return urlsplit(self.url).hostname or ""

    @property
    def longest_answer(self) -> int:
        """An answer's limit. Agents keep that much free, so their usual 32,000 would fill a small context."""
        return min(32_000, self.context // 8)

    @property
    def inputs(self) -> list[str]:
        return ["text", "image"] if self.sees_pictures else ["text"]


class Invocation(NamedTuple):
    """How to start an agent."""

    arguments: list[str]  # the user's own included
    variables: Mapping[str, str | None]  # None removes one


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def home_of(environ: Environment) -> Path:
    return Path(environ.get("HOME") or Path.home())


def managed_profiles(domain: str) -> list[Path]:
    if not MANAGED_PREFERENCES.is_dir():
        return []
    return [folder / f"{domain}.plist" for folder in (MANAGED_PREFERENCES, MANAGED_PREFERENCES / getpass.getuser())]


def read_settings(path: Path, parse: Callable[[bytes], object] | None = None) -> AgentSettings:
    """Parse a file, by default as its suffix says or else as JSON. A missing or empty file has no settings."""
    parse = parse or PARSERS.get(path.suffix, json.loads)
    problem = f"cannot tell whether {path} sends prompts elsewhere"
    try:
        content = path.read_bytes()
        settings = parse(content) if content.strip() else {}
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except OSError as error:
        raise ClientError(f"{problem}: {error.strerror}; make it readable") from None
    except (ValueError, ExpatError) as error:
        raise ClientError(f"{problem}: {error}; correct it") from None
    if not isinstance(settings, dict):
        raise ClientError(f"{problem}: it holds no object of settings; correct it")
    return settings


def section(settings: AgentSettings, *keys: str) -> AgentSettings:
    """Return the nested object at these keys, or an empty one."""
    for key in keys:
        inner = settings.get(key)
        settings = inner if isinstance(inner, dict) else {}
    return settings


def refuse_managed(source: object, name: str) -> NoReturn:
    """Refuse to get around an administrator's setting. The message leaves out its value, which may hold a key."""
    raise ClientError(
        f"{source} sets {name}, which decides where prompts go, and launch does not override an administrator's "
        "settings; ask your administrator to remove it, or choose another agent"
    )
