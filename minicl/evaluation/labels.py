"""What a label task's answers show about each label."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from ..data.definition import TaskDefinition
from ..data.example import Example

MOST_CONFUSIONS = 10
Confusions = Counter[tuple[str, str | None]]  # by expected and given label; None is no label


def count_confusions(
    definition: TaskDefinition, examples: Sequence[Example], answers: Sequence[str]
) -> Confusions:
    counts, spellings = Confusions(), definition.spellings
    for example, answer in zip(examples, answers):
        label = spellings.find(answer)
        if definition.score(example, answer) == 100:
            label = label if label in example.answers else example.answers[0]
            counts[label, label] += 1
        else:
            counts[example.answers[0], label if label != example.answers[0] else None] += 1
    return counts


def precision_and_recall(counts: Confusions, labels: Sequence[str]) -> dict[str, dict[str, Any]]:
    """Return both from 0 to 100, or None for a label that was never given or never expected."""
    expected, given = Counter[str](), Counter[str | None]()
    for (wanted, answer), count in counts.items():
        expected[wanted] += count
        given[answer] += count
    found = {}
    for label in sorted({*labels, *expected}):
        correct = 100 * counts[label, label]
        found[label] = {
            "precision": correct / given[label] if given[label] else None,
            "recall": correct / expected[label] if expected[label] else None,
            "rows": expected[label],
        }
    return found


def recalls_of(counts: Confusions) -> dict[str, float]:
    figures = precision_and_recall(counts, ())
    return {label: round(each["recall"], 1) for label, each in figures.items()}


def commonest_confusions(counts: Confusions) -> list[dict[str, Any]]:
    wrong = [(pair, count) for pair, count in counts.most_common() if pair[0] != pair[1]]
    return [
        {"expected": expected, "predicted": predicted, "rows": count}
        for (expected, predicted), count in wrong[:MOST_CONFUSIONS]
    ]


def recall_changes(
    before: Mapping[str, float], after: Mapping[str, float]
) -> dict[str, list[float]]:
    """Return the earlier and the later recall of each label that changed, largest fall first."""
    changed = [label for label in before if before[label] != after.get(label, before[label])]
    changed.sort(key=lambda label: after[label] - before[label])
    return {label: [before[label], after[label]] for label in changed}
