"""Compare runs: one row per method, with the mean and standard deviation over seeds."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from statistics import stdev
from typing import Any

from ..core.messages import MiniclError, warn
from ..data.benchmarks.orders import ORDERS
from .groups import (
    Group,
    differing_data,
    distinct,
    grouped,
    grouped_across_orders,
    incomparable,
    label_of,
    read_runs,
)
from .intervals import Differences, Unpaired, paired_interval, read_differences
from .matrix import difference, mean_of_all
from .results import FIGURES, Results
from .tables import COSTS, EXTRA_FIGURES, FORMATS, Row
from .text import printable


def compare_runs(
    folders: Sequence[Path],
    format: str = "text",
    orders: bool = False,
    cost: bool = False,
    versus: str | None = None,
) -> str:
    """Return a table that compares the runs.

    Args:
        orders: Give each task order its own columns.
        cost: Add parameters, time and memory.
        versus: Add each row's difference in AP from this method, with a 95% interval.
    """
    if format not in FORMATS:
        raise MiniclError(f"Unknown table format {format!r}. Choose from {', '.join(FORMATS)}.")
    return FORMATS[format](*compare(folders, orders, cost, versus))


def summarize_runs(folders: Sequence[Path]) -> list[Row]:
    """Return one row per group of runs that differ only by seed.

    A row has `label`, `method`, `ap`, `ft`, `bwt`, a `_std` of each metric, `seeds` and `runs`.
    """
    return compare(folders)[0]


def compare(
    folders: Sequence[Path], by_order: bool = False, cost: bool = False, versus: str | None = None
) -> tuple[list[Row], list[str]]:
    """Return the table's rows and the notes below it, most of which are also warnings."""
    runs = read_runs(folders)
    groups, orders = grouped_across_orders(runs) if by_order else (grouped(runs), {})
    notes = [*notes_on_orders(runs, groups, orders)] if by_order else [*notes_on_runs(runs)]
    # These only explain the table's headings and gaps, so they are no warnings.
    remarks = [f"{name} is {', '.join(orders[name])}." for name in orders if name not in ORDERS]
    rows = []
    for group in groups:
        row: Row = {"label": label_of(group, groups), "method": group[0]["method"]}
        row |= figures_by_order(group, orders) if by_order else figures(group, runs)
        row["runs"] = [run["folder"] for run in group]
        if any(run["split"] == "dev" for run in runs):
            row["split"] = group[0]["split"]
        if repeats_a_seed(group):
            what = "has a repeated seed, so its spread is not that of independent runs"
            notes.append(f"{row['label']} {what}.")
        if any(run["seed"] not in row["seeds"] for run in group):
            remarks.append(f"{row['label']} lacks a run for some seed and order.")
        rows.append(row)
    notes += add_intervals(rows, groups, versus) if versus is not None else []
    notes += add_costs(rows, groups) if cost else []
    notes = distinct(map(printable, notes))
    for note in notes:
        warn(note)
    return rows, [*notes, *map(printable, remarks)]


def notes_on_runs(runs: list[Results]) -> Iterator[str]:
    for cause in incomparable(runs):
        yield f"These runs are not comparable: they have different {cause}."
    if unfinished := [run["folder"] for run in runs if not run["complete"]]:
        yield f"Unfinished, so not comparable with complete runs: {', '.join(unfinished)}."


def notes_on_orders(
    runs: list[Results], groups: list[Group], orders: dict[str, list[str]]
) -> Iterator[str]:
    kept = {run["folder"] for group in groups for run in group}
    yield from (
        f"{x['folder']} is unfinished, and left out." for x in runs if x["folder"] not in kept
    )
    for tasks in orders.values():
        yield from notes_on_runs([x for x in runs if x["folder"] in kept and x["tasks"] == tasks])


def mean_and_spread(name: str, values: Sequence[Any]) -> Row:
    has_spread = len(values) > 1 and None not in values
    return {name: mean_of_all(values), f"{name}_std": stdev(values) if has_spread else None}


def figure_of(run: Results, name: str) -> float | None:
    if name == "watched":
        return mean_of_all([difference(scores[-1], scores[0]) for scores in run[name].values()])
    return run[name]


def figures(group: Group, runs: list[Results]) -> Row:
    extra = [name for name in EXTRA_FIGURES if any(figure_of(x, name) is not None for x in runs)]
    row: Row = {}
    for name in (*FIGURES, *extra):
        row |= mean_and_spread(name, [figure_of(run, name) for run in group])
    return row | {"seeds": [run["seed"] for run in group]}


