"""A command beside the run that its folder already holds: what is learned, and what may not differ."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..checkpoint.folder import LOG, RunFolder
from ..checkpoint.history import History
from ..checkpoint.manifest import Manifest, TaskRecord
from ..data.paths import SUFFIXES, TaskNotFound, match_name, match_whole_name, split_of, task_name
from ..data.task import Task, fingerprint
from ..messages import MiniclError, warn
from ..methods.registry import OPTIONS
from ..utils.options import flag
from .plan import Request

FINISHED = " A finished task needs no files, so they may also be moved away."
RESTART = " To drop only the unfinished task, add --restart-task."


def name_is_taken(folder: RunFolder, name: str) -> MiniclError:
    return MiniclError(
        f"{folder.path} already has a task {name!r}, from other data. To train it further, add --into {name}. "
        "For a new task, give another name with --name."
    )


def refuse_differences(
    folder: RunFolder,
    old: Mapping[str, Any],
    new: Mapping[str, Any],
    stages_begun: int = 0,
    task: str = "",
) -> None:
    def used(name: str, value: Any) -> Any:  # a list with a value per task may grow with the tasks
        if name in OPTIONS and OPTIONS[name].about["per_task"]:
            return (value if isinstance(value, list) else [value] * stages_begun)[:stages_begun]
        return value

    changes = [
        f"{flag(name)} was {old[name]}, and is now {value}"
        for name, value in new.items()
        if name in old and used(name, old[name]) != used(name, value)
    ]
    if changes:
        raise MiniclError(
            f"{folder.path} holds a run with other settings{task and f' for task {task!r}'}: {'; '.join(changes)}. "
            "Repeat its settings to resume, or use another --out, or start again with --overwrite."
        )


def changed_split(record: TaskRecord, task: Task) -> str | None:
    prints = record.fingerprints or {}
    splits = [split for split in ("train", "dev", "test") if split in prints]
    return next(
        (split for split in splits if prints[split] != fingerprint(getattr(task, split))), None
    )


def refuse_other_task(
    folder: RunFolder, number: int, record: TaskRecord, task: Task, is_finished: bool
) -> None:
    if task.name != record.name:
        raise MiniclError(
            f"Task {number} of {folder.path} is {record.name!r}, not {task.name!r}. Add new tasks at the end, "
            f"or use another --out, or start again with --overwrite.{'' if is_finished else RESTART}"
        )
    if split := changed_split(record, task):
        raise MiniclError(
            f"The {split} data of task {record.name!r} has changed since {folder.path} used it. Restore it, "
            f"or start again with --overwrite.{FINISHED if is_finished else RESTART}"
        )


def stem_of(asked_as: str) -> str:
    path = Path(asked_as)
    if path.suffix.lower() in SUFFIXES and split_of(path):
        return task_name(path)
    return path.stem if path.suffix.lower() in SUFFIXES else path.name


def is_named(request: Request, record: TaskRecord) -> bool:
    if request.name:
        return request.name == record.name
    return (
        request.asked_as == record.asked_as
        or match_whole_name(stem_of(request.asked_as), [record.name]) is not None
    )


def excuse_unreadable(asked_as: str, record: TaskRecord, error: MiniclError) -> None:
    if asked_as != record.asked_as and match_name(stem_of(asked_as), [record.name]) is None:
        raise MiniclError(f"{error} At this place, the run has learned {record.name!r}.") from error
    if not isinstance(error, TaskNotFound):
        warn(
            f"Task {record.name!r} is learned. Its files are no longer a whole task, and are not looked at."
        )


def restart_task(manifest: Manifest) -> None:
    if manifest.progress and manifest.progress.stage.settings["dp_epsilon"] is not None:
        raise MiniclError(
            "--restart-task would spend the task's privacy budget twice. Resume it instead."
        )
    manifest.progress, manifest.planned = None, []


def count_lost_steps(folder: RunFolder, history: History) -> None:
    """A private step is spent once it is in the log, which is written before anything else shows its result."""
    progress = history.manifest.progress
    if not progress or progress.stage.settings["dp_epsilon"] is None:
        return
    lines, saved = (
        folder.read_log(),
        sum(stage.log_lines for stage in history.manifest.begun_stages),
    )
    if len(lines) < saved:
        raise MiniclError(
            f"{folder.path / LOG} has lost {saved - len(lines)} lines, and it counts the private steps spent. "
            "Restore it from a copy."
        )
    if lost := lines[saved:]:
        warn(
            f"{len(lost)} private steps were not saved. They count as spent, and are not repeated."
        )
        progress.stage.log = history.put_json(
            "log", history.get_json(progress.stage.log, []) + lost
        )
        progress.stage.log_lines += len(lost)
        progress.position["step"] += len(lost)
