"""Compare runs: one row per method, with the mean and standard deviation over seeds."""

from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import stdev
from typing import Any

from ..core.messages import MiniclError, warn
from ..data.benchmarks.orders import OLORA6_LAMBDAS, ORDERS
from .intervals import Unpaired, paired_interval, read_differences
from .matrix import difference, mean_of_all
from .results import Results, read_results
from .tables import COSTS, EXTRA_FIGURES, FIGURES, FORMATS, Row
from .text import printable
from .traits import (
    default_settings,
    describe_differences,
    differing_data,
    distinct,
    group_label,
    run_traits,
)

Group = list[Results]  # the runs of one row


def figure_of(run: Results, name: str) -> Any:
    """Return one of the run's `FIGURES` or `EXTRA_FIGURES`, or None if it has none."""
    if name != "watched":
        return run.get(name)
    watched = run.get("watched") or {}
    return mean_of_all([difference(scores[-1], scores[0]) for scores in watched.values()])


def summarize_group(group: list[Results], groups: list[list[Results]]) -> Row:
    """Return the table row of a group of runs that differ only by seed."""
    figures: list[str] = list(FIGURES)
    for name in EXTRA_FIGURES:
        if any(figure_of(run, name) is not None for other in groups for run in other):
            figures.append(name)

    row: Row = {"label": group_label(group, groups), "method": group[0]["method"]}
    for name in figures:
        row |= mean_and_spread(name, [figure_of(run, name) for run in group])
    return row | identity(group, groups)


def mean_and_spread(name: str, values: Sequence[Any]) -> Row:
    has_spread = len(values) > 1 and None not in values
    return {name: mean_of_all(values), f"{name}_std": stdev(values) if has_spread else None}


def identity(group: Group, groups: list[Group]) -> Row:
    """Return a row's seeds and folders, and its split if the table has validation runs."""
    row: Row = {"seeds": [run["settings"].get("seed") for run in group]}
    row["runs"] = [run["folder"] for run in group]
    if any(other[0]["split"] == "dev" for other in groups):
        row["split"] = group[0]["split"]
    return row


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


def read_runs(folders: Sequence[Path]) -> list[Results]:
    if not folders:
        raise MiniclError("There is nothing to compare. Name at least one run's folder.")
    unique = {Path(folder).resolve(): folder for folder in folders}.values()
    runs = [read_results(folder) | {"folder": str(folder)} for folder in unique]
    return [run | {"traits": traits} for run, traits in zip(runs, run_traits(runs))]


def grouped(runs: list[Results], clash: Callable[[Results, Results], Any]) -> list[Group]:
    """Group the runs that have the same method and traits, unless two of them `clash`."""
    groups: list[Group] = []
    for run in runs:
        for group in groups:
            alike = (group[0]["method"], group[0]["traits"]) == (run["method"], run["traits"])
            if alike and not any(clash(run, other) for other in group):
                group.append(run)
                break
        else:
            groups.append([run])
    methods = distinct([run["method"] for run in runs])
    return sorted(groups, key=lambda group: methods.index(group[0]["method"]))


def compare(folders: Sequence[Path]) -> tuple[list[Row], list[str]]:
    """Group the runs that differ only by seed. Return a row per group, and notes on the table."""
    runs = read_runs(folders)
    groups = grouped(runs, differing_data)
    rows = [summarize_group(group, groups) for group in groups]
    notes = find_notes(runs, rows)
    for note in notes:
        warn(note)
    return rows, notes


# Task orders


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


def configurations(orders: dict[str, list[Path]]) -> list[Group]:
    """Group the runs that differ only by seed and task order. Each gets the key `order`."""
    runs = read_runs([folder for members in orders.values() for folder in members])
    order_of = {str(folder): name for name, members in orders.items() for folder in members}
    for run in runs:
        own = run["traits"]
        run |= {"order": order_of[run["folder"]], "in_order": own}
        # A task's own settings may follow from its place, so only their values are compared.
        traits = {x: own[x] for x in own if " of " not in x and x not in ("tasks", "metrics")}
        by_task = [x for x in own if " of " in x and own[x] != "as the run"]
        traits["tasks' own"] = sorted(f"{x.partition(' of ')[0]} {own[x]}" for x in by_task) or None
        for name, published in OLORA6_LAMBDAS.items():  # the preset's, for that order alone
            if own.get("preset") and own.get(name) == published:
                traits[name] = default_settings()[name]
        run["traits"] = traits

    def clash(one: Results, other: Results) -> bool:
        differs = one["order"] == other["order"] and one["in_order"] != other["in_order"]
        return differs or bool(differing_data(one, other))

    return grouped(runs, clash)


