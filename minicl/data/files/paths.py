"""Find tasks and their split files on disk."""

import difflib
import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from ...core.messages import MiniclError, join_first, warn
from ...settings import RULES
from ..benchmarks.orders import LABELS_FILE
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
OTHER_SPLITS = {"training": "train", "testing": "test", "eval": "dev", "development": "dev"}
OTHER_SPELLINGS = {"boolqa": "boolq"}  # O-LoRA's folder


class TaskNotFound(MiniclError):
    """No file or folder has this task's name."""


def task_name(path: Path) -> str:
    """Returns the name of a task's file or folder. That of `reviews/train.csv` is "reviews"."""
    path = Path(os.path.abspath(path))
    if os.path.isdir(path):
        name = path.name
    elif split_of(path) and path.parent.name:
        name = path.parent.name
    else:
        name = path.stem
    return unicodedata.normalize("NFC", name)


def list_folder(folder: Path) -> list[Path]:
    """Lists a folder, without hidden files and the temporary files of Excel and macOS."""
    try:
        return sorted(
            path for path in folder.iterdir() if not path.name.startswith((".", "~$", "__"))
        )
    except OSError as error:
        raise MiniclError(f"Cannot read the folder {folder}: {error.strerror}.") from error


def data_files(folder: Path) -> list[Path]:
    """Lists a folder's data files.

    An unsupported file, such as a workbook, is included unless it has been exported under the same
    name. It then causes an error instead of being silently ignored.
    """
    files = [
        path for path in list_folder(folder) if not os.path.isdir(path) and path.name != LABELS_FILE
    ]
    readable = [path for path in files if path.suffix.lower() in SUFFIXES]
    exported = {path.stem.lower() for path in readable}
    others = []
    for path in files:
        suffix = path.suffix.lower()
        is_text_split = suffix == ".txt" and split_of(path)  # Excel saves TSV files as .txt
        if (suffix in FOREIGN_SUFFIXES or is_text_split) and path.stem.lower() not in exported:
            others.append(path)
    return readable + others


def split_of(path: Path) -> str | None:
    return SPLIT_OF_STEM.get(path.stem.strip().lower())


def split_named(text: str) -> str | None:
    """Returns the one split that a name such as `reviews_train` or `test-00000` mentions."""
    words = re.findall("[a-z]+", text.lower())
    splits = {(SPLIT_OF_STEM | OTHER_SPLITS).get(word) for word in words} - {None}
    return splits.pop() if len(splits) == 1 else None


def split_files(folder: Path, rules: int = RULES) -> dict[str, Path]:
    """Returns the file of each split (train, dev and test) that a task's folder has."""
    files: dict[str, Path] = {}
    others = []
    for path in data_files(folder):
        split = split_of(path)
        if split is None:
            others.append(path)
        elif split in files:
            raise MiniclError(
                f"{folder} has two {split} files, {files[split].name} and {path.name}. Keep one."
            )
        else:
            files[split] = path
    unused, named = [], [split_named(path.stem) for path in others]
    for path, split in zip(others, named):
        if path.stem.lower() == "eval" and "dev" not in files and rules > 1:
            files["dev"] = path
        elif split and split not in files and rules > 2:
            if named.count(split) > 1:
                raise MiniclError(
                    f"{folder} has several {split} files, such as {path.name}. Join them into one, "
                    "or give each task a folder of its own."
                )
            files[split] = path
        else:
            unused.append(path.name)
    if "train" in files and unused:
        warn(
            f"{folder}: only train, dev and test files are read, "
            f"and so not {', '.join(unused[:10])}."
        )
    return files


def list_tasks(data: Path) -> list[Path]:
    """Lists the tasks under `data`: folders with a train or test file, and stand-alone files."""
    tasks = []
    pending = [Path(data)]
    visited = set()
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
        pending += [path for path in reversed(list_folder(folder)) if os.path.isdir(path)]
    return sorted(tasks)


def simplified(name: str) -> str:
    """Returns a name without letter case, white space, underscores and hyphens."""
    name = re.sub(r"[\s_-]", "", unicodedata.normalize("NFC", name.casefold()))
    return OTHER_SPELLINGS.get(name, name)


