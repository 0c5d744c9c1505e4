"""The HTTP client of a running server."""

import ssl
from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote

import httpx
import msgspec
from msgspec import Struct

from fitserve.client.errors import (
    ClientError,
    KeyRefusedError,
    NoServerError,
    NoSuchModelError,
    PromptTooLongError,
    StrangerError,
    UntrustedError,
)
from fitserve.client.tls import context_for
from fitserve.protocol.status import ModelStatus, Phase

T = TypeVar("T")
E = TypeVar("E", bound=OSError)

TIMEOUT_SECONDS = 5
MAX_UNTRUSTED_BYTES = 4 * 2**20  # of an answer that any program may have sent
ERRORS_BY_CODE: dict[object, type[ClientError]] = {
    "context_length_exceeded": PromptTooLongError,
    "model_not_found": NoSuchModelError,
}


class ServerStatus(Struct):
    phase: Phase
    limits: dict[str, str | None]
    models: list[ModelStatus]


class ListedModel(Struct):
    """One name in /v1/models."""

    id: str
    root: str  # the model's id, where `id` is an alias or a preset
    files_id: str | None = None


class ErrorDetail(Struct):
    message: str
    code: str | int | None = None


class Delta(Struct):
    content: str | None = None
    reasoning_content: str | None = None


class Choice(Struct):
    delta: Delta
    finish_reason: str | None = None


class Usage(Struct):
    completion_tokens: int
    total_tokens: int


class ChatChunk(Struct):
    choices: list[Choice] = []
    usage: Usage | None = None
    error: ErrorDetail | None = None


class _ErrorBody(Struct):
    error: ErrorDetail


class _ModelList(Struct):
    data: list[ListedModel]


class _Properties(Struct):
    model_alias: str


class _ApiInfo(Struct):
    title: str


class _OpenApi(Struct):
    info: _ApiInfo


