"""Download the published benchmark files, verify their hashes, and cache them."""

import os
from functools import partial
from pathlib import Path

from ...core.messages import MiniclError
from ...core.utils.files import write_file
from ...hub import blob_hash
from ...hub.download import download
from .orders import LABELS_FILE, ORDERS
from .published import BASE_URL, HASHES, OLORA_URL


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "minicl")
    return Path(os.path.expanduser(os.environ.get("MINICL_CACHE") or default))


def is_intact(path: Path, expected: str) -> bool:
    return path.is_file() and blob_hash(path) == expected


def check_download(url: str, expected: str, path: Path) -> None:
    if not is_intact(path, expected):
        raise MiniclError(
            f"{url} is not the published file: "
            f"its git blob hash is {blob_hash(path)}, not {expected}."
        )


def fetch_task(url: str, folder: Path, hashes: list[str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, expected in zip(("train.json", "test.json", LABELS_FILE), hashes):
        if not is_intact(folder / name, expected):
            file_url = f"{url}/{name}"
            download(file_url, folder / name, verify=partial(check_download, file_url, expected))
    # The published dev.json is a copy of test.json.
    if not is_intact(folder / "dev.json", hashes[1]):
        write_file(folder / "dev.json", (folder / "test.json").read_bytes())


def fetch_order(order: str) -> Path:
    """Returns a folder with the order's tasks, after downloading any missing or damaged files."""
    if order not in ORDERS:
        raise MiniclError(f"Unknown order {order!r}. Choose from {', '.join(ORDERS)}.")
    if order.startswith("trace"):
        raise MiniclError(
            "TRACE is published on Google Drive. Download it, and give its folder as --data."
        )
    if order.startswith("olora"):
        benchmark = "olora"
        base_url = OLORA_URL
        remote_folder = "CL_Benchmark"
        folder = cache_folder() / "O-LoRA"
    else:
        benchmark = "SuperNI" if order.startswith("superni") else "Long_Sequence"
        base_url = BASE_URL
        remote_folder = f"CL_Benchmark/{benchmark}"
        folder = cache_folder() / "CL_Benchmark" / benchmark
    base_url = os.environ.get("MINICL_DATA_URL") or base_url
    url = f"{base_url.rstrip('/')}/{remote_folder}"
    try:
        for line in HASHES[benchmark].strip().splitlines():
            task, *hashes = line.split()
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
