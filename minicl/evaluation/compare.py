"""Compare runs: one row per method, with the mean and standard deviation over seeds."""

import sys
from collections.abc import Callable, Sequence
from functools import cache
from itertools import product
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from ..data.benchmarks import ORDERS
from ..data.options import DataOptions
from ..messages import MiniclError, warn
from ..methods.registry import OPTIONS
from ..settings import Settings, Training
from ..utils.files import read_json
from .matrix import difference, mean_of_all
from .tables import EXTRA_FIGURES, FIGURES, FORMATS, Row
from .text import format_setting, printable

Results = dict[str, Any]

UNCOMPARED_SETTINGS = {
    # These are compared separately, or through their effect, such as the data's fingerprint.
    "seed", "method", "model", "tasks", "order", "data",
    # These affect only where and how fast a run goes.
    "out", "overwrite", "save_every", "device", "shard", "compile", "grad_checkpointing",
    "token_budget",
}  # fmt: skip
# The settings that make a split a random sample, whose contents depend on the seed.
SEEDED_BY = {"train": ("max_train",), "test": ("max_test", "preset")}


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) <= sys.float_info.max


def read_results(folder: Path) -> Results:
    path = Path(folder) / "results.json"
    if not path.exists():
        raise MiniclError(
            f"Cannot read {path}: there is none. "
            "train.py writes it after each task, and on resuming."
        )
    return validate_results(read_json(path), path)


def validate_results(results: Results, path: Path) -> Results:
    """Check the fields that comparisons and reports use. Return a copy with defaults filled in."""
    run = dict(results)
    if run.get("format", 1) not in (1, 2):
        raise MiniclError(
            f"{path} has format {run['format']!r:.20}, and this minicl reads 1 and 2. "
            "Upgrade minicl."
        )
    defaults: Results = {
        "complete": True,
        "metrics": [],
        "untrained": [],
        "gates": [],
        "settings": {},
        "task_settings": {},
        "versions": {},
        "fingerprints": {},
        "deliveries": {},
        "labels": {},
        "drift": [],
    }
    for key, default in defaults.items():
        if run.get(key) is None:
            run[key] = default

    def is_score(value: Any) -> bool:
        return value is None or is_number(value)

    def is_list_of(items: Any, check: Callable[[Any], bool]) -> bool:
        return isinstance(items, list) and all(map(check, items))

    def is_scores(row: Any) -> bool:
        return is_list_of(row, is_score)

    def is_names(names: Any) -> bool:
        return is_list_of(names, lambda name: isinstance(name, str))

    def is_matrix(rows: Any) -> bool:
        return is_list_of(rows, is_scores) and len(rows) >= len(run["tasks"]) and all(rows)

    def is_dict_of_dicts(value: Any) -> bool:
        return isinstance(value, dict) and all(isinstance(item, dict) for item in value.values())

    def is_fingerprints(value: Any) -> bool:
        return isinstance(value, dict) and is_dict_of_dicts(value.get("data") or {})

    checks: dict[str, Callable[[Any], bool]] = {
        "method": lambda value: isinstance(value, str),
        "model": lambda value: isinstance(value, str),
        "tasks": is_names,
        "metrics": is_names,
        "settings": lambda value: isinstance(value, dict),
        "versions": lambda value: isinstance(value, dict),
        **dict.fromkeys(FIGURES, is_score),
        "task_settings": is_dict_of_dicts,
        "complete": lambda value: isinstance(value, bool),
        "untrained": is_scores,
        "drift": is_scores,
        "gates": lambda rows: is_list_of(rows, lambda row: row is None or is_scores(row)),
        "matrix": is_matrix,
        "fingerprints": is_fingerprints,
        "deliveries": lambda value: isinstance(value, dict),
        "labels": is_dict_of_dicts,
    }
    for key, check in checks.items():
        if key not in run or not check(run[key]):
            raise MiniclError(
                f"{path} is damaged: {key!r} is missing or malformed. Restore it from a copy."
            )
    return run


@cache
def default_settings() -> dict[str, Any]:
    plan_defaults = {"score": "all", "preset": None, "data_seed": None}
    return DataOptions().saved() | Settings().saved() | Training().saved() | plan_defaults


