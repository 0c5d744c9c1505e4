"""From a request's bytes to a typed struct, within the limits."""

import re
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, TypeVar

import msgspec
from litestar import Request

from fitserve.api import limits
from fitserve.api.errors import ApiError
from fitserve.api.traffic_memory import Allowance
from fitserve.api.wire.unsupported import Unsupported

T = TypeVar("T")

NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
DEPTH_CHANGE = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1}
FIELD_PATH = re.compile(r" - at (?:`key` in )?`\$\.([^`]*)`$")
MISSING_FIELD = re.compile(r"missing required field `(\w+)`$")
UNKNOWN_FIELD = "Object contains unknown field"
SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")
# As JavaScript leaves it when it cuts a string. What comes before is taken whole, so that no escape is misread.
HALF_AN_EMOJI = re.compile(
    rb"((?:[^\\]++|\\[^u]|\\ud[89ab]..\\ud[c-f]..|\\u(?!d[89a-f]))*+)(\\ud[89a-f][0-9a-f]{2})?",
    re.IGNORECASE | re.DOTALL,
)
BYTES_PER_VALUE = 100
BASE64_STRING = re.compile(rb'(?<!\\)"(?:data:[\w/+.-]{1,100};base64,)?[A-Za-z0-9+/=]{4096,}+"')
QUOTED_LENGTH = 300  # a decoder's message can quote a value of any size


async def read_body(request: Request[Any, Any, Any], allowance: Allowance | None, most: int) -> bytearray | None:
    """None if the client left before it had sent everything."""
    if (request.content_length or 0) > most:
        raise _too_large(_size(most))
    body = bytearray()
    while (message := await request.receive())["type"] == "http.request":
        if len(body) + len(message["body"]) > most:
            raise _too_large(_size(most))
        if allowance:
            allowance.take(len(message["body"]))
        body += message["body"]
        if not message.get("more_body"):
            return body
    return None


def decoded_size(body: bytes | bytearray) -> int:
    """Check the JSON's limits, and estimate the memory that it takes from here to its prompt."""
    size = 2 * len(body) + BYTES_PER_VALUE * _count_values(body)
    if not body.isascii() or b"\\u" in body:
        # One character past ASCII can make every character of its string four bytes wide.
        pictures = sum(match.end() - match.start() for match in BASE64_STRING.finditer(body))
        size += 4 * (len(body) - pictures)
    return size


def decode_body(body: bytes | bytearray, kind: type[T], unsupported: Mapping[str, Unsupported]) -> T:
    """For a body that has passed `decoded_size`."""
    try:
        fields = _decoded(body)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ApiError(f"The body is not valid JSON in UTF-8: {error}.", code="invalid_json") from None
    try:
        request = msgspec.convert(fields, kind, str_keys=True)
    except msgspec.ValidationError as error:
        raise _invalid_field(str(error), getattr(kind, "__struct_fields__", ())) from None
    for name in unsupported.keys() & fields.keys():
        unsupported[name].check(name, fields[name])
    return request


def _decoded(body: bytes | bytearray) -> Any:
    try:
        return msgspec.json.decode(body)
    except msgspec.DecodeError:
        if not SURROGATE.search(body):
            raise
    return msgspec.json.decode(HALF_AN_EMOJI.sub(lambda run: run[1] + (rb"\ufffd" if run[2] else b""), body))


def _count_values(body: bytes | bytearray) -> int:
    """Measure the JSON without building it. Every pass over the whole body runs in C."""
    marks = bytes(body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, NOT_STRUCTURE))
    if marks.count(b'"') > limits.JSON_VALUES:
        raise _too_large(f"{limits.JSON_VALUES // 2:,} JSON strings")
    outside_strings = b"".join(marks.replace(b'""', b"").split(b'"')[::2])
    brackets = outside_strings.replace(b",", b"")
    if len(outside_strings) - len(brackets) > limits.JSON_VALUES:
        raise _too_large(f"{limits.JSON_VALUES:,} JSON values")
    if len(brackets) > 2 * limits.JSON_CONTAINERS:
        raise _too_large(f"{limits.JSON_CONTAINERS:,} JSON arrays and objects")
    if max(accumulate(map(DEPTH_CHANGE.__getitem__, brackets)), default=0) > limits.NESTING:
        raise ApiError(f"The JSON nests deeper than {limits.NESTING} levels. Flatten it.")
    return len(outside_strings)


def _size(size: int) -> str:
    return f"{size // limits.MIB} MiB" if size >= limits.MIB else f"{size // 1024} KiB"


def _too_large(limit: str) -> ApiError:
    return ApiError(f"The body is over the limit of {limit}. Send less.", status=413, code="request_too_large")


def _invalid_field(problem: str, known: Sequence[str]) -> ApiError:
    if at := FIELD_PATH.search(problem[-QUOTED_LENGTH:]):
        what = problem.removesuffix(at[0])[:QUOTED_LENGTH]
        return ApiError(f"Invalid `{at[1]}`: {what}. See /docs.", param=at[1])
    if problem.startswith(UNKNOWN_FIELD):
        return ApiError(f"Invalid body: {problem[:QUOTED_LENGTH]}. This route takes {', '.join(known)}.")
    missing = MISSING_FIELD.search(problem)
    return ApiError(f"Invalid body: {problem[:QUOTED_LENGTH]}. See /docs.", param=missing[1] if missing else None)
