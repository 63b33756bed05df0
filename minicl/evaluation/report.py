"""A run's HTML report: one self-contained page, without scripts or external resources."""

import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

from ..core.messages import MiniclError, warn
from ..core.utils.files import write_file
from .charts import BLUE, GREEN, Point, escape, heat_map, line_chart, round_up
from .label_report import deliveries, labels
from .matrix import MAX_ROWS, reference_scores, repeat_kind, score_at, task_columns
from .page import HEAD, collapsible, panels, section, table
from .results import Results, is_number, read_results, validate_results
from .tables import FIGURES
from .text import format_number, format_setting

MAX_POINTS = 120  # in a loss curve
WRONG_PER_TASK = 3
MAX_TEXT_LENGTH = 500
MEANINGS = {
    "ap": "mean final score",
    "ft": "forgetting: lower is better",
    "bwt": "change since each task was learned",
}


def read_records(path: Path, usable: Callable[[dict[str, Any]], bool]) -> Iterator[dict[str, Any]]:
    """Yield a JSON Lines file's usable records. Damaged lines, as after a crash, only warn."""
    damaged = 0
    try:
        with path.open("rb") as file:
            for line in filter(bytes.strip, file):
                try:
                    record = json.loads(line)
                except (ValueError, RecursionError):
                    record = None
                has_task = isinstance(record, dict) and isinstance(record.get("task"), str)
                if has_task and usable(record):
                    yield record
                else:
                    damaged += 1
    except FileNotFoundError:
        return
    except OSError as error:
        raise MiniclError(f"Cannot read {path}: {error.strerror}.") from error
    if damaged:
        warn(f"The report leaves out {damaged} damaged line(s) of {path}.")


def numbered(tasks: list[str]) -> list[str]:
    return [f"{number}. {task}" for number, task in enumerate(tasks, 1)]


def header(run: Results) -> str:
    count = len(run["tasks"])
    facts = [run["model"], "1 task" if count == 1 else f"{count} tasks"]
    if "seed" in run["settings"]:
        facts.append(f"seed {run['settings']['seed']}")
    if run["split"] == "dev":
        facts.append("scored on validation data")
    if not run["complete"]:
        facts.append("unfinished: tasks remain")
    cards = ""
    for name in FIGURES:
        value = format_number(run[name], 2)
        cards += f"<div>{name.upper()} <b>{value}</b><small>{MEANINGS[name]}</small></div>"
    return (
        f"<h1>{escape(run['method'])}</h1><p>{escape(' · '.join(facts))}</p>"
        f'<div class="cards">{cards}</div>\n'
    )


def stage_names(run: Results) -> list[str]:
    tasks = numbered(run["tasks"])
    stages = run.get("stages") or range(len(tasks))
    names = []
    for stage, task in enumerate(stages):
        is_repeat = task in stages[:stage]
        names.append(f"{tasks[task]} ({repeat_kind(run, stage)})" if is_repeat else tasks[task])
    return names


def scores(run: Results) -> str:
    if not run["tasks"]:
        return ""
    if len(run["matrix"]) > MAX_ROWS:
        return scores_by_task(run)
    return score_matrix(run) + scores_over_time(run)


def scores_by_task(run: Results) -> str:
    names = numbered(run["tasks"])
    columns = task_columns(run, run.get("stages"))
    values = [[score_at(column, task) for column in columns.values()] for task in range(len(names))]
    explanation = (
        "The full matrix is too large to show, and is in results.json. A dash was not scored."
    )
    headings = [name.removesuffix(" answer") for name in columns]  # which would not fit
    heat = heat_map("Scores", names, headings, values, 100, BLUE)
    return section("Scores", explanation, heat)


def score_matrix(run: Results) -> str:
    rows = [*reference_scores(run).items(), *zip(stage_names(run), run["matrix"])]
    row_names, values = zip(*rows)
    explanation = (
        "A row is the model after a task; a column is the task it is scored on. "
        "A dash was not scored."
    )
    heat = heat_map("Score matrix", row_names, numbered(run["tasks"]), values, 100, BLUE)
    return section("Score matrix", explanation, heat)


