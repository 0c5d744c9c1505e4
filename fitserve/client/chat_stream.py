"""Read a streamed chat answer."""

from collections.abc import Iterable, Iterator

import msgspec
from msgspec import Struct

from fitserve.client.errors import LaunchError


class Delta(Struct):
    content: str | None = None
    reasoning_content: str | None = None


class Choice(Struct):
    delta: Delta
    finish_reason: str | None = None


class Usage(Struct):
    completion_tokens: int
    total_tokens: int


class Problem(Struct):
    message: str
    code: str | int | None = None


class Chunk(Struct):
    choices: list[Choice] = []
    usage: Usage | None = None
    error: Problem | None = None


def chunks(lines: Iterable[bytes]) -> Iterator[Chunk]:
    for data in (line[5:].strip() for line in lines if line.startswith(b"data:")):
        if data == b"[DONE]":
            return
        if (chunk := msgspec.json.decode(data, type=Chunk)).error:
            raise LaunchError(chunk.error.message)
        yield chunk
    raise ConnectionError("the answer broke off")