def by_seed(group: Group, orders: Iterable[list[str]]) -> dict[int, Group]:
    """Return the run of each task order, for the seeds that have them all."""
    columns = [{run["seed"]: run for run in group if run["tasks"] == tasks} for tasks in orders]
    seeds = [seed for seed in columns[0] if all(seed in column for column in columns)]
    return {seed: [column[seed] for column in columns] for seed in seeds}


def repeats_a_seed(group: Group) -> bool:
    return len(distinct((run["seed"], run["tasks"]) for run in group)) < len(group)


def figures_by_order(group: Group, orders: dict[str, list[str]]) -> Row:
    """The spread of the mean over the orders is over the seeds that have every order."""
    row: Row = {}
    seeds, suffixes = by_seed(group, orders.values()), {"ap": "", "ft": " FT"}
    for name, tasks in orders.items():
        for figure, suffix in suffixes.items():
            row |= mean_and_spread(name + suffix, [x[figure] for x in group if x["tasks"] == tasks])
    for figure, suffix in suffixes.items():
        means = [mean_of_all([run[figure] for run in runs]) for runs in seeds.values()]
        row |= mean_and_spread(f"mean{suffix}", means)
        row[f"mean{suffix}"] = mean_of_all([row[name + suffix] for name in orders])
    return row | {"seeds": list(seeds)}


def add_costs(rows: list[Row], groups: list[Group]) -> list[str]:
    """Add the means of each row's costs, and return notes."""
    for row, group in zip(rows, groups):
        row |= {name: mean_of_all([run["cost"].get(name) for run in group]) for name in COSTS}
    devices = {str(run["versions"].get("device")) for group in groups for run in group}
    if len(devices) > 1:
        return [f"Time and memory come from different devices: {', '.join(sorted(devices))}."]
    return []


def find_baseline(rows: list[Row], name: str) -> Row:
    found = [row for row in rows if row["label"] == name]
    found = found or [row for row in rows if row["method"] == name.rpartition(":")[2]]
    if len(found) != 1:
        labels = "; ".join(printable(row["label"]) for row in found or rows)
        raise MiniclError(
            f"--versus {name} must name one row, but it matches {len(found)}. Give one of these "
            f"labels, or add --by-order if the rows are task orders: {labels}."
        )
    return found[0]


def add_intervals(rows: list[Row], groups: list[Group], versus: str) -> list[str]:
    """Add each row's difference in AP from the row `versus`, and return notes."""
    baseline, notes = find_baseline(rows, versus), []
    for row, group in zip(rows, groups):
        row |= {"versus": baseline["label"], "difference": None, "low": None, "high": None}
        if row is baseline:
            continue
        try:
            seeds = paired_differences(group, groups[rows.index(baseline)])
        except Unpaired:
            notes.append(
                f"{row['label']} cannot be paired with {baseline['label']}. That needs finished "
                "runs with the same seeds, task orders, metrics and test examples."
            )
            continue
        mean, half_width = paired_interval(seeds)
        row["difference"] = mean
        if len(seeds) < max(len(row["seeds"]), len(baseline["seeds"])):
            notes.append(
                f"The difference of {row['label']} uses only the seeds that it shares with "
                f"{baseline['label']}, and so is not that of the means."
            )
        if half_width is None:
            notes.append(f"{row['label']} has no interval, which needs two seeds in common.")
        else:
            row |= {"low": mean - half_width, "high": mean + half_width}
    return notes


def paired_differences(group: Group, baseline: Group) -> list[list[Differences]]:
    """Return the differences in each task order, for each seed that both rows have in them all."""

    def differences(one: Results, other: Results) -> Differences:
        is_scored_alike = all(one[key] == other[key] for key in ("split", "metrics"))
        are_finished = one["complete"] and other["complete"]
        if not is_scored_alike or not are_finished or differing_data(one, other, ["test"]):
            raise Unpaired
        return read_differences(one["folder"], other["folder"])

    orders = distinct(run["tasks"] for run in group + baseline)
    own, others = by_seed(group, orders), by_seed(baseline, orders)
    if repeats_a_seed(group) or repeats_a_seed(baseline) or own.keys().isdisjoint(others):
        raise Unpaired
    return [list(map(differences, own[seed], others[seed])) for seed in own if seed in others]
