"""The score matrix: its summary figures, and its tables for the terminal."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from .text import (
    LONGEST_NAME,
    MOST_NAMED,
    display_width,
    format_number,
    format_table,
    shorten,
    some_of,
)

Scores = Sequence[float | None]  # None: not scored
# A stage trains one task, new or old. `matrix[j][i]` is the score on task i after stage j. A row may stop early.
Matrix = Sequence[Scores]
Stages = Sequence[int] | None  # for each row, the task that was trained. None: 0, 1, 2, ...
Results = dict[str, Any]  # the content of results.json
Baselines = Mapping[
    str, Mapping[str, Any]
]  # by task: the commonest training `answer`, and its `score`
WIDEST_LINE, MOST_ROWS, MOST_WATCHED = 120, 30, 5


def mean_of_all(values: Scores) -> float | None:
    present = [value for value in values if value is not None]
    return fmean(present) if present and len(present) == len(values) else None


def difference(first: float | None, second: float | None) -> float | None:
    return None if first is None or second is None else first - second


def score_at(scores: Scores | None, index: int) -> float | None:
    return scores[index] if scores and index < len(scores) else None


def rows_by_task(matrix: Matrix, stages: Stages) -> dict[int, list[int]]:
    """For each task that was trained, the rows whose stage trained it."""
    rows: dict[int, list[int]] = {}
    for row in range(len(matrix)):
        rows.setdefault(stages[row] if stages else row, []).append(row)
    return rows


def changes(
    matrix: Matrix, stages: Stages
) -> tuple[dict[int, float | None], dict[int, float | None]]:
    """Forgetting and backward transfer by task, for every task but that of the last stage."""
    forgetting, transfer = {}, {}
    for task, rows in rows_by_task(matrix, stages).items():
        if rows[-1] == len(matrix) - 1:
            continue
        final = score_at(matrix[-1], task)
        earlier = [score_at(row, task) for row in matrix[rows[0] : -1]]
        scored = [value for value in earlier if value is not None]
        best = max(scored) if len(scored) == len(earlier) else None
        forgetting[task] = difference(best, final)
        transfer[task] = difference(final, score_at(matrix[rows[-1]], task))
    return forgetting, transfer


def summarize(matrix: Matrix, stages: Stages = None) -> dict[str, float | None]:
    """Average performance, forgetting and backward transfer; None for one that needs an absent score."""
    forgetting, transfer = changes(matrix, stages)
    return {
        "ap": mean_of_all([score_at(matrix[-1], task) for task in rows_by_task(matrix, stages)]),
        "ft": mean_of_all(list(forgetting.values())),
        "bwt": mean_of_all(list(transfer.values())),
    }


def forward_transfer(
    ahead: Matrix | None, untrained: Scores | None, stages: Stages = None
) -> float | None:
    """The mean, over tasks but the first, of the score just before a task was first trained, less the untrained one.

    `ahead[j][i]` is the score after stage j on task i, which was not yet learned. Other cells are not read.
    """
    if not ahead:
        return None
    gains = []
    for task, rows in rows_by_task(ahead, stages).items():
        if rows[0] > 0:
            gains.append(difference(score_at(ahead[rows[0] - 1], task), score_at(untrained, task)))
    return mean_of_all(gains)


def baseline_scores(tasks: Sequence[str], baselines: Baselines | None) -> list[float | None]:
    return [((baselines or {}).get(task) or {}).get("score") for task in tasks]


def is_no_better(score: float | None, baseline: float | None) -> bool:
    """Whether always giving the commonest answer does as well. Equal means may differ in their last bits."""
    return score is not None and baseline is not None and score <= baseline + 1e-9


def when_learned(matrix: Matrix, stages: Stages) -> list[float | None]:
    """Each task's score just after it was last trained."""
    rows = rows_by_task(matrix, stages)
    return [score_at(matrix[rows[task][-1]], task) for task in sorted(rows)]


def with_scores(named: Mapping[str, Scores | None]) -> dict[str, Scores]:
    return {
        name: scores
        for name, scores in named.items()
        if scores and any(value is not None for value in scores)
    }


def references(results: Results) -> dict[str, Scores]:
    """What a score should beat, as far as it is known."""
    baselines = baseline_scores(results["tasks"], results.get("baselines"))
    return with_scores({"untrained": results.get("untrained"), "commonest answer": baselines})


