"""Download one file over HTTP, atomically and with retries.

An access token is sent only to the original server, never after a redirect to another one.
"""

import http.client
import math
import os
import re
import ssl
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from email.message import Message
from pathlib import Path
from typing import BinaryIO, TypeVar
from urllib.parse import urljoin, urlsplit

from ..core.messages import MiniclError, log, progress
from ..core.utils.files import atomic

RETRY_PAUSES = (0.5, 1.0, 2.0, 4.0)  # seconds
MAX_PAUSE = 300  # seconds, even if the server asks for longer
MAX_REDIRECTS = 10
DEFAULT_PORTS = {"http": 80, "https": 443}
TRANSIENT_STATUSES = {408, 425, 429, 500, 502, 503, 504}
REDIRECT_STATUSES = {301, 302, 303, 307, 308}

T = TypeVar("T")


class StatusError(MiniclError):
    """A permanent HTTP error. Callers can use `status` and `headers` to write a better message."""

    status: int
    headers: Message


class TransientError(Exception):
    """A failure that is worth retrying, after at least `pause` seconds."""

    def __init__(self, cause: str, retry_after: str = "") -> None:
        super().__init__(cause)
        self.pause = min(int(retry_after), MAX_PAUSE) if retry_after.isdecimal() else 0


class KeepStatus(urllib.request.HTTPErrorProcessor):
    """Turns off urllib's redirects and errors, so that `request` decides where a token goes."""

    def http_response(self, request: urllib.request.Request, response: T) -> T:
        return response

    https_response = http_response


def download(
    url: str,
    target: Path,
    *,
    token: str | None = None,
    verify: Callable[[Path], None] | None = None,
) -> None:
    """Downloads `url` to `target`.

    `verify` is called with the complete temporary file. If it raises, `target` is not written.
    """
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with atomic(target) as partial:
            with partial.open("wb") as file:
                receive(url, file, token)
            if verify:
                verify(partial)
    except OSError as error:
        raise MiniclError(
            f"Cannot write {target}: {error.strerror}. Check its free space and permissions."
        ) from error


def receive(url: str, file: BinaryIO, token: str | None) -> None:
    """Writes the body of `url` to `file`. A broken transfer resumes if it has a strong ETag."""
    strong_etag = ""

    def attempt() -> None:
        nonlocal strong_etag
        headers = {}
        if file.tell() and strong_etag:
            headers = {"Range": f"bytes={file.tell()}-", "If-Range": strong_etag}
        with request(url, token, headers=headers) as response:
            if response.status != 206:
                file.seek(0)
                file.truncate()
                etag = response.headers.get("ETag", "")
                strong_etag = etag if etag.startswith('"') else ""
            elif not response.headers.get("Content-Range", "").startswith(f"bytes {file.tell()}-"):
                strong_etag = ""
                raise TransientError("the server sent the wrong part of the file")
            total = None if response.length is None else file.tell() + response.length
            name = urlsplit(url).path.rpartition("/")[2]
            with progress(
                description=name, total=total, initial=file.tell(), unit="B", unit_scale=True
            ) as bar:
                for block in read_blocks(response):
                    bar.update(file.write(block))
            if total is not None and file.tell() != total:
                raise TransientError(
                    f"the connection closed after {file.tell():,} of {total:,} bytes"
                )

    with_retries(url, attempt, file.tell)


def read_blocks(response: http.client.HTTPResponse) -> Iterator[bytes]:
    # In a generator, the caller's disk errors cannot be mistaken for network errors.
    with translate_network_errors():
        while block := response.read(1 << 20):
            yield block


