"""Warn about flags of train.py that have no effect on the command at hand."""

from collections.abc import Collection, Sequence

from ..data.task import Task
from ..messages import warn
from ..settings import TASK_SETTINGS, TOKENIZATION
from ..utils.options import warn_no_effect
from .plan import READING, Plan
from .tasks import ResolvedTask

FIELD_FLAGS = ("input_field", "output_field", "no_header")
FILE_FLAGS = (
    *FIELD_FLAGS,
    *("instruction", "template", "no_instruction", "skip_incomplete", "encoding"),
)
SCORING_FLAGS = ("metric", "answer_after", "max_test", "one_reference")


def warn_about_plan(plan: Plan, given: Collection[str]) -> None:
    if plan.skip_untrained and (plan.score == "full" or plan.watch):
        warn(
            "With --skip-untrained there is no forward transfer, and no change on watched tasks, "
            "to report."
        )
    if plan.into:
        warn_no_effect(given, ("name", "preset"), "with --into")
    if plan.changes_a_run and not plan.add:
        idle = {*TASK_SETTINGS, *READING, "data", "data_seed", "preset"}
        idle |= {"save_every", "tensorboard", "compile", "grad_checkpointing"}
        if plan.watch:
            idle -= {*TOKENIZATION, *READING, "data", "data_seed", "preset"} - {"max_train"}
        if plan.preset == "strong":  # the others also say how a watched file is read
            idle.add("preset")
        if plan.keep_base:
            idle -= {"input_field", "encoding"}
        warn_no_effect(given, idle, "in a command that trains no task")


def warn_about_tasks(plan: Plan, given: Collection[str], resolved: Sequence[ResolvedTask]) -> None:
    new = [each for each in resolved if not each.is_learned]
    if plan.into and new and (record := new[0].record):
        options = new[0].task.options
        kept = vars(record.reading) | {"metric": record.definition.metric}
        changed = [name for name in SCORING_FLAGS if getattr(options, name) != kept[name]]
        warn_no_effect(given, changed, "with --into, since the task is scored as before")
    if not new:
        return
    if plan.changes_a_run and not plan.add and all(each.task.labels for each in new):
        warn_no_effect(given, ["max_target_length"], "on watched tasks, whose labels are ranked")
    if plan.keep_base:
        given = set(given) - {"input_field", "encoding"}
    files = [each.task for each in new if is_read_now(each)]
    if not files:
        warn_no_effect(given, FILE_FLAGS, "on tasks that are not read from a file")
    elif all(task.layout and task.layout != "trace" for task in files):
        warn_no_effect(given, FIELD_FLAGS, "on tasks in a benchmark's layout")
    elif not any(map(has_instruction, files)) and not plan.into:
        warn_no_effect(given, ["no_instruction"], "on these tasks, which have no instruction")


def is_read_now(resolved: ResolvedTask) -> bool:
    return isinstance(resolved.request.source, str) and resolved.task.recipe is not None


def has_instruction(task: Task) -> bool:
    return bool(task.layout or (task.recipe and "instruction" in task.recipe.parts))
