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


def with_changed_rows(store: Store, record: TaskRecord, change: RowChange) -> TaskRecord:
    """Apply `change` to the task's test rows, dev rows and stored training examples."""

    def changed(role: str, name: File | None) -> File | None:
        return store.put_rows(role, list(filter(None, map(change, store.get_examples(name)))))

    test = [change(example) for example in store.get_examples(record.test)]
    deliveries = []
    for delivery, rows in by_delivery(record, test):
        dev, examples = changed("dev", delivery.dev), changed("examples", delivery.examples)
        count = sum(row is not None for row in rows)
        deliveries.append(replace(delivery, test_rows=count, dev=dev, examples=examples))
    test_file = store.put_examples("test", filter(None, test))
    new = replace(record, test=test_file, deliveries=tuple(deliveries))
    return with_fresh_scores(store, record, new)


def with_fresh_scores(store: Store, old: TaskRecord, new: TaskRecord) -> TaskRecord:
    """Give `new` the baseline and the untrained score of `old`, as far as they still hold."""
    if is_scored_alike(old, new):
        return replace(new, baseline=old.baseline, untrained=old.untrained)
    baseline, test = None, store.get_examples(new.test)
    if old.baseline and test:
        answer = new.definition.spellings.in_data(old.baseline["answer"])
        if answer in (new.definition.labels or ()):
            score = new.definition.mean_score(test, [answer] * len(test))
            baseline = {"answer": answer, "score": score}
    return replace(new, baseline=baseline, untrained=None)


def outdated(store: Store, newer: TaskRecord, record: TaskRecord) -> TaskRecord:
    """Drop from an early version of a task what only learning needs, and `newer` no longer has.

    So a run holds two copies of a head's sums and of the rehearsed examples, however old it is.
    """
    if record.name != newer.name:
        return record
    if record.head and newer.head and record.head.sums != newer.head.sums:
        record = replace(record, head=replace(record.head, sums=None))
    deliveries = list(record.deliveries)
    reword = newer.definition.recipe.rewording(record.definition.recipe)
    for index, (delivery, later) in enumerate(zip(record.deliveries, newer.deliveries)):
        if not later.has_all and delivery.examples not in (None, later.examples):
            prompts = {example.prompt for example in store.get_examples(later.examples)}
            rows = [x for x in store.get_examples(delivery.examples) if reword(x).prompt in prompts]
            examples = store.put_rows("examples", rows)
            deliveries[index] = replace(delivery, examples=examples, has_all=False)
    return replace(record, deliveries=tuple(deliveries))


def is_scored_alike(old: TaskRecord, new: TaskRecord) -> bool:
    """Return whether the base model gets the same score."""
    names = ("tokenization", "metric", "answer_after", "ranks_labels")
    is_same = all(getattr(old.definition, x) == getattr(new.definition, x) for x in names)
    return is_same and old.test == new.test
