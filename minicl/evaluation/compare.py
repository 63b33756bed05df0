"""Runs side by side: a row per method, with mean and spread over seeds."""

import sys
from collections.abc import Callable, Sequence
from functools import cache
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

# Settings that are compared by what they led to, or that say only where and how fast a run went.
UNCOMPARED_SETTINGS = {
    "seed", "method", "model", "tasks", "order", "data",
    "out", "overwrite", "save_every", "device", "shard", "compile", "grad_checkpointing", "token_budget",
}  # fmt: skip
# Settings under which a split's contents depend on the seed.
SEEDED_BY = {"train": ("max_train",), "test": ("max_test", "preset")}


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) <= sys.float_info.max


def read_results(folder: Path) -> Results:
    path = Path(folder) / "results.json"
    if not path.exists():
        raise MiniclError(
            f"Cannot read {path}: there is none. train.py writes it after each task, and on resuming."
        )
    return checked(read_json(path), path)


def checked(results: Results, path: Path) -> Results:
    """As far as the comparison and the report rely on them, and with absent parts filled in."""

    def score(value: Any) -> bool:
        return value is None or is_number(value)

    def each(items: Any, check: Callable[[Any], bool]) -> bool:
        return isinstance(items, list) and all(map(check, items))

    run = dict(results)
    if run.get("format", 1) not in (1, 2):
        raise MiniclError(
            f"{path} has format {run['format']!r:.20}, and this minicl reads 1 and 2. Upgrade minicl."
        )
    optional: Results = {"complete": True, "metrics": [], "untrained": [], "gates": []}
    optional |= {"settings": {}, "task_settings": {}, "versions": {}, "fingerprints": {}}
    run |= {key: empty for key, empty in optional.items() if run.get(key) is None}
    checks: dict[str, Callable[[Any], bool]] = {
        **dict.fromkeys(("method", "model"), lambda value: isinstance(value, str)),
        **dict.fromkeys(
            ("tasks", "metrics"), lambda value: each(value, lambda name: isinstance(name, str))
        ),
        **dict.fromkeys(("settings", "versions"), lambda value: isinstance(value, dict)),
        **dict.fromkeys(FIGURES, score),
        "task_settings": lambda value: (
            isinstance(value, dict) and all(isinstance(x, dict) for x in value.values())
        ),
        "complete": lambda value: isinstance(value, bool),
        "untrained": lambda value: each(value, score),
        "gates": lambda rows: each(rows, lambda row: row is None or each(row, score)),
        "matrix": lambda rows: (
            each(rows, lambda row: each(row, score))
            and len(rows) >= len(run["tasks"])
            and all(rows)
        ),
        "fingerprints": lambda value: (
            isinstance(value, dict)
            and isinstance(data := value.get("data") or {}, dict)
            and all(isinstance(splits, dict) for splits in data.values())
        ),
    }
    for key, check in checks.items():
        if key not in run or not check(run[key]):
            raise MiniclError(
                f"{path} is damaged: {key!r} is missing or malformed. Restore it from a copy."
            )
    return run


@cache
def default_settings() -> dict[str, Any]:
    of_the_plan = {"score": "all", "preset": None, "data_seed": None}
    return DataOptions().saved() | Settings().saved() | Training().saved() | of_the_plan


def differing_data(first: Results, second: Results) -> set[str]:
    """The tasks whose examples differ between two runs, for a reason other than a seeded sample."""
    ours, theirs = (run["fingerprints"].get("data") or {} for run in (first, second))
    tasks = set()
    for task in ours.keys() & theirs.keys():
        pairs = {split: (ours[task].get(split), theirs[task].get(split)) for split in SEEDED_BY}
        splits = {split for split, (one, other) in pairs.items() if one and other and one != other}
        if first["settings"].get("seed") != second["settings"].get("seed"):
            # Holding out a test split changes both splits. Assume it in that case, unless the run says otherwise.
            if all(data[task].get("held_out", len(splits) == 2) for data in (ours, theirs)):
                continue
            settings = [first["settings"], second["settings"]]
            splits = {
                split
                for split in splits
                if not any(s.get(key) for s in settings for key in SEEDED_BY[split])
            }
        if splits:
            tasks.add(task)
    return tasks


