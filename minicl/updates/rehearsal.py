"""What a run keeps of each delivery: its test rows, and with `--rehearse` its training rows."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from ..core.messages import log, warn
from ..core.utils.seeds import derive_seed, sample
from ..data.deliveries import listed, with_delivery
from ..data.example import Example
from ..data.task import Task, answers_of
from ..evaluation.scoring import MOST_CALIBRATION_ROWS
from ..preparing import PreparedTask
from ..settings import TaskTraining
from ..store.files import Store
from ..store.history import History
from ..store.manifest import Delivery, HeadFiles, TaskRecord
from ..store.records import with_changed_rows, with_fresh_scores


def more_data(
    history: History, record: TaskRecord, more: Task, training: TaskTraining
) -> tuple[Task, list[Example]]:
    """Return a learned task with its new data, and the stored examples to train on again."""
    store = history.store
    trained = {digest for x in record.deliveries for digest in store.get_json(x.digests, [])}
    holds_out = bool(history.manifest.run)  # a plain `Learner` scores nothing by itself
    task = with_delivery(
        history.task(record), more, trained, training.keep_test, training.is_private, holds_out
    )

    reword = (task.recipe or record.definition.recipe).rewording(record.definition.recipe)
    stored = [[reword(x) for x in store.get_examples(each.examples)] for each in record.deliveries]
    count = sum(map(len, stored))
    if count and not training.most_stored:
        log.info(f"Task {task.name!r}: --rehearse 0 removes the {count:,} examples that it stores.")
    if training.head and (again := sum(example.digest in trained for example in task.train)):
        warn(
            f"The head of {task.name!r} has learned {again:,} of these prompts before, and counts "
            "both answers. To replace the earlier ones, use --forget-rows and --rebuild first."
        )
    if training.head or training.is_private:
        return task, []

    # A later answer to the same prompt is a correction, and replaces the earlier one.
    rehearsed: list[Example] = []
    taken = {example.prompt for example in (*task.train, *task.test)}
    for rows in reversed(stored) if training.most_stored else ():
        rehearsed[:0] = [example for example in rows if example.prompt not in taken]
        taken.update(example.prompt for example in rows)
    if lacking := {*(record.definition.labels or ())} - answers_of(task.train + rehearsed):
        warn(
            f"Task {task.name!r}: the new data lacks the {listed(lacking)}, which training on it "
            "is likely to erase. To prevent that, learn the task with --head, or with "
            "--rehearse N so that the run keeps examples of each label."
        )
    return task, rehearsed


def record_after(
    history: History, new: TaskRecord, task: Task, prepared: PreparedTask, head: HeadFiles | None
) -> TaskRecord:
    """Return a task's record after a stage. `new` describes the task as that stage had it."""
    store, training = history.store, prepared.training
    old = next((x for x in history.manifest.tasks if x.name == new.name), None)
    record, test_rows = replace(new, deliveries=()), len(task.test)
    if old and prepared.is_more:  # which may bring labels, lengths or a template
        old = with_changed_rows(store, old, new.definition.recipe.rewording(old.definition.recipe))
        record = replace(old, definition=new.definition, reading=new.reading, test=new.test)
        record = replace(record, training=replace(old.training, rehearse=training.rehearse))
        record = with_fresh_scores(store, old, record)
        test_rows -= sum(delivery.test_rows for delivery in old.deliveries)
    elif old:  # its name was learned again, and it only gains labels
        record, test_rows = old, 0
        if old.definition.labels:
            labels = sorted({*old.definition.labels, *(new.definition.labels or ())})
            record = replace(old, definition=replace(old.definition, labels=tuple(labels)))

    delivery = Delivery(test_rows, task.held_out)
    if not training.is_private:
        dev = store.put_rows("dev", dev_to_keep(task, training))
        digests = store.put_json("digests", sorted({example.digest for example in task.train}))
        delivery = replace(delivery, dev=dev, digests=digests, has_all=True)
    deliveries = with_examples(store, (*record.deliveries, delivery), task, training)
    return replace(record, deliveries=deliveries, head=head)


def dev_to_keep(task: Task, training: TaskTraining) -> list[Example]:
    """Rebuilding needs the whole dev split, and calibrating a branch needs a sample of it."""
    if training.rehearse == "all":
        return task.dev
    if training.head or not task.labels or task.dev_copies_test:
        return []
    chosen = sample(len(task.dev), MOST_CALIBRATION_ROWS, "calibration")
    return [task.dev[index] for index in chosen]


def with_examples(
    store: Store, deliveries: Sequence[Delivery], task: Task, training: TaskTraining
) -> tuple[Delivery, ...]:
    """Add the task's training rows to the last delivery, and keep as many as `--rehearse` says."""
    parts = [*(store.get_examples(x.examples) for x in deliveries[:-1]), task.train]
    rows = [(index, example) for index, part in enumerate(parts) for example in part]
    if training.rehearse != "all":  # which keeps even corrected rows, for rebuilding
        newest = {example.prompt: index for index, example in rows}
        rows = [(index, example) for index, example in rows if newest[example.prompt] == index]
    kept: list[list[Example]] = [[] for _ in parts]
    for place in spread([example for _, example in rows], training.most_stored, bool(task.labels)):
        index, example = rows[place]
        kept[index].append(example)
    found = []
    for delivery, part, examples in zip(deliveries, parts, kept):
        name = store.put_rows("examples", examples)
        has_all = delivery.has_all and len(examples) == len(part)
        found.append(replace(delivery, examples=name, has_all=has_all))
    return tuple(found)


def spread(examples: Sequence[Example], most: int, by_label: bool) -> list[int]:
    """Choose examples, taking one of each label in turn, and return their indices.

    Within a label they are ordered by a hash. Choosing among the earlier choices and the new rows
    therefore gives the same result as choosing among all rows that there ever were.
    """
    if not 0 < most < len(examples):
        return list(range(min(most, len(examples))))
    draws = [derive_seed("rehearse", example.prompt) for example in examples]
    turns, seen = {}, Counter[str | None]()
    for index in sorted(range(len(examples)), key=draws.__getitem__):
        label = examples[index].answers[0] if by_label else None
        seen[label] += 1
        turns[index] = seen[label]
    return sorted(sorted(turns, key=turns.__getitem__)[:most])