def scores_over_time(run: Results) -> str:
    matrix = run["matrix"]
    curves = []  # each starts with the untrained score
    for task, name in enumerate(numbered(run["tasks"])):
        curves.append((name, [score_at(row, task) for row in (run["untrained"], *matrix)]))
    for name, values in (run.get("watched") or {}).items():
        curves.append((f"watched: {name}", values))
    if len(curves) == 1 and len(matrix) == 1:
        return ""

    charts = []
    span = (1, len(matrix))
    for name, (untrained, *later) in curves:
        points = [(stage, value) for stage, value in enumerate(later, 1) if value is not None]
        chart = line_chart(f"Score on {name}", points, span, 100, dots=True, level=untrained)
        charts.append((name, chart))
    explanation = "Each task's score after each stage."
    if run["untrained"]:
        explanation += " Dashed: the untrained model."
    return section("Scores over time", explanation, panels(charts))


def drift(run: Results) -> str:
    rows = [[name, format_number(x, 3)] for name, x in zip(stage_names(run), run["drift"])]
    explanation = (
        "The KL divergence from the base model per token, on general prompts that were not "
        "trained on. At 0, the model answers them exactly as the base model does."
    )
    body = table(("after", "drift"), rows[-MAX_ROWS:]) if rows else ""
    return section("Drift", explanation, body)


def read_loss_curves(folder: Path) -> dict[str, list[Point]]:
    curves: dict[str, list[Point]] = {}
    offsets: dict[str, float] = {}
    for record in read_records(folder / "log.jsonl", lambda record: is_number(record.get("step"))):
        if not is_number(record.get("loss")):
            continue
        task = record["task"]
        curve = curves.setdefault(task, [])
        if curve and record["step"] == 1:  # training an old task again continues its curve
            offsets[task] = curve[-1][0]
        curve.append((offsets.get(task, 0) + record["step"], record["loss"]))
    return curves


def downsample(curve: list[Point]) -> list[Point]:
    """Average neighbouring points, so that at most `MAX_POINTS` remain."""
    size = math.ceil(len(curve) / MAX_POINTS)
    points = []
    for start in range(0, len(curve), size):
        steps, values = zip(*curve[start : start + size])
        points.append((fmean(steps), fmean(values)))
    return points


def losses(folder: Path, run: Results) -> str:
    curves = read_loss_curves(folder)
    names = dict(zip(run["tasks"], numbered(run["tasks"])))
    charts = []
    for task, curve in list(curves.items())[-MAX_ROWS:]:
        points = downsample(curve)
        span = (min(curve)[0], max(curve)[0])
        top = round_up(max(loss for _, loss in points))
        charts.append((names.get(task, task), line_chart(f"Loss on {task}", points, span, top)))
    explanation = (
        "By optimiser step, without penalties. In a long task, neighbouring steps are averaged."
    )
    if len(curves) > MAX_ROWS:
        explanation += f" Only the last {MAX_ROWS} tasks are shown."
    return section("Training loss", explanation, panels(charts))


def gates(run: Results) -> str:
    names = numbered(run["tasks"])
    rows = [row or [] for row in run["gates"][: len(names)]]
    if not any(rows):
        return ""
    if len(rows) > MAX_ROWS:
        values = []
        for task, row in enumerate(rows):
            own = score_at(row, task) or 0
            values.append([own, sum(filter(None, row)) - own])
        heat = heat_map("Mean gates", names, ["own branch", "all others"], values, 1, GREEN)
        body = f"<details><summary>Show</summary>{heat}</details>"
        return section("Gates", "The final model's mean gates on each task's prompts.", body)

    branches = [f"branch {number + 1}" for number in range(max(map(len, rows)))]
    explanation = (
        "The final model's mean gate for each branch (columns, oldest first) "
        "on each task's prompts (rows)."
    )
    return section("Gates", explanation, heat_map("Mean gates", names, branches, rows, 1, GREEN))


