"""Read a command's tasks, and find out which of them the run has already learned or begun."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..core.messages import MiniclError, warn
from ..data.benchmarks.builtin import BUILTIN
from ..data.benchmarks.fetch import fetch_order
from ..data.benchmarks.orders import ORDERS
from ..data.example import fingerprint
from ..data.files.paths import TaskNotFound, list_tasks, task_name
from ..data.loading import open_task, resampled
from ..data.options import DataOptions
from ..data.task import Task, suitable_metric
from ..store.folder import RunFolder
from ..store.history import History
from ..store.manifest import Manifest, TaskRecord
from ..store.names import find_task
from . import resume
from .commands import READING, Add, Amend, Rebuild, Train, Undo, Update
from .requests import Request
from .resolve import Resolver


@dataclass(frozen=True)
class ResolvedTask:
    task: Task
    request: Request
    record: TaskRecord | None = None  # if the run has begun this task, or it gets more data
    is_learned: bool = False
    data: str | None = None  # for more data, its `data_fingerprint`


@dataclass(frozen=True)
class Reader:
    command: Amend
    folder: RunFolder
    old: History | None
    resolver: Resolver
    data: Path | None

    def open(self, request: Request, options: DataOptions, **keywords: Any) -> Task:
        keywords.setdefault("name", request.name)
        if isinstance(request.source, Task):
            task = resampled(request.source, request.name, options)
        else:
            task = open_task(request.source, self.data, options, **keywords)
            is_private = self.resolver.task(request, None, {}).training.is_private
            if is_private and not options.metric and not task.layout:
                task.metric = suitable_metric(task.test, options)  # without the private answers
        task.data_seed = self.resolver.values.get("data_seed")
        return task

    def open_begun(self, request: Request, record: TaskRecord, is_learned: bool) -> Task | None:
        """Read a task that the run knows, to notice a change. A learned one may be gone."""
        options = self.resolver.reading(request, record)
        is_added_again = isinstance(self.command, Add) and is_learned
        if (
            isinstance(request.source, str)
            and not is_added_again
            and resume.is_named(request, record)
        ):
            saved = record.reading.saved()
            if not record.definition.recipe.from_file:  # such as a built-in task
                saved = {name: saved[name] for name in ("max_train", "max_test", "metric")}
            resume.refuse_differences(self.folder, saved, options.saved(), task=record.name)
        name = record.name if record.asked_as == request.asked_as else None
        try:
            return self.open(request, options, name=request.name or name)
        except MiniclError as error:
            if not is_learned:
                raise
            if is_added_again and not isinstance(error, TaskNotFound):
                taken = resume.name_is_taken(self.folder, record.name)
                raise MiniclError(f"{error} {taken}") from error
            if is_added_again and not resume.is_same_path(request, record):
                raise
            resume.excuse_unreadable(request, record, error)
            return None

    def to_learn(self, requests: list[Request]) -> list[ResolvedTask]:
        finished, unfinished = self.begun(self.old.manifest, requests) if self.old else ([], [])
        records = [*finished, *unfinished]
        taken = [record.name for record in self.old.manifest.tasks] if self.old else []
        found: dict[str, ResolvedTask] = {}
        for index, request in enumerate(requests):
            if index < len(records):
                resolved = self.known(request, records[index], index + 1, index < len(finished))
            else:
                task = self.open(request, self.resolver.reading(request, None))
                resolved = ResolvedTask(task, request)
            name = resolved.task.name
            if name in found:
                raise MiniclError(f"Two tasks are named {name!r}. Rename a file or a folder.")
            if not resolved.record and name in taken:
                raise resume.name_is_taken(self.folder, name)
            found[name] = resolved
        return list(found.values())

    def known(
        self, request: Request, record: TaskRecord, number: int, is_learned: bool
    ) -> ResolvedTask:
        assert self.old
        record = self.old.manifest.as_first_learned(record)
        task = self.open_begun(request, record, is_learned)
        if task is None:
            return ResolvedTask(self.old.task(record), request, record, is_learned)
        # A private task has no fingerprints, so its name alone would pass for its data.
        is_named_privately = (
            isinstance(self.command, Train) and self.command.name and not record.fingerprints
        )
        must_be_same = (isinstance(self.command, Add) and is_learned) or is_named_privately
        if must_be_same and resume.is_other_data(self.old, request, record, task):
            raise resume.other_data(self.folder, record, is_learned)
        resume.refuse_other_task(self.folder, number, record, task, is_learned)
        if resume.is_other_private_data(self.old, request, record, task):
            raise resume.other_data(self.folder, record, is_learned)
        return ResolvedTask(task, request, record, is_learned)

    def begun(
        self, manifest: Manifest, requests: list[Request]
    ) -> tuple[list[TaskRecord], list[TaskRecord]]:
        """Return the records of the leading requests: the finished ones, and any in progress."""
        in_progress = manifest.progress.stage.tasks if manifest.progress else ()
        unfinished = [record for record in manifest.planned if record.name in in_progress]
        if in_progress and not unfinished:  # an old task was getting more data
            raise self.unfinished(manifest)
        if not isinstance(self.command, Train):
            finished = []  # a repeated command finds its first tasks learned
            for request in requests:
                known = [record for record in manifest.tasks if resume.is_named(request, record)]
                if not known:
                    break
                finished.append(known[0])
            if len(manifest.planned) > len(requests) - len(finished):
                raise self.unfinished(manifest)
            return finished, unfinished

        names = [record.name for record in (*manifest.tasks, *unfinished)]
        is_joint = any(stage.tasks != (stage.name,) for stage in manifest.begun_stages)
        is_demo = (
            not (self.command.tasks or self.command.order) and names[0] != requests[0].asked_as
        )
        if is_demo or len(requests) < len(names) or (is_joint and len(requests) != len(names)):
            raise MiniclError(
                f"{self.folder.path} is a run of {manifest.method} on {', '.join(names)}. Name "
                "those in --tasks, or use --add, or another --out."
                + (resume.RESTART if unfinished else "")
            )
        return list(manifest.tasks), unfinished

    def more_data(self, manifest: Manifest, request: Request, into: str) -> ResolvedTask:
        record = find_task(into, manifest.tasks, is_whole=True)
        options, recipe = self.resolver.reading_more(request, record)
        task = self.open(request, options, need_test=False, recipe=recipe)
        training = self.resolver.task(request, record, manifest.settings_for_more(record)).training
        data = data_fingerprint(task, request, training.is_private)
        last = manifest.begun_stages[-1]
        is_repeated = (last.name, last.data) == (record.name, data)
        if manifest.planned or (manifest.progress and not is_repeated):
            raise self.unfinished(manifest)
        is_learned = is_repeated and not manifest.progress
        if is_learned:
            warn(
                f"{request.asked_as} is what {record.name!r} learned last, "
                "so it is not learned again."
            )
        return ResolvedTask(task, request, record, is_learned, data)

    def to_watch(self, request: Request) -> ResolvedTask:
        options = self.resolver.reading(request, None)
        task = self.open(request, options, need_train=False)
        # A sample may lack some of the labels.
        complete = self.open(request, replace(options, max_test=None), need_train=False)
        task.labels = task.public_labels = complete.labels or complete.public_labels
        return ResolvedTask(task, request)

    def unfinished(self, manifest: Manifest) -> MiniclError:
        name = manifest.progress.stage.name if manifest.progress else manifest.planned[0].name
        return MiniclError(
            f"{self.folder.path} has not finished {name!r}. Resume it with the command and the "
            f"data that began it.{resume.RESTART}"
        )


def resolve_tasks(
    command: Amend,
    folder: RunFolder,
    old: History | None,
    resolver: Resolver,
    requests: dict[str, list[Request]],
) -> tuple[list[ResolvedTask], list[ResolvedTask]]:
    """Return the tasks to learn and the new tasks to watch. `requests` is by flag."""
    data = Path(command.data).expanduser() if command.data else None
    asked = requests.get("tasks") or requests.get("add") or []
    if isinstance(command, Train) and command.order:
        asked, data = list(map(Request, ORDERS[command.order])), data or fetch_order(command.order)
    elif isinstance(command, Train) and not asked:
        if data:
            known_tasks = ", ".join(map(task_name, list_tasks(data))) or "none"
            raise MiniclError(
                f"Say which tasks to learn, in order, with --tasks A,B,C. "
                f"Under {data} there are: {known_tasks}."
            )
        asked = list(map(Request, BUILTIN))
    if isinstance(command, Train | Add) and command.name:
        asked = [replace(asked[0], name=command.name)]
    if old and old.manifest.stages_to_rebuild and not isinstance(command, Rebuild):
        raise MiniclError(f"{folder.path} is being rebuilt. Repeat that command to finish it.")

    reader, tasks = Reader(command, folder, old, resolver, data), []
    if old and isinstance(command, Update):
        tasks = [reader.more_data(old.manifest, asked[0], command.into or "")]
    elif not isinstance(command, Rebuild | Undo):
        tasks = reader.to_learn(asked)

    known = {record.asked_as: record for record in old.manifest.watched} if old else {}
    new = []
    for request in requests.get("watch", []):
        if record := known.get(request.asked_as):
            given = {x: y for x, y in {**resolver.given, **request.own}.items() if x in READING}
            if "add" not in requests:  # otherwise the flags are for the added task
                resume.refuse_differences(folder, record.reading.saved(), given, task=record.name)
        else:
            new.append(reader.to_watch(request))
    return tasks, new


def data_fingerprint(task: Task, request: Request, is_private: bool) -> str:
    """Identify more data for a task. Of private data, only the path may be stored."""
    return request.asked_as if is_private else fingerprint(task.train)
