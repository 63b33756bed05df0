"""One self-contained page about a run: no scripts, and nothing fetched."""

import json
import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

from ..messages import MiniclError, warn
from ..utils.files import write_file
from .charts import BLUE, GREEN, Point, escape, heat_map, line_chart, round_up
from .compare import FIGURES, Results, checked, is_number, read_results
from .matrix import MOST_ROWS, references, score_at, when_learned
from .text import format_number, format_setting

MOST_POINTS, WRONG_PER_TASK, LONGEST_TEXT = 120, 3, 500
MEANINGS = {
    "ap": "mean final score",
    "ft": "forgetting: lower is better",
    "bwt": "change since each task was learned",
}
HEAD = """<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1d2433; background: white; max-width: 1060px; margin: 36px auto;
       padding: 0 20px; overflow-wrap: anywhere }
h1 { margin: 0 } h2 { font-size: 19px; margin: 36px 0 0; padding-top: 18px; border-top: 1px solid #e3e6ec }
p, small, th, dt { color: #667085 } p { margin: 2px 0 14px } small { display: block; font-weight: normal }
svg { max-width: 100% } figure { margin: 0; min-width: 0; break-inside: avoid } figure svg { width: 100% }
figcaption { font-size: 13px; font-weight: 600; white-space: nowrap; overflow: hidden; text-overflow: ellipsis }
.cards { display: flex; flex-wrap: wrap; gap: 12px } .cards b { font-size: 26px }
.cards div { flex: 1 1 180px; background: #f4f6f9; border-radius: 8px; padding: 10px 16px }
.panels { display: grid; grid-template-columns: repeat(auto-fill, minmax(230px, 1fr)); gap: 14px 22px }
table { width: 100%; border-collapse: collapse; table-layout: fixed; font-size: 13px; margin: 6px 0 14px }
th, td { text-align: left; vertical-align: top; padding: 5px 10px 5px 0; border-bottom: 1px solid #e3e6ec }
td { white-space: pre-wrap; unicode-bidi: plaintext } details th:first-child { width: 48% }
details th:last-child { width: 7% } summary { cursor: pointer; padding: 3px 0 } summary small { display: inline }
dl { columns: 300px; column-gap: 40px; font-size: 13px } dd { margin: 0; text-align: right }
dt { flex: none; max-width: 68% }
dl div { display: flex; justify-content: space-between; gap: 16px; padding: 2px 0; break-inside: avoid }
</style>"""


def read_records(path: Path, usable: Callable[[dict[str, Any]], bool]) -> Iterator[dict[str, Any]]:
    """A crash may tear a log's last line. That should not cost the whole report."""
    damaged = 0
    try:
        with path.open("rb") as file:
            for line in filter(bytes.strip, file):
                try:
                    record = json.loads(line)
                except (ValueError, RecursionError):
                    record = None
                if (
                    isinstance(record, dict)
                    and isinstance(record.get("task"), str)
                    and usable(record)
                ):
                    yield record
                else:
                    damaged += 1
    except FileNotFoundError:
        return
    except OSError as error:
        raise MiniclError(f"Cannot read {path}: {error.strerror}.") from error
    if damaged:
        warn(f"The report leaves out {damaged} damaged line(s) of {path}.")


def section(title: str, explanation: str, body: str) -> str:
    return f"<h2>{title}</h2><p>{explanation}</p>{body}\n" if body else ""


def panels(charts: Iterable[tuple[str, str]]) -> str:
    figures = "".join(
        f'<figure><figcaption title="{escape(name)}">{escape(name)}</figcaption>{chart}</figure>'
        for name, chart in charts
    )
    return figures and f'<div class="panels">{figures}</div>'


