"""A run's folder on disk.

The manifest, `minicl.json`, lists every other file of the checkpoint, and replacing it commits the
checkpoint atomically. Files in `state/` are named by the hash of their content, so writing a new
one never damages an old one.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from ..core.messages import MiniclError
from ..core.utils.files import PARTIAL_SUFFIX, file_lock, read_json, write_file, write_json
from .manifest import FORMAT, File

MANIFEST, LOCK, LOG = "minicl.json", "minicl.lock", "log.jsonl"
RESULTS, PREDICTIONS, REPORT = "results.json", "predictions.jsonl", "report.html"
MISTAKES = "mistakes.html"
OUTPUTS = (LOG, RESULTS, PREDICTIONS, REPORT, MISTAKES)
STATE_FILE = re.compile(r"state/[a-z]+-([0-9a-f]{32})\.(?:safetensors|json)")


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def checksum_of(manifest: dict[str, Any]) -> str:
    content = {key: value for key, value in manifest.items() if key != "checksum"}
    return digest(json.dumps(content, sort_keys=True).encode())


def owns_outputs(manifest: dict[str, Any]) -> bool:
    """Return whether minicl wrote the folder's `OUTPUTS` files, and so may replace them."""
    return bool(manifest.get("run") or manifest.get("owns_outputs"))


class RunFolder:
    def __init__(self, path: "str | os.PathLike | RunFolder") -> None:
        self.path = Path(os.path.expanduser(path))
        if os.path.exists(self.path) and not self.path.is_dir():
            raise MiniclError(f"{self.path} is a file. A run needs a folder.")
        self.is_locked = False
        self.verified: set[File] = set()  # files checked or written since the lock was taken

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def has_run(self) -> bool:
        return os.path.exists(self.path / MANIFEST)

    def read(self) -> dict[str, Any]:
        """Return the manifest as stored, which may be in an older format."""
        path = self.path / MANIFEST
        if not self.has_run:
            cause = "does not exist"
            if self.path.is_dir():
                cause = f"holds no run: it has no {MANIFEST}"
            raise MiniclError(
                f"{self.path} {cause}. Give a folder that train.py or Learner.save wrote."
            )
        manifest = read_json(path)
        if isinstance(manifest.get("format"), int) and manifest["format"] > FORMAT:
            raise MiniclError(
                f"{path} has format {manifest['format']}; this minicl reads up to {FORMAT}. "
                "Upgrade minicl."
            )
        if manifest.get("checksum") != checksum_of(manifest):
            raise MiniclError(
                f"{path} is damaged or was edited: its checksum is wrong. Restore it from a copy."
            )
        return manifest

    def read_or_empty(self) -> dict[str, Any]:
        """Return the manifest, or an empty dict if it is missing or unreadable."""
        with suppress(MiniclError):
            return self.read()
        return {}

    def commit(self, manifest: dict[str, Any], files: set[File], found: set[File]) -> str:
        """Replace the manifest, then delete the files it no longer lists. Return its checksum.

        `files` are this checkpoint's files. `found` is what `state/` held before they were written.
        """
        old = self.read_or_empty()
        # Files without a manifest may be all that is left of another run, so they are kept.
        foreign = old.get("foreign", []) if old else sorted(found - files)
        new = manifest | {"format": FORMAT, "foreign": foreign}
        if owns_outputs(old) and not owns_outputs(new):
            self.write_manifest(new | {"owns_outputs": True})
            self.remove_outputs()
        checksum = self.write_manifest(new)
        with self.writing():
            for name in self.state_files() - files - set(foreign):
                (self.path / name).unlink(missing_ok=True)
                self.verified.discard(name)
            for folder in (self.path, self.path / "state"):
                for path in list(folder.glob(f"*{PARTIAL_SUFFIX}")):
                    path.unlink(missing_ok=True)
        return checksum

    def write_manifest(self, manifest: dict[str, Any]) -> str:
        checksum = checksum_of(manifest)
        # It is written at each checkpoint, and Python is several times slower with indentation.
        write_json(self.path / MANIFEST, manifest | {"checksum": checksum}, indent=None)
        return checksum

    def state_files(self) -> set[File]:
        names = (f"state/{path.name}" for path in self.path.glob("state/*"))
        return set(filter(STATE_FILE.fullmatch, names))

    def holds(self, name: File) -> bool:
        """Return whether the file exists and matches its hash."""
        if name not in self.verified:
            with suppress(MiniclError):
                self.get(name)
        return name in self.verified

    def put(self, name: File, content: bytes) -> None:
        (self.path / name).parent.mkdir(0o700, exist_ok=True)  # it holds rows of the data
        write_file(self.path / name, content)
        self.verified.add(name)

    def get(self, name: File) -> bytes:
        """Read a state file, and verify it against the hash in its name."""
        path = self.path / name
        match = STATE_FILE.fullmatch(name)
        try:
            content = path.read_bytes() if match else b""
        except OSError as error:
            raise MiniclError(
                f"Cannot read {path}: {error.strerror}. Restore it from a copy."
            ) from error
        if not match or digest(content) != match[1]:
            raise MiniclError(
                f"{path} is damaged: its content does not match its hash. Restore it from a copy."
            )
        self.verified.add(name)
        return content

    def check_usable(self) -> None:
        """Raise unless a run can write its outputs here without overwriting the user's files."""
        ancestors = (self.path, *self.path.absolute().parents)
        nearest = next(filter(os.path.exists, ancestors))
        if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
            raise MiniclError(
                f"Cannot write {self.path}: {nearest} is not a folder that you may write in."
            )
        manifest = self.read_or_empty()
        if owns_outputs(manifest) or (self.has_run and not manifest):
            return
        for name in OUTPUTS:
            if os.path.lexists(self.path / name):
                cause = "that minicl did not write" if self.has_run else f"but no {MANIFEST}"
                raise MiniclError(
                    f"{self.path} has a {name} {cause}. Move that away, or use another folder."
                )

    def remove_outputs(self, names: tuple[str, ...] = OUTPUTS) -> None:
        with self.writing():
            for name in names:
                (self.path / name).unlink(missing_ok=True)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Turn an `OSError` into a `MiniclError`."""
        try:
            yield
        except OSError as error:
            raise MiniclError(
                f"Cannot write in {self.path}: {error.strerror}. The last checkpoint is intact."
            ) from error

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Lock the folder. The operating system releases the lock even if the process is killed."""
        if self.is_locked:
            yield
            return
        with ExitStack() as stack:
            with self.writing():
                try:
                    stack.enter_context(file_lock(self.path / LOCK, wait=False))
                except BlockingIOError:
                    raise MiniclError(
                        f"Another run is using {self.path}. Wait for it, or use another folder."
                    ) from None
            self.is_locked = True
            self.verified = set()
            stack.callback(setattr, self, "is_locked", False)
            yield

    def append_log(self, record: dict[str, Any]) -> None:
        with self.writing(), open(self.path / LOG, "a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")

    def read_log(self) -> list[dict[str, Any]]:
        """Return the log's complete records. A crash may have truncated the last line."""
        records = []
        with suppress(FileNotFoundError), open(self.path / LOG, "rb") as file:
            for line in file:
                if not line.endswith(b"\n"):
                    continue
                with suppress(ValueError):
                    record = json.loads(line)
                    if isinstance(record, dict):
                        records.append(record)
        return records