def describe(runs: list[Results]) -> list[dict[str, Any]]:
    """For each run, whatever must be equal for scores to be comparable, the data aside."""
    keys = sorted({key for run in runs for key in run["settings"]} - UNCOMPARED_SETTINGS)
    absent = default_settings() | {
        "rules": 1
    }  # a run from before a setting existed had its default
    owns = [
        {
            f"{key} of {task}": value
            for task, values in run["task_settings"].items()
            for key, value in values.items()
        }
        for run in runs
    ]
    own_keys = sorted({key for own in owns for key in own if not key.startswith("seed ")})
    # One model may go by several paths, and one path may have held several models.
    weights = [str(run["fingerprints"].get("model") or run["model"]) for run in runs]
    names = {digest: run["model"] for digest, run in reversed(list(zip(weights, runs)))}
    ambiguous = len(set(names.values())) < len(names)
    return [
        {key: run["settings"].get(key, absent.get(key)) for key in keys}
        | {key: own.get(key, "as the run") for key in own_keys}
        | {"model": f"{names[digest]}@{digest[:8]}" if ambiguous else names[digest]}
        | {"tasks": run["tasks"], "metrics": run["metrics"], "complete": run["complete"]}
        for digest, run, own in zip(weights, runs, owns)
    ]


def distinct(values: Sequence[Any]) -> list[Any]:
    return [value for index, value in enumerate(values) if value not in values[:index]]


def differences(traits: Sequence[dict[str, Any]]) -> dict[str, list[Any]]:
    values = {key: distinct([each[key] for each in traits]) for key in traits[0]}
    return {key: seen for key, seen in values.items() if len(seen) > 1}


def unequal_terms(runs: list[Results]) -> dict[str, list[Any]]:
    """What differs between the runs. A method's options are a part of it, so they count only among its own runs."""
    traits, shared = describe(runs), {"model", "tasks", *default_settings()} - OPTIONS.keys()
    of_methods = {key for run in runs for key in run["settings"]} - shared
    found = {key: values for key, values in differences(traits).items() if key not in of_methods}
    for method in distinct([run["method"] for run in runs]):
        found = (
            differences([each for each, run in zip(traits, runs) if run["method"] == method])
            | found
        )
    return found


def extra(run: Results, name: str) -> Any:
    if name != "watched":
        return run.get(name)
    return mean_of_all(
        [difference(scores[-1], scores[0]) for scores in (run.get("watched") or {}).values()]
    )


def summarize_group(group: list[Results], groups: list[list[Results]]) -> Row:
    """The row of runs that differ only by seed, labelled by what sets it apart from its method's other rows."""
    method, traits = group[0]["method"], group[0]["traits"]
    siblings = [other for other in groups if other[0]["method"] == method]
    marks = []
    for key, values in differences([other[0]["traits"] for other in siblings]).items():
        if key == "tasks":
            marks.append(f"sequence {values.index(traits[key]) + 1}: {len(traits[key])} tasks")
        elif key == "metrics":
            if all(other[0]["tasks"] == traits["tasks"] for other in siblings):
                marks.append(f"metrics {values.index(traits[key]) + 1}")
        elif key != "complete":
            marks.append(f"{key}={format_setting(traits[key])}")
    if len(twins := [other for other in siblings if other[0]["traits"] == traits]) > 1:
        marks.append(f"data {twins.index(group) + 1}")
    if not traits["complete"]:
        marks.append("unfinished")
    row: Row = {"label": f"{method} ({', '.join(marks)})" if marks else method, "method": method}
    extras = [
        name
        for name in EXTRA_FIGURES
        if any(extra(run, name) is not None for each in groups for run in each)
    ]
    for figure in (*FIGURES, *extras):
        values = [run[figure] if figure in FIGURES else extra(run, figure) for run in group]
        row[figure] = None if None in values else fmean(values)
        row[f"{figure}_std"] = None if None in values or len(values) < 2 else stdev(values)
    return row | {
        "seeds": [run["settings"].get("seed") for run in group],
        "runs": [run["folder"] for run in group],
    }


def find_notes(runs: list[Results], rows: list[Row]) -> list[str]:
    differing = unequal_terms(runs)
    differing.pop("complete", None)
    causes = []
    if models := differing.pop("model", None):
        causes.append(f"models ({', '.join(models)})")
    if sequences := differing.pop("tasks", None):
        causes.append(
            "task orders" if len(distinct([sorted(tasks) for tasks in sequences])) == 1 else "tasks"
        )
    differing.pop("metrics", None)
    scored = distinct([pair for run in runs for pair in zip(run["tasks"], run["metrics"])])
    if tasks := {
        task
        for task, metric in scored
        for other in scored
        if other[0] == task and other[1] != metric
    }:
        causes.append(f"metrics for {', '.join(sorted(tasks))}")
    if tasks := {
        task for first in runs for second in runs for task in differing_data(first, second)
    }:
        causes.append(f"data for {', '.join(sorted(tasks))}")
    if differing.pop("rules", None):
        causes.append("rules of reading and scoring, since one was begun by an earlier minicl")
    if differing:
        named = (
            f"{key}: {' / '.join(map(format_setting, values))}" for key, values in differing.items()
        )
        causes.append(f"settings ({'; '.join(named)})")
    notes = [f"These runs are not comparable: they have different {cause}." for cause in causes]
    if unfinished := [run["folder"] for run in runs if not run["complete"]]:
        notes.append(f"Unfinished, so not comparable with whole runs: {', '.join(unfinished)}.")
    for row in rows:
        if len(distinct(row["seeds"])) < len(row["seeds"]):
            notes.append(
                f"{row['label']} has a repeated seed, so its spread is not that of independent runs."
            )
    return [printable(note) for note in notes]


