"""The score matrix: continual learning metrics, and tables for the terminal."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from ..core.messages import MAX_NAMED, join_first
from .text import (
    MAX_NAME_WIDTH,
    display_width,
    format_number,
    format_table,
    shorten,
)

Scores = Sequence[float | None]  # None means not scored
# `matrix[j][i]` is the score on task i after stage j. A stage trains one task, new or old.
# Rows may be shorter than the number of tasks.
Matrix = Sequence[Scores]
Stages = Sequence[int] | None  # the task that each stage trained; None means 0, 1, 2, ...
Results = dict[str, Any]  # the content of results.json
# For each task, its most common training `answer` and the `score` of always giving that answer.
Baselines = Mapping[str, Mapping[str, Any]]
# For each task that got more data: every delivery's `stage` (from 1), its `test_rows`, and the
# `scores` on those rows after each stage. Tasks are keyed by their index.
Deliveries = Mapping[int, Sequence[Mapping[str, Any]]] | None

MAX_LINE_WIDTH = 120
MAX_ROWS = 30
MAX_WATCHED = 5


def mean_of_all(values: Scores) -> float | None:
    """Return the mean, or None if there are no values or any is missing."""
    present = [value for value in values if value is not None]
    return fmean(present) if present and len(present) == len(values) else None


def weighted_mean(parts: Sequence[tuple[int, float | None]]) -> float | None:
    """Return the mean of (rows, value) pairs, or None if a part with rows has no value."""
    weights = [rows for rows, _ in parts if rows]
    values = [value for rows, value in parts if rows and value is not None]
    if not values or len(values) < len(weights):
        return None
    if len(values) == 1:
        return values[0]
    return sum(rows * value for rows, value in zip(weights, values)) / sum(weights)


def difference(first: float | None, second: float | None) -> float | None:
    return None if first is None or second is None else first - second


def score_at(scores: Scores | None, index: int) -> float | None:
    return scores[index] if scores and index < len(scores) else None


def rows_by_task(matrix: Matrix, stages: Stages) -> dict[int, list[int]]:
    """Map each trained task to the rows of the stages that trained it."""
    rows: dict[int, list[int]] = {}
    for row in range(len(matrix)):
        task = stages[row] if stages else row
        rows.setdefault(task, []).append(row)
    return rows


def changes_by_task(
    matrix: Matrix, stages: Stages, deliveries: Deliveries = None, relabelled: Sequence[int] = ()
) -> tuple[dict[int, float | None], dict[int, float | None]]:
    """Return each task's forgetting and backward transfer, on its rows from before the last stage.

    Each test row is followed from the stage that brought it. `relabelled` has the numbers of the
    stages that changed labels.
    """
    forgetting, transfer = {}, {}
    for task, rows in rows_by_task(matrix, stages).items():
        column = [score_at(row, task) for row in matrix]
        whole = {"stage": rows[0] + 1, "test_rows": 1, "scores": column}
        drops, gains = [], []
        for delivery in (deliveries or {}).get(task, [whole]):
            scores = without_jumps(delivery["scores"], [x for x in rows if x + 1 in relabelled])
            *earlier, final = scores[delivery["stage"] - 1 :]
            if earlier and delivery["test_rows"]:
                scored = [score for score in earlier if score is not None]
                best = max(scored) if len(scored) == len(earlier) else None
                drops.append((delivery["test_rows"], difference(best, final)))
                gains.append((delivery["test_rows"], difference(final, earlier[0])))
        if drops:
            forgetting[task], transfer[task] = weighted_mean(drops), weighted_mean(gains)
    return forgetting, transfer


def without_jumps(scores: Scores, rows: Sequence[int]) -> Scores:
    """Shift the scores before each of these rows, where the test changed and the model did not."""
    for row in rows:
        jump = difference(scores[row - 1], scores[row])
        scores = [*(difference(score, jump) for score in scores[:row]), *scores[row:]]
    return scores


def updates_of(results: Results) -> tuple[Deliveries, Sequence[int]]:
    """Return the last two arguments of `summarize`."""
    known = results.get("deliveries") or {}
    by_index = {index: known[name] for index, name in enumerate(results["tasks"]) if name in known}
    return by_index, results.get("relabelled") or ()


def summarize(
    matrix: Matrix,
    stages: Stages = None,
    deliveries: Deliveries = None,
    relabelled: Sequence[int] = (),
) -> dict[str, float | None]:
    """Return average performance, forgetting and backward transfer.

    A metric is None if a score that it needs is missing.
    """
    forgetting, transfer = changes_by_task(matrix, stages, deliveries, relabelled)
    return {
        "ap": mean_of_all([score_at(matrix[-1], task) for task in rows_by_task(matrix, stages)]),
        "ft": mean_of_all(list(forgetting.values())),
        "bwt": mean_of_all(list(transfer.values())),
    }


def forward_transfer(
    ahead: Matrix | None, untrained: Scores | None, stages: Stages = None
) -> float | None:
    """Return the mean gain over the untrained model just before each task was first trained.

    The first task is left out. `ahead[j][i]` is the score after stage j on a task i that was not
    yet learned. Other cells are not read.
    """
    if not ahead:
        return None
    gains = []
    for task, rows in rows_by_task(ahead, stages).items():
        if rows[0] > 0:
            gains.append(difference(score_at(ahead[rows[0] - 1], task), score_at(untrained, task)))
    return mean_of_all(gains)


def baseline_scores(tasks: Sequence[str], baselines: Baselines | None) -> list[float | None]:
    baselines = baselines or {}
    return [(baselines.get(task) or {}).get("score") for task in tasks]


def is_no_better(score: float | None, baseline: float | None) -> bool:
    """Return whether the score is at most the baseline, allowing for rounding error."""
    return score is not None and baseline is not None and score <= baseline + 1e-9


def when_learned(matrix: Matrix, stages: Stages) -> list[float | None]:
    """Return each task's score just after it was last trained."""
    rows = rows_by_task(matrix, stages)
    return [score_at(matrix[rows[task][-1]], task) for task in sorted(rows)]


