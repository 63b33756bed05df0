"""Keep one wording for a task when it gets more data."""

from dataclasses import replace
from typing import TYPE_CHECKING

from ..core.messages import MiniclError, warn
from ..core.utils.options import as_list
from .example import Example
from .files.fields import parse_template
from .prompts import Recipe

if TYPE_CHECKING:
    from .task import Task

WORDING_OPTIONS = ("instruction", "template", "no_instruction")


def take_over(task: "Task", more: "Task") -> None:
    """Give a learned task the train and dev splits and the labels of `more`. Both are changed."""
    more.train = more.require("train") + (more.test if more.held_out else [])
    more.test = [] if more.held_out else more.test
    reconcile(task, more)

    tested = {example.prompt for example in task.test}
    task.train = [example for example in more.train if example.prompt not in tested]
    if left_out := len(more.train) - len(task.train):
        warn(f"Task {task.name!r}: {left_out} new examples in its test split are left out.")
    task.dev, task.data_seed = more.dev, more.data_seed
    given = as_list(more.options.labels)
    if task.labels or given:
        task.public_labels = sorted({*(task.labels or ()), *given})
        answers = {answer for example in task.train for answer in example.answers}
        task.labels = sorted({*task.public_labels, *answers})


def reconcile(task: "Task", more: "Task") -> None:
    """Give the task's test split and the new examples the same wording, in place.

    Data that was read without a template gets the task's. If it was read with another template or
    instruction, that becomes the task's, and the test prompts are rewritten.
    """
    old, new = task.recipe or Recipe.for_examples(task.test), more.recipe
    if task.test and task.test[0].is_document != more.train[0].is_document:
        raise MiniclError(
            f"Task {task.name!r} cannot have both documents and prompts with answers."
        )
    if old.from_file and more.options.template != task.options.template:
        require_own_fields(task.name, old, more.options.template)
    if new is None or not new.from_file or is_worded_alike(old, new):
        warn_about_wording(task.name, old, more.train)
        return

    has_own_wording = any(new.wording) or more.options.no_instruction
    if not has_own_wording:
        if not all(map(old.fits, more.train)):
            require_one_slot(task.name, old, new)
            for split in (more.train, more.dev, more.test):
                split[:] = [old.reworded(example, new) for example in split]
        return

    if old.from_file or any(old.wording):
        require_one_slot(task.name, old, new)
        task.test = [new.reworded(example, old) for example in task.test]
        warn(f"Task {task.name!r} has a new template from now on, also for its test split.")
    elif not all(map(new.fits, task.test)):  # its prompts came from Python, already complete
        raise MiniclError(
            f"Task {task.name!r} was given as complete prompts, which lack this template or "
            "instruction. Leave it out, or add the data as a new task."
        )
    # What only the first training rows could tell about the fields still holds.
    if new.parts:
        new = replace(new, instruction=old.instruction, optional=old.optional)
    kept = [*WORDING_OPTIONS]
    if old.from_file:  # the columns of this file may have other names than the task's fields
        template = (new.template[0], old.template[1], new.template[2])
        new = replace(new, source=old.source, target=old.target, template=template)
    else:
        kept += ["input_field", "output_field", "no_header"]
    task.recipe = task.public_recipe = replace(new, system=old.system, whole_lists=old.whole_lists)
    task.options = replace(task.options, **{name: getattr(more.options, name) for name in kept})


def is_worded_alike(old: Recipe, new: Recipe) -> bool:
    if len(old.wording) > 2:  # with several slots, it also matters which field fills which
        return old.template == new.template
    if not old.from_file and any(old.wording):  # a run of format 1, which stored no fields
        return old.wording == new.wording
    return (old.wording, old.parts) == (new.wording, new.parts)


def require_own_fields(name: str, recipe: Recipe, template: str | None) -> None:
    for field in parse_template(template or "")[1::2]:
        if field not in ("input", *recipe.fields):
            raise MiniclError(
                f"The template has the field {field!r}, which the test prompts of task {name!r} "
                f"lack. If that column holds the task's {recipe.input_field!r}, write {{input}} "
                "in the template, and name the column with --input-field. Otherwise, add the "
                "data as a new task."
            )


def require_one_slot(name: str, old: Recipe, new: Recipe) -> None:
    has_one_slot = len(old.wording) == len(new.wording) == 2 and not (old.is_chat or new.is_chat)
    if not has_one_slot or (old.from_file and old.parts != new.parts):
        raise MiniclError(
            f"The new data of task {name!r} has other fields or another template than the task, "
            "and its prompts cannot be rewritten to match. Leave out --template and "
            "--instruction, so that the task's own are used, or add the data as a new task. "
            "In Python, read the file with learner.load_task."
        )


def warn_about_wording(name: str, recipe: Recipe, examples: list[Example]) -> None:
    if examples and not any(map(recipe.fits, examples)):
        warn(
            f"These prompts lack the template or the fixed instruction of task {name!r}. "
            "To apply that to the rows of a file, leave out --instruction and --no-instruction, "
            "or in Python read the file with learner.load_task."
        )
