"""Requests that several test modules make."""

import json
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit

ALPHABET = " a b c d e f g h i j k l m n o p q r s t u v w x y z"
WEATHER = {
    "name": "get_weather",
    "description": "The weather in a city.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"enum": ["Paris", "Oslo"]}},
        "required": ["city"],
        "additionalProperties": False,
    },
}
CHAT_TOOL = {"type": "function", "function": WEATHER}
RESPONSES_TOOL = {"type": "function", **WEATHER}
THOUGHT_AND_CALLS = (
    "<think>Two cities.</think>Let me look."
    '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Paris"}}\n</tool_call>\n'
    '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
)


def user(content):
    return [{"role": "user", "content": content}]


CAPITAL = user("What is the capital of France?")
GENERATING_ROUTES = {
    "/v1/completions": {"prompt": "Hi", "max_tokens": None},
    "/v1/chat/completions": {"messages": user("Hi")},
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": {"messages": user("Hi")},
}


def data_events(text: str) -> list[dict]:
    return [json.loads(line.removeprefix("data: ")) for line in text.split("\n") if line.startswith("data: {")]


@contextmanager
def unread_request(url: str, path: str, body: dict, key: str = "-") -> Iterator[socket.socket]:
    """A client that sends a request, reads nothing, and hangs up when the block ends."""
    address, payload = urlsplit(url), json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {key}\r\nContent-Length: {len(payload)}"
    with socket.create_connection((address.hostname, address.port), timeout=30) as connection:
        connection.sendall(head.encode() + b"\r\n\r\n" + payload)
        yield connection