def differing_data(first: Results, second: Results) -> set[str]:
    """Return the tasks whose examples differ between two runs, other than because of the seed."""
    first_data = first["fingerprints"].get("data") or {}
    second_data = second["fingerprints"].get("data") or {}
    seeds_differ = first["settings"].get("seed") != second["settings"].get("seed")

    def is_sampled(split: str) -> bool:
        return any(run["settings"].get(key) for run in (first, second) for key in SEEDED_BY[split])

    tasks = set()
    for task in first_data.keys() & second_data.keys():
        one, other = first_data[task], second_data[task]
        comparable = [split for split in SEEDED_BY if one.get(split) and other.get(split)]
        changed = [split for split in comparable if one[split] != other[split]]
        if seeds_differ:
            # Holding out a test split changes both splits. If a run does not record whether it
            # held one out, assume that it did when both changed.
            if all(data.get("held_out", len(changed) == 2) for data in (one, other)):
                continue
            changed = [split for split in changed if not is_sampled(split)]
        if changed:
            tasks.add(task)
    return tasks


def task_overrides(run: Results) -> dict[str, Any]:
    overrides = {}
    for task, values in run["task_settings"].items():
        for key, value in values.items():
            overrides[f"{key} of {task}"] = value
    return overrides


def model_names(runs: list[Results]) -> list[str]:
    """Return a name for each run's model, such that equal names mean equal weights.

    One model may have several paths, and one path may have held several models.
    """
    digests = [str(run["fingerprints"].get("model") or run["model"]) for run in runs]
    names: dict[str, str] = {}
    for digest, run in zip(digests, runs):
        names.setdefault(digest, run["model"])
    if len(set(names.values())) < len(names):
        return [f"{names[digest]}@{digest[:8]}" for digest in digests]
    return [names[digest] for digest in digests]


def run_traits(runs: list[Results]) -> list[dict[str, Any]]:
    """Return each run's traits: all that must match for comparable scores, apart from the data."""
    keys = sorted({key for run in runs for key in run["settings"]} - UNCOMPARED_SETTINGS)
    # A run that predates a setting had that setting's default.
    defaults = default_settings() | {"rules": 1}
    overrides = [task_overrides(run) for run in runs]
    override_keys = sorted({key for own in overrides for key in own if not key.startswith("seed ")})

    all_traits = []
    for run, own, model in zip(runs, overrides, model_names(runs)):
        traits = {key: run["settings"].get(key, defaults.get(key)) for key in keys}
        traits |= {key: own.get(key, "as the run") for key in override_keys}
        traits["model"] = model
        traits |= {key: run[key] for key in ("tasks", "metrics", "complete")}
        all_traits.append(traits)
    return all_traits


def distinct(values: Sequence[Any]) -> list[Any]:
    """Remove duplicates and keep the order. The values need not be hashable."""
    return [value for index, value in enumerate(values) if value not in values[:index]]


def differences(traits: Sequence[dict[str, Any]]) -> dict[str, list[Any]]:
    """Return the distinct values of each trait that is not the same in all runs."""
    values = {key: distinct([each[key] for each in traits]) for key in traits[0]}
    return {key: seen for key, seen in values.items() if len(seen) > 1}


def differing_traits(runs: list[Results]) -> dict[str, list[Any]]:
    """Return the traits that differ. A method's options are compared only among its own runs."""
    traits = run_traits(runs)
    shared = {"model", "tasks", *default_settings()} - OPTIONS.keys()
    method_options = {key for run in runs for key in run["settings"]} - shared
    differing = {
        key: seen for key, seen in differences(traits).items() if key not in method_options
    }
    for method in distinct([run["method"] for run in runs]):
        same_method = [each for each, run in zip(traits, runs) if run["method"] == method]
        differing = differences(same_method) | differing
    return differing


def figure_of(run: Results, name: str) -> Any:
    """Return one of the run's `FIGURES` or `EXTRA_FIGURES`, or None if it has none."""
    if name != "watched":
        return run.get(name)
    watched = run.get("watched") or {}
    return mean_of_all([difference(scores[-1], scores[0]) for scores in watched.values()])


