"""Ask a running server what it serves, and for answers."""

import urllib.request
from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.client import HTTPException, HTTPResponse
from typing import TypeVar
from urllib.error import HTTPError
from urllib.parse import urlencode

import msgspec
from msgspec import Struct

from fitserve.client.chat_stream import Chunk, Problem, chunks
from fitserve.client.errors import (
    KeyRefusedError,
    LaunchError,
    NoServerError,
    NoSuchModelError,
    StrangerError,
    TooLongError,
)
from fitserve.fit.attempt import Value

T = TypeVar("T")

ANSWERS_WITHIN = 5  # seconds
MOST_PEEKED = 2**20  # bytes
MARKS = {"/metrics": b"fitserve_", "/openapi.json": b'"title":"fitserve"'}  # an Ingress may leave out the first
REFUSALS: dict[object, type[LaunchError]] = {
    "context_length_exceeded": TooLongError,
    "model_not_found": NoSuchModelError,
}


# These take only what every release has offered, since the server may be older or newer than this command.


class Effective(Struct):
    context: int


class Change(Struct):
    setting: str
    reason: str


class Fallback(Struct):
    cause: str
    setting: str
    before: Value
    after: Value


class Attempt(Struct):
    started: float
    fallbacks: list[Fallback] = []


class ModelFacts(Struct):
    id: str
    state: str
    effective: Effective | None
    changes: list[Change]
    embedding: bool = False
    sees_pictures: bool = False
    trained_context: int | None = None
    attempts: list[Attempt] = []


class _Status(Struct):
    models: list[ModelFacts]


class Name(Struct):
    id: str
    root: str
    files_id: str | None = None


class _Names(Struct):
    data: list[Name]


class _Properties(Struct):
    model_alias: str
    tool_format: str | None = None


class _Refusal(Struct):
    error: Problem


def url_of(host: str, port: int) -> str:
    """How this machine reaches what listens there."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host.strip("[]"), host.strip("[]"))
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """urllib would take the key along to the other address."""

    def redirect_request(self, *_: object, **__: object) -> None:
        return None


class Client:
    def __init__(self, url: str, key: str | None) -> None:
        self.url, self.key = url, key
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), _NoRedirects)

    def identify(self) -> None:
        """Raises unless fitserve answers. Asked without the key, which whatever else holds the port must not get."""
        refusal: LaunchError = StrangerError(f"what answers at {self.url} is not fitserve")
        for path, mark in MARKS.items():
            try:
                with self._opener.open(self.url + path, timeout=ANSWERS_WITHIN) as response:
                    if mark in response.read(MOST_PEEKED):
                        return
            except HTTPError as error:
                if (problem := _problem_in(error)) and problem.code == "host_not_allowed":
                    refusal = LaunchError(problem.message)
            except HTTPException:
                break
            except OSError as error:
                cause = getattr(error, "reason", error)
                if isinstance(cause, ConnectionRefusedError):
                    raise NoServerError(f"no server is running at {self.url}") from None
                raise NoServerError(f"no answer from {self.url} ({cause})") from None
        raise refusal

    def is_fitserve(self) -> bool:
        with suppress(LaunchError):
            self.identify()
            return True
        return False

    def is_ready(self) -> bool:
        with suppress(OSError, HTTPException), self._opener.open(f"{self.url}/readyz", timeout=ANSWERS_WITHIN):
            return True
        return False

    def models(self) -> list[ModelFacts]:
        return self.ask("/status", _Status).models

    def names(self) -> list[Name]:
        return self.ask("/v1/models", _Names).data

    def default_model(self) -> str:
        """The one that writes text for a request without a name. The server loads it."""
        return self.ask("/props", _Properties, waits=True).model_alias

    def tool_format(self, model: str) -> str | None:
        """None if the model cannot chat."""
        return self.ask(f"/props?{urlencode({'model': model})}", _Properties, waits=True).tool_format

    def loaded(self, model: str) -> ModelFacts:
        """Any request loads a model, and waits out a load that has begun."""
        if not any(each.id == model and each.state == "ready" for each in self.models()):
            self.ask("/tokenize", object, {"model": model, "content": ""})
        return next(each for each in self.models() if each.id == model)

    def chat(self, body: Mapping[str, object]) -> Generator[Chunk, None, None]:
        """Closing it cancels the answer."""
        streamed = {**body, "stream": True, "stream_options": {"include_usage": True}}
        with self._response("/v1/chat/completions", streamed) as response:
            yield from chunks(response)

    def ask(self, path: str, kind: type[T], body: object = None, *, waits: bool = False) -> T:
        """With a body it is a POST, which always waits as long as the work takes."""
        with self._response(path, body, waits=waits) as response:
            return msgspec.json.decode(response.read(), type=kind)

    @contextmanager
    def _response(self, path: str, body: object, *, waits: bool = False) -> Iterator[HTTPResponse]:
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {self.key}"} if self.key else {})
        try:
            request = urllib.request.Request(self.url + path, msgspec.json.encode(body) if body else None, headers)
            with self._opener.open(request, timeout=None if body or waits else ANSWERS_WITHIN) as response:
                yield response
        except HTTPError as error:
            raise self._refusal(path, error) from None
        except UnicodeEncodeError:
            raise LaunchError("an argument is not UTF-8 text; check the terminal's encoding") from None
        except (OSError, HTTPException, msgspec.DecodeError) as error:
            raise LaunchError(f"the server at {self.url} did not answer: {error}") from None

    def _refusal(self, path: str, error: HTTPError) -> LaunchError:
        if error.code == HTTPStatus.UNAUTHORIZED:
            return KeyRefusedError(f"{self.url} needs its API key; give it with --api-key")
        if not (problem := _problem_in(error)):
            return LaunchError(f"{self.url}{path} answered with status {error.code}; check what stands before it")
        return REFUSALS.get(problem.code, LaunchError)(problem.message)


def _problem_in(error: HTTPError) -> Problem | None:
    with error, suppress(OSError, HTTPException, msgspec.DecodeError):
        return msgspec.json.decode(error.read(MOST_PEEKED), type=_Refusal).error
    return None
