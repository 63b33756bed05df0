"""From a folder or a Hugging Face id to a local folder, through the cache that other Hugging Face tools use."""

import hashlib
import os
import re
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from email.message import Message
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from ..messages import MiniclError
from ..utils.files import PARTIAL_SUFFIX, atomic, read_json, sha256, write_file
from .download import StatusError, download, request, retrying

SETTINGS_FILES = (
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
)
CHAT_TEMPLATE = "chat_template.jinja"
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
REPO_ID = re.compile(r"(?!.*(--|\.\.))(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
COMMIT = re.compile(r"[0-9a-f]{40}")
NO_CONFIG = "has no config.json. Give the folder that holds the model's own files."
NOT_MODELS = {
    "adapter_config.json": "is a PEFT adapter, not a model. Give its base model, or merge the two with peft first.",
    "minicl.json": "is a minicl run, not a model. Teach it more with --out and --add, or use eval.py --merge.",
}
Check = Callable[[dict, str], None]


def resolve_model(
    id_or_folder: str | os.PathLike,
    *,
    weights: bool = True,
    revision: str | None = None,
    check: Check = lambda config, name: None,
) -> Path:
    """A folder with the model's configuration, its tokenizer and, if `weights`, its safetensors.

    `check` may refuse a configuration before anything else is downloaded.
    """
    name = os.fspath(id_or_folder)
    folder = Path(os.path.expanduser(name))
    if name and os.path.isdir(folder):
        if not (folder / "config.json").is_file():
            what = next(
                (text for file, text in NOT_MODELS.items() if (folder / file).is_file()), NO_CONFIG
            )
            raise MiniclError(f"{folder} {what}")
        if weights and (
            missing := [file.name for file in weight_files(folder) if not file.is_file()]
        ):
            raise MiniclError(
                f"{folder} lacks {', '.join(missing)}, which {INDEX} lists. Copy the whole model again."
            )
        return folder
    if os.path.isfile(folder):
        raise MiniclError(f"{name} is a file. Give the folder that holds the model's files.")
    if not isinstance(id_or_folder, str) or not REPO_ID.fullmatch(name):
        raise MiniclError(
            f"There is no folder {name!r}. Give a model's folder, or an id such as google/flan-t5-small."
        )
    try:
        return Repository(name, revision, check).complete(weights)
    except OSError as error:
        raise MiniclError(
            f"Cannot use the cache {cache_folder()}: {error}. Set HF_HOME to another folder."
        ) from error


def revision_of(folder: Path) -> str | None:
    """The commit that a folder in the cache holds."""
    return (
        folder.name if folder.parent.name == "snapshots" and COMMIT.fullmatch(folder.name) else None
    )


def weight_files(folder: Path, source: str | None = None) -> list[Path]:
    """The single safetensors file of a model folder, or the shards that its index lists."""
    if (folder / WEIGHTS).is_file():
        return [folder / WEIGHTS]
    if not (folder / INDEX).is_file():
        raise MiniclError(
            f"{source or folder} has no {WEIGHTS} or {INDEX}. Only safetensors are read: choose a release "
            "that has them, or load the model with transformers and call save_pretrained."
        )
    shards = read_json(folder / INDEX).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise MiniclError(
            f"{folder / INDEX} is damaged: it has no weight_map. Restore it from a copy."
        )
    for shard in shards.values():
        if not isinstance(shard, str) or not re.fullmatch(r"[^/\\:\x00]+\.safetensors", shard):
            raise MiniclError(
                f"{folder / INDEX} lists {shard!r}, which is not a safetensors file in the same folder. "
                "Mend the index or choose another model."
            )
    return [folder / shard for shard in sorted(set(shards.values()))]


def blob_hash(path: Path) -> str:
    """The id that git gives to a file's content."""
    digest = hashlib.sha1(b"blob %d\0" % path.stat().st_size)
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def setting(*names: str) -> str:
    return next((value for name in names if (value := os.environ.get(name, "").strip())), "")


def expand(path: str | Path) -> Path:
    return Path(os.path.expandvars(os.path.expanduser(path)))


def home_folder() -> Path:
    return expand(
        setting("HF_HOME") or Path(setting("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    )


def cache_folder() -> Path:
    return expand(setting("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE") or home_folder() / "hub")


def is_set(*names: str) -> bool:
    return setting(*names).lower() in ("1", "true", "yes", "on")


def is_offline() -> bool:
    return is_set("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE")


def access_token() -> str | None:
    if is_set("HF_HUB_DISABLE_IMPLICIT_TOKEN"):
        return None
    with suppress(OSError, UnicodeError):
        file = expand(setting("HF_TOKEN_PATH") or home_folder() / "token")
        return (
            setting("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")
            or file.read_text(encoding="utf-8").strip()
            or None
        )
    return None


class RemoteFile(NamedTuple):
    url: str
    commit: str
    etag: str
    size: int | None

    def verify(self, path: Path) -> None:
        size = path.stat().st_size
        if self.size is not None and size != self.size:
            raise MiniclError(
                f"{self.url} came with {size:,} bytes, not {self.size:,}. Check any proxy and try again."
            )
        if re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", self.etag):
            # Large files go by their SHA-256, small ones by their git object id.
            digest = sha256(path) if len(self.etag) == 64 else blob_hash(path)
            if digest != self.etag:
                raise MiniclError(
                    f"{self.url} came damaged: its hash is wrong. Check any proxy and try again."
                )


class Repository:
    """One model in the cache. It stays at the commit of its first file, so that its files belong together."""

    def __init__(
        self, name: str, revision: str | None = None, check: Check = lambda config, name: None
    ) -> None:
        self.name, self.check, self.token = name, check, access_token()
        self.refusal = ""  # what the hub said of the token
        self.endpoint = (setting("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
        self.root = cache_folder() / f"models--{name.replace('/', '--')}"
        ref = self.root / "refs" / "main"
        commit = revision or (ref.read_text(errors="replace").strip() if ref.is_file() else "")
        self.revision = commit if COMMIT.fullmatch(commit) else "main"

    @property
    def snapshot(self) -> Path:
        return self.root / "snapshots" / self.revision

    def complete(self, weights: bool) -> Path:
        if not self.fetch("config.json") and self.fetch("adapter_config.json"):
            raise MiniclError(f"{self.name} {NOT_MODELS['adapter_config.json']}")
        self.require("config.json")
        config = read_json(self.snapshot / "config.json")
        self.check(config, self.name)
        vocabularies = (
            "tokenizer.json",
            "spiece.model" if config.get("model_type") == "t5" else "tokenizer.model",
        )
        has_tokenizer = self.has(vocabularies[1]) or (
            self.has(vocabularies[0])
            and (is_offline() or b'"ByteLevel"' in (self.snapshot / vocabularies[0]).read_bytes())
        )
        has_weights = self.has(WEIGHTS) or (
            self.has(INDEX) and all(file.is_file() for file in weight_files(self.snapshot))
        )
        if has_tokenizer and (has_weights or not weights):
            return self.snapshot
        # Optional files come first: a run that stops half way must not leave a snapshot that looks complete.
        for file in (*SETTINGS_FILES, CHAT_TEMPLATE):
            if not is_offline():
                self.fetch(file)
        if not has_tokenizer and not [file for file in vocabularies if self.fetch(file)]:
            raise MiniclError(
                f"{self.name} has no {' or '.join(vocabularies)}. Choose a model with a tokenizer."
            )
        if weights:
            if not self.has(INDEX) and not self.fetch(WEIGHTS):
                self.fetch(INDEX)
            for shard in weight_files(self.snapshot, self.name):
                self.require(shard.name)
        return self.snapshot

    def has(self, file: str) -> bool:
        return (self.snapshot / file).is_file()

    def require(self, file: str) -> None:
        if not self.fetch(file):
            raise MiniclError(
                f"{self.name} has no {file} at {self.endpoint}. Choose a complete model."
            )

    def fetch(self, file: str) -> bool:
        """Brings `file` into the snapshot. False if the repository has no such file."""
        if self.has(file):
            return True
        if (self.root / ".no_exist" / self.revision / file).is_file():
            return False
        if is_offline():
            raise MiniclError(
                f"{self.name} is not a folder, its {file} is not in the cache {cache_folder()}, and HF_HUB_OFFLINE "
                "is set. Unset it for one run, or give a folder with the model."
            )
        try:
            remote = self.describe(file)
            if self.revision == "main":
                self.revision = remote.commit
                write_file(self.root / "refs" / "main", remote.commit)
            blob = self.root / "blobs" / remote.etag
            with locked(self.root.parent / ".locks" / self.root.name / f"{remote.etag}.lock"):
                if not blob.is_file() or remote.size not in (None, blob.stat().st_size):
                    remove_abandoned_parts(blob)
                    download(self.url(file), blob, token=self.token, verify=remote.verify)
                link(blob, self.snapshot / file)
        except StatusError as error:
            code = error.headers.get("X-Error-Code", "")
            if (
                error.status == 401 and self.token
            ):  # a public model needs no token, and an expired one is refused
                self.token, self.refusal = None, error.headers.get("X-Error-Message", "")
                return self.fetch(file)
            if code == "EntryNotFound" and self.revision != "main":
                write_file(self.root / ".no_exist" / self.revision / file, "")
            # A mirror's bare 404 is not recorded, as it may only mean "not here yet".
            if code == "EntryNotFound" or (
                error.status == 404 and not code and self.has("config.json")
            ):
                return False
            raise MiniclError(self.explain(error, code)) from error
        return True

    def url(self, file: str) -> str:
        return f"{self.endpoint}/{self.name}/resolve/{self.revision}/{quote(file)}"

    def describe(self, file: str) -> RemoteFile:
        url, hops = self.url(file), []

        def follow(
            headers: Message,
        ) -> bool:  # the hub describes a file in its redirect; the CDN's etag is not a hash
            hops.append(headers)
            return "X-Linked-Etag" not in headers

        with retrying(url, lambda: request(url, self.token, "HEAD", follow=follow)) as response:
            headers = response.headers
            size = headers.get("X-Linked-Size") or (
                headers.get("Content-Length", "") if response.status == 200 else ""
            )
        etag = (
            (headers.get("X-Linked-Etag") or headers.get("ETag", "")).removeprefix("W/").strip('"')
        )
        commits = [hop["X-Repo-Commit"] for hop in (*hops, headers) if "X-Repo-Commit" in hop]
        commit = commits[0] if commits else self.revision
        if not COMMIT.fullmatch(commit) or not re.fullmatch(
            r"[\w-]{1,128}", etag
        ):  # both become file names
            raise MiniclError(
                f"{url} came without a valid commit and etag. Check HF_ENDPOINT and any proxy."
            )
        return RemoteFile(url, commit, etag, int(size) if size.isdecimal() else None)

    def explain(self, error: StatusError, code: str) -> str:
        token = (
            "check that HF_TOKEN is valid and has access"
            if access_token()
            else "set HF_TOKEN to your access token"
        )
        if said := self.refusal or error.headers.get("X-Error-Message"):
            token += f" (the hub says: {said:.200})"
        if code == "GatedRepo":
            return f"{self.name} is gated. Accept its licence at {self.endpoint}/{self.name}, and {token}."
        if code == "RevisionNotFound" and self.revision != "main":
            return f"{self.name} no longer has the cached commit {self.revision}. Delete {self.root} and try again."
        if error.status in (401, 403, 404):
            return (
                f"{self.name} is not a folder, and was not found at {self.endpoint} (HTTP {error.status}). "
                f"Check the spelling. If the model is private or gated, {token}."
            )
        return str(error)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Spares a second process the same download. Atomic writes keep the cache whole where locks do not work."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        if sys.platform != "win32":
            import fcntl

            with suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_EX)
        yield


def remove_abandoned_parts(blob: Path) -> None:
    """A killed process leaves gigabytes behind. A part that has not grown for an hour has no writer."""
    for part in blob.parent.glob(f"{blob.name}.*{PARTIAL_SUFFIX}"):
        with suppress(OSError):
            if time.time() - part.stat().st_mtime > 3600:
                part.unlink()


def link(blob: Path, entry: Path) -> None:
    entry.parent.mkdir(parents=True, exist_ok=True)
    if entry.is_file():
        return
    try:
        entry.symlink_to(os.path.relpath(blob, entry.parent))
    except OSError:  # a file system without links, or a dead link in the way
        if not entry.is_file():
            with atomic(entry) as partial:
                try:
                    os.link(blob, partial)  # a second name for the same bytes
                except OSError:
                    shutil.move(blob, partial)