class Client:
    """Calls one server. It follows no redirect and uses no proxy, so the key goes nowhere else."""

    def __init__(self, url: str, key: str | None, cert_file: Path | None = None) -> None:
        """With `cert_file`, an HTTPS server must show that certificate."""
        self.url = url
        self.key = key
        self.key_advice = "give it with --api-key"
        self.cert_file = cert_file if url.startswith("https:") else None

    def identify(self) -> None:
        """Raise unless fitserve answers. This sends no key, which whatever else holds the port must not get."""
        try:
            with self._stream("/openapi.json", key=None) as response:
                body = _read_bounded(response)
        except (httpx.RemoteProtocolError, httpx.ReadError):
            maybe_tls = ", or speaks only https" if self.url.startswith("http:") else ""
            raise StrangerError(f"what answers at {self.url} is not fitserve{maybe_tls}") from None
        except httpx.HTTPError as error:
            if _cause(error, ConnectionRefusedError):
                raise NoServerError(f"no server is running at {self.url}") from None
            raise NoServerError(f"no answer from {self.url} ({error})") from None

        description = _decode_or_none(body, _OpenApi)
        if description and description.info.title == "fitserve":
            return
        refusal = _decode_or_none(body, _ErrorBody)
        if refusal and refusal.error.code == "host_not_allowed":
            raise ClientError(refusal.error.message)
        raise StrangerError(f"what answers at {self.url} is not fitserve")

    def is_fitserve(self) -> bool:
        try:
            self.identify()
        except UntrustedError:
            raise  # to start a second server instead would hide it
        except ClientError:
            return False
        return True

    def is_ready(self) -> bool:
        with suppress(httpx.HTTPError), self._stream("/readyz", key=None) as response:
            return response.is_success
        return False

    def model_status(self, id: str) -> ModelStatus:
        """For a preset or an alias, this is its model's status under that id."""
        statuses = {model.id: model for model in self.call("/status", ServerStatus).models}
        listed = None if id in statuses else self.listed_model(id)
        if status := statuses.get(listed.root if listed else id):
            return msgspec.structs.replace(status, id=id)
        raise NoSuchModelError(f"the server at {self.url} no longer has {id}")

    def listed_model(self, name: str) -> ListedModel | None:
        """The model that the server takes this name for."""
        with suppress(NoSuchModelError):
            return self.call(f"/v1/models/{quote(name, safe='/:')}", ListedModel)
        return None

    def listed_models(self) -> list[ListedModel]:
        return self.call("/v1/models", _ModelList).data

    def default_model(self) -> str:
        """Return the id of the model that writes text for a request without a name. The server loads it."""
        return self.call("/props", _Properties, waits=True).model_alias

    def ready_model(self, id: str) -> ModelStatus:
        """Return the model's status once it is loaded, with the settings that the next request will get."""
        model = self.model_status(id)
        if model.state == "ready":
            return model
        # Any request loads a model, and waits out a load, a refit or an unload that has begun.
        self.call("/tokenize", object, {"model": id, "content": ""})
        return self.model_status(id)

    def chat(self, body: Mapping[str, object]) -> Generator[ChatChunk, None, None]:
        """Stream an answer. Closing the generator cancels it."""
        streamed = {**body, "stream": True, "stream_options": {"include_usage": True}}
        with self._successful_response("/v1/chat/completions", streamed) as response:
            for data in _event_data(response):
                if data == b"[DONE]":
                    return
                chunk = msgspec.json.decode(data, type=ChatChunk)
                if chunk.error:
                    raise ClientError(chunk.error.message)
                yield chunk
        raise ClientError(f"the server at {self.url} did not answer: the answer broke off")

    def call(self, path: str, answer_type: type[T], body: object = None, *, waits: bool = False) -> T:
        """GET the path, or POST the body to it. A POST, or a call that `waits`, takes as long as the work does."""
        with self._successful_response(path, body, waits=waits) as response:
            return msgspec.json.decode(response.read(), type=answer_type)

    @contextmanager
    def _successful_response(self, path: str, body: object, *, waits: bool = False) -> Iterator[httpx.Response]:
        try:
            with self._stream(path, body, key=self.key, waits=waits) as response:
                if not response.is_success:
                    raise self._refusal(path, response)
                yield response
        except UnicodeEncodeError:
            raise ClientError("an argument is not UTF-8 text; check the terminal's encoding") from None
        except msgspec.ValidationError as error:
            raise ClientError(
                f"cannot read {self.url}{path} ({error}); use that server's version of fitserve"
            ) from None
        except (httpx.HTTPError, msgspec.DecodeError) as error:
            raise ClientError(f"the server at {self.url} did not answer: {error}") from None

    @contextmanager
    def _stream(
        self, path: str, body: object = None, *, key: str | None, waits: bool = False
    ) -> Iterator[httpx.Response]:
        headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        if key:
            headers["Authorization"] = f"Bearer {key}"
        try:
            with httpx.stream(
                "GET" if body is None else "POST",
                self.url + path,
                content=None if body is None else msgspec.json.encode(body),
                headers=headers,
                timeout=None if body is not None or waits else TIMEOUT_SECONDS,
                verify=context_for(self.url, self.cert_file),
                trust_env=False,
                follow_redirects=False,
            ) as response:
                yield response
        except httpx.InvalidURL as error:
            raise ClientError(f"{self.url} is not a server's address ({error}); check --url or --host") from None
        except httpx.ConnectError as error:
            if distrust := _cause(error, ssl.SSLCertVerificationError):
                raise self._untrusted(getattr(distrust, "verify_message", distrust.strerror)) from None
            raise

    def _untrusted(self, reason: str | None) -> UntrustedError:
        if self.cert_file:
            fix = f"it must be the first in {self.cert_file}, and in date"
        else:
            fix = "name its file with --ssl-cert-file, or its authority's in SSL_CERT_FILE"
        return UntrustedError(f"the certificate of {self.url} is not trusted ({reason}); {fix}")

    def _refusal(self, path: str, response: httpx.Response) -> ClientError:
        if response.status_code == httpx.codes.UNAUTHORIZED:
            return KeyRefusedError(f"{self.url} needs its API key; {self.key_advice}")
        if refusal := _decode_or_none(_read_bounded(response), _ErrorBody):
            return ERRORS_BY_CODE.get(refusal.error.code, ClientError)(refusal.error.message)
        return ClientError(f"{self.url}{path} answered with status {response.status_code}; check what stands before it")


def _event_data(response: httpx.Response) -> Iterator[bytes]:
    """Yield the data of each server-sent event. `iter_lines` would also split at a U+2028 inside the JSON."""
    unfinished = b""
    for piece in response.iter_bytes():
        *lines, unfinished = (unfinished + piece).split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                yield line.removeprefix(b"data:").strip()


def _read_bounded(response: httpx.Response) -> bytes:
    return next(response.iter_raw(MAX_UNTRUSTED_BYTES), b"")


def _decode_or_none(body: bytes, answer_type: type[T]) -> T | None:
    with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return msgspec.json.decode(body, type=answer_type)
    return None


def _cause(error: BaseException | None, kind: type[E]) -> E | None:
    """Find the system's own error, which httpx keeps only as a cause."""
    while error is not None and not isinstance(error, kind):
        error = error.__cause__ or error.__context__
    return error