def reference_scores(results: Results) -> dict[str, Scores]:
    """Return the known scores to beat: the untrained model's and the most common answer's."""
    candidates = {
        "untrained": results.get("untrained"),
        "commonest answer": baseline_scores(results["tasks"], results.get("baselines")),
    }
    return {
        name: scores
        for name, scores in candidates.items()
        if scores and any(score is not None for score in scores)
    }


def task_columns(results: Results, stages: Stages) -> dict[str, Scores]:
    """Return the columns of the per-task table that replaces a large matrix."""
    matrix = results["matrix"]
    columns = reference_scores(results)
    columns["when learned"] = when_learned(matrix, stages)
    columns["now"] = matrix[-1]
    return columns


def repeat_kind(results: Results, row: int) -> str:
    """Return the word for a row whose task also had an earlier one."""
    return "labels" if row + 1 in (results.get("relabelled") or ()) else "more"


def matrix_table(results: Results, stages: Sequence[int]) -> str:
    """Format the matrix. Columns show task numbers without names, so that long sequences fit."""
    tasks = results["tasks"]
    count = max(stages) + 1
    rows = [["after \\ score on", *(f"{number:5}" for number in range(1, count + 1))]]
    for name, scores in reference_scores(results).items():
        rows.append([f"   {name}", *map(format_number, scores[:count])])
    for stage, (task, scores) in enumerate(zip(stages, results["matrix"])):
        if task in stages[:stage]:
            kind = repeat_kind(results, stage)
            name = f"{shorten(tasks[task], MAX_NAME_WIDTH - len(kind) - 3)} ({kind})"
        else:
            name = shorten(tasks[task])
        learned = max(stages[: stage + 1]) + 1
        rows.append([f"{task + 1:2} {name}", *map(format_number, scores[:learned])])
    return format_table(rows, gap=1)


def task_table(results: Results, stages: Sequence[int]) -> str:
    columns = task_columns(results, stages)
    rows = [["task", *columns]]
    for index, task in enumerate(results["tasks"]):
        values = [format_number(score_at(scores, index)) for scores in columns.values()]
        rows.append([f"{index + 1:3} {shorten(task, 60)}", *values])
    return format_table(rows)


def newest_score(results: Results, task: int) -> str:
    score = format_number(score_at(results["matrix"][-1], task))
    line = f"Task {task + 1}, {shorten(results['tasks'][task])}: {score}"
    for name, scores in reference_scores(results).items():
        reference = score_at(scores, task)
        if reference is not None:
            line += f", {name} {format_number(reference)}"
    return line


def worst_forgetting(results: Results, stages: Sequence[int]) -> list[str]:
    """Return a line that names the most forgotten tasks, or no line if there are none."""
    forgetting, transfer = changes_by_task(results["matrix"], stages, *updates_of(results))
    drops = []
    for task, forgotten in forgetting.items():
        # Forgetting needs the scores of every stage. Without them, use backward transfer.
        change = transfer[task] if forgotten is None else -forgotten
        if change is not None and change <= -0.05:
            drops.append((change, task))
    if not drops:
        return []
    worst = sorted(drops)[:MAX_NAMED]
    named = [f"{shorten(results['tasks'][task])} {format_number(drop)}" for drop, task in worst]
    return [f"Most forgotten: {', '.join(named)}"]


