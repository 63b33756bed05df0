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

from safetensors.torch import load, save
from torch import Tensor

from ..messages import MiniclError
from ..utils.files import PARTIAL_SUFFIX, read_json, sync, write_file, write_json

FORMAT = 1
MANIFEST, LOCK, LOG = "minicl.json", "minicl.lock", "log.jsonl"
RESULTS, PREDICTIONS, REPORT = "results.json", "predictions.jsonl", "report.html"
OUTPUTS = (LOG, RESULTS, PREDICTIONS, REPORT)
STATE_FILE = re.compile(r"state/[a-z]+-([0-9a-f]{32})\.(?:safetensors|json)")
Manifest = dict[str, Any]


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


class RunFolder:
    def __init__(self, path: str | os.PathLike) -> None:
        self.path = Path(os.path.expanduser(path))
        if os.path.exists(self.path) and not self.path.is_dir():
            raise MiniclError(f"{self.path} is a file. A run needs a folder.")

    @property
    def has_run(self) -> bool:
        return os.path.exists(self.path / MANIFEST)

    def read(self) -> Manifest:
        path = self.path / MANIFEST
        if not self.has_run:
            cause = f"holds no run: it has no {MANIFEST}" if self.path.is_dir() else "does not exist"
            raise MiniclError(f"{self.path} {cause}. Give a folder that train.py or Learner.save wrote.")
        manifest = read_json(path)
        if isinstance(manifest.get("format"), int) and manifest["format"] != FORMAT:
            raise MiniclError(f"{path} has format {manifest['format']}; this minicl reads {FORMAT}. Upgrade minicl.")
        if manifest.pop("checksum", None) != digest(json.dumps(manifest, sort_keys=True).encode()):
            raise MiniclError(f"{path} is damaged or was edited: its checksum is wrong. Restore it from a copy.")
        return manifest

    def commit(self, manifest: Manifest) -> None:
        manifest = manifest | {"format": FORMAT}
        text = json.dumps(manifest, sort_keys=True)
        write_json(self.path / MANIFEST, manifest | {"checksum": digest(text.encode())})
        self._remove_state(keep=text)

    def put_tensors(self, role: str, tensors: dict[str, Tensor]) -> str:
        return self._put(role, save(tensors), "safetensors")

    def put_json(self, role: str, value: Any) -> str:
        return self._put(role, json.dumps(value).encode(), "json")

    def get_tensors(self, name: str) -> dict[str, Tensor]:
        return load(self._get(name))

    def get_json(self, name: str) -> Any:
        return json.loads(self._get(name))

    def verify(self, manifest: Manifest) -> None:
        for name in {match[0] for match in STATE_FILE.finditer(json.dumps(manifest))}:
            self._get(name)

    def _put(self, role: str, content: bytes, suffix: str) -> str:
        name = f"state/{role}-{digest(content)}.{suffix}"
        path = self.path / name
        if not path.is_file() or path.read_bytes() != content:
            write_file(path, content)
        return name

    def _get(self, name: str) -> bytes:
        path, match = self.path / name, STATE_FILE.fullmatch(name)
        try:
            content = path.read_bytes() if match else b""
        except OSError as error:
            raise MiniclError(f"Cannot read {path}: {error.strerror}. Restore it from a copy.") from error
        if not match or digest(content) != match[1]:
            raise MiniclError(f"{path} is damaged: its content does not match its hash. Restore it from a copy.")
        return content

    def _remove_state(self, keep: str = "") -> None:
        for path in [*self.path.glob("state/*"), *self.path.glob(f"*{PARTIAL_SUFFIX}")]:
            name = path.relative_to(self.path).as_posix()
            if name.endswith(PARTIAL_SUFFIX) or (STATE_FILE.fullmatch(name) and name not in keep):
                path.unlink(missing_ok=True)

    def check_usable(self) -> None:
        nearest = next(path for path in (self.path, *self.path.absolute().parents) if os.path.exists(path))
        if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
            raise MiniclError(f"Cannot write {self.path}: {nearest} is not a folder that you may write in.")
        for name in OUTPUTS:  # without a manifest, a file with the name of one of ours is someone else's
            if not self.has_run and os.path.lexists(self.path / name):
                raise MiniclError(f"{self.path} has a {name} but no {MANIFEST}. Move that away, or use another folder.")

    def remove_outputs(self) -> None:
        for name in OUTPUTS:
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
        with ExitStack() as stack:
            with self.writing():
                self.path.mkdir(parents=True, exist_ok=True)
                file = stack.enter_context(open(self.path / LOCK, "a"))
            with suppress(ImportError, OSError):  # Windows and some network file systems have no such locks
                import fcntl

                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise MiniclError(
                        f"Another run is using {self.path}. Wait for it, or use another folder."
                    ) from None
            yield

    def append_log(self, record: dict[str, Any]) -> None:
        with self.writing(), open(self.path / LOG, "a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")

    def sync_log(self) -> int:
        """Returns its number of lines."""
        if not (self.path / LOG).exists():
            return 0
        with self.writing():
            sync(self.path / LOG)
            return (self.path / LOG).read_bytes().count(b"\n")

    def cut_log(self, lines: int | None) -> int:
        """Keeps that many lines, or all whole ones. Returns how many there are now."""
        with self.writing(), open(self.path / LOG, "a+b") as file:
            file.seek(0)
            kept = [line for line in file.readlines()[:lines] if line.endswith(b"\n")]
            file.truncate(sum(map(len, kept)))
            return len(kept)
