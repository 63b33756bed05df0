"""Atomic writes, and JSON files with clear errors."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..messages import MiniclError

PARTIAL_SUFFIX = ".minicl-partial"


def sync(path: Path) -> None:
    if path.is_dir() and os.name == "nt":  # Windows cannot open a folder
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def atomic(path: Path, is_private: bool = False) -> Iterator[Path]:
    """Yield a scratch path, whose content then replaces `path` in one step."""
    partial = path.with_name(f"{path.name}.{os.getpid()}{PARTIAL_SUFFIX}")
    try:
        if (
            is_private or path.is_file()
        ):  # a private file stays private, also while it is being written
            partial.touch(0o600)
        yield partial
        sync(partial)
        if path.is_file():
            shutil.copymode(path, partial)
        os.replace(partial, path)
        sync(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def write_file(path: Path, content: str | bytes, is_private: bool = False) -> None:
    """With `is_private`, only its owner can read a new file. An old one keeps its permissions."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic(path, is_private) as partial:
            partial.write_bytes(content.encode() if isinstance(content, str) else content)
    except OSError as error:
        raise MiniclError(
            f"Cannot write {path}: {error.strerror}. Earlier files are intact."
        ) from error


def write_json(path: Path, value: Any, indent: int | None = 1) -> None:
    write_file(path, json.dumps(value, indent=indent, allow_nan=False) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object that a program wrote, such as a configuration or a manifest."""
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise MiniclError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise MiniclError(f"{path} is damaged: {error}. Restore it from a copy.") from error
    if not isinstance(value, dict):
        raise MiniclError(
            f"{path} is damaged: it should hold a JSON object. Restore it from a copy."
        )
    return value


def sha256(*paths: Path) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()


@contextmanager
def file_lock(path: Path, wait: bool) -> Iterator[None]:
    """Hold a lock, which ends even if the process is killed. It may raise `BlockingIOError`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        try:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            raise
        except (ImportError, OSError):  # Windows and some network file systems have no such locks
            pass
        yield
