"""Read the agents' own settings files, to find what a launch cannot override."""

import getpass
import json
import plistlib
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn
from xml.parsers.expat import ExpatError

from fitserve.client.errors import LaunchError
from fitserve.client.invocation import Environment, Settings

MANAGED_PREFERENCES = Path("/Library/Managed Preferences")  # where macOS keeps an organization's profiles
PARSERS: dict[str, Callable[[bytes], object]] = {
    ".toml": lambda content: tomllib.loads(content.decode()),
    ".plist": plistlib.loads,
}


def home_of(environ: Environment) -> Path:
    return Path(environ.get("HOME") or Path.home())


def managed_profiles(domain: str) -> list[Path]:
    if not MANAGED_PREFERENCES.is_dir():
        return []
    return [folder / f"{domain}.plist" for folder in (MANAGED_PREFERENCES, MANAGED_PREFERENCES / getpass.getuser())]


def read_settings(path: Path, parse: Callable[[bytes], object] | None = None) -> Settings:
    """Parse a file, by default as its suffix says or else as JSON. A missing or empty file has no settings."""
    parse = parse or PARSERS.get(path.suffix, json.loads)
    problem = f"cannot tell whether {path} sends prompts elsewhere"
    try:
        content = path.read_bytes()
        settings = parse(content) if content.strip() else {}
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except OSError as error:
        raise LaunchError(f"{problem}: {error.strerror}; make it readable") from None
    except (ValueError, ExpatError) as error:
        raise LaunchError(f"{problem}: {error}; correct it") from None
    if not isinstance(settings, dict):
        raise LaunchError(f"{problem}: it holds no object of settings; correct it")
    return settings


def section(settings: Settings, *keys: str) -> Settings:
    """The nested object at these keys, or an empty one."""
    for key in keys:
        inner = settings.get(key)
        settings = inner if isinstance(inner, dict) else {}
    return settings


def refuse_managed(source: object, name: str) -> NoReturn:
    """The message leaves out the value, which may hold a key."""
    raise LaunchError(
        f"{source} sets {name}, which decides where prompts go, and launch does not override an administrator's "
        "settings; ask your administrator to remove it, or choose another agent"
    )
