"""A model hub on loopback that serves folders, counts the bytes, and can break off, stall or corrupt a download."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

HOLLOW_FROM = 2**28  # a larger file is sparse, and only its start is ever read


class Hub(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, root: Path) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.root = root
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions: dict[tuple[str, str], str] = {}
        self.downloads: list[tuple[str, int]] = []  # the file, and the byte it was asked from
        self.stop_at: int | None = None  # the next download ends here, once `go_on` is set
        self.go_on = threading.Event()
        self.corrupt = False
        self.gated = False
        self.refusals: list[str] = []  # the next request whose path holds the first of these gets a 429
        self.paths: list[str] = []  # of every request
        self.serves_ranges = True
        self.sent: list[int] = []  # the length of each body
        self.requests_in_step: threading.Barrier | None = None  # the next downloads wait for each other

    def commit(self, repository: str, *revisions: str) -> Path:
        """An empty folder, named by its hash, to put a new commit's files in."""
        commit = hashlib.sha1(str(len(self.revisions)).encode()).hexdigest()
        self.revisions |= {(repository, revision): commit for revision in ("main", commit, *revisions)}
        (self.root / commit).mkdir(parents=True)
        return self.root / commit

    def close(self) -> None:
        self.go_on.set()
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    server: Hub

    def do_GET(self) -> None:
        path = unquote(urlsplit(self.path).path)
        listing = re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/revision/(.+))?", path)
        match = listing or re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path)
        self.server.paths.append(path)
        if self.server.refusals and self.server.refusals[0] in path:
            self.server.refusals.pop(0)
            self.reply(429, {"Retry-After": "0"})
        elif not match or (match[1], "main") not in self.server.revisions:
            self.reply(404, {"X-Error-Code": "RepoNotFound"})
        elif not (commit := self.server.revisions.get((match[1], match[2] or "main"))):
            self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        elif listing:
            folder = self.server.root / commit
            files = [{"rfilename": str(file.relative_to(folder))} for file in folder.rglob("*") if file.is_file()]
            self.reply(200, {}, json.dumps({"id": match[1], "sha": commit, "siblings": files}).encode())
        elif self.server.gated:
            self.reply(401, {"X-Error-Code": "GatedRepo"})
        else:
            self.send_file(commit, match[3])

    do_HEAD = do_GET

    def send_file(self, commit: str, name: str) -> None:
        path, server = self.server.root / commit / name, self.server
        size = path.stat().st_size
        checksum = hashlib.sha256(path.read_bytes() if size < HOLLOW_FROM else name.encode()).hexdigest()
        headers = {"ETag": f'"{checksum}"', "X-Repo-Commit": commit}
        if self.command == "HEAD":
            self.reply(200, headers | {"Content-Length": str(size)})
            return
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")) if server.serves_ranges else None
        start, end = (int(asked[1]), min(size, int(asked[2] or size) + 1)) if asked else (0, size)
        if asked:
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{size}"
        server.downloads.append((name, start))
        if barrier := server.requests_in_step:
            barrier.wait(30)
            server.requests_in_step = None
        with path.open("rb") as file:
            file.seek(start)
            data = file.read(min(end - start, HOLLOW_FROM))
        stop, server.stop_at = server.stop_at, None
        headers["Content-Length"] = str(end - start)
        self.reply(206 if asked else 200, headers, data[::-1] if server.corrupt else data, stop)
        if stop:
            server.go_on.wait(60)

    def reply(self, status: int, headers: dict[str, str], body: bytes = b"", stop: int | None = None) -> None:
        self.send_response(status)
        for name, value in ({"Content-Length": str(len(body))} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.server.sent.append(len(body[:stop]))
            with contextlib.suppress(ConnectionError):
                self.wfile.write(body[:stop])

    def log_message(self, *_: object) -> None:
        pass
