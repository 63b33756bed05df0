"""Fetching one file over HTTP: with retries, whole or not at all, and with a token that stays at its own server."""

import http.client
import math
import os
import re
import ssl
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from email.message import Message
from pathlib import Path
from typing import BinaryIO, TypeVar
from urllib.parse import urljoin, urlsplit

from ..messages import MiniclError, log, progress
from ..utils.files import atomic

RETRY_PAUSES = (0.5, 1.0, 2.0, 4.0)  # seconds
LONGEST_PAUSE = 300  # however long a server asks us to wait
MAX_REDIRECTS = 10
TRANSIENT_STATUSES = {408, 425, 429, 500, 502, 503, 504}
REDIRECT_STATUSES = {301, 302, 303, 307, 308}

T = TypeVar("T")


class StatusError(MiniclError):
    """The server's final no. Callers that know the server can explain `status` and `headers` better."""

    status: int
    headers: Message


class TransientFault(Exception):
    def __init__(self, cause: str, retry_after: str = "") -> None:
        super().__init__(cause)
        self.pause = min(int(retry_after), LONGEST_PAUSE) if retry_after.isdecimal() else 0


class KeepStatus(urllib.request.HTTPErrorProcessor):
    """Hands back every response as it is, so that `request` decides where a token goes."""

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
    """Writes `url` to `target`. `verify` sees the finished bytes first, and raises to keep them from `target`."""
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
    version = ""  # a strong etag lets a broken transfer go on where it stopped

    def attempt() -> None:
        nonlocal version
        resume = (
            {"Range": f"bytes={file.tell()}-", "If-Range": version}
            if file.tell() and version
            else {}
        )
        with request(url, token, headers=resume) as response:
            if response.status != 206:
                file.seek(0)
                file.truncate()
                version = etag if (etag := response.headers.get("ETag", "")).startswith('"') else ""
            elif not response.headers.get("Content-Range", "").startswith(f"bytes {file.tell()}-"):
                version = ""
                raise TransientFault("the server sent the wrong part of the file")
            total = None if response.length is None else file.tell() + response.length
            name = urlsplit(url).path.rpartition("/")[2]
            with progress(
                description=name, total=total, initial=file.tell(), unit="B", unit_scale=True
            ) as bar:
                for block in blocks(response):
                    bar.update(file.write(block))
            if total is not None and file.tell() != total:
                raise TransientFault(
                    f"the connection closed after {file.tell():,} of {total:,} bytes"
                )

    retrying(url, attempt, file.tell)


def blocks(response: http.client.HTTPResponse) -> Iterator[bytes]:
    with (
        network_faults()
    ):  # a generator, so that the caller's disk errors are not taken for the network's
        while block := response.read(1 << 20):
            yield block


def retrying(url: str, attempt: Callable[[], T], position: Callable[[], int] = lambda: 0) -> T:
    """The count of tries starts again whenever `position` gets further than it has been."""
    pauses, furthest = list(RETRY_PAUSES), 0
    while True:
        try:
            return attempt()
        except TransientFault as fault:
            if position() > furthest:
                pauses, furthest = list(RETRY_PAUSES), position()
            if not pauses:
                raise MiniclError(
                    f"Cannot download {url} after {len(RETRY_PAUSES) + 1} tries: {fault}. "
                    "Check the connection and any proxy, then run the same command again."
                ) from fault
            log.info("Trying %s again: %s", url, fault)
            time.sleep(max(pauses.pop(0), fault.pause))


def request(
    url: str,
    token: str | None,
    method: str = "GET",
    headers: dict[str, str] | None = None,
    follow: Callable[[Message], bool] = lambda headers: True,
) -> http.client.HTTPResponse:
    """One try. Returns a success, or the redirect at whose headers `follow` says to stop."""
    if token and not (token.isascii() and token.isprintable()):
        raise MiniclError("The access token holds characters that no token has. Copy it again.")
    opener, home, location = urllib.request.build_opener(KeepStatus), origin(url), url
    for _ in range(MAX_REDIRECTS + 1):
        if origin(location) != home:
            token = None
        sent = {
            "User-Agent": "minicl",
            **(headers or {}),
            **({"Authorization": f"Bearer {token}"} if token else {}),
        }
        with network_faults():
            response = opener.open(
                urllib.request.Request(location, headers=sent, method=method), timeout=timeout()
            )
        redirected = response.status in REDIRECT_STATUSES and "Location" in response.headers
        if response.status in (200, 206) or (redirected and not follow(response.headers)):
            return response
        response.close()
        status = f"HTTP {response.status} {response.reason}".strip()
        if response.status in TRANSIENT_STATUSES:
            raise TransientFault(status, asked_pause(response.headers))
        if not redirected:
            error = StatusError(
                f"Cannot download {url}: {status}. Check the address, and that you have access."
            )
            error.status, error.headers = response.status, response.headers
            raise error
        location = urljoin(location, response.headers["Location"])
    raise MiniclError(
        f"Cannot download {url}: more than {MAX_REDIRECTS} redirects. Check the address and any proxy."
    )


def asked_pause(headers: Message) -> str:
    """In seconds. The hub gives it as the `t` of `RateLimit`."""
    limit = re.search(r"\br=0\s*;\s*t=(\d+)", headers.get("RateLimit", ""))
    return headers.get("Retry-After", str(int(limit[1]) + 1) if limit else "")


def origin(url: str) -> tuple[str, str, int]:
    try:
        parts = urlsplit(url)
        if (
            parts.scheme in ("http", "https")
            and parts.hostname
            and url.isascii()
            and " " not in url
        ):
            return (
                parts.scheme,
                parts.hostname,
                parts.port or (443 if parts.scheme == "https" else 80),
            )
    except ValueError:
        pass
    raise MiniclError(
        f"Cannot download {url}: it is not a valid http:// or https:// address. Correct the address."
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
def network_faults() -> Iterator[None]:
    try:
        yield
    except (OSError, http.client.HTTPException) as error:
        cause = getattr(error, "reason", error)
        if isinstance(cause, ssl.SSLCertVerificationError):
            raise MiniclError(
                f"The server's certificate is not trusted: {cause}. "
                "Behind a proxy, set SSL_CERT_FILE to the file with its certificate."
            ) from error
        raise TransientFault(str(cause) or type(cause).__name__) from error