def with_retries(url: str, attempt: Callable[[], T], position: Callable[[], int] = lambda: 0) -> T:
    """Calls `attempt` until it succeeds. The retries start over whenever `position` advances."""
    pauses = list(RETRY_PAUSES)
    furthest = 0
    while True:
        try:
            return attempt()
        except TransientError as error:
            if position() > furthest:
                pauses = list(RETRY_PAUSES)
                furthest = position()
            if not pauses:
                raise MiniclError(
                    f"Cannot download {url} after {len(RETRY_PAUSES) + 1} tries: {error}. "
                    "Check the connection and any proxy, then run the same command again."
                ) from error
            log.info("Trying %s again: %s", url, error)
            time.sleep(max(pauses.pop(0), error.pause))


def request(
    url: str,
    token: str | None,
    method: str = "GET",
    headers: dict[str, str] | None = None,
    follow: Callable[[Message], bool] = lambda headers: True,
) -> http.client.HTTPResponse:
    """Sends a request without retries, and follows its redirects.

    Returns a successful response, or the first redirect for whose headers `follow` is false.
    """
    if token and not (token.isascii() and token.isprintable()):
        raise MiniclError("The access token holds characters that no token has. Copy it again.")
    opener = urllib.request.build_opener(KeepStatus)
    first_origin = origin(url)
    location = url
    for _ in range(MAX_REDIRECTS + 1):
        if origin(location) != first_origin:
            token = None
        all_headers = {"User-Agent": "minicl", **(headers or {})}
        if token:
            all_headers["Authorization"] = f"Bearer {token}"
        with translate_network_errors():
            message = urllib.request.Request(location, headers=all_headers, method=method)
            response = opener.open(message, timeout=timeout())
        redirected = response.status in REDIRECT_STATUSES and "Location" in response.headers
        if response.status in (200, 206) or (redirected and not follow(response.headers)):
            return response
        response.close()
        status = f"HTTP {response.status} {response.reason}".strip()
        if response.status in TRANSIENT_STATUSES:
            raise TransientError(status, requested_pause(response.headers))
        if not redirected:
            error = StatusError(
                f"Cannot download {url}: {status}. Check the address, and that you have access."
            )
            error.status, error.headers = response.status, response.headers
            raise error
        location = urljoin(location, response.headers["Location"])
    raise MiniclError(
        f"Cannot download {url}: more than {MAX_REDIRECTS} redirects. "
        "Check the address and any proxy."
    )


def requested_pause(headers: Message) -> str:
    """Returns how many seconds the server asks to wait, or an empty string."""
    # The Hugging Face Hub gives the time as the `t` of its RateLimit header.
    limit = re.search(r"\br=0\s*;\s*t=(\d+)", headers.get("RateLimit", ""))
    default = str(int(limit[1]) + 1) if limit else ""
    return headers.get("Retry-After", default)


def origin(url: str) -> tuple[str, str, int]:
    """Returns the scheme, host and port of an HTTP or HTTPS address."""
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in DEFAULT_PORTS and parts.hostname and url.isascii() and " " not in url:
            return parts.scheme, parts.hostname, parts.port or DEFAULT_PORTS[parts.scheme]
    raise MiniclError(
        f"Cannot download {url}: it is not a valid http:// or https:// address. "
        "Correct the address."
    )


def timeout() -> float:
    setting = os.environ.get("HF_HUB_DOWNLOAD_TIMEOUT") or "30"
    try:
        seconds = float(setting)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise MiniclError(
            f"HF_HUB_DOWNLOAD_TIMEOUT is {setting!r}. Set it to a positive number of seconds."
        )
    return min(seconds, 86400)  # sockets refuse huge values


@contextmanager
def translate_network_errors() -> Iterator[None]:
    try:
        yield
    except (OSError, http.client.HTTPException) as error:
        cause = getattr(error, "reason", error)
        if isinstance(cause, ssl.SSLCertVerificationError):
            raise MiniclError(
                f"The server's certificate is not trusted: {cause}. "
                "Behind a proxy, set SSL_CERT_FILE to the file with its certificate."
            ) from error
        raise TransientError(str(cause) or type(cause).__name__) from error