def compare_orders(folders: Sequence[Path]) -> tuple[list[Row], list[str]]:
    """Like `compare`, with columns of AP and forgetting for each task order and for their mean."""
    orders, notes = group_by_order(folders)
    for name, members in orders.items():
        notes += compare(members)[1]
        if name not in ORDERS:
            notes.append(printable(f"{name} is {', '.join(read_results(members[0])['tasks'])}."))
    groups = configurations(orders)
    rows = [merge_orders(group, groups, list(orders)) for group in groups]
    for row, group in zip(rows, groups):
        if any(run["settings"].get("seed") not in row["seeds"] for run in group):
            notes.append(printable(f"{row['label']} lacks a run for some seed and order."))
    return rows, distinct(notes)


def merge_orders(group: Group, groups: list[Group], orders: list[str]) -> Row:
    """Return a configuration's row. The spread of its mean is over the seeds of every order."""
    row: Row = {"label": group_label(group, groups), "method": group[0]["method"]}
    parts = [[run for run in group if run["order"] == name] for name in orders]
    by_seed = [{run["settings"].get("seed"): run for run in part} for part in parts]
    seeds = [seed for seed in by_seed[0] if all(seed in each for each in by_seed)]
    suffixes = {"ap": "", "ft": " FT"}
    for name, part in zip(orders, parts):
        for figure, suffix in suffixes.items():
            row |= mean_and_spread(name + suffix, [run[figure] for run in part])
    for figure, suffix in suffixes.items():
        means = [mean_of_all([each[seed][figure] for each in by_seed]) for seed in seeds]
        row |= mean_and_spread(f"mean{suffix}", means)
        row[f"mean{suffix}"] = mean_of_all([row[name + suffix] for name in orders])
    return row | identity(group, groups) | {"seeds": seeds}


# Costs and intervals


def add_costs(rows: list[Row]) -> list[str]:
    """Add the means of each row's costs, and return notes."""
    devices = set()
    for row in rows:
        runs = [read_results(Path(folder)) for folder in row["runs"]]
        row |= {name: mean_of_all([run["cost"].get(name) for run in runs]) for name in COSTS}
        devices |= {str(run["versions"].get("device")) for run in runs}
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


def add_intervals(rows: list[Row], versus: str) -> list[str]:
    """Add each row's difference in AP from the row `versus`, and return notes."""
    baseline, notes = find_baseline(rows, versus), []
    others = read_runs(baseline["runs"])
    for row in rows:
        row |= {"versus": baseline["label"], "difference": None, "low": None, "high": None}
        if row is baseline:
            continue
        try:
            seeds = [
                [read_differences(one["folder"], other["folder"]) for one, other in pairs]
                for pairs in paired_runs(read_runs(row["runs"]), others)
            ]
        except Unpaired:
            notes.append(
                f"{row['label']} cannot be paired with {baseline['label']}. That needs finished "
                "runs with the same seeds, task orders, metrics and test examples."
            )
            continue
        row["difference"], half_width = paired_interval(seeds)
        if len(seeds) < max(len(row["seeds"]), len(baseline["seeds"])):
            notes.append(
                f"The difference of {row['label']} uses only the seeds that it shares with "
                f"{baseline['label']}, and so is not that of the means."
            )
        if half_width is None:
            notes.append(f"{row['label']} has no interval, which needs two seeds in common.")
            continue
        row["low"], row["high"] = row["difference"] - half_width, row["difference"] + half_width
    return notes


def paired_runs(own: Group, others: Group) -> list[list[tuple[Results, Results]]]:
    """Return, for each seed that both rows have in every task order, the pair of each order."""
    sides = []
    for runs in (own, others):
        sides.append({(x["settings"].get("seed"), str(x["tasks"])): x for x in runs})
        if len(sides[-1]) < len(runs) or not all(run["complete"] for run in runs):
            raise Unpaired
    shared = sides[0].keys() & sides[1].keys()
    orders = distinct([order for side in sides for _, order in side])
    seeds = distinct([seed for seed, _ in sides[0] if all((seed, x) in shared for x in orders)])
    found = [[(sides[0][seed, x], sides[1][seed, x]) for x in orders] for seed in seeds]
    for one, other in (pair for pairs in found for pair in pairs):
        is_scored_alike = all(one[key] == other[key] for key in ("split", "metrics"))
        if not is_scored_alike or differing_data(one, other, ["test"]):
            raise Unpaired
    if not found:
        raise Unpaired
    return found


def summarize_runs(folders: Sequence[Path]) -> list[Row]:
    """Return one row per group of runs that differ only by seed.

    A row has `label`, `method`, `ap`, `ft`, `bwt`, a `_std` of each metric, `seeds` and `runs`.
    """
    return compare(folders)[0]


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
    rows, notes = compare_orders(folders) if orders else compare(folders)
    added = add_intervals(rows, versus) if versus is not None else []
    added += add_costs(rows) if cost else []
    for note in map(printable, added):
        notes.append(note)
        warn(note)
    return FORMATS[format](rows, notes)
