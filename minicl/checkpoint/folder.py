"""A run's folder. `minicl.json` names every other file of the checkpoint, and replacing it commits the checkpoint.

Files in `state/` are named by the hash of their content, so writing a new one never harms an old one.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from ..messages import MiniclError
from ..utils.files import PARTIAL_SUFFIX, read_json, write_file, write_json
from .manifest import FORMAT, File

MANIFEST, LOCK, LOG = "minicl.json", "minicl.lock", "log.jsonl"
RESULTS, PREDICTIONS, REPORT = "results.json", "predictions.jsonl", "report.html"
OUTPUTS = (LOG, RESULTS, PREDICTIONS, REPORT)
STATE_FILE = re.compile(r"state/[a-z]+-([0-9a-f]{32})\.(?:safetensors|json)")


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def checksum_of(manifest: dict[str, Any]) -> str:
    content = {key: value for key, value in manifest.items() if key != "checksum"}
    return digest(json.dumps(content, sort_keys=True).encode())


def owns_outputs(manifest: dict[str, Any]) -> bool:
    """Whether the files with the names in `OUTPUTS` are minicl's."""
    return bool(manifest.get("run") or manifest.get("owns_outputs"))


class RunFolder:
    def __init__(self, path: "str | os.PathLike | RunFolder") -> None:
        self.path = Path(os.path.expanduser(path))
        if os.path.exists(self.path) and not self.path.is_dir():
            raise MiniclError(f"{self.path} is a file. A run needs a folder.")
        self.is_locked = False
        self.whole: set[File] = set()  # files that were read or written while locked

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def has_run(self) -> bool:
        return os.path.exists(self.path / MANIFEST)

    def read(self) -> dict[str, Any]:
        """The manifest as it is stored, in any format so far."""
        path = self.path / MANIFEST
        if not self.has_run:
            cause = (
                f"holds no run: it has no {MANIFEST}" if self.path.is_dir() else "does not exist"
            )
            raise MiniclError(
                f"{self.path} {cause}. Give a folder that train.py or Learner.save wrote."
            )
        manifest = read_json(path)
        if isinstance(manifest.get("format"), int) and manifest["format"] > FORMAT:
            raise MiniclError(
                f"{path} has format {manifest['format']}; this minicl reads up to {FORMAT}. Upgrade minicl."
            )
        if manifest.get("checksum") != checksum_of(manifest):
            raise MiniclError(
                f"{path} is damaged or was edited: its checksum is wrong. Restore it from a copy."
            )
        return manifest

    def read_if_whole(self) -> dict[str, Any]:
        with suppress(MiniclError):
            return self.read()
        return {}

    def commit(self, manifest: dict[str, Any], files: set[File], found: set[File]) -> str:
        """Replaces the manifest, and then removes what is no longer named. Returns the new checksum.

        `found` is what `state/` held before this checkpoint's files were written.
        """
        old = self.read_if_whole()
        # Files whose manifest was lost may be all that is left of another run.
        foreign = old.get("foreign", []) if old else sorted(found - files)
        new = manifest | {"format": FORMAT, "foreign": foreign}
        if owns_outputs(old) and not owns_outputs(new):
            self.write_manifest(new | {"owns_outputs": True})
            self.remove_outputs()
        checksum = self.write_manifest(new)
        with self.writing():
            for name in self.state_files() - files - set(foreign):
                (self.path / name).unlink(missing_ok=True)
                self.whole.discard(name)
            for path in [
                *self.path.glob(f"*{PARTIAL_SUFFIX}"),
                *self.path.glob(f"state/*{PARTIAL_SUFFIX}"),
            ]:
                path.unlink(missing_ok=True)
        return checksum

    def write_manifest(self, manifest: dict[str, Any]) -> str:
        checksum = checksum_of(manifest)
        write_json(self.path / MANIFEST, manifest | {"checksum": checksum})
        return checksum

    def state_files(self) -> set[File]:
        names = (f"state/{path.name}" for path in self.path.glob("state/*"))
        return set(filter(STATE_FILE.fullmatch, names))

    def holds(self, name: File) -> bool:
        if name not in self.whole:
            with suppress(MiniclError):
                self.get(name)
        return name in self.whole

    def put(self, name: File, content: bytes) -> None:
        write_file(self.path / name, content)
        self.whole.add(name)

    def get(self, name: File) -> bytes:
        path, match = self.path / name, STATE_FILE.fullmatch(name)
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
        self.whole.add(name)
        return content

    def check_usable(self) -> None:
        """For a run that will write its outputs here."""
        nearest = next(
            path for path in (self.path, *self.path.absolute().parents) if os.path.exists(path)
        )
        if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
            raise MiniclError(
                f"Cannot write {self.path}: {nearest} is not a folder that you may write in."
            )
        manifest = self.read_if_whole()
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
        try:
            yield
        except OSError as error:
            raise MiniclError(
                f"Cannot write in {self.path}: {error.strerror}. The last checkpoint is whole."
            ) from error

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The operating system releases the lock when the process ends, however it ends."""
        if self.is_locked:
            yield
            return
        with ExitStack() as stack:
            with self.writing():
                self.path.mkdir(parents=True, exist_ok=True)
                file = stack.enter_context(open(self.path / LOCK, "a"))
            with suppress(
                ImportError, OSError
            ):  # Windows and some network file systems have no such locks
                import fcntl

                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise MiniclError(
                        f"Another run is using {self.path}. Wait for it, or use another folder."
                    ) from None
            self.is_locked, self.whole = True, set()
            stack.callback(setattr, self, "is_locked", False)
            yield

    def append_log(self, record: dict[str, Any]) -> None:
        with self.writing(), open(self.path / LOG, "a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")

    def read_log(self) -> list[dict[str, Any]]:
        """Its whole lines. A crash may have torn the last."""
        records = []
        with suppress(FileNotFoundError), open(self.path / LOG, "rb") as file:
            for line in file:
                with suppress(ValueError):
                    if line.endswith(b"\n") and isinstance(record := json.loads(line), dict):
                        records.append(record)
        return records
