"""The WSGI application: routes, the API key, and the limits on a request."""

import hmac
import json
import os
import selectors
import socket
import time
from collections.abc import Callable, Generator, Iterator
from concurrent import futures
from contextlib import ExitStack, suppress
from http import HTTPStatus
from itertools import chain
from pathlib import Path
from queue import Empty
from threading import BoundedSemaphore, Event, Thread
from typing import Any

from ..core.messages import MiniclError, log
from ..core.utils.options import names_of
from ..data.files.records import as_records, parse_json
from ..data.tokenizing import TooLong
from ..settings import Serving
from .live import LiveRun
from .protocol import ApiError, Json, Request, require

ROUTES = {"/health": "GET", "/v1/models": "GET", "/v1/predict": "POST"}
ROUTES |= {"/v1/completions": "POST", "/v1/chat/completions": "POST"}
WATCH_SECONDS = 1.0
MOST_ROWS = 256
MOST_DISCARDED = 1 << 24  # bytes. A client cannot read a refusal while it is still sending.


class Disconnected(Exception):
    pass


class App:
    """Serve a run. `options` are the fields of `Serving`, and the options of `Learner.load`.

    The model lives in a thread, so create the application after forking.
    """

    def __init__(self, run: str | os.PathLike, **options: Any) -> None:
        self.limits = Serving.among(options)
        own = {name: x for name, x in options.items() if name not in names_of(Serving)}
        self.run = LiveRun(run, self.limits, own)
        self.key = os.environ.get("MINICL_API_KEY", "").strip()
        self.places = BoundedSemaphore(self.limits.max_requests)
        self.closed = Event()
        self.watcher = Thread(target=self.watch, daemon=True)
        self.watcher.start()

    def watch(self) -> None:
        while not self.closed.wait(WATCH_SECONDS):
            self.run.watch()

    def close(self) -> None:
        self.closed.set()
        self.watcher.join(WATCH_SECONDS)
        self.run.engine.close()

    def __call__(self, environ: dict[str, Any], start_response: Callable) -> Iterator[bytes]:
        started, status, entry = time.perf_counter(), 0, {"route": "-", "model": "-"}

        def begin(code: int, kind: str) -> int:
            headers = [("Content-Type", kind), ("Cache-Control", "no-store")]
            if code == 401:
                headers.append(("WWW-Authenticate", "Bearer"))
            start_response(f"{code} {HTTPStatus(code).phrase}", headers)
            return code

        try:
            with ExitStack() as stack:
                answer = self.answer(environ, entry, stack)
                if not isinstance(answer, str):
                    first = next(answer)  # until then, an error can still set the status
                    status = begin(200, "text/event-stream")
                    yield from map(as_event, chain([first], answer))
            status = status or begin(200, "application/json")
            yield encoded(answer) if isinstance(answer, str) else b"data: [DONE]\n\n"
        except (GeneratorExit, Disconnected) as reason:
            if not status and isinstance(reason, Disconnected):
                begin(400, "application/json")
            status = 499  # as nginx logs a client that has left
        except Exception as error:
            refusal = as_api_error(error)
            body = as_event(refusal.body) if status else encoded(json.dumps(refusal.body))
            status = refusal.status if status else begin(refusal.status, "application/json")
            yield body
        finally:
            seconds = time.perf_counter() - started
            log.info(f"{entry['route']} {entry['model']} {status} {seconds:.3f} s")

    def answer(self, environ: Json, entry: Json, stack: ExitStack) -> str | Iterator[Json]:
        """Return a JSON text or a stream's events, and note in `entry` what to log."""
        route, content = environ.get("PATH_INFO", ""), self.read(environ)
        entry["route"] = route if route in ROUTES else "-"
        scheme, _, given = environ.get("HTTP_AUTHORIZATION", "").partition(" ")
        is_key = hmac.compare_digest(given.strip().encode("latin-1"), os.fsencode(self.key))
        if self.key and route != "/health" and not (is_key and scheme.lower() == "bearer"):
            raise ApiError(401, "Give the API key as a bearer token.", code="invalid_api_key")
        if route not in ROUTES:
            raise ApiError(404, f"The routes are {', '.join(ROUTES)}.")
        if environ["REQUEST_METHOD"] != ROUTES[route]:
            raise ApiError(405, f"{route} takes only {ROUTES[route]}.")
        if self.run.is_empty:
            raise ApiError(503, "The run has no finished task.")
        if route == "/health":
            return json.dumps({"status": "ok", "stages": len(self.run.stored.stages)})
        if not self.places.acquire(blocking=False):
            raise ApiError(503, "The server's queue is full. Try again later.")
        stack.callback(self.places.release)
        stack.callback((is_over := Event()).set)
        client = environ.get("minicl.socket") or environ.get("gunicorn.socket")

        def wait(get: Callable[..., Any] | None = None) -> Any:
            while not has_left(client):
                with suppress(Empty, futures.TimeoutError):
                    return get and get(timeout=0.2)
            raise Disconnected

        def in_engine(work: Callable[[], Any]) -> Any:
            stack.callback((future := self.run.engine.call(work)).cancel)
            return wait(future.result)

        if route == "/v1/models":
            about = {"object": "model", "created": 0, "owned_by": "minicl"}
            names = in_engine(self.run.model_names)
            return json.dumps({"object": "list", "data": [{"id": x} | about for x in names]})
        body = parsed_body(content)
        if route == "/v1/predict":
            task, rows = self.rows_of(body, content)
            entry["model"], text = in_engine(lambda: self.run.predict(task, rows))
            return f'{{"rows": {text}}}'
        request = Request(body, "chat" in route, self.limits.max_new_tokens)
        reply = in_engine(lambda: self.run.start(request, wait, is_over))
        entry["model"] = reply.model
        if isinstance(reply.progress, Generator):  # it may hold a connection to the upstream
            stack.callback(reply.progress.close)
        return reply.chunks() if request.streams else json.dumps(reply.whole())

    def read(self, environ: Json) -> bytes:
        length, most = environ.get("CONTENT_LENGTH") or "", self.limits.max_body_bytes
        if environ["REQUEST_METHOD"] != "POST":
            return b""
        if not (length.isascii() and length.isdigit() and len(length) < 20):
            raise ApiError(411, "The request needs a valid Content-Length.")
        try:
            if int(length) <= most:
                return environ["wsgi.input"].read(int(length))
            for start in range(0, int(length) if int(length) < MOST_DISCARDED else 0, 1 << 16):
                environ["wsgi.input"].read(min(1 << 16, int(length) - start))
        except OSError:
            if int(length) <= most:
                raise ApiError(408, "The request's body did not arrive in time.") from None
        raise ApiError(413, f"The body is larger than the limit of {most:,} bytes.")

    def rows_of(self, body: Json, content: bytes) -> tuple[str | None, list[Any]]:
        for name in sorted(body.keys() - {"task", "rows"}):
            require(False, name, "is not supported")
        if self.limits.upstream:
            raise ApiError(400, "/v1/predict needs the whole model, and so not --upstream.")
        rows = body.get("rows")
        is_within = isinstance(rows, list) and 0 < len(rows) <= MOST_ROWS
        require(is_within, "rows", f"must be a list of 1 to {MOST_ROWS} objects")
        # minicl's own parser keeps each number as it is spelled, as it does for a file.
        ((_, record),) = parse_json(content.decode("utf-8-sig"), Path("rows"))
        return body.get("task"), as_records(record["rows"], Path("rows"), 1)


def parsed_body(content: bytes) -> Json:
    try:
        body = json.loads(content.decode("utf-8-sig"))
    except (ValueError, RecursionError):
        body = None
    if not isinstance(body, dict):
        raise ApiError(400, "The body must be a JSON object, in UTF-8.")
    return body


def has_left(client: socket.socket | None) -> bool:
    if client is None:
        return False
    with selectors.DefaultSelector() as selector, suppress(OSError):
        selector.register(client, selectors.EVENT_READ)
        with suppress(ValueError):  # a TLS socket cannot peek
            return bool(selector.select(0)) and not client.recv(1, socket.MSG_PEEK)
        return False
    return True


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, TooLong):
        return ApiError(400, str(error), code="context_length_exceeded")
    if isinstance(error, MiniclError):
        return error if isinstance(error, ApiError) else ApiError(400, str(error))
    log.error(f"A request failed with {type(error).__name__}.")  # its message may quote the prompt
    return ApiError(500, f"The server failed with {type(error).__name__}: {error!s:.200}")


def encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


def as_event(value: Json) -> bytes:
    return f"data: {json.dumps(value)}\n\n".encode()
