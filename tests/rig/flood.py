"""The costliest traffic that the limits allow, for a server in a container whose automatic plan fills it."""

import base64
import contextlib
import io
import json
import random
import socket
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
from PIL import Image

from tests.rig.container import Container
from tests.rig.hostile import chain_of_references, raw_request, schema_format
from tests.rig.models import model
from tests.rig.server import Server, serve
from tests.rig.small_models import write_projector

MIB = 2**20
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
WORDS = ("the", "of", "and", "to", "in", "is", "you", "that", "it", "he", "was", "for", "on", "are", "as", "with")
Wave = Callable[[Server], Counter]  # sends some requests at once, and counts their statuses


@contextlib.contextmanager
def contained(folder: Path, limit_mib: int) -> Iterator[tuple[Server, Container]]:
    """With nothing named, and with its prompt cache full."""
    container = Container(folder / "cgroup", limit_mib)
    projector = f"--projector={write_projector(folder / 'eyes.gguf')}"
    with serve(model("thin"), projector, "--threads=1", folder=folder, container=container) as server:
        rng = random.Random(0)
        room = server.status()["models"][0]["effective"]["prompt_cache"]
        for _ in range(2 + room // (500 * 64 * 1024)):
            server.http.post(CHAT, json=chat(" ".join(rng.choices(WORDS, k=500)))).raise_for_status()
        yield server, container


def chat(content: object) -> dict:
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 2}


def about(*pictures: bytes) -> dict:
    urls = (f"data:image/png;base64,{base64.b64encode(picture).decode()}" for picture in pictures)
    return chat([*({"type": "image_url", "image_url": url} for url in urls), {"type": "text", "text": "What is it?"}])


def photo(width: int, height: int, format: str = "JPEG", mode: str = "RGB", grain: int = 0, **options) -> bytes:
    image = Image.linear_gradient("L").resize((width, height)).convert(mode)
    if grain:
        noise = np.random.default_rng(0).integers(0, grain, (height, width, 3), np.uint8)
        image = Image.fromarray(np.asarray(image) // 2 + noise)
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def at_once(count: int, path: str, fields: Callable[[], dict]) -> Wave:
    def send(server: Server) -> Counter:
        body = json.dumps(fields(), ensure_ascii=False).encode()

        def status(_: int) -> int | str:
            try:
                return httpx.post(server.url + path, content=body, timeout=600, trust_env=False).status_code
            except httpx.TransportError:
                return "closed"

        with ThreadPoolExecutor(count) as pool:
            return Counter(pool.map(status, range(count)))

    return send


def left_open(count: int, connect: Callable[[Server], socket.socket]) -> Wave:
    def send(server: Server) -> Counter:
        with contextlib.ExitStack() as links:
            for _ in range(count):
                with contextlib.suppress(OSError):
                    links.enter_context(connect(server))
            return at_once(1, COMPLETIONS, lambda: {"prompt": "Hi", "max_tokens": 64})(server)

    return send


def _endless_headers(server: Server) -> socket.socket:
    link = socket.create_connection(("127.0.0.1", server.port))
    link.sendall(b"POST /v1/completions HTTP/1.1\r\n" + b"a: b\r\n" * 100 + b"c: " + b"d" * 60_000)
    return link


def _stalled_upload(size: int) -> Callable[[Server], socket.socket]:
    body = b'{"prompt": "' + b"a " * (size // 2) + b'"}'
    return lambda server: raw_request(server.port, COMPLETIONS, body, withhold=10)


def _schema(schema: dict, **more: object) -> dict:
    return {"prompt": "Hi", "max_tokens": 8, "response_format": schema_format(schema), **more}


def _wide(mib: int) -> str:
    return "😀" + "a " * (mib * MIB // 2)  # one such character makes Python keep four bytes for each


MANY_STATES = {"type": "string", "pattern": "^[a-z]*[a-m][a-z]{18}0$"}
WAVES: dict[str, Wave] = {
    "4 photos of 24 megapixels and 6 MiB": at_once(4, CHAT, lambda: about(photo(6000, 4000, grain=24))),
    "4 progressive photos of 33 megapixels": at_once(4, CHAT, lambda: about(photo(8192, 4096, progressive=True))),
    "4 transparent PNGs of 33 megapixels": at_once(4, CHAT, lambda: about(photo(8192, 4096, "PNG", "RGBA"))),
    "2 chats of 16 photos, `n` 8": at_once(
        2, CHAT, lambda: about(*(photo(4000, 3000 + n) for n in range(16))) | {"n": 8}
    ),
    "4 prompts of 62 MiB": at_once(4, COMPLETIONS, lambda: {"prompt": _wide(62)}),
    "4 messages of 9 MiB": at_once(4, CHAT, lambda: chat(_wide(9))),
    "8 words of 1,000,000 letters": at_once(8, COMPLETIONS, lambda: {"prompt": "é" * 1_000_000}),
    "8 prompts of 3,900,000 ids": at_once(8, COMPLETIONS, lambda: {"prompt": [1000] * 3_900_000}),
    "4 chats of 100,000 messages": at_once(4, CHAT, lambda: {"messages": chat("Hello")["messages"] * 100_000}),
    "2 texts of 5 MiB to tokenize": at_once(
        2, "/tokenize", lambda: {"content": "hello, " * 750_000, "with_pieces": True}
    ),
    "3 chains of 4,000 `$ref`s": at_once(3, COMPLETIONS, lambda: _schema(chain_of_references())),
    "2 enums of 20,000 words, `n` 16": at_once(
        2, COMPLETIONS, lambda: _schema({"enum": [f"w{n}" for n in range(20_000)]}, n=16)
    ),
    "4 patterns of endless states": at_once(4, COMPLETIONS, lambda: _schema(MANY_STATES, max_tokens=100)),
    "2 biases for every token, `n` 16": at_once(
        2,
        COMPLETIONS,
        lambda: {"prompt": "Hi", "max_tokens": 1, "n": 16, "logit_bias": dict.fromkeys(range(128_000), 1)},
    ),
    "900 connections with endless headers": left_open(900, _endless_headers),
    "900 stalled uploads of 200 KiB": left_open(900, _stalled_upload(200 * 1024)),
    "20 stalled uploads of 40 MiB": left_open(20, _stalled_upload(40 * MIB)),
}


def all_at_once(server: Server) -> Counter:
    with ThreadPoolExecutor(len(WAVES)) as pool:
        return sum(pool.map(lambda wave: wave(server), WAVES.values()), Counter())
