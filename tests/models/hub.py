"""A model hub on loopback that serves folders, and can break off, stall or corrupt a download."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit


class Hub(ThreadingHTTPServer):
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
        if not match or (match[1], "main") not in self.server.revisions:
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
        data = (self.server.root / commit / name).read_bytes()
        headers = {"ETag": f'"{hashlib.sha256(data).hexdigest()}"', "X-Repo-Commit": commit}
        start = int(re.sub(r"\D", "", self.headers.get("Range", "0")))
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
        stop = None
        if self.command == "GET":
            self.server.downloads.append((name, start))
            stop, self.server.stop_at = self.server.stop_at, None
        self.reply(206 if start else 200, headers, (data[::-1] if self.server.corrupt else data)[start:], stop)
        if stop:
            self.server.go_on.wait(60)

    def reply(self, status: int, headers: dict[str, str], body: bytes = b"", stop: int | None = None) -> None:
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:stop])

    def log_message(self, *_: object) -> None:
        pass
