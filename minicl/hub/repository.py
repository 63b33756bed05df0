"""Resolve a folder or a Hugging Face id to a local folder.

Downloads go to the same cache, in the same layout, as those of other Hugging Face tools.
"""

import hashlib
import os
import re
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from email.message import Message
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from ..core.messages import MiniclError
from ..core.models.folder import INDEX, NOT_MODELS, WEIGHTS, check_local_folder, weight_files
from ..core.tokenizers.loading import refuse_byt5
from ..core.tokenizers.sentence_piece import T5_TYPES
from ..core.utils.files import PARTIAL_SUFFIX, atomic, file_lock, read_json, sha256, write_file
from .download import StatusError, download, request, with_retries

SETTINGS_FILES = (
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
)
CHAT_TEMPLATE = "chat_template.jinja"
REPO_ID = re.compile(r"(?!.*(--|\.\.))(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
COMMIT = re.compile(r"[0-9a-f]{40}")
Check = Callable[[dict, str], None]


def resolve_model(
    id_or_folder: str | os.PathLike,
    *,
    weights: bool = True,
    revision: str | None = None,
    check: Check = lambda config, name: None,
) -> Path:
    """Returns a folder with the model's configuration, tokenizer and, if `weights`, safetensors.

    `check` may reject the configuration before anything else is downloaded.
    """
    name = os.fspath(id_or_folder)
    folder = Path(os.path.expanduser(name))
    if name and os.path.isdir(folder):
        check_local_folder(folder, weights)
        return folder
    if os.path.isfile(folder):
        raise MiniclError(f"{name} is a file. Give the folder that holds the model's files.")
    if not isinstance(id_or_folder, str) or not REPO_ID.fullmatch(name):
        raise MiniclError(
            f"There is no folder {name!r}. "
            "Give a model's folder, or an id such as google/flan-t5-small."
        )
    try:
        return Repository(name, revision, check).fetch_snapshot(weights)
    except OSError as error:
        raise MiniclError(
            f"Cannot use the cache {cache_folder()}: {error}. Set HF_HOME to another folder."
        ) from error


def revision_of(folder: Path) -> str | None:
    """Returns the commit of a snapshot in the cache, or None for any other folder."""
    if folder.parent.name == "snapshots" and COMMIT.fullmatch(folder.name):
        return folder.name
    return None


def blob_hash(path: Path) -> str:
    """Returns the git object id of a file's content."""
    digest = hashlib.sha1(b"blob %d\0" % path.stat().st_size)
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: digest).hexdigest()


def getenv(*names: str) -> str:
    """Returns the first non-empty value among these environment variables, or an empty string."""
    for name in names:
        if value := os.environ.get(name, "").strip():
            return value
    return ""


def env_flag(*names: str) -> bool:
    return getenv(*names).lower() in ("1", "true", "yes", "on")


def expand(path: str | Path) -> Path:
    return Path(os.path.expandvars(os.path.expanduser(path)))


def user_cache() -> Path:
    return Path(getenv("XDG_CACHE_HOME") or "~/.cache")


def home_folder() -> Path:
    default = user_cache() / "huggingface"
    return expand(getenv("HF_HOME") or default)


def cache_folder() -> Path:
    return expand(getenv("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE") or home_folder() / "hub")


def is_offline() -> bool:
    return env_flag("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE")


def access_token() -> str | None:
    if env_flag("HF_HUB_DISABLE_IMPLICIT_TOKEN"):
        return None
    if token := getenv("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
        return token
    try:
        file = expand(getenv("HF_TOKEN_PATH") or home_folder() / "token")
        return file.read_text(encoding="utf-8").strip() or None
    except (OSError, UnicodeError):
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
                f"{self.url} came with {size:,} bytes, not {self.size:,}. "
                "Check any proxy and try again."
            )
        if re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", self.etag):
            # The ETag of a large file is its SHA-256, and that of a small one its git object id.
            digest = sha256(path) if len(self.etag) == 64 else blob_hash(path)
            if digest != self.etag:
                raise MiniclError(
                    f"{self.url} came damaged: its hash is wrong. Check any proxy and try again."
                )


