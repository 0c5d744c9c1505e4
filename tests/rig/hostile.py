"""Requests and files that hurt a server which takes them as they come."""

import json
import socket
from pathlib import Path

from tests.rig.engine import engine_source
from tests.rig.models import model

LONG_WORD = "acgt" * 10_000


def chain_of_references(length=4000):
    """Well inside the limits on size and nesting, and deep enough to overflow a compiler's stack."""
    links = {f"d{i}": {"type": "array", "items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"type": "null"}}}


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}


def with_recursing_tokenizer(path: Path) -> Path:
    """The small model under gpt-4o's pre-tokenizer, whose regular expression recurses for each letter of a word."""
    key = b"tokenizer.ggml.pre\x08\0\0\0\x06\0\0\0\0\0\0\0"
    partial = path.with_suffix(".partial")
    partial.write_bytes(model("smollm2-135m").read_bytes().replace(key + b"smollm", key + b"gpt-4o", 1))
    return partial.replace(path)


def quadratic_template() -> Path:
    return engine_source() / "models/templates/google-gemma-4-31B-it.jinja"


def many_turns(count=8001):
    return [{"role": ("user", "assistant")[index % 2], "content": "ok"} for index in range(count)]


def raw_request(port, path, body, *, withhold=0) -> socket.socket:
    """A connection that has sent all but the last `withhold` bytes of a request, and reads nothing."""
    data, link = body if isinstance(body, bytes) else json.dumps(body).encode(), socket.socket()
    link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
    link.settimeout(60)
    link.connect(("127.0.0.1", port))
    link.sendall(b"POST %b HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % (path.encode(), len(data)))
    link.sendall(memoryview(data)[: len(data) - withhold])
    return link