def is_prefix(name: str, known: str) -> bool:
    """Returns whether `known` starts with `name` and an underscore, like task363_sst2."""
    return known.casefold().startswith(f"{name.casefold()}_")


def match_name(name: str, names: Sequence[str]) -> int | None:
    """Returns the index of the task that `name` refers to, or None if it is unknown or ambiguous.

    The same spellings are accepted as in `find_task`. Among exact matches, the last one wins.
    """
    exact = [index for index, known in enumerate(names) if known == name]
    if exact:
        return exact[-1]
    matches = [index for index, known in enumerate(names) if simplified(known) == simplified(name)]
    if not matches:
        matches = [index for index, known in enumerate(names) if is_prefix(name, known)]
    return matches[0] if len(matches) == 1 else None


def match_whole_name(name: str, names: Sequence[str]) -> int | None:
    """Like `match_name`, but accepts a prefix only if it is a SuperNI id such as task363."""
    index = match_name(name, names)
    if index is None:
        return None
    if simplified(names[index]) == simplified(name) or re.fullmatch(r"task\d+", name):
        return index
    return None


def matching_tasks(name: str, tasks: dict[Path, str]) -> list[Path]:
    """Returns the tasks that match `name` exactly, or else loosely, or else by prefix."""
    exact, loose, by_prefix = [], [], []
    for path, known in tasks.items():
        if name in (known, path.name):
            exact.append(path)
        elif simplified(name) in (simplified(known), simplified(path.name)):
            loose.append(path)
        elif is_prefix(name, known):
            by_prefix.append(path)
    return exact or loose or by_prefix


def ambiguity_error(name: str, matches: list[Path]) -> MiniclError:
    choices = ", ".join(map(str, matches[:10]))
    if len(matches) > 10:
        choices += ", ..."
    advice = "Give its path, or a narrower --data."
    if any(re.search(r"[\s_-]train$", path.stem.lower()) for path in matches):
        advice += (
            " The splits of one task go in a folder of their own,"
            " and are named train, dev and test."
        )
    return MiniclError(f"The task {name!r} could be any of: {choices}. {advice}")


def spelling_hint(name: str, known: list[str]) -> str:
    close = []
    for other in known:
        spellings = [simplified(other), simplified(other.split("_")[0])]
        if difflib.get_close_matches(simplified(name), spellings, n=1, cutoff=0.75):
            close.append(other)
    if close:
        return f"Did you mean {', '.join(close[:5])}?"
    return f"It has {join_first(known, 20) or 'no tasks'}."


def find_task(name: str, data: Path | None) -> Path:
    """Returns the file or folder of a task.

    `name` is first looked up among the tasks under `data`. If none matches, it is read as a path
    relative to `data`, and then to the current folder.
    """
    if not name.strip():
        raise MiniclError("A task's name is empty. Look for a stray comma in --tasks.")
    tasks = {}
    if data and os.path.basename(name) == name:
        tasks = {path: task_name(path) for path in list_tasks(data)}
    matches = matching_tasks(name, tasks)
    folders = {path.parent for path in matches}
    are_splits = (
        len(matches) > 1 and len(folders) == 1 and all(split_named(x.stem) for x in matches)
    )
    if are_splits and simplified(task_name(matches[0].parent)) == simplified(name):
        return matches[0].parent  # such as reviews/reviews_train.csv
    if len(matches) > 1:
        raise ambiguity_error(name, matches)
    if matches:
        return matches[0]

    for spelling in (name, unicodedata.normalize("NFD", name), unicodedata.normalize("NFC", name)):
        path = Path(os.path.expanduser(spelling))
        if data and not name.startswith(".") and os.path.exists(Path(data, path)):
            return Path(data, path)
        if os.path.exists(path):
            return path

    if not data:
        raise TaskNotFound(
            f"There is no file or folder {name!r}. "
            "Give a path, or --data with the folder of your tasks."
        )
    known = sorted({task_name(path) for path in tasks or list_tasks(data)})
    raise TaskNotFound(f"There is no task {name!r} under {data}. {spelling_hint(name, known)}")
