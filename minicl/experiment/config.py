"""A run as a TOML file: flags as keys, and a `[[task]]` table for each task."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..messages import MiniclError

LARGEST_FILE = 1 << 20
WHICH_TASKS = {"tasks", "order", "add", "forget"}


def read_config(path: str | os.PathLike, flags: Mapping[str, Any]) -> dict[str, Any]:
    """The file's values beneath the flags', which win over a task's own too."""
    if sys.version_info < (3, 11):
        raise MiniclError(
            "--config needs Python 3.11 or later, which reads TOML. Give the settings as flags."
        )
    import tomllib

    path = Path(path).expanduser()
    try:
        if path.stat().st_size > LARGEST_FILE:
            raise MiniclError(
                f"{path} is larger than {LARGEST_FILE:,} bytes, the limit for --config."
            )
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise MiniclError(f"Cannot read {path}: {error.strerror}.") from error
    except (tomllib.TOMLDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise MiniclError(
            f"{path} is not TOML in UTF-8: {error}. Write text in 'single quotes'."
        ) from error
    tables = values.pop("task", None)
    if tables is not None:
        if not isinstance(tables, list) or not all(
            isinstance(table, dict) and "path" in table for table in tables
        ):
            raise MiniclError(
                f"In {path}, each task is a [[task]] table, with two brackets, and has a `path`."
            )
        if values.keys() & WHICH_TASKS:
            raise MiniclError(
                f"{path} has [[task]] tables and `{min(values.keys() & WHICH_TASKS)}`. Keep one."
            )
        values["tasks"] = [
            {key: value for key, value in table.items() if key not in flags} for table in tables
        ]
        for table in values["tasks"]:
            # A path counts from here, as a flag's does, or else from the file's own folder.
            beside = path.parent / str(table["path"])
            if (
                "data" not in values | dict(flags)
                and not os.path.exists(str(table["path"]))
                and beside.exists()
            ):
                table["path"] = str(beside)
    for key in WHICH_TASKS | {"watch", "targets"}:
        if isinstance(values.get(key), str) and key not in ("order", "forget"):
            values[key] = [part.strip() for part in values[key].split(",")]
    if flags.keys() & WHICH_TASKS:
        values = {key: value for key, value in values.items() if key not in WHICH_TASKS}
    return values | dict(flags)
