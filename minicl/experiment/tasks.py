"""Reading a command's tasks, and finding which of them its run has learned or begun."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..checkpoint.folder import RunFolder
from ..checkpoint.history import History
from ..checkpoint.manifest import Manifest, TaskRecord
from ..data.loading import cut_down
from ..data.paths import TaskNotFound, match_whole_name
from ..data.task import Task, fingerprint, suitable_metric
from ..learner import find_name
from ..messages import MiniclError, warn
from ..settings import RULES
from . import resume
from .plan import Plan, Request, data_options, open_task, task_names


@dataclass
class Found:
    task: Task
    request: Request
    record: TaskRecord | None = None  # if the run has begun this task, or it gets more data
    is_learned: bool = False


@dataclass
class Gatherer:
    plan: Plan
    folder: RunFolder
    old: History | None
    values: Mapping[str, Any]  # the run's settings, beneath those that were given
    given: Mapping[str, Any]
    data: Path | None = None

    def values_for(self, request: Request, record: TaskRecord | None = None) -> dict[str, Any]:
        values = {**self.values, **request.own}
        if (
            record and self.plan.into
        ):  # as that task was read and trained, unless flags say otherwise
            reading = dict(record.description["options"])
            if self.given.keys() & {"instruction", "no_instruction"}:
                reading |= {"instruction": None, "no_instruction": False}
            if self.given.keys() & {"template", "input_field"}:
                reading |= {"template": None, "input_field": None}
            values = {**self.values, **reading, **record.settings, **self.given, **request.own}
        if (
            record and record.settings.get("rules", RULES) < RULES
        ):  # a task keeps the rules that it began under
            values |= {name: record.settings[name] for name in ("rules", "chat")}
        return values

    def open(self, request: Request, record: TaskRecord | None = None, **keywords: Any) -> Task:
        values = self.values_for(request, record)
        if isinstance(
            request.source, Task
        ):  # it is read already, and can still be sampled and scored otherwise
            task, options = copy.copy(request.source), data_options(values)
            task.name, task.metric = request.name or task.name, options.metric or task.metric
            task.data_seed = values.get("data_seed")
            cut_down(task, options)
            return task
        name = (
            record.name
            if record and record.asked_as == request.asked_as and not request.name
            else request.name
        )
        task = open_task(request.source, self.data, data_options(values), name=name, **keywords)
        task.data_seed = values.get("data_seed")
        if values.get("dp_epsilon") is not None and not task.options.metric and not task.layout:
            task.metric = suitable_metric(
                task.test, task.options
            )  # the private answers must have no say
        return task

    def gather(
        self, asked: list[Request] | None, watched: list[Request]
    ) -> tuple[list[Found], list[Found]]:
        """The tasks to learn, and those to watch."""
        names, self.data = task_names(self.plan)
        requests = asked or [Request(name) for name in names]
        if self.plan.name:
            requests[0].name = self.plan.name
        if self.old and self.plan.into:
            found = [self.more_data(self.old.manifest, requests[0])]
        else:
            found = self.tasks(requests)
        known = [task.asked_as for task in self.old.manifest.watched] if self.old else []
        new = [request for request in watched if request.asked_as not in known]
        return found, [Found(self.open_watched(request), request) for request in new]

    def open_watched(self, request: Request) -> Task:
        """With the labels of the whole test split, since a sample may lack some."""
        task = self.open(request, need_train=False)
        whole = self.open(replace(request, own=request.own | {"max_test": None}), need_train=False)
        task.labels = whole.labels or whole.labels_in(whole.test)
        return task

    def tasks(self, requests: list[Request]) -> list[Found]:
        finished, unfinished = self.begun(self.old.manifest, requests) if self.old else ([], [])
        taken = [task.name for task in self.old.manifest.tasks] if self.old else []
        found: dict[str, Found] = {}
        for index, request in enumerate(requests):
            record = (
                [*finished, *unfinished][index] if index < len(finished) + len(unfinished) else None
            )
            is_learned = index < len(finished)
            is_file = not isinstance(request.source, Task)
            if (
                record
                and is_file
                and resume.is_named(request, record)
                and not (self.plan.add and is_learned)
            ):
                reading = data_options(self.values_for(request, record)).saved()
                resume.refuse_differences(
                    self.folder, record.description["options"], reading, task=record.name
                )
            task = (
                self.reopen(request, finished[index]) if is_learned else self.open(request, record)
            )
            if task is None:
                assert self.old and record
                task = self.old.task(record)
            elif self.plan.add and is_learned and resume.changed_split(finished[index], task):
                raise resume.name_is_taken(self.folder, task.name)
            elif record:
                resume.refuse_other_task(self.folder, index + 1, record, task, is_learned)
            if task.name in found:
                raise MiniclError(f"Two tasks are named {task.name!r}. Rename a file or a folder.")
            if not record and task.name in taken:
                raise resume.name_is_taken(self.folder, task.name)
            found[task.name] = Found(task, request, record, is_learned)
        return list(found.values())

    def reopen(self, request: Request, record: TaskRecord) -> Task | None:
        """A learned task needs no files. They are read only so that a change is noticed."""
        try:
            return self.open(request, record)
        except MiniclError as error:
            if self.plan.add and not isinstance(
                error, TaskNotFound
            ):  # a new file under an old name
                raise MiniclError(
                    f"{error} {resume.name_is_taken(self.folder, record.name)}"
                ) from error
            resume.excuse_unreadable(request.asked_as, record, error)
            return None

    def begun(
        self, manifest: Manifest, requests: list[Request]
    ) -> tuple[list[TaskRecord], list[TaskRecord]]:
        """The run's records of the first of these requests: the finished ones, and the one in progress."""
        in_progress = manifest.progress.stage.tasks if manifest.progress else []
        unfinished = [task for task in manifest.planned if task.name in in_progress]
        if in_progress and not unfinished:
            raise self.unfinished(manifest)  # it was getting more data
        if self.plan.changes_a_run:
            finished = []  # the same command again finds its first tasks learned
            for request in requests:
                known = [task for task in manifest.tasks if resume.is_named(request, task)]
                if not known:
                    break
                finished.append(known[0])
            if len(manifest.planned) > len(requests) - len(finished):
                raise self.unfinished(manifest)
            return finished, unfinished
        begun = [*manifest.tasks, *unfinished]
        is_joint = any(stage.tasks != [stage.name] for stage in manifest.begun_stages)
        if len(requests) < len(begun) or (is_joint and len(requests) != len(begun)):
            known_names = ", ".join(task.name for task in begun)
            mend = "Keep those, or use --add, or another --out." + (
                resume.RESTART if unfinished else ""
            )
            raise MiniclError(
                f"{self.folder.path} is a run of {manifest.method} on {known_names}. {mend}"
            )
        return manifest.tasks, unfinished

    def more_data(self, manifest: Manifest, request: Request) -> Found:
        names = [task.name for task in manifest.tasks]
        record = manifest.tasks[find_name(self.plan.into or "", names, match_whole_name)]
        found = Found(self.open(request, record, need_test=False), request, record)
        last = manifest.begun_stages[-1]
        is_same = (last.name, last.data) == (record.name, self.mark_of(found))
        if manifest.planned or (manifest.progress and not is_same):
            raise self.unfinished(manifest)
        if is_same and not manifest.progress:
            warn(
                f"{request.asked_as} is what {record.name!r} learned last, so it is not learned again."
            )
            found.is_learned = True
        return found

    def mark_of(self, found: Found) -> str:
        """Tells more data from other data. Of private data, only the name may be kept."""
        is_private = self.values_for(found.request, found.record).get("dp_epsilon") is not None
        return found.request.asked_as if is_private else fingerprint(found.task.train)

    def unfinished(self, manifest: Manifest) -> MiniclError:
        name = manifest.progress.stage.name if manifest.progress else manifest.planned[0].name
        return MiniclError(
            f"{self.folder.path} has not finished {name!r}. Resume it with the command and the data that began it."
            + resume.RESTART
        )
