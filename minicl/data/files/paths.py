"""Find tasks and their split files on disk."""

import difflib
import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from ...core.messages import MiniclError, join_first, warn
from ..benchmarks.orders import LABELS_FILE
from .text import FOREIGN_SUFFIXES

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv")
DEV_STEMS = ("dev", "val", "valid", "validation")
SPLIT_OF_STEM = {"train": "train", "test": "test"} | dict.fromkeys(DEV_STEMS, "dev")
OTHER_SPLITS = {"training": "train", "testing": "test", "eval": "dev", "development": "dev"}
OTHER_SPELLINGS = {"boolqa": "boolq"}  # O-LoRA's folder


class TaskNotFound(MiniclError):
    """No file or folder has this task's name."""


def task_name(path: Path) -> str:
    """Return the name of a task's file or folder. That of `reviews/train.csv` is "reviews"."""
    path = Path(os.path.abspath(path))
    name = path.name
    if not os.path.isdir(path):
        name = (split_of(path) and path.parent.name) or path.stem
    return unicodedata.normalize("NFC", name)


def list_folder(folder: Path) -> list[Path]:
    """List a folder, without hidden files and the temporary files of Excel and macOS."""
    try:
        return sorted(
            path for path in folder.iterdir() if not path.name.startswith((".", "~$", "__"))
        )
    except OSError as error:
        raise MiniclError(f"Cannot read the folder {folder}: {error.strerror}.") from error


def data_files(folder: Path) -> list[Path]:
    """List a folder's data files.

    An unsupported file, such as a workbook, is included unless it has been exported under the same
    name. It then causes an error instead of being silently ignored.
    """
    files = [x for x in list_folder(folder) if not os.path.isdir(x) and x.name != LABELS_FILE]
    found = [path for path in files if path.suffix.lower() in SUFFIXES]
    exported = {path.stem.lower() for path in found}
    for path in files:
        suffix = path.suffix.lower()
        is_text_split = suffix == ".txt" and split_of(path)  # Excel saves TSV files as .txt
        if (suffix in FOREIGN_SUFFIXES or is_text_split) and path.stem.lower() not in exported:
            found.append(path)
    return found


def split_of(path: Path) -> str | None:
    return SPLIT_OF_STEM.get(path.stem.strip().lower())


def split_named(text: str) -> str | None:
    """Return the one split that a name such as `reviews_train` or `test-00000` mentions."""
    words = re.findall("[a-z]+", text.lower())
    splits = {(SPLIT_OF_STEM | OTHER_SPLITS).get(word) for word in words} - {None}
    return splits.pop() if len(splits) == 1 else None


def split_files(folder: Path) -> dict[str, Path]:
    """Return the file of each split (train, dev and test) that a task's folder has."""
    paths, files = data_files(folder), {}
    for split in ("train", "dev", "test"):
        named = [path for path in paths if split_of(path) == split]
        named = named or [path for path in paths if split_named(path.stem) == split]
        if len(named) > 1:
            raise MiniclError(
                f"{folder} has several {split} files, such as {named[0].name} and {named[1].name}. "
                "Keep one, join them, or give each task a folder of its own."
            )
        if named:
            files[split] = named[0]
    if "train" in files and (unused := [x.name for x in paths if x not in files.values()]):
        warn(f"{folder}: only train, dev and test files are read, and so not {join_first(unused)}.")
    return files


def list_tasks(data: Path) -> list[Path]:
    """List the tasks under `data`: folders with a train or test file, and stand-alone files."""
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
    """Return a name without letter case, white space, underscores and hyphens."""
    name = re.sub(r"[\s_-]", "", unicodedata.normalize("NFC", name.casefold()))
    return OTHER_SPELLINGS.get(name, name)


def matches_of(name: str, names: Sequence[str]) -> list[int]:
    """Return the indices of the names that match exactly, or else loosely, or else by prefix."""
    prefix = f"{name.casefold()}_"  # task363 for task363_sst2
    exact = [index for index, known in enumerate(names) if known == name]
    loose = [index for index, known in enumerate(names) if simplified(known) == simplified(name)]
    return exact or loose or [i for i, x in enumerate(names) if x.casefold().startswith(prefix)]


def match_name(name: str, names: Sequence[str]) -> int | None:
    """Return the index of the task that `name` refers to, or None if it is unknown or ambiguous.

    Among exact matches, the last one wins.
    """
    matches = matches_of(name, names)
    return matches[-1] if len(matches) == 1 or name in names else None


def match_whole_name(name: str, names: Sequence[str]) -> int | None:
    """Like `match_name`, but accept a prefix only if it is a SuperNI id such as task363."""
    index = match_name(name, names)
    is_whole = index is not None and simplified(names[index]) == simplified(name)
    return index if is_whole or re.fullmatch(r"task\d+", name) else None


def find_task(name: str, data: Path | None) -> Path:
    """Return the file or folder of a task.

    `name` is first looked up among the tasks under `data`. If none matches, it is read as a path
    relative to `data`, and then to the current folder.
    """
    if not name.strip():
        raise MiniclError("A task's name is empty. Look for a stray comma in --tasks.")
    tasks = list_tasks(data) if data and os.path.basename(name) == name else []
    # A file is also known by its name with the extension.
    known = [(task_name(path), path) for path in tasks] + [(path.name, path) for path in tasks]
    matches = sorted({known[index][1] for index in matches_of(name, [x for x, _ in known])})
    if len(matches) == 1:
        return matches[0]
    if matches:
        folder = matches[0].parent
        are_splits = all(path.parent == folder and split_named(path.stem) for path in matches)
        if are_splits and simplified(task_name(folder)) == simplified(name):
            return folder  # such as reviews/reviews_train.csv
        advice = "Give its path, or a narrower --data."
        if are_splits:
            advice = "The splits of one task go in a folder of their own."
        shown = join_first(list(map(str, matches)), 10)
        raise MiniclError(f"The task {name!r} could be any of: {shown}. {advice}")

    path = Path(os.path.expanduser(name))
    if data and not name.startswith(".") and os.path.exists(Path(data, path)):
        return Path(data, path)
    if os.path.exists(path):
        return path
    if not data:
        advice = "Give a path, or --data with the folder of your tasks."
        raise TaskNotFound(f"There is no file or folder {name!r}. {advice}")
    names = {simplified(x): x for x in sorted(map(task_name, tasks or list_tasks(data)))}
    hint = f"It has {join_first(list(names.values()), 20) or 'no tasks'}."
    if close := difflib.get_close_matches(simplified(name), names, cutoff=0.75):
        hint = f"Did you mean {', '.join(names[x] for x in close)}?"
    raise TaskNotFound(f"There is no task {name!r} under {data}. {hint}")
