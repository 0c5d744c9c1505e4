"""Find the server that a command means, and ask it with the right key."""

import argparse
import re
from typing import TypeVar
from urllib.parse import urlsplit

from fitserve.cli.errors import CommandError
from fitserve.client.client import Client, url_of
from fitserve.client.errors import KeyRefusedError, LaunchError, NoServerError, StrangerError
from fitserve.client.records import running_servers
from fitserve.config import Config
from fitserve.config.flags import destination

T = TypeVar("T")

USUAL_PORT = Config().port
NAME_NO_HOST = ("127.0.0.1", "localhost", "0.0.0.0", "::", "[::]")  # they say how a server listens, not which it is


class RunningServer:
    """One that is only `guessed` gets no key: anyone's program may hold the usual port, and pass for fitserve."""

    def __init__(self, url: str, config: Config, *, guessed: bool = False) -> None:
        self.url, self._config, self._guessed = url, config, guessed

    def identify(self) -> None:
        Client(self.url, None).identify()

    def read(self, path: str, kind: type[T], *, to_steer: bool = False) -> T:
        """Either key may. With neither, a refusal asks for the one that the whole command needs."""
        if not self._config.api_keys and (self._config.admin_key or to_steer):
            return self.steer(path, kind)
        return self._ask(path, kind, None, next(iter(self._config.api_keys), None), "API")

    def steer(self, path: str, kind: type[T], body: object = None) -> T:
        return self._ask(path, kind, body, self._config.admin_key, "admin")

    def _ask(self, path: str, kind: type[T], body: object, key: str | None, role: str) -> T:
        try:
            return Client(self.url, None if self._guessed else key).ask(path, kind, body)
        except KeyRefusedError:
            where = f"--{role.lower()}-key or FITSERVE_{role.upper()}_KEY"
            if self._guessed:
                problem = f"needs its {role} key, and none is sent to an address that is only a guess"
                fix = f"if the server is yours, add --url {self.url}" + ("" if key else f" and {where}")
            elif key:
                problem, fix = f"does not accept that {role} key", f"give the right one with {where}"
            else:
                problem, fix = f"needs its {role} key", f"give it with {where}"
            raise LaunchError(f"{self.url} {problem}; {fix}") from None


def find_server(arguments: argparse.Namespace, config: Config) -> RunningServer:
    """The one that is named, or else the one on record in the state folder, or else whatever has the usual port."""
    named = url_in_flags(arguments, config) or _url_in_settings(config)
    local = [record.url for record in running_servers(config.state_dir) if record.is_local]
    if not named and len(local) > 1:
        raise CommandError(f"{len(local)} servers are running; choose one with {_as_choices(local)}")
    url = named or (local[0] if local else None)
    server = RunningServer(url or url_of(config.host, USUAL_PORT), config, guessed=not url)
    try:
        server.identify()
    except NoServerError as error:
        if others := [each for each in local if each != server.url]:
            fix = f"for one that is running, use {_as_choices(others)}"
        elif server.url in local:
            fix = "its process lives, so see its log"
        else:
            port = " on another --port" * isinstance(error, StrangerError)
            fix = f"start one with `fitserve serve`{port}, or name another with --url"
        raise CommandError(f"{error}; {fix}") from None
    return server


def url_in_flags(arguments: argparse.Namespace, config: Config) -> str | None:
    in_parts = any(getattr(arguments, destination(name)) is not None for name in ("host", "port"))
    if arguments.url is None:
        return url_of(config.host, config.port) if in_parts else None
    if in_parts:
        raise CommandError("--url names the host and the port too; leave out --host and --port")
    return _checked(arguments.url)


def _url_in_settings(config: Config) -> str | None:
    names_one = config.port and (config.port != USUAL_PORT or config.host not in NAME_NO_HOST)
    return url_of(config.host, config.port) if names_one else None


def _checked(text: str) -> str:
    """Takes HOST:PORT too, and the address that clients are given, which ends in /v1."""
    text = text.strip()
    try:
        parts = urlsplit(text if "://" in text else f"http://{text}")
        host, _ = parts.hostname, parts.port  # reading the port checks it
        is_plain = re.fullmatch(r"[!-~]+", text) and not (text.isdigit() or "@" in parts.netloc)
        if is_plain and parts.scheme in ("http", "https") and host and host.encode("idna"):
            return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/v1')}"
    except ValueError:
        pass
    raise CommandError("--url is not a server's address; write one like http://127.0.0.1:8080")


def _as_choices(urls: list[str]) -> str:
    return " or ".join(f"--url {url}" for url in urls)
