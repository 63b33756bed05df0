"""New versions of a task's record, and of the rows that it stores."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from ..data.example import Example
from .files import Store
from .manifest import Delivery, File, TaskRecord

T = TypeVar("T")
RowChange = Callable[[Example], Example | None]  # None removes the row


def by_delivery(record: TaskRecord, rows: Sequence[T]) -> Iterator[tuple[Delivery, Sequence[T]]]:
    """Split a list with an item for each test row."""
    start = 0
    for delivery in record.deliveries:
        yield delivery, rows[start : start + delivery.test_rows]
        start += delivery.test_rows


def changed_file(store: Store, role: str, name: File | None, change: RowChange) -> File | None:
    rows = list(filter(None, map(change, store.get_examples(name))))
    return store.put_examples(role, rows) if rows else None


def with_changed_rows(store: Store, record: TaskRecord, change: RowChange) -> TaskRecord:
    """Apply `change` to the task's test rows, dev rows and stored training examples."""
    test = [change(example) for example in store.get_examples(record.test)]
    deliveries = []
    for delivery, rows in by_delivery(record, test):
        dev = changed_file(store, "dev", delivery.dev, change)
        examples = changed_file(store, "examples", delivery.examples, change)
        count = sum(row is not None for row in rows)
        deliveries.append(replace(delivery, test_rows=count, dev=dev, examples=examples))
    new = replace(record, test=store.put_examples("test", filter(None, test)))
    return replace(new, deliveries=tuple(deliveries), **fresh_scores(store, record, new))


def fresh_scores(store: Store, old: TaskRecord, new: TaskRecord) -> dict:
    """Return the baseline and the untrained score, as far as they hold for the new test split."""
    if is_scored_alike(old, new):
        return {"baseline": old.baseline, "untrained": old.untrained}
    baseline, test = None, store.get_examples(new.test)
    if old.baseline and test:
        answer = new.definition.spellings.in_data(old.baseline["answer"])
        if answer in (new.definition.labels or ()):
            score = new.definition.mean_score(test, [answer] * len(test))
            baseline = {"answer": answer, "score": score}
    return {"baseline": baseline, "untrained": None}


def updated(store: Store, old: TaskRecord, new: TaskRecord) -> TaskRecord:
    """Return a task's record after more data, which may bring labels, lengths or a template."""
    training = replace(old.training, rehearse=new.training.rehearse)
    record = replace(old, definition=new.definition, reading=new.reading, training=training)
    return replace(record, test=new.test, **fresh_scores(store, old, new))


def with_labels(old: TaskRecord, new: TaskRecord) -> TaskRecord:
    """Return the record of a task whose name was learned again. It only gains labels."""
    if not old.definition.labels:
        return old
    labels = sorted({*old.definition.labels, *(new.definition.labels or ())})
    return replace(old, definition=replace(old.definition, labels=tuple(labels)))


def outdated(store: Store, newer: TaskRecord, record: TaskRecord) -> TaskRecord:
    """Drop from an early version of a task what only learning needs, and `newer` no longer has.

    So a run holds two copies of a head's sums and of the rehearsed examples, however old it is.
    """
    if record.name != newer.name:
        return record
    if record.head and newer.head and record.head.sums != newer.head.sums:
        record = replace(record, head=replace(record.head, sums=None))
    deliveries = list(record.deliveries)
    for index, (delivery, later) in enumerate(zip(record.deliveries, newer.deliveries)):
        if not later.has_all and delivery.examples not in (None, later.examples):
            kept = store.get_examples(later.examples)
            examples = changed_file(store, "examples", delivery.examples, only(kept, record, newer))
            deliveries[index] = replace(delivery, examples=examples, has_all=False)
    return replace(record, deliveries=tuple(deliveries))


def only(kept: list[Example], record: TaskRecord, newer: TaskRecord) -> RowChange:
    """Return the change that removes those rows of `record` that are not among `newer`'s `kept`."""
    prompts = {example.prompt for example in kept}
    reword = rewording(record, newer)
    return lambda example: example if reword(example).prompt in prompts else None


def rewording(old: TaskRecord, new: TaskRecord) -> Callable[[Example], Example]:
    return new.definition.recipe.rewording(old.definition.recipe)


def is_scored_alike(old: TaskRecord, new: TaskRecord) -> bool:
    """Return whether the base model gets the same score."""
    names = ("tokenization", "metric", "answer_after", "ranks_labels")
    is_same = all(getattr(old.definition, x) == getattr(new.definition, x) for x in names)
    return is_same and old.test == new.test
