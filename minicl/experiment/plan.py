"""What a training command asks for: the run's own flags, and the tasks with their settings."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from ..data.benchmarks import ORDERS
from ..data.builtin import BUILTIN
from ..data.fetch import fetch_order
from ..data.loading import DataOptions, cut_down, find_task, list_tasks, load_task, task_name
from ..data.task import Task
from ..learner import DEFAULT_MODEL
from ..messages import MiniclError
from ..methods import DEFAULT_METHOD, METHODS
from ..settings import TASK_SETTINGS, Settings, Training
from ..utils.options import NOT_BLANK, POSITIVE, Options, as_list, flag, option, refuse_unknown
from .presets import PRESETS

MOST_TASKS = 1000
SCORING = ("all", "ends", "full")
READING = [entry.name for entry in fields(DataOptions) if not entry.metadata.get("hidden")]


@dataclass(frozen=True)
class Plan(Options):
    """The run."""

    method: str = option(DEFAULT_METHOD, str, f"{', '.join(METHODS)}, or your own as FILE.py:CLASS")
    model: str = option(DEFAULT_MODEL, str, "a Hugging Face id, or a folder", local=True)
    data: str | None = option(None, str, "where tasks are found, at any depth", local=True)
    tasks: str | list[str] | None = option(
        None, str, "in order: names under --data, or paths", many=True, local=True
    )
    order: str | None = option(
        None, str, "a published order; fetched if no --data", choices=tuple(ORDERS), local=True
    )
    add: str | list[str] | None = option(
        None, str, "more tasks for the run in --out", many=True, local=True
    )
    into: str | None = option(None, str, "the old task that --add gives more data for", local=True)
    name: str | None = option(
        None, str, "of the task that --add gives (default: its file's)", NOT_BLANK, local=True
    )
    forget: str | None = option(None, str, "remove this task from the run in --out", local=True)
    watch: str | list[str] | None = option(
        None, str, "tasks to score, and never learn", many=True, local=True
    )
    keep_base: str | None = option(
        None, str, "routed_lora: prompts like these get no branch", local=True
    )
    preset: str | None = option(
        None, str, "a set of settings; explicit flags win", choices=tuple(PRESETS)
    )
    out: str = option("ckpt", str, "the run's folder", local=True)
    score: str = option(
        "all", str, "ends: the new task and the last row; full: unlearned ones too", choices=SCORING
    )
    data_seed: int | None = option(
        None, int, "fixes samples and held-out parts (default: the seed)"
    )
    skip_untrained: bool = option(False, bool, "do not score the untrained model", local=True)
    save_every: int | None = option(
        None, int, "steps between checkpoints (default: by time)", POSITIVE, local=True
    )
    tensorboard: bool = option(
        False, bool, "write live curves into the run's tensorboard/", local=True
    )
    dry_run: bool = option(
        False, bool, "check everything, show what the model will see, write nothing", local=True
    )
    restart_task: bool = option(
        False, bool, "drop the unfinished task's steps; keep finished tasks", local=True
    )
    overwrite: bool = option(False, bool, "start again in a used --out", local=True)
    amends: bool = option(
        False, bool, "the command names no task, and changes the run", local=True, hidden=True
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        given = [
            flag(name)
            for name in ("tasks", "order", "add", "forget")
            if getattr(self, name) is not None
        ]
        if given[1:]:
            raise MiniclError(
                f"{given[0]} and {given[1]} both say which tasks the run has. Give one of them."
            )
        if self.overwrite and self.changes_a_run:
            raise MiniclError(
                f"--overwrite starts again, and {given[0]} changes the run that is there. Give one."
            )
        for name in ("into", "name"):
            if getattr(self, name) is not None and len(as_list(self.add)) != 1:
                raise MiniclError(f"{flag(name)} goes with --add, and one file or folder.")

    @property
    def changes_a_run(self) -> bool:
        return self.add is not None or self.forget is not None or self.amends


OPTION_NAMES = [
    entry.name for cls in (Plan, Settings, Training, DataOptions) for entry in fields(cls)
]


@dataclass
class Request:
    """A task to learn, and the settings that hold for it alone."""

    source: str | Task
    own: dict[str, Any] = field(default_factory=dict)
    name: str | None = None

    @classmethod
    def of(cls, item: Any) -> "Request":
        """From a task, a path, or a mapping with a `path` or a `task`."""
        own = dict(item) if isinstance(item, Mapping) else {"path": item}
        source, name = own.pop("path", own.pop("task", None)), own.pop("name", None)
        if not isinstance(source, str | os.PathLike | Task):
            raise MiniclError(
                f"A task is a Task, a path, or a table with a `path`, not {item!r:.80}."
            )
        if whole_run := [
            key for key in own if key in OPTION_NAMES and key not in (*READING, *TASK_SETTINGS)
        ]:
            raise MiniclError(
                f"{whole_run[0]} holds for the whole run, so the task {source} cannot have its own."
            )
        refuse_unknown(own, [*READING, *TASK_SETTINGS])
        return cls(source if isinstance(source, Task) else os.fspath(source), own, name)

    @property
    def asked_as(self) -> str:
        return self.source.name if isinstance(self.source, Task) else self.source


def data_options(values: Mapping[str, Any]) -> DataOptions:
    given = {"one_reference": values.get("preset") == "paper"} | dict(values)
    for name in (values.get("preset"), (values.get("order") or "").rstrip("123456")):
        if name in ("olora", "trace"):
            given["benchmark"] = name
    if values.get("data_seed") is not None:
        given["seed"] = values["data_seed"]
    return DataOptions.among(given)


def open_task(name: str, data: Path | None, options: DataOptions, /, **keywords: Any) -> Task:
    """`keywords` are those of `load_task`."""
    if data is None and name in BUILTIN and not Path(name).exists():
        task = BUILTIN[name]()
        task.name, task.metric, task.options = (
            keywords.get("name") or name,
            options.metric or task.metric,
            options,
        )
        cut_down(task, options)
        return task
    return load_task(find_task(name, data), options, **keywords)


def task_names(plan: Plan) -> tuple[list[str], Path | None]:
    """The names to look for, and where."""
    data = Path(plan.data).expanduser() if plan.data else None
    if plan.order:
        return list(ORDERS[plan.order]), data or fetch_order(plan.order)
    if plan.changes_a_run:
        return as_list(plan.add), data
    if data and not plan.tasks:
        known = ", ".join(map(task_name, list_tasks(data))) or "none"
        raise MiniclError(
            f"Say which tasks to learn, in order, with --tasks A,B,C. Under {data} there are: {known}."
        )
    return as_list(plan.tasks) or list(BUILTIN), data