def matrix_table(results: Results, stages: Sequence[int]) -> str:
    """Rows carry the tasks' names and numbers, columns the numbers alone, so that long sequences fit."""
    tasks, count = results["tasks"], max(stages) + 1
    rows = [["after \\ score on", *(f"{number:5}" for number in range(1, count + 1))]]
    for name, scores in references(results).items():
        rows.append([f"   {name}", *map(format_number, scores[:count])])
    for stage, (task, scores) in enumerate(zip(stages, results["matrix"])):
        is_again = task in stages[:stage]
        name = (
            f"{shorten(tasks[task], LONGEST_NAME - 7)} (more)" if is_again else shorten(tasks[task])
        )
        learned = max(stages[: stage + 1]) + 1
        rows.append([f"{task + 1:2} {name}", *map(format_number, scores[:learned])])
    return format_table(rows, gap=1)


def task_table(results: Results, stages: Sequence[int]) -> str:
    matrix = results["matrix"]
    columns = references(results) | {
        "when learned": when_learned(matrix, stages),
        "now": matrix[-1],
    }
    rows = [["task", *columns]]
    for index, task in enumerate(results["tasks"]):
        values = [format_number(score_at(scores, index)) for scores in columns.values()]
        rows.append([f"{index + 1:3} {shorten(task, 60)}", *values])
    return format_table(rows)


def newest_score(results: Results, task: int) -> str:
    score = format_number(score_at(results["matrix"][-1], task))
    known = {name: score_at(scores, task) for name, scores in references(results).items()}
    beside = "".join(
        f", {name} {format_number(value)}" for name, value in known.items() if value is not None
    )
    return f"Task {task + 1}, {shorten(results['tasks'][task])}: {score}{beside}"


def worst_forgetting(results: Results, stages: Sequence[int]) -> list[str]:
    """A line, or none. Where the rows between were not scored, the loss since a task was learned stands in."""
    forgetting, transfer = changes(results["matrix"], stages)
    moves = {task: transfer[task] if lost is None else -lost for task, lost in forgetting.items()}
    worst = sorted(
        (move, task) for task, move in moves.items() if move is not None and move <= -0.05
    )
    named = [
        f"{shorten(results['tasks'][task])} {format_number(move)}"
        for move, task in worst[:MOST_NAMED]
    ]
    return [f"Most forgotten: {', '.join(named)}"] if named else []


def weak_tasks(results: Results) -> list[str]:
    """A line, or none."""
    tasks = results["tasks"]
    triples = zip(tasks, results["matrix"][-1], baseline_scores(tasks, results.get("baselines")))
    weak = [shorten(task, 20) for task, score, baseline in triples if is_no_better(score, baseline)]
    return [f"No better than the commonest answer: {some_of(weak)}"] if weak else []


def watched_tasks(results: Results, final: bool) -> list[str]:
    lines = []
    for name, scores in (results.get("watched") or {}).items():
        if scores:
            lines.append(
                f"Watched {shorten(name)}: {format_number(scores[-1])}, untrained {format_number(scores[0])}"
            )
    if len(lines) > MOST_WATCHED and not final:
        lines[MOST_WATCHED:] = [f"and {len(lines) - MOST_WATCHED} more watched tasks"]
    return lines


def format_results(results: Results, final: bool = False) -> str:
    """What the terminal shows after a task. A large matrix becomes a few lines, and `final` adds a line per task."""
    matrix = results["matrix"]
    if not matrix:
        return "The run has no tasks."
    stages = results.get("stages") or range(len(matrix))
    figures = summarize(matrix, stages)
    if results.get("fwt") is not None:
        figures["fwt"] = results["fwt"]
    summary = "   ".join(
        f"{name.upper()} {format_number(value, 2)}" for name, value in figures.items()
    )

    table = matrix_table(results, stages) if len(matrix) <= MOST_ROWS else ""
    if table and max(map(display_width, table.splitlines())) <= WIDEST_LINE:
        lines = [table, summary]
    else:
        scores = task_table(results, stages) if final else newest_score(results, stages[-1])
        lines = [scores, summary, *worst_forgetting(results, stages)]
    return "\n".join([*lines, *weak_tasks(results), *watched_tasks(results, final)])


def format_matrix(tasks: Sequence[str], matrix: Matrix, untrained: Scores | None = None) -> str:
    return format_results({"tasks": tasks, "matrix": matrix, "untrained": untrained})


def format_scores(scores: Mapping[str, float], baselines: Baselines | None = None) -> str:
    commonest = baseline_scores(list(scores), baselines)
    rows = [["task", "score"]]
    if any(baseline is not None for baseline in commonest):
        rows[0] += ["commonest answer", ""]
    for (task, score), baseline in zip(scores.items(), commonest):
        rows.append([shorten(task, 80), format_number(score, 2)])
        if baseline is not None:
            rows[-1] += [
                format_number(baseline, 2),
                "no better" if is_no_better(score, baseline) else "",
            ]
    return format_table([*rows, ["AP", format_number(mean_of_all(list(scores.values())), 2)]])
