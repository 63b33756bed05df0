"""What a training command asks for: the run's own flags, and its tasks."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..core.messages import MiniclError
from ..core.methods import DEFAULT_METHOD, METHODS
from ..core.utils.options import (
    NOT_BLANK,
    NOT_NEGATIVE,
    POSITIVE,
    Options,
    as_list,
    flag,
    names_of,
    option,
    refuse_unknown,
)
from ..data.benchmarks.builtin import BUILTIN
from ..data.benchmarks.fetch import fetch_order
from ..data.benchmarks.orders import ORDERS
from ..data.files.paths import list_tasks, task_name
from ..data.options import DataOptions
from ..data.task import Task
from ..learner import DEFAULT_MODEL
from ..settings import TASK_SETTINGS, Settings, Training
from .presets import PRESETS

MOST_TASKS = 1000
READING = [name for name in names_of(DataOptions) if name not in names_of(DataOptions, "hidden")]


def local(default: Any, kind: type, help: str, *limit: Any, **traits: Any) -> Any:
    """Declare an option that holds for one command, and is not saved with the run."""
    return option(default, kind, help, *limit, local=True, **traits)


@dataclass(frozen=True)
class Plan(Options):
    """The flags of train.py that say what to do with a run."""

    method: str = option(
        DEFAULT_METHOD, str, f"One of {', '.join(METHODS)}, or your own as FILE.py:CLASS."
    )
    model: str = local(DEFAULT_MODEL, str, "The base model: a Hugging Face id, or a folder.")
    data: str | None = local(None, str, "Folder in which tasks are looked up by name.")
    tasks: str | list[str] | None = local(
        None, str, "Tasks to learn, in order: files, folders, or names under --data.", many=True
    )
    order: str | None = local(
        None,
        str,
        "Learn a published sequence of tasks. Without --data, its files are downloaded.",
        choices=tuple(ORDERS),
    )
    add: str | list[str] | None = local(None, str, "Add tasks to the run in --out.", many=True)
    into: str | None = local(
        None, str, "The task that gets the file in --add as more data, or whose labels change."
    )
    name: str | None = local(None, str, "Name of a single task, instead of its file's.", NOT_BLANK)
    forget: str | None = local(None, str, "Remove this task from the run in --out.")
    max_drop: float | None = local(
        None,
        float,
        "Reject a stage, with exit status 3, if an old or a watched task loses more points.",
        NOT_NEGATIVE,
        metavar="POINTS",
    )
    undo: bool = local(False, bool, "Remove the run's last stage.")
    rename_label: str | list[str] | None = local(
        None,
        str,
        "With --into, rename a label, or merge it into another. This flag may be repeated.",
        many=True,
        repeats=True,
        metavar="OLD=NEW",
    )
    drop_label: str | list[str] | None = local(
        None,
        str,
        "With --into, retire a label. This flag may be repeated.",
        many=True,
        repeats=True,
        metavar="NAME",
    )
    forget_rows: str | None = local(
        None, str, "Remove this file's inputs from all data that the run stores.", metavar="FILE"
    )
    rebuild: str | None = local(
        None,
        str,
        "Train this run's stages again into --out, from the rows that --rehearse all stored.",
        metavar="OLD_RUN",
    )
    json: bool = local(False, bool, "Print the scores and each task's change as one JSON object.")
    watch: str | list[str] | None = local(
        None, str, "Tasks to score after each stage, without training on them.", many=True
    )
    keep_base: str | None = local(
        None,
        str,
        "File of general prompts, for --base-kl and for measuring drift. routed_lora also leaves "
        "prompts like these to the base model.",
        metavar="FILE",
    )
    preset: str | None = option(
        None, str, "A named set of settings. Explicit flags override it.", choices=tuple(PRESETS)
    )
    out: str = local("ckpt", str, "Folder of the run.")
    score: str = option(
        "all",
        str,
        "What to score after each task: all learned tasks, only the new one until the last task "
        "(ends), or also those still to come (full).",
        choices=("all", "ends", "full"),
    )
    data_seed: int | None = option(
        None, int, "Seed for samples and held-out rows. The default is --seed."
    )
    skip_untrained: bool = local(False, bool, "Do not score the untrained model.")
    save_every: int | None = local(
        None, int, "Steps between checkpoints. The default is every five minutes.", POSITIVE
    )
    tensorboard: bool = local(False, bool, "Write loss curves to the run's tensorboard/ folder.")
    dry_run: bool = local(
        False, bool, "Check everything and show what the model will see, but write nothing."
    )
    restart_task: bool = local(False, bool, "Discard the unfinished task's steps.")
    overwrite: bool = local(False, bool, "Replace the run that is in --out.")
    amends: bool = local(False, bool, "The command changes a run and names no task.", hidden=True)
    validate: bool = option(
        False, bool, "Score the dev split, or a held-out part of train, and open no test file."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        exclusive = ["tasks", "order", "add", "forget", "undo", "forget_rows", "rebuild"]
        exclusive.append("rename_label" if self.rename_label else "drop_label")
        given = [flag(name) for name in exclusive if getattr(self, name) not in (None, False)]
        if len(given) > 1:
            raise MiniclError(
                f"{given[0]} and {given[1]} both say what to do with the run. Give one of them."
            )
        if self.overwrite and self.changes_a_run:
            raise MiniclError(
                f"--overwrite starts again, and {given[0]} changes the run that is there. Give one."
            )
        if self.relabels and self.into is None:
            raise MiniclError(f"{given[0]} needs the name of a task. Give it with --into.")
        if self.max_drop is not None and (self.overwrite or self.keep_base):
            other = "--overwrite" if self.overwrite else "--keep-base"
            raise MiniclError(
                f"--max-drop cannot take back what {other} does. Give them in separate commands."
            )
        if self.into is not None and not self.relabels and len(as_list(self.add)) != 1:
            raise MiniclError("--into goes with --add, and one file or folder.")
        if self.name is not None and len(as_list(self.add or self.tasks)) != 1:
            raise MiniclError("--name goes with one file or folder in --tasks or --add.")

    @property
    def relabels(self) -> bool:
        return self.rename_label is not None or self.drop_label is not None

    @property
    def trains(self) -> bool:
        return self.add is not None or not self.changes_a_run

    @property
    def changes_a_run(self) -> bool:
        """Whether the command takes its settings from the run, instead of having to repeat them."""
        has_value = any(x is not None for x in (self.add, self.forget, self.forget_rows))
        return has_value or self.undo or self.relabels or self.amends


OPTION_NAMES = [name for cls in (Plan, Settings, Training, DataOptions) for name in names_of(cls)]


@dataclass(frozen=True)
class Request:
    """A task that a command names, and the settings that hold for it alone."""

    source: str | Task
    own: Mapping[str, Any] = field(default_factory=dict)
    name: str | None = None

    @classmethod
    def of(cls, item: Any) -> "Request":
        """Convert a task, a path, or a mapping with a `path` or a `task`."""
        own = dict(item) if isinstance(item, Mapping) else {"path": item}
        source = own.pop("path", own.pop("task", None))
        name = own.pop("name", None)
        if not isinstance(source, str | os.PathLike | Task):
            raise MiniclError(
                f"A task is a Task, a path, or a table with a `path`, not {item!r:.80}."
            )
        allowed = [*READING, *TASK_SETTINGS]
        for key in own:
            if key in OPTION_NAMES and key not in allowed:
                raise MiniclError(
                    f"{key} holds for the whole run, so the task {source} cannot have its own."
                )
        refuse_unknown(own, allowed)
        return cls(source if isinstance(source, Task) else os.fspath(source), own, name)

    @property
    def asked_as(self) -> str:
        return self.source.name if isinstance(self.source, Task) else self.source


def requests_of(key: str, value: Any) -> list[Request]:
    """Convert the value of `tasks`, `add` or `watch`."""
    is_one = isinstance(value, str | Mapping) or not isinstance(value, Iterable)
    requests = [Request.of(item) for item in ([value] if is_one else value)]
    if not 0 < len(requests) <= MOST_TASKS:
        raise MiniclError(f"{flag(key)} takes from 1 to {MOST_TASKS} tasks, not {len(requests)}.")
    return requests


def task_names(plan: Plan) -> tuple[list[str], Path | None]:
    """Return the names of the tasks to learn, and the folder in which to look for them."""
    data = Path(plan.data).expanduser() if plan.data else None
    if plan.order:
        return list(ORDERS[plan.order]), data or fetch_order(plan.order)
    if plan.changes_a_run or plan.rebuild:
        return as_list(plan.add), data
    if data and not plan.tasks:
        known = ", ".join(map(task_name, list_tasks(data))) or "none"
        raise MiniclError(
            f"Say which tasks to learn, in order, with --tasks A,B,C. "
            f"Under {data} there are: {known}."
        )
    return as_list(plan.tasks) or list(BUILTIN), data
