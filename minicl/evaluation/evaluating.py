"""Score a run on a task that the user gives, whether the run knows its name or not."""

from dataclasses import replace

from ..core.messages import MiniclError
from ..core.settings import Decoding
from ..data.deliveries import warn_about_wording, with_current_names
from ..data.files.paths import match_whole_name
from ..data.task import Task
from ..inference.answering import answer, warn_if_ranked
from ..inference.routing import route, shared_tokenization
from ..preparing import define
from ..store.names import find_task
from ..store.run import Run
from .scoring import scored_answers


def evaluate(run: Run, task: Task, decoding: Decoding) -> float:
    if not isinstance(task, Task):
        raise MiniclError("evaluate takes a Task(name, test=[(prompt, answer), ...]).")
    records, record = run.manifest.records, None
    is_known = match_whole_name(task.name, [each.name for each in records]) is not None
    if is_known or (run.method.needs_task_id and run.tasks):
        record = run.with_overrides(find_task(task.name, records, is_whole=True))
    if record and record.definition.renamed:
        task = with_current_names(task, record.definition.spellings, task.name)
    tokenization = record.definition.tokenization if record else shared_tokenization(run)
    settings = replace(run.settings.for_task({}), tokenization=tokenization)
    task, definition = define(task, settings, run.network.vocabulary)
    examples = task.require("test")
    task.warn_about_scores()

    routes = route(run, examples, read_as=record, where=f"Task {task.name!r}, test")
    warn_if_ranked(routes, decoding)
    if record is None:
        return definition.mean_score(examples, [x.text for x in answer(run, routes, decoding)])
    warn_about_wording(record.name, record.definition.recipe, examples)
    if record.definition.ranks_labels:
        definition = replace(definition, labels=record.definition.labels)
    return definition.mean_score(examples, scored_answers(run, record, routes, decoding))
