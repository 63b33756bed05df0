"""Add a delivery, which is more data for a learned task, and test a part of it."""

import copy
from collections import defaultdict
from collections.abc import Collection

from ..core.messages import warn
from ..core.utils.seeds import derive_seed
from .example import Example
from .holding_out import HELD_OUT_SHARE, MOST_HELD_OUT, groups_of
from .labels import Spellings
from .loading import warn_about_overlap
from .task import Task, answers_of
from .updating import take_over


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
    take_over(task, more)

    tested = {example.prompt for example in task.test}
    added = [] if keep_test else [x for x in more.test if x.prompt not in tested]
    if not is_private:
        warn_about_overlap(Task(task.name, task.train, added))
    if seen := sum(example.digest in trained for example in added):
        warn(f"Task {task.name!r} has trained on {seen} of the new test rows, which flatters it.")
    task.held_out = holds_out and not (added or keep_test or is_private)
    if task.held_out:
        task.train, added = hold_out_more(task, old_labels, trained, more.options.max_test)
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
    names = ", ".join(f"{label!r:.60}" for label in sorted(labels)[:3])
    more = f" and {len(labels) - 3} more" if len(labels) > 3 else ""
    return f"label{'s' * (len(labels) > 1)} {names}{more}"


def with_current_names(more: Task, spellings: Spellings, name: str) -> Task:
    """Return a copy in which labels from before a renaming have their present names."""
    answers = answers_of(more.train + more.test)
    if outdated := {text for text in answers if spellings.in_data(text) != text}:
        warn(
            f"Task {name!r}: the data has the {listed(outdated)} from before a renaming. "
            "These rows get the present name."
        )
    return more.with_answers(spellings.in_data)


def hold_out_more(
    task: Task, old_labels: Collection[str], trained: Collection[str], most: int | None
) -> tuple[list[Example], list[Example]]:
    """Split the new rows into train and test, so that each new label is tested.

    A row's side depends only on the rows of its own label, and not on their order.
    """
    grouped = list(zip(groups_of(task.train, task.options.rules), task.train))
    familiar = {group for group, example in grouped if example.digest in trained}
    by_label = defaultdict(list)
    for group, example in dict(grouped).items():
        if group is not None and group not in familiar:
            by_label[example.answers[0] if task.labels else None].append(group)
    total = sum(map(len, by_label.values()))
    share = min(HELD_OUT_SHARE, min(most or MOST_HELD_OUT, MOST_HELD_OUT) / max(total, 1))
    if total * HELD_OUT_SHARE < 1:
        share = 0  # a few rows are corrections, and all of them should be learned

    def draw(group: str) -> int:
        return derive_seed(task.options.seed, "held out", group)

    held = set()
    for label, groups in by_label.items():
        groups.sort(key=draw)
        count = int(share * len(groups) + draw(groups[0]) % 1000 / 1000)  # rounded at random
        if task.labels and label not in old_labels:
            count = min(max(count, 1), len(groups) - 1)
        # A validation run takes the next rows, since an ordinary run tests on the first.
        start = count if task.options.validate else 0
        held.update(groups[start : start + count])
    test = [example for group, example in grouped if group in held]
    if test:
        warn(
            f"Task {task.name!r}: {len(test)} of the new examples are held out for testing, "
            "since the new data has no test file."
        )
    return [example for group, example in grouped if group not in held], test
