"""A hub and its CDN on the loopback interface, with faults on demand."""

import hashlib
import os
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from minicl.hub import download as downloading
from minicl.hub.repository import WEIGHTS

MODEL, COMMIT, NEXT_COMMIT = "org/tiny", "a" * 40, "b" * 40
FILES = {
    "config.json": b'{"model_type": "t5"}',
    "generation_config.json": b"{}",
    "spiece.model": b"pieces",
    WEIGHTS: bytes(range(256)) * 400,
}


class Handler(BaseHTTPRequestHandler):
    """Like the hub, redirects small files to a relative path and weights to another server."""

    def do_GET(self):
        hub = self.server.hub
        self.server.seen.append((self.command, self.path, self.headers))
        if self.path in hub.redirects:
            return self.answer(302, {"Location": hub.redirects[self.path]})
        if self.headers.get("Authorization") == "Bearer expired":
            return self.answer(401, {"X-Error-Message": "Your token has expired"})
        if hub.refusal:
            return self.answer(hub.refusal[0], {"X-Error-Code": hub.refusal[1]})
        *route, revision, name = self.path.split("?")[0].split("/")
        commit = hub.main if revision == "main" else revision
        if commit not in hub.commits:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        if (body := hub.commits[commit].get(name)) is None:
            return self.answer(404, {"X-Error-Code": hub.absent, "X-Repo-Commit": commit})
        large = name.endswith(".safetensors")
        digest = hashlib.sha256(body) if large else hashlib.sha1(b"blob %d\0%s" % (len(body), body))
        headers = {
            "X-Repo-Commit": commit,
            "X-Linked-Etag": f'"{digest.hexdigest()}"',
            **hub.overrides,
        }
        if route[-1] == "resolve":
            headers |= {"X-Linked-Size": len(body)} if large else {}
            location = f"{hub.cdn.url if large else ''}/files/{commit}/{name}"
            return self.answer(302 if large else 307, {**headers, "Location": location})
        fault = hub.faults[name].pop(0) if hub.faults.get(name) and self.command == "GET" else None
        if isinstance(fault, int):
            return self.answer(fault, {"Retry-After": 7})
        if fault == "limit":
            return self.answer(429, {"RateLimit": '"resolvers";r=0;t=55'})
        if fault == "hang up":
            return None
        if fault == "stall":
            return self.rfile.read(1)  # until the client gives up
        headers = {"ETag": '"cdn"'} if large else {**headers, "ETag": headers.pop("X-Linked-Etag")}
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if hub.ranges else 0
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(body) - 1}/{len(body)}"
        if fault == "wrong part":
            headers["Content-Range"] = f"bytes 0-{len(body) - start - 1}/{len(body)}"
            body = body[:start] + body[:-start]
        body = body[start:]
        sent = {"cut": body[: len(body) // 2], "flip": body[::-1]}.get(fault, body)
        self.answer(206 if start else 200, {**headers, "Content-Length": len(body)}, sent)

    do_HEAD = do_GET

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in {"Content-Length": 0, **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextmanager
def serve():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.seen = f"http://127.0.0.1:{server.server_port}", []
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        yield server
        server.shutdown()


@contextmanager
def fake_hub(tmp_path, monkeypatch):
    for name in list(os.environ):
        if name.startswith(("HF_", "HUGGING")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    with serve() as hub, serve() as cdn:
        hub.hub, cdn.hub, hub.cdn = hub, hub, cdn
        hub.files, hub.main, hub.absent, hub.refusal, hub.ranges = (
            dict(FILES),
            COMMIT,
            "EntryNotFound",
            None,
            True,
        )
        hub.commits, hub.faults, hub.redirects, hub.overrides, hub.pauses = (
            {COMMIT: hub.files},
            {},
            {},
            {},
            [],
        )
        hub.weights_url = f"{hub.url}/{MODEL}/resolve/main/{WEIGHTS}"
        monkeypatch.setattr(downloading.time, "sleep", hub.pauses.append)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        monkeypatch.setenv("HF_ENDPOINT", hub.url + "/")
        yield hub


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}
