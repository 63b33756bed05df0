"""Where tasks and their splits lie on the disk."""

import difflib
import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from ..messages import MiniclError, warn
from ..settings import RULES
from .benchmarks import LABELS_FILE
from .text import FOREIGN_SUFFIXES

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv")
SPLIT_OF_STEM = {
    "train": "train",
    "test": "test",
    "dev": "dev",
    "val": "dev",
    "valid": "dev",
    "validation": "dev",
}
OTHER_SPELLINGS = {"boolqa": "boolq"}  # O-LoRA's folder


class TaskNotFound(MiniclError):
    """No file or folder has this task's name."""


def task_name(path: Path) -> str:
    """A file such as `reviews/train.csv` goes by its folder's name."""
    path = Path(os.path.abspath(path))
    name = path.name if os.path.isdir(path) else (split_of(path) and path.parent.name) or path.stem
    return unicodedata.normalize("NFC", name)


def entries(folder: Path) -> list[Path]:
    """What a folder holds, without hidden files and what Excel and macOS leave behind."""
    try:
        return sorted(
            path for path in folder.iterdir() if not path.name.startswith((".", "~$", "__"))
        )
    except OSError as error:
        raise MiniclError(f"Cannot read the folder {folder}: {error.strerror}.") from error


def data_files(folder: Path) -> list[Path]:
    files = [
        path for path in entries(folder) if not os.path.isdir(path) and path.name != LABELS_FILE
    ]
    readable = [path for path in files if path.suffix.lower() in SUFFIXES]
    exported = {path.stem.lower() for path in readable}
    # Excel calls a TSV file .txt. A workbook that was never exported counts too, to be refused and not overlooked.
    others = [
        path
        for path in files
        if path.suffix.lower() in FOREIGN_SUFFIXES
        or (path.suffix.lower() == ".txt" and split_of(path))
    ]
    return readable + [path for path in others if path.stem.lower() not in exported]


def split_of(path: Path) -> str | None:
    return SPLIT_OF_STEM.get(path.stem.strip().lower())


def split_files(folder: Path, rules: int = RULES) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for path in data_files(folder):
        if (split := split_of(path)) and files.setdefault(split, path) != path:
            raise MiniclError(
                f"{folder} has two {split} files, {files[split].name} and {path.name}. Keep one."
            )
    others = [path for path in data_files(folder) if path not in files.values()]
    for path in others:
        if path.stem.lower() == "eval" and "dev" not in files and rules > 1:
            files["dev"] = path
    if "train" in files and (
        unused := [path.name for path in others if path not in files.values()]
    ):
        warn(
            f"{folder}: only train, dev and test files are read, and so not {', '.join(unused[:10])}."
        )
    return files


def list_tasks(data: Path) -> list[Path]:
    """Every folder with a train or test file, and every data file that is not part of such a folder's task."""
    tasks, pending, visited = [], [Path(data)], set()
    while pending:
        folder = pending.pop()
        if os.path.realpath(folder) in visited:  # links can form a loop
            continue
        visited.add(os.path.realpath(folder))
        try:
            files = data_files(folder)
        except MiniclError as error:
            if folder == Path(data):
                raise
            warn(f"{error} Any tasks in it are left out.")  # such as lost+found
            continue
        splits = {split_of(path) for path in files}
        if splits & {"train", "test"}:
            tasks.append(folder)
        if "train" not in splits:
            tasks += [path for path in files if not split_of(path)]
        pending += [path for path in reversed(entries(folder)) if os.path.isdir(path)]
    return sorted(tasks)


def simplified(name: str) -> str:
    name = re.sub(r"[\s_-]", "", unicodedata.normalize("NFC", name.casefold()))
    return OTHER_SPELLINGS.get(name, name)


def match_name(name: str, names: Sequence[str]) -> int | None:
    """Which of some known tasks a name means, spelled as `find_task` allows. Of equal names, the last."""
    for matches in (
        [index for index, known in enumerate(names) if known == name][-1:],
        [index for index, known in enumerate(names) if simplified(known) == simplified(name)],
        [
            index
            for index, known in enumerate(names)
            if known.casefold().startswith(f"{name.casefold()}_")
        ],
    ):
        if matches:
            return matches[0] if len(matches) == 1 else None
    return None


def match_whole_name(name: str, names: Sequence[str]) -> int | None:
    """Like `match_name`, but the only start of a name that counts is a SuperNI id such as task363."""
    index = match_name(name, names)
    is_whole = index is not None and simplified(names[index]) == simplified(name)
    return index if is_whole or re.fullmatch(r"task\d+", name) else None


def find_task(name: str, data: Path | None) -> Path:
    """A name is looked up under `data`. Failing that, it is a path: from `data`, or from the current folder."""
    if not name.strip():
        raise MiniclError("A task's name is empty. Look for a stray comma in --tasks.")
    is_plain_name = os.path.basename(name) == name
    tasks = {path: task_name(path) for path in list_tasks(data)} if data and is_plain_name else {}
    for matches in (
        [path for path, known in tasks.items() if name in (known, path.name)],
        [
            path
            for path, known in tasks.items()
            if simplified(name) in (simplified(known), simplified(path.name))
        ],
        [
            path
            for path, known in tasks.items()
            if known.casefold().startswith(f"{name.casefold()}_")
        ],
    ):
        if len(matches) > 1:
            choices = ", ".join(map(str, matches[:10])) + (", ..." if len(matches) > 10 else "")
            mend = "Give its path, or a narrower --data."
            if any(re.search(r"[\s_-]train$", path.stem.lower()) for path in matches):
                mend += " The splits of one task go in a folder of their own, and are named train, dev and test."
            raise MiniclError(f"The task {name!r} could be any of: {choices}. {mend}")
        if matches:
            return matches[0]
    for spelling in (name, unicodedata.normalize("NFD", name), unicodedata.normalize("NFC", name)):
        path = Path(os.path.expanduser(spelling))
        for candidate in (Path(data, path), path) if data and not name.startswith(".") else (path,):
            if os.path.exists(candidate):
                return candidate
    if not data:
        raise TaskNotFound(
            f"There is no file or folder {name!r}. Give a path, or --data with the folder of your tasks."
        )
    known = sorted({task_name(path) for path in tasks or list_tasks(data)})
    close = [
        other
        for other in known
        if difflib.get_close_matches(
            simplified(name), [simplified(other), simplified(other.split("_")[0])], 1, 0.75
        )
    ]
    hint = (
        f"Did you mean {', '.join(close[:5])}?"
        if close
        else f"It has {', '.join(known[:20]) or 'no tasks'}."
    )
    raise TaskNotFound(f"There is no task {name!r} under {data}. {hint}")
