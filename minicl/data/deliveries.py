"""Add a delivery, which is more data for a learned task, and test a part of it."""

import copy
from collections.abc import Collection
from dataclasses import replace

from ..core.messages import MiniclError, join_first, log, warn
from ..core.utils.options import as_list
from .cleaning import speller, without_tested
from .example import Example
from .files.fields import parse_template
from .holding_out import MOST_HELD_OUT, by_label, hold_out
from .labels import Spellings
from .options import WORDING_OPTIONS
from .prompts import Recipe
from .task import Task, answers_of


def with_delivery(
    learned: Task,
    more: Task,
    trained: Collection[str],
    keep_test: bool,
    is_private: bool,
    holds_out: bool,
) -> Task:
    """Return the learned task with the new training examples, and new rows after its test split.

    Args:
        trained: The digests of the prompts that the task has trained on, which are not held out.
        holds_out: Whether to hold out test rows if the new data has none of its own.
    """
    task, old_labels = copy.copy(learned), learned.labels or []
    more = with_current_names(more, Spellings(old_labels, learned.renamed), learned.name)
    is_cleaned = not (is_private or task.layout)
    if is_cleaned and old_labels and not more.options.labels:
        more = more.with_answers(speller(task.name, more.train + more.test + more.dev, old_labels))
    more.train = more.require("train") + (more.test if more.held_out else [])
    more.test = [] if more.held_out else more.test
    reconcile(task, more)

    tested = {example.prompt for example in task.test}
    task.train = [example for example in more.train if example.prompt not in tested]
    if not is_private and (left_out := len(more.train) - len(task.train)):
        log.info(f"Task {task.name!r}: {left_out} new examples in its test split are left out.")
    added = [] if keep_test else [x for x in more.test if x.prompt not in tested]
    if is_cleaned:
        task.train = without_tested(task.name, task.train, added)
        if seen := sum(example.digest in trained for example in added):
            log.info(f"Task {task.name!r} has trained on {seen} new test rows, which are left out.")
            added = [example for example in added if example.digest not in trained]
    task.dev, task.data_seed = more.dev, more.data_seed
    if (given := as_list(more.options.labels)) or old_labels:
        task.public_labels = sorted({*old_labels, *given})
        task.labels = sorted({*task.public_labels, *answers_of(task.train)})

    task.held_out = holds_out and not (added or keep_test or is_private)
    if task.held_out:
        rule = by_label(task, old_labels, trained, more.options.max_test or MOST_HELD_OUT)
        task.train, added = hold_out(task.train, rule)
    if task.held_out and added:
        log.info(
            f"Task {task.name!r}: {len(added)} of the new examples are held out for testing, "
            "since the new data has no test file."
        )
    task.test = task.test + added

    if not is_private and task.labels != learned.labels:
        task.warn_about_twins()
    retired = {text for text, meaning in task.renamed.items() if meaning is None}
    if revived := retired & {*(task.labels or ())} - {*old_labels}:
        task.renamed = {text: x for text, x in task.renamed.items() if text not in revived}
        warn(f"Task {task.name!r}: the new data brings back the retired {listed(revived)}.")
    return task


def listed(labels: Collection[str]) -> str:
    """Name a few labels, as in "labels 'a', 'b', 'c' and 2 more"."""
    names = join_first([f"{label!r:.60}" for label in sorted(labels)])
    return f"label{'s' * (len(labels) > 1)} {names}"


def with_current_names(more: Task, spellings: Spellings, name: str) -> Task:
    """Return a copy in which labels from before a renaming have their present names."""
    answers = answers_of(more.train + more.test)
    if outdated := {text for text in answers if spellings.in_data(text) != text}:
        log.info(
            f"Task {name!r}: the data has the {listed(outdated)} from before a renaming. "
            "These rows get the present name."
        )
    return more.with_answers(spellings.in_data)


def reconcile(task: Task, more: Task) -> None:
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
        log.info(f"Task {task.name!r} has a new template from now on, also for its test split.")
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
    new = replace(new, system=old.system, whole_lists=old.whole_lists, input_lists=old.input_lists)
    task.recipe = task.public_recipe = new
    task.options = replace(task.options, **{name: getattr(more.options, name) for name in kept})


def is_worded_alike(old: Recipe, new: Recipe) -> bool:
    if len(old.wording) > 2:  # with several slots, it also matters which field fills which
        return old.template == new.template
    if not old.from_file and any(old.wording):  # only the wording of its prompts is known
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