def group_label(group: list[Results], groups: list[list[Results]]) -> str:
    """Return the method's name, with what distinguishes this group from its other groups."""
    method = group[0]["method"]
    traits = group[0]["traits"]
    siblings = [other for other in groups if other[0]["method"] == method]
    details = []
    for key, values in differences([other[0]["traits"] for other in siblings]).items():
        if key == "tasks":
            details.append(f"sequence {values.index(traits[key]) + 1}: {len(traits[key])} tasks")
        elif key == "metrics":
            if all(other[0]["tasks"] == traits["tasks"] for other in siblings):
                details.append(f"metrics {values.index(traits[key]) + 1}")
        elif key != "complete":
            details.append(f"{key}={format_setting(traits[key])}")
    same_traits = [other for other in siblings if other[0]["traits"] == traits]
    if len(same_traits) > 1:  # these differ only in their data
        details.append(f"data {same_traits.index(group) + 1}")
    if not traits["complete"]:
        details.append("unfinished")
    return f"{method} ({', '.join(details)})" if details else method


def summarize_group(group: list[Results], groups: list[list[Results]]) -> Row:
    """Return the table row of a group of runs that differ only by seed."""
    figures: list[str] = list(FIGURES)
    for name in EXTRA_FIGURES:
        if any(figure_of(run, name) is not None for other in groups for run in other):
            figures.append(name)

    row: Row = {"label": group_label(group, groups), "method": group[0]["method"]}
    for name in figures:
        values = [figure_of(run, name) for run in group]
        if None in values:
            row[name] = row[f"{name}_std"] = None
        else:
            row[name] = fmean(values)
            row[f"{name}_std"] = stdev_or_none(values)
    row["seeds"] = [run["settings"].get("seed") for run in group]
    row["runs"] = [run["folder"] for run in group]
    return row


def stdev_or_none(values: Sequence[float]) -> float | None:
    return stdev(values) if len(values) > 1 else None


def describe_differences(runs: list[Results]) -> list[str]:
    """Return a phrase for each difference that makes the runs incomparable."""
    differing = differing_traits(runs)
    differing.pop("complete", None)  # unfinished runs get a note of their own
    differing.pop("metrics", None)  # compared task by task below
    causes = []
    if models := differing.pop("model", None):
        causes.append(f"models ({', '.join(models)})")
    if sequences := differing.pop("tasks", None):
        same_tasks = len(distinct([sorted(tasks) for tasks in sequences])) == 1
        causes.append("task orders" if same_tasks else "tasks")

    metrics: dict[str, set[str]] = {}
    for run in runs:
        for task, metric in zip(run["tasks"], run["metrics"]):
            metrics.setdefault(task, set()).add(metric)
    other_metrics = [task for task, names in metrics.items() if len(names) > 1]
    if other_metrics:
        causes.append(f"metrics for {', '.join(sorted(other_metrics))}")

    other_data: set[str] = set()
    for first, second in product(runs, runs):
        other_data |= differing_data(first, second)
    if other_data:
        causes.append(f"data for {', '.join(sorted(other_data))}")

    if differing.pop("rules", None):
        causes.append("rules of reading and scoring, since one was begun by an earlier minicl")
    if differing:
        named = [f"{key}: {' / '.join(map(format_setting, differing[key]))}" for key in differing]
        causes.append(f"settings ({'; '.join(named)})")
    return causes


def find_notes(runs: list[Results], rows: list[Row]) -> list[str]:
    """Return the caveats to print below the table."""
    causes = describe_differences(runs)
    notes = [f"These runs are not comparable: they have different {cause}." for cause in causes]
    if unfinished := [run["folder"] for run in runs if not run["complete"]]:
        notes.append(f"Unfinished, so not comparable with complete runs: {', '.join(unfinished)}.")
    for row in rows:
        if len(distinct(row["seeds"])) < len(row["seeds"]):
            notes.append(
                f"{row['label']} has a repeated seed, "
                "so its spread is not that of independent runs."
            )
    return [printable(note) for note in notes]


def compare(folders: Sequence[Path]) -> tuple[list[Row], list[str]]:
    """Group the runs that differ only by seed. Return a row per group, and notes on the table."""
    if not folders:
        raise MiniclError("There is nothing to compare. Name at least one run's folder.")
    unique = {Path(folder).resolve(): folder for folder in folders}.values()
    runs = [read_results(folder) | {"folder": str(folder)} for folder in unique]
    groups: list[list[Results]] = []
    for run, traits in zip(runs, run_traits(runs)):
        run["traits"] = traits
        for group in groups:
            alike = (group[0]["method"], group[0]["traits"]) == (run["method"], traits)
            if alike and not any(differing_data(run, other) for other in group):
                group.append(run)
                break
        else:
            groups.append([run])
    methods = distinct([run["method"] for run in runs])
    rows = [summarize_group(group, groups) for group in groups]
    rows.sort(key=lambda row: methods.index(row["method"]))
    notes = find_notes(runs, rows)
    for note in notes:
        warn(note)
    return rows, notes


