"""Find the running server that a command means, and call it with the right key."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import TypeVar
from urllib.parse import urlsplit

from msgspec import Struct

from fitserve.client.errors import ClientError, KeyRefusedError, NoServerError, NoSuchModelError, StrangerError
from fitserve.client.http import Client
from fitserve.client.records import running_servers, url_of
from fitserve.config.load import Flags
from fitserve.config.options import Config

T = TypeVar("T")

USUAL_PORT = Config.port
THIS_MACHINE = ("127.0.0.1", "localhost", "0.0.0.0", "::", "[::]")  # they say how a server listens, not which it is


def configured_url(config: Config, port: int | None = None) -> str:
    """Where a server with this configuration is reached."""
    return url_of(config.host, port or config.port, tls=config.ssl_cert_file is not None)


def client_at(url: str, config: Config, key: str | None) -> Client:
    """A server on record that serves TLS is called so, and must show the certificate that its record names."""
    for record in running_servers(config.state_dir):
        if record.cert_file and record.is_local and _address(record.url) == _address(url):
            return Client(f"https://{_address(url)}", key, Path(os.fsdecode(record.cert_file)))
    return Client(url, key, config.ssl_cert_file)


def _address(url: str) -> str:
    return re.sub("^localhost:", "127.0.0.1:", url.partition("://")[2])


class RunningServer:
    """A server and the keys for it.

    One whose address is only `guessed` gets no key: anyone's program may hold the usual port, and pass for fitserve.
    """

    def __init__(self, url: str, config: Config, *, guessed: bool = False) -> None:
        self._without_key = client_at(url, config, None)
        self.url = self._without_key.url
        self._api_key = config.client_key
        self._admin_key = config.admin_key
        self._guessed = guessed

    def identify(self) -> None:
        self._without_key.identify()

    def read(self, path: str, answer_type: type[T], *, to_steer: bool = False) -> T:
        """Read with either key. With neither, a refusal asks for the one that the whole command needs."""
        if not self._api_key and (self._admin_key or to_steer):
            return self.steer(path, answer_type)
        return self._call(path, answer_type, None, self._api_key, "API")

    def steer(self, path: str, answer_type: type[T], body: object = None) -> T:
        return self._call(path, answer_type, body, self._admin_key, "admin")

    def _call(self, path: str, answer_type: type[T], body: object, key: str | None, role: str) -> T:
        try:
            client = Client(self.url, None if self._guessed else key, self._without_key.cert_file)
            return client.call(path, answer_type, body)
        except KeyRefusedError:
            sources = f"--{role.lower()}-key or FITSERVE_{role.upper()}_KEY"
            if self._guessed:
                problem = f"needs its {role} key, and none is sent to an address that you did not name"
                fix = f"if the server is yours, add --url {self.url}" + ("" if key else f" and {sources}")
            elif key:
                problem = f"does not accept that {role} key"
                fix = f"give the right one with {sources}"
            else:
                problem = f"needs its {role} key"
                fix = f"give it with {sources}"
            raise ClientError(f"{self.url} {problem}; {fix}") from None


def find_server(named_url: str | None, config: Config) -> RunningServer:
    """Take the server that is named, or else the one on record in the state folder, or else the usual port's."""
    url = named_url or _url_in_config(config)
    on_record = [record.url for record in running_servers(config.state_dir) if record.is_local]
    if not url and len(on_record) > 1:
        raise ClientError(f"{len(on_record)} servers are running; choose one with {_as_flags(on_record)}")
    if not url and on_record:
        url = on_record[0]

    server = RunningServer(url or configured_url(config, USUAL_PORT), config, guessed=not url)
    try:
        server.identify()
    except NoServerError as error:
        if others := [other for other in on_record if other != server.url]:
            fix = f"for one that is running, use {_as_flags(others)}"
        elif server.url in on_record:
            fix = "its process lives, so see its log"
        elif isinstance(error, StrangerError):
            fix = "start one with `fitserve serve` on another --port, or name another with --url"
        else:
            fix = "start one with `fitserve serve`, or name another with --url"
        raise ClientError(f"{error}; {fix}") from None
    return server


def client_for_prompts(flags: Flags, config: Config) -> Client:
    """Find the server for `chat` and `launch`: the named one, the one lasting one on record, or the usual port's."""
    records = [record for record in running_servers(config.state_dir) if record.is_local]
    lasting = [record.url for record in records if not record.temporary]
    named = url_in_flags(None, flags, config) or _url_in_config(config)
    url = named or (lasting[0] if len(lasting) == 1 else configured_url(config))
    if named or _address(url) in (_address(record.url) for record in records):
        return client_at(url, config, config.client_key)
    client = client_at(url, config, None)  # anyone's program may hold the usual port, and pass for fitserve
    client.key_advice = (
        f"none is sent to an address that you did not name, so if the server is yours, give --port {config.port} and "
        "--api-key"
    )
    return client


def url_in_flags(url: str | None, flags: Flags, config: Config) -> str | None:
    """Return the address that --url, or --host and --port, name."""
    has_host_or_port = "host" in flags or "port" in flags
    if url is None:
        return configured_url(config) if has_host_or_port else None
    if has_host_or_port:
        raise ClientError("--url names the host and the port too; leave out --host and --port")
    return _parse_url(url.strip())


def _url_in_config(config: Config) -> str | None:
    """Return the address in a variable or the file, unless that is only the default."""
    is_default = config.port == USUAL_PORT and config.host in THIS_MACHINE
    return None if is_default or not config.port else configured_url(config)


def _parse_url(text: str) -> str:
    """Accept a URL, HOST:PORT, or the address that OpenAI's clients are given, which ends in /v1."""
    with suppress(ValueError):
        parts = urlsplit(text if "://" in text else f"http://{text}")
        host, _port = parts.hostname, parts.port  # reading the port checks it
        is_plain = re.fullmatch(r"[!-~]+", text) and not text.isdigit() and "@" not in parts.netloc
        if is_plain and parts.scheme in ("http", "https") and host and host.encode("idna"):
            return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/v1')}"
    raise ClientError("--url is not a server's address; write one like http://127.0.0.1:8080")


def _as_flags(urls: list[str]) -> str:
    return " or ".join(f"--url {url}" for url in urls)


class ForgetReply(Struct):
    url: str
    error: str | None = None
    models: tuple[str, ...] = ()  # the ids of those that it forgot


class _Forgotten(Struct):
    models: tuple[str, ...]


def tell_servers_to_forget(model: str, named_url: str | None, config: Config) -> list[ForgetReply]:
    """Tell the named server, or else all that share the ledger. One that does not have the model gives no reply."""
    if named_url:
        replies = [_tell_to_forget(RunningServer(named_url, config), model)]
    else:
        replies = []
        for record in running_servers(config.state_dir):
            if record.is_local:
                replies.append(_tell_to_forget(RunningServer(record.url, config), model))
            else:
                problem = f"it is on another machine or in another container, {record.hostname}"
                replies.append(ForgetReply(record.url, f"{problem}; run this command there, or name it with --url"))
    return [reply for reply in replies if reply]


def _tell_to_forget(server: RunningServer, model: str) -> ForgetReply | None:
    try:
        server.identify()
        forgotten = server.steer("/models/forget", _Forgotten, {"model": model})
    except NoSuchModelError:
        return None
    except NoServerError as error:
        return ForgetReply(server.url, f"{error}; run this command again when it answers")
    except ClientError as error:
        return ForgetReply(server.url, str(error) if server.url in str(error) else f"{server.url} says: {error}")
    return ForgetReply(server.url, models=forgotten.models)
