"""Expand a configuration file's `[sweep]` into one command for each combination of values."""

import os
import re
from collections.abc import Iterator, Mapping
from hashlib import sha256
from itertools import islice, product
from pathlib import Path
from typing import Any

from ..core.messages import MiniclError
from ..core.utils.options import as_list, flag
from ..data.files.paths import task_name
from .commands import Train
from .config import WHICH_TASKS, read_config, with_lists

Values = dict[str, Any]
MOST_RUNS = 1000
LONGEST_VALUE, LONGEST_NAME = 40, 200  # characters in a folder's name
NOT_SWEPT = {"out", "config", "sweep", "sweep_index", "dry_run", "overwrite"}


def sweep_runs(flags: Mapping[str, Any]) -> list[Values]:
    """Return each run's values, as `run` takes them. Without a sweep, the list is empty."""
    flags = dict(flags)
    path = flags.pop("config", None)
    common = read_config(path, flags) if path else {}
    if "sweep" not in common:
        return []
    runs: dict[str, Values] = {}
    for own in map(with_lists, combinations(common["sweep"], f"The [sweep] of {path}")):
        check_names(own, flags, common, path)
        name = folder_name(own)
        if name.casefold() in runs:
            raise MiniclError(f"The [sweep] of {path} has the run {name} twice.")
        # As flags do, swept values override those of the [[task]] tables.
        values = read_config(path, flags | {x: own[x] for x in own if x != "tasks"})
        if "tasks" in own:
            values["tasks"] = in_order(own["tasks"], values.get("tasks"), path)
        del values["sweep"]
        out = os.path.join(str(common.get("out", Train.out)), name)
        runs[name.casefold()] = values | {"out": out}
    return list(runs.values())


def combinations(table: Any, where: str) -> list[Values]:
    """Multiply a table's lists out. An item that is itself a table stands for its combinations."""
    if not isinstance(table, dict) or not table:
        raise MiniclError(f"{where} must be a table with lists, such as seed = [0, 1, 2].")

    def choices(key: str) -> Iterator[Values]:
        if table[key] == []:
            raise MiniclError(f"{where} has no values for {key}.")
        for item in as_list(table[key]):
            yield from combinations(item, where) if isinstance(item, dict) else [{key: item}]

    found = []
    for parts in islice(product(*map(choices, table)), MOST_RUNS + 1):
        found.append({name: value for part in parts for name, value in part.items()})
        names = [name for part in parts for name in part]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise MiniclError(f"{where} sets {repeated[0]} twice for the same run.")
    if len(found) > MOST_RUNS:
        raise MiniclError(f"{where} has more than {MOST_RUNS:,} runs. Divide it into several.")
    return found


def check_names(own: Values, flags: Values, common: Values, path: str) -> None:
    if fixed := own.keys() & NOT_SWEPT:
        raise MiniclError(f"The [sweep] of {path} cannot set {min(fixed)}.")
    if "method" in own and "method" in common:
        raise MiniclError(f"The [sweep] of {path} sets the method. Give it nowhere else.")
    swept = own.keys() | (WHICH_TASKS if own.keys() & WHICH_TASKS else set())
    if both := swept & flags.keys():
        raise MiniclError(
            f"{flag(min(both))} contradicts the [sweep] of {path}. "
            "Edit the file, or choose one of its runs with --sweep-index."
        )


def in_order(tasks: Any, tables: Any, path: str) -> list[Any]:
    """Return a swept list of tasks. If the file has [[task]] tables, the list names them."""
    names = as_list(tasks)
    tables = [table for table in as_list(tables) if isinstance(table, dict)]
    known = {table.get("name") or task_name(Path(str(table["path"]))): table for table in tables}
    if len(known) < len(tables):
        raise MiniclError(f"Two [[task]] tables of {path} have the same name. Give each a `name`.")
    for name in names if known else ():
        if not isinstance(name, str) or name not in known:
            raise MiniclError(
                f"The [sweep] of {path} has the task {name!r}, "
                f"but its [[task]] tables are named {', '.join(known)}."
            )
    return [known[name] for name in names] if known else names


def folder_name(own: Values) -> str:
    """Name a run after its values, so that it keeps its folder when a list grows."""
    parts = []
    for name, value in own.items():
        text = "+".join(map(str, as_list(value)))
        parts.append(f"{safe(name, LONGEST_VALUE)}={safe(text, LONGEST_VALUE)}")
    return shortened(",".join(parts), ",".join(parts), LONGEST_NAME)


def safe(text: str, longest: int) -> str:
    return shortened(re.sub(r"[^\w.+-]", "_", text, flags=re.ASCII), text, longest)


def shortened(text: str, original: str, longest: int) -> str:
    """Cut a text, and add a hash if it is no longer the original."""
    if text[:longest] == original:
        return text
    return f"{text[: longest - 7]}-{sha256(original.encode()).hexdigest()[:6]}"