def table(head: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    body = "".join(
        "<tr>" + "".join(f"<td>{escape(cell)}</td>" for cell in row) + "</tr>" for row in rows
    )
    return f"<table><tr>{''.join(f'<th>{name}</th>' for name in head)}</tr>{body}</table>"


def numbered(tasks: list[str]) -> list[str]:
    return [f"{number}. {task}" for number, task in enumerate(tasks, 1)]


def header(run: Results) -> str:
    count = len(run["tasks"])
    facts = [run["model"], f"{count} task{'s' * (count != 1)}"]
    facts += [f"seed {run['settings']['seed']}"] if "seed" in run["settings"] else []
    facts += [] if run["complete"] else ["unfinished: tasks remain"]
    cards = "".join(
        f"<div>{name.upper()} <b>{format_number(run[name], 2)}</b><small>{MEANINGS[name]}</small></div>"
        for name in FIGURES
    )
    return f'<h1>{escape(run["method"])}</h1><p>{escape(" · ".join(facts))}</p><div class="cards">{cards}</div>\n'


def stage_names(run: Results) -> list[str]:
    names, stages = numbered(run["tasks"]), run.get("stages") or range(len(run["tasks"]))
    return [
        names[task] + (" (more)" if task in stages[:row] else "") for row, task in enumerate(stages)
    ]


def scores(run: Results) -> str:
    names, matrix, untrained = numbered(run["tasks"]), run["matrix"], run["untrained"]
    if not names:
        return ""
    if len(matrix) > MOST_ROWS:
        columns = references(run) | {
            "when learned": when_learned(matrix, run.get("stages")),
            "now": matrix[-1],
        }
        values = [
            [score_at(column, index) for column in columns.values()] for index in range(len(names))
        ]
        explanation = (
            "The whole matrix is too large to show, and is in results.json. A dash was not scored."
        )
        return section(
            "Scores", explanation, heat_map("Scores", names, list(columns), values, 100, BLUE)
        )
    rows = [*references(run).items(), *zip(stage_names(run), matrix)]
    heat = heat_map(
        "Score matrix", [name for name, _ in rows], names, [row for _, row in rows], 100, BLUE
    )
    curves = [
        (name, [score_at(untrained, i), *(score_at(row, i) for row in matrix)])
        for i, name in enumerate(names)
    ]
    curves += [(f"watched: {name}", values) for name, values in (run.get("watched") or {}).items()]
    charts = []
    for name, (level, *later) in curves:
        points = [(row, value) for row, value in enumerate(later, 1) if value is not None]
        charts.append(
            (
                name,
                line_chart(
                    f"Score on {name}", points, (1, len(matrix)), 100, dots=True, level=level
                ),
            )
        )
    over_time = "Each task's score against the number of tasks learned."
    over_time += " Dashed: the untrained model." if untrained else ""
    explanation = "A row is the model after a task; a column is the task it is scored on. A dash was not scored."
    return section("Score matrix", explanation, heat) + section(
        "Scores over time", over_time, panels(charts) if len(curves) > 1 or len(matrix) > 1 else ""
    )


def losses(folder: Path, run: Results) -> str:
    curves: dict[str, list[Point]] = {}
    before: dict[str, float] = {}
    for record in read_records(folder / "log.jsonl", lambda record: is_number(record.get("step"))):
        if is_number(record.get("loss")):
            curve = curves.setdefault(record["task"], [])
            if curve and record["step"] == 1:  # more data for an old task continues its curve
                before[record["task"]] = curve[-1][0]
            curve.append((before.get(record["task"], 0) + record["step"], record["loss"]))
    names, charts = dict(zip(run["tasks"], numbered(run["tasks"]))), []
    for task, steps in list(curves.items())[-MOST_ROWS:]:
        size = math.ceil(len(steps) / MOST_POINTS)
        bins = (steps[start : start + size] for start in range(0, len(steps), size))
        points = [
            (fmean(step for step, _ in part), fmean(loss for _, loss in part)) for part in bins
        ]
        span, top = (min(steps)[0], max(steps)[0]), round_up(max(loss for _, loss in points))
        charts.append((names.get(task, task), line_chart(f"Loss on {task}", points, span, top)))
    explanation = (
        "By optimiser step, without penalties. In a long task, neighbouring steps are averaged."
    )
    explanation += f" Only the last {MOST_ROWS} tasks are shown." if len(curves) > MOST_ROWS else ""
    return section("Training loss", explanation, panels(charts))


def gates(run: Results) -> str:
    rows = [row or [] for row in run["gates"][: len(run["tasks"])]]
    if not any(rows):
        return ""
    if len(rows) > MOST_ROWS:
        own = [score_at(row, index) or 0 for index, row in enumerate(rows)]
        values = [[gate, sum(filter(None, row)) - gate] for gate, row in zip(own, rows)]
        heat = heat_map(
            "Mean gates", numbered(run["tasks"]), ["own branch", "all others"], values, 1, GREEN
        )
        body = f"<details><summary>Show</summary>{heat}</details>"
        return section("Gates", "The final model's mean gates on each task's prompts.", body)
    branches = [f"branch {number + 1}" for number in range(max(map(len, rows)))]
    explanation = "The final model's mean gate for each branch (columns, oldest first) on each task's prompts (rows)."
    return section(
        "Gates",
        explanation,
        heat_map("Mean gates", numbered(run["tasks"]), branches, rows, 1, GREEN),
    )


def wrong_answers(folder: Path) -> str:
    def usable(record: dict[str, Any]) -> bool:
        references = record.get("references")
        if not isinstance(references, list) or not is_number(record.get("score")):
            return False
        return all(
            isinstance(text, str)
            for text in (record.get("prompt"), record.get("prediction"), *references)
        )

    def cut(
        text: str,
    ) -> str:  # a prompt's instruction is the same throughout a task, so keep more of the end
        return (
            text if len(text) <= LONGEST_TEXT else f"{text[:100]} […] {text[100 - LONGEST_TEXT :]}"
        )

    by_task: dict[str, list[dict[str, Any]]] = {}
    for record in read_records(folder / "predictions.jsonl", usable):
        by_task.setdefault(record["task"], []).append(record)
    parts: list[str] = []
    for task, records in by_task.items():
        wrong = sorted(
            (record for record in records if record["score"] < 100),
            key=lambda record: record["score"],
        )
        rows = [
            (
                cut(r["prompt"]),
                cut("\nor: ".join(r["references"])),
                cut(r["prediction"]),
                format_number(r["score"]),
            )
            for r in wrong[:WRONG_PER_TASK]
        ]
        body = (
            table(("prompt", "expected", "answer", "score"), rows)
            if rows
            else "<p>All correct.</p>"
        )
        summary = f"<summary>{escape(task)} <small>{len(wrong)} of {len(records)} below 100</small></summary>"
        parts.append(
            f"<details{' open' * (len(by_task) <= 4 or not parts)}>{summary}{body}</details>"
        )
    return section(
        "Wrong answers", "The final model's lowest-scoring test answers.", "".join(parts)
    )


def privacy(run: Results) -> str:
    keys = ("epsilon", "delta", "noise_multiplier", "sample_rate", "steps")
    costs = run.get("privacy")
    entries = (
        [
            *zip((name.partition(". ")[2] for name in stage_names(run)), costs),
            ("all tasks", run.get("privacy_total")),
        ]
        if isinstance(costs, list)
        else []
    )
    rows = [
        [name, *(f"{cost[key]:.6g}" if is_number(cost.get(key)) else "" for key in keys)]
        for name, cost in entries
        if isinstance(cost, dict)
    ]
    explanation = "The last row is for someone whose data is in every task. The guarantee does not cover test data."
    return section("Privacy", explanation, table(("task", *keys), rows) if rows else "")


def settings(run: Results) -> str:
    def listing(values: dict[str, Any]) -> str:
        items = (
            f"<div><dt>{escape(k)}</dt><dd>{escape(format_setting(v))}</dd></div>"
            for k, v in values.items()
        )
        return f"<dl>{''.join(items)}</dl>" if values else ""

    metrics = dict(zip(numbered(run["tasks"]), run["metrics"]))
    own = {
        f"{task}: {key}": x
        for task, values in run["task_settings"].items()
        for key, x in values.items()
    }
    groups = {
        "Settings": run["settings"],
        "Tasks' own settings": own,
        "Metrics": metrics,
        "Versions": run["versions"],
    }
    return "".join(section(title, "", listing(values)) for title, values in groups.items())


def write_report(folder: Path, results: Results | None = None) -> Path:
    """Writes `report.html` into a run's folder. A section with nothing to show is left out."""
    folder = Path(folder)
    run = read_results(folder) if results is None else checked(results, folder)
    body = [
        header(run),
        scores(run),
        losses(folder, run),
        gates(run),
        privacy(run),
        wrong_answers(folder),
    ]
    title = escape(f"{run['method']} on {run['model']}")
    path = folder / "report.html"
    write_file(
        path,
        f"{HEAD}<title>{title}</title></head><body>\n{''.join(body)}{settings(run)}</body></html>\n",
    )
    return path
