"""The published benchmark files: fetched once, checked against their hashes, and kept in the user's cache."""

import os
from functools import partial
from pathlib import Path

from ..hub import blob_hash
from ..hub.download import download
from ..messages import MiniclError
from ..utils.files import write_file
from .benchmarks import LABELS_FILE, ORDERS
from .published import BASE_URL, HASHES, OLORA_URL


def cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "minicl")
    return Path(os.path.expanduser(os.environ.get("MINICL_CACHE") or usual))


def is_intact(path: Path, expected: str) -> bool:
    return path.is_file() and blob_hash(path) == expected


def check_download(url: str, expected: str, path: Path) -> None:
    if not is_intact(path, expected):
        raise MiniclError(
            f"{url} is not the published file: its git blob hash is {blob_hash(path)}, not {expected}."
        )


def fetch_task(url: str, folder: Path, hashes: list[str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, expected in zip(("train.json", "test.json", LABELS_FILE), hashes):
        if not is_intact(folder / name, expected):
            download(
                f"{url}/{name}",
                folder / name,
                verify=partial(check_download, f"{url}/{name}", expected),
            )
    if not is_intact(folder / "dev.json", hashes[1]):
        write_file(folder / "dev.json", (folder / "test.json").read_bytes())


def fetch_order(order: str) -> Path:
    """A folder with the order's tasks. Only files that are absent or damaged are fetched."""
    if order not in ORDERS:
        raise MiniclError(f"Unknown order {order!r}. Choose from {', '.join(ORDERS)}.")
    if order.startswith("trace"):
        raise MiniclError(
            "TRACE is published on Google Drive. Download it, and give its folder as --data."
        )
    if order.startswith("olora"):
        benchmark, base, place, folder = (
            "olora",
            OLORA_URL,
            "CL_Benchmark",
            cache_folder() / "O-LoRA",
        )
    else:
        benchmark = "SuperNI" if order.startswith("superni") else "Long_Sequence"
        base, place, folder = (
            BASE_URL,
            f"CL_Benchmark/{benchmark}",
            cache_folder() / "CL_Benchmark" / benchmark,
        )
    url = f"{(os.environ.get('MINICL_DATA_URL') or base).rstrip('/')}/{place}"
    try:
        for task, *hashes in map(str.split, HASHES[benchmark].strip().splitlines()):
            if benchmark != "olora" or Path(task).name in ORDERS[order]:
                fetch_task(f"{url}/{task}", folder / task, hashes)
    except OSError as error:
        raise MiniclError(
            f"Cannot use {folder}: {error.strerror}. Set MINICL_CACHE to another folder."
        ) from error
    except MiniclError as error:
        raise MiniclError(
            f"{error} Give a copy of the benchmark as --data, or set MINICL_DATA_URL."
        ) from error
    return folder
