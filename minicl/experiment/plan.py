"""What a training command asks for, checked against the data and against the run that its folder already holds."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from ..checkpoint.folder import RunFolder
from ..data.benchmarks import ORDERS
from ..data.builtin import BUILTIN
from ..data.fetch import fetch_order
from ..data.finding import SUFFIXES, match_name
from ..data.loading import DataOptions, TaskNotFound, cut_down, find_task, list_tasks, load_task, task_name
from ..data.task import Example, Task, fingerprint, suitable_metric
from ..learner import DEFAULT_MODEL
from ..messages import MiniclError, warn
from ..methods import DEFAULT_METHOD, METHODS
from ..utils.options import POSITIVE, Options, as_list, flag, option

SPLITS = ("train", "dev", "test")
FINISHED = " A finished task needs no files, so they may also be moved away."
RESTART = " To drop only the unfinished task, add --restart-task."
Entry = dict[str, Any]  # a task in the manifest


@dataclass(frozen=True)
class Plan(Options):
    """The run."""

    method: str = option(DEFAULT_METHOD, str, "see docs/methods.md", choices=tuple(METHODS))
    model: str = option(DEFAULT_MODEL, str, "a Hugging Face id, or a folder", local=True)
    data: str | None = option(None, str, "where tasks are found, at any depth", local=True)
    tasks: str | list[str] | None = option(None, str, "in order: names under --data, or paths", many=True, local=True)
    order: str | None = option(None, str, "a published order; fetched if no --data", choices=tuple(ORDERS), local=True)
    preset: str | None = option(None, str, "the published settings; explicit flags win", choices=("paper",))
    out: str = option("ckpt", str, "the run's folder", local=True)
    score: str = option("all", str, "ends: only the task just learned, and the final row", choices=("all", "ends"))
    skip_untrained: bool = option(False, bool, "do not score the untrained model", local=True)
    save_every: int | None = option(None, int, "steps between checkpoints (default: by time)", POSITIVE, local=True)
    dry_run: bool = option(False, bool, "check everything, show a prompt per task, write nothing", local=True)
    restart_task: bool = option(False, bool, "drop the unfinished task's steps; keep finished tasks", local=True)
    overwrite: bool = option(False, bool, "start again in a used --out", local=True)


def data_options(values: Mapping[str, Any]) -> DataOptions:
    given = {entry.name: values[entry.name] for entry in fields(DataOptions) if entry.name in values}
    given.setdefault("one_reference", values.get("preset") == "paper")
    return DataOptions(**given)


def open_task(name: str, data: Path | None, options: DataOptions, need_train: bool = True) -> Task:
    if data is None and name in BUILTIN and not Path(name).exists():
        task = BUILTIN[name]()
        task.metric = options.metric or task.metric
        cut_down(task, options)
        return task
    return load_task(find_task(name, data), options, need_train=need_train)


def task_names(plan: Plan) -> tuple[list[str], Path | None]:
    """The names to look for, and where."""
    data = Path(plan.data).expanduser() if plan.data else None
    if plan.tasks and plan.order:
        raise MiniclError("--tasks and --order both say which tasks to learn. Give one of them.")
    if plan.order:
        return list(ORDERS[plan.order]), data or fetch_order(plan.order)
    if data and not plan.tasks:
        known = ", ".join(map(task_name, list_tasks(data))) or "none"
        raise MiniclError(f"Say which tasks to learn, in order, with --tasks A,B,C. Under {data} there are: {known}.")
    return as_list(plan.tasks) or list(BUILTIN), data


def describe_task(task: Task, asked_as: str, is_private: bool) -> Entry:
    prints = {split: fingerprint(getattr(task, split)) for split in SPLITS}
    entry = {"name": task.name, "asked_as": asked_as, "metric": task.metric, "layout": task.layout}
    return entry | {"fingerprints": None if is_private else prints | {"held_out": task.held_out}}


def stored_task(folder: RunFolder, entry: Entry) -> Task:
    """A learned task's test split, from the run's own copy."""
    rows = folder.get_json(entry["test"])
    test = [Example(prompt, tuple(answers), span and tuple(span)) for prompt, answers, span in rows]
    return Task(entry["name"], test=test, metric=entry["metric"], layout=entry["layout"])


def store_task(folder: RunFolder, task: Task) -> str:
    return folder.put_json("test", [[example.prompt, example.answers, example.input_span] for example in task.test])


def gather_tasks(
    plan: Plan, options: DataOptions, is_private: bool, folder: RunFolder, run: Mapping[str, Any] | None
) -> list[tuple[Task, Entry]]:
    """Every task with its entry for the manifest. Those that `run` has learned need no files."""
    names, data = task_names(plan)
    learned, is_joint = len(run["matrix"]) if run else 0, plan.method == "joint"
    begun = [] if not run else run["tasks"] if is_joint else run["tasks"][: learned + bool(run["progress"])]
    if len(names) < len(begun) or (is_joint and begun and len(names) != len(begun)):
        known = ", ".join(entry["name"] for entry in begun)
        mend = "Keep those, or use another --out." + RESTART * (len(begun) > learned)
        raise MiniclError(f"{folder.path} is a run of {plan.method} on {known}. {mend}")
    found: dict[str, tuple[Task, Entry]] = {}
    for index, name in enumerate(names):
        if index < learned:
            task, entry = stored_task(folder, begun[index]), begun[index]
            if current := reopen_learned(name, entry, data, options):
                refuse_other_task(folder, index, entry, describe_task(current, name, is_private), FINISHED)
        else:
            task = open_task(name, data, options)
            if is_private and not options.metric and not task.layout:
                task.metric = suitable_metric(task.test)  # the private answers must have no say
            entry = describe_task(task, name, is_private)
            if index < len(begun):
                refuse_other_task(folder, index, begun[index], entry, RESTART)
                entry = begun[index]
        if task.name in found:
            raise MiniclError(f"Two tasks are named {task.name!r}. Rename a file or a folder.")
        found[task.name] = task, entry
    return list(found.values())


def refuse_other_task(folder: RunFolder, index: int, old: Entry, new: Entry, mend: str) -> None:
    if new["name"] != old["name"]:
        raise MiniclError(
            f"Task {index + 1} of {folder.path} is {old['name']!r}, not {new['name']!r}. "
            "Add new tasks at the end, or use another --out, or start again with --overwrite."
            + mend
            * (mend == RESTART)
        )
    for split in SPLITS if old["fingerprints"] and new["fingerprints"] else ():
        if old["fingerprints"][split] != new["fingerprints"][split]:
            raise MiniclError(
                f"The {split} data of task {old['name']!r} has changed since {folder.path} used it. Restore it, "
                f"or start again with --overwrite.{mend}"
            )


def reopen_learned(name: str, entry: Entry, data: Path | None, options: DataOptions) -> Task | None:
    """The task if its files can still be read, so that a change is noticed."""
    try:
        return open_task(name, data, options)
    except MiniclError as error:
        stem = Path(name).stem if Path(name).suffix.lower() in SUFFIXES else Path(name).name
        if name != entry["asked_as"] and match_name(stem, [entry["name"]]) is None:
            raise MiniclError(f"{error} At this place, the run has learned {entry['name']!r}.") from error
        if not isinstance(error, TaskNotFound):
            warn(f"Task {entry['name']!r} is learned. Its files are no longer a whole task, and are not looked at.")
        return None


def refuse_differences(folder: RunFolder, old: Mapping[str, Any], new: Mapping[str, Any], tasks_begun: int) -> None:
    def part(name: str, value: Any) -> Any:  # a list with a value per task may grow with the tasks
        if name.startswith("lambda"):
            return (value if isinstance(value, list) else [value] * tasks_begun)[:tasks_begun]
        return value

    changes = [
        f"{flag(name)} was {old[name]}, and is now {value}"
        for name, value in new.items()
        if name in old and part(name, old[name]) != part(name, value)
    ]
    if changes:
        raise MiniclError(
            f"{folder.path} holds a run with other settings: {'; '.join(changes)}. "
            "Repeat its settings to resume, or use another --out, or start again with --overwrite."
        )


def recorded(*options: Options | DataOptions) -> dict[str, Any]:
    values = [each.saved() if isinstance(each, Options) else asdict(each) for each in options]
    return {name: value for each in values for name, value in each.items()}