def compare(folders: Sequence[Path]) -> tuple[list[Row], list[str]]:
    if not folders:
        raise MiniclError("There is nothing to compare. Name at least one run's folder.")
    unique = {Path(folder).resolve(): folder for folder in folders}.values()
    runs = [read_results(folder) | {"folder": str(folder)} for folder in unique]
    groups: list[list[Results]] = []
    for run, traits in zip(runs, describe(runs)):
        run["traits"] = traits
        for group in groups:
            alike = (group[0]["method"], group[0]["traits"]) == (run["method"], traits)
            if alike and not any(differing_data(run, other) for other in group):
                group.append(run)
                break
        else:
            groups.append([run])
    methods = distinct([run["method"] for run in runs])
    rows = sorted(
        (summarize_group(group, groups) for group in groups),
        key=lambda row: methods.index(row["method"]),
    )
    notes = find_notes(runs, rows)
    for note in notes:
        warn(note)
    return rows, notes


def group_by_order(folders: Sequence[Path]) -> tuple[dict[str, list[Path]], list[str]]:
    """The runs of each sequence of tasks, and notes. An unfinished run would pass for a shorter sequence."""
    finished = [folder for folder in folders if read_results(folder)["complete"]] or folders
    notes = [
        printable(f"{folder} is unfinished, and left out.")
        for folder in folders
        if folder not in finished
    ]
    for note in notes:
        warn(note)
    sequences: dict[tuple[str, ...], list[Path]] = {}
    for folder in finished:
        sequences.setdefault(tuple(read_results(folder)["tasks"]), []).append(folder)
    orders: dict[str, list[Path]] = {}
    for number, (tasks, members) in enumerate(sequences.items(), 1):
        short = tuple(task.partition("_")[0] if task.startswith("task") else task for task in tasks)
        published = (
            name for name, order in ORDERS.items() if order == short and name not in orders
        )
        orders[next(published, f"order {number}")] = members
    return orders, notes


def by_order(folders: Sequence[Path]) -> tuple[list[Row], list[str]]:
    """A column of AP for each sequence of tasks, and their mean, whose spread is over the seeds that all have."""
    orders, notes = group_by_order(folders)
    found: dict[str, dict[str, Row]] = {}
    for name, members in orders.items():
        rows, more = compare(members)
        notes += [note for note in more if note not in notes]
        if name not in ORDERS:
            notes.append(printable(f"{name} is {', '.join(read_results(members[0])['tasks'])}."))
        for row in rows:
            found.setdefault(row["label"], {})[name] = row
    # A task's own settings may go by its place in the order, so they were compared within each order alone.
    traits = unequal_terms(
        [read_results(run) | {"task_settings": {}} for runs in orders.values() for run in runs]
    )
    if others := sorted(traits.keys() - {"tasks", "metrics", "complete", "lambda1", "lambda2"}):
        notes.append(printable(f"The runs also differ in {', '.join(others)}."))
    table = []
    for label, columns in found.items():
        row = {"label": label, "method": next(iter(columns.values()))["method"]}
        scores = []  # for each order, by seed
        for name in orders:
            own = columns.get(name, {"ap": None, "ap_std": None, "seeds": [], "runs": []})
            row |= {name: own["ap"], f"{name}_std": own["ap_std"]}
            scores.append(
                {
                    seed: read_results(Path(run))["ap"]
                    for seed, run in zip(own["seeds"], own["runs"])
                }
            )
        seeds = [seed for seed in scores[0] if all(each.get(seed) is not None for each in scores)]
        means = [fmean(each[seed] for each in scores) for seed in seeds]
        row |= {
            "mean": mean_of_all([row[name] for name in orders]),
            "mean_std": stdev(means) if means[1:] else None,
        }
        table.append(
            row | {"seeds": seeds, "runs": [run for own in columns.values() for run in own["runs"]]}
        )
    return table, notes


def summarize_runs(folders: Sequence[Path]) -> list[Row]:
    """Rows with `label`, `method`, `ap`, `ft`, `bwt`, each figure's `_std`, `seeds` and `runs`."""
    return compare(folders)[0]


def compare_runs(folders: Sequence[Path], format: str = "text", orders: bool = False) -> str:
    """With `orders`, the task orders stand side by side."""
    if format not in FORMATS:
        raise MiniclError(f"Unknown table format {format!r}. Choose from {', '.join(FORMATS)}.")
    return FORMATS[format](*(by_order if orders else compare)(folders))