def old_and_new_rows(results: Results, task: int) -> list[str]:
    """If the last stage brought more data for a task, return a line that scores the rows apart."""
    name, count = results["tasks"][task], len(results["matrix"])
    *old, new = (results.get("deliveries") or {}).get(name) or [{"stage": 0}]
    if new["stage"] != count:
        return []
    before, now = (weighted_mean([(x["test_rows"], x["scores"][i]) for x in old]) for i in (-2, -1))
    line = f"{shorten(name)}: {format_number(now)} on {sum(x['test_rows'] for x in old):,} old rows"
    line += f" ({format_number(before)} before stage {count}), "
    if not new["test_rows"]:
        return [f"{line}and no new row is tested"]
    return [f"{line}{format_number(new['scores'][-1])} on {new['test_rows']:,} new rows"]


def drift_line(results: Results) -> list[str]:
    *earlier, drift = results.get("drift") or [None]
    if drift is None:
        return []
    before = (
        f" (was {format_number(earlier[-1], 3)})" if earlier and earlier[-1] is not None else ""
    )
    return [f"Drift from the base model: {format_number(drift, 3)} nats per token{before}"]


def weak_tasks(results: Results) -> list[str]:
    """Return a line that names the tasks at or below their baseline, or no line."""
    tasks = results["tasks"]
    baselines = baseline_scores(tasks, results.get("baselines"))
    weak = []
    for task, score, baseline in zip(tasks, results["matrix"][-1], baselines):
        if is_no_better(score, baseline):
            weak.append(shorten(task, 20))
    if not weak:
        return []
    return [f"No better than the commonest answer: {join_first(weak)}"]


def watched_tasks(results: Results, final: bool) -> list[str]:
    lines = []
    for name, scores in (results.get("watched") or {}).items():
        if scores:
            untrained, now = format_number(scores[0]), format_number(scores[-1])
            lines.append(f"Watched {shorten(name)}: {now}, untrained {untrained}")
    if len(lines) > MAX_WATCHED and not final:
        lines[MAX_WATCHED:] = [f"and {len(lines) - MAX_WATCHED} more watched tasks"]
    return lines


def format_results(results: Results, final: bool = False) -> str:
    """Format the results for the terminal, after a task.

    A matrix that is too large is replaced by a short summary, or with `final` by a line per task.
    """
    matrix = results["matrix"]
    if not matrix:
        return "The run has no tasks."
    stages = results.get("stages") or range(len(matrix))
    figures = summarize(matrix, stages, *updates_of(results))
    if results.get("fwt") is not None:
        figures["fwt"] = results["fwt"]
    summary = "   ".join(
        f"{name.upper()} {format_number(value, 2)}" for name, value in figures.items()
    )

    if results.get("split") == "dev":
        summary += "   (on validation data)"
    table = matrix_table(results, stages) if len(matrix) <= MAX_ROWS else ""
    if table and max(map(display_width, table.splitlines())) <= MAX_LINE_WIDTH:
        lines = [table, summary]
    elif final:
        lines = [task_table(results, stages), summary, *worst_forgetting(results, stages)]
    else:
        lines = [newest_score(results, stages[-1]), summary, *worst_forgetting(results, stages)]
    lines += old_and_new_rows(results, stages[-1]) + drift_line(results)
    return "\n".join([*lines, *weak_tasks(results), *watched_tasks(results, final)])


def format_matrix(tasks: Sequence[str], matrix: Matrix, untrained: Scores | None = None) -> str:
    return format_results({"tasks": tasks, "matrix": matrix, "untrained": untrained})


def format_scores(scores: Mapping[str, float], baselines: Baselines | None = None) -> str:
    commonest = baseline_scores(list(scores), baselines)
    rows = [["task", "score"]]
    if any(baseline is not None for baseline in commonest):
        rows[0] += ["commonest answer", ""]
    for (task, score), baseline in zip(scores.items(), commonest):
        row = [shorten(task, 80), format_number(score, 2)]
        if baseline is not None:
            row.append(format_number(baseline, 2))
        if is_no_better(score, baseline):
            row.append("no better")
        rows.append(row)
    rows.append(["AP", format_number(mean_of_all(list(scores.values())), 2)])
    return format_table(rows)
