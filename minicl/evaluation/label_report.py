"""The report's sections on deliveries and on labels."""

from typing import Any

from ..core.messages import join_first
from .charts import escape
from .page import collapsible, section, table
from .results import Results
from .text import format_number

MOST_CHANGES = 12  # stages, for each task
MOST_LABELS_NAMED = 6


def deliveries(run: Results) -> str:
    parts = []
    for task, each in run["deliveries"].items():
        rows = []
        for delivery in each:
            stage, scores = delivery["stage"], delivery["scores"]
            figures = map(format_number, (scores[stage - 1], scores[-1]))
            rows.append([str(stage), f"{delivery['test_rows']:,}", *figures])
        body = table(("stage", "test rows", "score then", "score now"), rows)
        parts.append((task, f"{len(each)} deliveries", body))
    explanation = "Each stage that brought data for a task, scored on the test rows that it added."
    return section("Old and new rows", explanation, collapsible(parts))


def labels(run: Results) -> str:
    parts = []
    for task, found in run["labels"].items():
        note = "confidence is not calibrated, since too few rows were held out of training"
        if found["calibrated_on"]:
            note = f"confidence is calibrated on {found['calibrated_on']:,} held-out rows"
        body = changes(found["changes"]) + confusions(found["confusions"])
        body += by_label(found["by_label"])
        parts.append((task, f"{len(found['by_label'])} labels; {note}", body))
    explanation = (
        "Precision is the share of a label's predictions that are right. Recall is the share of "
        "its test rows that get it. The labels with the lowest recall come first."
    )
    return section("Labels", explanation, collapsible(parts))


def by_label(figures: dict[str, dict[str, Any]]) -> str:
    def recall(label: str) -> float:
        return figures[label]["recall"] if figures[label]["rows"] else 101

    rows = []
    for label in sorted(figures, key=recall):
        scores = [format_number(figures[label][name]) for name in ("precision", "recall")]
        rows.append([label, *scores, f"{figures[label]['rows']:,}"])
    return table(("label", "precision", "recall", "rows"), rows)


def confusions(found: list[dict[str, Any]]) -> str:
    rows = [[x["expected"], x["predicted"] or "(not a label)", f"{x['rows']:,}"] for x in found]
    return table(("commonest confusions: expected", "predicted", "rows"), rows) if rows else ""


def changes(found: list[dict[str, Any]]) -> str:
    lines = ""
    for change in found[-MOST_CHANGES:]:
        renamed, recall = change.get("renamed", {}).items(), change.get("recall", {}).items()
        moves = [(b - a, f"{label} ({a:.0f} to {b:.0f})") for label, (a, b) in recall]
        groups = {
            "Added": change.get("added", []),
            "Renamed": [f"{old} to {new}" for old, new in renamed if new is not None],
            "Retired": [old for old, new in renamed if new is None],
            "Recall fell for": [text for points, text in moves if points < 0],
            "Recall rose for": [text for points, text in reversed(moves) if points > 0],
        }
        said = [f"{verb} {join_first(x, MOST_LABELS_NAMED)}." for verb, x in groups.items() if x]
        lines += f"<li><b>Stage {int(change['stage'])}.</b> {escape(' '.join(said))}</li>"
    return f"<ul>{lines}</ul>" if lines else ""
