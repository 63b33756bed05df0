"""Check that a command matches the saved run."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..core.messages import MiniclError, warn
from ..core.methods.registry import OPTIONS
from ..core.utils.options import flag
from ..data.example import fingerprint
from ..data.files.paths import (
    SUFFIXES,
    TaskNotFound,
    match_name,
    match_whole_name,
    split_of,
    task_name,
)
from ..data.task import Task
from ..store.folder import LOG, RunFolder
from ..store.history import History
from ..store.manifest import TaskRecord
from .requests import Request

FINISHED = " A finished task needs no files, so they may also be moved away."
RESTART = " To drop only the unfinished task, add --restart-task."


def name_is_taken(folder: RunFolder, name: str) -> MiniclError:
    return MiniclError(
        f"{folder.path} already has a task {name!r}, from other data. To train it further, "
        f"add --into {name}. For a new task, give another name with --name."
    )


def other_data(folder: RunFolder, record: TaskRecord, is_finished: bool) -> MiniclError:
    name = record.name
    if is_finished and not record.training.is_private:
        return name_is_taken(folder, name)
    advice = "Restore them to resume it."
    if is_finished:
        advice = (
            f"If the training data is new, use --add PATH --into {name}, which spends more of the "
            "privacy budget, or give a new task another name with --name. To only score another "
            f"test split, use eval.py with --tasks FILE --task {name}."
        )
    return MiniclError(
        f"{folder.path} already has a task {name!r}, from other data: the files or the test split "
        f"differ. {advice}"
    )


def refuse_differences(
    folder: RunFolder,
    old: Mapping[str, Any],
    new: Mapping[str, Any],
    stages_begun: int = 0,
    task: str | None = None,
) -> None:
    def used(name: str, value: Any) -> Any:  # a list with a value per task may grow with the tasks
        if name in OPTIONS and OPTIONS[name].about["per_task"]:
            return (value if isinstance(value, list) else [value] * stages_begun)[:stages_begun]
        return value

    changes = [
        f"{flag(name)} was {old[name]}, and is now {value}"
        for name, value in new.items()
        if name in old and used(name, old[name]) != used(name, value)
        if (name, value) != ("thinking", "auto")  # which the task's data has decided since
    ]
    if changes:
        scope = f" for task {task!r}" if task else ""
        raise MiniclError(
            f"{folder.path} holds a run with other settings{scope}: {'; '.join(changes)}. Repeat "
            "its settings to resume, or use another --out, or start again with --overwrite."
        )


def changed_split(record: TaskRecord, task: Task) -> str | None:
    for split in ("train", "dev", "test"):
        expected = (record.fingerprints or {}).get(split)
        if expected and expected != fingerprint(getattr(task, split)):
            return split
    return None


def is_same_path(request: Request, record: TaskRecord) -> bool:
    return os.path.abspath(request.asked_as) == os.path.abspath(record.asked_as or "")


def has_other_test(history: History, record: TaskRecord, task: Task) -> bool:
    stored = history.store.get_examples(record.test)
    if record.test_fingerprint:  # after --forget-rows, the file may have or lack the removed rows
        return fingerprint(task.test) not in (record.test_fingerprint, fingerprint(stored))
    return [x.prompt for x in stored] != [x.prompt for x in task.test]  # of an older format


def is_other_data(history: History, request: Request, record: TaskRecord, task: Task) -> bool:
    """Return whether `--add` gives other data than the learned task of the same name had."""
    if record.fingerprints:
        return changed_split(record, task) is not None
    # Of a private task, the run knows only the path and the test split.
    return not is_same_path(request, record) or has_other_test(history, record, task)


def is_other_private_data(
    history: History, request: Request, record: TaskRecord, task: Task
) -> bool:
    """Return whether a private task's files were replaced, rather than kept or moved."""
    if not record.training.is_private:
        return False
    is_other_file = stem_of(request.asked_as) != stem_of(record.asked_as or request.asked_as)
    if request.name and is_other_file and not is_same_path(request, record):
        return True
    return has_other_test(history, record, task)


def refuse_other_task(
    folder: RunFolder, number: int, record: TaskRecord, task: Task, is_finished: bool
) -> None:
    if task.name != record.name:
        raise MiniclError(
            f"Task {number} of {folder.path} is {record.name!r}, not {task.name!r}. Add new tasks "
            "at the end, or use another --out, or start again with --overwrite."
            + ("" if is_finished else RESTART)
        )
    if split := changed_split(record, task):
        raise MiniclError(
            f"The {split} data of task {record.name!r} has changed since {folder.path} used it. "
            f"Restore it, or start again with --overwrite.{FINISHED if is_finished else RESTART}"
        )


def stem_of(asked_as: str) -> str:
    path = Path(asked_as)
    if path.suffix.lower() not in SUFFIXES:
        return path.name
    return task_name(path) if split_of(path) else path.stem


def is_named(request: Request, record: TaskRecord) -> bool:
    """Return whether a request would give a task with this record's name."""
    if request.name:
        return request.name == record.name
    if request.asked_as == record.asked_as:
        return True
    return match_whole_name(stem_of(request.asked_as), [record.name]) is not None


def excuse_unreadable(request: Request, record: TaskRecord, error: MiniclError) -> None:
    """Accept that a learned task's files are gone, unless the command means another task."""
    is_same_name = match_name(stem_of(request.asked_as), [record.name]) is not None
    if request.asked_as != record.asked_as and not is_same_name:
        raise MiniclError(f"{error} At this place, the run has learned {record.name!r}.") from error
    if not isinstance(error, TaskNotFound):
        warn(
            f"Task {record.name!r} is learned. Its files are no longer a complete task, "
            "and are not looked at."
        )


def count_lost_steps(folder: RunFolder, history: History) -> None:
    """Count private steps that were logged but not saved. The log is the first to show a step."""
    manifest = history.manifest
    if not manifest.progress or not manifest.progress.stage.training.is_private:
        return
    lines = folder.read_log()
    saved = sum(stage.log_lines for stage in manifest.begun_stages)
    if len(lines) < saved:
        raise MiniclError(
            f"{folder.path / LOG} has lost {saved - len(lines)} lines, and it counts the private "
            "steps spent. Restore it from a copy."
        )
    if lost := lines[saved:]:
        warn(
            f"{len(lost)} private steps were not saved. They count as spent, and are not repeated."
        )
        history.count_as_spent(lost)