def is_prediction(record: dict[str, Any]) -> bool:
    references = record.get("references")
    if not isinstance(references, list) or not is_number(record.get("score")):
        return False
    texts = [record.get("prompt"), record.get("prediction"), *references]
    return all(isinstance(text, str) for text in texts)


def truncate(text: str) -> str:
    """Cut out the middle. More of the end is kept, since a task's prompts all start alike."""
    if len(text) <= MAX_TEXT_LENGTH:
        return text
    return f"{text[:100]} […] {text[100 - MAX_TEXT_LENGTH :]}"


def wrong_answers(folder: Path) -> str:
    by_task: dict[str, list[dict[str, Any]]] = {}
    for record in read_records(folder / "predictions.jsonl", is_prediction):
        by_task.setdefault(record["task"], []).append(record)

    parts = []
    for task, records in by_task.items():
        wrong = [record for record in records if record["score"] < 100]
        wrong.sort(key=lambda record: record["score"])
        rows = []
        for record in wrong[:WRONG_PER_TASK]:
            texts = [record["prompt"], "\nor: ".join(record["references"]), record["prediction"]]
            rows.append([*map(truncate, texts), format_number(record["score"])])
        body = "<p>All correct.</p>"
        if rows:
            body = table(("prompt", "expected", "answer", "score"), rows)
        parts.append((task, f"{len(wrong)} of {len(records)} below 100", body))
    explanation = "The final model's lowest-scoring test answers."
    return section("Wrong answers", explanation, collapsible(parts))


def privacy(run: Results) -> str:
    budgets = run.get("privacy")
    if not isinstance(budgets, list):
        return ""
    keys = ("epsilon", "delta", "noise_multiplier", "sample_rate", "steps")
    names = [name.partition(". ")[2] for name in stage_names(run)]  # without the task's number
    rows = []
    for name, budget in [*zip(names, budgets), ("all tasks", run.get("privacy_total"))]:
        if isinstance(budget, dict):
            cells = [f"{budget[key]:.6g}" if is_number(budget.get(key)) else "" for key in keys]
            rows.append([name, *cells])
    if not rows:
        return ""
    explanation = (
        "The last row is for someone whose data is in every task. "
        "The guarantee does not cover test data."
    )
    return section("Privacy", explanation, table(("task", *keys), rows))


def definition_list(values: dict[str, Any]) -> str:
    items = ""
    for key, value in values.items():
        items += f"<div><dt>{escape(key)}</dt><dd>{escape(format_setting(value))}</dd></div>"
    return f"<dl>{items}</dl>" if items else ""


def settings(run: Results) -> str:
    overrides = {}
    for task, values in run["task_settings"].items():
        for key, value in values.items():
            overrides[f"{task}: {key}"] = value
    groups = {
        "Settings": run["settings"],
        "Tasks' own settings": overrides,
        "Metrics": dict(zip(numbered(run["tasks"]), run["metrics"])),
        "Versions": run["versions"],
    }
    return "".join(section(title, "", definition_list(values)) for title, values in groups.items())


def write_report(folder: Path, results: Results | None = None) -> Path:
    """Write `report.html` into a run's folder and return its path. Empty sections are left out."""
    folder = Path(folder)
    run = read_results(folder) if results is None else validate_results(results, folder)
    body = [
        header(run),
        scores(run),
        deliveries(run),
        drift(run),
        losses(folder, run),
        gates(run),
        privacy(run),
        labels(run),
        wrong_answers(folder),
        settings(run),
    ]
    title = escape(f"{run['method']} on {run['model']}")
    path = folder / "report.html"
    write_file(path, f"{HEAD}<title>{title}</title></head><body>\n{''.join(body)}</body></html>\n")
    return path
