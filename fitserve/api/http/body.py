"""Reads a request's body and decodes it to a struct, within the limits."""

import re
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from fitserve.api import limits
from fitserve.api.errors import ApiError
from fitserve.api.state import HttpRequest, Reservation

T = TypeVar("T")

# For measuring JSON
NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
DEPTH_CHANGE = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1}
BASE64_STRING = re.compile(rb'(?<!\\)"(?:data:[\w/+.-]{1,100};base64,)?[A-Za-z0-9+/=]{4096,}+"')
BYTES_PER_VALUE = 100

# JavaScript leaves half of a surrogate pair when it cuts a string. The first group takes all that comes before one,
# so that no escape is misread.
SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")
HALF_AN_EMOJI = re.compile(
    rb"((?:[^\\]++|\\[^u]|\\ud[89ab]..\\ud[c-f]..|\\u(?!d[89a-f]))*+)(\\ud[89a-f][0-9a-f]{2})?",
    re.IGNORECASE | re.DOTALL,
)

# In msgspec's error messages
FIELD_PATH = re.compile(r" - at (?:`key` in )?`\$\.([^`]*)`$")
MISSING_FIELD = re.compile(r"missing required field `(\w+)`$")
UNKNOWN_FIELD = "Object contains unknown field"
MAX_QUOTED_LENGTH = 300  # they can quote a value of any size


class Unsupported(Struct, frozen=True):
    """A field that is refused, unless its value asks for nothing."""

    advice: str = "Leave it out."
    neutral: tuple[object, ...] = ()  # values that ask for nothing, besides null, "" and []
    off_if_negative: bool = False
    member: str = ""  # where the field is an object, and only this key of it is refused

    def check(self, name: str, value: object) -> None:
        if self.member:
            name = f"{name}.{self.member}"
            value = value.get(self.member) if isinstance(value, dict) else None
        if self.off_if_negative and isinstance(value, int | float) and value < 0:
            return
        if value not in (None, "", [], *self.neutral):
            raise ApiError(f"`{name}` is not supported. {self.advice}", code="unsupported_parameter", param=name)


async def read_body(request: HttpRequest, max_bytes: int, memory: Reservation | None = None) -> bytearray | None:
    """Return the whole body, or None if the client left before it had sent it."""
    if (request.content_length or 0) > max_bytes:
        raise _too_large(_size_text(max_bytes))
    body = bytearray()
    while (message := await request.receive())["type"] == "http.request":
        chunk = message["body"]
        if len(body) + len(chunk) > max_bytes:
            raise _too_large(_size_text(max_bytes))
        if memory:
            memory.reserve(len(chunk))
        body += chunk
        if not message.get("more_body"):
            return body
    return None


def decoded_size(body: bytes | bytearray) -> int:
    """Check the limits on JSON, and estimate the memory that the body takes on its way to a prompt."""
    size = 2 * len(body) + BYTES_PER_VALUE * _count_values(body)
    if not body.isascii() or b"\\u" in body:
        # One character past ASCII can make every character of its string four bytes wide.
        picture_bytes = sum(match.end() - match.start() for match in BASE64_STRING.finditer(body))
        size += 4 * (len(body) - picture_bytes)
    return size


def decode_body(body: bytes | bytearray, body_type: type[T], unsupported: Mapping[str, Unsupported]) -> T:
    """Decode and validate a body that has passed `decoded_size`."""
    try:
        fields = _decode_json(body)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ApiError(f"The body is not valid JSON in UTF-8: {error}.", code="invalid_json") from None
    return convert_fields(fields, body_type, unsupported)


def convert_fields(
    fields: Any, body_type: type[T], unsupported: Mapping[str, Unsupported], *, from_texts: bool = False
) -> T:
    """Validate a body's fields. A form has its numbers and switches as texts."""
    try:
        decoded = msgspec.convert(fields, body_type, str_keys=True, strict=not from_texts)
    except msgspec.ValidationError as error:
        raise _invalid_field(str(error), getattr(body_type, "__struct_fields__", ())) from None
    for name in unsupported.keys() & fields.keys():
        unsupported[name].check(name, fields[name])
    return decoded


def _decode_json(body: bytes | bytearray) -> Any:
    """Decode JSON in which half an emoji becomes U+FFFD."""
    try:
        return msgspec.json.decode(body)
    except msgspec.DecodeError:
        if not SURROGATE.search(body):
            raise
    return msgspec.json.decode(HALF_AN_EMOJI.sub(_replace_half_emoji, body))


def _replace_half_emoji(match: re.Match[bytes]) -> bytes:
    before, half_emoji = match.groups()
    return before + rb"\ufffd" if half_emoji else before


def _count_values(body: bytes | bytearray) -> int:
    """Measure the JSON without building it. Every pass over the whole body runs in C."""
    without_escapes = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = bytes(without_escapes.translate(None, NOT_STRUCTURE))
    del without_escapes  # as large as the body
    if marks.count(b'"') > limits.JSON_VALUES:
        raise _too_large(f"{limits.JSON_VALUES // 2:,} JSON strings")
    outside_strings = b"".join(marks.replace(b'""', b"").split(b'"')[::2])
    brackets = outside_strings.replace(b",", b"")
    commas = len(outside_strings) - len(brackets)
    if commas > limits.JSON_VALUES:
        raise _too_large(f"{limits.JSON_VALUES:,} JSON values")
    if len(brackets) > 2 * limits.JSON_CONTAINERS:
        raise _too_large(f"{limits.JSON_CONTAINERS:,} JSON arrays and objects")
    depths = accumulate(map(DEPTH_CHANGE.__getitem__, brackets))
    if max(depths, default=0) > limits.NESTING:
        raise ApiError(f"The JSON nests deeper than {limits.NESTING} levels. Flatten it.")
    return len(outside_strings)


def _size_text(size: int) -> str:
    return f"{size // limits.MIB} MiB" if size >= limits.MIB else f"{size // 1024} KiB"


def _too_large(limit: str) -> ApiError:
    return ApiError(f"The body is over the limit of {limit}. Send less.", status=413, code="request_too_large")


def _invalid_field(problem: str, known_fields: Sequence[str]) -> ApiError:
    """Turn msgspec's message into an error that names the field."""
    if path := FIELD_PATH.search(problem[-MAX_QUOTED_LENGTH:]):
        what = problem.removesuffix(path[0])[:MAX_QUOTED_LENGTH]
        return ApiError(f"Invalid `{path[1]}`: {what}. See /docs.", param=path[1])
    what = problem[:MAX_QUOTED_LENGTH]
    if problem.startswith(UNKNOWN_FIELD):
        return ApiError(f"Invalid body: {what}. This route takes {', '.join(known_fields)}.")
    missing = MISSING_FIELD.search(problem)
    return ApiError(f"Invalid body: {what}. See /docs.", param=missing[1] if missing else None)
