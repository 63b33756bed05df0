"""Hash a model's files. The weights' hash is remembered, since reading them all is slow."""

import hashlib
import os
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..core.messages import MiniclError
from ..core.models.loading import ModelFiles
from ..core.network import Network
from ..core.utils.files import sha256, write_file

SMALL_FILES = ("config.json", "spiece.model", "tokenizer.model", "tokenizer.json")
FEWEST_BYTES = 1 << 24  # less is hashed in a few milliseconds
# File systems round their timestamps, so a file that is younger could change again unnoticed.
SETTLED_NANOSECONDS = 2 * 10**9
# Keys of config.json that change no answer, or whose effect other traits show.
NO_TRAIT = re.compile("dropout|rope|rotary|position|tie_word|feed_forward_proj")
PROBE = "The café's 12,345 cats don't\n  sit (on) MATS. Привет, 世界!"


def user_cache() -> Path:
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"))


def blob_hash(path: Path) -> str:
    """Returns the git object id of a file's content."""
    digest = hashlib.sha1(b"blob %d\0" % path.stat().st_size)
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: digest).hexdigest()


def identity(paths: Sequence[Path]) -> list[tuple[str, int, int, int, int]]:
    """Returns what changes when a file does. Unlike `mtime`, `ctime` cannot be set back."""
    stats = {str(path.absolute()): path.stat() for path in paths}
    return [(name, x.st_ino, x.st_size, x.st_mtime_ns, x.st_ctime_ns) for name, x in stats.items()]


def remembered_sha256(paths: Sequence[Path]) -> str:
    """Returns `sha256(*paths)`. Without a usable cache folder, it is computed every time."""
    files = identity(paths)
    name = hashlib.sha256(ascii(files).encode()).hexdigest()
    entry = user_cache() / "minicl" / "hashes" / name
    with suppress(OSError, ValueError):
        if re.fullmatch("[0-9a-f]{64}", digest := entry.read_text()):
            return digest

    is_large = sum(size for _, _, size, _, _ in files) >= FEWEST_BYTES
    is_settled = all(time.time_ns() - ctime > SETTLED_NANOSECONDS for *_, ctime in files)
    digest = sha256(*paths)
    if is_large and is_settled and identity(paths) == files:
        with suppress(MiniclError):
            write_file(entry, digest)
    return digest


def fingerprints_of(files: ModelFiles) -> tuple[str, dict[str, str]]:
    """Returns the hash of the weights, and that of each configuration and tokenizer file.

    Call this when loading, since the files may have been replaced by the time of a save.
    """
    small = [files.folder / name for name in SMALL_FILES]
    others = {path.name: sha256(path) for path in small if path.is_file()}
    return remembered_sha256(files.paths), others


def traits_of(network: Network) -> dict[str, str]:
    """Returns what the configuration and the tokenizer mean, however their files are written."""
    backbone: Any = network.backbone
    tokenizer, config = network.tokenizer, asdict(backbone.parsed_config)
    traits = {name: str(value) for name, value in config.items() if not NO_TRAIT.search(name)}
    ropes = dict.fromkeys(getattr(backbone, "ropes", ()))
    traits["RoPE"] = " ".join(f"{x.scale * float(x.frequencies.mean()):.4g}" for x in ropes)
    sample = tokenizer.decode(range(0, tokenizer.size, 1 + tokenizer.size // 2000))
    words = sample, tokenizer.encode(PROBE), tokenizer.size, network.vocabulary.before
    return traits | {"tokenizer": hashlib.sha256(ascii(words).encode()).hexdigest()[:16]}
