"""Train another run's stages again, from the examples that it stores."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

from ..core.adapters.state import read_notes
from ..core.messages import MiniclError, warn
from ..data.task import Task
from ..learner import Learner
from ..preparing import PreparedTask
from ..settings import TASK_SETTINGS, TaskSettings
from ..store.folder import RunFolder, checksum_of
from ..store.history import History
from ..store.manifest import Stage, TaskRecord
from ..store.records import by_delivery
from .plan import Plan

# A stage is prepared only when its turn comes. One that changes labels is then already done.
Step = Callable[[], PreparedTask | None]


def read_source(plan: Plan, folder: RunFolder) -> History:
    source = RunFolder(plan.rebuild or "")
    if source.path.resolve() == folder.path.resolve():
        raise MiniclError("--rebuild leaves the old run as it is. Give a new folder with --out.")
    history = History.read(source)
    manifest = history.manifest
    if manifest.is_unfinished or not manifest.stages:
        raise MiniclError(f"{source.path} is unfinished. Resume it before you rebuild it.")
    for number, stage, record in manifest.stage_records():
        if not stage.relabelled and not record.deliveries[-1].has_all:
            raise MiniclError(
                f"{source.path} cannot be rebuilt: it does not store all the rows that stage "
                f"{number} trained {record.name!r} on. That needs --rehearse all in every stage. "
                "Train a new run from the original files instead."
            )
        if not stage.replaced and not record.deliveries[-1].examples:
            raise MiniclError(
                f"{source.path} cannot be rebuilt: all the first rows of {record.name!r} were "
                "removed. Remove that task with --forget, or train a new run."
            )
    had_prompts = manifest.given_prompts or "kept" in read_notes(history.weights())["attributes"]
    if had_prompts and not plan.keep_base:
        warn(f"The --keep-base prompts of {source.path} are not carried over. Give them again.")
    return history


def plan_rebuild(
    learner: Learner, source: History, folder: RunFolder, given: Mapping[str, Any]
) -> list[Step]:
    """Return the steps that are left. The flags that are `given` replace each stage's settings."""
    history = learner.history
    own = {name: value for name, value in given.items() if name in TASK_SETTINGS}
    identity = checksum_of({"source": source.origin, "flags": own})
    if history.manifest.begun_stages and history.manifest.rebuilt_from != identity:
        raise MiniclError(
            f"{folder.path} holds another run, or a rebuild with other flags or of an earlier "
            "state. Use another --out, or start again with --overwrite."
        )
    for record in source.manifest.watched:
        if not history.manifest.task(record.name):
            history.store.put_examples("test", source.store.get_examples(record.test))
            history.watch(replace(record, untrained=None))

    steps: list[Step] = []
    for (number, stage), group in groupby(source.manifest.stage_records(), lambda each: each[:2]):
        records = [record for _, _, record in group]
        if not stage.relabelled and not records[0].deliveries[-1].examples:
            warn(f"Stage {number} is left out, since all of its training rows were removed.")
            continue
        values = vars(records[0].definition.tokenization) | vars(stage.training) | own
        settings = learner.settings.for_task(values)
        learner.check_general_prompts(settings.training)
        steps.append(partial(repeat_stage, learner, source, stage, records, settings))
    steps = steps[len(history.manifest.stages) :]
    history.begin_rebuild(identity, len(steps))
    return steps


def repeat_stage(
    learner: Learner,
    source: History,
    stage: Stage,
    records: list[TaskRecord],
    settings: TaskSettings,
) -> PreparedTask | None:
    if stage.relabelled:
        learner.relabel(stage.name, stage.relabelled)
        return None
    tasks = [last_delivery(source, record) for record in records]
    into = stage.name if stage.replaced else None
    if into:  # it has its own test rows, or none, and no others are held out
        settings = replace(
            settings, training=replace(settings.training, keep_test=not tasks[0].test)
        )
        tasks[0].options = replace(tasks[0].options, labels=tasks[0].labels)  # not the first ones
    prepared = learner.prepare(tasks, into=into, settings=settings)
    for task, record in zip(prepared.tasks, records):
        task.held_out = record.deliveries[-1].is_held_out
    return replace(prepared, data=stage.data)


def last_delivery(source: History, record: TaskRecord) -> Task:
    task = source.task(record)
    delivery, test = list(by_delivery(record, task.test))[-1]
    task.train, task.test = source.store.get_examples(delivery.examples), list(test)
    task.dev = source.store.get_examples(delivery.dev)
    return task