def group_by_order(folders: Sequence[Path]) -> tuple[dict[str, list[Path]], list[str]]:
    """Return the runs of each task order, and notes.

    Unfinished runs would look like a shorter order, so they are left out unless none is finished.
    """
    finished = [folder for folder in folders if read_results(folder)["complete"]] or folders
    left_out = [folder for folder in folders if folder not in finished]
    notes = [printable(f"{folder} is unfinished, and left out.") for folder in left_out]
    for note in notes:
        warn(note)

    sequences: dict[tuple[str, ...], list[Path]] = {}
    for folder in finished:
        sequences.setdefault(tuple(read_results(folder)["tasks"]), []).append(folder)
    orders: dict[str, list[Path]] = {}
    for number, (tasks, members) in enumerate(sequences.items(), 1):
        # Published orders list SuperNI tasks by number alone, such as "task363".
        short = tuple(task.partition("_")[0] if task.startswith("task") else task for task in tasks)
        published = [name for name in ORDERS if ORDERS[name] == short and name not in orders]
        name = published[0] if published else f"order {number}"
        orders[name] = members
    return orders, notes


def compare_orders(folders: Sequence[Path]) -> tuple[list[Row], list[str]]:
    """Like `compare`, with a column of AP for each task order and one for their mean."""
    orders, notes = group_by_order(folders)
    by_label: dict[str, dict[str, Row]] = {}
    for name, members in orders.items():
        rows, order_notes = compare(members)
        notes += [note for note in order_notes if note not in notes]
        if name not in ORDERS:
            notes.append(printable(f"{name} is {', '.join(read_results(members[0])['tasks'])}."))
        for row in rows:
            by_label.setdefault(row["label"], {})[name] = row

    # Per-task settings may depend on a task's position, so they are compared only within an order.
    kept = [folder for members in orders.values() for folder in members]
    runs: list[Results] = [read_results(folder) | {"task_settings": {}} for folder in kept]
    per_task = {name for name, option in OPTIONS.items() if option.about["per_task"]}
    others = differing_traits(runs).keys() - {"tasks", "metrics", "complete"} - per_task
    if others:
        notes.append(printable(f"The runs also differ in {', '.join(sorted(others))}."))
    return [merge_orders(label, own, list(orders)) for label, own in by_label.items()], notes


def merge_orders(label: str, rows: dict[str, Row], orders: list[str]) -> Row:
    """Merge one method's rows, keyed by order, into one.

    The standard deviation of the mean is over the seeds that every order has.
    """
    merged = {"label": label, "method": next(iter(rows.values()))["method"]}
    scores = []  # for each order, the AP by seed
    for name in orders:
        row = rows.get(name, {"ap": None, "ap_std": None, "seeds": [], "runs": []})
        merged[name] = row["ap"]
        merged[f"{name}_std"] = row["ap_std"]
        values = [read_results(Path(run))["ap"] for run in row["runs"]]
        scores.append(dict(zip(row["seeds"], values)))

    seeds = [seed for seed in scores[0] if all(each.get(seed) is not None for each in scores)]
    merged["mean"] = mean_of_all([merged[name] for name in orders])
    merged["mean_std"] = stdev_or_none([fmean(each[seed] for each in scores) for seed in seeds])
    merged["seeds"] = seeds
    merged["runs"] = [run for row in rows.values() for run in row["runs"]]
    return merged


def summarize_runs(folders: Sequence[Path]) -> list[Row]:
    """Return one row per group of runs that differ only by seed.

    A row has `label`, `method`, `ap`, `ft`, `bwt`, a `_std` of each metric, `seeds` and `runs`.
    """
    return compare(folders)[0]


def compare_runs(folders: Sequence[Path], format: str = "text", orders: bool = False) -> str:
    """Return a table that compares the runs. With `orders`, each task order gets a column."""
    if format not in FORMATS:
        raise MiniclError(f"Unknown table format {format!r}. Choose from {', '.join(FORMATS)}.")
    rows, notes = compare_orders(folders) if orders else compare(folders)
    return FORMATS[format](rows, notes)
