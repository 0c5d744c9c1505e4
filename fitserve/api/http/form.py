"""Reads the fields of a multipart form, which is how clients upload a file."""

import io
from collections.abc import Container, Iterator
from typing import Any

from multipart import MultipartError, MultipartSegment, PushMultipartParser, parse_options_header

from fitserve.api import limits
from fitserve.api.errors import ApiError

FORM = "multipart/form-data"
CHUNK_BYTES = 2**16


def form_fields(body: bytes | bytearray, content_type: str, files: Container[str]) -> dict[str, Any]:
    """Those named in `files` are bytes, and the others text. `name[]` gives a list, and an empty text is left out."""
    media_type, options = parse_options_header(content_type)
    if media_type != FORM or not options.get("boundary"):
        raise ApiError(f"This route takes {FORM} with a boundary. With curl, use -F file=@NAME and no Content-Type.")
    values: dict[str, list[Any]] = {}
    lists = set()
    try:
        for full_name, data in _parts(body, options["boundary"]):
            name, bracket, _ = full_name.partition("[")
            if name in files:
                values.setdefault(name, []).append(data)
            elif data:
                values.setdefault(name, []).append(data.decode())
            if bracket:
                lists.add(name)
    except (MultipartError, UnicodeError) as error:
        raise ApiError(f"The body is not a valid form in UTF-8, of at most {limits.FORM_FIELDS} fields.") from error
    return {name: found if name in lists or len(found) > 1 else found[0] for name, found in values.items()}


def _parts(body: bytes | bytearray, boundary: str) -> Iterator[tuple[str, bytes]]:
    """Each part's name and data. The parser gets the body in chunks, since it copies what it is given."""
    name, data = "", io.BytesIO()
    with PushMultipartParser(boundary, max_segment_count=limits.FORM_FIELDS) as parser:
        for start in range(0, len(body), CHUNK_BYTES):
            for found in parser.parse(bytes(body[start : start + CHUNK_BYTES])):
                if isinstance(found, MultipartSegment):
                    name, data = found.name or "", io.BytesIO()
                elif found is None:
                    yield name, data.getvalue()
                else:
                    data.write(found)
