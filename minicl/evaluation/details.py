"""The parts of `results.json` that describe costs, single deliveries and single labels."""

from collections.abc import Callable
from typing import Any

from ..store.history import History
from ..store.manifest import Manifest
from .labels import (
    commonest_confusions,
    count_confusions,
    precision_and_recall,
    recall_changes,
)
from .matrix import score_at
from .standing import delivery_scores


def describe_cost(history: History) -> dict[str, float | None]:
    """Combine the stages' costs. One that a stage did not record is None."""
    manifest = history.manifest
    trained = [stage.cost for stage in manifest.stages if not stage.relabelled]

    def combined(name: str, combine: Callable[[list[Any]], float]) -> float | None:
        values = [cost.get(name) for cost in trained]
        return round(combine(values), 3) if values and None not in values else None

    stored = manifest.stages[-1].cost.get("stored_parameters") if manifest.stages else None
    for record in manifest.tasks:
        if record.head and stored is not None:
            tensors = history.store.get_tensors(record.head.classifier).values()
            stored += sum(x.numel() for x in tensors if x.is_floating_point())
    return {
        "trained_parameters": combined("trained_parameters", max),
        "stored_parameters": stored,
        "seconds": combined("seconds", sum),
        "peak_bytes": combined("peak_bytes", max),
    }


def describe_deliveries(manifest: Manifest) -> dict[str, list[dict[str, Any]]]:
    """Describe each delivery of the tasks that got more data."""
    found, indices = {}, manifest.delivered_in()
    for record in manifest.tasks:
        if len(record.deliveries) < 2:
            continue
        rows = [delivery_scores(stage, record.name) for stage in manifest.stages]
        found[record.name] = [
            {
                "stage": index + 1,
                "test_rows": delivery.test_rows,
                "scores": [score_at(row, place) for row in rows],
            }
            for place, (delivery, index) in enumerate(zip(record.deliveries, indices[record.name]))
        ]
    return found


def describe_labels(history: History) -> dict[str, dict[str, Any]]:
    """Describe the labels of each task that has some, and that the present model has answered."""
    manifest, store = history.manifest, history.store
    answers, calibrations = store.get_json(manifest.answers, {}), manifest.latest("calibrations")
    changes, found = label_changes(manifest), {}
    for record in manifest.tasks:
        name, definition = record.name, record.definition
        if definition.labels and name in answers:
            test = store.get_examples(record.test)
            counts = count_confusions(definition, test, answers[name][0])
            found[name] = {
                "by_label": precision_and_recall(counts, definition.labels),
                "confusions": commonest_confusions(counts),
                "changes": changes.get(name, []),
                "calibrated_on": (calibrations.get(name) or {}).get("rows"),
            }
    return found


def label_changes(manifest: Manifest) -> dict[str, list[dict[str, Any]]]:
    """Return, for each task, the labels that each later stage added, renamed or scored anew."""
    versions = {(number, x.name): x for number, _, x in manifest.stage_records()}
    found: dict[str, list[dict[str, Any]]] = {}
    recalls: dict[str, dict[str, float]] = {}
    for number, stage in enumerate(manifest.stages, 1):
        changes: dict[str, dict[str, Any]] = {}
        if stage.relabelled:
            changes[stage.name] = {"renamed": stage.relabelled}
        elif stage.replaced:
            before, after = stage.replaced.definition, versions[number, stage.name].definition
            if added := sorted({*(after.labels or ())} - {*(before.labels or ())}):
                changes[stage.name] = {"added": added}
        for name, new in stage.recalls.items():
            changed = recall_changes(recalls.get(name, {}), new)
            if changed and not stage.relabelled:
                changes.setdefault(name, {})["recall"] = changed
        recalls |= stage.recalls
        for name, change in changes.items():
            found.setdefault(name, []).append({"stage": number, **change})
    return found