class Repository:
    """One model in the cache.

    It is pinned to the commit of the first file that is fetched, so that all its files match.
    """

    def __init__(
        self, name: str, revision: str | None = None, check: Check = lambda config, name: None
    ) -> None:
        self.name = name
        self.check = check
        self.token = access_token()
        self.token_error = ""  # the Hub's message, if it rejected the token
        self.endpoint = (getenv("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
        self.root = cache_folder() / f"models--{name.replace('/', '--')}"
        ref = self.root / "refs" / "main"
        commit = revision or ""
        if not commit and ref.is_file():
            commit = ref.read_text(errors="replace").strip()
        self.revision = commit if COMMIT.fullmatch(commit) else "main"

    @property
    def snapshot(self) -> Path:
        return self.root / "snapshots" / self.revision

    def fetch_snapshot(self, weights: bool) -> Path:
        """Downloads whichever of the model's files are missing, and returns their folder."""
        if not self.fetch("config.json") and self.fetch("adapter_config.json"):
            raise MiniclError(f"{self.name} {NOT_MODELS['adapter_config.json']}")
        self.require("config.json")
        config = read_json(self.snapshot / "config.json")
        self.check(config, self.name)

        sentencepiece = (
            "spiece.model" if config.get("model_type") in T5_TYPES else "tokenizer.model"
        )
        has_tokenizer = self.has_tokenizer(sentencepiece)
        has_weights = self.has_weights()
        if has_tokenizer and (has_weights or not weights):
            return self.snapshot

        # Optional files come first, so that an interrupted download never looks complete.
        if not is_offline():
            for file in (*SETTINGS_FILES, CHAT_TEMPLATE):
                self.fetch(file)
        if not has_tokenizer:
            found_json = self.fetch("tokenizer.json")
            found_model = self.fetch(sentencepiece)
            if not (found_json or found_model):
                refuse_byt5(self.snapshot, self.name)
                raise MiniclError(
                    f"{self.name} has no tokenizer.json or {sentencepiece}. "
                    "Choose a model with a tokenizer."
                )
        if weights:
            if not self.has(INDEX) and not self.fetch(WEIGHTS):
                self.fetch(INDEX)
            for shard in weight_files(self.snapshot, self.name):
                self.require(shard.name)
        return self.snapshot

    def has_tokenizer(self, sentencepiece: str) -> bool:
        if self.has(sentencepiece):
            return True
        if not self.has("tokenizer.json"):
            return False
        # Unless the tokenizer is byte-level, the Hub may also have a SentencePiece model for it.
        return is_offline() or b'"ByteLevel"' in (self.snapshot / "tokenizer.json").read_bytes()

    def has_weights(self) -> bool:
        if self.has(WEIGHTS):
            return True
        return self.has(INDEX) and all(path.is_file() for path in weight_files(self.snapshot))

    def has(self, file: str) -> bool:
        return (self.snapshot / file).is_file()

    def require(self, file: str) -> None:
        if not self.fetch(file):
            raise MiniclError(
                f"{self.name} has no {file} at {self.endpoint}. Choose a complete model."
            )

    def fetch(self, file: str) -> bool:
        """Adds `file` to the snapshot. Returns False if the repository has no such file."""
        if self.has(file):
            return True
        if (self.root / ".no_exist" / self.revision / file).is_file():
            return False
        if is_offline():
            raise MiniclError(
                f"{self.name} is not a folder, its {file} is not in the cache {cache_folder()}, "
                "and HF_HUB_OFFLINE is set. Unset it for one run, or give a folder with the model."
            )
        try:
            remote = self.metadata(file)
            if self.revision == "main":
                self.revision = remote.commit
                write_file(self.root / "refs" / "main", remote.commit)
            blob = self.root / "blobs" / remote.etag
            lock = self.root.parent / ".locks" / self.root.name / f"{remote.etag}.lock"
            with file_lock(lock, wait=True):
                if not blob.is_file() or remote.size not in (None, blob.stat().st_size):
                    remove_abandoned_parts(blob)
                    download(self.url(file), blob, token=self.token, verify=remote.verify)
                link(blob, self.snapshot / file)
        except StatusError as error:
            code = error.headers.get("X-Error-Code", "")
            if error.status == 401 and self.token:
                # An expired token is rejected even for a public model, so retry without it.
                self.token = None
                self.token_error = error.headers.get("X-Error-Message", "")
                return self.fetch(file)
            if code == "EntryNotFound":
                if self.revision != "main":
                    write_file(self.root / ".no_exist" / self.revision / file, "")
                return False
            if error.status == 404 and not code and self.has("config.json"):
                return False  # not recorded, since a mirror may get the file later
            raise MiniclError(self.explain(error, code)) from error
        return True

    def url(self, file: str) -> str:
        return f"{self.endpoint}/{self.name}/resolve/{self.revision}/{quote(file)}"

    def metadata(self, file: str) -> RemoteFile:
        """Asks the Hub for the commit, ETag and size of `file`."""
        url = self.url(file)
        redirects = []

        def follow(headers: Message) -> bool:
            # The Hub describes a large file in its redirect. The CDN's own ETag is not a hash.
            redirects.append(headers)
            return "X-Linked-Etag" not in headers

        with with_retries(url, lambda: request(url, self.token, "HEAD", follow=follow)) as response:
            headers = response.headers
            size = headers.get("X-Linked-Size", "")
            if not size and response.status == 200:
                size = headers.get("Content-Length", "")
        etag = headers.get("X-Linked-Etag") or headers.get("ETag", "")
        etag = etag.removeprefix("W/").strip('"')
        commits = [hop["X-Repo-Commit"] for hop in (*redirects, headers) if "X-Repo-Commit" in hop]
        commit = commits[0] if commits else self.revision
        # Both become file names, so they must be safe.
        if not COMMIT.fullmatch(commit) or not re.fullmatch(r"[\w-]{1,128}", etag):
            raise MiniclError(
                f"{url} came without a valid commit and etag. Check HF_ENDPOINT and any proxy."
            )
        return RemoteFile(url, commit, etag, int(size) if size.isdecimal() else None)

    def explain(self, error: StatusError, code: str) -> str:
        """Returns the error message for an HTTP error with the Hub's error code `code`."""
        if access_token():
            advice = "check that HF_TOKEN is valid and has access"
        else:
            advice = "set HF_TOKEN to your access token"
        hub_message = self.token_error or error.headers.get("X-Error-Message")
        if hub_message:
            advice += f" (the hub says: {hub_message:.200})"
        if code == "GatedRepo":
            return (
                f"{self.name} is gated. Accept its licence at {self.endpoint}/{self.name}, "
                f"and {advice}."
            )
        if code == "RevisionNotFound" and self.revision != "main":
            return (
                f"{self.name} no longer has the cached commit {self.revision}. "
                f"Delete {self.root} and try again."
            )
        if error.status in (401, 403, 404):
            return (
                f"{self.name} is not a folder, and was not found at {self.endpoint} "
                f"(HTTP {error.status}). Check the spelling. "
                f"If the model is private or gated, {advice}."
            )
        return str(error)


def remove_abandoned_parts(blob: Path) -> None:
    """Deletes partial downloads that have not changed for an hour, as killed processes leave."""
    for part in blob.parent.glob(f"{blob.name}.*{PARTIAL_SUFFIX}"):
        with suppress(OSError):
            if time.time() - part.stat().st_mtime > 3600:
                part.unlink()


def link(blob: Path, entry: Path) -> None:
    """Puts `blob` at `entry` as a symbolic link, or else as a hard link, or else by moving it."""
    entry.parent.mkdir(parents=True, exist_ok=True)
    if entry.is_file():
        return
    try:
        entry.symlink_to(os.path.relpath(blob, entry.parent))
    except OSError:  # the file system has no symbolic links, or a broken one is in the way
        if not entry.is_file():
            with atomic(entry) as partial:
                try:
                    os.link(blob, partial)
                except OSError:
                    shutil.move(blob, partial)
