"""Download one file over HTTP, atomically and with retries.

An access token is sent only to the original server, never after a redirect to another one.
"""

import os
import re
import time
from collections.abc import Callable
from email.message import Message
from http.client import HTTPException, HTTPResponse
from pathlib import Path
from ssl import SSLError
from typing import Any, BinaryIO, TypeVar
from urllib.error import HTTPError, URLError
from urllib.parse import urlsplit
from urllib.request import HTTPRedirectHandler, Request, build_opener

from ..core.messages import MiniclError, log, progress
from ..core.utils.files import atomic

RETRY_PAUSES = (0.5, 1.0, 2.0, 4.0)  # seconds
MAX_PAUSE = 300  # seconds, even if the server asks for longer
TRANSIENT_STATUSES = {408, 425, 429, 500, 502, 503, 504}
SCHEMES = ("http", "https")
T = TypeVar("T")


class Redirects(HTTPRedirectHandler):
    commit: str | None = None  # which a mirror may name only in its first answer

    def redirect_request(self, old: Request, response: Any, *details: Any) -> Request | None:
        self.commit = self.commit or response.headers.get("X-Repo-Commit")
        # The Hub describes a file in its redirect. The CDN's own ETag is not a hash.
        if old.method == "HEAD" and "X-Linked-Etag" in response.headers:
            return None
        new = Request(details[-1], headers=old.headers, method=old.method)
        if urlsplit(new.full_url)[:2] != urlsplit(old.full_url)[:2]:  # scheme, host and port
            new.remove_header("Authorization")
        return new if new.type in SCHEMES else None


def request(url: str, token: str | None, method: str = "GET", start: int = 0) -> HTTPResponse:
    """Sends one request, for the bytes from `start` on."""
    headers = {"User-Agent": "minicl"}
    if start:
        headers["Range"] = f"bytes={start}-"
    if token:
        if not (token.isascii() and token.isprintable()):  # urllib's error would show the token
            raise MiniclError("The access token holds characters that no token has. Copy it again.")
        headers["Authorization"] = f"Bearer {token}"
    try:
        timeout = float(os.environ.get("HF_HUB_DOWNLOAD_TIMEOUT") or 30)
        message = Request(url, headers=headers, method=method)
        if message.type not in SCHEMES:
            raise ValueError("it is not an http:// or https:// address")
        redirects = Redirects()
        response = build_opener(redirects).open(message, timeout=timeout)
        if redirects.commit:
            response.headers["X-Repo-Commit"] = redirects.commit
        return response
    except ValueError as error:
        raise MiniclError(
            f"Cannot download {url}: {error}. Check the address and HF_HUB_DOWNLOAD_TIMEOUT."
        ) from error


def with_retries(url: str, attempt: Callable[[], T], position: Callable[[], int] = lambda: 0) -> T:
    """Calls `attempt` until it succeeds. The retries start over whenever `position` advances."""
    pauses, furthest = list(RETRY_PAUSES), 0
    while True:
        try:
            return attempt()
        except (URLError, HTTPException, ConnectionError, TimeoutError, SSLError) as error:
            if position() > furthest:
                pauses, furthest = list(RETRY_PAUSES), position()
            is_lasting = isinstance(error, HTTPError) and error.code not in TRANSIENT_STATUSES
            if is_lasting or not pauses:
                cause = f"HTTP {error.code}" if isinstance(error, HTTPError) else error
                raise MiniclError(
                    f"Cannot download {url}: {cause}. Check the address and the connection. "
                    "Behind a proxy, set HTTPS_PROXY, and SSL_CERT_FILE for its certificate."
                ) from error
            log.info("Trying %s again: %s", url, error)
            asked = requested_pause(error.headers) if isinstance(error, HTTPError) else 0
            time.sleep(max(pauses.pop(0), min(asked, MAX_PAUSE)))


def requested_pause(headers: Message) -> int:
    if (seconds := headers.get("Retry-After", "")).isdecimal():
        return int(seconds)
    # The Hugging Face Hub gives the time as the `t` of its RateLimit header.
    limit = re.search(r"\br=0\s*;\s*t=(\d+)", headers.get("RateLimit", ""))
    return int(limit[1]) + 1 if limit else 0


def receive(url: str, file: BinaryIO, token: str | None) -> None:
    """Writes the part of `url` that `file` lacks."""
    with request(url, token, start=file.tell()) as response:
        if response.status != 206:  # the server sends the whole file
            file.truncate(file.seek(0))
        elif not response.headers.get("Content-Range", "").startswith(f"bytes {file.tell()}-"):
            file.truncate(file.seek(0))
            raise ConnectionError("the server sent another part than was asked for")
        name = url.rpartition("/")[2]
        with progress(description=name, total=response.length, unit="B", unit_scale=True) as bar:
            while block := response.read(1 << 20):
                bar.update(file.write(block))
        if response.length:
            raise ConnectionError(f"the connection closed {response.length:,} bytes early")


def download(
    url: str, target: Path, *, verify: Callable[[Path], None], token: str | None = None
) -> None:
    """Downloads `url` to `target`, unless `verify` raises for the complete temporary file."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with atomic(target) as partial:
        with partial.open("wb") as file:
            with_retries(url, lambda: receive(url, file, token), file.tell)
        verify(partial)
