"""Warn about flags of train.py that have no effect on the command at hand."""

from collections.abc import Collection, Mapping, Sequence
from statistics import median
from typing import Any

from ..core.messages import MiniclError, log, warn
from ..core.methods import RoutedLoRA
from ..core.methods.base import hook_of
from ..core.utils.options import names_of, warn_no_effect
from ..data.files.records import field_name
from ..data.task import Task
from ..learner import Learner
from ..preparing import PreparedTask
from ..settings import TASK_SETTINGS, TOKENIZATION, StageTraining
from ..store.manifest import TaskRecord
from .plan import READING, Plan
from .tasks import ResolvedTask

FIELD_FLAGS = ("input_field", "output_field", "no_header")
FILE_FLAGS = (
    *FIELD_FLAGS,
    *("choices_field", "documents"),
    *("instruction", "template", "no_instruction", "skip_incomplete", "encoding"),
)
SCORING_FLAGS = ("metric", "answer_after", "one_reference")
STEP_FLAGS = {"save_every", "tensorboard", "compile", "grad_checkpointing"}
MANY_LABELS, SHORT_PROMPT = 10, 100  # from and up to which, in tokens, a head is suggested


def warn_about_plan(plan: Plan, given: Collection[str]) -> None:
    if plan.skip_untrained and (plan.score == "full" or plan.watch):
        warn(
            "With --skip-untrained there is no forward transfer, and no change on watched tasks, "
            "to report."
        )
    if plan.into:
        warn_no_effect(given, ("name", "preset"), "with --into")
    elif plan.trains:
        warn_no_effect(given, ["keep_test"], "without --into")
    if plan.dry_run:
        warn_no_effect(given, ("json", "max_drop"), "with --dry-run")
    if plan.rebuild and not plan.watch:
        idle = {*READING, "data", "data_seed", "preset"}
        idle -= {"input_field", "encoding"} if plan.keep_base else set()
        warn_no_effect(given, idle, "with --rebuild, which reads no file")
    if not plan.trains:
        idle = {*TASK_SETTINGS, *READING, *STEP_FLAGS, "data", "data_seed", "preset", "max_drop"}
        if plan.watch:
            idle -= {*TOKENIZATION, *READING, "data", "data_seed", "preset"} - {"max_train"}
        if plan.preset == "strong":  # the others also say how a watched file is read
            idle.add("preset")
        if plan.keep_base:
            idle -= {"input_field", "encoding"}
        if plan.forget_rows:
            idle -= {"input_field", "encoding", "no_header"}
        warn_no_effect(given, idle, "in a command that trains no task")


def warn_about_tasks(plan: Plan, given: Collection[str], resolved: Sequence[ResolvedTask]) -> None:
    new = [each for each in resolved if not each.is_learned]
    if plan.into and new and (record := new[0].record):
        options = new[0].task.options
        kept = vars(record.reading) | {"metric": options.metric and record.definition.metric}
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


def advise_on_heads(learner: Learner, given: Collection[str], work: Sequence[PreparedTask]) -> None:
    if work and all(prepared.training.head for prepared in work):
        idle = {*names_of(StageTraining), *STEP_FLAGS} - {"head", "rehearse", "keep_test"}
        warn_no_effect(given, idle, "on a task with --head, which takes no training steps")
    for prepared in work if isinstance(learner.adapters.method, RoutedLoRA) else ():
        task = prepared.tasks[0]
        if prepared.training.head or prepared.is_more or task.layout:
            continue
        length = median(len(pair.prompt) for pair in prepared.train)
        if len(task.labels or ()) >= MANY_LABELS and length <= SHORT_PROMPT:
            log.info(
                f"Task {task.name!r} has many labels and short inputs. With --head, it would "
                "probably score higher, train faster, and learn new labels without forgetting."
            )


def warn_about_general_prompts(learner: Learner, plan: Plan, work: Sequence[PreparedTask]) -> None:
    stages = learner.history.manifest.stages
    if stages and stages[-1].training.base_kl and work and work[0].training.base_kl is None:
        warn(
            f"The last stage had --base-kl {stages[-1].training.base_kl:g}, which held for that "
            "command only. Give it again to keep limiting the drift, or give --base-kl 0."
        )
    has_router = hook_of(learner.adapters.method, "keep_base")
    if plan.keep_base and work and not has_router and all(x.training.base_kl is None for x in work):
        warn(
            f"{learner.method} has no router, so --keep-base only measures the drift. "
            "To limit it, add --base-kl 1."
        )


def require_one_split(given: Mapping[str, Any], records: Sequence[TaskRecord]) -> None:
    splits = {record.reading.validate for record in records}
    if len(splits | ({True} if given.get("validate") else set())) > 1:
        raise MiniclError(
            "A run scores either validation data or test data, and this one would score both. "
            "Use --validate for all of its tasks, in a new --out, or for none."
        )


def require_choices(given: Mapping[str, Any], records: Sequence[TaskRecord]) -> None:
    field = given.get("choices_field")
    if field and not any(x.definition.recipe.choices == field_name(field) for x in records):
        raise MiniclError(f"--choices-field: no task or watched task has the field {field!r}.")


def is_read_now(resolved: ResolvedTask) -> bool:
    return isinstance(resolved.request.source, str) and resolved.task.recipe is not None


def has_instruction(task: Task) -> bool:
    return bool(task.layout or (task.recipe and "instruction" in task.recipe.parts))
